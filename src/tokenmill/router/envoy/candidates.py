"""What a request asks of a worker, and which workers may have it. It knows no `ext_proc`."""

import contextlib
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from tokenmill.errors import RequestError
from tokenmill.frontend import preparation
from tokenmill.frontend.service import Caller, Service
from tokenmill.params import LoRARequest, SamplingParams
from tokenmill.protocols.bodies import check_shape
from tokenmill.protocols.fields import Body, SamplingBody
from tokenmill.protocols.responses import ResponsesBody
from tokenmill.router.envoy.discovery import endpoint
from tokenmill.router.envoy.grpc_wire import Deframer
from tokenmill.router.envoy.vllm_grpc import Method
from tokenmill.router.fleet import Fleet
from tokenmill.router.parsers import RequestParser
from tokenmill.router.picker import RoutingRequest
from tokenmill.router.proxy import open_to
from tokenmill.router.response_affinity import stored_id
from tokenmill.router.split import decoders
from tokenmill.router.worker import Worker
from tokenmill.server.admission import AdmissionLimiter
from tokenmill.text.content_parts import KINDS, take_media
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat

_CHARACTERS_A_TOKEN = 32  # Text beyond that is too long for its context, and slow to tokenise.
_NO_CONVERSATIONS = "conversations are not served behind a gateway; use previous_response_id"


@dataclass
class Candidates:
    """The workers that may take a request, and what the picker knows of that request."""

    request: RoutingRequest
    workers: list[Worker]
    stores: bool = False  # The worker will keep the response.

    def eligible(self, subset: Collection[str] | None) -> list[Worker]:
        """`subset` is the gateway's, of endpoints or bare addresses."""
        workers = [one for one in self.workers if one.healthy]
        if subset is not None:
            workers = [one for one in workers if any(name in subset for name in _names(one))]
        return decoders(workers)


class CandidateFinder:
    """Finds a request's `Candidates`, from its body if a parser claims it, or from its path."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        # It only counts each key's requests. The workers' capacity is the limit.
        self.slots = AdmissionLimiter(0)

    def unclaimed(self, path: str, tenant: str) -> Candidates:
        if re.match("/+cluster/", path):
            raise RequestError("a worker's routes for routers are not served", code="not_found")
        if re.match("/+v1/conversations(/|$)", path):
            raise RequestError(_NO_CONVERSATIONS)
        if id := stored_id(path):
            return Candidates(RoutingRequest(), [self.fleet.affinity.require(tenant, id)])
        return Candidates(RoutingRequest(), open_to(path, self.fleet.healthy))

    async def claimed(self, parser: RequestParser, data: bytes, tenant: str) -> Candidates:
        preparation.charge_to(tenant, len(data))
        body, request = await preparation.run(_read, parser, data)
        fleet, stores = self.fleet, parser.stores(body)
        if isinstance(body, ResponsesBody) and body.needs_store():
            if not (workers := fleet.affinity.previous(tenant, body, _NO_CONVERSATIONS)):
                message = "behind a gateway, an item_reference needs previous_response_id"
                raise RequestError(message, "input")
            return Candidates(request, workers, stores)

        workers = fleet.able_workers(body.model, parser.tasks)
        # If none takes the name or the task, a worker's own refusal says why.
        if not workers and (body.model in fleet.offers or not fleet.registry.lists(body.model)):
            workers = fleet.healthy
        if not (ours := [one for one in workers if one.ours]):
            return Candidates(request, workers, stores)
        hashed = RoutingRequest()  # Our workers report blocks of tokens, which text cannot match.
        if isinstance(body, SamplingBody) and not parser.skips_reply:
            with contextlib.suppress(RequestError):  # That too is the worker's to refuse.
                hashed = await self._as_tokens(body, tenant)
        return Candidates(hashed._replace(choices=request.choices), ours, stores)

    async def claimed_call(
        self, method: Method, deframer: Deframer, data: bytes, tenant: str
    ) -> Candidates:
        """A gRPC call names no model, so any worker may have it."""
        preparation.charge_to(tenant, deframer.most_bytes_from(data))
        request = await preparation.run(lambda: method.read_request(deframer.only_message(data)))
        return Candidates(request, self.fleet.healthy)

    async def _as_tokens(self, body: SamplingBody, tenant: str) -> RoutingRequest:
        # On /v1/messages, a worker with one generator answers to any name.
        name = body.model if self.fleet.registry.lists(body.model) else None
        model = self.fleet.registry.find(name, ["generate"])
        if not isinstance(service := self.fleet.loaded().get(model), Service):
            return RoutingRequest()
        lora = model.adapters.get(name or "")
        return await preparation.run(_hashed, model.name, service, body, Caller(tenant), lora)


def _names(worker: Worker) -> tuple[str, str]:
    return endpoint(worker), endpoint(worker).rpartition(":")[0].strip("[]")


def _read(parser: RequestParser, data: bytes) -> tuple[Body, RoutingRequest]:
    check_shape(data)
    return parser.read(data)


def _hashed(
    model: str, service: Service, body: SamplingBody, caller: Caller, lora: LoRARequest | None
) -> RoutingRequest:
    """Media stay unread, so the blocks from the first one on match no worker's."""
    prompt = replace(body.generation(service.defaults).prompts[0], media=(), media_spans=None)
    if isinstance(chat := prompt.content, Chat):
        messages, _ = take_media(chat.messages, KINDS, prompt.field)
        prompt = replace(prompt, content=replace(chat, messages=messages))
    if len(str(prompt.content)) > _CHARACTERS_A_TOKEN * service.engine.limits.context:
        return RoutingRequest()
    # With no chat and no parameters, there is no grammar to compile.
    bare = Prompt(service.tokenize(prompt), cache_salt=prompt.cache_salt)
    request = service.prepare(bare, SamplingParams(), caller=caller, lora=lora).request
    return RoutingRequest.of(model, request, service.engine.limits.short_context)
