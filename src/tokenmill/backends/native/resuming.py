"""Shows how far quantising has come, and lets the next start go on from there."""

import logging
import mmap
import time

from tokenmill.backends.native.layout import Layout
from tokenmill.backends.native.machine import Words
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.host import visible_level
from tokenmill.weights.coding import Floats

logger = logging.getLogger(__name__)

_SAVE_SECONDS = 10


class QuantisingProgress:
    """The record of which 4-bit matrices are finished, kept in the weights themselves.

    A draft starts as zeros, and no input scale is zero. So scales are held back until their
    panels are on disk, and a matrix that has all of its scales is finished.
    """

    def __init__(self, weights: PackedWeights) -> None:
        self._words, self._saved = weights.words, weights.input_scales
        self._pending: dict[Layout, Floats] = {}
        self._total = sum(layout.words for layout in self._saved)
        self._done = sum(layout.words for layout in self._saved if self.is_finished(layout))
        self._saved_at = time.monotonic()
        if self._done:
            logger.log(
                visible_level(logger), f"quantising: resuming from {self._done / self._total:.0%}"
            )

    def is_finished(self, layout: Layout) -> bool:
        return layout in self._pending or bool(self._saved[layout].all())

    def finish(self, layout: Layout, scales: Floats) -> None:
        self._pending[layout] = scales
        self._done += layout.words
        if time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self.save()
            logger.log(visible_level(logger), f"quantising: {self._done / self._total:.0%}")

    def save(self) -> None:
        if self._pending:
            _flush(self._words)
        for layout, scales in self._pending.items():
            self._saved[layout][:] = scales
        self._pending, self._saved_at = {}, time.monotonic()


def _flush(words: Words) -> None:
    """If they are a file's mapping. After a power cut, its pages may have landed in any order."""
    if isinstance(words.base, memoryview) and isinstance(words.base.obj, mmap.mmap):
        words.base.obj.flush()
