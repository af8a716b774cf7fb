"""`tokenmill transcribe`: a recording's text, from a model in this process or from a server."""

import contextlib
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

from typer import Argument, Option

from tokenmill.cli import flags
from tokenmill.options import Options
from tokenmill.params import TranscriptionParams

DEFAULT_MODEL = "openai/whisper-base"


@flags.takes(
    engine=flags.engine_flags("device", "backend", "quantization", "dtype", "threads", "memory")
)
def transcribe(
    file: Annotated[
        Path, Argument(help="A recording or a video.", exists=True, dir_okay=False, metavar="FILE")
    ],
    *,
    model: Annotated[
        str | None, Option(help=f"A Whisper model. Default: {DEFAULT_MODEL}, or the server's.")
    ] = None,
    url: flags.Url = None,
    format: Annotated[
        Literal["text", "srt", "vtt", "json", "verbose_json"], Option(help="Of what is printed.")
    ] = "text",
    language: Annotated[str | None, Option(help="A code such as de. Default: detected.")] = None,
    translate: Annotated[bool, Option("--translate", help="Write it in English.")] = False,
    prompt: Annotated[str, Option(help="Text whose spelling and style to follow.")] = "",
    temperature: Annotated[float, Option(help="From 0, it rises for a window that fails.")] = 0,
    engine: flags.Values,
) -> None:
    """Print what is said in FILE."""
    import asyncio

    params = TranscriptionParams(
        language=language, prompt=prompt, temperature=temperature, translate=translate
    )
    with file.open("rb") as audio:
        if url:
            flags.refuse_for_a_server(engine)
            print(asyncio.run(_remote(url, model, audio, params, format)), end="")
        else:
            _local(Options(model or DEFAULT_MODEL, **engine), audio, params, format)


def _local(options: Options, audio: BinaryIO, params: TranscriptionParams, format: str) -> None:
    from tokenmill.frontend.transcription import Transcriber
    from tokenmill.multimodal.container import require_pyav
    from tokenmill.protocols import transcription as protocol
    from tokenmill.startup.loader import load

    require_pyav()  # Before the download.
    transcriber = Transcriber(load(options), audio, audio.name, params)
    segments = transcriber.segments()
    if protocol.MEDIA_TYPES[format] == protocol.JSON:
        print(protocol.write(transcriber.result(segments), format, params.translate), end="")
    else:
        for piece in protocol.text_pieces(segments, format):
            print(piece, end="", flush=True)


async def _remote(
    url: str, model: str | None, audio: BinaryIO, params: TranscriptionParams, format: str
) -> str:
    from tokenmill.protocols.client import Client
    from tokenmill.protocols.transcription import ANY_MODEL

    fields = asdict(params) | {"model": model or ANY_MODEL, "response_format": format}
    path = "/v1/audio/translations" if fields.pop("translate") else "/v1/audio/transcriptions"
    async with contextlib.aclosing(Client(url)) as client:
        return await client.upload(path, audio, {name: one for name, one in fields.items() if one})
