"""The messages of `ext_proc`, and the names that the endpoint-picker protocol puts in them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from envoy.config.core.v3.base_pb2 import HeaderValueOption
from envoy.extensions.filters.http.ext_proc.v3.processing_mode_pb2 import ProcessingMode
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingResponse
from starlette.datastructures import Headers
from starlette.responses import Response

from tokenmill.errors import RequestError
from tokenmill.router.envoy import grpc_wire
from tokenmill.server.errors import status_of

Message: TypeAlias = Any  # The generated classes have no types.

DESTINATION = "x-gateway-destination-endpoint"
_CHUNK_BYTES = 60_000  # Some gateways take no message over 64 kB.
_DUPLEX = ProcessingMode.FULL_DUPLEX_STREAMED


def headers(part: Message) -> Headers:
    each = part.headers.headers
    return Headers(raw=[(one.key.encode(), one.raw_value or one.value.encode()) for one in each])


def streams(message: Message) -> bool:
    """Whether the gateway's body modes are usable. The protocol's are assumed if it names none."""
    modes = message.protocol_config
    return not message.HasField("protocol_config") or (
        modes.request_body_mode == _DUPLEX
        and modes.response_body_mode in (_DUPLEX, ProcessingMode.NONE)
    )


def subset(message: Message) -> set[str] | None:
    """Gateways give a list, or one string with commas."""
    hint = _metadata(message, "envoy.lb.subset_hint", f"{DESTINATION}-subset")
    if hint is None:
        return None
    values = hint.list_value.values or [hint]
    return {name.strip() for value in values for name in value.string_value.split(",")}


def served(message: Message) -> str | None:
    value = _metadata(message, "envoy.lb", f"{DESTINATION}-served")
    return None if value is None else str(value.string_value)


def destination(
    endpoints: Iterable[str], dropped: Iterable[str], added: Mapping[str, str]
) -> Message:
    value = ",".join(endpoints)
    removed = sorted(set(dropped) - {DESTINATION, *added})
    changes = {"set_headers": _set({DESTINATION: value, **added}), "remove_headers": removed}
    message = ProcessingResponse(request_headers={"response": {"header_mutation": changes}})
    message.dynamic_metadata.update({"envoy.lb": {DESTINATION: value}})
    return message


def unchanged(kind: str) -> Message:
    return ProcessingResponse(**{kind: {}})


def chunks(kind: str, body: bytes, end: bool) -> Iterator[Message]:
    """In this mode, a gateway passes on only what it is given back."""
    for start in range(0, len(body) or 1, _CHUNK_BYTES):
        stop = start + _CHUNK_BYTES
        chunk = {"body": body[start:stop], "end_of_stream": end and stop >= len(body)}
        answer = {"response": {"body_mutation": {"streamed_response": chunk}}}
        yield ProcessingResponse(**{kind: answer})


def immediate(reply: Response) -> Message:
    named = {name: value for name, value in reply.headers.items() if name != "content-length"}
    status, changes = {"code": reply.status_code}, {"set_headers": _set(named)}
    return ProcessingResponse(
        immediate_response={"status": status, "headers": changes, "body": reply.body}
    )


def immediate_grpc(error: RequestError) -> Message:
    """For a gRPC client. The gateway sends it trailers alone, with the body as their message."""
    reply = {
        "status": {"code": status_of(error)},
        "grpc_status": {"status": grpc_wire.status_of(error)},
        "headers": {"set_headers": _set(grpc_wire.ACCEPTED_ENCODINGS)},
        "body": str(error).encode(errors="backslashreplace"),
    }
    return ProcessingResponse(immediate_response=reply)


def _metadata(message: Message, space: str, key: str) -> Message | None:
    return message.metadata_context.filter_metadata[space].fields.get(key)


def _set(headers: Mapping[str, str]) -> list[Message]:
    overwrite = HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD
    return [
        {"header": {"key": name, "raw_value": value.encode()}, "append_action": overwrite}
        for name, value in headers.items()
    ]
