"""The methods for trainers, under vLLM's names. docs/training.md describes them."""

import asyncio
from collections.abc import Sequence

from tokenmill.llm.base import BaseLLM
from tokenmill.startup.local_service import Weights


class TrainerMethods(BaseLLM):
    """The methods by which a trainer pauses and updates an `LLM` or an `LLMEngine`."""

    def update_weights(self, weights: Weights, weight_version: str | None = None) -> None:
        """Takes a folder's weights, or some or all tensors by name. Open requests go on with them.

        If they are refused, with a `SetupError`, the old weights serve on.
        """
        self._local.update_weights(weights, weight_version)

    def get_weight_version(self) -> str:
        return self._local.weight_version

    def update_weight_version(self, new_version: str) -> None:
        """Gives the same weights another name."""
        self._local.set_weight_version(new_version)

    def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """`mode` says whether to abort the open requests, wait for them or keep them."""
        self._local.pause(mode, clear_cache)

    def resume_generation(self) -> None:
        self._local.resume()

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Forgets every cached block, on disk too. Open requests go on, whatever the arguments."""
        self._reset_prefix_cache().result()
        return True

    def is_paused(self) -> bool:
        return self._local.is_paused

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Pauses, and from level 1 on gives back the memory of weights and caches."""
        self._local.sleep(level, mode)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """With `tags`, the model loads once it has been given both weights and kv_cache."""
        self._local.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._local.is_sleeping


class AsyncTrainerMethods(BaseLLM):
    """`TrainerMethods` for `AsyncLLM`. Cancelling a call does not stop its work."""

    async def update_weights(self, weights: Weights, weight_version: str | None = None) -> None:
        await asyncio.to_thread(self._local.update_weights, weights, weight_version)

    async def get_weight_version(self) -> str:
        return self._local.weight_version

    async def update_weight_version(self, new_version: str) -> None:
        await asyncio.to_thread(self._local.set_weight_version, new_version)

    async def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        await asyncio.to_thread(self._local.pause, mode, clear_cache)

    async def resume_generation(self) -> None:
        await asyncio.to_thread(self._local.resume)

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        await asyncio.wrap_future(self._reset_prefix_cache())
        return True

    async def is_paused(self) -> bool:
        return self._local.is_paused

    async def sleep(self, level: int = 1, mode: str = "abort") -> None:
        await asyncio.to_thread(self._local.sleep, level, mode)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await asyncio.to_thread(self._local.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self._local.is_sleeping
