"""From an image's file to the pixels that a person would see."""

import contextlib
import io
import struct

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from tokenmill.multimodal.avif import finish_avif, open_avif

MAX_PIXELS = 2**26
FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"
_ON_ITS_SIDE = 5, 6, 7, 8  # EXIF orientations.
_BAD_METADATA = SyntaxError, struct.error, ImageCms.PyCMSError  # A viewer ignores it too.


def open_image(source: object) -> Image.Image:
    """Reads only the header."""
    if not isinstance(source, bytes | Image.Image):
        raise ValueError("it must be a URL, a file's bytes or a PIL image")
    too_large = ValueError(f"it has more than {MAX_PIXELS:,} pixels")
    try:
        image = (
            Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
        )
    except UnidentifiedImageError:
        raise ValueError(f"it is damaged, or none of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise too_large from None
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    return open_avif(source) if isinstance(source, bytes) and image.format == "AVIF" else image


def upright_size(image: Image.Image) -> tuple[int, int]:
    with contextlib.suppress(*_BAD_METADATA):
        turned = image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE
        if turned and image.format != "TIFF":  # Pillow has turned that size already.
            return image.height, image.width
    return image.size


def upright_rgb(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit RGB, on white."""
    with contextlib.suppress(*_BAD_METADATA):
        image = ImageOps.exif_transpose(image)
    image = finish_avif(image)
    if image.mode == "CMYK" and (icc_profile := image.info.get("icc_profile")):
        with contextlib.suppress(*_BAD_METADATA):
            profiles = io.BytesIO(icc_profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255.
        white, levels = 1 if image.mode == "F" else 65_535, np.array(image, np.float32)
        levels[levels == image.info.get("transparency", white)] = white
        image = Image.fromarray((levels * (255 / white)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
