"""The tools that Anthropic and OpenAI name by a type alone, and that the client runs.

Their own models learnt these tools in training. Any other model needs a description and a schema.
"""

from collections.abc import Iterable
from typing import NamedTuple

from tokenmill.errors import RequestError
from tokenmill.protocols.fields import Json, as_text


def refuse_hosted(types: Iterable[object]) -> RequestError:
    """With no tool to call, a model makes up the results, and the client shows them as real."""
    named = ", ".join(sorted({str(one)[:40] for one in types})[:8])
    return RequestError(
        f"tools has only hosted tools ({named}), which this server cannot run; "
        "declare a tool that the client runs, or leave them out",
        "tools",
    )


def _field(type: str, description: str = "", **more: object) -> Json:
    return {"type": type, **more} | ({"description": description} if description else {})


def _choice(*values: str) -> Json:
    return _field("string", enum=list(values))


def _integers(count: int, description: str) -> Json:
    return _field("array", description, items=_field("integer"), minItems=count, maxItems=count)


def _object(required: Json, optional: Json | None = None) -> Json:
    properties = required | (optional or {})
    return _field(
        "object", properties=properties, required=list(required), additionalProperties=False
    )


def _function(description: str, required: Json, optional: Json | None = None) -> Json:
    return {"description": description, "parameters": _object(required, optional)}


_TEXT, _INTEGER = _field("string"), _field("integer")
_TEXTS = _field("array", items=_TEXT)
_XY = {"x": _INTEGER, "y": _INTEGER}

# Anthropic's tools.

_EDITS = "view", "create", "str_replace", "insert"
_EDIT_FIELDS = {
    "view_range": _integers(2, "For view: the first and last line, from 1. -1 is the end."),
    "file_text": _field("string", "For create: the whole file."),
    "old_str": _field("string", "For str_replace: text that the file has exactly once."),
    "new_str": _field("string", "For str_replace: what takes its place."),
    "insert_line": _field("integer", "For insert: the line to insert after. 0 is the start."),
    "insert_text": _field("string", "For insert: the new text."),
}
_POINT = _integers(2, "x and y, in pixels from the top left.")
_KEYS = {"text": _field("string", "A key, or keys joined by +, such as Return or ctrl+s.")}
_SECONDS = {"duration": _field("integer", "Seconds.")}
_REGION = {"region": _integers(4, "Left, top, right and bottom, in pixels.")}
_DIRECTION = {"scroll_direction": _choice("up", "down", "left", "right")}
_NOTCHES = {"scroll_amount": _field("integer", "Notches of the wheel.")}
_AT = {"coordinate": _POINT, "text": _field("string", "Keys to hold down meanwhile.")}
_CLICKS = {
    "left_click": "Clicks the left button.",
    "right_click": "Clicks the right button.",
    "middle_click": "Clicks the middle button.",
    "double_click": "Clicks twice.",
    "triple_click": "Clicks three times.",
}
_KEYS_AND_SCREEN = {
    "screenshot": _function("Shows the screen.", {}),
    "zoom": _function("Shows a part of the screen, enlarged.", _REGION),
    "type": _function("Types text.", {"text": _TEXT}),
    "key": _function("Presses keys.", _KEYS, {"repeat": _INTEGER}),
    "hold_key": _function("Holds keys down for a time.", _KEYS | _SECONDS),
    "wait": _function("Does nothing for a time.", _SECONDS),
}
_COMPUTER = {
    **_KEYS_AND_SCREEN,
    **{name: _function(text, {}, _AT) for name, text in _CLICKS.items()},
    "cursor_position": _function("Tells where the pointer is.", {}),
    "mouse_move": _function("Moves the pointer.", {"coordinate": _POINT}),
    "left_mouse_down": _function("Presses the left button.", {}),
    "left_mouse_up": _function("Releases the left button.", {}),
    "left_click_drag": _function("Drags.", {"start_coordinate": _POINT, "coordinate": _POINT}),
    "scroll": _function("Scrolls.", _DIRECTION | _NOTCHES, _AT),
}
_FIRST_COMPUTER_LACKS = (
    *("hold_key", "wait", "triple_click", "left_mouse_down", "left_mouse_up", "scroll"),
)

_PIXEL = _object({"type": _choice("coordinate"), **_XY})
_ELEMENT = _object({"type": _choice("ref"), "ref": _field("string", "From read_page or find.")})
_TARGET = {"target": {"anyOf": [_PIXEL, _ELEMENT]}}
_IN_A_TAB = {
    **_KEYS_AND_SCREEN,
    **{name: _function(text, _TARGET, {"modifiers": _TEXT}) for name, text in _CLICKS.items()},
    "navigate": _function("Opens an address.", {"url": _TEXT}),
    "get_page_text": _function("Gives the page's text.", {}),
    "read_page": _function(
        "Lists the page's elements, each with its ref.",
        {},
        {"filter": _choice("all", "interactive"), "depth": _INTEGER, "ref": _TEXT},
    ),
    "find": _function("Finds the elements that fit a description.", {"query": _TEXT}),
    "form_input": _function(
        "Sets a form's field.",
        {"target": _ELEMENT, "value": {"type": ["string", "number", "boolean"]}},
    ),
    "hover": _function("Rests the pointer on something.", _TARGET),
    "mouse_move": _function("Moves the pointer.", {"target": _PIXEL}),
    "left_mouse_down": _function("Presses the left button.", {"target": _PIXEL}),
    "left_mouse_up": _function("Releases the left button.", {"target": _PIXEL}),
    "left_click_drag": _function("Drags.", {"from": _PIXEL, "target": _PIXEL}),
    "scroll": _function("Scrolls.", {"target": _PIXEL} | _DIRECTION, _NOTCHES),
    "scroll_to": _function("Brings an element into view.", {"target": _ELEMENT}),
    "file_upload": _function(
        "Gives files to a file input.",
        {"target": _ELEMENT},
        {"paths": _TEXTS, "document_ids": _TEXTS},
    ),
    "javascript_exec": _function("Runs JavaScript in the page.", {"text": _TEXT}),
    "read_console": _function("Gives the console's messages.", {}),
    "read_network": _function("Lists the page's requests.", {}),
}


def _with_tab_id(function: Json) -> Json:
    properties = function["parameters"]["properties"] | {"tab_id": _TEXT}
    return function | {"parameters": function["parameters"] | {"properties": properties}}


_BROWSER = {
    **{name: _with_tab_id(function) for name, function in _IN_A_TAB.items()},
    "list_tabs": _function("Lists the open tabs.", {}),
    "new_tab": _function("Opens a tab.", {}),
    "switch_tab": _function("Goes to a tab.", {"tab_id": _TEXT}),
    "close_tab": _function("Closes a tab.", {"tab_id": _TEXT}),
}
_TOOLSETS = {"computer_toolset": _COMPUTER, "browser_toolset": _BROWSER}
_OFF_BY_DEFAULT = "file_upload", "javascript_exec", "read_console", "read_network"


def anthropic_functions(tool: Json) -> list[Json]:
    """What a typed tool lets the model call. A toolset's members have it as their `namespace`."""
    family, _, version = str(tool["type"]).rpartition("_")
    if members := _TOOLSETS.get(family):
        namespace = family.removesuffix("_toolset")
        return [
            function | {"name": name, "namespace": namespace}
            for name, function in members.items()
            if _enabled(tool.get("configs"), name)
        ]
    match family:
        case "bash":
            function = _function(
                "Runs a command in a bash session, which keeps its state between calls.",
                {},
                {"command": _TEXT, "restart": _field("boolean", "Start a new session instead.")},
            )
        case "text_editor":
            function = _text_editor(version)
        case "memory":
            function = _function(
                "Keeps notes between conversations, as files under /memories. "
                "View that folder before you start a task.",
                {"command": _choice(*_EDITS, "delete", "rename")},
                {"path": _field("string", "For every command but rename.")}
                | _EDIT_FIELDS
                | dict.fromkeys(["old_path", "new_path"], _field("string", "For rename.")),
            )
        case "computer":
            function = _computer(tool, version)
        case "wait":
            text = "Waits until a call that is still running has a result."
            function = _function(text, {}, {"timeout_seconds": _INTEGER})
        case _:
            return []
    return [tool | function]


def _enabled(configs: object, member: str) -> bool:
    match configs.get(member) if isinstance(configs, dict) else None:
        case {"enabled": bool(enabled)}:
            return enabled
    return member not in _OFF_BY_DEFAULT


def _text_editor(version: str) -> Json:
    fields = dict(_EDIT_FIELDS)
    if version < "20250728":
        del fields["insert_text"]
        fields["new_str"] = _field("string", "For str_replace and insert: the new text.")
    commands = (*_EDITS, "undo_edit") if version < "20250429" else _EDITS
    required = {"command": _choice(*commands), "path": _TEXT}
    return _function("Shows a file or a folder, or creates or edits a file.", required, fields)


def _computer(tool: Json, version: str) -> Json:
    """The toolset's members, as the actions of one tool."""
    lacks = {*(_FIRST_COMPUTER_LACKS if version < "20250124" else ())}
    lacks |= set() if tool.get("enable_zoom") else {"zoom"}
    actions = {name: one["parameters"] for name, one in _COMPUTER.items() if name not in lacks}
    fields = {
        name: one for schema in actions.values() for name, one in schema["properties"].items()
    }
    del fields["repeat"]
    fields["text"] = _field("string", "The text to type, or keys such as Return or ctrl+s.")
    needs = "; ".join(
        f"{name} needs {' and '.join(schema['required'])}"
        for name, schema in actions.items()
        if schema["required"]
    )
    screen = f"{tool.get('display_width_px')} by {tool.get('display_height_px')} pixels"
    description = f"Uses the mouse and keyboard of a computer whose screen is {screen}."
    return _function(description, {"action": _choice(*actions) | {"description": needs}}, fields)


# OpenAI's tools.


class CallItem(NamedTuple):
    """How the Responses dialect writes a typed tool's call."""

    type: str
    field: str | None  # The one that holds the arguments. With none, each is a field of the item.
    constants: Json  # The item's other fields.


def _action(kind: str, **fields: Json) -> Json:
    return _object({"type": _choice(kind), **fields})


_ACTION = {
    "anyOf": [
        _action("screenshot"),
        _action("click", button=_choice("left", "right", "wheel", "back", "forward"), **_XY),
        _action("double_click", **_XY),
        _action("move", **_XY),
        _action("drag", path=_field("array", items=_object(_XY))),
        _action("scroll", **_XY, scroll_x=_INTEGER, scroll_y=_INTEGER),
        _action("type", text=_TEXT),
        _action("keypress", keys=_TEXTS),
        _action("wait"),
    ]
}
_USES_COMPUTER = "Uses a computer's mouse and keyboard, and then shows its screen."
_DIFF = (
    "For create_file, each line of the file after a +. For update_file, hunks that start with a "
    "line @@, and whose lines start with a space, - or +. For delete_file, empty."
)
_OPENAI = {
    "shell": _function(
        "Runs shell commands, one after another.",
        {"commands": _TEXTS},
        {"timeout_ms": _INTEGER, "max_output_length": _INTEGER},
    ),
    "local_shell": _function(
        "Runs a program.",
        {"command": _TEXTS | {"description": "The program, and then each of its arguments."}},
        {"working_directory": _TEXT, "timeout_ms": _INTEGER},
    ),
    "apply_patch": _function(
        "Creates, changes or deletes one file.",
        {
            "type": _choice("create_file", "update_file", "delete_file"),
            "path": _TEXT,
            "diff": _field("string", _DIFF),
        },
    ),
    "computer": _function(_USES_COMPUTER, {"actions": _field("array", items=_ACTION)}),
    "computer_use_preview": _function(_USES_COMPUTER, {"action": _ACTION}),
    "tool_search": _function("Finds more tools.", {"query": _TEXT}),
}
_COMPUTER_CALL = CallItem("computer_call", None, {"pending_safety_checks": []})
CALL_ITEMS = {
    "shell": CallItem("shell_call", "action", {}),
    "local_shell": CallItem("local_shell_call", "action", {}),
    "apply_patch": CallItem("apply_patch_call", "operation", {}),
    "computer": _COMPUTER_CALL,
    "computer_use_preview": _COMPUTER_CALL,
    "tool_search": CallItem("tool_search_call", "arguments", {"execution": "client"}),
}


def openai_function(tool: Json) -> Json | None:
    """What a typed tool lets the model call. None for a hosted one."""
    match tool:
        case {"type": "shell", "environment": {"type": place}} if place != "local":
            return None
        case {"type": "shell", "environment": {"skills": [_, *_] as skills}}:
            listed = f"Read a skill's SKILL.md before you use it. The skills: {as_text(skills)}"
            tool = tool | {"description": f"{_OPENAI['shell']['description']} {listed}"}
        case {"type": "tool_search"} if tool.get("execution") != "client":
            return None
        case {"type": "computer_use_preview", "display_width": width, "display_height": height}:
            tool = tool | {"description": f"{_USES_COMPUTER} That is {width} by {height} pixels."}
    if not (function := _OPENAI.get(kind := str(tool.get("type")))):
        return None
    given = {name: value for name, value in tool.items() if value}
    return function | given | {"name": kind.removesuffix("_use_preview")}


def call_fields(tool_type: str, arguments: Json) -> Json:
    """The fields of the item that calls a typed tool with these arguments."""
    item = CALL_ITEMS[tool_type]
    if tool_type == "local_shell":
        arguments = {"type": "exec", "env": {}} | arguments
    return item.constants | ({item.field: arguments} if item.field else arguments)
