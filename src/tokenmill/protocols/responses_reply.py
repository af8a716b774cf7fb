"""OpenAI's /v1/responses: the response and its events."""

import contextlib
import itertools
import time
from collections.abc import Iterator

import pydantic_core

from tokenmill.outputs import ToolCall
from tokenmill.protocols import opaque
from tokenmill.protocols.dialect import BlockWriter, call_arguments, draft_counts
from tokenmill.protocols.fields import Json, as_text
from tokenmill.protocols.items import new_id, new_item, output_text
from tokenmill.protocols.responses import ECHOED, ResponsesBody
from tokenmill.protocols.responses_history import asks_for_compaction
from tokenmill.protocols.typed_tools import CALL_ITEMS, call_fields

# For each type of item: what its events are called, and the field of its text.
_STREAMS = {
    "reasoning": ("reasoning_text", "text"),
    "message": ("output_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


def failed(response: Json, message: str, code: str = "server_error") -> Json:
    return response | {"status": "failed", "error": {"code": code, "message": message}}


class ResponsesWriter(BlockWriter):
    def __init__(self, body: ResponsesBody, model: str) -> None:
        self.id, conversation = new_id("resp"), body.conversation_id
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **{name: getattr(body, name) for name in ECHOED},
            "conversation": conversation and {"id": conversation},
            "truncation": "disabled",
        }
        self._body = body
        self._packs_reasoning = "reasoning.encrypted_content" in body.include or not body.store
        self._items: list[Json] = []
        self._text = ""  # Of the open item.
        self._held_as: str | None = None  # The open item is a summary, or a typed tool's call.
        self._numbers = itertools.count()

    def first_chunks(self) -> Iterator[Json]:
        for name in "created", "in_progress":
            yield {"type": f"response.{name}", "response": self.in_progress()}

    def begin(self, block: str | ToolCall) -> Iterator[Json]:
        self._text, self._held_as = "", None
        if isinstance(block, ToolCall):
            item = self._call(block)
        elif block == "reasoning":
            item = new_item("reasoning", summary=[], content=[])
        else:
            item = new_item("message", role="assistant", content=[])
            self._held_as = "compaction" if asks_for_compaction(self._body.items) else None
        self._items.append(item | {"status": "in_progress"})
        if not self._held_as:
            yield from self._added()

    def _call(self, call: ToolCall) -> Json:
        """A call of a tool that was not declared is a function's, for the client to refuse."""
        tool = self._body.active_tools.own.get(call.name, {})
        self._held_as = tool["type"] if tool.get("type") in CALL_ITEMS else None
        kind = "custom_tool_call" if tool.get("type") == "custom" else "function_call"
        item = new_item(kind, call_id=call.id, name=call.name, **{_STREAMS[kind][1]: ""})
        if namespace := tool.get("namespace"):
            item |= {"name": call.name.removeprefix(f"{namespace}."), "namespace": namespace}
        return item

    def _added(self) -> Iterator[Json]:
        yield self._event("output_item.added", item=self._items[-1].copy())
        if "content" in self._items[-1]:
            yield self._event("content_part.added", part=self._part())

    def extend(self, text: str) -> Iterator[Json]:
        self._text += text
        if (kind := self._items[-1]["type"]) != "custom_tool_call" and not self._held_as:
            yield self._event(f"{_STREAMS[kind][0]}.delta", delta=text)

    def _held_item(self) -> Json | None:
        if self._held_as == "compaction":
            return new_item("compaction", encrypted_content=opaque.pack(self._text))
        if self._held_as and (arguments := call_arguments(self._text)) is not None:
            kind, fields = CALL_ITEMS[self._held_as].type, call_fields(self._held_as, arguments)
            return fields | new_item(kind, call_id=self._items[-1]["call_id"])
        return None

    def end(self, *, whole: bool) -> Iterator[Json]:
        """A held item that was cut short stays a message, or a plain function's call."""
        if whole and (held := self._held_item()):
            self._items[-1] = held
            yield self._event("output_item.added", item=held | {"status": "in_progress"})
            yield self._event("output_item.done", item=held)
            return
        item = self._items[-1]
        name, field = _STREAMS[item["type"]]
        if self._held_as:
            text, self._text, self._held_as = self._text, "", None
            yield from self._added()
            yield from self.extend(text)
        if field == "input":
            self._text = _custom_input(self._text)
            yield self._event(f"{name}.delta", delta=self._text)
        if item["type"] == "reasoning" and self._packs_reasoning:
            item["encrypted_content"] = opaque.pack(self._text)
        yield self._event(f"{name}.done", **{field: self._text})
        if "content" in item:
            item["content"] = [self._part()]
            yield self._event("content_part.done", part=self._part())
        else:
            item[field] = self._text
        item["status"] = "completed" if whole else "incomplete"
        yield self._event("output_item.done", item=item)

    def last_chunks(self) -> Iterator[Json]:
        yield self.ending(self.reply())

    def ending(self, response: Json) -> Json:
        name = "incomplete" if response["status"] == "cancelled" else response["status"]
        return {"type": f"response.{name}", "response": response}

    def failure(self, message: str, code: str) -> Json:
        return self.ending(failed(self.in_progress(), message, code))

    def without_reply(self, input_tokens: int) -> Json:
        """Ends a response whose prompt is too long with no output, and leaves the turn open.

        Codex compacts only when `usage` says so. After a failure it sends the same prompt for good.
        """
        end = {"status": "completed", "end_turn": False, "usage": _usage(input_tokens)}
        return self.ending(self.in_progress() | end)

    def idle_frame(self) -> bytes:
        """Agents' idle timers take no notice of a comment."""
        return self.frame({"type": "response.in_progress", "response": self.in_progress()})

    def frame(self, event: Json) -> bytes:
        return super().frame(event | {"sequence_number": next(self._numbers)})

    def in_progress(self) -> Json:
        done = [item for item in self._items if item["status"] != "in_progress"]
        nothing = dict.fromkeys(["error", "incomplete_details", "usage"])
        return self._head | nothing | {"status": "in_progress", "output": done}

    def reply(self) -> Json:
        assert self.output
        [choice], read = self.output.outputs, self.output.num_prompt_tokens
        cached = self.output.num_cached_tokens
        usage = _usage(read, cached, self.tokens, choice.reasoning_tokens)
        usage["output_tokens_details"] |= draft_counts([self.output])
        end: Json = {"status": "completed", "completed_at": int(time.time())}
        if choice.finish_reason == "length":
            end = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self.in_progress() | end | {"usage": usage}

    def _part(self) -> Json:
        if self._items[-1]["type"] == "reasoning":
            return {"type": "reasoning_text", "text": self._text}
        return output_text(self._text)

    def _event(self, name: str, **fields: object) -> Json:
        item = self._items[-1]
        event: Json = {"type": f"response.{name}", "output_index": len(self._items) - 1, **fields}
        if "item" not in fields:
            event |= {"item_id": item["id"]} | ({"content_index": 0} if "content" in item else {})
        return event | {"logprobs": []} if name.startswith("output_text") else event


def _usage(read: int, cached: int = 0, written: int = 0, reasoning: int = 0) -> Json:
    return {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": read + written,
    }


def _custom_input(text: str) -> str:
    """From a custom tool's arguments, which may have been cut short."""
    if (arguments := call_arguments(text)) is None:
        with contextlib.suppress(ValueError):
            arguments = pydantic_core.from_json(text, allow_partial="trailing-strings")
    return as_text(arguments.get("input")) if isinstance(arguments, dict) else ""
