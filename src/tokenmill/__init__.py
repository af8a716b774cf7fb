"""A fast, light LLM inference engine. The names in `__all__` are its whole public Python API."""

from typing import TYPE_CHECKING, Any

from tokenmill.errors import RequestError, SetupError
from tokenmill.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    PoolingOutput,
    PoolingRequestOutput,
    RequestMetrics,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    ToolCall,
)
from tokenmill.params import (
    BeamSearchParams,
    LoRARequest,
    PoolingParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)

if TYPE_CHECKING:
    from tokenmill.llm import LLM, AsyncEngineArgs, AsyncLLM
    from tokenmill.llm.prompts import TextPrompt, TokensPrompt

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "LoRARequest",
    "Logprob",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestError",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "SetupError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
]


def __getattr__(name: str) -> Any:
    # The engine is imported on first use, so that `tokenmill --help` does not wait for it.
    if name not in __all__:
        raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
    import importlib

    module = "llm.prompts" if name.endswith("Prompt") else "llm"
    return getattr(importlib.import_module(f"tokenmill.{module}"), name)
