"""The tools of a Responses request: those of `tools`, as the items of its history change them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.protocols import opaque
from tokenmill.protocols.fields import Json
from tokenmill.protocols.items import tool_name
from tokenmill.protocols.late_tools import LateTools
from tokenmill.protocols.typed_tools import openai_function, refuse_hosted
from tokenmill.text.tools import GRAMMAR_KEYWORD, Toolbox

_Namespaces = defaultdict[str, dict[str, Json]]  # Tools by their namespace, and then by name.


class ResponsesTools:
    """The tools that the next reply may call."""

    def __init__(self, tools: list[Json], items: list[Json]) -> None:
        self._defined: _Namespaces = defaultdict(dict)
        self._active: _Namespaces = defaultdict(dict)
        for tool in _members(tools):
            namespace, name = _key(tool)
            if name in self._defined[namespace] and tool["type"] in ("function", "custom"):
                raise RequestError(f"tools declares {name[:128]} twice", "tools")
            self._define([tool])
        self._unloaded = {namespace: dict(some) for namespace, some in self._defined.items()}
        searches = any(one["type"] == "tool_search" and not _function(one) for one in tools)
        self.late = LateTools(_own(_members(tools)), hosted_search=searches)
        for place, item in enumerate(items):
            match item:
                case {"type": "additional_tools" | "tool_search_output", "tools": more}:
                    self._define(more)
                    self.late.load(_own(_members(more)), place)
                case {"type": "configuration_update", "tools": dict(update)}:
                    self.late.load(_own(self._update(update)), place)
                case {"type": "compaction"} if opaque.unpack(item["encrypted_content"]):
                    self.late.compact(place)
        self._all = [tool for some in self._active.values() for tool in some.values()]
        # Those that the client runs, by the name that the model knows.
        self.own = {str(one["name"]): one for one in _own(self._all)}

    def toolbox(self, choice: str | Json, parallel: bool) -> Toolbox:
        if self._all and not self.own and choice != "none":
            raise refuse_hosted(tool["type"] for tool in self._all)
        read: Any = choice
        match choice:
            case {"type": "allowed_tools", "mode": mode, "tools": list(some)}:
                own = [reference for reference in map(_reference, some) if reference]
                allowed = {"allowed_tools": {"mode": mode, "tools": own}}
                read = allowed if own or mode != "auto" else "none"
            case dict() if not (read := _reference(choice)):
                kind = str(choice.get("type"))[:40]
                problem = f"tool_choice of type {kind} names no tool that the client runs"
                raise RequestError(problem, "tool_choice")
        tools = [{"function": one} for one in self.own.values()]
        return self.late.mark(Toolbox.read(tools, read, parallel))

    def _define(self, tools: Any) -> None:
        for tool in _members(tools):
            namespace, name = _key(tool)
            self._defined[namespace][name] = self._active[namespace][name] = tool

    def _update(self, update: Json) -> list[Json]:
        """Applies it, and gives the tools that it loads."""
        loaded: list[Json] = []
        if update.get("replace") is not None:
            self._active.clear()
        for reference in _objects(update.get("remove") or []):
            if reference.get("type") == "namespace":
                self._active.pop(str(reference.get("name")), None)
            else:
                namespace, name = _key(reference)
                self._active[namespace].pop(name, None)
        for entry in _objects(update.get("replace") or update.get("add") or []):
            match entry:
                case {"reference": {"type": "namespace", "name": str(namespace)}}:
                    self._active[namespace] |= self._defined[namespace]
                    loaded += self._unloaded.pop(namespace, {}).values()
                case {"reference": dict(reference)}:
                    namespace, name = _key(reference)
                    if name not in self._defined[namespace]:
                        problem = f"refers to the tool {name[:128]}, which nothing defines"
                        raise RequestError(f"a configuration_update {problem}", "input")
                    self._active[namespace][name] = self._defined[namespace][name]
                    loaded.append(self._defined[namespace][name])
                case _:
                    self._define([entry.get("definition")])
                    loaded += _members([entry["definition"]])
        return loaded


def _objects(given: Any) -> list[Json]:
    if not (isinstance(given, list) and all(isinstance(one, dict) for one in given)):
        raise RequestError("tools must be a list of objects", "tools")
    return given


def _members(tools: Any) -> Iterator[Json]:
    """Each tool, with the name of its namespace if it has one."""
    for tool in _objects(tools):
        members = [tool]
        if tool.get("type") == "namespace":
            members = [one | {"namespace": tool.get("name")} for one in _objects(tool.get("tools"))]
        if not all(isinstance(one.get("type"), str) for one in members):
            raise RequestError("each of tools needs a type", "tools")
        yield from members


def _key(tool: Json) -> tuple[str, str]:
    named = tool.get("type") in ("function", "custom")
    return str(tool.get("namespace") or ""), str(tool.get("name" if named else "type"))


def _reference(tool: Any) -> Json | None:
    """In chat's form. None for a hosted tool."""
    match tool:
        case {"type": "computer_use"}:
            name = "computer"
        case {"name": _} if tool.get("type") != "mcp":
            name = tool_name(tool)
        case dict() if function := openai_function(tool):
            name = function["name"]
        case _:
            return None
    return {"type": "function", "function": {"name": name}}


def _own(tools: Iterable[Json]) -> Iterator[Json]:
    """The functions of those that the client runs."""
    return filter(None, map(_function, tools))


def _function(tool: Json) -> Json | None:
    """As chat declares it. A custom tool is a function of one string."""
    if tool["type"] not in ("function", "custom"):
        return openai_function(tool)
    function = tool | {"name": tool_name(tool)}
    if tool["type"] == "function":
        return function
    text: Json = {"type": "string"}
    match tool.get("format"):
        case {"syntax": "lark", "definition": str(grammar)}:
            text[GRAMMAR_KEYWORD] = grammar
        case {"syntax": "regex", "definition": str(regex)}:
            text["pattern"], function["strict"] = f"^(?:{regex})$", True
        case None | {"type": "text"}:
            pass
        case _:
            raise RequestError("in tools, a format is text, or a grammar in lark or regex", "tools")
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return function | {"parameters": parameters | {"additionalProperties": False}}
