"""Anthropic's /v1/messages: the reply, its events and its errors."""

import hashlib
from collections.abc import Iterator

from tokenmill.outputs import RequestOutput, ToolCall
from tokenmill.protocols import opaque
from tokenmill.protocols.dialect import CLIENTS_FAULT, BlockWriter, call_arguments, draft_counts
from tokenmill.protocols.fields import Json
from tokenmill.protocols.items import new_id
from tokenmill.protocols.messages import MessagesBody

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_LIMITS = {"output": "max_tokens", "context": "model_context_window_exceeded"}
# For each type of block: the type of its deltas, and their field.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


def error_body(message: str, status: int) -> Json:
    kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessagesWriter(BlockWriter):
    def __init__(self, body: MessagesBody, model: str) -> None:
        self._head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model}
        self._body = body
        self._hidden = body.thinking.get("display") == "omitted"
        self._blocks: list[Json] = []
        self._text = ""  # Of the open block.

    def chunks(self, place: int, output: RequestOutput) -> Iterator[Json]:
        if self.output is None:  # Only now are the cache reads known.
            self.output = output
            no_stop = {"stop_reason": None, "stop_sequence": None}
            message = self._head | no_stop | {"content": [], "usage": self._usage()}
            yield {"type": "message_start", "message": message}
        yield from super().chunks(place, output)

    def begin(self, block: str | ToolCall) -> Iterator[Json]:
        empty: Json = {"type": "text", "text": ""}
        if isinstance(block, ToolCall):
            empty = {"type": "tool_use", "id": block.id, "name": block.name, "input": {}}
            if toolset := self._body.active_tools.own.get(block.name, {}).get("namespace"):
                empty |= {"name": block.name.removeprefix(f"{toolset}."), "toolset_name": toolset}
        elif block == "reasoning":
            empty = {"type": "thinking", "thinking": "", "signature": ""}
        self._blocks.append(empty.copy())
        self._text = ""
        yield self._event("start", content_block=empty)

    def extend(self, text: str) -> Iterator[Json]:
        kind, field = _DELTAS[self._blocks[-1]["type"]]
        self._text += text
        if not (self._hidden and field == "thinking"):
            yield self._event("delta", delta={"type": kind, field: text})

    def end(self, *, whole: bool) -> Iterator[Json]:
        block = self._blocks[-1]
        if block["type"] == "tool_use":
            block["input"] = call_arguments(self._text) or {}
        elif block["type"] == "text":
            block["text"] = self._text
        else:
            if self._hidden:  # The next prompt needs it, and the client sends the signature back.
                block["signature"] = opaque.pack(self._text)
            else:  # Clients keep only signed blocks. Nothing checks it.
                digest = hashlib.sha256(self._text.encode()).hexdigest()
                block |= {"thinking": self._text, "signature": digest}
            yield self._event(
                "delta", delta={"type": "signature_delta", "signature": block["signature"]}
            )
        yield self._event("stop")

    def last_chunks(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def reply(self) -> Json:
        return self._head | {"content": self._blocks, "usage": self._usage()} | self._stop()

    def failure(self, message: str, code: str) -> Json:
        return error_body(message, 400 if code == CLIENTS_FAULT else 500)

    def idle_frame(self) -> bytes:
        return self.frame({"type": "ping"})

    def _event(self, name: str, **fields: Json) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def _stop(self) -> Json:
        assert self.output
        [choice], sequence = self.output.outputs, None
        reason = _LIMITS.get(choice.finish_detail or "", "end_turn")
        if choice.finish_detail == "tool_calls":
            reason = "tool_use"
        elif isinstance(choice.stop_reason, str):
            reason, sequence = "stop_sequence", choice.stop_reason
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        assert self.output
        cached, [choice] = self.output.num_cached_tokens, self.output.outputs
        return {
            "input_tokens": self.output.num_prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": self.tokens,
            "output_tokens_details": {"thinking_tokens": choice.reasoning_tokens}
            | draft_counts([self.output]),
        }
