"""A fast, light LLM inference engine. The names in `__all__` are its whole public Python API."""

from typing import TYPE_CHECKING, Any

from tokenmill.errors import RequestError, SetupError
from tokenmill.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    Logprob,
    RequestMetrics,
    RequestOutput,
    ToolCall,
)
from tokenmill.params import (
    BeamSearchParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)

if TYPE_CHECKING:
    from tokenmill.llm import LLM, AsyncEngineArgs, AsyncLLM, TextPrompt, TokensPrompt

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CompletionOutput",
    "Logprob",
    "RequestError",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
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

    return getattr(importlib.import_module("tokenmill.llm"), name)
