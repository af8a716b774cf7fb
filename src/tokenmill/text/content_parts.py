"""The parts of a chat that are not text, in every dialect's form."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tokenmill.errors import RequestError
from tokenmill.text.tokenizer import SHIELD

MediaKind = Literal["image", "video", "audio"]
KINDS: tuple[MediaKind, ...] = "image", "video", "audio"
# Each stands for an item in a message's text, until the template renders it.
STAND_INS = {kind: f"{SHIELD}{SHIELD}{number}" for number, kind in enumerate(KINDS, 2)}
STAND_IN = re.compile(f"({'|'.join(STAND_INS.values())})")

_MEDIA = {
    **dict.fromkeys(["image", "image_url", "image_pil", "image_embeds", "input_image"], "image"),
    **dict.fromkeys(["audio", "audio_url", "input_audio"], "audio"),
    **dict.fromkeys(["video", "video_url", "input_video", "input_video_reference"], "video"),
    **dict.fromkeys(["file", "input_file", "container_upload"], "file"),
    "document": "document",
}


class MediaInput(NamedTuple):
    """An image, a video or a recording as a request gives it, before it is fetched or decoded."""

    kind: MediaKind
    source: Any  # A URL or a file's bytes. In Python also a PIL image, or samples and their rate.
    low_detail: bool = False  # OpenAI's `detail: low`.


def plural(kind: MediaKind) -> str:
    return kind if kind == "audio" else f"{kind}s"


def media_kind(part: Any) -> str | None:
    return _MEDIA.get(str(part.get("type"))) if isinstance(part, Mapping) else None


def _input_of(kind: MediaKind, part: Mapping[str, Any]) -> MediaInput | None:
    """None if it has no content to be had, as with a `file_id`."""
    keys = "source", f"{kind}_url", f"input_{kind}", f"{kind}_pil", kind, "url"
    given = next((part[key] for key in keys if part.get(key) is not None), None)
    low_detail = (given if isinstance(given, Mapping) else part).get("detail") == "low"
    match given:
        case {"data": str(data)} if data:
            given = data if data.startswith("data:") else f"data:;base64,{data}"
        case {"url": str(url)}:
            given = url
        case None | str("") | {}:
            return None
    return MediaInput(kind, given, low_detail)


def take_media(
    messages: Sequence[Any],
    kinds: Collection[MediaKind],
    field: str,
    read: Callable[[MediaInput, bool], MediaInput | None] | None = None,
) -> tuple[list[Any], list[MediaInput]]:
    """Leaves only text. Agents resend their history, so only the newest message can be refused.

    `read` is told whether an item is in that message. It gives None for one that is damaged.
    """
    roles = [one.get("role") if isinstance(one, Mapping) else None for one in messages]
    newest = max((at for at, role in enumerate(roles) if role == "user"), default=-1)
    newest = -1 if "assistant" in roles[newest:-1] else newest
    items = []

    def as_text(index: int, part: Any) -> Any:
        if not (kind := media_kind(part)):
            return part
        readable = next((one for one in kinds if one == kind), None)
        if readable and (found := _input_of(readable, part)):
            if read and not (found := read(found, index == newest)):
                return f"[{kind}, which could not be decoded]"
            items.append(found)
            return STAND_INS[readable]
        if index == newest:
            lacks = f"{kind} with no URL or data" if readable else f"a part of kind {kind}"
            message = f"in {field}, the last user message has {lacks}, which this model cannot read"
            raise RequestError(message, field)
        return f"[{kind}, which this model cannot read]"

    plain = [
        {**one, "content": [as_text(index, part) for part in one["content"]]}
        if roles[index] and isinstance(one.get("content"), list)
        else one
        for index, one in enumerate(messages)
    ]
    return plain, items


def as_parts(text: str, kinds: Collection[MediaKind]) -> list[dict[str, str]]:
    """A message's content as a list. Media of other kinds keep their stand-ins, as text."""
    kind_of, parts = {STAND_INS[kind]: kind for kind in kinds}, list[dict[str, str]]()
    for piece in filter(None, STAND_IN.split(text)):
        if piece in kind_of:
            parts.append({"type": kind_of[piece]})
        elif parts and "text" in parts[-1]:
            parts[-1]["text"] += piece
        else:
            parts.append({"type": "text", "text": piece})
    return parts or [{"type": "text", "text": ""}]
