"""Compiles what the backend would launch on a GPU of the given capability, with no GPU at hand.

Usage: compile_kernels.py CAPABILITY [sizes] [codings] [variants] [masks] [entries] [models]

With no part named it runs them all, and fails if that leaves out any kernel.
"""

import importlib
import itertools
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import triton
from support.codes import CODINGS
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import tokenmill
from tokenmill import LLM, LoRARequest, SamplingParams
from tokenmill.backends.cache_groups import CacheLayout
from tokenmill.backends.entries import Entries, EntryAttention, Indexer, Pooling
from tokenmill.backends.interface import Batch, SampleRequest, Span
from tokenmill.backends.layers import Attention, Convolution, DeltaRule, Experts, Recurrence, Rotary
from tokenmill.backends.torch import backend, kernels
from tokenmill.backends.torch.caches import Stored
from tokenmill.backends.torch.kernels import launch
from tokenmill.backends.torch.kernels.tiles import DECODE_SHARED_BYTES
from tokenmill.backends.torch.kernels.tuning import choosing
from tokenmill.backends.torch.packing import packing_of, rounded_coding
from tokenmill.backends.torch.step import StepWriter
from tokenmill.backends.torch.weights import (
    AttentionWeights,
    ConvolutionWeights,
    EntryAttentionWeights,
    ExpertsWeights,
    IndexerWeights,
    NormWeight,
    Part,
    PoolingWeights,
    RecurrenceWeights,
    RowAdapters,
    Weight,
)
from tokenmill.estimate import gpu_probe

CAPABILITY = int(sys.argv[1])
# The least of any GPU that runs code for sm_80, an H100's and a B200's.
SHARED_BYTES = {80: 101_376, 90: 232_448, 100: 232_448}[CAPABILITY]
COMPILED, REACHED = {}, set()
# Cases of `families`, and their options.
MODELS = {
    "qwen3": {},
    "qwen3_next": {"quantization": "int8", "enforce_eager": True},
    "qwen3_moe": {},
    "gpt_oss": {"quantization": "int4"},
    "gemma2": {},
    "gpt2": {},
    "cohere, QK norms, biases": {},
    "lfm2, biases, longer taps": {},
    "olmo2": {},
    "qwen4_moe, n-grams": {},
    "gemma4, shared KV": {},
    "deepseek_v4": {"quantization": "int4"},
    "glm5_next": {},
    "nemotron_h, latent experts": {},
    "llama4": {},
}


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, *arguments, warmup, run=JITFunction.run, **constants):
    assert not any(isinstance(one, tuple) for one in arguments), "Triton 3.6 may fail on a tuple"
    compiled = run(kernel, *arguments, warmup=True, **constants)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_BYTES, (compiled.metadata.shared, constants)
    if "PACKING" in constants:  # How many neighbouring inputs a thread holds decides a sum's order.
        assert set(re.findall(r"kWidth = (\d+)", compiled.asm["ttgir"])) <= {"2"}, constants
    if constants.get("PREFETCH"):  # A decode tile.
        assert compiled.metadata.shared <= DECODE_SHARED_BYTES, (
            compiled.metadata.shared,
            constants,
        )
        before_turn = compiled.asm["ptx"].partition("griddepcontrol.wait")[0]
        assert ("prefetch.global" in before_turn) == constants["EARLY"], constants
    if compiled.name in ("_add_norm", "_row_pass"):  # So it does here, and no type may widen it.
        assert not re.search(r"sizePerThread = \[(8|16)\]", compiled.asm["ttgir"]), constants
    if compiled.name in ("_rotate_and_store", "_update", "_recur"):  # No layout orders their sums.
        summed = re.findall(r"}\) : \(tensor<(?:\d+x)*(\d+)xf32", compiled.asm["ttgir"])
        assert set(summed) <= {"2"} and (summed or compiled.name != "_recur"), constants
    if compiled.name == "_attention" and CAPABILITY == 90 and constants["num_stages"] == 5:
        spills = re.search(r"\bSTL\b", compiled.asm["sass"])
        assert not spills or constants["REACH"], constants  # T5's bias may cost a few registers.
        assert re.search(r"async_wait.*num = [2-9]", compiled.asm["ttgir"]), "no loads run ahead"
    COMPILED.setdefault(compiled.name, set()).add(compiled.hash)
    reach(kernel)
    for name, value in zip(kernel.arg_names, arguments, strict=False):
        if name in ("out", "results") and value is not None:  # Finite, so that a model goes on.
            getattr(value, "base", value).fill_(1)


def reach(function):
    """Notes a Triton function, and those that it calls."""
    if isinstance(function, JITFunction) and function.fn not in REACHED:
        REACHED.add(function.fn)
        for name in function.fn.__code__.co_names:
            reach(function.fn.__globals__.get(name))


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def floats(*shape):
    return empty(*shape, dtype=torch.float32)


def some_part(outputs, inputs, coding):
    if not coding:
        return Part(empty(outputs, inputs))
    packing = packing_of(coding, inputs)
    return Part(empty(outputs, packing.words, dtype=torch.int32), packing)


def some_weight(outputs, inputs, bits, biased):
    part = some_part(outputs, inputs, rounded_coding(bits) if bits < 16 else None)
    return Weight((part,), floats(outputs) if biased else None)


def step_of(rows, *ops):
    groups = CacheLayout({op: op.cache for op in ops}, {}).groups
    writer, batch = (
        StepWriter(ops, groups, 1, torch.device("cpu"), extent=1),
        Batch([0], [Span(0, 1, [0], [{0: 0}] * len(groups), source_length=1)], []),
    )
    return writer.write(batch, rows, [1] * len(groups), torch.empty(0))


def sizes():
    """Each kernel at the sizes of real models, and every tile."""
    for bits, dtype in (
        (16, torch.bfloat16),
        (16, torch.float32),
        (8, torch.float32),
        (4, torch.bfloat16),
    ):
        # Between them, these sizes choose every tile.
        for rows, outputs in itertools.product([1, 64, 128], [2048, 4096, 6144, 12288, 28672]):
            weight = some_weight(outputs, 64, bits, biased=bits == 4)
            weight = replace(weight, function="swiglu" if bits == 4 else None)
            kernels.matmul(empty(rows, 64), weight, dtype)

    adapters = RowAdapters(empty(128, dtype=torch.int64), {})
    inner = kernels.matmul_by_adapter(empty(128, 4096), adapters, 0, 512, torch.bfloat16)
    change = kernels.matmul_by_adapter(inner, adapters, 1, 28672, torch.float32)
    for function, extra in (
        ({"function": "gelu"}, None),
        ({"function": "gelu_tanh"}, None),
        ({"function": "relu2"}, None),
        ({"function": "limited_swiglu", "cap": 10.0}, None),
        ({"function": "geglu"}, change),
        ({"function": "exact_geglu"}, change),
        ({"scale": 0.5, "cap": 30.0}, None),
    ):
        kernels.matmul(
            empty(128, 64), Weight((Part(empty(28672, 64)),), **function), torch.bfloat16, extra
        )

    for rows, bits in (1, 16), (128, 8):
        weight = replace(some_weight(128 * 512, 128, bits, biased=False), groups=128)
        kernels.matmul(empty(rows, 128 * 128), weight, torch.bfloat16)

    gain = floats(384)
    kernels.add_norm(empty(1, 384), None, NormWeight(gain, 1e-12, gain), torch.float32)
    norm = NormWeight(floats(4096), 1e-5)
    kernels.add_norm(empty(1, 4096), floats(1, 4096), norm, torch.bfloat16)
    kernels.sample(floats(1, 128256), 128256, [0], [SampleRequest(0, 0, 0)], floats(1, 128256))
    for shape, turned in (
        (Attention(32, 8, 128, None), 128),
        (Attention(32, 8, 256, None, window=128, cap=50.0, sinks="sinks"), 64),
        (Attention(32, 8, 32, None, causal=False), 32),
        (Attention(32, 8, 512, None, window=8192, chunked=True), 128),
    ):
        sinks = floats(32) if shape.sinks else None
        layer, dim = AttentionWeights(shape, floats(1, turned), norm, norm, sinks), shape.head_dim
        arguments, query = (layer, empty(1, 8, 2, 16, dim), step_of(1, shape)), empty(1, 32 * dim)
        kernels.rotate_and_store(*arguments, query, empty(1, 8 * dim), empty(1, 8 * dim))
        kernels.rotate_and_store(*arguments, query)
        kernels.attend(*arguments, query, query if shape.sinks else None)

    # A decode step, and the largest tiles of the other sizes.
    for rows, count, weighting, bits, gate in (
        (1, 128, "all", 16, "swiglu"),
        (1, 128, "all", 4, "swiglu"),
        (1, 256, "given", 16, "swiglu"),
        (512, 32, "chosen", 8, "clamped_swiglu"),
        (8192, 1, "sigmoid", 16, "swiglu"),
    ):
        weights = [some_weight(count * size, 512, bits, bits == 8) for size in (1024, 512)]
        shape = Experts((None,) * count, min(count, 4), weighting)
        layer = ExpertsWeights(shape, replace(weights[0], function=gate), weights[1])
        routes = empty(rows, 4, dtype=torch.int32) if count > 1 else None
        scores = floats(rows, count)
        given = scores if weighting == "given" else None
        kernels.experts(empty(rows, 512), scores, layer, step_of(rows), routes, given)

    convolution, rule = Convolution("", 8192, 4), DeltaRule(16, 32, 128, 128, name="")
    layer, step = ConvolutionWeights(convolution, floats(4, 8192), floats(8192)), step_of(1, rule)
    kernels.convolution(layer, floats(1, 16, 8192), step, empty(1, 8192))
    parts = {"query": floats(1, 2048), "key": floats(1, 2048), "value": floats(1, 4096)}
    parts |= {"beta": empty(1, 32), "decay": empty(1, 32)}
    kernels.recurrence(
        RecurrenceWeights(rule, floats(32), floats(32)), floats(1, 1 << 20), step, **parts
    )
    for op, beta in (Recurrence(8, 32, 256, 64), None), (Recurrence(16, 16, 128, 128, True), True):
        parts |= {"beta": beta and floats(1, 32), "decay": floats(1, 2048)}
        given = {name: part for name, part in parts.items() if part is not None}
        kernels.recurrence(RecurrenceWeights(op), floats(1, 1 << 20), step, **given)
    gpu_probe._read[(1,)](empty(gpu_probe._CHUNK), floats(1), gpu_probe._CHUNK)


def codings():
    """Every coding in a decode step, the main ones in the largest tiles, and weights in parts."""
    for name, coding in CODINGS.items():
        part = some_part(28672, 4096, coding)
        for rows in (1, 64, 2048) if name in ("GPTQ", "FP8", "Q5_K", "NVFP4") else [1]:
            kernels.matmul(empty(rows, 4096), Weight((part,)), torch.bfloat16)
    kernels.look_up(
        some_part(8, 4096, CODINGS["Q6_K"]), empty(1, dtype=torch.int32), torch.bfloat16
    )
    part = some_part(28672, 512, CODINGS["GPTQ"])._replace(order=torch.zeros(56, 512).int())
    up, shape = Weight((part, part), floats(2 * 28672), "swiglu"), Experts((None,) * 56, 4, "all")
    for rows in 1, 1024:
        kernels.matmul(empty(rows, 512), up, torch.bfloat16, floats(rows, 2 * 28672))
        layer = ExpertsWeights(shape, up, Weight((some_part(28672, 512, CODINGS["MXFP4"]),)))
        kernels.experts(empty(rows, 512), floats(rows, 56), layer, step_of(rows), None)


def variants():
    """All that the tuner may try in place of some default tiles."""

    def choose(case, each):
        return untried.setdefault(case, list(each)).pop()

    for rows, coding in itertools.product([1, 32, 2048], [None, CODINGS["GPTQ"]]):
        untried, weight = {}, Weight((some_part(4096, 4096, coding),))
        while all(untried.values()):
            with choosing(choose):
                kernels.matmul(empty(rows, 4096), weight, torch.bfloat16)
    untried, shape = {}, Attention(32, 8, 128, None)
    arguments = AttentionWeights(shape, None, None, None), empty(1, 8, 2, 16, 128)
    while all(untried.values()):
        with choosing(choose):
            kernels.attend(*arguments, step_of(1, shape), empty(1, 4096))


def masks():
    """Attention as Gemma 3, Qwen3-VL's encoder, ModernBERT, T5 and Whisper have it."""
    axes = empty(36, dtype=torch.int32)
    for shape, more in (
        (Attention(8, 4, 256, None, window=1024, both_ways=True), {}),
        (Attention(16, 16, 72, Rotary((), axes=(1,)), causal=False), {"axes": axes}),
        (Attention(12, 12, 64, None, causal=False, window=65), {}),
        (Attention(32, 32, 128, None), {"bias": floats(32, 257)}),
        (Attention(20, 20, 64, None, causal=False, cross=True), {}),
    ):
        turns = floats(1, shape.head_dim) if shape.rotary else None
        layer = AttentionWeights(shape, turns, None, None, **more)
        arguments = layer, empty(1, shape.kv_heads, 2, 16, shape.head_dim), step_of(1, shape)
        query, key, value = (empty(1, width) for width in shape.widths)
        kernels.rotate_and_store(*arguments, None if shape.cross else query, key, value)
        kernels.attend(*arguments, query)


def entries():
    """The kernels on entries, at the sizes of real models."""

    def stored(width, every=1, window=None, run=0):
        return Stored(Entries(width, every, window), empty(1, 16, width), run)

    # DeepSeek V3.2's, V4's and Qwen4's.
    for op, sources in (
        (EntryAttention(128, 1, 576, 512, 0, 0.1), [stored(576, run=1)]),
        (
            EntryAttention(64, 1, 512, 512, 0, 0.1, "sinks"),
            [stored(512, window=128), stored(512, 4, run=1)],
        ),
        (EntryAttention(24, 2, 256, 256, 512, 0.1), [stored(1024, run=4)]),
    ):
        step = step_of(1, *(one.entries for one in sources))
        layer = EntryAttentionWeights(op, floats(op.heads) if op.sinks else None)
        kernels.store(*sources[-1][:2], step, floats(1, sources[-1].entries.width))
        kernels.attend_entries(
            layer, sources, step, empty(1, op.heads * op.key_dim), floats(1, 512)
        )
    for op, weights in (Indexer(64, 128, 2048), floats(1, 64)), (Indexer(4, 256, 512), None):
        keys, query = stored(op.head_dim), empty(1, op.heads * op.head_dim)
        kernels.choose(IndexerWeights(op, 1 << 20), keys, step_of(1, keys.entries), query, weights)
    gated = stored(2048, window=8)
    layer = PoolingWeights(Pooling(512, 4, "bias", overlaps=True), floats(4, 1024))
    kernels.pool(layer, gated, step_of(1, gated.entries))


def models():
    """What whole models launch. Between them, these have every variant of every kernel."""
    import transformers
    from support import ids, save_tiny
    from support.adapters import save_adapter
    from support.families import CASES
    from support.pictures import asking, picture, save_vlm
    from support.poolers import save_encoder

    def generate(model, lora_request=None, **options):
        llm = LLM(model, backend="torch", **options)
        prompt = {"prompt_token_ids": ids(3)}
        finished(llm.generate(prompt, params, lora_request=lora_request, use_tqdm=False))

    def finished(results):
        assert results[0].outputs[0].finish_reason == "length", results[0].outputs[0].finish_detail

    transformers.logging.disable_progress_bar()
    backend.kernels_for = lambda device: (kernels, torch.bfloat16)
    params = SamplingParams(max_tokens=2, ignore_eos=True)
    with tempfile.TemporaryDirectory() as folder:
        folder = Path(folder)
        for case, options in MODELS.items():
            generate(save_tiny(folder / case, **CASES[case]), **options)
        generate(
            folder / "qwen3", LoRARequest("a", 1, save_adapter(folder / "qwen3", folder / "a"))
        )
        LLM(save_encoder(folder / "bert"), backend="torch").encode("Hi", use_tqdm=False)
        llm = LLM(save_vlm(folder / "vlm"), backend="torch")
        finished(llm.chat(asking("Hi", picture(), detail="low"), params, use_tqdm=False))


def never_compiled():
    """The package's Triton functions that were neither launched nor named by one that was."""
    package, functions = Path(tokenmill.__file__).parent, set()
    for file in package.rglob("*.py"):
        if "@triton.jit" in file.read_text():
            name = ".".join(file.relative_to(package.parent).with_suffix("").parts)
            every = vars(importlib.import_module(name)).values()
            functions |= {one.fn for one in every if isinstance(one, JITFunction)}
    return sorted(f"{one.__module__}.{one.__name__}" for one in functions - REACHED)


if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver())
    JITFunction.run = compile_only
    launch.INTERPRETER = launch.Chip(CAPABILITY, 132, SHARED_BYTES)
    parts = {part.__name__: part for part in (sizes, codings, variants, masks, entries, models)}
    for part in sys.argv[2:] or parts:
        parts[part]()
    for name, hashes in sorted(COMPILED.items()):
        print(f"{name}: {len(hashes)} variants for sm_{CAPABILITY}, Triton {triton.__version__}")
    if not sys.argv[2:] and (missed := never_compiled()):
        sys.exit(f"never compiled: {', '.join(missed)}")
