"""What the published checkpoints of the larger families hold, beyond what transformers saves."""

import itertools
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import edit_json, ids, packers, run, save_tiny
from support.families import CASES, DEEPSEEK_V4, LATENT
from support.logprobs import ours
from support.published import assert_serves, edit_weights, one_by_one

from tokenmill import LLM, SetupError
from tokenmill.bench.runner import read_graph
from tokenmill.weights.folder import ModelFolder
from tokenmill.weights.identity import WeightsHash
from tokenmill.weights.tensor import all_floats

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
NGRAMS, TABLE = "qwen4_moe, n-grams", "model.layers.0.ple.ple_embedding.ngram_embedding"
OTHER_FAMILIES = [
    *("gemma4, shared KV", "gemma4, experts, K as V", "glm4_moe_lite", "glm5_next"),
    *("nemotron_h, latent experts", "granitemoehybrid", "ministral3", "glm4_moe, biases"),
    *("minimax_m2", "lfm2_moe", "lfm3", "muse_glimmer", "llama4"),
]
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}


@pytest.fixture
def copy(family, tmp_path):
    return lambda case: shutil.copytree(family(case), tmp_path / "model")


def tensors_of(folder):
    return ModelFolder(folder).tensors(read_graph(str(folder)).tensor_shapes())


def nibbles(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).byte()


def nvfp4(*shape):
    """Random codes and steps, and the weights that they make with a scale of 1."""
    codes = torch.randint(16, shape)
    steps = (1 + 3 * torch.rand(*shape[:-1], shape[-1] // 16)).to(E4M3)
    return nibbles(codes), steps, E2M1[codes] * steps.float().repeat_interleave(16, -1)


def assert_near_its_decoded_form(folder, plain):
    """The kernels round activations for coded matrices, which may change a few choices."""
    expected = ours(plain)
    errors = (ours(folder) - expected).square().mean(1).sqrt()
    assert 0 < errors.median() < 0.05 * expected.std()


@pytest.mark.parametrize(
    ("case", "settings", "extra"),
    [
        ("deepseek_v3", {"num_nextn_predict_layers": 1}, "model.layers.2.eh_proj.weight"),
        ("minimax_m2", {"num_mtp_modules": 3}, "model.layers.4.self_attn.q_proj.weight"),
        ("deepseek_v4", {}, "mtp.0.attn.wq_a.scale"),
        ("gemma4, shared KV", {}, "model.layers.2.self_attn.k_proj.weight"),
        ("gemma4, shared KV", {}, "model.audio_tower.output_proj.weight"),
        ("gemma4, shared KV", {}, "model.embed_vision.embedding_projection.weight"),
        ("glm_moe_dsa, a shared indexer", {}, "model.layers.1.self_attn.indexer.wk.weight"),
    ],
)
def test_a_spare_tensor_is_passed_over(copy, case, settings, extra):
    names = tensors_of(folder := copy(case)).keys()
    edit_json(folder / "config.json", **settings)
    edit_weights(folder, lambda stored: stored | {extra: torch.ones(2, 2).to(E4M3)})
    assert tensors_of(folder).keys() == names


@pytest.mark.parametrize(
    ("case", "extra"),
    [
        ("deepseek_v3", "model.layers.3.eh_proj.weight"),
        ("deepseek_v3", "model.layers.1.self_attn.indexer.wk.weight"),
        ("gemma4, experts, K as V", "model.layers.3.self_attn.v_proj.weight"),
    ],
)
def test_a_tensor_that_the_config_does_not_explain_is_named(copy, case, extra):
    edit_weights(folder := copy(case), lambda stored: stored | {extra: torch.ones(2, 2)})
    with pytest.raises(SetupError, match=f"no use for the tensor {extra}"):
        tensors_of(folder)


@pytest.mark.parametrize("experts", ["MXFP4", "NVFP4"])
def test_deepseek_v4_in_its_own_form(tmp_path, experts):
    """No prefix, FP8 with bare exponents as `scale`, and experts in FP4. NVIDIA's are NVFP4."""
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "intermediate_size": 32}
    plain = save_tiny(
        tmp_path / "plain", "deepseek_v4", **DEEPSEEK_V4 | sizes | {"q_lora_rank": 64}
    )
    folder, stored, decoded = shutil.copytree(plain, tmp_path / "model"), {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        module, parts = name.removeprefix("model.").removesuffix(".weight"), {}
        if ".experts." in name and experts == "NVFP4":
            codes, steps, weight = nvfp4(*weight.shape)
            parts = {"weight": codes, "weight_scale": steps, "weight_scale_2": torch.tensor(1 / 64)}
            weight /= 64
        elif ".experts." in name:
            codes = torch.randint(16, weight.shape)
            scale = 2.0 ** torch.randint(-6, -3, (len(weight), weight.shape[1] // 32))
            parts = {"weight": nibbles(codes).view(torch.int8), "scale": scale}
            weight = E2M1[codes] * scale.repeat_interleave(32, 1)
        elif module.endswith(("wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "w1", "w2", "w3")):
            scale = 2.0 ** torch.randint(-8, -5, [-(-size // 32) for size in weight.shape])
            each = scale.kron(torch.ones(32, 32))[: len(weight), : weight.shape[1]]
            parts = {"weight": (weight / each).to(E4M3), "scale": scale}
            weight = parts["weight"].float() * each
        if "scale" in parts:
            parts["scale"] = parts["scale"].to(torch.float8_e8m0fnu)
        decoded[name] = weight.clone()
        own = {f"{module}.{part}": tensor for part, tensor in parts.items()}
        stored |= own or {name.removeprefix("model."): weight.clone()}
    save_file(stored, folder / "model.safetensors")
    edit_weights(plain, lambda _: decoded)
    edit_json(folder / "config.json", expert_dtype="fp4", quantization_config=FP8)
    codings = ModelFolder(folder).codings(read_graph(str(folder)).tensor_shapes())
    assert codings["model.layers.1.ffn.experts.3.w2.weight"].bits == 4
    assert codings["model.layers.1.attn.wo_a.weight"].e4m3
    assert_near_its_decoded_form(folder, plain)


@pytest.mark.parametrize("form", ["fp8", "NVFP4"])
def test_a_quantised_kv_b_proj(tmp_path, form):
    """FP8's blocks straddle the heads, as in GLM 5."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32}
    sizes |= {"q_lora_rank": 32, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "head_dim": 16}
    plain = save_tiny(tmp_path / "plain", "deepseek_v3", **LATENT | sizes)
    folder = shutil.copytree(plain, tmp_path / "model")
    if form == "fp8":
        decoded = packers.fp8(folder, weight_block_size=(32, 32))
    else:
        decoded = packers.compressed_fp4(folder, "NVFP4A16")
    assert "model.layers.0.self_attn.kv_b_proj" in decoded
    edit_weights(plain, lambda s: s | {f"{name}.weight": w.detach() for name, w in decoded.items()})
    assert_near_its_decoded_form(folder, plain)


@pytest.mark.parametrize(
    "case",
    [
        "nemotron_h",
        "qwen4_moe, n-grams",
        *(pytest.param(case, marks=pytest.mark.slow) for case in OTHER_FAMILIES),
    ],
)
def test_a_family_in_fp8_with_nvfp4_mlps(tmp_path, case):
    """As NVIDIA publishes them. Matrices that are multiplied together may differ in type."""
    sizes = {"hidden_size": 96, "intermediate_size": 48, "moe_intermediate_size": 48}
    settings = CASES[case] | sizes
    if "text_config" in settings:
        settings = CASES[case] | {"text_config": CASES[case]["text_config"] | sizes}
    plain = save_tiny(tmp_path / "plain", **settings)
    folder, parts, decoded = shutil.copytree(plain, tmp_path / "model"), {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        is_product = re.search(r"(_proj\w*|\.w[123]|_linear)\.weight$", name)
        if not is_product or weight.ndim != 2 or weight.shape[1] % 16:
            continue
        if re.search("mlp|expert|feed_forward", name):
            codes, steps, values = nvfp4(*weight.shape)
            scale = weight.float().std() / values.std()
            parts |= {name: codes, f"{name}_scale": steps, f"{name}_scale_2": scale}
        else:
            values, scale = (weight * 64).to(E4M3), torch.tensor(1 / 64)
            parts |= {name: values, f"{name}_scale": scale}
        decoded[name] = values.float() * scale
    edit_weights(folder, lambda stored: stored | parts)
    edit_weights(plain, lambda stored: stored | decoded)
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    edit_json(folder / "config.json", quantization_config=settings)
    assert_near_its_decoded_form(folder, plain)


def test_a_text_half_may_hold_the_quantisation_settings(copy):
    """As Kimi K2.5's does."""
    folder = copy("muse_glimmer")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    packers.compressed_tensors(folder, "W4A16", group_size=2)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    text["quantization_config"] = settings
    edit_json(folder / "config.json", quantization_config=None, text_config=text)
    assert tensors_of(folder)["model.layers.1.mlp.up_proj.weight"].form.bits == 4


@pytest.mark.parametrize(
    ("kind", "form", "scales"),
    [
        ("llama4_text", "NVFP4", ()),
        ("llama4_text", "FP8", ()),
        ("qwen3_moe", "NVFP4", (3,)),
        ("qwen3_moe", "NVFP4", (3, 2)),
        ("qwen3_moe", "FP8", (3,)),
    ],
)
def test_modelopts_stacked_experts(tmp_path, kind, form, scales):
    """One scale for the stack, for each expert, or for each one's gate and up."""
    torch.manual_seed(0)
    stored, expected, turned = {}, {}, kind == "llama4_text"
    for matrix, shape in ("gate_up", (3, 32, 32)), ("down", (3, 32, 16)):
        name = f"model.layers.0.mlp.experts.{matrix}_proj"
        scale = 2.0 ** torch.randint(-9, 0, scales if matrix == "gate_up" else scales[:1])
        codes, steps, values = nvfp4(*shape)
        parts = {"": codes, "_weight_scale": steps, "_weight_scale_2": scale}
        if form == "FP8":
            parts = {"": values.to(E4M3), "_weight_scale": scale}
            values = parts[""].float()
        each = scale.view(-1, scale.shape[1] if scale.ndim == 2 else 1, 1)
        expected[name] = values * each.repeat_interleave(32 // each.shape[1], 1)
        for end, part in (parts | {"_input_scale": torch.ones(())}).items():
            stored[name + end] = part.mT.contiguous() if turned and part.ndim == 3 else part
    save_file(stored, tmp_path / "model.safetensors")
    settings = {"quant_method": "modelopt", "quant_algo": form}
    config = {"model_type": kind, "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_serves(tmp_path, one_by_one(expected))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["NVFP4_DEFAULT_CFG", "FP8_DEFAULT_CFG"])
@pytest.mark.parametrize("case", ["llama4", "gpt_oss"])
def test_stacked_experts_as_modelopt_exports_them(tmp_path, case, recipe):
    """Each must be as near its original as the format allows."""
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "head_dim": 16}
    original = tensors_of(plain := save_tiny(tmp_path / "plain", **CASES[case] | sizes))
    packers.export_with_modelopt(folder := shutil.copytree(plain, tmp_path / "model"), recipe)
    experts = {
        name: one for name, one in tensors_of(folder).items() if re.search("experts.*weight", name)
    }
    assert len(experts) == 36
    for name, tensor in experts.items():
        got, exact = all_floats(tensor), all_floats(original[name])
        assert 0 < (got - exact).std() < (0.12 if tensor.form.bits == 4 else 0.04) * exact.std()


def test_an_mlx_export_of_mamba_keeps_its_norms(copy, family):
    """MLX turns the convolutions of every hybrid, but adds 1 only to the norms of Qwen's."""
    folder = copy("granitemoehybrid")
    edit_weights(folder, lambda s: {n: t.mT if "conv1d.weight" in n else t for n, t in s.items()})
    assert ours(folder).equal(ours(family("granitemoehybrid")))


@pytest.mark.parametrize("number", [-1, 12])
def test_an_expert_that_is_not_there_is_named(copy, number):
    def spoil(stored):
        [table] = (tensor for name, tensor in stored.items() if name.endswith("tid2eid"))
        table[300, 2] = number

    edit_weights(folder := copy("deepseek_v4"), spoil)
    with pytest.raises(SetupError, match=r"tid2eid\.weight names an expert beyond the 12"):
        LLM(folder)


def spread_shards(folder):
    """Puts each shard of the first table in a file of its own, as they are published."""
    stored = {n: t.clone() for n, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    files = [{name: stored.pop(name)} for name in list(stored) if f"{TABLE}.shard_" in name]
    for number, own in enumerate([*files, stored], 1):
        save_file(own, folder / f"model-{number:05}-of-{len(files) + 1:05}.safetensors")
    return sorted(folder.glob("model-*"))[:-1]


@pytest.mark.parametrize("form", ["one scale", "a scale for each row", "NVFP4", "mixed"])
def test_an_ngram_table_in_fewer_bits_reads_as_its_decoded_form(tmp_path, form):
    plain = save_tiny(tmp_path / "plain", **CASES[NGRAMS] | {"ple_embed_dim": 96})
    folder, parts, decoded = shutil.copytree(plain, tmp_path / "model"), {}, {}
    for index in range(4):
        name, scale = f"{TABLE}.shard_{index}.weight", torch.tensor([1 / 64]).bfloat16()
        weight = load_file(plain / "model.safetensors")[name].float()
        if form == "NVFP4":
            parts[name], parts[f"{name}_scale"], values = nvfp4(*weight.shape)
            parts[f"{TABLE}.weight_scale_2"] = scale
        elif form == "mixed":
            parts[name] = values = weight.to([torch.float16, torch.float32][index % 2])
            scale = 1
        else:
            if form != "one scale":
                scale = torch.rand(len(weight), 1) / 64 + 1 / 64
            parts[name] = values = (weight / scale).to(E4M3)
            parts[f"{TABLE}.weight_scale" if form == "one scale" else f"{name}_scale"] = scale
        decoded[name] = values.float() * scale
    edit_weights(folder, lambda stored: stored | parts)
    edit_weights(plain, lambda stored: stored | decoded)
    assert ours(folder).equal(ours(plain))


def test_a_table_needs_its_files_only_until_the_model_has_started(copy, family):
    files = spread_shards(folder := copy(NGRAMS))
    llm = LLM(folder)
    for file in files:
        file.unlink()
    got, expected = (run(one, ids(40), seed=0, logprobs=1) for one in (llm, LLM(family(NGRAMS))))
    assert got.outputs == expected.outputs


def test_every_shard_counts_in_the_fingerprint(copy):
    files = spread_shards(folder := copy(NGRAMS))
    digests = [WeightsHash(tensors_of(folder)).result()]
    for file in files:
        save_file({name: tensor * 2 for name, tensor in load_file(file).items()}, file)
        digests.append(WeightsHash(tensors_of(folder)).result())
    assert all(one != other for one, other in itertools.combinations(digests, 2))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ngram_embedding.shard_2.weight", lambda t: t[:, 1:], r"shard_2.weight has the shape"),
        ("ngram_embedding.shard_3.weight", lambda t: t[1:], r"ngram_embedding.weight has the sh"),
        ("ngram_embedding.shard_1.weight", lambda t: t.long(), "shard_1.weight is stored as I64"),
        ("ngram_embedding.shard_1.weight", lambda t: t.to(E4M3), "lack .*shard_1.weight_scale"),
        ("layer_multipliers", lambda t: t + 2, "layer_multipliers is not what the config"),
        ("ngram_heads_vocab_sizes", lambda t: t.flip(0), "vocab_sizes is not what the config"),
        ("ngram_heads_offsets", lambda t: t.flip(0), "offsets is not what the config"),
    ],
)
@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
def test_a_table_that_would_be_misread_is_named(copy, name, change, message, prefix):
    def edit(stored):
        own = f"model.layers.2.ple.ple_embedding.{name}"
        stored[own] = change(stored[own])
        return {name.replace("model.", prefix): tensor for name, tensor in stored.items()}

    edit_weights(folder := copy(NGRAMS), edit)
    with pytest.raises(SetupError, match=message):
        tensors_of(folder)


def test_a_table_whose_rows_are_not_contiguous_is_refused(copy):
    stored = load_file((folder := copy("gemma4, shared KV")) / "model.safetensors")
    name = "model.embed_tokens_per_layer.weight"
    torch.save(stored | {name: stored[name].T.contiguous().T}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(SetupError, match="rows are not contiguous"):
        tensors_of(folder)
