"""The part of reading a request's images that is the same for every family of models."""

import contextlib
import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tokenmill.engine.interface import Image
from tokenmill.errors import PromptTooLong, RequestError
from tokenmill.multimodal.decode import open_image, upright_rgb, upright_size
from tokenmill.multimodal.fetch import Fetcher, is_remote
from tokenmill.multimodal.processor import MediaProcessor, Size
from tokenmill.text.content_parts import ImageInput
from tokenmill.text.prompt import Prompt
from tokenmill.text.tokenizer import Tokenizer

MAX_IMAGES = 100
_MAX_REQUEST_PIXELS = 2**28


@contextlib.contextmanager
def _as_request_error(number: int, field: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A decoder can fail in any way on a damaged file.
        raise RequestError(f"image {number} cannot be read: {error}", field) from error


@dataclass(frozen=True)
class ImagePlaceholder:
    """An image that has its tokens in the prompt, and is not yet decoded."""

    number: int
    field: str
    image: ImageInput  # With its file's bytes in place of a URL.
    processor: MediaProcessor
    grid: Size
    span: range  # In the prompt.
    starts: list[int]  # Of its tiles' tokens.

    def decode(self) -> Image:
        with _as_request_error(self.number, self.field):
            pixels = upright_rgb(open_image(self.image.source))
        digest = hashlib.sha256(repr((pixels.size, self.grid)).encode() + pixels.tobytes())
        tiles = zip(self.starts, self.processor.tiles(pixels, self.grid), strict=True)
        return Image(digest.hexdigest(), self.span, dict(tiles), self.image)


class ImageReader:
    """Fetches and measures one request's images, within the limits on a request."""

    def __init__(self, hosts: Collection[str], field: str) -> None:
        self._fetcher, self._field = Fetcher(hosts), field
        self._count = self._pixels = 0

    def measure(self, image: ImageInput) -> tuple[ImageInput, Size]:
        """The image with its file's bytes in place of a URL, and its size by its header."""
        image = self._next(image)
        with _as_request_error(self._count, self._field):
            image, size = self._measure(image)
        self._spend(size)
        return image, size

    def screen(self, image: ImageInput, newest: bool) -> ImageInput | None:
        """None for a damaged image earlier in a chat, which would otherwise end it for good."""
        if newest:
            return self.measure(image)[0]
        image = self._next(image)
        try:
            image, size = self._measure(image)
            self._spend(size)
            open_image(image.source).load()
        except RequestError:
            raise
        except Exception:  # A decoder can fail in any way on a damaged file.
            return None
        return image

    def _next(self, image: ImageInput) -> ImageInput:
        """A failed download is always an error, since the next try may succeed."""
        self._count += 1
        if self._count > MAX_IMAGES:
            raise RequestError(f"a request may have {MAX_IMAGES} images", self._field)
        if not is_remote(image.source):
            return image
        with _as_request_error(self._count, self._field):
            return image._replace(source=self._fetcher.read(image.source))

    def _measure(self, image: ImageInput) -> tuple[ImageInput, Size]:
        if isinstance(image.source, str):
            image = image._replace(source=self._fetcher.read(image.source))
        if not all(size := upright_size(open_image(image.source))):
            raise ValueError("it has no pixels")
        return image, size

    def _spend(self, size: Size) -> None:
        self._pixels += size[0] * size[1]
        if self._pixels > _MAX_REQUEST_PIXELS:
            message = f"a request may have {_MAX_REQUEST_PIXELS:,} pixels"
            raise RequestError(f"image {self._count} cannot be read: {message}", self._field)


@dataclass(frozen=True)
class PlaceholderExpander:
    """Gives a prompt's images their tokens, by the rules of the model's media processor."""

    processor: MediaProcessor
    tokenizer: Tokenizer
    hosts: Collection[str]  # From which images may be fetched.

    def reader(self, field: str) -> ImageReader:
        return ImageReader(self.hosts, field)

    def expand(
        self, prompt: Prompt, tokens: list[int], context: int | None
    ) -> tuple[list[int], list[ImagePlaceholder]]:
        """Replaces each image token by its image's tokens, or checks those of a rendered prompt."""
        field, processor, reader = prompt.field, self.processor, self.reader(prompt.field)
        places = prompt.image_spans or [
            range(at, at + 1) for at, token in enumerate(tokens) if token == processor.token
        ]
        if len(places) != len(prompt.images):
            message = f"the prompt has room for {len(places)} images, not {len(prompt.images)}"
            raise RequestError(message, field)
        expanded, found, done = list[int](), list[ImagePlaceholder](), 0
        for number, (image, place) in enumerate(zip(prompt.images, places, strict=True), 1):
            image, size = reader.measure(image)
            grid = processor.grid(size, image.low_detail)
            own, offsets = processor.placeholder(grid, self.tokenizer)
            matches = place.start >= done and tokens[place.start : place.stop] == own
            if prompt.image_spans and not matches:
                message = f"the tokens at image {number}'s placeholder are not that image's"
                raise RequestError(message, "features")
            expanded += tokens[done : place.start]
            span = range(len(expanded), len(expanded) + len(own))
            starts = [span.start + offset for offset in offsets]
            found.append(ImagePlaceholder(number, field, image, processor, grid, span, starts))
            expanded += own
            done = place.stop
            if context and len(expanded) > context:
                least = len(expanded) + len(tokens) - done
                raise PromptTooLong(field, least, context, at_least=True)
        return expanded + tokens[done:], found
