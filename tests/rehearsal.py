"""Importing this makes the CPU stand in for a GPU's machine, for `make rehearse-gpu`.

It is also a pytest plugin. docs/gpu.md says what a rehearsal can and cannot show.
"""

import contextlib
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

# Triton reads its variable on import, and what is hidden must not have been imported.
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
sys.modules |= dict.fromkeys(
    ["fastapi", "llguidance", "msgspec", "pydantic", "tokenmill.backends.native._kernels"]
)

# ruff: noqa: E402
import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from tokenmill import host
from tokenmill.backends.torch import backend, gpu, graphs, kernels

NEED_HARDWARE = {
    "test_a_real_fault",
    "test_a_real_gpu_compiles_and_captures_nothing_late",
    "test_at_full_size",
    "test_the_cache_fills_its_share_of_the_gpu",
    "test_the_distribution_over_seeds",
}


def on_the_cpu(runtime, device, *settings, make=backend.Runtime.__init__):
    """Whatever `device` is asked for, a model gets the CPU."""
    make(runtime, "cpu", *settings)
    runtime.warms_up = runtime.kernels is kernels and not runtime.eager


@np.errstate(all="ignore")  # Rows of padding hold anything.
def chained_dot(builder, a, b, total, *_):
    """Adds 16 products at a time, in order, like a tensor core. numpy's order varies by tile."""
    left, right, sums = a.data.astype(np.float64), b.data.astype(np.float64), total.data
    for at in range(0, len(right), 16):
        sums = (sums + left[:, at : at + 16] @ right[at : at + 16]).astype(np.float32)
    return interpreter.TensorHandle(sums, total.dtype.scalar)


def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
    """Triton 3.6's interpreter takes `int` of an array of one number, which numpy 2.4 refuses."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


host.has_gpu = lambda: True
gpu.check = lambda device: "the CPU in a rehearsal"
gpu.memory = lambda device: (2 << 30, 2 << 30)
backend.Runtime.__init__ = on_the_cpu
interpreter.InterpreterBuilder.create_dot = chained_dot
interpreter._patch_lang_tensor = patch_tensor


class Graphs(graphs.Graphs):
    """A replay repeats the captured step's calls, on whatever the buffers hold by then."""

    def forget(self):
        self._graphs = {}

    def _capture(self, work):
        return SimpleNamespace(replay=work)


class Event:
    def __init__(self, enable_timing):
        self.time = None

    def record(self):
        self.time = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, later):
        return 1000 * (later.time - self.time)


def shrink_benchmark():
    """Shrinks the probe and the workloads, and runs Triton's kernels. Gives the options to use."""
    from tokenmill.estimate import gpu_probe, workloads

    backend.kernels_for = lambda device: (kernels, torch.float16)
    backend.graphs_for = lambda device, max_rows: Graphs(max_rows)
    card = SimpleNamespace(name="a rehearsal", major=0, minor=0, total_memory=0)
    torch.cuda.get_device_properties = lambda device: card
    torch.cuda.device, torch.cuda.Event = contextlib.nullcontext, Event
    gpu_probe._SIDE, make_probe = 128, gpu_probe.GpuProbe
    gpu_probe.GpuProbe = lambda device: make_probe("cpu")
    for name, (full, measure) in workloads.FIGURES.items():
        sizes = {"new": 20, "output": min(full.output, 4), "streams": min(full.streams, 3)}
        workloads.FIGURES[name] = replace(full, **sizes), measure
    shape = str(Path(__file__).with_name("tiny-qwen3"))
    return {"model": shape, "load_format": "dummy", "max_num_batched_tokens": 32}


def pytest_collection_modifyitems(items):
    for item in items:
        if item.originalname in NEED_HARDWARE:
            item.add_marker(pytest.mark.skip("it cannot be rehearsed"))
        if "device" in item.fixturenames:  # Triton's kernels take tensors on the CPU.
            item.callspec.params["device"] = "cpu"
