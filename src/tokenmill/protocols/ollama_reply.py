"""Ollama's API: the replies of chat and generate, whole or as lines of JSON."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime

from tokenmill.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall
from tokenmill.protocols.dialect import NDJSON, ReplyWriter, call_arguments
from tokenmill.protocols.fields import Json
from tokenmill.protocols.ollama import OllamaBody, OllamaChatBody, OllamaGenerateBody
from tokenmill.text.tokenizer import Tokenizer


def line(event: Json) -> bytes:
    """In ASCII, since the Python client also ends a line at U+2028 and the like."""
    return json.dumps(event, separators=(",", ":")).encode() + b"\n"


def nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(round(seconds * 1e9), 1)


def chunk(body: OllamaBody, model: str, text: str = "", **parts: object) -> Json:
    """A piece of a reply. Of `parts`, those that are empty are left out."""
    parts = {name: part for name, part in parts.items() if part}
    head = {"model": model, "created_at": datetime.now(UTC).isoformat().replace("+00:00", "Z")}
    if isinstance(body, OllamaChatBody):
        return head | {"message": {"role": "assistant", "content": text, **parts}, "done": False}
    return head | {"response": text, **parts, "done": False}


class OllamaWriter(ReplyWriter):
    """Writes one reply. Calls come whole, in the last piece that is not `done`."""

    media_type = NDJSON

    def __init__(self, body: OllamaBody, model: str, tokenizer: Tokenizer, waited: float) -> None:
        """The request has `waited` so many seconds for its model."""
        self._body, self._model, self._tokenizer = body, model, tokenizer
        self._waited, self._began = waited, time.monotonic()
        self._tokens: list[int] = []
        self._calls: dict[int, ToolCall] = {}
        self._ending: Json = {}

    def whole(self, outputs: dict[int, RequestOutput]) -> Json:
        return self._piece(outputs[0]) | self._ending

    def chunks(self, place: int, output: RequestOutput) -> Iterator[Json]:
        piece, [choice] = self._piece(output), output.outputs
        if choice.text or choice.reasoning or choice.logprobs or (self._calls and self._ending):
            yield piece

    def last_chunks(self) -> Iterator[Json]:
        yield chunk(self._body, self._model) | self._ending

    def failure(self, message: str, code: str) -> Json:
        return {"error": message}

    def frame(self, event: Json) -> bytes:
        return line(event)

    def idle_frame(self) -> bytes:
        return line(chunk(self._body, self._model))

    def _piece(self, output: RequestOutput) -> Json:
        [choice] = output.outputs
        self._tokens += choice.token_ids
        for call in choice.tool_calls:
            joined = self._calls.setdefault(call.index, replace(call, arguments=""))
            joined.arguments += call.arguments
        calls = []
        if choice.finished():
            self._ending, calls = self._end(output), list(self._whole_calls())
        piece = chunk(
            self._body, self._model, choice.text, thinking=choice.reasoning, tool_calls=calls
        )
        return piece | ({"logprobs": self._logprobs(choice)} if choice.logprobs else {})

    def _whole_calls(self) -> Iterator[Json]:
        """Arguments must be an object here, so a call that a limit has cut short is left out."""
        for call in self._calls.values():
            if (arguments := call_arguments(call.arguments)) is not None:
                function = {"index": call.index, "name": call.name, "arguments": arguments}
                yield {"id": call.id, "function": function}

    def _logprobs(self, choice: CompletionOutput) -> list[Json]:
        def entry(id: int, scores: dict[int, Logprob]) -> Json:
            piece = self._tokenizer.token_bytes(id)
            text = piece.decode(errors="replace")
            return {"token": text, "logprob": scores[id].logprob, "bytes": list(piece)}

        def with_others(token: int, scores: dict[int, Logprob]) -> Json:
            likeliest = sorted(scores, key=lambda id: scores[id].rank)[: self._body.top_logprobs]
            others = [entry(id, scores) for id in likeliest]
            return entry(token, scores) | ({"top_logprobs": others} if others else {})

        return list(map(with_others, choice.token_ids, choice.logprobs or ()))

    def _end(self, output: RequestOutput) -> Json:
        body, worked = self._body, time.monotonic() - self._began
        prefill = output.metrics.time_to_first_token or 0
        ending = {
            "done": True,
            "done_reason": output.outputs[0].finish_reason,
            "total_duration": nanoseconds(self._waited + worked),
            "load_duration": nanoseconds(self._waited),
            "prompt_eval_count": output.num_prompt_tokens,
            "prompt_eval_duration": nanoseconds(prefill),
            "eval_count": len(self._tokens),
            "eval_duration": nanoseconds(time.time() - output.metrics.arrival_time - prefill),
        }
        if isinstance(body, OllamaGenerateBody) and not (body.raw or body.suffix or body.images):
            return ending | {"context": output.prompt_token_ids + self._tokens}
        return ending
