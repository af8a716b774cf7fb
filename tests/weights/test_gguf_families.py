"""Each architecture as a GGUF file, against its safetensors."""

import itertools
import math
import re
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support import ids, packers, run, save_tiny
from support.gguf_cases import FAMILIES
from support.gguf_converter import convert, converter_folder, publish
from support.gguf_files import IN_BF16, logprobs, save_gguf, weights_of

from tokenmill import LLM, SamplingParams, SetupError
from tokenmill.backends.native.layout import layouts, plan_weights
from tokenmill.bench.runner import read_graph
from tokenmill.weights.gguf.config import read_architecture, read_config
from tokenmill.weights.gguf.header import read_header
from tokenmill.weights.gguf.model import GgufModel
from tokenmill.weights.source import open_source

QWEN4, GEMMA4 = "qwen4_moe, n-grams", "gemma4, shared KV"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    class Folders(dict):
        def __missing__(self, name):
            folder = tmp_path_factory.mktemp("family")
            return self.setdefault(name, save_tiny(folder, **FAMILIES[name]))

    return Folders()


def assert_same_model(file, folder, allowed=0):
    """On a prompt that passes every window and budget.

    A_log comes back through a logarithm, and so may differ in its last bits.
    """
    (ours, _), (theirs, _) = weights_of(file), weights_of(folder)
    if rates := [name for name in ours if name.endswith("A_log")]:
        assert all(np.allclose(ours[name], theirs[name], 0, 1e-6) for name in rates)
    difference = logprobs(file, IN_BF16, 140) - logprobs(folder, count=140)
    assert np.abs(difference).mean() <= max(allowed, 1e-3 if rates else 0)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_file_gives_the_outputs_of_its_safetensors(name, folders, tmp_path):
    values = {}
    if "longrope" in name:
        values["phi3.rope.scaling.attn_factor"] = math.sqrt(1 + math.log(4, 256))
    if name == "gemma3":
        values["gemma3.attention.sliding_window_pattern"] = None
    save_gguf(folders[name], file := tmp_path / "model.gguf", "BF16", values=values)
    assert_same_model(file, folders[name])


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """For each case, the file that llama.cpp's converter makes, and the folder that it is of."""
    converter_folder()
    root = tmp_path_factory.mktemp("converted")
    folders = {name: save_tiny(root / f"{i}", **FAMILIES[name]) for i, name in enumerate(FAMILIES)}
    copies = {name: publish(one, one.with_suffix(".copy")) for name, one in folders.items()}
    convert(copies.values())
    return {name: (copies[name] / "model.gguf", folders[name]) for name in FAMILIES}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "mistral, window"])
def test_a_file_from_the_real_converter(name, converted):
    """It drops a Mistral's window. It has DeepSeek V4's experts in MXFP4, which rounds inputs."""
    assert_same_model(*converted[name], allowed=0.05 if name == "deepseek_v4" else 0)


@pytest.mark.slow
def test_nvfp4_and_fp8_from_the_real_converter(tmp_path):
    packers.as_modelopt(save_tiny(tmp_path, **FAMILIES["qwen3_moe"]))
    convert([tmp_path], "auto")
    (_, expected), (_, coded) = weights_of(tmp_path), weights_of(file := tmp_path / "model.gguf")
    assert {"NVFP4", "F8_E4M3"} <= {one.kind for one in read_header(file).tensors.values()}
    assert all(np.array_equal(coded[name], expected[name]) for name in coded)


@pytest.mark.parametrize(
    ("name", "joined"),
    [
        ("granite", {"attn_qkv": ["attn_q", "attn_k", "attn_v"]}),
        ("qwen3_5", {"attn_qkv_gate": ["attn_qkv", "attn_gate"]}),
        ("qwen3_5", {"ssm_beta_alpha": ["ssm_beta", "ssm_alpha"]}),
        (
            QWEN4,
            {f"hc_{x}_down_inject": [f"hc_{x}_down", f"hc_{x}_inject"] for x in ("attn", "ffn")},
        ),
        ("qwen3_5_moe", {"ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"]}),
    ],
)
def test_joined_matrices_are_parted(name, joined, folders, tmp_path):
    save_gguf(folders[name], tmp_path / "apart.gguf", "Q4_0")
    save_gguf(folders[name], tmp_path / "joined.gguf", "Q4_0", joined=joined)
    assert joined.keys() & {n.split(".")[-2] for n in read_header(tmp_path / "joined.gguf").tensors}
    np.testing.assert_equal(*(weights_of(tmp_path / f"{n}.gguf") for n in ("apart", "joined")))


@pytest.mark.parametrize(
    ("name", "kind"), [("qwen3_next", "Q8_0"), ("qwen3_5_moe", "Q5_1"), ("gpt_oss", "MXFP4")]
)
def test_integers_are_kept_and_give_the_same_bits_in_a_batch(name, kind, folders, tmp_path):
    stored = save_gguf(folders[name], file := tmp_path / "model.gguf", kind)
    (weights, coded), (exact, _) = weights_of(file), weights_of(folders[name])
    assert coded.keys() >= {n for n in weights if "_proj" in n and n.endswith("weight")}
    for own, codes in coded.items():
        assert np.array_equal(codes, weights[own])
        if own in exact:  # Qwen3-Next's inputs come parted.
            assert (codes - exact[own]).std() < 0.15 * exact[own].std()
    experts = [coded[n] for n in coded if "layers.0.mlp.experts" in n and "down" in n]
    assert np.array_equal(experts, stored["model.layers.0.mlp.experts.down_proj.weight"])
    assert_same_bits_in_a_batch(file)


def assert_same_bits_in_a_batch(file):
    llm = LLM(file, enable_prefix_caching=False)
    params = {"max_tokens": 4, "logprobs": 3, "seed": 1}
    prompts = [{"prompt_token_ids": ids(count, count)} for count in (45, 7)]
    together = llm.generate(prompts, SamplingParams(**params), use_tqdm=False)[0]
    assert run(llm, ids(45, 45), **params).outputs[0].logprobs == together.outputs[0].logprobs


@pytest.mark.parametrize(
    "name",
    [QWEN4, GEMMA4, "gemma4, experts, K as V", "deepseek_v32", "deepseek_v4", "granitemoehybrid"],
)
def test_a_mix_of_types_keeps_their_widths_and_the_bits(name, folders, tmp_path, monkeypatch):
    def types(origin):
        return "Q8_0" if re.search(r"v_proj|down|kv_a|wkv|index", origin) else "Q5_1"

    save_gguf(folders[name], file := tmp_path / "model.gguf", types)
    graph, stored = read_graph(str(file)), read_header(file).tensors.values()
    codings = open_source(str(file)).codings(graph.tensor_shapes())
    plan = layouts(plan_weights(graph, codings=codings))
    wide = (one.name for layout in plan if layout.coding.bits == 16 for one in layout.matrices)
    assert not codings.keys() & {f"{one}.weight" for one in wide}
    count = sum(math.prod(graph.tensor_shapes()[one]) for one in codings)
    assert count > 0.98 * sum(math.prod(one.shape) for one in stored if one.coding)  # And padding.

    (weights, _), (exact, _) = weights_of(file), weights_of(folders[name])
    for one, values in weights.items():  # The n-grams' table has lost its padding.
        assert np.linalg.norm(values - exact[one][: len(values)]) < 0.06 * np.linalg.norm(values)

    assert_same_bits_in_a_batch(file)
    coded = logprobs(file)
    monkeypatch.setattr(GgufModel, "codings", lambda *_: {})  # Then the backend decodes them.
    assert 0 < np.median(np.abs(coded - logprobs(file))) < 0.1 * coded.std()


@pytest.mark.parametrize("kind", ["BF16", "Q8_0"])
def test_an_older_file_has_latent_keys_and_values_in_one_matrix(kind, folders, tmp_path):
    folder, file = folders["deepseek_v3"], tmp_path / "model.gguf"
    sizes = {"key_length": 42, "value_length": 16, "key_length_mla": None, "value_length_mla": None}
    values = {f"deepseek2.attention.{key}": size for key, size in sizes.items()}
    stored = save_gguf(folder, file, kind, values=values, whole_latents=True)
    name = "model.layers.0.self_attn.{}_b_proj.weight".format
    (weights, coded), heads = weights_of(file), stored[name("kv")].reshape(4, 48, 64)
    assert np.array_equal(weights[name("k")], heads[:, :32].mT.reshape(-1, 32))
    assert np.array_equal((coded or weights)[name("v")], heads[:, 32:].reshape(-1, 64))
    assert_same_model(file, folder, allowed=0.1 * (kind == "Q8_0"))


def test_gate_and_up_of_different_types_are_decoded_into_one_matrix(folders, tmp_path):
    folder, file = folders["granitemoehybrid, dense, rope"], tmp_path / "model.gguf"
    stored = save_gguf(folder, file, lambda origin: "Q4_0" if "gate" in origin else "F16")
    halves = [stored[f"model.layers.0.mlp.{half}_proj.weight"] for half in ("gate", "up")]
    got = weights_of(file)[0]["model.layers.0.shared_mlp.input_linear.weight"]
    assert np.array_equal(got, np.vstack(halves))


@pytest.mark.parametrize("is_joined", [False, True])
def test_the_kv_matrices_of_layers_that_share_kv_are_left_unread(is_joined, folders, tmp_path):
    folder, file = shutil.copytree(folders[GEMMA4], tmp_path / "folder"), tmp_path / "model.gguf"
    tensors = load_file(folder / "model.safetensors")
    for layer, part in itertools.product((0, 1), ("k_proj", "v_proj", "k_norm")):
        own, later = (f"model.layers.{i}.self_attn.{part}.weight" for i in (layer, layer + 2))
        tensors[later] = -tensors[own]
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    joined = {"attn_qkv": ["attn_q", "attn_k", "attn_v"]} if is_joined else None
    save_gguf(folder, file, "BF16", joined=joined)
    assert_same_model(file, folders[GEMMA4])


def test_value_heads_smaller_than_a_group_keep_their_codes(tmp_path):
    save_tiny(tmp_path, **FAMILIES["qwen3_5"] | {"linear_value_head_dim": 16})
    save_gguf(tmp_path, file := tmp_path / "model.gguf", "Q8_0")
    (weights, coded), (exact, _) = weights_of(file), weights_of(tmp_path)
    assert (name := "model.layers.0.linear_attn.out_proj.weight") in coded
    assert np.allclose(weights[name], exact[name], 0, 0.003)


def test_layers_that_predict_further_tokens_are_left_unread(folders, tmp_path):
    values = {
        "qwen35.block_count": 4,
        "qwen35.nextn_predict_layers": 1,
        "qwen35.attention.recurrent_layers": None,
        "qwen35.full_attention_interval": 2,
        "qwen35.rope.dimension_sections": [2, 1, 1, 0],
    }
    extra = {"blk.3.nextn.enorm.weight": np.ones(128, np.float32)}
    save_gguf(folders["qwen3_5"], file := tmp_path / "model.gguf", values=values, extra=extra)
    assert_same_model(file, folders["qwen3_5"])


def test_what_a_file_leaves_out_follows_from_its_sizes(folders, tmp_path):
    def config(name, values):
        save_gguf(folders[name], tmp_path / "model.gguf", values=values, extra=padding)
        return read_config(
            header := read_header(tmp_path / "model.gguf"), read_architecture(header)
        )

    padding = {f"spare.{index}": np.ones(1, np.float32) for index in range(46)}
    gemma = {"block_count": 46, "attention.head_count": 8, "attention.sliding_window_pattern": None}
    values = {f"gemma2.{key}": value for key, value in gemma.items()}
    assert config("gemma2", values)["query_pre_attn_scalar"] == 128 / 8

    sizes = {"block_count": 32, "context_length": 32_768, "feed_forward_length": 14_336}
    values = {f"llama.{key}": size for key, size in sizes.items()}
    for theta, window in (1e4, 4096), (1e6, None):
        values |= {"llama.rope.freq_base": theta, "llama.attention.sliding_window": None}
        assert config("mistral, window", values)["sliding_window"] == window

    for experts, groups, fast in (256, 8, None), (384, 1, 1):  # DeepSeek V3, and Kimi K2.
        sizes = {"embedding_length": 7168, "expert_count": experts, "expert_group_count": None}
        got = config("deepseek_v3", {f"deepseek2.{key}": size for key, size in sizes.items()})
        assert (got["n_group"], got["rope_parameters"].get("beta_fast")) == (groups, fast)

    for context, period in (1 << 20, 4), (202_752, None):  # GLM 5.2, and GLM 5.
        values = {"glm-dsa.context_length": context, "glm-dsa.attention.indexer.types": None}
        assert config("glm_moe_dsa, a shared indexer", values).get("index_topk_freq") == period

    for ratios, run_length in ([0, 2, 0], 2), ([0, 0, 0], 4):
        values = {"qwen4exp.attention.compress_ratios": ratios}
        assert config(QWEN4, values)["indexer_compress_ratio"] == run_length

    llama4 = "llama4, dense layers, no QK norms"
    assert not config(llama4, {"llama4.expert_count": 128})["use_qk_norm"]
    for window, rotating in (None, [1, 1, 1, 0]), (0, [1, 1, 1, 1]):
        sizes = {
            "block_count": 4,
            "attention.rope_pattern": None,
            "attention.sliding_window": window,
        }
        got = config(llama4, {f"llama4.{key}": size for key, size in sizes.items()})
        assert got["no_rope_layers"] == rotating


@pytest.mark.parametrize(
    ("name", "values", "named"),
    [
        ("mixtral", {"llama.expert_count": 5}, r"ffn_gate_inp\.weight has the shape"),
        ("mixtral", {"llama.expert_gating_func": 2}, "expert_gating_func=2"),
        ("qwen3_moe", {"qwen3moe.expert_feed_forward_length": 32}, r"exps\.0\.weight has the"),
        ("qwen3_moe", {"qwen3moe.attention.sliding_window": 64}, "sliding_window=64"),
        ("qwen3_5", {"qwen35.ssm.state_size": 32}, r"attn_qkv\.weight has the shape"),
        ("gemma2", {"gemma2.rope.freq_base_swa": 7.0}, "freq_base_swa=7"),
        ("gemma3", {"gemma3.attn_logit_softcapping": 7.0}, "softcapping=7"),
        ("granite", {"granite.rope.scaling.finetuned": False}, "finetuned=False"),
        ("phi3, window", {"phi3.rope.scaling.attn_factor": 1.5}, "attn_factor=1.5"),
        (QWEN4, {"qwen4exp.ple.layers": [0, 2]}, r"ple\.layers=\[0, 2\]"),
        (QWEN4, {"qwen4exp.ple.head_offsets": [0, 1, 2, 3]}, "head_offsets"),
        (QWEN4, {"qwen4exp.ple.layer_multipliers": [3, 5]}, "ngram_multipliers with 2 entries"),
        (QWEN4, {"qwen4exp.ple.layer_multipliers": [3, 5, 2**60]}, "ngram_multipliers must be"),
        (QWEN4, {"qwen4exp.ple.heads_per_ngram": 4}, "ngram_head_sizes with 4 entries"),
        (
            QWEN4,
            {"qwen4exp.ple.head_vocab_sizes": [9, 9, 9, 999], "qwen4exp.ple.head_offsets": None},
            r"per_layer_token_embd\.weight has the shape",
        ),
        (GEMMA4, {"gemma4.rope.dimension_count_swa": 16}, "dimension_count_swa=16"),
        (GEMMA4, {"gemma4.attention.head_count_kv": [2]}, "has 1 entries, not 4"),
        ("deepseek_v3", {"deepseek2.expert_gating_func": 3}, "expert_gating_func=3"),
        ("deepseek_v3", {"deepseek2.attention.temperature_scale": 0.1}, "temperature_scale=0.1"),
        ("deepseek_v4", {"deepseek4.swiglu_clamp_shexp": [7.0] * 3}, "swiglu_clamp_shexp"),
        ("glm5_next", {"glm5-next.attention.indexer.kpool_select_tail": False}, "select_tail"),
        ("minimax_m2", {"minimax-m2.expert_gating_func": 1}, "expert_gating_func=1"),
    ],
)
def test_what_cannot_run_rightly_is_named(name, values, named, folders, tmp_path):
    save_gguf(folders[name], tmp_path / "model.gguf", values=values)
    with pytest.raises(SetupError, match=named):
        LLM(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("name", "tensor", "content", "named"),
    [
        ("qwen3_5", "blk.0.ssm_a", np.float32(1).tobytes(), "ssm_a is not all negative"),
        ("gpt_oss", "blk.0.ffn_up_exps.weight", b"\xff", "far too large"),
    ],
)
def test_values_that_no_model_has_are_refused(name, tensor, content, named, folders, tmp_path):
    save_gguf(folders[name], file := tmp_path / "model.gguf", "MXFP4")
    with file.open("r+b") as stream:
        stream.seek(read_header(file).tensors[tensor].offset)
        stream.write(content)
    with pytest.raises(SetupError, match=named):
        LLM(file)
