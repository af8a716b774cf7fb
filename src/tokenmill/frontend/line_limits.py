"""Ends an editor's suggestion between lines: where its block does, or when its time is up."""

import re
import time
from collections.abc import Callable

from tokenmill.outputs import CompletionOutput
from tokenmill.text.fim import Infill

_LINE_START = re.compile(r"\n[ \t]*")


class LineLimits:
    """Applies an `Infill`'s `min_indent` and `max_seconds` to the deltas of a request's choices.

    The engine knows nothing of them, so what they leave is the start of the reply without them.
    `abort` stops the engine's work on the request.
    """

    def __init__(self, infill: Infill, abort: Callable[[], None]) -> None:
        self._min_indent, self._max_seconds = infill.min_indent, infill.max_seconds
        self.abort = abort
        self._first_token_at: float | None = None
        self._open_lines: dict[int, str] = {}  # By choice: a newline and its indentation so far.

    def apply(self, delta: CompletionOutput) -> None:
        """If the choice ends within this delta, cuts its text and finishes it."""
        now = time.monotonic()
        self._first_token_at = self._first_token_at or now
        is_late = 0 < self._max_seconds < now - self._first_token_at
        if (end := self._dedent(delta)) is not None:
            delta.text, delta.stop_reason = delta.text[:end], None
            delta.finish_reason, delta.finish_detail = "length", "indent"
        elif is_late and "\n" in delta.text and not delta.finished():
            delta.finish_reason, delta.finish_detail = "length", "time"

    def _dedent(self, delta: CompletionOutput) -> int | None:
        """Where a line's indentation ends too soon. As in llama.cpp, an empty line has none."""
        before = self._open_lines.pop(delta.index, "")
        text = before + delta.text
        for line in _LINE_START.finditer(text):
            if line.end() == len(text):
                self._open_lines[delta.index] = line[0]
            elif len(line[0]) - 1 < self._min_indent:
                return line.end() - len(before)
        return None
