"""llama.cpp's own converter, for the slow tests. It wants checkpoints as they are published."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

# It knows tokenizers by their hashes, and the tiny one is not among them. transformers would turn
# a config back into its own form. One conversion changes the tables that the next would read.
_SCRIPT = """
import json, multiprocessing, os, sys, transformers
import convert_hf_to_gguf as converter, conversion, conversion.base
conversion.base.AutoConfig = None
transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
conversion.load_all_models()

def convert(kind, folder):
    config = json.load(open(f"{folder}/config.json"))
    name = conversion.base.get_model_architecture(config, conversion.base.ModelType.TEXT)
    model = conversion.get_model_class(name)
    model.no_mtp = "MTP" not in os.environ
    if not issubclass(model, conversion.bert.BertModel):
        model.set_vocab = model._set_vocab_gpt2
    dense = "--sentence-transformers-dense-modules"
    sys.argv[1:] = folder, f"--outfile={folder}/model.gguf", f"--outtype={kind}", dense
    converter.main()
    if "MMPROJ" in os.environ:
        sys.argv[2] = f"--outfile={folder}/mmproj.gguf"
        sys.argv.append("--mmproj")
        converter.main()

for folder in sys.argv[2:]:
    child = multiprocessing.get_context("fork").Process(target=convert, args=(sys.argv[1], folder))
    child.start()
    child.join()
"""
_CLASSES = {"Qwen4MoeForCausalLM": "Qwen4ExpForCausalLM"}  # It knows only the second.
_CLASSES["Gemma4UnifiedForCausalLM"] = "Gemma4UnifiedForConditionalGeneration"
_RUNS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_PATTERN = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
_DEEPSEEK4_NAMES = {
    r"^model\.": "",
    "embed_tokens": "embed",
    r"hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def published_config(folder):
    """The text model's, under the names that its publisher uses where transformers' differ."""
    config = json.loads((folder / "config.json").read_text())
    config |= config.pop("text_config", {})
    config["architectures"] = [_CLASSES.get(name, name) for name in config["architectures"]]
    kind, layers = config["model_type"], config.get("layer_types")
    if kind.startswith("qwen4"):
        config["layer_types"] = [one.replace("indexed", "full") for one in layers]
    elif kind == "granitemoehybrid":
        config["layer_types"] = ["mamba" if "linear" in one else "attention" for one in layers]
    elif kind == "nemotron_h":
        pattern = "".join(map(_PATTERN.get, config.pop("layers_block_type")))
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        if "E" not in pattern:
            for name in "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group":
                del config[name]
    elif kind == "deepseek_v4":
        config["compress_ratios"] = [_RUNS.get(one, 0) for one in layers]
        config["num_hash_layers"] = config["mlp_layer_types"].count("hash_moe")
        config["rope_parameters"] = config["rope_parameters"]["compress"] | {"rope_theta": 1e4}
    elif kind == "glm5_next_text":
        config["mla_use_nope"] = True
        config["linear_attn_config"] = {
            "num_heads": config["linear_num_heads"],
            "head_dim": config["linear_head_dim"],
            "short_conv_kernel_size": config["linear_conv_kernel_dim"],
            "gate_lower_bound": config["linear_lower_bound"],
        }
    return config


def published_tensors(folder):
    tensors = load_file(folder / "model.safetensors")
    for theirs, ours in _DEEPSEEK4_NAMES.items() if "head.weight" in tensors else ():
        tensors = {re.sub(theirs, ours, name): tensor for name, tensor in tensors.items()}
    return tensors


def publish(folder, target):
    """A copy for the converter. DeepSeek V4's experts become MXFP4, and are rounded in `folder`."""
    shutil.copytree(folder, target)
    (target / "config.json").write_text(json.dumps(published_config(folder)))
    tensors, originals = published_tensors(folder), load_file(folder / "model.safetensors")
    for name, original in zip(list(tensors), originals, strict=True):
        if ".ffn.experts." in name:
            sizes = (tensors[name].abs()[..., None] * 16 - _E2M1).abs().argmin(-1)
            originals[original] = (_E2M1[sizes] / 16 * tensors[name].sign()).bfloat16()
            codes = (sizes + 8 * (tensors[name] < 0)).to(torch.uint8)
            tensors[name] = codes[:, ::2] | codes[:, 1::2] << 4
            tensors[name.replace("weight", "scale")] = torch.full_like(codes[:, ::32], 127 - 4)
    save_file(originals, folder / "model.safetensors")
    save_file(tensors, target / "model.safetensors")
    return target


def converter_folder():
    if not (source := os.environ.get("TOKENMILL_TEST_LLAMA_CPP")):
        pytest.skip("TOKENMILL_TEST_LLAMA_CPP names no folder")
    return Path(source).resolve()


def convert(folders, kind="bf16", mtp=False, mmproj=False):
    """Writes model.gguf in each, and mmproj.gguf. All share its imports, which take seconds."""
    command, path = [sys.executable, "-c", _SCRIPT, kind, *folders], str(converter_folder())
    switches = {name: "1" for name, is_on in {"MTP": mtp, "MMPROJ": mmproj}.items() if is_on}
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path} | switches, check=True)
