"""What `LLM`, `AsyncLLM` and `LLMEngine` share: a model that is open, to generate or to pool."""

import os
from concurrent.futures import Future
from typing import Any, Self

from tokenmill.compat.arguments import read_options
from tokenmill.engine.local import LocalEngine
from tokenmill.errors import RequestError
from tokenmill.frontend.pooling import PoolingService
from tokenmill.frontend.service import Service
from tokenmill.options import Options
from tokenmill.params import SamplingParams
from tokenmill.startup.loader import find_model, plan_model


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
