"""A client's gRPC call as HTTP/2 carries it: messages behind their lengths, and a status."""

import re
import struct
import zlib
from collections.abc import Iterator

from grpc import StatusCode
from starlette.datastructures import Headers

from tokenmill.errors import RequestError

_PREFIX = struct.Struct(">BI")  # Whether the message is compressed, and its length.
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
ACCEPTED_ENCODINGS = {"grpc-accept-encoding": ",".join(["identity", *_WINDOW_BITS])}
_STATUSES = {
    "invalid_api_key": StatusCode.UNAUTHENTICATED,
    "not_found": StatusCode.NOT_FOUND,
    "request_too_large": StatusCode.RESOURCE_EXHAUSTED,
    "queue_full": StatusCode.RESOURCE_EXHAUSTED,
    "unknown_encoding": StatusCode.UNIMPLEMENTED,
    "server_error": StatusCode.INTERNAL,
    "unavailable": StatusCode.UNAVAILABLE,
}


def is_grpc(headers: Headers) -> bool:
    return bool(re.match(r"application/grpc($|\+)", headers.get("content-type", "")))


def status_of(error: RequestError) -> int:
    return int(_STATUSES.get(error.code or "", StatusCode.INVALID_ARGUMENT).value[0])


def too_large(what: str, most_bytes: int) -> RequestError:
    message = f"{what} is over {most_bytes:,} bytes, the picker's --max-body-size"
    return RequestError(message, code="request_too_large")


class Deframer:
    """Finds the messages of one direction of a call, however its chunks are cut."""

    def __init__(self, headers: Headers, most_bytes: int) -> None:
        self._encoding = headers.get("grpc-encoding", "identity")
        self._most_bytes, self._pending = most_bytes, bytearray()

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """The messages that the chunk completes, decompressed."""
        pending = self._pending
        pending += chunk
        while len(pending) >= _PREFIX.size:
            flag, length = _PREFIX.unpack_from(pending)
            if flag > 1:
                raise RequestError("the body is not framed as a gRPC message")
            if length > self._most_bytes:
                raise too_large("the message", self._most_bytes)
            if len(pending) < (end := _PREFIX.size + length):
                return
            message = bytes(pending[_PREFIX.size : end])
            del pending[:end]
            yield self._decompress(message) if flag else message

    def most_bytes_from(self, body: bytes) -> int:
        """How large its message may be, once it is decompressed."""
        return len(body) if self._encoding == "identity" else self._most_bytes

    def only_message(self, body: bytes) -> bytes:
        message = next(self.feed(body), None)
        if message is None:
            raise RequestError("the body ends before its gRPC message does")
        if self._pending:
            raise RequestError("the body goes on after its gRPC message, and this method takes one")
        return message

    def _decompress(self, message: bytes) -> bytes:
        if self._encoding == "identity":
            raise RequestError("the message is compressed, but grpc-encoding does not say how")
        if self._encoding not in _WINDOW_BITS:
            why = f"the picker cannot read grpc-encoding {self._encoding[:40]!r}"
            raise RequestError(f"{why}; use gzip, deflate or none", code="unknown_encoding")
        stream = zlib.decompressobj(_WINDOW_BITS[self._encoding])
        damaged = f"the message is not valid {self._encoding}"
        try:
            message = stream.decompress(message, self._most_bytes + 1)
        except zlib.error:
            raise RequestError(damaged) from None
        if len(message) > self._most_bytes:
            raise too_large("the message, once decompressed,", self._most_bytes)
        if not stream.eof or stream.unused_data:
            raise RequestError(damaged)
        return message
