"""Compiles what the backend would launch on a GPU of the given capability, with no GPU at hand."""

import itertools
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tokenmill.backends.contract import Batch, Pick, Span
from tokenmill.backends.ops import Attention
from tokenmill.backends.torch import kernels
from tokenmill.backends.torch.kernels import launch
from tokenmill.backends.torch.step import StepWriter
from tokenmill.backends.torch.weights import AttentionWeights, NormWeight, Weight, quantise

CAPABILITY = int(sys.argv[1])
# An H100's, and the least of any later GPU that runs code for sm_80.
SHARED_BYTES = {80: 101_376, 90: 232_448}[CAPABILITY]
WIDTHS = {}


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, *arguments, warmup, run=JITFunction.run, **constants):
    compiled = run(kernel, *arguments, warmup=True, **constants)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_BYTES, (compiled.metadata.shared, constants)
    if "BITS" in constants:  # How many neighbouring inputs a thread holds decides a sum's order.
        widths = WIDTHS.setdefault(constants["BITS"], set())
        widths.update(re.findall(r"kWidth = (\d+)", compiled.asm["ttgir"]) or ["2"])
        assert len(widths) == 1, (widths, constants)
    print(compiled.name)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


triton.runtime.driver.set_active(Driver())
JITFunction.run = compile_only
launch.INTERPRETER = launch.Chip(CAPABILITY, 132, SHARED_BYTES)

for bits, dtype in (
    (16, torch.bfloat16),
    (16, torch.float32),
    (8, torch.float32),
    (4, torch.bfloat16),
):
    # Between them, these sizes choose every tile.
    for rows, outputs in itertools.product([1, 64, 128], [2048, 4096, 6144, 12288, 28672]):
        values, scales = empty(outputs, 64), None
        if bits < 16:
            values, scales = quantise(values, bits)
        bias = empty(outputs, dtype=torch.float32) if bits == 4 else None
        weight = Weight(values, bits, scales, bias, gated=bits == 4)
        kernels.matmul(empty(rows, 64), weight, dtype)

slots = empty(128, dtype=torch.int32)
kernels.matmul_by_slot(empty(128, 4096), empty(2, 48, 4096), slots, torch.bfloat16)
change = kernels.matmul_by_slot(empty(128, 48), empty(2, 28672, 48), slots, torch.float32)
for activation, extra in ("gelu", None), ("gelu_tanh", None), (None, change):
    weight = Weight(empty(28672, 64), gated=not activation, activation=activation)
    kernels.matmul(empty(128, 64), weight, torch.bfloat16, extra)

gain = empty(384, dtype=torch.float32)
kernels.add_norm(empty(1, 384), None, NormWeight(gain, 1e-12, gain))
norm = NormWeight(empty(4096, dtype=torch.float32), 1e-5)
kernels.add_norm(empty(1, 4096), empty(1, 4096, dtype=torch.float32), norm)
kernels.sample(empty(1, 128256, dtype=torch.float32), 128256, [0], [Pick(0, 0, 0)])
for head_dim, causal in (128, True), (256, True), (32, False):
    shape = Attention(32, 8, head_dim, None, causal=causal)
    batch = Batch([0], [Span(0, 1, [0])], [])
    step = StepWriter(shape, 1, torch.device("cpu")).write(batch, 1, 1, torch.empty(0))
    layer = AttentionWeights(shape, empty(1, head_dim, dtype=torch.float32), norm, norm)
    for kernel in kernels.rotate_and_store, kernels.attend:
        kernel(empty(1, 48 * head_dim), layer, empty(1, 8, 2, 16, head_dim), step)
