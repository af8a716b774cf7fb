"""OpenAI's transcriptions and translations: the form's fields, and the formats of a reply."""

import contextlib
import html
import math
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Literal, Self

import msgspec
from pydantic import BaseModel, ValidationError

from tokenmill.errors import RequestError
from tokenmill.outputs import Transcription, TranscriptionSegment
from tokenmill.params import TranscriptionParams
from tokenmill.protocols.dialect import DONE_FRAME, data_frame, error_body
from tokenmill.protocols.fields import Json, invalid_body

Format = Literal["json", "text", "verbose_json", "srt", "vtt"]
Segments = Iterable[TranscriptionSegment]

ANY_MODEL = "whisper-1"  # Many programs know no other name.
JSON = "application/json"
MEDIA_TYPES = {
    "json": JSON,
    "verbose_json": JSON,
    "text": "text/plain",
    "srt": "text/plain",
    "vtt": "text/vtt",
}
IDLE_FRAME = b": working\n\n"
# Fields that are refused unless they have one of these values. A list's name ends in brackets.
_ONLY = {
    "timestamp_granularities": ["segment"],
    "chunking_strategy": ["auto"],
    "include": [],
    "known_speaker_names": [],
    "known_speaker_references": [],
    "to_language": ["en"],
}


class TranscriptionForm(BaseModel):
    """The fields beside the file. An empty one is absent, and unknown ones are ignored."""

    model: str | None = None
    language: str | None = None
    prompt: str = ""
    temperature: float = 0
    seed: int = 0
    response_format: Format = "json"
    stream: bool = False

    @classmethod
    def read(cls, fields: Iterable[tuple[str, str]]) -> Self:
        given = [(name.partition("[")[0], value) for name, value in fields if value]
        for name, value in given:
            if value not in _ONLY.get(name, [value]):
                instead = "".join(f" or give {one}" for one in _ONLY[name])
                message = f"{name} {value[:40]!r} is not supported; leave it out{instead}"
                raise RequestError(message, name)
        try:
            form = cls.model_validate(dict(given))
        except ValidationError as error:
            raise invalid_body(error.errors()[0]) from None
        if form.stream and form.response_format not in ("json", "text"):
            raise RequestError("stream needs the response_format json or text", "stream")
        return form

    def params(self, translate: bool) -> TranscriptionParams:
        fields = self.model_dump(include={"language", "prompt", "temperature", "seed"})
        return TranscriptionParams(**fields, translate=translate)


def write(result: Transcription, format: str, translate: bool) -> str:
    """A whole reply."""
    if MEDIA_TYPES[format] != JSON:
        return "".join(text_pieces(result.segments, format))
    usage = {"type": "duration", "seconds": math.ceil(result.duration)}
    reply: Json = {"text": result.text, "usage": usage}
    if format == "verbose_json":
        reply |= {
            "task": "translate" if translate else "transcribe",
            "language": "en" if translate else result.language or "",
            "duration": result.duration,
            "segments": [{"id": id} | asdict(one) for id, one in enumerate(result.segments)],
        }
    return msgspec.json.encode(reply).decode() + "\n"


def text_pieces(segments: Segments, format: str) -> Iterator[str]:
    """A reply in text, srt or vtt, as its segments come."""
    if format == "vtt":
        yield "WEBVTT\n\n"
    for number, one in enumerate(segments, 1):
        line = " ".join(one.text.split())  # An empty line would end the cue.
        if format == "srt":
            yield f"{number}\n{_times(one, ',')}\n{line.replace('-->', '→')}\n\n"
        elif format == "vtt":
            yield f"{_times(one, '.')}\n{html.escape(line, quote=False)}\n\n"
        else:
            yield one.text if number > 1 else one.text.lstrip()
    if format == "text":
        yield "\n"


def _times(segment: TranscriptionSegment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"


async def frames(
    segments: AsyncGenerator[TranscriptionSegment], failed: Callable[[RequestError], None]
) -> AsyncGenerator[bytes]:
    """The status has been sent, so a failure becomes the last event, and `failed` is told."""
    text = ""
    try:
        async with contextlib.aclosing(segments):
            async for segment in segments:
                text += (delta := segment.text if text else segment.text.lstrip())
                yield data_frame({"type": "transcript.text.delta", "delta": delta})
        last: Json = {"type": "transcript.text.done", "text": text}
    except RequestError as error:
        failed(error)
        last = error_body(str(error), 500 if error.code else 400, error.param, error.code)
    yield data_frame(last) + DONE_FRAME
