"""The CPU in place of a GPU, with CUDA graphs that hold what real ones do."""

import functools
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tokenmill import host
from tokenmill.backends.torch import backend, gpu, graphs


def use_stand_in(monkeypatch, memory=1 << 30):
    """From now on, `device="cuda"` runs on the CPU."""

    def on_the_cpu(runtime, device, *settings, make=backend.Runtime.__init__):
        make(runtime, "cpu", *settings)
        runtime.warms_up = runtime.kernels is not backend.reference and not runtime.eager

    monkeypatch.delenv("TOKENMILL_ENFORCE_EAGER", raising=False)
    monkeypatch.setattr(host, "has_gpu", lambda: True)
    monkeypatch.setattr(gpu, "check", lambda device: "a stand-in")
    monkeypatch.setattr(gpu, "memory", lambda device: (80 << 30, memory))
    monkeypatch.setattr(backend.Runtime, "__init__", on_the_cpu)


class CudaGraph(TorchDispatchMode):
    """Notes a capture's ops and launches, and repeats them on the same tensors, with no Python."""

    capturing = captured = None

    def __init__(self):
        super().__init__()
        self._calls = []
        self.captured.append(self)

    def capture_begin(self, pool, capture_error_mode):
        CudaGraph.capturing = self.__enter__()

    def capture_end(self):
        CudaGraph.capturing = self.__exit__(None, None, None)

    def note(self, call):
        self._calls.append(call)

    def replay(self):
        for call in self._calls:
            call()

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        call = functools.partial(op, *arguments, **named or {})
        if op._schema.is_mutable:
            self.note(call)
            return arguments[0]
        result = call()
        assert isinstance(result, torch.Tensor) or op.is_view, f"{op} reads on the host"
        if not op.is_view and "empty" not in op.name():
            self.note(lambda: result.copy_(call()))
        return result


def use_graphs(monkeypatch, run_kernel=None):
    """Models get Triton's kernels and graphs. Gives the list of the graphs that are captured.

    `run_kernel` takes the interpreter's place.
    """
    from triton.runtime.interpreter import InterpretedFunction

    from tokenmill.backends.torch import kernels

    def launch(kernel, *arguments, run=run_kernel or InterpretedFunction.run, **named):
        call = functools.partial(run, kernel, *arguments, **named)
        if CudaGraph.capturing:
            CudaGraph.capturing.note(call)
        elif run_kernel or all(named["grid"]):
            call()

    captured, stream = [], SimpleNamespace(synchronize=lambda: None)
    monkeypatch.setattr(InterpretedFunction, "run", launch)
    monkeypatch.setattr(CudaGraph, "captured", captured)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", CudaGraph)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(backend, "kernels_for", lambda device: (kernels, torch.float16))
    monkeypatch.setattr(backend, "graphs_for", lambda device, max_rows: graphs.Graphs(max_rows))
    return captured
