"""Which requests the router understands, and what it reads from them and their replies."""

import json
import re
from dataclasses import dataclass
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.protocols import bodies, ollama, pooling
from tokenmill.protocols.chat import ChatBody
from tokenmill.protocols.completions import CompletionBody
from tokenmill.protocols.fields import UNSUPPORTED, Body, Json, SamplingBody
from tokenmill.protocols.fim import FimBody
from tokenmill.protocols.infill import SWITCHED_OFF, InfillBody
from tokenmill.protocols.messages import MessagesBody
from tokenmill.protocols.responses import ResponsesBody
from tokenmill.protocols.responses_compaction import CompactBody
from tokenmill.protocols.tokens import DetokenizeBody, GenerateBody, TokenizeBody
from tokenmill.router.picker import RoutingRequest
from tokenmill.server.serving import ANY_TASK
from tokenmill.text.fim import Infill
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat

BYTES_A_TOKEN = 4  # Without the worker's tokenizer, text stands in for tokens.
MOST_HASHED_TOKENS = 2**17  # An image's file is text too.
_NEVER_PASSED = {"kv_transfer_params"}  # It names a host for the worker to connect to.


class _Named(msgspec.Struct):
    model: str | None = None


@dataclass(frozen=True)
class RequestParser:
    """Reads one route's bodies, as far as routing needs."""

    body: type[Body]
    tasks: tuple[str, ...] = ("generate",)
    skips_reply: bool = False  # It holds no usage.
    can_store: bool = False  # Other routes take the same body, and ignore its `store`.

    def stores(self, body: Body) -> bool:
        """Whether the worker will keep the response, so that later requests must go there."""
        return self.can_store and isinstance(body, ResponsesBody) and body.store

    def model(self, data: bytes) -> str | None:
        """All that it takes to tell whether the router's own app answers."""
        try:
            return msgspec.json.decode(data, type=_Named).model
        except (ValueError, msgspec.DecodeError):
            # The slower reader takes more, and names the fault.
            return self.read(data)[0].model

    def read(self, data: bytes) -> tuple[Body, RoutingRequest]:
        """For a request that is passed on. Fields that only we lack are the worker's to judge."""
        fields = bodies.parse(data)
        if isinstance(fields, dict):
            foreign = UNSUPPORTED.keys() - self.body.model_fields.keys() - _NEVER_PASSED
            if self.body is InfillBody:
                foreign |= SWITCHED_OFF.keys()
            fields = {name: value for name, value in fields.items() if name not in foreign}
        body = self.body.read(fields)
        stored = isinstance(body, ResponsesBody) and body.needs_store()
        if stored or self.skips_reply or not isinstance(body, SamplingBody):
            return body, RoutingRequest()
        generation = body.generation({})
        blocks = _blocks(body.model, generation.prompts[0])
        choices = len(generation.prompts) * generation.params.n
        return body, RoutingRequest(blocks, len(blocks) * BLOCK_SIZE, choices)


TOKENIZE = RequestParser(TokenizeBody, ANY_TASK, skips_reply=True)
_PARSERS = {
    "/v1/completions": RequestParser(CompletionBody),
    "/v1/chat/completions": RequestParser(ChatBody),
    "/v1/fim/completions": RequestParser(FimBody),
    "/infill": RequestParser(InfillBody),
    "/v1/messages": RequestParser(MessagesBody),
    "/v1/responses": RequestParser(ResponsesBody, can_store=True),
    "/v1/responses/compact": RequestParser(CompactBody),
    "/inference/v1/generate": RequestParser(GenerateBody),
    "/v1/completions/render": RequestParser(CompletionBody, skips_reply=True),
    "/v1/chat/completions/render": RequestParser(ChatBody, skips_reply=True),
    "/v1/messages/count_tokens": RequestParser(MessagesBody, skips_reply=True),
    "/v1/responses/input_tokens": RequestParser(ResponsesBody, skips_reply=True),
    "/tokenize": TOKENIZE,
    "/detokenize": RequestParser(DetokenizeBody, ANY_TASK, skips_reply=True),
    "/api/chat": RequestParser(ollama.OllamaChatBody, skips_reply=True),
    "/api/generate": RequestParser(ollama.OllamaGenerateBody, skips_reply=True),
    "/api/embed": RequestParser(ollama.OllamaEmbedBody, ("embed",), skips_reply=True),
    "/api/embeddings": RequestParser(ollama.OllamaEmbeddingBody, ("embed",), skips_reply=True),
    **{path: RequestParser(body, body.tasks) for path, body in pooling.ROUTES.items()},
}


def claims_path(method: str, path: str) -> bool:
    return method == "POST" and path in _PARSERS


def claim(path: str, content_type: str) -> RequestParser | None:
    media_type = content_type.partition(";")[0].strip().lower()
    return _PARSERS.get(path) if re.fullmatch(r"application/(.+\+)?json", media_type) else None


def estimated_blocks(prompt: bytes, *scope: str | None) -> list[int]:
    """The chained hashes of its full blocks, for workers that do not report their own."""
    blocks, hash = [], xxh3_64_intdigest(ascii(scope).encode())
    size, length = BLOCK_SIZE * BYTES_A_TOKEN, min(len(prompt), MOST_HASHED_TOKENS * BYTES_A_TOKEN)
    for stop in range(size, length + 1, size):
        blocks.append(hash := xxh3_64_intdigest(prompt[stop - size : stop], hash))
    return blocks


def _blocks(model: str | None, prompt: Prompt) -> list[int]:
    content: Any = prompt.content
    if isinstance(content, Chat):
        content = [[tool.declaration() for tool in content.toolbox.listed], content.messages]
    elif isinstance(content, Infill):
        content = content.texts()
    return estimated_blocks(json.dumps(content).encode(), model, prompt.cache_salt)


class _Part(msgspec.Struct):
    """A reply or an event. Anthropic's and the Responses' events have theirs one level down."""

    id: Any = None
    usage: Json | None = None
    type: Any = None
    error: Any = None
    message: "_Part | str | None" = None
    response: "_Part | None" = None


class ReplyReader:
    """Finds the id, the usage and any error in a reply of any dialect, whole or streamed."""

    def __init__(self) -> None:
        self.id: Any = None
        self.failed = False
        self._usage: Json = {}
        self._line = b""

    def read(self, document: bytes) -> None:
        try:
            part = msgspec.json.decode(document, type=_Part)
        except (ValueError, msgspec.DecodeError, RecursionError):
            # The reply is the worker's own affair.
            return
        part = part.response or (part.message if isinstance(part.message, _Part) else part)
        self.id = self.id or part.id
        self.failed |= bool(part.error) or part.type == "error"
        self._usage |= {name: value for name, value in (part.usage or {}).items() if value}

    def read_events(self, chunk: bytes) -> None:
        *lines, self._line = (self._line + chunk).split(b"\n")
        for line in lines:
            matters = not self.id or b'"usage"' in line or b'"error"' in line
            if matters and line.startswith(b"data:"):
                self.read(line[5:])

    def tokens(self) -> dict[str, int]:
        def count(*names: str, within: Any = self._usage) -> int:
            found = map(within.get, names) if isinstance(within, dict) else ()
            return sum(value for value in found if isinstance(value, int))

        usage = self._usage
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        apart = "cache_read_input_tokens", "cache_creation_input_tokens"  # Anthropic's.
        return {
            "in": count("prompt_tokens") or count("input_tokens", *apart),
            "cached": count("cached_tokens", within=details) or count(apart[0]),
            "out": count("completion_tokens") or count("output_tokens"),
        }
