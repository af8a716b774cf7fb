"""Updates of weights. Each must give the bits of a fresh start on them."""

import gc
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import BACKENDS
from safetensors.torch import load_file, save_file
from support import auto_class, edit_json, ids, pictures, run, save_tiny
from support.adapters import save_adapter
from support.draft_heads import save_mtp
from support.encoder_decoders import decode, save_encoder_decoder
from support.families import CASES
from support.gguf_files import WIDE, save_gguf
from support.kv_transfer import HAND_OVER, PARAMS, PROMPT, stats
from support.packers import in_words
from support.same_bits import bits
from support.speculation import core, each_feature
from support.training import trained

from tokenmill import LLM, LoRARequest, RequestError, SamplingParams, SetupError
from tokenmill.engine.disk_cache import reader, writer
from tokenmill.kv_cache.events import AllBlocksCleared
from tokenmill.weights import identity

pytestmark = pytest.mark.usefixtures("no_collections")
each_backend = pytest.mark.parametrize("target", BACKENDS, indirect=True)
NORM = "model.norm.weight"


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("temporary")))
    # Or it would depend on the clock whether a file's digest is kept.
    monkeypatch.setattr(identity, "_SETTLED_NS", 0)
    return folder


def reply(llm, prompt=PROMPT[:40]):
    return run(llm, prompt, **PARAMS)


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


@each_backend
@pytest.mark.parametrize(
    "quantization", ["none", pytest.param("int8", marks=pytest.mark.slow), "int4"]
)
def test_tensors_and_folders_give_the_bits_of_a_fresh_start(engine, tiny, tmp_path, quantization):
    llm = engine(tiny, quantization=quantization)
    before, cache = reply(llm), files_in(os.environ["TOKENMILL_CACHE"])
    llm.update_weights(trained(tiny, tmp_path / "a", "layers.0."))
    llm.update_weights(iter(trained(tmp_path / "a", tmp_path / "b", "mlp").items()))
    from_tensors = reply(llm)
    trained(tiny, tmp_path / "c", seed=1)
    llm.update_weights(shutil.copytree(tmp_path / "c", tmp_path / "gone"), "step 3")
    shutil.rmtree(tmp_path / "gone")
    llm.sleep()
    llm.wake_up()
    from_folder = reply(llm)
    assert files_in(os.environ["TOKENMILL_CACHE"]) == cache

    fresh = [reply(engine(one, quantization=quantization)) for one in sorted(tmp_path.iterdir())]
    assert bits([from_tensors, from_folder]) == bits(fresh[1:])
    assert from_folder.system_fingerprint == fresh[2].system_fingerprint
    results = before, from_tensors, from_folder
    assert len({one.outputs[0].cumulative_logprob for one in results}) == 3
    assert len({one.system_fingerprint for one in results}) == 3
    versions = [span.version for one in results for span in one.outputs[0].weight_versions]
    assert versions == ["default", "2", "step 3"]
    assert reply(engine(tiny, quantization=quantization)).outputs == before.outputs


QUICK = "gpt2", "mixtral", "deepseek_v3", "qwen4"
RENAMED = "deepseek_v4", "glm5_next"  # In memory, transformers has other names for their tensors.
KEPT = [case for case in CASES if not case.startswith(RENAMED)]


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in KEPT]
)
def test_the_state_of_a_transformers_model(family, case):
    """In memory its tensors may have other names and shapes than in its files."""
    folder = family(case)
    model = auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder)
    llm = LLM(folder, load_format="dummy", dtype="bfloat16")  # Some routers come as float32.
    llm.update_weights(model.state_dict())
    assert reply(llm).outputs == reply(LLM(folder, dtype="bfloat16")).outputs


@each_backend
def test_tied_embeddings_go_by_either_name(engine, tmp_path):
    model = save_tiny(tmp_path / "tied", tie_word_embeddings=True, dtype=torch.float32)
    llm, name = engine(model), "model.embed_tokens.weight"
    for seed, names in enumerate([[name], ["lm_head.weight"], [name, "lm_head.weight"]]):
        table = trained(model, tmp_path / "new", "embed", seed)[name].numpy()
        llm.update_weights(dict.fromkeys(names, np.asfortranarray(table)))
        assert reply(llm).outputs == reply(engine(tmp_path / "new")).outputs
    with pytest.raises(SetupError, match=r"lm_head\.weight differs from the embedding"):
        llm.update_weights({name: table, "lm_head.weight": table + 1})


@each_backend
def test_adapters_apply_to_the_new_weights(engine, tiny, tmp_path):
    """One that changes the embedding is merged with it."""

    def adapted(llm):
        params = SamplingParams(**PARAMS)
        return bits(llm.generate(["Hi"] * 2, params, lora_request=loras, use_tqdm=False))

    save_adapter(tiny, tmp_path / "plain")
    save_adapter(tiny, tmp_path / "table", target_modules=["embed_tokens", "q_proj"])
    saved = load_file(file := tmp_path / "table/adapter_model.safetensors")
    save_file({name: one for name, one in saved.items() if "lora_" in name}, file)
    loras = [LoRARequest(name, 1, str(tmp_path / name)) for name in ("plain", "table")]
    llm = engine(tiny)
    before = adapted(llm)
    llm.update_weights(trained(tiny, tmp_path / "new"))
    assert adapted(llm) == adapted(engine(tmp_path / "new")) != before

    shutil.rmtree(tmp_path / "table")
    llm.update_weights(tiny)
    assert llm.get_weight_version() == "2"


@pytest.mark.parametrize("speculative", ["self", "auto", "mtp", "model"])
def test_drafters_go_on_drafting(family, tiny, tmp_path, cheap_drafts, speculative):
    model = tiny
    if speculative == "mtp":
        model = save_mtp(tmp_path / "mtp", family("deepseek_v3"), CASES["deepseek_v3"])
    if speculative in ("self", "auto"):  # `auto` then finds an int4 copy of the old weights.
        model = save_tiny(tmp_path / "wide", **WIDE)
        LLM(model, speculative="self")
    llm = LLM(model, speculative=tiny if speculative == "model" else speculative)
    each_feature(llm)
    drafted, cache = stats(llm).drafted_tokens, files_in(os.environ["TOKENMILL_CACHE"])
    drafters = len(core(llm)._planner._drafters)
    llm.update_weights(trained(model, tmp_path / "new"))
    assert len(core(llm)._planner._drafters) == drafters - (speculative == "auto")
    updated = each_feature(llm)
    assert stats(llm).drafted_tokens > drafted > 0
    assert files_in(os.environ["TOKENMILL_CACHE"]) == cache
    assert bits(updated) == bits(each_feature(LLM(tmp_path / "new", speculative="off")))
    if speculative == "self":  # A copy of the old weights would seldom be right.
        each_feature(fresh := LLM(tmp_path / "new", speculative="self"))
        accepted = sum(one.metrics.accepted_tokens for one in updated)
        assert accepted > 0.8 * stats(fresh).accepted_tokens


def test_no_stale_block_comes_from_memory_disk_or_a_lease(tiny, tmp_path, monkeypatch):
    for name in "LOOKUP_SECONDS", "GRACE_SECONDS", "STALL_SECONDS":
        monkeypatch.setattr(reader, name, 60)
    monkeypatch.setattr(writer, "CLOSE_SECONDS", 60)
    llm, events = LLM(tiny, disk_cache="100MB"), []
    before, transfers = reply(llm, PROMPT), llm._service.transfers
    run(llm, PROMPT, **PARAMS, **HAND_OVER)
    [lease], old = transfers.leases.open.values(), transfers.identity
    core(llm)._scheduler.cache.full.event_log.follow(lambda _, event: events.append(event))

    llm.update_weights(trained(tiny, tmp_path, "layers.0.self_attn.k_proj"))
    assert events == [AllBlocksCleared()]
    assert transfers.identity != old and not list(transfers.read(lease, 0))
    after = reply(llm, PROMPT)
    assert after.num_cached_tokens == 0
    assert after.outputs == reply(LLM(tmp_path), PROMPT).outputs != before.outputs

    llm.update_weights(tiny)  # The disk still has the blocks of these.
    assert reply(llm, PROMPT).outputs == before.outputs
    assert stats(llm).disk_tokens == 288
    llm.sleep()
    llm.reset_prefix_cache()
    llm.wake_up()
    assert reply(llm, PROMPT).num_cached_tokens == 0


def test_the_fingerprint_goes_by_the_tensors_and_not_by_their_history(tiny, tmp_path, temporary):
    first, second = (trained(tiny, tmp_path, "norm", seed) for seed in (0, 1))
    llm, prints = LLM(tiny), []
    for updates in (first, second), (first,), (dict(reversed(second.items())),):
        for update in updates:
            llm.update_weights(update)
        prints.append(reply(llm).system_fingerprint)
    assert prints[0] == prints[2] != prints[1]
    assert len(list(temporary.rglob("*.safetensors"))) == len(second)
    del llm
    gc.collect()
    assert not list(temporary.iterdir())


@each_backend
def test_images_are_encoded_again(engine, tmp_path):
    def seen(llm):
        messages = pictures.asking("What?", pictures.picture())
        return llm.chat(messages, SamplingParams(**PARAMS), use_tqdm=False)[0].outputs

    llm = engine(model := pictures.save_vlm(tmp_path / "old"))
    before = seen(llm)
    llm.update_weights(trained(model, tmp_path / "new", "vision_model"))
    assert seen(llm) == seen(engine(tmp_path / "new")) != before

    tower = json.loads((config := tmp_path / "new/config.json").read_text())["vision_config"]
    edit_json(config, vision_config=tower | {"layer_norm_eps": 0.1})
    with pytest.raises(SetupError, match="its config differs in vision_config"):
        llm.update_weights(config.parent)


def test_sources_are_encoded_again(tmp_path):
    save_encoder_decoder(model := tmp_path / "old", "bart")
    llm = LLM(model)
    before = bits(decode(llm, [ids(20)], **PARAMS))
    llm.update_weights(trained(model, tmp_path / "new", "encoder.layers"))
    after = bits(decode(llm, [ids(20)], **PARAMS))
    assert after == bits(decode(LLM(tmp_path / "new"), [ids(20)], **PARAMS)) != before


def test_a_bad_update_is_refused_by_name_and_the_old_weights_serve(tiny, tmp_path, temporary):
    llm, norm = LLM(tiny, dtype="float16"), torch.ones(72)
    before, matrix = reply(llm), "model.layers.1.mlp.up_proj.weight"
    edit_json(shutil.copytree(tiny, tmp_path / "eps") / "config.json", rms_norm_eps=0.1)
    cut = shutil.copytree(tiny, tmp_path / "cut") / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-9])
    tokens = shutil.copytree(tiny, tmp_path / "tokens") / "tokenizer.json"
    tokens.write_text(tokens.read_text().replace('"a":', '"aa":'))
    for update, message in [
        ({NORM: norm, "model.nrom.weight": norm}, "no use for the tensor model.nrom.weight"),
        ({"lm_head.wieght": norm}, "no use for lm_head.wieght"),
        ({NORM: norm[1:]}, rf"{NORM} has the shape \(71,\), not \(72,\)"),
        ({NORM: np.ones(72)}, f"{NORM} has the type float64"),
        ({NORM: norm.int()}, f"{NORM} is stored as I32"),
        ({NORM: norm.tolist()}, f"{NORM} must be a numpy array or a torch tensor"),
        ({NORM: torch.arange(-1, 71).bfloat16().sqrt()}, f"{NORM} holds NaN"),
        ({NORM: np.full(72, np.nan, np.float32)}, f"{NORM} holds NaN"),
        ({NORM: norm.to("meta")}, f"{NORM} cannot be read"),
        ({NORM: norm, "norm.weight": norm}, f"hold {NORM} twice"),
        ([norm], "need their names"),
        ({}, "no tensors"),
        (None, "must be a folder"),
        (tmp_path / "absent", "absent is not a folder"),
        (tmp_path / "eps", "another architecture: its config differs in rms_norm_eps"),
        (save_tiny(tmp_path / "qwen3", "qwen3"), "another architecture: .*model_type"),
        (cut.parent, "cut/model.safetensors"),
        (tokens.parent, "another vocabulary"),
        ({matrix: torch.full((170, 72), 1e9)}, f"{matrix} is not finite, or too large"),
    ]:
        with pytest.raises(SetupError, match=message):
            llm.update_weights(update)
        after = reply(llm)
        assert bits([after]) == bits([before])
        assert after.system_fingerprint == before.system_fingerprint
    with pytest.raises(RequestError, match="weight_version must be a string"):
        llm.update_weights({NORM: norm}, 7)
    assert llm.get_weight_version() == "default" and not list(temporary.rglob("*.safetensors"))


def test_quantised_files_take_only_their_like(tmp_path):
    plain, name = save_tiny(tmp_path / "plain", **WIDE), "model.layers.0.mlp.up_proj.weight"
    moved = trained(plain, new := tmp_path / "new")
    for folder in shutil.copytree(plain, tmp_path / "old"), new:
        in_words(folder, "gptq")
    llm = LLM(tmp_path / "old")
    with pytest.raises(SetupError, match=f"{name} is quantised in the model's files"):
        llm.update_weights({name: moved[name]})
    with pytest.raises(SetupError, match="is not quantised as"):
        llm.update_weights(plain)
    llm.update_weights(new)
    assert reply(llm).outputs == reply(LLM(new)).outputs

    save_gguf(plain, tmp_path / "model.gguf")
    with pytest.raises(SetupError, match="a GGUF file's weights cannot be updated"):
        LLM(tmp_path / "model.gguf").update_weights(moved)


def test_a_config_in_other_words_is_the_same_architecture(tiny, tmp_path):
    trained(tiny, tmp_path)
    edit_json(tmp_path / "config.json", use_cache=False, transformers_version="9", pad_token_id=1)
    (llm := LLM(tiny)).update_weights(tmp_path)
    assert reply(llm).system_fingerprint == reply(LLM(tmp_path)).system_fingerprint


def test_files_that_were_overwritten_are_not_taken_for_the_old(tiny, tmp_path):
    llm = LLM(shutil.copytree(tiny, tmp_path / "model"))
    trained(tiny, tmp_path / "model")
    with pytest.raises(SetupError, match=r"model\.safetensors has changed"):
        llm.update_weights({NORM: torch.ones(72)})
    llm.sleep()
    with pytest.raises(SetupError, match=r"model\.safetensors has changed"):
        llm.wake_up()
    assert llm.is_sleeping()
    llm.update_weights(tmp_path / "model")
    llm.wake_up()
    assert reply(llm).outputs == reply(LLM(tmp_path / "model")).outputs
