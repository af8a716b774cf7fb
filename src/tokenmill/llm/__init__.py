"""The Python API. Its names and arguments are vLLM's; docs/python.md is its manual."""

from tokenmill.llm.blocking import LLM
from tokenmill.llm.stepping import LLMEngine
from tokenmill.llm.streaming import AsyncLLM

AsyncLLMEngine = AsyncLLM

__all__ = ["LLM", "AsyncLLM", "AsyncLLMEngine", "LLMEngine"]
