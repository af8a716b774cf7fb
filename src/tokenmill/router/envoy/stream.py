"""One HTTP request as a gateway shows it: headers, body and trailers, out and back."""

import contextlib
import functools
import logging
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from urllib.parse import unquote

from starlette.datastructures import Headers

from tokenmill.errors import RequestError
from tokenmill.router import parsers
from tokenmill.router.envoy import grpc_wire, messages, vllm_grpc
from tokenmill.router.envoy.candidates import CandidateFinder, Candidates
from tokenmill.router.envoy.discovery import endpoint
from tokenmill.router.envoy.messages import Message
from tokenmill.router.envoy.usage import GrpcReply, JsonReply, UsageMetrics
from tokenmill.router.proxy import ROUTING_HEADERS
from tokenmill.server import logs
from tokenmill.server.errors import refusal, status_of
from tokenmill.server.keys import Keys

logger = logging.getLogger(__name__)

Send = Callable[[Message], Awaitable[None]]

_PREAMBLE = 3  # A stream of events may send so many chunks before its prompt is computed.


class GatewayStream:
    """The `ext_proc` messages of one HTTP request.

    A claimed request waits for its whole body. Any other goes at once: it may never end.
    """

    def __init__(
        self, finder: CandidateFinder, keys: Keys, usage: UsageMetrics, most_bytes: int, send: Send
    ) -> None:
        self._finder, self._fleet, self._send = finder, finder.fleet, send
        self._keys, self._usage, self._most_bytes = keys, usage, most_bytes
        self._expected, self._headers = {"request_headers"}, Headers()
        self._method = self._path = ""
        self._parser: parsers.RequestParser | vllm_grpc.Method | None = None
        self._body: bytearray | None = None  # While a claimed request has no worker.
        self._attempts, self._held = self._fleet.new_attempts(), contextlib.ExitStack()
        self._reply: JsonReply | GrpcReply | None = None
        self._reply_chunks = 0

    async def run(self, incoming: AsyncIterator[Message]) -> None:
        try:
            async for message in incoming:
                await self._on_message(message)
        except RequestError as error:
            what = logs.target(self._method, self._path)
            logger.info(f"{what} {status_of(error)}: {logs.cause(error)}")
            await self._refuse(error)
        except Exception:  # If the call failed, a gateway might pass the request on unchecked.
            logger.exception("a request failed")
            bug = RequestError("internal error; see the picker's log", code="server_error")
            await self._refuse(bug)
        finally:
            self._held.close()

    async def _refuse(self, error: RequestError) -> None:
        if grpc_wire.is_grpc(self._headers):
            await self._send(messages.immediate_grpc(error))
        else:
            await self._send(messages.immediate(refusal(self._path, error)))

    async def _on_message(self, message: Message) -> None:
        kind = message.WhichOneof("request") or "an empty message"
        if kind not in self._expected:
            raise RequestError(f"the gateway sent {kind} out of order", code="server_error")
        side, _, section = kind.partition("_")
        part = getattr(message, kind)
        data = part.body if section == "body" else b""
        ended = section == "trailers" or part.end_of_stream
        self._expected -= {f"{side}_headers", f"{side}_body", f"{side}_trailers"}
        if not ended:
            self._expected |= {f"{side}_body", f"{side}_trailers"}

        if kind == "request_headers":
            await self._on_request_headers(message)
        elif kind == "response_headers":
            self._on_response_headers(message)
        if side == "response":
            self._on_response_body(data, ended)
        elif self._body is not None:
            self._body += data
            if len(self._body) > self._most_bytes:
                raise grpc_wire.too_large("the body", self._most_bytes)
            if not ended:
                return
            data, self._body = bytes(self._body), None
            await self._route(await self._candidates_for(data))

        if data or section == "body":
            for chunk in messages.chunks(f"{side}_body", data, ended and section == "body"):
                await self._send(chunk)
        if section == "trailers" or kind == "response_headers":
            await self._send(messages.unchanged(kind))

    async def _on_request_headers(self, message: Message) -> None:
        self._headers = headers = messages.headers(message.request_headers)
        self._subset, self._method = messages.subset(message), headers.get(":method", "")
        self._path = path = unquote(re.split("[?#]", headers.get(":path", ""))[0])
        if not messages.streams(message):
            why = "the gateway's request_body_mode and response_body_mode must be"
            raise RequestError(f"{why} FULL_DUPLEX_STREAMED", code="server_error")
        keyless = path == "/health" or self._method == "OPTIONS"
        self._tenant = "" if keyless else self._keys.tenant(headers)
        if parsers.claims_path(self._method, path):  # Some servers read an untyped body as JSON.
            self._parser = parsers.claim(path, headers.get("content-type") or "application/json")
        else:  # And some read a call as protobuf whatever its type.
            self._parser = vllm_grpc.METHODS.get(path)
        if self._parser:
            self._body = bytearray()
        else:
            await self._route(self._finder.unclaimed(path, self._tenant))

    async def _candidates_for(self, body: bytes) -> Candidates:
        if isinstance(self._parser, vllm_grpc.Method):
            deframer = grpc_wire.Deframer(self._headers, self._most_bytes)
            return await self._finder.claimed_call(self._parser, deframer, body, self._tenant)
        assert self._parser
        return await self._finder.claimed(self._parser, body, self._tenant)

    async def _route(self, candidates: Candidates) -> None:
        self._candidates, workers = candidates, candidates.eligible(self._subset)
        is_below_share = functools.partial(self._finder.slots.is_below_share, self._tenant)
        self._fleet.picker.admit([one.load for one in workers], is_below_share)
        worker = self._attempts.begin(candidates.request, workers)
        self._held.callback(self._attempts.release)
        self._finder.slots.take(self._tenant, 1, self._held, needs=None)
        # A fallback gets the same headers, and those may hold a key for one kind of worker.
        fallbacks = self._attempts.fallbacks(one for one in workers if one.proven == worker.proven)
        dropped = [name for name in self._headers if name.encode().startswith(ROUTING_HEADERS)]
        if candidates.stores:  # The reply's id must be readable.
            dropped.append("accept-encoding")
        self._expected.add("response_headers")
        added = self._key_for_other_server()
        if added is not None:
            dropped += "authorization", "x-api-key"
        endpoints = map(endpoint, [worker, *fallbacks])
        await self._send(messages.destination(endpoints, dropped, added or {}))

    def _key_for_other_server(self) -> dict[str, str] | None:
        """The headers that replace the client's key, or None if that goes on to the worker."""
        if self._attempts.worker.proven:
            return None
        if key := self._fleet.routing.worker_key:
            if self._tenant:  # Only a client whose own key was checked may use it.
                return {"authorization": f"Bearer {key}"}
            if self._keys.required:  # A route that needs no key.
                return {}
        return {} if self._keys.has_secret(self._headers) else None

    def _on_response_headers(self, message: Message) -> None:
        served = messages.served(message)
        actual = [one for one in self._fleet.workers if endpoint(one) == served]
        if actual and self._attempts.worker not in actual:  # The gateway fell back on another.
            self._attempts.begin(self._candidates.request, actual)
        self._reply = reply = self._new_reply(messages.headers(message.response_headers))
        if reply:  # Also if the client hangs up.
            self._held.callback(lambda: self._usage.add(self._attempts.worker, reply.tokens()))

    def _new_reply(self, headers: Headers) -> JsonReply | GrpcReply | None:
        if isinstance(self._parser, vllm_grpc.Method):
            return GrpcReply(self._parser, headers, self._most_bytes)
        if self._candidates.stores:  # Its id is needed, whatever its size.
            return JsonReply(headers, sys.maxsize)
        if self._parser and not self._parser.skips_reply:
            return JsonReply(headers, self._most_bytes)
        return None

    def _on_response_body(self, data: bytes, ended: bool) -> None:
        """Before the client has the data, so that its next request finds the stored response."""
        if reply := self._reply:
            reply.feed(data, ended)
        if isinstance(reply, JsonReply) and self._candidates.stores:
            self._fleet.affinity.remember(self._tenant, reply.id, self._attempts.worker)
        self._reply_chunks += bool(data)
        if ended:
            self._held.close()
        elif self._reply_chunks > (0 if isinstance(reply, GrpcReply) else _PREAMBLE):
            self._attempts.prefilled()
