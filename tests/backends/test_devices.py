"""Choosing a device, and what a GPU's memory and faults do to the engine."""

import gc
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import CUDA
from support import ids, refusal, run, save_tiny
from support.families import CASES
from support.kv_transfer import HAND_OVER, PARAMS, PROMPT, go_on, lent

from tokenmill import LLM, SamplingParams, SetupError, host
from tokenmill.backends.entries import Entries
from tokenmill.backends.interface import Batch, SampleRequest, Span
from tokenmill.backends.layers import Matrix
from tokenmill.backends.lookups import Lookup
from tokenmill.backends.torch import backend, gpu, graphs, reference
from tokenmill.backends.torch.loading import DeviceWeights
from tokenmill.backends.torch.step import StepWriter
from tokenmill.bench.runner import SHAPES, read_graph
from tokenmill.options import Options
from tokenmill.startup.devices import backend_factory
from tokenmill.weights.dummy import random_checkpoint


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--device=cuda", "no NVIDIA GPU is visible"),
        ("--device=tpu", "auto, cpu, cuda or cuda:N"),
        ("--device=cuda --backend=native", "only on the CPU"),
        ("--backend=jax", "native, torch"),
        ("--backend=torch --kv-cache-dtype=int8", "only on the native backend"),
        ("--load-format=other", "auto, dummy"),
    ],
)
def test_flags_that_cannot_be_honoured(tiny, flags, named):
    assert named in refusal(tiny, *flags.split())


@pytest.fixture
def made_up_gpu(monkeypatch):
    """A GPU that passes every check, until a test changes it."""
    card = SimpleNamespace(name="Card", major=9, free=80 << 30, error=None)

    def properties(device):
        if card.error:
            raise RuntimeError(card.error)
        return card

    pytest.importorskip("triton", reason="Triton has no build for this system")
    monkeypatch.setattr(host, "has_gpu", lambda: True)
    monkeypatch.setattr(gpu, "memory", lambda device: (card.free, 80 << 30))
    cuda = SimpleNamespace(device_count=lambda: 1, get_device_properties=properties)
    card.torch = SimpleNamespace(
        __version__="2",
        version=SimpleNamespace(cuda="13"),
        cuda=cuda,
        ones=lambda *_, **__: torch.ones(1),
    )
    monkeypatch.setattr(gpu, "torch", card.torch)
    return card


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda card, patch: patch.setitem(sys.modules, "triton", None), "[gpu]"),
        (lambda card, patch: patch.setattr(card.torch.version, "cuda", None), "without CUDA"),
        (lambda card, patch: patch.setattr(card, "error", "old driver\nmore"), "(old driver)"),
        (lambda card, patch: patch.setattr(card, "major", 7), "Ampere or later"),
        (lambda card, patch: patch.setenv("PATH", ""), "C compiler"),
        (lambda card, patch: patch.setattr(gpu, "Path", lambda *_: Path("none")), "python3-dev"),
        (lambda card, patch: patch.setattr(card, "free", 1 << 20), "too little memory"),
    ],
)
def test_a_gpu_that_cannot_be_used(tiny, made_up_gpu, monkeypatch, spoil, named):
    spoil(made_up_gpu, monkeypatch)
    with pytest.raises(SetupError) as caught:
        LLM(tiny, device="cuda")
    [line] = str(caught.value).splitlines()
    assert named in line


def test_auto_stays_on_the_cpu_with_a_hint(tiny, tiny_llm, made_up_gpu, caplog):
    assert run(LLM(tiny), "Hi", seed=0).outputs == run(tiny_llm, "Hi", seed=0).outputs
    assert "--device cuda" in caplog.text


def test_a_gpu_that_is_not_there(tiny, made_up_gpu):
    with pytest.raises(SetupError, match="no cuda:1"):
        LLM(tiny, device="cuda:1")


def dummy_backend(folder, backend="torch"):
    graph = read_graph(str(folder))
    factory = backend_factory(Options("", backend=backend, max_num_batched_tokens=4), graph, {})
    model = factory.open(random_checkpoint(graph.tensor_shapes()), 64, 258, [])
    model.allocate([4] * len(model.block_bytes))
    return model


@pytest.mark.parametrize(
    ("tokens", "blocks"), [([301], [0]), ([-1], [0]), ([1], [4]), ([1], [-1])], ids=str
)
def test_a_bad_index_never_reaches_a_kernel(tiny, tokens, blocks):
    with pytest.raises(ValueError, match="outside"):
        dummy_backend(tiny).forward(Batch(tokens, [Span(0, 1, blocks)], []))


@pytest.mark.parametrize(
    ("case", "table", "named"),
    [
        ("gpt_oss", {1: 0, 2: 1}, "lacks a block"),
        ("gpt_oss", {0: 0, 1: 1, 2: 16}, "outside the cache"),
        ("qwen3_5", {2: 0}, "lacks a block"),
        ("qwen3_5", {1: 0, 2: -1}, "lacks a block"),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["native", "torch"])
def test_nor_does_a_bad_table_of_a_sliding_group(family, case, table, named, name):
    with pytest.raises(ValueError, match=named):
        dummy_backend(family(case), name).forward(Batch([1], [Span(40, 1, [0, 1, 2], [table])], []))


@pytest.mark.parametrize(
    "case", ["mistral, window", "qwen3_next", "lfm2", "qwen4_moe, n-grams", "deepseek_v4"]
)
def test_an_embedder_keeps_no_state(family, case):
    def embed(backend):
        llm = LLM(family(case), backend=backend, runner="pooling")
        results = llm.embed([{"prompt_token_ids": ids(n)} for n in (50, 3)], use_tqdm=False)
        return torch.tensor([result.outputs.embedding for result in results])

    assert (embed("torch") - embed("native")).norm(dim=1).max() < 0.03


@pytest.mark.parametrize(("bits", "noise"), [(8, 0.005), (4, 0.09)])
def test_experts_are_quantised_and_their_routers_are_not(family, bits, noise):
    graph = read_graph(str(family("gpt_oss")))
    tensors, node = random_checkpoint(graph.tensor_shapes()), graph.mixtures[0]
    plain, small = (
        DeviceWeights(graph, tensors, bits=size, context=1, dtype=torch.bfloat16, device="cpu")
        for size in (16, bits)
    )
    assert small.of[node.inputs[1]].parts[0].values.equal(plain.of[node.inputs[1]].parts[0].values)
    for part in "up", "down":
        exact, coded = (getattr(one.of[node], part) for one in (plain, small))
        got, want = (reference.decoded(*one.parts).float() for one in (coded, exact))
        assert noise / 2 < (got - want).norm() / want.norm() < 1.5 * noise
        assert coded.bias.equal(exact.bias)


def test_a_step_starts_before_the_last_ones_token_is_read(tiny, monkeypatch):
    llm = LLM(tiny, backend="torch", speculative="off")
    forward, batches = backend.TorchBackend.forward, []

    def watched(self, batch):
        batches.append(batch.tokens)
        forward(self, batch)

    monkeypatch.setattr(backend.TorchBackend, "forward", watched)
    run(llm, [5, 6], n=2, max_tokens=3, ignore_eos=True)
    assert batches == [[5, 6], [~0, ~1], [~0, ~1]]


def test_a_lookup_waits_for_its_tokens(family):
    model = dummy_backend(family("gemma4, shared KV"))
    span = Span(0, 1, [0], [{0: 0}])
    model.forward(Batch([1], [span], []))
    model.sample([SampleRequest(0, 1, 0)])()
    assert not model.runs_ahead
    with pytest.raises(ValueError, match="real tokens"):
        model.forward(Batch([~0], [span], []))


def test_looked_up_rows_reach_a_graph():
    """A graph goes on reading what its own step's views show."""
    lookup = Lookup(Matrix("table", 9, 5))
    tensors, op = random_checkpoint(lookup.table.shapes()), Entries(1)
    writer = StepWriter([op], [op.cache.group], 9, torch.device("cpu"), [lookup])
    batches = [
        Batch([1, 2, 3, 4], [Span(0, 4, [0])], []),
        Batch([8, 0, 7], [Span(40, 2, [0, 1, 2]), Span(3, 1, [3])], []),
    ]
    captured, _ = (writer.write(batch, 4, [4], torch.empty(0), tensors) for batch in batches)
    rows = lookup.read(tensors, batches[1].tokens, batches[1].spans)
    assert captured.looked_up[lookup].tolist() == [*rows.tolist(), [0] * 5]


class Replays(graphs.Graphs):
    """Graphs on the CPU. A replay repeats the captured calls, on what their buffers hold now."""

    def forget(self):
        self._graphs = {}

    def _capture(self, work):
        return SimpleNamespace(replay=work)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("qwen4_moe, n-grams", {"indexer_budget": 4}),
        ("deepseek_v32", {"index_topk": 4}),
        ("deepseek_v4", {"index_topk": 1, "hc_sinkhorn_iters": 2}),
    ],
    ids=str,
)
def test_a_sparse_model_replays_in_the_interpreter(case, changes, tmp_path, monkeypatch):
    def logprobs(kernels, **options):
        monkeypatch.setattr(backend, "kernels_for", lambda device: (kernels, torch.float16))
        llm = LLM(tmp_path, backend="torch", max_num_batched_tokens=4, **options)
        rows = run(llm, ids(11), max_tokens=0, prompt_logprobs=0).prompt_logprobs[1:]
        return [one.logprob for row in rows for one in row.values()]

    save_tiny(tmp_path, **CASES[case] | changes)
    kernels = pytest.importorskip("tokenmill.backends.torch.kernels")
    monkeypatch.setattr(backend, "graphs_for", lambda device, max_rows: Replays(max_rows))
    assert logprobs(kernels) == pytest.approx(logprobs(reference, enforce_eager=True), abs=0.02)


@pytest.mark.parametrize("target", ["torch", CUDA], indirect=True)
@pytest.mark.parametrize(
    ("case", "quantization"),
    [
        ("deepseek_v4", "int4"),
        pytest.param("qwen4_moe, n-grams", "none", marks=pytest.mark.slow),
        pytest.param("glm5_next", "int8", marks=pytest.mark.slow),
    ],
)
def test_entries_keep_their_bits_in_chunks_forks_and_transfers(engine, family, case, quantization):
    first = engine(family(case), quantization=quantization, speculative="off")
    second = engine(family(case), quantization=quantization, max_num_batched_tokens=21)
    prefilled = run(first, PROMPT, **PARAMS, **HAND_OVER)
    with lent(first, prefilled) as source:
        logprobs, cached = go_on(second, prefilled, source)
    assert (logprobs, cached) == (run(first, PROMPT, **PARAMS).outputs[0].logprobs, 288)
    params = {"n": 2, "seed": 0, "max_tokens": 4, "logprobs": 1, "ignore_eos": True}
    whole, chunked = (run(llm, ids(133, seed=9), **params) for llm in (first, second))
    assert whole.outputs == chunked.outputs


@pytest.mark.gpu
def test_the_cache_fills_its_share_of_the_gpu():
    gc.collect()
    llm = LLM(
        SHAPES["llama-3.2-1b"], load_format="dummy", device="cuda", gpu_memory_utilization=0.2
    )
    prompts = [{"prompt_token_ids": ids(n, seed=n)} for n in (9000, 2000, 300, 5)]
    llm.generate(prompts, SamplingParams(n=40, prompt_logprobs=1), use_tqdm=False)
    assert 0.1 < torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1] <= 0.2


@pytest.mark.gpu
def test_too_little_gpu_memory():
    with pytest.raises(SetupError, match=r"weights need 16\.06 GB.*--quantization"):
        LLM(SHAPES["llama-3.1-8b"], load_format="dummy", device="cuda", gpu_memory_utilization=0.05)


@pytest.mark.gpu
def test_graphs_follow_a_buffer_that_has_to_grow(tiny, monkeypatch):
    def outputs():
        llm = LLM(tiny, device="cuda", memory="1GB")
        return run(llm, ids(20), seed=0, max_tokens=600, ignore_eos=True).outputs

    expected = outputs()
    monkeypatch.setattr("tokenmill.backends.torch.backend.TorchBackend.trial_step", lambda _: 0)
    monkeypatch.setattr("tokenmill.backends.torch.step._FIRST_CAPACITY", 1)
    assert outputs() == expected


# A failed assertion in a kernel spoils its process's CUDA context, and harms nothing else.
FAULT = """
import sys, torch
from tokenmill import LLM, SamplingParams
from tokenmill.backends.torch.backend import TorchBackend

llm, forward = LLM(sys.argv[1], device="cuda", memory="1GB"), TorchBackend.forward

def faulty(backend, batch):
    forward(backend, batch)
    if batch.spans[0].position == 9:
        torch._assert_async(torch.zeros(1, device="cuda"))

TorchBackend.forward = faulty
for _ in range(2):
    [result] = llm.generate("Hi", SamplingParams(max_tokens=500, ignore_eos=True), use_tqdm=False)
    print(result.outputs[0].finish_detail)
print(llm._service.engine.problem())
"""


@pytest.mark.gpu
def test_a_real_fault(tiny):
    done = subprocess.run(
        [sys.executable, "-c", FAULT, tiny], capture_output=True, text=True, timeout=300
    )
    assert done.stdout.count("the device has failed (CUDA error") == 3, done.stderr


def test_a_step_that_never_ends_is_a_fault(monkeypatch):
    monkeypatch.setattr(backend, "PATIENCE_SECONDS", 0)
    with pytest.raises(backend.DeviceFault, match="did not end"):
        backend._wait(SimpleNamespace(query=lambda: False))


@pytest.fixture
def hopper(monkeypatch):
    """Runs the kernels in the interpreter, and notes what a GPU would be asked to do."""
    pytest.importorskip("triton", reason="Triton has no build for this system")
    from triton.runtime.interpreter import InterpretedFunction

    from tokenmill.backends.torch import kernels
    from tokenmill.backends.torch.kernels import launch

    used, interpret = set(), InterpretedFunction.run

    def run_kernel(kernel, *arguments, EARLY, launch_pdl, **constants):
        assert launch_pdl == EARLY
        used.add("early launch" if EARLY else "plain launch")
        interpret(kernel, *arguments, EARLY=False, **constants)

    def run_graph(work, *_):
        used.add("graph")
        work()

    graphs = SimpleNamespace(run=run_graph, padded=lambda rows: rows, forget=lambda: None)
    monkeypatch.delenv("TOKENMILL_ENFORCE_EAGER", raising=False)
    monkeypatch.setattr(InterpretedFunction, "run", run_kernel)
    monkeypatch.setattr(launch, "chip", lambda device: launch.INTERPRETER._replace(capability=90))
    monkeypatch.setattr(backend, "kernels_for", lambda device: (kernels, torch.float16))
    monkeypatch.setattr(backend, "graphs_for", lambda *_: graphs, raising=False)
    return used


def test_enforce_eager_switches_off_graphs_and_early_launch_for_one_engine(tiny, hopper):
    eager, usual = LLM(tiny, backend="torch", enforce_eager=True), LLM(tiny, backend="torch")
    run(eager, [5], max_tokens=1)
    assert hopper == {"plain launch"}
    hopper.clear()
    run(usual, [5], max_tokens=1)
    assert hopper == {"graph", "early launch"}


def test_enforce_eager_reaches_an_encoder(tiny, hopper):
    LLM(tiny, backend="torch", runner="pooling", enforce_eager=True).embed("a", use_tqdm=False)
    assert hopper == {"plain launch"}


def test_a_variable_enforces_eager_too(tiny, hopper, monkeypatch):
    monkeypatch.setenv("TOKENMILL_ENFORCE_EAGER", "1")
    run(LLM(tiny, backend="torch"), [5], max_tokens=1)
    assert hopper == {"plain launch"}
    monkeypatch.setenv("TOKENMILL_ENFORCE_EAGER", "no")
    with pytest.raises(SetupError, match="TOKENMILL_ENFORCE_EAGER must be 0 or 1, not 'no'"):
        LLM(tiny, backend="torch")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", ["qwen3", "gpt_oss", "qwen3_next", "qwen4_moe, n-grams", "deepseek_v4"]
)
def test_graphs_and_early_launch_change_no_bit(family, case):
    def outputs(eager):
        llm = LLM(family(case), device="cuda", memory="1GB", enforce_eager=eager)
        return run(llm, ids(50), n=3, seed=0, max_tokens=40, ignore_eos=True, logprobs=1).outputs

    assert outputs(False) == outputs(True)
