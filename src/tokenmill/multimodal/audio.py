"""From a recording's file to mono samples, a piece at a time."""

import itertools
import math
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from tokenmill.multimodal.container import (
    check_seconds,
    check_whole,
    open_container,
    stated_seconds,
)
from tokenmill.text.limits import stop_if_abandoned

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

_LEAST_RATE, _MOST_RATE = 1000, 768_000
_PADDING_SECONDS = 0.25  # A header may count what the encoder added.
_MOST_BAD_PACKETS = 4  # A sound MP3 may have a tag or a cut frame among its packets.


def decode_audio(
    source: object, rate: int, most_seconds: float = math.inf
) -> Iterator[NDArray[np.float32]]:
    """The first audio track of what `open_container` takes, in pieces of up to a second.

    It raises `ValueError` with the cause, perhaps after some pieces. Mixing and resampling are in
    integers, so they do not depend on the processor. The last bits of a lossy codec's output may.
    """
    with open_container(source) as container:
        check_seconds(stated_seconds(container) - _PADDING_SECONDS, most_seconds)
        count = 0
        for frame in _resampled(_frames(container), rate):
            count += frame.samples
            check_seconds(count / rate - _PADDING_SECONDS, most_seconds)
            yield frame.to_ndarray()[0].astype(np.float32) / np.float32(2**31)


def as_wav(samples: Any, rate: float) -> bytes:
    """The file of mono samples between -1 and 1."""
    values = np.asarray(samples)
    if values.ndim != 1 or values.dtype.kind != "f" or not np.isfinite(values).all():
        raise ValueError("its samples must be one row of finite floats")
    _check_rate(rate)
    data = values.astype("<f4").tobytes()
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, int(rate), 4 * int(rate), 4, 32)
    body = b"WAVE" + form + struct.pack("<4sI", b"data", len(data)) + data
    return struct.pack("<4sI", b"RIFF", len(body)) + body


def _frames(container: "InputContainer") -> Iterator["AudioFrame"]:
    import av

    if not container.streams.audio or not container.streams.audio[0].codec_context:
        raise ValueError("it has no audio track in a known codec")
    good, bad, end = 0, 0, 0.0
    for packet in container.demux():  # A video's sound may end before its pictures.
        stop_if_abandoned()
        if packet.pts is not None and packet.time_base:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index != container.streams.audio[0].index:
            continue
        try:
            frames = cast(list["AudioFrame"], packet.decode())
        except av.InvalidDataError:
            if (bad := bad + 1) > _MOST_BAD_PACKETS:
                raise
            continue
        good += len(frames)
        yield from frames
    if bad > good:
        raise ValueError("it is damaged")
    check_whole(container, end)


def _resampled(frames: Iterator["AudioFrame"], rate: int) -> Iterator["AudioFrame"]:
    """The rate and the channels may change on the way, as in files that were joined."""
    import av

    runs = itertools.groupby(frames, lambda f: (f.sample_rate, f.format.name, f.layout.name))
    for (own_rate, _, _), run in runs:
        _check_rate(own_rate)
        resampler = av.AudioResampler("s32", "mono", rate, rate, {"internal_sample_fmt": "s32p"})
        for frame in run:
            frame.pts = None
            yield from resampler.resample(frame)
        yield from resampler.resample(None)


def _check_rate(rate: float) -> None:
    if not _LEAST_RATE <= rate <= _MOST_RATE:
        raise ValueError(f"its sample rate must be from {_LEAST_RATE:,} to {_MOST_RATE:,}")
