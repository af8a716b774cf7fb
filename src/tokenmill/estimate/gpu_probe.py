"""A GPU's read bandwidth, and the rate of its vendor's bf16 matmul on random numbers."""

import itertools
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tokenmill.estimate.limit import Rates

_SIDE = 8192
_CHUNK = 8192
_REPEATS = 8


class GpuProbe:
    rehearse = True

    def __init__(self, device: str) -> None:
        gpu = torch.cuda.get_device_properties(device)
        self.name, self.kind, self._device = gpu.name, f"sm_{gpu.major}{gpu.minor}", device
        # Far larger than the L2 cache.
        count = min(1 << 30, gpu.total_memory // 64) // _SIDE**2 + 3
        self._numbers = torch.randn(count, _SIDE, _SIDE, dtype=torch.bfloat16, device=device)
        self._sums = torch.empty(self._numbers.numel() // _CHUNK, device=device)

    def measure(self, seconds: float = 0) -> Rates:
        """A GPU has no busy neighbours to average over, so this is the best of a few repeats."""
        numbers, sums = self._numbers, self._sums
        with torch.cuda.device(self._device):
            read = _least_seconds(lambda: _read[(len(sums),)](numbers, sums, _CHUNK))
            multiply = _least_seconds(lambda: torch.mm(numbers[0], numbers[1].T, out=numbers[2]))
        operations = 2 * _SIDE**3 / multiply  # Quantised weights are multiplied as bf16 too.
        return Rates(numbers.nbytes / read, operations, operations, operations)


def _least_seconds(work: Callable[[], object]) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(1 + _REPEATS)]
    for mark in marks:
        work()
        mark.record()
    marks[-1].synchronize()
    return float(min(a.elapsed_time(b) for a, b in itertools.pairwise(marks))) / 1000


@triton.jit
def _read(numbers: tl.tensor, sums: tl.tensor, CHUNK: tl.constexpr) -> None:
    chunk = tl.program_id(0).to(tl.int64)
    tl.store(sums + chunk, tl.sum(tl.load(numbers + chunk * CHUNK + tl.arange(0, CHUNK))))
