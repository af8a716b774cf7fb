"""The tools of a Messages request: those of `tools`, as the blocks of its history change them."""

import json
from collections.abc import Iterable
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.protocols.fields import Json
from tokenmill.protocols.items import tool_name
from tokenmill.protocols.late_tools import LateTools
from tokenmill.protocols.messages_history import content_blocks, is_summary
from tokenmill.protocols.typed_tools import anthropic_functions
from tokenmill.schemas import bounded_copy
from tokenmill.text.tools import Toolbox


class MessagesTools:
    """The tools that the next reply may call."""

    def __init__(self, tools: list[Json], messages: list[Json]) -> None:
        self._defined = {_key(tool): tool for tool in tools}
        if len(self._defined) < len(tools):
            twice = next(_key(one) for one in tools if self._defined[_key(one)] is not one)
            raise RequestError(f"tools declares {twice[:128]} twice", "tools")
        self._removed: set[str] = set()
        self._unloaded = dict(self._defined)
        searches = any(str(tool.get("type")).startswith("tool_search_tool") for tool in tools)
        self.late = LateTools(_own(tools), hosted_search=searches)
        for place, blocks in enumerate(content_blocks(messages)):
            for block in blocks:
                if is_summary(block):
                    self.late.compact(place)
                compacted = block.get("tool_changes")
                for change in compacted if isinstance(compacted, list) else [block]:
                    self._apply(change, place)
        self.all = [tool for key, tool in self._defined.items() if key not in self._removed]
        # The functions that the client runs, by the name that the model knows.
        self.own = {str(one["name"]): one for one in _own(self.all)}

    def toolbox(self, choice: Json) -> Toolbox:
        tools = [{"function": function} for function in self.own.values()]
        if (kind := choice.get("type")) not in ("auto", "any", "tool", "none"):
            raise RequestError("tool_choice.type must be auto, any, tool or none", "tool_choice")
        read = {"any": "required", "tool": {"type": "function", "function": choice}}.get(kind, kind)
        parallel = not choice.get("disable_parallel_tool_use")
        return self.late.mark(Toolbox.read(tools, read, parallel))

    def _apply(self, block: Any, place: int) -> None:
        match block:
            case {"type": "tool_addition", "tool": {"definition": dict(tool)}}:
                self._defined[_key(tool)] = self._unloaded[_key(tool)] = tool
                self._removed.discard(_key(tool))
                self._load(_key(tool), place)
            case {"type": "tool_addition", "tool": {"type": "tool_reference"} as reference}:
                self._removed.discard(_key(reference))
                self._load(_key(reference), place)
            case {"type": "tool_removal", "tool": {"type": "tool_reference"} as reference}:
                self._removed.add(_key(reference))
            case {"content": list(parts) | {"tool_references": list(parts)}}:  # A search's result.
                for part in parts:
                    if isinstance(part, dict) and part.get("type") == "tool_reference":
                        self._load(str(part.get("tool_name")), place)

    def _load(self, key: str, place: int) -> None:
        if tool := self._unloaded.pop(key, None):
            self.late.load(_own([tool]), place)


def _key(tool: Json) -> str:
    """A toolset has no name."""
    return str(tool.get("name") or tool.get("mcp_server_name") or tool.get("type"))


def _own(tools: Iterable[Json]) -> list[Json]:
    """The functions of those that the client runs, under the names that the model knows."""
    return [
        function | {"name": tool_name(function), "defer_loading": tool.get("defer_loading")}
        for tool in tools
        for function in _functions(tool)
    ]


def _functions(tool: Json) -> list[Json]:
    """None for a hosted tool."""
    if tool.get("type") not in (None, "custom"):
        return anthropic_functions(tool)
    function = tool | {"parameters": tool.get("input_schema")}
    if examples := bounded_copy(tool.get("input_examples"), "tools"):
        shown = f"Examples of its input: {json.dumps(examples, ensure_ascii=False)}"
        function["description"] = f"{tool.get('description') or ''}\n{shown}".lstrip()
    return [function]
