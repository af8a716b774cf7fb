"""Engines whose ranks are real processes. Each rank imports torch, so a test checks many things."""

import gc
import importlib.util
import os
import signal
import subprocess
from pathlib import Path

import pytest
from support import COMMAND, ids, mixed_model, pictures, refusal, run, save_tiny, wait_for
from support.adapters import save_adapter
from support.encoder_decoders import save_encoder_decoder
from support.gguf_files import WIDE, save_gguf
from support.kv_transfer import HAND_OVER, PARAMS, PROMPT, go_on, lent, stats
from support.rank_processes import ranks_of
from support.same_bits import bits, one_by_one, together
from support.speculation import core, each_feature
from support.training import trained

from tokenmill import LLM, LoRARequest, RequestError, SamplingParams, SetupError
from tokenmill.engine import local
from tokenmill.engine.disk_cache import reader, writer
from tokenmill.models import ARCHITECTURES
from tokenmill.options import Options
from tokenmill.startup.loader import find_model, plan_model

SHARDS, STAGES = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}


@pytest.fixture(autouse=True)
def no_rank_is_left(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "mixed", mixed_model.mixed)
    yield
    gc.collect()
    gc.collect()  # The service's finalizer holds the engine through the first.
    assert not ranks_of()


def adapted(llm, lora):
    params = SamplingParams(**PARAMS)
    return bits(llm.generate(["Hi", "Hello"], params, lora_request=[lora, None], use_tqdm=False))


def test_two_shards_give_the_bits_of_one_until_a_rank_dies(family):
    model = family("mixed")
    llm, plain = LLM(model, **SHARDS), LLM(model)
    assert bits(each_feature(llm)) == bits(each_feature(plain))
    assert llm._service.weights.fingerprint == plain._service.weights.fingerprint
    assert llm._service.transfers.identity != plain._service.transfers.identity

    first, second = ranks_of()
    sockets = first.net_connections() + second.net_connections()
    assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}

    assert not llm._service.engine.problem()
    second.kill()
    wait_for(lambda: llm._service.engine.problem() == "rank 1 has died")
    wait_for(lambda: not ranks_of())
    assert "rank 1 has died" in run(llm, "Hi").outputs[0].finish_detail


def test_two_stages_on_torch_give_the_bits_of_one_and_outlive_a_bad_step(family, monkeypatch):
    model = family("mixtral")
    llm = LLM(model, backend="torch", **STAGES)
    plain = run(LLM(model, backend="torch"), ids(20), **PARAMS, n=2)
    assert run(llm, ids(20), **PARAMS, n=2).outputs == plain.outputs
    with pytest.raises(RequestError, match="routed_experts needs the model in one pipeline stage"):
        run(llm, "Hi", routed_experts=True)

    forward = core(llm)._backend.forward

    def spoil(batch):
        batch.embeddings = [(0, None)]
        forward(batch)

    with monkeypatch.context() as patch:
        patch.setattr(core(llm)._backend, "forward", spoil)
        patch.setattr(local.logger, "disabled", True)  # pytest's record would keep the ranks.
        assert run(llm, "Hi").outputs[0].finish_reason == "error"
    assert not llm._service.engine.problem()
    assert run(llm, ids(20), **PARAMS, n=2).outputs == plain.outputs


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("case", ["qwen3", "qwen3_moe", "deepseek_v3", "qwen3_next"])
def test_each_kind_of_model_in_each_layout(family, case, backend):
    def outputs(**ranks):
        return run(LLM(family(case), backend=backend, **ranks), ids(45), **PARAMS, n=2).outputs

    plain = outputs()
    for ranks in *({"tensor_parallel_size": count} for count in (2, 3, 4)), STAGES:
        assert outputs(**ranks) == plain, ranks
        gc.collect()


@pytest.mark.slow
def test_a_crowd_in_a_small_cache_has_the_bits_of_one_rank(family):
    llm = LLM(family("mixed"), kv_cache_tokens=1024, max_num_batched_tokens=100, **SHARDS)
    assert bits(together(llm)) == one_by_one(LLM, family("mixed"))
    assert stats(llm).preemptions and stats(llm).cached_tokens


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_shards_in_stages_take_adapters_grammars_and_a_draft_model(
    tiny, tmp_path, backend, cheap_drafts
):
    drafting = {"speculative": str(tiny), "speculative_quantization": "none"}
    llm = LLM(tiny, backend=backend, **drafting, **SHARDS, **STAGES)
    plain = LLM(tiny, backend=backend, speculative="off")
    assert len(ranks_of()) == 4
    assert bits(each_feature(llm)) == bits(each_feature(plain))
    assert stats(llm).accepted_tokens
    lora = LoRARequest("a", 1, str(save_adapter(tiny, tmp_path, modules_to_save=["lm_head"])))
    assert adapted(llm, lora) == adapted(plain, lora) != adapted(plain, None)


@pytest.mark.slow
def test_blocks_move_between_engines_and_the_disk_only_with_the_same_ranks(family, monkeypatch):
    monkeypatch.delenv("TOKENMILL_DISK_CACHE")
    for name in "LOOKUP_SECONDS", "GRACE_SECONDS", "STALL_SECONDS":
        monkeypatch.setattr(reader, name, 60)
    monkeypatch.setattr(writer, "CLOSE_SECONDS", 60)
    model = family("mixed")
    expected = run(LLM(model, disk_cache="off"), PROMPT, **PARAMS).outputs

    first, second = LLM(model, **SHARDS), LLM(model, disk_cache="off", **SHARDS)
    prefilled = run(first, PROMPT, **PARAMS, **HAND_OVER)
    with lent(first, prefilled) as source:
        assert go_on(second, prefilled, source) == (expected[0].logprobs, 18 * 16)
    first.shutdown()
    assert list(Path(os.environ["TOKENMILL_CACHE"]).glob("kv/*/*.kv"))

    for ranks in {}, STAGES, SHARDS:  # A block has as many bytes with each.
        result = run(LLM(model, **ranks), PROMPT, **PARAMS)
        assert result.outputs == expected
        assert bool(result.num_cached_tokens) == (ranks == SHARDS)


@pytest.mark.slow
def test_images_reach_the_first_stage(tmp_path):
    def look(**ranks):
        llm, chat = LLM(model, **ranks), pictures.asking("What is it?", pictures.picture())
        return bits(llm.chat(chat, SamplingParams(**PARAMS), use_tqdm=False))

    model = pictures.save_vlm(tmp_path)
    assert look(**SHARDS, **STAGES) == look()


@pytest.mark.slow
def test_ranks_read_a_quantised_file_at_a_relative_path(tmp_path, monkeypatch):
    save_gguf(save_tiny(tmp_path / "model", **WIDE), tmp_path / "model.gguf", "Q4_0")
    monkeypatch.chdir(tmp_path)
    llm = LLM("model.gguf", **SHARDS)
    assert bits(each_feature(llm)) == bits(each_feature(LLM("model.gguf")))


@pytest.mark.slow
def test_a_rank_that_stops_in_mid_reply_fails_it(tiny):
    llm = LLM(tiny, **SHARDS)
    ranks_of()[0].send_signal(signal.SIGSTOP)
    assert "rank 0 has hung" in run(llm, "Hi").outputs[0].finish_detail
    wait_for(lambda: not ranks_of())


def test_each_rank_has_a_budget_of_its_own(tiny):
    def blocks(memory, **ranks):
        options = Options(str(tiny), device="cpu", memory=memory, **ranks)
        return plan_model(options, find_model(options)).place.blocks

    assert 0.95 < blocks("2MB", **SHARDS) / blocks("4MB") <= 1
    with pytest.raises(SetupError, match=r"--memory is 0\.1 MB for each of 2 ranks"):
        blocks("100kB", **SHARDS)


def test_what_ranks_cannot_do_is_refused_before_any_starts(tiny, family, tmp_path, monkeypatch):
    save_encoder_decoder(tmp_path, "t5")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    for model, arguments, message in [
        (tiny, {"runner": "pooling"}, "an embedder or a classifier runs on one rank"),
        (tmp_path, {}, "an encoder-decoder runs on one rank"),
        (tiny, {"speculative": "self"}, "--speculative self needs the model on one rank"),
        (family("qwen3_5"), {"speculative": "mtp"}, "a draft head needs the model on one rank"),
        (tiny, {"pipeline_parallel_size": 3}, "at most 2 stages"),
        (tiny, {"distributed_executor_backend": "ray"}, "needs a cluster"),
    ]:
        with pytest.raises(SetupError, match=message):
            LLM(model, **SHARDS, **arguments)
    assert "ranks serve one MODEL" in refusal(tiny, "-tp=2", "--replicas=2")
    line = [*COMMAND, "generate", tiny, "Hi", "-tp", "2", "-pp", "3"]
    assert "at most 2 stages" in subprocess.run(line, capture_output=True, text=True).stderr

    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SetupError, match=r"torch is missing.*\[shards\]"):
        LLM(tiny, **SHARDS)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_shards_take_an_update_and_sleep(tiny, tmp_path, quantization):
    llm = LLM(tiny, quantization=quantization, **SHARDS)
    cache = set(Path(os.environ["TOKENMILL_CACHE"]).rglob("*-int*"))
    llm.update_weights(trained(tiny, tmp_path, "layers.1."))
    assert len(ranks_of()) == 2
    assert set(Path(os.environ["TOKENMILL_CACHE"]).rglob("*-int*")) == cache
    expected = run(LLM(tmp_path, quantization=quantization), PROMPT, **PARAMS).outputs
    assert run(llm, PROMPT, **PARAMS).outputs == expected
    llm.sleep()
    assert not ranks_of()
    llm.wake_up()
    assert run(llm, PROMPT, **PARAMS).outputs == expected
