"""Fetches, measures and decodes a request's media, within the limits on a request."""

import collections
import contextlib
import hashlib
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.engine.lru import LRUCache
from tokenmill.errors import PromptTooLong, RequestError
from tokenmill.multimodal.audio import as_wav, decode_audio
from tokenmill.multimodal.container import require_pyav
from tokenmill.multimodal.decode import open_image, upright_rgb, upright_size
from tokenmill.multimodal.fetch import Fetcher, is_remote
from tokenmill.multimodal.processor import MediaHeader, MediaLayout, MediaProcessor
from tokenmill.multimodal.video import video_frames, video_header
from tokenmill.text.content_parts import MediaInput, MediaKind
from tokenmill.text.tokenizer import Tokenizer

MAX_ITEMS = 100
_MAX_REQUEST_PIXELS = {"image": 2**28, "video": 2**35}  # Those of all frames, shown or not.
_ENTRY_BYTES = 1024  # Of a cached piece, beside its array.


class Decoded(NamedTuple):
    """An item as its tower takes it."""

    header: MediaHeader
    inputs: list[NDArray[Any]]  # For each piece.
    digests: list[str]


class Measured(NamedTuple):
    """An item that has its layout, and may not be decoded yet."""

    name: str  # Such as "video 2".
    file: MediaInput  # With bytes in place of a URL.
    header: MediaHeader
    layout: MediaLayout
    key: Hashable | None  # In the cache. A PIL image has none, since it can change.


@dataclass(frozen=True)
class SharedReading:
    """What the readers of one model's requests share."""

    processor: MediaProcessor
    tokenizer: Tokenizer
    hosts: Collection[str]  # From which media may be fetched.
    cache: LRUCache[Decoded]


class MediaReader:
    """Reads one request's items in order. Only requests of the same `scope` share cached ones."""

    def __init__(
        self, shared: SharedReading, field: str, scope: Hashable, context: int | None
    ) -> None:
        self.processor, self.tokenizer = shared.processor, shared.tokenizer
        self._cache, self._fetcher = shared.cache, Fetcher(shared.hosts)
        self._field, self._scope, self._context = field, scope, context
        self._counts, self._pixels = collections.Counter[str](), collections.Counter[str]()
        self._tokens = 0

    def measure(self, item: MediaInput) -> Measured:
        name, item = self._fetch(item)
        with self._naming(name):
            return self._measure(name, item)

    def screen(self, item: MediaInput, newest: bool) -> MediaInput | None:
        """None for a damaged item earlier in a chat, which would otherwise end it for good."""
        if newest:
            return self.measure(item).file
        name, item = self._fetch(item)
        try:
            self._decode(measured := self._measure(name, item))
        except RequestError:
            raise
        except Exception:  # A decoder can fail in any way on a damaged file.
            return None
        return measured.file

    def decode(self, item: Measured) -> Decoded:
        with self._naming(item.name):
            return self._decode(item)

    @contextlib.contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except RequestError:
            raise
        except Exception as error:  # A decoder can fail in any way on a damaged file.
            raise RequestError(f"{name} cannot be read: {error}", self._field) from error

    def _fetch(self, item: MediaInput) -> tuple[str, MediaInput]:
        """A failed download is always an error, since the next try may succeed."""
        self._counts[item.kind] += 1
        if self._counts.total() > MAX_ITEMS:
            message = f"a request may have {MAX_ITEMS} images, videos and recordings"
            raise RequestError(message, self._field)
        if item.kind != "image":
            require_pyav(self._field)
        name = f"{item.kind} {self._counts[item.kind]}"
        if is_remote(item.source):
            with self._naming(name):
                item = item._replace(source=self._fetcher.read(item.source))
        return name, item

    def _measure(self, name: str, item: MediaInput) -> Measured:
        match item:
            case MediaInput(source=str(url)):
                item = item._replace(source=self._fetcher.read(url))
            case MediaInput("audio", (samples, rate)):
                item = item._replace(source=as_wav(samples, rate))
        key = None
        if isinstance(item.source, bytes):
            key = self._scope, item.kind, item.low_detail, hashlib.sha256(item.source).digest()
        cached = self._cache.get(key)
        header = cached.header if cached else self._header(item)
        header = header._replace(low_detail=item.low_detail)
        layout = self.processor.layout(header, self.tokenizer)
        self._spend(name, header, layout)
        return Measured(name, item, header, layout, key)

    def _header(self, item: MediaInput) -> MediaHeader:
        modality = self.processor.modalities[item.kind]
        if item.kind == "video":
            return video_header(item.source, modality.most_seconds)
        if item.kind == "audio":  # Its tokens depend on its exact length, which no header has.
            if not (length := sum(map(len, self._samples(item)))):
                raise ValueError("it has no samples")
            return MediaHeader("audio", length=length, rate=modality.sample_rate)
        if not all(size := upright_size(open_image(item.source))):
            raise ValueError("it has no pixels")
        return MediaHeader("image", size)

    def _spend(self, name: str, header: MediaHeader, layout: MediaLayout) -> None:
        kind, tokens = header.kind, [piece.tokens for piece in layout.pieces]
        if max(tokens) > (most := self.processor.modalities[kind].most_tokens):
            raise ValueError(f"the encoder takes {most:,} tokens at once, and it needs more")
        self._pixels[kind] += header.size[0] * header.size[1] * header.length
        if self._pixels[kind] > (most := _MAX_REQUEST_PIXELS.get(kind, 0)):
            message = f"a request may have {most:,} pixels in its {kind}s"
            raise RequestError(f"{name} cannot be read: {message}", self._field)
        self._tokens += sum(tokens)
        if self._context and self._tokens > self._context:
            raise PromptTooLong(self._field, self._tokens, self._context, at_least=True)

    def _decode(self, item: Measured) -> Decoded:
        if decoded := self._cache.get(item.key):
            return decoded
        # A copy holds on to no more than the bytes that are counted for it.
        inputs = [one.copy() for one in self.processor.inputs(item.header, self._arrays(item))]
        decoded = Decoded(item.header, inputs, [_digest(item.file.kind, one) for one in inputs])
        if item.key:
            self._cache.put(item.key, decoded, sum(one.nbytes + _ENTRY_BYTES for one in inputs))
        return decoded

    def _arrays(self, item: Measured) -> Iterable[NDArray[Any]]:
        if item.file.kind == "video":
            return video_frames(item.file.source, item.header, item.layout.frames)
        if item.file.kind == "audio":
            return [np.concatenate(list(self._samples(item.file)))]
        return [np.asarray(upright_rgb(open_image(item.file.source)))]

    def _samples(self, item: MediaInput) -> Iterator[NDArray[np.float32]]:
        modality = self.processor.modalities["audio"]
        return decode_audio(item.source, modality.sample_rate, modality.most_seconds)


def _digest(kind: MediaKind, inputs: NDArray[Any]) -> str:
    digest = hashlib.sha256(repr((kind, inputs.shape)).encode())
    digest.update(inputs.data)
    return digest.hexdigest()
