"""A GPU's kernels are compiled, and its graphs captured, before the first request."""

import functools
import threading
from types import SimpleNamespace

import pytest
import torch
from support import ids, run
from support.adapters import save_adapter
from support.pictures import asking, picture, save_vlm
from support.poolers import save_encoder
from support.stand_in_gpu import use_graphs, use_stand_in
from support.threaded_ranks import use_threaded_ranks

from tokenmill import LLM, LoRARequest, SamplingParams, host
from tokenmill.backends.torch import backend, graphs
from tokenmill.backends.torch.backend import TorchBackend
from tokenmill.backends.torch.eager import eager_mode, is_eager
from tokenmill.options import Options
from tokenmill.startup.devices import release_memory

triton = pytest.importorskip("triton", reason="Triton has no build for this system")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def loras(tiny, tmp_path_factory):
    kinds = [
        {"target_modules": ["v_proj"], "r": 2},
        {"target_modules": ["embed_tokens", "up_proj", "q_proj", "lm_head"], "r": 40},
    ]
    folders = (save_adapter(tiny, tmp_path_factory.mktemp("lora"), **kind) for kind in kinds)
    return [LoRARequest(str(number), number, one) for number, one in enumerate(folders, 1)]


@functools.cache
def binder(kernel):
    """Triton's own function from a launch's arguments to what it would compile for them."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    jitted, target = JITFunction(kernel.fn, **kernel.kwargs), GPUTarget("cuda", 90, 32)
    return create_function_from_signature(jitted.signature, jitted.params, make_backend(target))


@pytest.fixture
def prepared(monkeypatch):
    """Gives a function that says which variants have been launched, and how many graphs captured.

    In place of running, a kernel fills its result with ones.
    """
    from tokenmill.backends.torch.kernels import launch

    def note(kernel, *arguments, grid, warmup, **constants):
        bound, *variant = binder(kernel)(*arguments, **constants)
        variants.add((kernel.fn, repr(variant)))
        for result in (bound.get(name) for name in ("out", "results")):
            if result is not None and all(grid):
                getattr(result, "base", result).fill_(1)

    variants = set()
    use_stand_in(monkeypatch)
    captured = use_graphs(monkeypatch, note)
    monkeypatch.setattr("support.stand_in_gpu.CudaGraph.replay", lambda graph: None)
    # With so few processors, a tiny model takes many different tiles.
    monkeypatch.setattr(launch, "INTERPRETER", launch.Chip(90, 8, 232_448))
    launch.chip.cache_clear()
    yield lambda: (variants.copy(), len(captured))
    launch.chip.cache_clear()


def traffic(llm, **more):
    """Prompts of many lengths, alone and in a crowd, with drafts and each way to sample."""
    prompts = [{"prompt_token_ids": ids(n, n)} for n in (1, 3, 6, 13, 23, 50, 77, 150, 200, 330)]
    params = [
        SamplingParams(max_tokens=2, prompt_logprobs=1),
        SamplingParams(max_tokens=5, n=3, top_k=5, logprobs=2, repetition_penalty=1.1),
    ]
    results = [llm.generate(one, params[0], use_tqdm=False, **more)[0] for one in prompts]
    results += llm.generate(prompts, params[1], use_tqdm=False, **more)
    assert {choice.finish_reason for one in results for choice in one.outputs} == {"length"}


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("gpt_oss", {"logprobs_mode": "processed_logprobs"}),
        ("qwen3_next", {"speculative": "self"}),
        ("deepseek_v4", {"quantization": "int4"}),
        ("gemma4, shared KV", {}),
    ],
    ids=str,
)
def test_traffic_compiles_and_captures_nothing(prepared, family, cheap_drafts, case, options):
    llm = LLM(family(case), device="cuda", max_num_batched_tokens=300, **options)
    at_the_start = prepared()
    traffic(llm)
    assert prepared() == at_the_start


def test_nor_does_a_step_too_large_for_graphs(prepared, tiny, monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_ROWS", 256)
    llm = LLM(tiny, device="cuda", max_num_batched_tokens=1000)
    at_the_start = prepared()
    for length in range(257, 1000, 61):
        run(llm, ids(length, length), max_tokens=1)
    assert prepared() == at_the_start


def test_nor_do_adapters_if_they_are_expected(prepared, tiny, loras):
    llm = LLM(tiny, device="cuda", max_num_batched_tokens=128, enable_lora=True)
    at_the_start = prepared()
    for lora in *loras, None:
        traffic(llm, lora_request=lora)
    assert prepared() == at_the_start


def test_nor_do_images_and_embeddings(prepared, tmp_path):
    seeing = LLM(save_vlm(tmp_path / "vlm"), device="cuda", max_num_batched_tokens=128)
    embedder = LLM(save_encoder(tmp_path / "bert"), device="cuda", max_num_batched_tokens=512)
    at_the_start, params = prepared(), SamplingParams(max_tokens=2)
    [result] = seeing.chat(asking("Hi", picture(), detail="low"), params, use_tqdm=False)
    assert result.outputs[0].finish_reason == "length"
    for count in 1, 5, 40:
        embedder.encode(["a b c"] * count, use_tqdm=False)
    assert prepared() == at_the_start


def test_ranks_warm_up_in_step(prepared, family, monkeypatch):
    """They meet at each gather, so a rank that took other steps would leave the rest waiting."""
    monkeypatch.setattr(graphs.Graphs, "_capture", lambda *_: SimpleNamespace(replay=lambda: None))
    monkeypatch.setattr(TorchBackend, "trial_step", lambda _: 0)
    use_threaded_ranks(monkeypatch, shards=2, stages=2)
    llm = LLM(family("qwen3_moe"), device="cuda", max_num_batched_tokens=32, enable_lora=True)
    at_the_start = prepared()
    assert run(llm, ids(43), n=3, max_tokens=3).outputs[0].finish_reason == "length"
    assert prepared() == at_the_start


def test_a_server_with_adapters_expects_them(parsed):
    lines = "m", "m --lora a=b", "m --allow-runtime-lora-updating"
    assert [parsed(line).options.enable_lora for line in lines] == [False, True, True]


def test_graphs_from_the_start_serve_any_adapter(tiny, loras, monkeypatch):
    """In the interpreter. Each adapter displaces the last."""

    def outputs(llm):
        prompt, params = (
            {"prompt_token_ids": ids(2)},
            SamplingParams(max_tokens=1, logprobs=3, seed=0),
        )
        return [llm.generate(prompt, params, lora_request=one)[0].outputs for one in loras]

    use_stand_in(monkeypatch)
    captured = use_graphs(monkeypatch)
    monkeypatch.setattr("tokenmill.backends.torch.adapters._MOST_HELD", 1)
    monkeypatch.setattr(TorchBackend, "trial_step", lambda _: 0)
    start = functools.partial(LLM, tiny, device="cuda", max_num_batched_tokens=2, enable_lora=True)
    llm, count = start(), len(captured)
    replayed = outputs(llm)
    assert replayed == outputs(start(enforce_eager=True))
    assert replayed[0] != replayed[1] and 0 < count == len(captured)


def test_graphs_touch_no_gpu_but_the_models(prepared, tiny, monkeypatch):
    """Outside `on_stream`, the current stream is the first GPU's, and to use it takes memory."""
    streams, stream = [], torch.cuda.current_stream()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: streams.append(is_eager()) or stream)
    monkeypatch.setattr(backend, "eager_mode", lambda _: eager_mode(True))  # It marks `on_stream`.
    LLM(tiny, device="cuda", max_num_batched_tokens=1)
    assert set(streams) == {True}


@pytest.mark.parametrize("shards", [1, 2])
def test_memory_is_given_back_but_not_during_a_capture(monkeypatch, shards):
    def work():
        other.start()
        other.join(0.05)
        events.append("captured")

    options = Options("", device="cuda", tensor_parallel_size=shards)
    events, other = [], threading.Thread(target=release_memory, args=[options])
    monkeypatch.setattr(host, "release_garbage", lambda: None)
    use_graphs(monkeypatch)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("given back"))
    graphs.CapturedStep(work, None)
    other.join()
    assert events == ["captured", "given back"]


@pytest.mark.gpu
def test_a_real_gpu_compiles_and_captures_nothing_late(tiny, loras, monkeypatch):
    def compiling(**details):
        late.append(details["repr"])

    def capture(*arguments, plain=graphs.Graphs._capture):
        late.append("a graph")
        return plain(*arguments)

    monkeypatch.delenv("TOKENMILL_ENFORCE_EAGER", raising=False)
    llm, late = LLM(tiny, device="cuda", memory="1GB", enable_lora=True), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", compiling)
    monkeypatch.setattr(graphs.Graphs, "_capture", capture)
    for lora in *loras, None:
        traffic(llm, lora_request=lora)
    assert not late
