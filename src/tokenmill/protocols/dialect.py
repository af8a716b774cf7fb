"""What the server and the batch runner ask of any dialect's reply."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

import msgspec

from tokenmill.outputs import CompletionOutput, RequestOutput, ToolCall
from tokenmill.protocols.fields import Json, well_formed

CLIENTS_FAULT = "invalid_prompt"  # The code that Responses has for it.
SSE, NDJSON = "text/event-stream; charset=utf-8", "application/x-ndjson"
IDLE_FRAME, DONE_FRAME = b": waiting\n\n", b"data: [DONE]\n\n"
CUT_SHORT = "the server is stopping, or the client reads too slowly"


def data_frame(event: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(event)


def error_body(
    message: str, status: int, param: str | None = None, code: str | None = None
) -> Json:
    """An error in OpenAI's shape."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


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
    """Writes one reply in a dialect, whole or as events. Frames and errors default to OpenAI's.

    An output comes with the index of its prompt.
    """

    media_type = SSE
    closing_frame = b""

    @abstractmethod
    def whole(self, outputs: dict[int, RequestOutput]) -> Json: ...

    def first_chunks(self) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def chunks(self, place: int, output: RequestOutput) -> Iterator[Json]: ...

    def last_chunks(self) -> Iterator[Json]:
        yield from ()

    def failure(self, message: str, code: str) -> Json:
        """The event that ends a stream in place of the last chunks."""
        return error_body(message, 400 if code == CLIENTS_FAULT else 500)

    def idle_frame(self) -> bytes:
        """For a stream that has been quiet."""
        return IDLE_FRAME

    def frame(self, event: Json) -> bytes:
        return data_frame(event)

    def problem(self, choice: CompletionOutput) -> str | None:
        """Why an end that the dialect cannot put in a reply is a failure."""
        if choice.finish_reason == "abort":
            return CUT_SHORT
        return choice.finish_detail if choice.finish_reason == "error" else None


class BlockWriter(ReplyWriter):
    """Writes a reply of one choice as a run of blocks: reasoning, text, and one for each call."""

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

    def frame(self, event: Json) -> bytes:
        return b"event: %b\n%b" % (event["type"].encode(), data_frame(event))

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
