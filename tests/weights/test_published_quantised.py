"""Quantised checkpoints, against the libraries that write them."""

import itertools
import json
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from support import SMOL, edit_json, ids, packers, run, save_tiny
from support.gguf_files import logprobs
from support.panels import held_by_the_kernels
from support.published import assert_held_on_torch, assert_serves, edit_weights, shapes_of
from support.same_bits import bits

from tokenmill import LLM, SamplingParams, SetupError
from tokenmill.bench import accuracy
from tokenmill.options import Options
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.coding import NVFP4
from tokenmill.weights.folder import ModelFolder
from tokenmill.weights.hub import Repository
from tokenmill.weights.quantised import tensor as quantised
from tokenmill.weights.safetensors import read_tensors
from tokenmill.weights.tensor import all_floats

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 32}
MIXTURE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
DOWN = "model.layers.1.mlp.down_proj"


def case(name, width, packer, *marks, **settings):
    return pytest.param(partial(packer, **settings), width, id=name, marks=marks)


ct, slow = packers.compressed_tensors, pytest.mark.slow
MAIN = [
    case("awq", 4, packers.in_words, method="awq", group=64),
    case("gptq", 4, packers.in_words, method="gptq", group=128),  # A last group is short.
    case("gptq, act-order", 4, packers.in_words, method="gptq", act_order=True),
    case("fp8, blocks", 8, packers.fp8, weight_block_size=(32, 64)),
    case("W8A8", 8, ct, preset="W8A8"),
    case("W4A16", 4, ct, preset="W4A16", group_size=64),
    case("MXFP4", 4, packers.compressed_fp4, preset="MXFP4A16"),
    case("AutoAWQ", 4, packers.awq, slow, group=32),
    case("GPTQModel", 4, packers.gptq, slow, bits=4, group_size=64),
]
OTHERS = [
    case("fp8, whole", 8, packers.fp8, weight_block_size=None),
    case("fp8, exponents", 8, packers.fp8, weight_block_size=(64, 64), scale_fmt="ue8m0"),
    case("W4A16, zeros", 4, ct, preset="W4A16_ASYM", group_size=16),
    case("W4A16, short groups", None, ct, preset="W4A16", group_size=8),
    case("W8A16, zeros", 8, ct, preset="W8A16", symmetric=False, group_size=32),
    case("W8A8, zeros", 8, ct, preset="W8A8", symmetric=False),
    case("W8A8, whole", 8, ct, preset="W8A8", strategy="tensor", symmetric=False),
    case("FP8", 8, ct, preset="FP8"),
    case("FP8_DYNAMIC", 8, ct, preset="FP8_DYNAMIC"),
    case("FP8_BLOCK", 8, ct, preset="FP8_BLOCK"),  # The last blocks are short.
    case("GPTQModel, v2", 4, packers.gptq, slow, bits=4, group_size=16, format="gptq_v2"),
    case("GPTQModel, rows", 8, packers.gptq, slow, bits=8, group_size=-1),
    case("GPTQModel, act-order", 4, packers.gptq, slow, bits=4, group_size=32, desc_act=True),
]


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr(quantised, "_SLICE_WEIGHTS", 128 * 56)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {
        "dense": save_tiny(tmp_path_factory.mktemp("dense"), "qwen2", **SIZES),
        "experts": save_tiny(tmp_path_factory.mktemp("moe"), "qwen3_moe", **SIZES | MIXTURE),
    }


@pytest.fixture
def folder(originals, tmp_path, request):
    return shutil.copytree(originals[getattr(request, "param", "dense")], tmp_path / "model")


def packed(folder, pack):
    """All of its weights as the library decodes them, and the names of the quantised ones."""
    weights = load_file(folder / "model.safetensors")
    weights = {name: weight.clone() for name, weight in weights.items()}
    decoded = {n if n in weights else f"{n}.weight": w.detach() for n, w in pack(folder).items()}
    return weights | decoded, decoded.keys()


@pytest.mark.parametrize("folder", ["experts"], indirect=True)
@pytest.mark.parametrize(("pack", "width"), MAIN + OTHERS)
def test_matrices_decode_as_their_library_does(folder, pack, width):
    expected, names = packed(folder, pack)
    tensors = assert_serves(folder, expected)
    codings = ModelFolder(folder).codings(shapes_of(expected))
    assert {name: c.bits for name, c in codings.items()} == (
        dict.fromkeys(names, width) if width else {}
    )
    for name, coding in codings.items():
        assert tensors[name].coding == coding
        coded = np.vstack([codes.floats(coding) for _, codes in tensors[name].codes()])
        assert np.array_equal(coded, all_floats(tensors[name]))
        if not coding.ordered:
            # They take a zero point off after scaling, which may move the last bit.
            slack = abs(coded).max() * 2**-22 if coding.offset_steps.bits else 0
            assert abs(held_by_the_kernels(tensors[name]) - coded).max() <= slack


@pytest.mark.parametrize("folder", [pytest.param("dense", marks=slow), "experts"], indirect=True)
@pytest.mark.parametrize(("pack", "width"), MAIN)
def test_a_model_is_near_its_decoded_form_and_has_the_same_bits(folder, tmp_path, pack, width):
    assert_runs(folder, shutil.copytree(folder, tmp_path / "plain"), pack, width)


def assert_held_exactly(tensors, names):
    for name in names:
        assert np.array_equal(held_by_the_kernels(tensors[name]), all_floats(tensors[name]))


@pytest.mark.parametrize("folder", ["experts"], indirect=True)
@pytest.mark.parametrize("preset", ["NVFP4", "NVFP4A16"])
def test_nvfp4_of_compressed_tensors(folder, preset):
    """The library divides by the matrix's scale, and we multiply by its reciprocal."""
    expected, names = packed(folder, partial(packers.compressed_fp4, preset=preset))
    tensors = ModelFolder(folder).tensors(shapes_of(expected))
    assert_held_exactly(tensors, names)
    for name in names:
        assert tensors[name].coding == NVFP4
        np.testing.assert_allclose(all_floats(tensors[name]), expected[name], rtol=2**-22)


@pytest.mark.parametrize("folder", ["experts"], indirect=True)
@pytest.mark.parametrize("alone", [False, True])
def test_modelopts_forms_in_one_model(folder, alone, online):
    expected, names = packed(folder, partial(packers.as_modelopt, alone=alone))
    with online(folder):
        tensors = assert_serves("some/model", expected)
    assert_held_exactly(tensors, names)
    assert {tensors[name].coding.bits for name in names} == {4, 8}


@pytest.mark.parametrize("folder", ["experts"], indirect=True)
def test_a_model_of_modelopt_runs(folder, tmp_path):
    plain = shutil.copytree(folder, tmp_path / "plain")
    assert_runs(folder, plain, partial(packers.as_modelopt, alone=True), 4)


@slow
@pytest.mark.parametrize(
    "recipe",
    ["NVFP4_DEFAULT", "FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_2D_BLOCKWISE_WEIGHT_ONLY"],
)
def test_what_modelopt_exports_decodes_as_it_does(tmp_path, recipe):
    sizes = SIZES | MIXTURE | {"moe_intermediate_size": 256, "num_key_value_heads": 4}
    folder = save_tiny(tmp_path, "qwen3_moe", **sizes)
    expected, names = packed(folder, partial(packers.modelopt, recipe=f"{recipe}_CFG"))
    assert any("experts" in name for name in names)
    assert_held_exactly(assert_serves(folder, expected), names)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("weight_global_scale", None, "lack the tensor .*down_proj.weight_global_scale"),
        ("weight_global_scale", lambda t: t * 0, "down_proj.weight has a scale that is not pos"),
        ("weight_global_scale", lambda t: t * torch.nan, "down_proj.weight is not finite"),
        ("weight_scale", lambda t: (-t.float()).to(t.dtype), "has a scale that is not positive"),
        ("weight_scale", lambda t: (t.float() * torch.nan).abs().to(t.dtype), "is not finite"),
        ("weight_scale", lambda t: t[:, ::2], r"shape \(128, 6\), not \(128, 12\)"),
        ("pre_quant_scale", lambda _: torch.ones(192), "no use for the tensor .*pre_quant_scale"),
    ],
)
def test_a_wrong_part_of_nvfp4_is_named(folder, part, change, message):
    packers.compressed_fp4(folder, "NVFP4A16")
    assert_change_refused(folder, part, change, message)


def test_a_mended_config_is_not_served_from_the_weight_cache(folder, tmp_path):
    packers.in_words(folder, "gptq")
    before, config = logprobs(folder), json.loads((folder / "config.json").read_text())
    settings = config["quantization_config"] | {"checkpoint_format": "gptq_v2"}
    edit_json(folder / "config.json", quantization_config=settings)
    fresh = logprobs(shutil.copytree(folder, tmp_path / "copy"))
    assert np.array_equal(logprobs(folder), fresh)
    assert not np.array_equal(before, fresh)


def test_gpt_oss_in_mxfp4(tmp_path):
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2, "rope_parameters": None}
    folder = save_tiny(tmp_path / "model", "gpt_oss", **SIZES | experts)
    assert_runs(folder, shutil.copytree(folder, tmp_path / "plain"), packers.mxfp4, 4)


def assert_runs(folder, plain, pack, width):
    weights, _ = packed(folder, pack)
    edit_weights(plain, lambda _: weights)
    expected, got = logprobs(plain), logprobs(folder)
    assert np.median(abs(got - expected)) < 0.03 * expected.std()  # A near tie may swap experts.
    assert np.array_equal(got, expected) == (width is None)
    assert_held_on_torch(folder, plain, slack=1.2)

    prompts = [{"prompt_token_ids": ids(count, count)} for count in (3, 17, 70)]
    params = SamplingParams(max_tokens=6, logprobs=3, seed=0, ignore_eos=True)
    one = LLM(folder, threads=1, enable_prefix_caching=False, speculative="off")
    alone = [one.generate(prompt, params, use_tqdm=False)[0] for prompt in prompts]
    batched = LLM(folder, threads=2, max_num_batched_tokens=23)
    assert bits(batched.generate(prompts, params, use_tqdm=False)) == bits(alone)


def test_a_shard_with_only_codes_is_packed_again_when_it_changes(folder):
    packers.in_words(folder, method="awq")
    rest = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    codes, shard = rest.pop(name := f"{DOWN}.qweight"), folder / "model-2-of-2.safetensors"
    (folder / "model.safetensors").unlink()
    save_file(rest, folder / "model-1-of-2.safetensors")
    save_file({name: codes}, shard)
    before = logprobs(folder)
    save_file({name: ~codes}, shard)
    assert not np.array_equal(logprobs(folder), before)


def test_another_precision_starts_from_the_decoded_weights(folder, tmp_path):
    plain = shutil.copytree(folder, tmp_path / "plain")
    weights, _ = packed(folder, partial(packers.in_words, method="awq"))
    edit_weights(plain, lambda _: weights)
    got, expected = (
        run(LLM(f, quantization="int8"), ids(5), max_tokens=2, logprobs=3, seed=0)
        for f in (folder, plain)
    )
    assert got.outputs == expected.outputs


@pytest.mark.parametrize("folder", ["experts"], indirect=True)
def test_fused_fp8_experts(folder):
    expected, _ = packed(folder, partial(packers.fp8, weight_block_size=(32, 64)))

    def fuse(stored):
        experts = "model.layers.1.mlp.experts"
        for fused, roles in {"gate_up": ["gate", "up"], "down": ["down"]}.items():
            for end in "", "_scale_inv":
                each = [[f"{experts}.{e}.{r}_proj.weight{end}" for r in roles] for e in range(3)]
                each = [torch.cat([stored.pop(name) for name in names]) for names in each]
                stored[f"{experts}.{fused}_proj{end}"] = torch.stack(each)
            stored[f"{experts}.{fused}_proj_activation_scale"] = torch.ones(3)

    edit_weights(folder, fuse)
    assert_serves(folder, expected)


def test_compressed_tensors_in_act_order(folder):
    """The library no longer writes this, so a matrix's inputs are shuffled after it."""
    from compressed_tensors.compressors import pack_to_int32, unpack_from_int32

    expected, _ = packed(folder, partial(ct, preset="W4A16", group_size=32))
    order, name = torch.randperm(192), f"{DOWN}.weight"

    def shuffle(stored):
        codes = unpack_from_int32(stored[f"{name}_packed"], 4, expected[name].shape)
        stored[f"{name}_packed"] = pack_to_int32(codes[:, order], 4)
        stored[f"{name}_g_idx"] = (order // 32).int()

    edit_weights(folder, shuffle)
    assert assert_serves(folder, expected | {name: expected[name][:, order]})[name].coding.ordered


def test_an_embedding_in_act_order(folder, tmp_path):
    from compressed_tensors.compressors import pack_to_int32

    plain, name = shutil.copytree(folder, tmp_path / "plain"), "model.embed_tokens.weight"
    weights, _ = packed(folder, partial(ct, preset="W4A16", group_size=32))
    torch.manual_seed(0)
    codes = torch.randint(-8, 8, weights[name].shape, dtype=torch.int8)
    groups, scales = torch.randperm(128).int() // 32, torch.rand(len(codes), 4).bfloat16() / 32
    parts = {"packed": pack_to_int32(codes, 4), "scale": scales, "g_idx": groups}

    def quantise(stored):
        del stored[name]
        stored |= {f"{name}_{part}": values for part, values in parts.items()}

    edit_weights(folder, quantise)
    edit_weights(plain, lambda _: weights | {name: codes * scales.float()[:, groups]})
    expected = logprobs(plain)
    assert np.median(abs(logprobs(folder) - expected)) < 0.03 * expected.std()


class Hub:
    """Has the weights of a model whose small files are here."""

    def __init__(self, folder):
        self.file = (folder / "model.safetensors").rename(folder.parent / "remote")
        self.folder = folder

    def header(self, name):
        with self.file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        return {key: (e["dtype"], tuple(e["shape"])) for key, e in header.items() if "shape" in e}

    def download(self, names):
        self.file.rename(self.folder / names[0])


def test_the_plan_needs_no_download(folder):
    expected, names = packed(folder, partial(packers.in_words, method="gptq"))
    source = ModelFolder(folder, hub := Hub(folder))
    assert source.codings(shapes_of(expected)).keys() == names
    assert hub.file.exists()
    assert source.tensors(shapes_of(expected)).keys() == expected.keys()


@slow
def test_the_hub_gives_a_header():
    hub = Repository(SMOL)
    tensors = read_tensors(hub.download(["model.safetensors"]) / "model.safetensors")
    assert hub.header("model.safetensors") == {n: (t.dtype, t.shape) for n, t in tensors.items()}


@slow
@pytest.mark.parametrize(
    "pack",
    [
        partial(ct, preset="W4A16", group_size=64),
        partial(ct, preset="W8A8"),
        partial(packers.fp8, weight_block_size=(64, 64)),
    ],
    ids=["W4A16", "W8A8", "fp8"],
)
def test_real_weights_lose_little_in_the_kernels(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(quantised, "_SLICE_WEIGHTS", 1 << 20)
    original = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])
    pack(folder := shutil.copytree(original, tmp_path / "model"))
    texts = accuracy.sequences("prose", Tokenizer(ModelFolder(folder)), None)[:1]

    def scores(model, decoded=False):
        options = Options(model=str(model), device="cpu")
        return list(accuracy.logprobs(accuracy.open_backend(options, 512, decoded=decoded), texts))

    forms = scores(original), scores(folder, decoded=True), scores(folder)
    file, kernels = (accuracy.compare("", *pair).kl for pair in itertools.pairwise(forms))
    print(f"KL: the file {file:.4f}, the kernels {kernels:.4f}")
    assert kernels < 0.006


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"quant_method": "bitsandbytes"},
            "bitsandbytes.* awq, gptq, fp8, compressed-tensors, mxfp4, modelopt$",
        ),
        ({"bits": 4}, "quant_method=None"),
        ("awq", "quantization_config must be an object"),
        ({"quant_method": "awq", "version": "gemv"}, "version='gemv'.* one of gemm$"),
        ({"quant_method": "awq", "group_size": 0}, "group_size=0"),
        ({"quant_method": "gptq", "bits": 3}, "bits=3.* one of 4, 8$"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"bits": 2}}}, "dynamic.*bits=2"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin.* gptq, gptq_v2$"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation='hadamard'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        (compressed(type="float", num_bits=6), "a.weights.num_bits=6"),
        (compressed(type="float", num_bits=4, group_size=64), "group_size=64.* 16, 32$"),
        (compressed(strategy="attn_head"), "attn_head"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ.* nvfp4, "),
        ({"quantization": {"quant_algo": "NVFP4", "group_size": 32}}, "group_size=32"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W8A16"}}},
            "quantized_layers.a.quant_algo='W8A16'",
        ),
        (compressed() | {"format": "marlin-24"}, "marlin-24.* pack-quantized"),
        (compressed() | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_a_scheme_is_refused_from_the_config(folder, settings, message):
    edit_json(folder / "config.json", quantization_config=settings)
    hub = Hub(folder)
    for load in lambda: LLM(folder), lambda: ModelFolder(folder, hub).tensors({}):
        with pytest.raises(SetupError, match=message):
            load()
    assert hub.file.exists()


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("qzeros", None, "lack the tensor .*1.mlp.down_proj.qzeros"),
        (
            "qweight",
            lambda t: t[1:],
            r"down_proj.qweight has the shape \(23, 128\), not \(24, 128\)",
        ),
        ("qweight", lambda t: t.float(), "down_proj.qweight is stored as F32, not I32"),
        ("scales", lambda t: t[::2], r"down_proj.scales has the shape \(3, 128\), not \(6, 128\)"),
        ("scales", lambda t: t * torch.inf, "down_proj.weight is not finite"),
        ("g_idx", lambda t: t - 1, "down_proj names a group with no scale"),
        ("g_idx", lambda t: t.roll(1), "down_proj.weight is in act-order"),
        ("bias", lambda t: t + 1, "no use for the tensor .*down_proj.bias"),
        ("weight", lambda _: torch.ones(128, 192), "down_proj.weight twice"),
    ],
)
def test_a_wrong_part_is_named(folder, part, change, message):
    packers.in_words(folder, "gptq")
    assert_change_refused(folder, part, change, message)


def assert_change_refused(folder, part, change, message):
    def edit(stored):
        old = stored.pop(name := f"{DOWN}.{part}", None)
        return stored | ({name: change(old)} if change else {})

    edit_weights(folder, edit)
    with pytest.raises(SetupError, match=message):
        LLM(folder)


def test_fp8_that_is_not_a_number_is_named(folder):
    def spoil(stored):
        stored[f"{DOWN}.weight"].view(torch.uint8)[5, 7] = 0xFF

    packers.fp8(folder, weight_block_size=None)
    edit_weights(folder, spoil)
    with pytest.raises(SetupError, match=r"down_proj\.weight is not finite"):
        LLM(folder)


PEAK = """
import re, sys
from pathlib import Path
from tokenmill.backends.native.factory import NativeFactory
from tokenmill.options import Options
from tokenmill.bench.runner import read_graph
from tokenmill.weights.source import open_source

def resident(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

source, graph = open_source(sys.argv[1]), read_graph(sys.argv[1])
shapes, before = graph.tensor_shapes(), resident("VmRSS")
options = Options("", threads=1, quantization={"16": "none", "8": "int8", "4": "int4"}[sys.argv[2]])
factory = NativeFactory(options, graph, source.codings(shapes))
factory.open(source.tensors(shapes), 16, 16, list(range(16)))
print(resident("VmHWM") - before - factory.weight_bytes)
"""


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("method", "width"), [(None, 16), (None, 4), ("awq", 16), ("gptq", 8)])
def test_loading_takes_the_packed_model_and_one_layer(tmp_path, method, width):
    """Mapped pages of the file count too."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    save_tiny(tmp_path, num_hidden_layers=1, head_dim=128, **sizes)
    layer = (tmp_path / "model.safetensors").stat().st_size
    if method:
        packers.in_words(tmp_path, method)
    edit_json(tmp_path / "config.json", num_hidden_layers=16)
    edit_weights(
        tmp_path, lambda s: {n.replace(".0.", f".{i}."): s[n].clone() for n in s for i in range(16)}
    )
    beyond = int(subprocess.check_output([sys.executable, "-c", PEAK, tmp_path, str(width)]))
    print(f"{beyond / 1e6:.0f} MB beyond the packed model; a layer has {layer / 1e6:.0f}")
    assert beyond < layer + 32e6  # Slices in flight take the same in a model of any size.
