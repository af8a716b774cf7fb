"""What the replies of chat, completions and generate share."""

import functools
import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Generic, TypeVar

import msgspec

from tokenmill.outputs import CompletionOutput, Logprob, RequestOutput
from tokenmill.protocols.dialect import DONE_FRAME, ReplyWriter, draft_counts
from tokenmill.protocols.fields import GenerationBody, Json
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.identity import MIXED

BodyType = TypeVar("BodyType", bound=GenerationBody)


class _Scored(msgspec.Struct, gc=False):
    """One token's log-probability. A reply can have a million, and a dict is far larger."""

    token: str
    logprob: float
    bytes: tuple[int, ...]


class _ScoredId(_Scored, gc=False):
    token_id: int


class ChoicesWriter(ReplyWriter, Generic[BodyType]):
    """Writes a reply as OpenAI's list of choices, whole or in chunks."""

    closing_frame = DONE_FRAME
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: BodyType, model: str, tokenizer: Tokenizer) -> None:
        self.body, self.tokenizer = body, tokenizer
        self._head: Json = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": None,
        }
        self._begun: set[int] = set()
        self._prompts: dict[int, RequestOutput] = {}
        self._completion_tokens = 0
        self._reasoning_tokens: dict[int, int] = {}

    @abstractmethod
    def choices(
        self, index: int, output: RequestOutput, choice: CompletionOutput, first: bool
    ) -> Iterator[Json]:
        """The dialect's own fields of a choice. A delta may take more than one chunk."""

    def opening_fields(self, output: RequestOutput) -> Json:
        """Top-level fields of a whole reply, or of its first chunk."""
        return self.prompt_fields(output)

    def whole(self, outputs: dict[int, RequestOutput]) -> Json:
        choices = [choice for item in sorted(outputs.items()) for choice in self._choices(*item)]
        reply = self._head | {"choices": choices, "usage": self._usage()}
        return reply | self.opening_fields(outputs[0])

    def chunks(self, place: int, output: RequestOutput) -> Iterator[Json]:
        extra = {} if self._begun else self.opening_fields(output)
        options = self.body.stream_options
        for choice in self._choices(place, output):
            if options.include_usage:
                extra["usage"] = self._usage() if options.continuous_usage_stats else None
            yield self._head | {"choices": [choice]} | extra
            extra = {}

    def last_chunks(self) -> Iterator[Json]:
        if self.body.stream_options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    def problem(self, choice: CompletionOutput) -> str | None:
        return None if choice.finish_reason == "abort" else super().problem(choice)

    def scored(self, choice: CompletionOutput, top: int, *, with_ids: bool = False) -> Json:
        """Its log-probabilities, as chat writes them."""
        if choice.logprobs is None:
            return {}

        @functools.cache
        def spelled(id: int) -> tuple[str, tuple[int, ...]]:
            return self.token_name(id), tuple(self.tokenizer.token_bytes(id))

        def entry(id: int, scores: dict[int, Logprob]) -> _Scored:
            name, piece = spelled(id)
            fields = name, scores[id].logprob, piece
            return _ScoredId(*fields, id) if with_ids else _Scored(*fields)

        def with_others(token: int, scores: dict[int, Logprob]) -> Json:
            likeliest = sorted(scores, key=lambda id: scores[id].rank)[:top]
            own = msgspec.structs.asdict(entry(token, scores))
            return own | {"top_logprobs": [entry(id, scores) for id in likeliest]}

        return {"logprobs": {"content": list(map(with_others, choice.token_ids, choice.logprobs))}}

    def prompt_fields(self, output: RequestOutput) -> Json:
        fields: Json = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = output.prompt_logprobs
        return fields

    def token_name(self, id: int) -> str:
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{id}"
        piece = self.tokenizer.token_bytes(id)
        try:
            return piece.decode()
        except UnicodeDecodeError:  # Part of a character. OpenAI's spelling keeps these apart.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _choices(self, place: int, output: RequestOutput) -> Iterator[Json]:
        self._prompts[place] = output
        if own := output.system_fingerprint:  # Each prompt may have had another worker.
            is_same = self._head["system_fingerprint"] in (None, own)
            self._head["system_fingerprint"] = own if is_same else MIXED
        for choice in output.outputs:
            index = place * self.body.n + choice.index
            first = index not in self._begun
            self._begun.add(index)
            self._completion_tokens += len(choice.token_ids)
            self._reasoning_tokens[index] = choice.reasoning_tokens
            common: Json = {"index": index, "logprobs": None, "finish_reason": None}
            *openings, last = self.choices(index, output, choice, first)
            yield from (common | opening for opening in openings)
            if choice.finished():
                common["finish_reason"] = choice.finish_reason
                common["stop_reason"] = choice.stop_reason
                common["finish_detail"] = choice.finish_detail
                if self.body.use_beam_search:
                    common["cumulative_logprob"] = choice.cumulative_logprob
            if self.body.return_token_ids:
                common["token_ids"] = choice.token_ids
            if self.body.return_weight_versions:
                common["weight_versions"] = choice.weight_versions
            yield common | last

    def _usage(self) -> Json:
        prompt_tokens = sum(output.num_prompt_tokens for output in self._prompts.values())
        cached_tokens = sum(output.num_cached_tokens for output in self._prompts.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": sum(self._reasoning_tokens.values())}
            | draft_counts(self._prompts.values()),
        }
