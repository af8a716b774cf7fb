"""Opens a file of video or audio with FFmpeg, through PyAV, which is an extra."""

import contextlib
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

from tokenmill.errors import RequestError

if TYPE_CHECKING:
    from av.container import InputContainer

MAX_FRAME_PIXELS = 2**25  # 8K has fewer.
DECODER_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS)}  # Frames may outgrow their header.
# None of these formats names other files, as a playlist does, and none could open one anyway.
_FORMATS = "mov,matroska,avi,ogg,wav,w64,mp3,aac,flac,aiff,caf,amr"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_STATING_FORMATS = "mov", "matroska", "flac"  # For others, FFmpeg may only guess a duration.
_WAV_SLACK_BYTES = 64  # Some writers miscount the header.
_OGG_PAGE, _OGG_HEADER_BYTES, _MOST_OGG_PAGE_BYTES = b"OggS\0", 27, 65_307
_UNKNOWN_WAV_BYTES = 0x7FFF_0000  # One that writes to a pipe states a size from here up.
_NAMES = "MP4, MOV, M4A, WebM, MKV, AVI, Ogg, WAV, MP3, AAC, FLAC, AIFF, CAF, AMR"


def require_pyav(field: str | None = None) -> None:
    """Call this first: nothing else here can say how to install it."""
    try:
        import av  # noqa: F401
    except ImportError:
        message = "video and audio need PyAV; install tokenmill's extra: pip install '.[media]'"
        raise RequestError(message, field) from None


@contextlib.contextmanager
def open_container(source: object) -> Iterator["InputContainer"]:
    """Of a file's bytes, or of a seekable file from its start, but never of a path or URL.

    FFmpeg's errors, those in the block included, become a `ValueError` with the cause.
    """
    import av

    file: BinaryIO = io.BytesIO(source) if isinstance(source, bytes) else source  # type: ignore[assignment]
    if not hasattr(file, "seek"):
        raise ValueError("it must be a URL or a file's bytes")
    _check_wav_size(file)
    _check_ogg_end(file)
    file.seek(0)
    try:
        container = av.open(file, "r", options=_OPTIONS | DECODER_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):  # The last two are from a seek out of the file.
        raise ValueError(f"it is damaged, or none of {_NAMES}") from None
    try:
        with container:
            yield container
    except av.FFmpegError as error:
        raise ValueError(f"it is damaged ({error.strerror})") from error


def check_whole(container: "InputContainer", end_seconds: float) -> None:
    """Refuses a file whose last packet ends well before its header says."""
    is_stated = container.format.name.partition(",")[0] in _STATING_FORMATS
    # Only an MP3 whose first frame counts the others also says how much to skip at its start.
    is_stated |= container.format.name == "mp3" and bool(container.start_time)
    if is_stated and end_seconds < 0.95 * (seconds := stated_seconds(container)) - 1:
        raise ValueError(f"it is damaged: it ends after {end_seconds:.0f} of {seconds:.0f} seconds")


def _check_wav_size(file: BinaryIO) -> None:
    """FFmpeg would shorten its duration to what is there."""
    file.seek(0)
    head, size = file.read(8), file.seek(0, io.SEEK_END)
    stated = int.from_bytes(head[4:], "little")
    if head[:4] == b"RIFF" and size + _WAV_SLACK_BYTES < stated < _UNKNOWN_WAV_BYTES:
        raise ValueError(f"it is damaged: it ends after {size:,} of {stated + 8:,} bytes")


def _check_ogg_end(file: BinaryIO) -> None:
    """Ogg states no duration, but even a live recording ends with a whole page."""
    file.seek(0)
    if file.read(len(_OGG_PAGE)) != _OGG_PAGE:
        return
    file.seek(max(0, file.seek(0, io.SEEK_END) - _MOST_OGG_PAGE_BYTES))
    if (start := (tail := file.read()).rfind(_OGG_PAGE)) < 0:
        return
    # A header's last byte counts the bytes that follow it, which add up to the body's size.
    sizes = start + _OGG_HEADER_BYTES
    body = sizes + sum(tail[sizes - 1 : sizes])
    if body + sum(tail[sizes:body]) > len(tail):
        raise ValueError("it is damaged: it ends after part of a page")


def stated_seconds(container: "InputContainer") -> float:
    """By its header. It is 0 if that does not say, as in a browser's recording."""
    return max(container.duration or 0, 0) / 1e6


def check_seconds(seconds: float, most: float) -> None:
    if seconds > most:
        raise ValueError(f"it is longer than {most:,g} seconds")
