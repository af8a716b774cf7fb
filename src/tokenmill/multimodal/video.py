"""From a video's file to the frames that a person would see.

Models take a video to have a constant frame rate. So frames are numbered at the file's average
rate, and each is the picture that shows at its time.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tokenmill.multimodal.container import (
    DECODER_OPTIONS,
    MAX_FRAME_PIXELS,
    check_seconds,
    open_container,
    stated_seconds,
)
from tokenmill.multimodal.processor import MediaHeader, Size
from tokenmill.multimodal.resize import Pixels, resize
from tokenmill.text.limits import stop_if_abandoned

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

MAX_FRAMES = 216_000  # An hour, at 60 a second.
_BICUBIC = 3


def video_header(source: object, most_seconds: float) -> MediaHeader:
    """It counts packets, since a browser's recording states no length, and decodes one frame."""
    with open_container(source) as container:
        stream = _stream(container)
        check_seconds(stated_seconds(container), most_seconds)
        length, seconds = _count_frames(container, stream)
        check_seconds(seconds, most_seconds)
        rate = float(stream.average_rate or 0)  # It is exact, where timestamps are rounded.
        if abs(rate * seconds - length) >= 0.5:
            rate = length / seconds
    with open_container(source) as container:
        first = next(_frames(container))  # Only a frame tells its rotation.
        size = (first.height, first.width) if _turns(first) % 2 else (first.width, first.height)
    return MediaHeader("video", size, length, rate)


def video_frames(source: object, header: MediaHeader, wanted: Sequence[int]) -> Iterator[Pixels]:
    """Upright RGB, all of the header's size."""
    with open_container(source) as container:
        frames = _frames(container)
        shown, following = next(frames), next(frames, None)
        start = shown.time
        for index in wanted:
            time = start + (index + 0.5) / header.rate  # The middle allows for rounded timestamps.
            while following and following.time <= time:
                shown, following = following, next(frames, None)
            yield _upright_rgb(shown, header.size)


def _stream(container: "InputContainer") -> "VideoStream":
    from av.stream import Disposition

    for stream in container.streams.video:
        if stream.codec_context and not stream.disposition & Disposition.attached_pic:
            if stream.width * stream.height > MAX_FRAME_PIXELS:
                raise ValueError(f"a frame has more than {MAX_FRAME_PIXELS:,} pixels")
            stream.codec_context.options = dict(DECODER_OPTIONS)
            stream.codec_context.thread_count = 1  # The engine has the other cores.
            return stream
    raise ValueError(
        f"it has no video track in a known codec, of up to {MAX_FRAME_PIXELS:,} pixels"
    )


def _count_frames(container: "InputContainer", stream: "VideoStream") -> tuple[int, float]:
    """Their number, and the seconds that they last."""
    times = []
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise ValueError("it is truncated")
        if packet.size and packet.pts is not None and not packet.is_discard:
            times.append((packet.pts, packet.duration or 0))
        if max(len(times), stream.frames) > MAX_FRAMES:
            raise ValueError(f"it has more than {MAX_FRAMES:,} frames")
    if not (times and stream.time_base):
        raise ValueError("it has no frames")
    (first, _), (last, duration) = min(times), max(times)
    duration = duration if duration > 0 else (last - first) // max(len(times) - 1, 1)
    return len(times), float(max(last - first + duration, 1) * stream.time_base)


def _frames(container: "InputContainer") -> Iterator["VideoFrame"]:
    """At least one."""
    frame = None
    for frame in container.decode(_stream(container)):
        stop_if_abandoned()
        if frame.is_corrupt or frame.pts is None:
            raise ValueError("it is damaged")
        yield frame
    if not frame:
        raise ValueError("it has no frame that can be decoded")


def _turns(frame: "VideoFrame") -> int:
    """Quarter turns, anticlockwise."""
    return round(frame.rotation / 90)


def _upright_rgb(frame: "VideoFrame", size: Size) -> Pixels:
    from av.video.reformatter import Interpolation as Flag

    exact = Flag.BILINEAR | Flag.FULL_CHR_H_INT | Flag.ACCURATE_RND | Flag.BITEXACT
    pixels = frame.to_ndarray(format="rgb24", interpolation=exact, threads=1)
    upright = np.rot90(np.asarray(pixels, np.uint8), _turns(frame))
    return resize(upright, size, _BICUBIC)  # A browser may change the size as it records.
