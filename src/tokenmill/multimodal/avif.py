"""Takes over the two steps of decoding AVIF in which libyuv's result depends on the processor.

It divides premultiplied colours by alpha with other rounding on x86 than on Arm, and with SVE2 it
gives a wrong green to a grey picture of limited range.
"""

import io
import itertools
from collections.abc import Iterator

from PIL import Image

_PREMULTIPLIED, _GREY = "avif_premultiplied", "avif_grey"  # Keys of an image's `info`.
# The boxes that hold others, and the bytes before the first of those. A sequence has `moov`.
_CONTAINERS = {b"meta": 4, b"iref": 4, b"stsd": 8, b"av01": 78} | dict.fromkeys(
    b"iprp ipco moov trak tref mdia minf stbl".split(), 0
)
_MAX_BOXES = 10_000  # A picture has a few dozen.
_MONOCHROME = 0x10  # In the third byte of `av1C`.


def open_avif(data: bytes) -> Image.Image:
    """Reads only the header. The pixels are right only after `finish_avif`."""
    hidden, planes = bytearray(data), []
    for at, kind, content in itertools.islice(_boxes(data), _MAX_BOXES):
        if kind == b"prem":  # Without that mark, the decoder leaves the colours premultiplied.
            hidden[at + 4 : at + 8] = b"free"
        elif kind == b"av1C" and len(content) > 2:
            planes.append(data[content[2]] & _MONOCHROME)
    image = Image.open(io.BytesIO(hidden), formats=["AVIF"])
    image.info[_PREMULTIPLIED], image.info[_GREY] = hidden != data, bool(planes) and all(planes)
    return image


def finish_avif(image: Image.Image) -> Image.Image:
    """Any image but one from `open_avif` stays as it is."""
    is_premultiplied, is_grey = (image.info.get(key) is True for key in (_PREMULTIPLIED, _GREY))
    if image.mode != "RGBA" or not (is_premultiplied or is_grey):
        return image
    red, green, blue, alpha = image.split()
    bands = red, red if is_grey else green, blue, alpha
    return Image.merge("RGBa" if is_premultiplied else "RGBA", bands).convert("RGBA")


def _boxes(data: bytes) -> Iterator[tuple[int, bytes, range]]:
    """The offset, type and content of each box. One of an impossible size ends its container."""
    pending = [(0, len(data))]
    while pending:
        at, end = pending.pop()
        while at + 8 <= end:
            size, kind, start = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8], at + 8
            if size == 1:
                size, start = int.from_bytes(data[start : start + 8]), start + 8
            if not start <= (stop := at + size if size else end) <= end:
                break
            yield at, kind, range(start, stop)
            if kind in _CONTAINERS:
                pending.append((start + _CONTAINERS[kind], stop))
            at = stop
