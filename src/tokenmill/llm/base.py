"""What `LLM`, `AsyncLLM` and `LLMEngine` share: a model that is open, to generate or to pool."""

import contextlib
import io
import os
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self, cast

from tokenmill.compat.arguments import read_options
from tokenmill.engine.local import LocalEngine
from tokenmill.errors import RequestError
from tokenmill.frontend.pooling import PoolingService
from tokenmill.frontend.service import Service
from tokenmill.options import Options
from tokenmill.params import SamplingParams, TranscriptionParams
from tokenmill.startup.loader import find_model, plan_model
from tokenmill.startup.local_service import LocalService

if TYPE_CHECKING:
    from tokenmill.frontend.transcription import Transcriber

# A path, a file or its bytes, or mono samples and their rate.
Audio = str | os.PathLike[str] | BinaryIO | bytes | tuple[Any, float]


class BaseLLM:
    """A loaded model, and the methods that need no request."""

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        options = read_options(model, arguments)
        self._source = find_model(options)
        self._loaded = plan_model(options, self._source).open()

    @classmethod
    def from_engine_args(cls, engine_args: Options) -> Self:
        return cls(**vars(engine_args))

    @property
    def _service(self) -> Service:
        if not isinstance(self._loaded, Service):
            raise RequestError("this model cannot generate; it embeds or classifies", "model")
        return self._loaded

    @property
    def _pooler(self) -> PoolingService:
        if not isinstance(self._loaded, PoolingService):
            raise RequestError(
                'this model generates; to embed with it, pass runner="pooling"', "model"
            )
        return self._loaded

    @property
    def _local(self) -> LocalService:
        return cast(LocalService, self._service)

    def _transcriber(self, file: BinaryIO, params: dict[str, Any]) -> "Transcriber":
        from tokenmill.frontend.transcription import Transcriber

        name = str(getattr(file, "name", "audio"))
        return Transcriber(self._service, file, name, TranscriptionParams(**params))

    def _reset_prefix_cache(self) -> Future[None]:
        assert isinstance(self._loaded.engine, LocalEngine)
        return self._loaded.engine.reset_prefix_cache()

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own. A call that gives none uses these."""
        return SamplingParams(**self._service.defaults)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer as a transformers object. That package must be installed."""
        return self._source.transformers_tokenizer()

    def shutdown(self) -> None:
        """Aborts open requests and stops the engine. Dropping the last reference does the same."""
        self._loaded.engine.close()


def open_audio(audio: Audio) -> contextlib.AbstractContextManager[BinaryIO]:
    """It closes only a file that it has opened."""
    from tokenmill.multimodal.audio import as_wav

    if isinstance(audio, str | os.PathLike):
        return Path(audio).open("rb")
    try:
        audio = as_wav(*audio) if isinstance(audio, tuple) else audio
    except ValueError as error:
        raise RequestError(f"cannot read 'audio': {error}", "file") from error
    return io.BytesIO(audio) if isinstance(audio, bytes) else contextlib.nullcontext(audio)
