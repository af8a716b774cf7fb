"""What the server and the batch runner ask of any dialect's reply."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

import msgspec

from tokenmill.outputs import CompletionOutput, RequestOutput, ToolCall
from tokenmill.protocols.fields import Json, well_formed

CLIENTS_FAULT = "invalid_prompt"  # The code that Responses has for it.
SSE, NDJSON = "text/event-stream; charset=utf-8", "application/x-ndjson"


def draft_counts(outputs: Iterable[RequestOutput]) -> Json:
    """Counts of draft tokens, under the names that OpenAI's usage has for `prediction`."""
    metrics = [output.metrics for output in outputs]
    accepted = sum(one.accepted_tokens for one in metrics)
    rejected = sum(one.drafted_tokens for one in metrics) - accepted
    return {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": rejected}


def call_arguments(text: str) -> Json | None:
    """A call's arguments as an object. None if they are not one, as when a limit cut them short."""
    try:
        arguments = well_formed(json.loads(text))
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


class ReplyWriter(ABC):
    """Writes one reply, whole or as events. An output comes with the index of its prompt."""

    media_type = SSE
    closing_frame = b""

    @abstractmethod
    def whole(self, outputs: dict[int, RequestOutput]) -> Json: ...

    def first_chunks(self) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def chunks(self, place: int, output: RequestOutput) -> Iterator[Json]: ...

    @abstractmethod
    def last_chunks(self) -> Iterator[Json]: ...

    @abstractmethod
    def failure(self, message: str, code: str = "server_error") -> Json:
        """The event that ends a stream in their place."""

    @abstractmethod
    def idle_frame(self) -> bytes:
        """For a stream that has been quiet."""

    def frame(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))

    def problem(self, choice: CompletionOutput) -> str | None:
        """Why an end that the dialect cannot put in a reply is a failure."""
        if choice.finish_reason == "abort":
            return "the server is stopping, or the client reads too slowly"
        return choice.finish_detail if choice.finish_reason == "error" else None


class BlockWriter(ReplyWriter):
    """A reply of one choice, as a run of blocks: reasoning, text, and one for each call."""

    _open: str | int | None = None  # The kind of block, or the call's index.
    output: RequestOutput | None = None  # The latest.
    tokens = 0

    @abstractmethod
    def begin(self, block: str | ToolCall) -> Iterator[Json]: ...

    @abstractmethod
    def extend(self, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def end(self, *, whole: bool) -> Iterator[Json]: ...

    @abstractmethod
    def reply(self) -> Json: ...

    def whole(self, outputs: dict[int, RequestOutput]) -> Json:
        list(self.chunks(0, outputs[0]))
        return self.reply()

    def chunks(self, place: int, output: RequestOutput) -> Iterator[Json]:
        [choice] = output.outputs
        self.output, self.tokens = output, self.tokens + len(choice.token_ids)
        texts = ("reasoning", choice.reasoning), ("text", choice.text)
        parts: list[tuple[str | ToolCall, str]] = [part for part in texts if part[1]]
        for block, text in parts + [(call, call.arguments) for call in choice.tool_calls]:
            if (key := block if isinstance(block, str) else block.index) != self._open:
                yield from self._close(whole=True)
                self._open = key
                yield from self.begin(block)
            if text:
                yield from self.extend(text)
        if choice.finished():
            yield from self._close(whole=choice.finish_reason == "stop")

    def _close(self, *, whole: bool) -> Iterator[Json]:
        if self._open is not None:
            self._open = None
            yield from self.end(whole=whole)
