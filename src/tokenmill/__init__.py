"""A fast, light LLM inference engine. The names in `__all__` are its whole public Python API."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from tokenmill.compat.modules import AliasImporter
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
    Transcription,
    TranscriptionSegment,
    WeightVersionSpan,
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
    from tokenmill.compat.engine_args import AsyncEngineArgs, EngineArgs
    from tokenmill.llm import LLM, AsyncLLM, AsyncLLMEngine, LLMEngine
    from tokenmill.llm.prompts import PromptType, TextPrompt, TokensPrompt

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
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
    "Transcription",
    "TranscriptionSegment",
    "WeightVersionSpan",
]

sys.meta_path.append(AliasImporter())


def __getattr__(name: str) -> Any:
    # The engine is imported on first use, so that `tokenmill --help` does not wait for it.
    if name == "__version__":
        return importlib.import_module("tokenmill.weights.identity").VERSION
    if name not in __all__:
        raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
    module = "llm.prompts" if "Prompt" in name else "llm"
    if name.endswith("EngineArgs"):
        module = "compat.engine_args"
    return getattr(importlib.import_module(f"tokenmill.{module}"), name)
