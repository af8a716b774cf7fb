"""The tools that a request declares."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenmill import schemas
from tokenmill.errors import RequestError
from tokenmill.schemas import Schema

MAX_TOOLS = 512
GRAMMAR_KEYWORD = "x-lark"  # In a string's schema: a grammar for it.
MAX_NAME_LENGTH = 128
NAME = re.compile(rf"[\w.:/-]{{1,{MAX_NAME_LENGTH}}}")


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str = ""
    parameters: Schema = field(default_factory=dict, compare=False)  # Empty if it takes none.
    strict: bool = False
    text: str = ""  # Of the parameters. Equal dicts may differ in order, or as 1 and true do.

    def declaration(self) -> dict[str, Any]:
        """As chat templates take it."""
        function = {"name": self.name, "description": self.description}
        parameters = self.parameters or {"type": "object", "properties": {}}
        return {"type": "function", "function": function | {"parameters": parameters}}

    def types(self, argument: str) -> frozenset[str]:
        """Those that an argument's value may have."""
        expander, found = schemas.Expander(self.parameters), set[str]()
        objects = expander.expand([self.parameters])
        declaring = [one for one in objects if argument in schemas.declared_keys(one)]
        either = [{"allOf": schemas.of_key(one, argument)} for one in declaring or objects]
        for branch in expander.expand([{"anyOf": either}]):
            values = schemas.meant_values(branch)
            found.update(map(schemas.type_of, values) if values else schemas.types(branch))
        return frozenset(found or schemas.ALL_TYPES)


@dataclass(frozen=True)
class Toolbox:
    """A request's `tools`, `tool_choice` and `parallel_tool_calls`."""

    declared: tuple[Tool, ...] = ()
    callable: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = True
    late: frozenset[str] = frozenset()  # The names of those that the messages define, if at all.

    @property
    def listed(self) -> tuple[Tool, ...]:
        """Those that the template is given. It must have some, to say how a call is written."""
        early = tuple(tool for tool in self.declared if tool.name not in self.late)
        return (early or self.declared) if self.callable else ()

    @property
    def any_name(self) -> bool:
        """Whether the model may call a tool that is not declared, for the client to refuse."""
        return not self.required and not all(tool.strict for tool in self.callable)

    @classmethod
    def read(cls, tools: Sequence[Any] | None, choice: Any, parallel: bool) -> "Toolbox":
        if not isinstance(tools := tools or [], list | tuple) or len(tools) > MAX_TOOLS:
            raise RequestError(f"tools must be a list of at most {MAX_TOOLS}", "tools")
        each = [_tool(*item) for item in enumerate(schemas.bounded_copy(tools, "tools"))]
        named, declared = {tool.name: tool for tool in each}, tuple(each)
        if len(named) < len(each):
            twice = next(tool.name for tool in each if named[tool.name] is not tool)
            raise RequestError(f"tools declares {twice} twice", "tools")

        def chosen(reference: Any) -> Tool:
            match reference:
                case {"function": {"name": str(name)}} if name in named:
                    return named[name]
            raise RequestError("tool_choice names a function that is not in tools", "tool_choice")

        match choice:
            case "none":
                return cls(declared)
            case None | "auto":
                return cls(declared, declared, False, parallel)
            case "required" | "any" if declared:  # The second is Mistral's word.
                return cls(declared, declared, True, parallel)
            case {"type": "function"}:
                return cls(declared, (chosen(choice),), True, False)
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as some}}:
                subset = {tool.name: tool for tool in map(chosen, some)}
                return cls(declared, tuple(subset.values()), mode == "required", parallel)
        raise RequestError(
            "tool_choice must be none, auto, or with tools: required, a function or allowed_tools",
            "tool_choice",
        )


def _is_object(schema: Any) -> bool:
    """Whether it allows an object, and what it says of the keys is well formed."""
    if not isinstance(schema, dict):
        return False
    required = schema.get("required") or []
    names = isinstance(required, list) and all(isinstance(name, str) for name in required)
    properties = isinstance(schema.get("properties", {}), dict)
    return names and properties and "object" in schemas.types([schema])


def _tool(index: int, tool: Any) -> Tool:
    def refuse(problem: str) -> RequestError:
        return RequestError(f"tools[{index}]{problem}", "tools")

    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise refuse(".type must be function")
    function = tool.get("function")
    if not isinstance(function, dict):
        raise refuse(".function must be an object")
    name, parameters = function.get("name"), function.get("parameters") or {}
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise refuse(".function.name must be 1 to 128 letters, digits or characters of _.:/-")
    if not _is_object(parameters):
        problem = "an object's JSON schema, with an object of properties and a list of required"
        raise refuse(f".function.parameters must be {problem}")
    description = str(function.get("description") or "")
    return Tool(name, description, parameters, bool(function.get("strict")), json.dumps(parameters))
