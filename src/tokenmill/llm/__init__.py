"""The Python API. Its names and arguments are vLLM's; docs/python.md is its manual."""

from tokenmill.llm.blocking import LLM
from tokenmill.llm.streaming import AsyncEngineArgs, AsyncLLM

__all__ = ["LLM", "AsyncEngineArgs", "AsyncLLM"]
