"""Each request's events, in the JSON that Perfetto and Chrome's tracing read."""

import contextlib
import json
import logging
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenmill.engine.request_state import RequestState
from tokenmill.engine.scheduler import SchedulerOutput
from tokenmill.engine.sequence import Sequence
from tokenmill.errors import SetupError

logger = logging.getLogger(__name__)


class Trace:
    """A trace file, with a track for each request.

    The format lets the array stay open, so a killed run's file loads.
    """

    def __init__(self, path: str) -> None:
        try:
            self._file = Path(path).expanduser().open("wb", buffering=0)
        except OSError as error:
            raise SetupError(f"cannot write the trace {path}: {error.strerror}") from error
        self._pending = ["["]
        self._comma = ""

    def name(self, track: int, label: str) -> None:
        self._add(track, name="thread_name", ph="M", args={"name": label})

    def span(self, track: int, name: str, start: float, **details: Any) -> None:
        """From `start`, on the clock of `time.time`, until now."""
        seconds = time.time() - start
        self._add(track, name=name, ph="X", ts=start * 1e6, dur=seconds * 1e6, args=details)

    def mark(self, track: int, name: str, **details: Any) -> None:
        self._add(track, name=name, ph="i", ts=time.time() * 1e6, args=details)

    @contextlib.contextmanager
    def step(
        self, scheduled: SchedulerOutput, state_of: Mapping[Sequence, RequestState]
    ) -> Iterator[None]:
        rows = Counter[RequestState]()
        for sequence, count in scheduled.counts.items():
            rows[state_of[sequence]] += count
        names = {state: "decode" if state.choices else "prefill" for state in rows}
        start = time.time()
        yield
        for state, count in rows.items():
            self.span(state.number, names[state], start, tokens=count, batch=len(scheduled.counts))
        self.flush()

    def flush(self) -> None:
        text, self._pending = "".join(self._pending), []
        try:
            if text and not self._file.closed:
                self._file.write(text.encode())
        except OSError as error:
            logger.warning(f"the trace ends here: {error.strerror}")
            self._file.close()

    def close(self) -> None:
        self._pending.append("\n]\n")
        self.flush()
        self._file.close()

    def _add(self, track: int, **event: Any) -> None:
        event |= {"pid": os.getpid(), "tid": track}
        self._pending.append(f"{self._comma}\n{json.dumps(event)}")
        self._comma = ","
