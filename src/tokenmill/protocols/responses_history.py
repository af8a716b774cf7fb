"""The chat that the items of a Responses request make."""

import json
from collections.abc import Mapping
from typing import Any

from tokenmill.protocols import opaque
from tokenmill.protocols.fields import Json, as_text, result_parts
from tokenmill.protocols.items import is_tool_item, tool_name
from tokenmill.protocols.late_tools import add_notice
from tokenmill.protocols.typed_tools import CALL_ITEMS

KEPT_ROLES = "system", "developer", "user"  # Their messages outlast a compaction.
SUMMARY = "A summary of the conversation so far:\n"
_SUMMARISE = (
    "Summarise the conversation so far for someone who must carry on the work without it: "
    "the goal, what was learnt and done, and what is left. Write only the summary."
)
_UNREADABLE_SUMMARY = "[a summary of earlier turns, which this model cannot read]"

_ARGUMENTS = {item.type: item.field for item in CALL_ITEMS.values() if item.field}
_RESULTS = "output", "outputs", "result", "results", "error", "tools", "approve", "reason"
_BOOKKEEPING = (
    *("id", "type", "status", "call_id", "approval_request_id", "name", "caller", "created_by"),
    *("execution", "fingerprint", "pending_safety_checks"),
)
# Hosted tools whose one item holds both the call and its result.
_CALLS_WITH_RESULTS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools"),
)


def asks_for_compaction(items: list[Json]) -> bool:
    return bool(items) and items[-1]["type"] == "compaction_trigger"


def as_messages(items: list[Json], notices: Mapping[int, str]) -> list[Json]:
    """`notices` define late tools, each after the item of its index."""
    history = _History()
    for index, item in enumerate(items):
        history.add(item)
        if index in notices:
            add_notice(history.messages, notices[index])
    if asks_for_compaction(items):
        history.say("user", _SUMMARISE)
    return history.messages


class _History:
    """The reasoning, text and calls of one turn make one message."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._unanswered: dict[str, Any] = {}  # The tool of each call in the last turn, by its id.
        self._summary: Json | None = None  # The latest. The next one covers it.

    def say(self, role: str, content: Any) -> None:
        self.messages.append({"role": role, "content": content})

    def add(self, item: Json) -> None:
        match item["type"]:
            case "message" if item["role"] == "assistant":
                self._assistant("content", "tool_calls")["content"] = item["content"]
            case "message":
                self.say(item["role"], item["content"])
            case "reasoning" if text := _reasoning(item):
                self._assistant("reasoning", "content", "tool_calls")["reasoning"] = text
            case "function_call":
                self._call(item["call_id"], tool_name(item), item["arguments"])
            case "custom_tool_call":
                self._call(item["call_id"], tool_name(item), {"input": item["input"]})
            case "function_call_output" | "custom_tool_call_output":
                self._result(item.get("call_id"), item["output"], tool_name(item))
            case "compaction" if text := opaque.unpack(item["encrypted_content"]):
                kept = (one for one in self.messages if one["role"] in KEPT_ROLES)
                self.messages = [one for one in kept if one is not self._summary]
                self.say("user", SUMMARY + text)
                self._summary = self.messages[-1]
            case "compaction":
                self.say("user", _UNREADABLE_SUMMARY)
            case "current_time_reminder":
                self.say("developer", f"The time is now {item['current_time']}.")
            case "reasoning_deadline":
                self.say("developer", f"Finish by {item['deadline']}.")
            case kind if is_tool_item(kind):
                self._tool_item(kind, item)

    def _tool_item(self, kind: str, item: Json) -> None:
        """The work of a typed or hosted tool reads as a function's."""
        if kind.endswith(("_output", "_response")):
            id = item.get("call_id") or item.get("approval_request_id")
            if not id and item["id"] in self._unanswered:  # As local_shell names its call.
                id = item["id"]
            self._result(id, _output(item))
            return
        fields = {k: v for k, v in item.items() if k not in _BOOKKEEPING + _RESULTS}
        arguments = fields.get(_ARGUMENTS.get(kind, "arguments"), fields)
        id = str(item.get("call_id") or item["id"])
        self._call(id, str(item.get("name") or kind.removesuffix("_call")), arguments)
        if kind in _CALLS_WITH_RESULTS:
            self._result(id, _output(item))

    def _assistant(self, *later: str) -> Json:
        """The last message, unless it is another's or has a part that comes later in a turn."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or any(map(last.get, later)):
            self.messages.append({"role": "assistant", "tool_calls": []})
            self._unanswered = {}
        return self.messages[-1]

    def _call(self, id: str, name: str, arguments: Any) -> None:
        function = {"name": name, "arguments": arguments}
        self._assistant()["tool_calls"].append({"id": id, "function": function})
        self._unanswered[id] = name

    def _result(self, id: Any, output: Any, name: Any = None) -> None:
        """With no id, it answers the first open call of that tool, if there is one."""
        calls = (call for call, tool in self._unanswered.items() if name in (None, tool))
        id = str(id or next(calls, ""))
        self._unanswered.pop(id, None)
        message = {"role": "tool", "tool_call_id": id, "content": result_parts(output)}
        self.messages.append(message | ({"name": str(name)} if name else {}))


def _reasoning(item: Json) -> str:
    """Some clients keep only the encrypted form. Another server's leaves only its summary."""
    whole = as_text(item.get("content")) or opaque.unpack(item.get("encrypted_content"))
    return whole or as_text(item["summary"])


def _output(item: Json) -> Any:
    """What a typed or hosted tool gave. Media stay media, so that no base64 reaches the prompt."""
    fields = {name: item[name] for name in _RESULTS if name in item}
    match item:
        case {"type": "image_generation_call", "result": str(data)}:
            return {"type": "input_image", "image_url": f"data:;base64,{data}"}
        case {"output": {"type": "computer_screenshot"} as screenshot}:
            return screenshot | {"type": "input_image"}
        case {"type": "video_read_call_output", "output": dict()}:
            return {"type": "input_video"}
        case {"type": "tool_search_output", "tools": list(tools)}:  # They are defined elsewhere.
            fields["tools"] = [tool.get("name") or tool["type"] for tool in tools]
        case {"outputs": list(parts)}:
            return parts
        case {"output": str(text)} if len(fields) == 1 and item["status"] != "failed":
            return text
    if item["status"] != "completed" or not fields:
        fields["status"] = item["status"]
    return json.dumps(fields, ensure_ascii=False)
