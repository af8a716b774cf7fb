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


def stated_seconds(container: "InputContainer") -> float:
    """By its header. It is 0 if that does not say, as in a browser's recording."""
    return max(container.duration or 0, 0) / 1e6


def check_seconds(seconds: float, most: float) -> None:
    if seconds > most:
        raise ValueError(f"it is longer than {most:,g} seconds")
