"""The chat that the messages of Anthropic's dialect make."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.protocols import opaque
from tokenmill.protocols.fields import Json, as_text, is_media
from tokenmill.protocols.items import tool_name
from tokenmill.protocols.late_tools import add_notice
from tokenmill.protocols.responses_history import SUMMARY

_CALLS = "tool_use", "server_tool_use", "mcp_tool_use"
_NO_TEXT = "tool_addition", "tool_removal", "mcp_tool_listing", "fallback", "compaction"


def read_blocks(content: Any, where: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    if not (isinstance(content, list) and all(isinstance(block, dict) for block in content)):
        raise RequestError(f"{where} must be a string or a list of blocks", where.partition("[")[0])
    return content


def content_blocks(messages: list[Json]) -> Iterator[list[Json]]:
    """Of each message. A system message may have settings alone."""
    for index, message in enumerate(messages):
        absent = "" if message.get("role") == "system" else None
        content = absent if message.get("content") is None else message["content"]
        yield read_blocks(content, f"messages[{index}].content")


def as_messages(messages: list[Json], notices: Mapping[int, str]) -> list[Json]:
    """In chat's form. A compaction's summary takes the place of the turns before it.

    `notices` define late tools, each after the message of its index.
    """
    chat: list[Json] = []
    last_user = max((at for at, one in enumerate(messages) if one.get("role") == "user"), default=0)
    for index, blocks in enumerate(content_blocks(messages)):
        if (role := messages[index].get("role")) not in ("user", "assistant", "system"):
            problem = f"messages[{index}].role must be user, assistant or system"
            raise RequestError(problem, "messages")
        if messages[index].get("clear_at") == "next_user_message" and index < last_user:
            blocks, role = [], "system"
        summaries = [at for at, block in enumerate(blocks) if is_summary(block)]
        if summaries:
            summary, *blocks = blocks[summaries[-1] :]
            chat = [one for one in chat if one["role"] == "system"]
            chat.append({"role": "user", "content": SUMMARY + as_text(summary["content"])})
        turn = list(_turn(role, blocks, f"messages[{index}].content"))
        if not (turn or summaries or role == "system"):
            turn = [_empty(role)]
        chat += turn
        if index in notices:
            add_notice(chat, notices[index])
    return chat


def is_summary(block: Json) -> bool:
    return block.get("type") == "compaction" and bool(block.get("content"))


def _empty(role: str) -> Json:
    return {"role": role, "content": [], "reasoning": None, "tool_calls": []}


def _turn(role: str, blocks: list[Json], where: str) -> Iterator[Json]:
    """Each tool result is a message. Those of hosted tools stand inside the assistant's turn."""
    own = _empty(role)
    for block in blocks:
        match block:
            case {"type": "thinking" | "redacted_thinking"}:
                thoughts = own["reasoning"], _thought(block)
                own["reasoning"] = "\n".join(filter(None, thoughts)) or None
            case {"type": kind, "id": str(id), "name": str(name)} if (
                kind in _CALLS and role == "assistant"
            ):
                name = tool_name({"name": name, "namespace": block.get("toolset_name")})
                function = {"name": name, "arguments": block.get("input")}
                own["tool_calls"].append({"id": id, "function": function})
            case {"type": str(kind), "tool_use_id": str(id)} if kind.endswith("tool_result"):
                if own["tool_calls"]:
                    yield own
                    own = _empty(role)
                yield {"role": "tool", "tool_call_id": id, "content": _result(block)}
            case {"type": kind} if kind in _NO_TEXT:
                pass
            case _ if (parts := _parts(block)) is not None:
                own["content"] += parts
            case {"type": str(kind)} if role == "assistant" and kind not in ("text", *_CALLS):
                pass  # Of a kind newer than this code. Agents resend all that a server gave them.
            case _:
                kind = json.dumps(block.get("type"))[:40]
                problem = f"has a block of type {kind} that is not supported, or lacks a field"
                raise RequestError(f"{where} {problem}", "messages")
    if own != _empty(role):
        yield own


def _thought(block: Json) -> str:
    """With `display: omitted`, only the signature has it."""
    hidden = block.get("signature") or block.get("data")
    return as_text(block.get("thinking")) or opaque.unpack(hidden)


def _parts(block: Any, nested: bool = False) -> list[Json] | None:
    """The text and media of a block that holds nothing else."""
    match block:
        case {"type": "text", "text": str(text)}:
            return [{"type": "text", "text": text}]
        case {"type": "search_result", "source": str(source), "content": content} if not nested:
            labels = [block.get("title"), source]
        case {
            "source": {"type": "text", "data": content} | {"type": "content", "content": content}
        } if not nested:
            labels = [block.get("title"), block.get("context")]
        case _:
            return [block] if is_media(block) else None
    inner = [*filter(None, labels), *(content if isinstance(content, list) else [content])]
    return [part for one in inner for part in _parts(one, nested=True) or [_as_part(one)]]


def _as_part(value: Any) -> Json:
    """Any other value, as text. What another server encrypted would only fill the context."""
    if isinstance(value, dict):
        value = {name: one for name, one in value.items() if not name.startswith("encrypted_")}
        value = json.dumps(value, ensure_ascii=False)
    return {"type": "text", "text": as_text(value)}


def _result(block: Json) -> list[Json]:
    """Agents resend their history, so no kind of part is refused."""
    match content := block.get("content"):
        case {"type": "web_fetch_result", "url": url, "content": document}:
            content = [url, document]
    each = content if isinstance(content, list) else [content]
    parts = [part for one in each for part in _parts(one) or [_as_part(one)]]
    if block.get("is_error") or block.get("status") == "failed":
        first = parts.pop(0)["text"] if parts and parts[0]["type"] == "text" else ""
        parts.insert(0, _as_part(f"Error: {first}"))
    return parts
