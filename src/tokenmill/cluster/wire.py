"""The link between a router and a worker: one WebSocket, whose frames are lists of messages.

Tokens, blocks and the heartbeat share it, so they arrive in order, and are lost only all at once.
"""

import copy
import json
import secrets
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import msgspec

from tokenmill.backends.interface import SampledToken
from tokenmill.engine.interface import Request
from tokenmill.outputs import RequestMetrics
from tokenmill.params import SamplingParams
from tokenmill.sampling.constraints import Retries
from tokenmill.sampling.finish import Finish
from tokenmill.sampling.sampling_state import Progress
from tokenmill.text.content_parts import ImageInput
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat
from tokenmill.text.tools import Tool, Toolbox

# A worker gives LINK in this header of /v1/models. An incompatible change needs another path.
HEADER, LINK, CARD = "x-tokenmill-link", "/cluster/v1/link", "/cluster/v1/card"
HEARTBEAT_SECONDS = 0.25
MAX_FRAME_BYTES = 1 << 30


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Lease(msgspec.Struct, array_like=True):
    """A prompt's first blocks, which a worker keeps for another to pull."""

    id: str
    blocks: list[int]
    url: str = ""  # The router fills it in. A worker connects to no other address.


class GenerateRequest(_Message):
    """A request, to start or to go on from its `record`."""

    id: int
    model: str  # Or its adapter.
    tokens: list[int]
    terms: str  # From `write_terms`. If it is empty, those of the link's last order.
    # The router fixes these two, so that every worker gives the same tokens.
    seed: int
    context: int
    priority: int = 0
    tenant: str = ""
    label: str | None = None
    prediction: list[int] = []
    pictures: list[tuple[bytes, bool, int, int]] = []  # File, coarse, the place's start and stop.
    record: dict[int, Progress] = {}
    hands_over: bool = False
    lease: Lease | None = None

    @classmethod
    def of(cls, model: str, request: Request, terms: str, context: int) -> "GenerateRequest":
        seed = request.params.seed
        return cls(
            0,
            request.adapter.name if request.adapter else model,
            request.prompt,
            terms,
            secrets.randbits(64) if seed is None or seed == -1 else seed,
            context,
            request.priority,
            request.tenant,
            request.label,
            request.prediction,
            [(*image.picture, image.place.start, image.place.stop) for image in request.images],
        )

    def read(self, terms: "SharedParams") -> tuple[Prompt, SamplingParams]:
        params = copy.copy(terms.params)
        params.seed = self.seed
        if self.record:  # The prompt's scores came with the first token.
            params.prompt_logprobs = None
        prompt = Prompt(
            self.tokens,
            cache_salt=terms.salt,
            rendered_from=terms.chat,
            images=[ImageInput(file, coarse) for file, coarse, _, _ in self.pictures],
            image_spans=[range(start, stop) for _, _, start, stop in self.pictures],
        )
        return prompt, params


class SharedParams(NamedTuple):
    """What prompts share. It can be large, so it is sent and read only when it changes."""

    params: SamplingParams
    salt: str | None
    chat: Chat | None


def write_terms(request: Request) -> str:
    """As JSON, since msgpack cannot hold all of a client's numbers and strings."""
    params, chat = vars(request.params) | {"prediction": None, "seed": None}, request.chat
    del params["output_kind"]
    return json.dumps([params, request.cache_salt, chat and _brief(chat)], default=vars)


def read_terms(text: str) -> SharedParams:
    params, salt, chat = json.loads(text)
    params["logit_bias"] = {int(id): bias for id, bias in (params["logit_bias"] or {}).items()}
    return SharedParams(SamplingParams(**params), salt, chat and _chat(**chat))


def _brief(chat: Chat) -> dict[str, Any]:
    """What steers the reply. The rest is in the tokens."""
    last = chat.messages[-1:] if chat.continue_final_message else []
    box = chat.toolbox
    tools = [(tool.name, tool.description, tool.strict, tool.text) for tool in box.declared]
    toolbox = tools, [tool.name for tool in box.callable], box.required, box.parallel
    return vars(replace(chat, messages=last, documents=None, template=None)) | {"toolbox": toolbox}


def _chat(toolbox: Any, **rest: Any) -> Chat:
    declared, callable, required, parallel = toolbox
    tools = {
        name: Tool(name, description, json.loads(text), strict, text)
        for name, description, strict, text in declared
    }
    box = Toolbox(tuple(tools.values()), tuple(tools[one] for one in callable), required, parallel)
    return Chat(**rest, toolbox=box)


class Abort(_Message):
    id: int


class Offer(msgspec.Struct, frozen=True):
    """A model that a worker lists."""

    name: str
    task: str | None = None  # Another kind of server does not say.
    context: int | None = None
    adapters: tuple[str, ...] = ()
    card: str | None = None  # The digest of a generator's.


class Hello(_Message):
    offers: list[Offer]
    role: str = "both"
    transfers: bool = False  # Whether it can lease blocks and pull them.


class Resident(msgspec.Struct, array_like=True):
    """A generator that is in memory."""

    context: int
    digest: str | None
    numerics: str  # Empty until its weights are hashed.
    blocks: int
    used_blocks: int
    running: int
    waiting: int


class Status(_Message):
    places: int  # For this router's requests, those that are open included.
    others: int  # Open requests that came another way.
    draining: bool
    problem: str | None
    residents: dict[str, Resident]


class Blocks(_Message):
    model: str
    change: Literal["stored", "removed", "cleared"]
    hashes: list[int]


class Token(_Message):
    """An engine's event."""

    id: int
    choice: int
    sampled: SampledToken | None
    finish: Finish | None
    retries: Retries | None
    cached_tokens: int
    metrics: RequestMetrics
    # Only an order's first has these.
    numerics: str | None = None
    prompt_scores: list[SampledToken] | None = None
    lease: Lease | None = None  # With this, the choice has ended only on this worker.


class Refusal(_Message):
    id: int
    why: str
    param: str | None
    code: str | None


ToWorker = GenerateRequest | Abort
ToRouter = Hello | Status | Blocks | Token | Refusal
read_orders = msgspec.msgpack.Decoder(list[ToWorker]).decode
read_reports = msgspec.msgpack.Decoder(list[ToRouter]).decode
encode = msgspec.msgpack.encode
