"""`LLMEngine`: requests that a script adds, and outputs that it collects in a loop of its own."""

import os
import queue
from collections.abc import Iterable
from typing import Any

from tokenmill.engine.interface import Event
from tokenmill.errors import RequestError
from tokenmill.frontend.output_processor import OutputProcessor
from tokenmill.llm.prompts import PromptType, read_lora, read_prompt
from tokenmill.llm.training import TrainerMethods
from tokenmill.outputs import RequestOutput
from tokenmill.params import LoRARequest, SamplingParams


class LLMEngine(TrainerMethods):
    """Takes requests one at a time, and gives their outputs to a loop on one thread.

    The engine runs on between calls, so `step` collects and does not drive.
    """

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        super().__init__(model, **arguments)
        self._events = queue.SimpleQueue[tuple[str, Event]]()
        self._open: dict[str, OutputProcessor] = {}  # By the caller's ids.

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> None:
        if request_id in self._open:
            raise RequestError(f"request_id {request_id!r} is already running", "request_id")
        lora, events = read_lora(lora_request), self._events
        prepared = self._service.prepare(read_prompt(prompt), params, priority, lora=lora)
        self._service.engine.submit(
            [prepared.request], lambda event: events.put((request_id, event))
        )
        self._open[request_id] = prepared

    def step(self) -> list[RequestOutput]:
        """Waits for a token if any request can run, and gives the outputs since the last call."""
        if not self._open:
            return []
        outputs: list[RequestOutput] = []
        least = 0 if self.is_paused() or self.is_sleeping() else 1
        for _ in range(max(self._events.qsize(), least)):
            name, event = self._events.get()
            if event.error:
                if outputs:  # They go first. The request has no other events to overtake.
                    self._events.put((name, event))
                    continue
                del self._open[name]
                raise event.error
            if output := self._open[name].take(event):
                output.request_id = name
                outputs.append(output)
                if output.finished:
                    del self._open[name]
        return outputs

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Their last outputs have the `finish_reason` "abort"."""
        names = [request_ids] if isinstance(request_ids, str) else request_ids
        prepared = filter(None, map(self._open.get, names))
        self._service.engine.abort([one.request.id for one in prepared])

    def has_unfinished_requests(self) -> bool:
        return bool(self._open)

    def get_num_unfinished_requests(self) -> int:
        return len(self._open)
