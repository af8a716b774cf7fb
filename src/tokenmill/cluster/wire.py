"""The link between a router and a worker: one WebSocket, whose frames are lists of messages.

Tokens, blocks and the heartbeat share it, so they arrive in order, and are lost only all at once.
"""

import copy
import json
import secrets
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from tokenmill.backends.interface import Rows, SampledToken
from tokenmill.engine.interface import DEFAULT_VERSION, EncoderInput, Request
from tokenmill.errors import RequestError
from tokenmill.kv_cache.events import AllBlocksCleared, BlockStored, Change
from tokenmill.kv_cache.keys import short
from tokenmill.outputs import RequestMetrics
from tokenmill.params import SamplingParams
from tokenmill.sampling.constraints import Retries
from tokenmill.sampling.finish import Finish
from tokenmill.sampling.sampling_state import Progress
from tokenmill.text.content_parts import MediaInput, MediaKind
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat
from tokenmill.text.tools import Tool, Toolbox

# A worker gives LINK in this header of /v1/models, by which a router knows it for one of ours.
HEADER, LINK, MODEL_INFO = "x-tokenmill-link", "/cluster/v1/link", "/cluster/v1/card"
# Each end refuses any other version. Raise it in a release that changes a message, or anything that
# one carries: `ModelInfo`, `SamplingParams` or `Chat`. An end that names none has version 1.
VERSION_HEADER, VERSION = "x-tokenmill-link-version", "5"
HEARTBEAT_SECONDS = 0.25
MAX_FRAME_BYTES = 1 << 30

Adapters = tuple[tuple[str, str], ...]  # Each one's name and digest.


def mismatch(router: str, worker: str) -> str | None:
    """Why a router and a worker with these versions cannot link, if they cannot."""
    if router == worker:
        return None
    versions = f"the router's link has version {router[:9]!r} and the worker's has {worker[:9]!r}"
    return f"{versions}; run the same release of tokenmill on both"


def adapter_changed(name: str) -> RequestError:
    """The refusal of a request whose adapter's weights are no longer there."""
    why = f"the adapter {name!r} has been replaced or unloaded since this request was prepared"
    return RequestError(f"{why}; send it again", "model", "unavailable")


class _Message(msgspec.Struct, array_like=True):
    """On the wire, a message is an array of its tag and its fields."""


class LeaseInfo(msgspec.Struct, array_like=True):
    """A prompt's first blocks, which a worker keeps for another to pull."""

    id: str
    blocks: list[int]
    url: str = ""  # The router fills it in. A worker connects to no other address.


class SourceInfo(msgspec.Struct, array_like=True):
    """An encoder-decoder's source: tokens, or rows of so many `columns` of float32."""

    tokens: list[int]
    features: bytes = b""
    columns: int = 0

    @classmethod
    def of(cls, source: EncoderInput) -> "SourceInfo":
        if source.features is None:
            return cls(source.tokens)
        return cls([], source.features.tobytes(), source.features.shape[1])

    def read(self) -> list[int] | Rows:
        if not self.features:
            return self.tokens
        return np.frombuffer(self.features, np.float32).reshape(-1, self.columns)


class GenerateRequest(_Message, tag="Generate"):
    """A request, to start or to go on from `resume_from`."""

    id: int
    model: str  # Or its adapter.
    tokens: list[int]
    shared_params: str  # From `encode_shared_params`. If empty, those of the last request.
    # The router fixes these two, so that every worker gives the same tokens.
    seed: int
    context: int
    priority: int = 0
    tenant: str = ""
    label: str | None = None
    prediction: list[int] = []
    # Each item's kind, file, `low_detail`, and the start and stop of its place.
    media: list[tuple[MediaKind, bytes, bool, int, int]] = []
    resume_from: dict[int, Progress] = {}
    hands_over: bool = False
    lease: LeaseInfo | None = None
    source: SourceInfo | None = None
    adapter_digest: str | None = None  # The worker runs it on no other weights.

    @classmethod
    def of(cls, model: str, request: Request, shared: str, context: int) -> "GenerateRequest":
        seed = request.params.seed
        return cls(
            0,
            request.adapter.name if request.adapter else model,
            request.prompt,
            shared,
            secrets.randbits(64) if seed is None or seed == -1 else seed,
            context,
            request.priority,
            request.tenant,
            request.label,
            request.prediction,
            [(*item.file, item.place.start, item.place.stop) for item in request.media],
            source=SourceInfo.of(request.encoder_input) if request.encoder_input else None,
            adapter_digest=request.adapter.digest if request.adapter else None,
        )

    def read(self, shared_params: "SharedParams") -> tuple[Prompt, SamplingParams]:
        params = copy.copy(shared_params.params)
        params.seed = self.seed
        if self.resume_from:  # The prompt's scores came with the first token.
            params.prompt_logprobs = None
        prompt = Prompt(
            self.tokens,
            cache_salt=shared_params.salt,
            rendered_from=shared_params.chat,
            media=[MediaInput(kind, file, low) for kind, file, low, _, _ in self.media],
            media_spans=[range(start, stop) for *_, start, stop in self.media],
            encoder_input=self.source.read() if self.source else None,
        )
        return prompt, params


class SharedParams(NamedTuple):
    """What prompts share. It can be large, so it is sent and read only when it changes."""

    params: SamplingParams
    salt: str | None
    chat: Chat | None


def encode_shared_params(request: Request) -> str:
    """As JSON, since msgpack cannot hold all of a client's numbers and strings."""
    params, chat = vars(request.params) | {"prediction": None, "seed": None}, request.chat
    del params["output_kind"]
    return json.dumps([params, request.cache_salt, chat and _brief(chat)], default=vars)


def decode_shared_params(text: str) -> SharedParams:
    params, salt, chat = json.loads(text)
    params["logit_bias"] = {int(id): bias for id, bias in (params["logit_bias"] or {}).items()}
    return SharedParams(SamplingParams(**params), salt, chat and _chat(**chat))


def _brief(chat: Chat) -> dict[str, Any]:
    """What constrains the reply. The rest is in the tokens."""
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


class Abort(_Message, tag="Abort"):
    id: int


class ModelOffer(msgspec.Struct, frozen=True):
    """A model that a worker lists."""

    name: str
    task: str | None = None  # Another kind of server does not say.
    context: int | None = None
    adapters: Adapters = ()
    model_info: str | None = None  # The digest of a generator's.
    aliases: tuple[str, ...] = ()


class Hello(_Message, tag="Hello"):
    """A worker's first message, which it sends again when its models or adapters change."""

    offers: list[ModelOffer]
    role: str = "both"
    transfers: bool = False  # Whether it can lease blocks and pull them.


class ModelStatus(msgspec.Struct, array_like=True):
    """A generator that is in memory."""

    context: int
    digest: str | None
    numerics: str  # Its fingerprint.
    blocks: int
    used_blocks: int
    running: int
    waiting: int


def sum_gauges(statuses: list[ModelStatus]) -> dict[str, Any]:
    gauges = "blocks", "used_blocks", "running", "waiting"
    return {name: sum(getattr(one, name) for one in statuses) for name in gauges}


class Status(_Message, tag="Status"):
    """A worker's heartbeat. Its first five fields are fixed: any router must read a `mismatch`."""

    capacity: int  # For this router's requests, those that are open included.
    others: int  # Open requests that came another way.
    draining: bool
    problem: str | None
    models: dict[str, ModelStatus]


class Blocks(_Message, tag="Blocks"):
    """A change in a worker's prefix cache."""

    model: str
    change: Literal["stored", "removed", "cleared"]
    hashes: list[int]

    @classmethod
    def of(cls, model: str, change: Change) -> "Blocks":
        if isinstance(change, AllBlocksCleared):
            return cls(model, "cleared", [])
        return cls(
            model, "stored" if isinstance(change, BlockStored) else "removed", [short(change.key)]
        )


class Token(_Message, tag="Token"):
    """An engine's event."""

    id: int
    choice: int
    sampled: SampledToken | None
    finish: Finish | None
    retries: Retries | None
    cached_tokens: int
    metrics: RequestMetrics
    # Only a request's first has these.
    numerics: str | None = None  # It comes again if an update changes it.
    prompt_scores: list[SampledToken] | None = None
    lease: LeaseInfo | None = None  # With this, the choice has ended only on this worker.
    weight_version: str = DEFAULT_VERSION


class RequestFailed(_Message, tag="Failed"):
    id: int
    why: str
    param: str | None
    code: str | None


ToWorker = GenerateRequest | Abort
ToRouter = Hello | Status | Blocks | Token | RequestFailed
decode_to_worker = msgspec.msgpack.Decoder(list[ToWorker]).decode
decode_to_router = msgspec.msgpack.Decoder(list[ToRouter]).decode
encode = msgspec.msgpack.encode
