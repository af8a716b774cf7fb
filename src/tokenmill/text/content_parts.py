"""The parts of a chat that are not text, in every dialect's form."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tokenmill.errors import RequestError
from tokenmill.text.tokenizer import SHIELD

IMAGE = f"{SHIELD}{SHIELD}2"  # Stands for one in a message's text, until the template renders it.

_MEDIA = {
    **dict.fromkeys(["image", "image_url", "image_pil", "image_embeds", "input_image"], "image"),
    **dict.fromkeys(["audio", "audio_url", "input_audio"], "audio"),
    **dict.fromkeys(["video", "video_url", "input_video", "input_video_reference"], "video"),
    **dict.fromkeys(["file", "input_file", "container_upload"], "file"),
    "document": "document",
}


class ImageInput(NamedTuple):
    """An image as a request gives it, before it is fetched or decoded."""

    source: Any  # A URL, a file's bytes, or a PIL image.
    low_detail: bool = False  # OpenAI's `detail: low`.


def media_kind(part: Any) -> str | None:
    return _MEDIA.get(str(part.get("type"))) if isinstance(part, Mapping) else None


def _image_of(part: Mapping[str, Any]) -> ImageInput | None:
    """None if it has no pixels to be had, as with a `file_id`."""
    match part:
        case {"source": {"type": "base64", "data": str(data)}}:
            return ImageInput(f"data:;base64,{data}")
        case {"image_url": {"url": str(url), **rest}} | {"source": {"url": str(url), **rest}}:
            return ImageInput(url, rest.get("detail") == "low")
        case {"image_url": given} | {"image_pil": given} | {"image": given} | {"url": given}:
            return ImageInput(given, part.get("detail") == "low") if given else None
    return None


def take_images(
    messages: Sequence[Any],
    multimodal: bool,
    field: str,
    read: Callable[[ImageInput, bool], ImageInput | None] | None = None,
) -> tuple[list[Any], list[ImageInput]]:
    """Leaves only text. Agents resend their history, so only the newest message can be refused.

    `read` is told whether an image is in that message. It gives None for one that is damaged.
    """
    roles = [one.get("role") if isinstance(one, Mapping) else None for one in messages]
    newest = max((at for at, role in enumerate(roles) if role == "user"), default=-1)
    newest = -1 if "assistant" in roles[newest:-1] else newest
    images = []

    def as_text(index: int, part: Any) -> Any:
        if not (kind := media_kind(part)):
            return part
        readable = multimodal and kind == "image"
        if readable and (found := _image_of(part)):
            if read and not (found := read(found, index == newest)):
                return "[image, which could not be decoded]"
            images.append(found)
            return IMAGE
        if index == newest:
            lacks = "an image with no URL or data" if readable else f"a part of kind {kind}"
            message = f"in {field}, the last user message has {lacks}, which this model cannot read"
            raise RequestError(message, field)
        return f"[{kind}, which this model cannot read]"

    plain = [
        {**one, "content": [as_text(index, part) for part in one["content"]]}
        if roles[index] and isinstance(one.get("content"), list)
        else one
        for index, one in enumerate(messages)
    ]
    return plain, images


def as_parts(text: str) -> list[dict[str, str]]:
    """A message's content, as the template of a multimodal model takes it."""
    parts = []
    for index, piece in enumerate(text.split(IMAGE)):
        if index:
            parts.append({"type": "image"})
        if piece:
            parts.append({"type": "text", "text": piece})
    return parts or [{"type": "text", "text": ""}]
