"""The torch backend with some layers' experts on the native kernels."""

import numpy as np
import pytest
from support import ids, run
from support.same_bits import bits
from support.stand_in_gpu import use_graphs, use_stand_in

from tokenmill import LLM, SamplingParams, SetupError, host
from tokenmill.backends.torch import gpu
from tokenmill.backends.torch.backend import TorchBackend
from tokenmill.options import Options
from tokenmill.startup.loader import find_model, plan_model

PROMPTS = [{"prompt_token_ids": ids(length, length)} for length in (1, 9, 40)]
PARAMS = SamplingParams(max_tokens=4, logprobs=3, seed=0, ignore_eos=True, routed_experts=True)


def scores(llm):
    result = run(llm, ids(30), max_tokens=1, prompt_logprobs=0)
    return np.array([next(iter(one.values())).logprob for one in result.prompt_logprobs[1:]])


@pytest.mark.parametrize(
    ("case", "quantization"),
    [("qwen2_moe", "none"), ("gpt_oss", "none"), ("deepseek_v3", "none"), ("mixtral", "int8")],
)
def test_they_give_the_devices_answers_and_the_same_bits_in_a_crowd(family, case, quantization):
    def start(**more):
        return LLM(family(case), backend="torch", quantization=quantization, **more)

    llm, whole = start(n_cpu_moe=1, enable_prefix_caching=False), start()
    errors = np.abs(scores(llm) - scores(whole))
    assert errors.any() and np.median(errors) < 0.03
    assert llm._service.weights.fingerprint != whole._service.weights.fingerprint

    crowd = llm.generate(PROMPTS, PARAMS, use_tqdm=False)
    alone = [llm.generate(one, PARAMS, use_tqdm=False)[0] for one in PROMPTS]
    assert bits(crowd) == bits(alone)
    [ours, theirs] = (one.generate(PROMPTS[1], PARAMS)[0].outputs[0] for one in (llm, whole))
    assert np.array_equal(ours.routed_experts[0][0], theirs.routed_experts[0][0])


def test_graphs_are_cut_at_them(family, monkeypatch):
    """In the interpreter, where three rows are padded to four."""

    def outputs(**more):
        llm = LLM(family("mixtral"), device="cuda", n_cpu_moe=9, max_num_batched_tokens=4, **more)
        return run(llm, ids(3), max_tokens=2, logprobs=3, seed=0, routed_experts=True).outputs

    pytest.importorskip("triton", reason="Triton has no build for this system")
    use_stand_in(monkeypatch)
    captured = use_graphs(monkeypatch)
    monkeypatch.setattr(TorchBackend, "trial_step", lambda _: 0)
    assert outputs() == outputs(enforce_eager=True)
    assert len(captured) == 3 * 3  # Each size has a graph before, between and after two layers.


def test_the_fewest_layers_leave_a_gpu_that_is_too_small(family, monkeypatch):
    def plan(**more):
        options = Options(str(model), device="cuda", max_num_batched_tokens=1, **small | more)
        return plan_model(options, find_model(options))

    use_stand_in(monkeypatch)
    model, small = family("mixtral"), {"kv_cache_tokens": 16}
    whole = plan().footprint().total
    assert [len(plan(memory=size).graph.on_cpu) for size in (whole, whole - 1)] == [0, 1]
    assert len(plan(memory=plan(n_cpu_moe=1).footprint().total - 1).graph.on_cpu) == 2
    with pytest.raises(SetupError, match=r"too little memory: .* set --n-cpu-moe above 0"):
        plan(memory=whole - 1, n_cpu_moe=0)
    with pytest.raises(SetupError, match="--n-cpu-moe needs the model on one rank"):
        plan(n_cpu_moe=1, tensor_parallel_size=2)
    monkeypatch.setattr(gpu, "memory", lambda _: (80 << 30, whole))
    assert len(plan(gpu_memory_utilization=1).graph.on_cpu) == 1  # A step needs room too.
    monkeypatch.setattr(host, "free_memory", lambda: 1000)
    with pytest.raises(SetupError, match=r"the experts of 1 layers need .* on the CPU"):
        plan(memory=whole - 1)
