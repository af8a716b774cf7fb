"""Probes, which measure a device's read bandwidth and peak arithmetic rate."""

from typing import Protocol

from tokenmill.estimate.limit import Rates


class Probe(Protocol):
    """Measures the rates of one device."""

    name: str
    kind: str  # The instruction set.
    rehearse: bool  # Whether a workload's first run compiles kernels, and so is not counted.

    def measure(self, seconds: float = ...) -> Rates:
        """The rates over about so many seconds. By default it takes about one."""


def open_probe(device: str, threads: int) -> Probe:
    if device == "cpu":
        from tokenmill.estimate.cpu_probe import CpuProbe

        return CpuProbe(threads)
    from tokenmill.estimate.gpu_probe import GpuProbe

    return GpuProbe(device)
