"""The items of OpenAI's Responses and Conversations."""

import json
import re
import uuid
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.protocols.fields import Json, is_media

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "compaction": "cmp",
}
MAX_ITEMS = 10_000
_MOST_METADATA = 16, 64, 512  # Pairs, and characters in a key and in a value.


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def new_item(kind: str, **fields: Any) -> Json:
    id = new_id(_ID_PREFIXES.get(kind, "item"))
    return {"id": id, "type": kind, "status": "completed"} | fields


def make_ids_unique(items: list[Json]) -> None:
    """An item gets a new id if an earlier one has the same."""
    taken = set()
    for item in items:
        if item["id"] in taken:
            item["id"] = new_item(item["type"])["id"]
        taken.add(item["id"])


def tool_name(named: Json) -> Any:
    """As the model knows it."""
    name, namespace = named.get("name"), named.get("namespace")
    return f"{namespace}.{name}" if namespace else name


def is_tool_item(kind: str) -> bool:
    """Whether items of this type are some tool's calls or results."""
    return bool(re.search("^mcp_|^program$|_call$|_output$", kind))


def read_items(items: str | list[Json], field: str) -> list[Json]:
    """Checked, and with all the fields that an item has when it is read back."""
    each = [{"role": "user", "content": items}] if isinstance(items, str) else items
    if len(each) > MAX_ITEMS:
        raise RequestError(f"{field} may have {MAX_ITEMS:,} items", field)
    return [_item(item, f"{field}[{index}]", field) for index, item in enumerate(each)]


def _item(given: Json, where: str, field: str) -> Json:
    item = {name: value for name, value in given.items() if value is not None}
    if not (isinstance(item.get("id"), str) and item["id"]):
        item.pop("id", None)
    match item.setdefault("type", "message" if "role" in item else "item_reference"), item:
        case "item_reference", {"id": _}:
            return item
        case "message", {
            "role": "user" | "system" | "developer" | "assistant" as role,
            "content": str() | list() as content,
        }:
            parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
            item["content"] = [_part(part, role, where, field) for part in parts]
        case "reasoning", _:
            item.setdefault("summary", [])
        case "function_call", {"call_id": str(), "name": str(), "arguments": str()}:
            pass
        case "custom_tool_call", {"call_id": str(), "name": str(), "input": str()}:
            pass
        case "function_call_output" | "custom_tool_call_output", {"output": str() | list()}:
            pass
        case (
            ("compaction", {"encrypted_content": str()})
            | ("compaction_trigger" | "configuration_update", _)
            | ("additional_tools", {"tools": list()})
            | ("current_time_reminder", {"current_time": str()})
            | ("reasoning_deadline", {"deadline": str()})
        ):
            pass
        case str(kind), _ if kind not in _ID_PREFIXES and is_tool_item(kind):
            pass  # The work of a typed or hosted tool.
        case kind, _:
            problem = f"of type {json.dumps(kind)[:40]} is not supported, or lacks a field"
            raise RequestError(f"{where} {problem}", field)
    return new_item(item["type"]) | item


def _part(part: Any, role: str, where: str, field: str) -> Json:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)} | {
            "refusal": str(text)
        }:
            if role == "assistant":
                return output_text(text)
            return {"type": "input_text", "text": text}
        case {"type": "input_image"}:
            return {"detail": "auto", **part}
        case _ if is_media(part):
            return dict(part)
    kind = json.dumps(part.get("type") if isinstance(part, dict) else None)[:40]
    raise RequestError(
        f"{where} has a part of type {kind} that is not supported, or lacks a field", field
    )


def output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def checked_metadata(metadata: dict[str, str]) -> dict[str, str]:
    pairs, key, value = _MOST_METADATA
    if len(metadata) > pairs or any(len(k) > key or len(v) > value for k, v in metadata.items()):
        limits = f"{pairs} pairs, with keys of {key} and values of {value} characters"
        raise RequestError(f"metadata may have {limits}", "metadata")
    return metadata


def page(items: list[Json], *, has_more: bool) -> Json:
    first, last = (items[0]["id"], items[-1]["id"]) if items else ("", "")
    cursors = {"first_id": first, "last_id": last, "has_more": has_more}
    return {"object": "list", "data": items} | cursors
