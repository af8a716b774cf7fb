"""A checkpoint's tensors under GGUF's names, and in the layouts of llama.cpp's converter."""

import functools
import re

import gguf
import numpy as np

# The `gguf` package gives the names. It lacks these architectures, but knows their relatives.
_RELATIVES = {
    "qwen4exp": ["qwen35moe"],
    "deepseek32": ["glm-dsa"],
    "deepseek4": [],
    "glm5-next": ["glm-dsa", "kimi-linear"],
    "lfm3": ["llama", "lfm2", "afmoe"],
    "muse-glimmer": ["gemma3", "afmoe"],
}
# And these names, each after its layer's prefix.
_NEWER = {
    r"(?:model\.)?hyper_connection_mixer\.(?:hc|input_mix_weight)_(\w+)": r"output_hc_\1",
    r"attn_hyper_connection\.\w*(norm|down|up|inject)\w*": r"hc_attn_\1",
    r"mlp_hyper_connection\.\w*(norm|down|up|inject)\w*": r"hc_ffn_\1",
    r"ple\.(\w+?)(_proj)?": r"ple_\1",
    r"self_attn\.indexer\.([qk])_(?:layer(norm)|(proj))": r"indexer.\1_\2\3",
    r"self_attn\.indexer\.index_kpool_compress_(\w+)": r"indexer_compressor_\1",
    "model.embedding_norm": "output_norm",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    r"hc_head_(\w+)": r"output_hc_\1",
    r"(hc_\w+|attn_norm|ffn_norm)": r"\1",
    "embed": "token_embd",
    "head": "output",
    "norm": "output_norm",
    r"attn\.attn_sink": "attn_sinks",
    r"attn\.w(q_a|q_b|kv)": r"attn_\1",
    r"attn\.(q|kv)_norm": r"attn_\1_a_norm",
    r"attn\.wo_(\w)": r"attn_output_\1",
    r"(?:attn\.)?(attn|indexer)\.compressor\.w?(\w+)": r"\1_compressor_\2",
    r"attn\.indexer\.wq_b": "indexer.attn_q_b",
    r"attn\.indexer\.weights_proj": "indexer.proj",
    r"ffn\.gate": "ffn_gate_inp",
    r"ffn\.gate\.tid2eid": "ffn_gate_tid2eid",
    r"ffn\.gate\.e_score_correction": "exp_probs_b",
    **{
        rf"ffn\.{module}\.{ours}": f"ffn_{theirs}_{ending}"
        for module, ending in {"experts": "exps", "shared_experts": "shexp"}.items()
        for ours, theirs in {"w1": "gate", "w2": "down", "w3": "up"}.items()
    },
}
# What the converter does to a name before it looks for it.
_RESPELT = {
    r"language_model\.": "",
    r"(sinks|attn_sink|layer_scalar|tid2eid)$": r"\1.weight",
    r"(hc_\w+_(fn|base|scale)|ape|compress_gate)$": r"\1.weight",
    "dt_bias$": "dt_proj.bias",
    r"(correction_bias|(?<=ffn\.gate\.)bias)$": "correction.bias",
    r"gate\.correction": "gate.e_score_correction",
    "expert_bias$": "expert_bias.bias",
    r"backbone(\.layers\.\d+)\.mixer\.experts": r"model\1.mlp.experts",
    r"router\.scale$": "router.proj.scale",
    r"router\.per_expert_scale$": "experts.down_proj.scale",
}
_INTERLEAVED = "llama", "smollm3", "granite", "mistral3", "muse", "nemotron"
_PLUS_ONE = {
    "gemma2 gemma3 qwen3next qwen35 qwen35moe": r"norm\.weight",
    "qwen4exp": r"norm(_\w+)?\.weight",
    "muse-glimmer": r"layernorm\.weight",
}


def converted(kind, config, originals):
    """The tensors, and for each its name before it got GGUF's."""
    tensors, origins, experts = {}, {}, {}
    for original, tensor in originals.items():
        if re.search(r"vis(ual|ion)|ple_embedding", original):
            continue
        for pattern, spelling in _RESPELT.items():
            original = re.sub(pattern, spelling, original)
        x = tensor.int().numpy() if "tid2eid" in original else tensor.float().numpy()
        for name, weights in _laid_out(kind, config, original, x).items():
            if expert := re.fullmatch(r"(.*\.experts)\.(\d+)(.*)", name):
                name = re.sub(r"^model\.(?=.*\.w\d)", "", expert[1] + expert[3])
                name = name.replace("block_sparse_moe", "feed_forward")
                (own := experts.setdefault(name, {}))[int(expert[2])] = weights
                weights = np.stack([own[index] for index in sorted(own)])
            stored = _stored_name(kind, name)
            tensors[stored], origins[stored] = weights, name
    if shards := [originals[name].float() for name in sorted(originals) if ".shard_" in name]:
        tensors["per_layer_token_embd.weight"] = np.vstack(shards)
    return tensors | _made_up(kind, config), origins


def interleaving(kind, config, name, rows):
    if kind.startswith(_INTERLEAVED) and kind != "llama4" and re.search("[qk]_proj", name):
        row, size = np.arange(rows), config["head_dim"]
        return row - row % size + row % size // 2 + row % 2 * size // 2
    return None


@functools.cache
def _names(kind):
    architecture = next(one for one, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    return gguf.get_tensor_name_map(architecture, 64)


def _stored_name(kind, name):
    layer, module, suffix = re.fullmatch(r"(?:.*layers\.(\d+)\.)?(.*)(\.\w+)", name).groups()
    for pattern, word in _NEWER.items() if kind in _RELATIVES else ():
        if match := re.fullmatch(pattern, module):
            return (f"blk.{layer}." if layer else "") + match.expand(word) + suffix
    known = (_names(one).get_name(name, [suffix]) for one in _RELATIVES.get(kind, [kind]))
    return next(filter(None, known))


def _made_up(kind, config):
    """Tensors that stand for settings."""
    rope, tensors = config.get("rope_parameters", {}), {}
    for length in "long", "short":
        if factors := rope.get(f"{length}_factor"):
            tensors[f"rope_factors_{length}"] = factors
    if (full := rope.get("full_attention", {})).get("rope_type") == "proportional":
        pairs = full_layers(config)["head_dim"] // 2
        turned = int(pairs * full["partial_rotary_factor"])
        tensors["rope_freqs"] = [1] * turned + [1e30] * (pairs - turned)
    for layer in range(config["num_hidden_layers"]) if kind == "muse-glimmer" else ():
        for part, factor in ("q", config["qk_scale_factor"]), ("k", 1):
            tensors[f"blk.{layer}.attn_{part}_norm"] = [factor] * config["head_dim"]
    return {f"{name}.weight": np.float32(values) for name, values in tensors.items()}


def full_layers(config):
    """The config, as the layers with no window have it."""
    return config | next(iter(config.get("per_layer_config", {}).values()), {})


def _laid_out(kind, config, name, x):
    if (rows := interleaving(kind, config, name, len(x))) is not None:
        return {name: x[rows]}
    x = -np.exp(x) if "A_log" in name else x
    if "linear_attn" in name:
        return _delta_net(kind, config, name, x)
    if any(kind in kinds.split() and re.search(end, name) for kinds, end in _PLUS_ONE.items()):
        return {name: x + 1}
    if re.search(r"\.c_\w+\.weight", name):
        return {name: x.T}
    if "index_qk_proj" in name:
        parts = np.split(x, [-config["indexer_head_dim"]])
        return {name.replace("index_qk", y): own for y, own in zip("qk", parts, strict=True)}
    if "kv_b_proj" in name and not config["whole_latents"]:
        heads = x.reshape(config["num_attention_heads"], -1, x.shape[1])
        keys, values = np.split(heads, [config["qk_nope_head_dim"]], 1)
        return {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
    if re.search(r"(mamba|mixer)\.(A_log|D|norm)", name):
        groups = config.get("n_groups", config.get("mamba_n_groups"))
        return {name: x.reshape(groups, -1) if "norm" in name else x[:, None]}
    if re.search(r"conv(1d)?\.weight", name):
        return {name: x[None] if "self_attn" in name else x[:, 0]}
    return _feed_forward(kind, config, name, x)


def _feed_forward(kind, config, name, x):
    if granite := re.fullmatch(r"(.*)\.(shared_mlp|\w+_moe)\.(in|out)put_linear\.weight", name):
        shared = "mlp.shared_expert" if config["num_local_experts"] else "mlp"
        module = f"{granite[1]}.{shared if granite[2] == 'shared_mlp' else 'mlp.experts'}"
        matrix, suffix = "gate_up" if granite[3] == "in" else "down", "weight"
    elif stacked := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?", name):
        module, matrix, suffix = stacked[1], stacked[2], "bias" if stacked[3] else "weight"
        x = x.mT if kind in ("gpt-oss", "llama4") and not stacked[3] else x
    else:
        return {name: x[0] if "expert_gate" in name else x}
    if matrix == "down" or kind == "gemma4":
        return {f"{module}.{matrix}_proj.{suffix}": x}
    gate, up = (x[:, ::2], x[:, 1::2]) if kind == "gpt-oss" else np.split(x, 2, -2)
    return {f"{module}.gate_proj.{suffix}": gate, f"{module}.up_proj.{suffix}": up}


def _delta_net(kind, config, name, x):
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key_dim, dim = config["linear_key_head_dim"], config["linear_value_head_dim"]
    if "qkvz" in name:
        ends = np.cumsum([key_dim, key_dim, heads // keys * dim])
        *qkv, z = (np.vstack(one) for one in np.split(np.stack(np.split(x, keys)), ends, 1))
        return {name.replace("qkvz", "qkv"): np.vstack(qkv), name.replace("qkvz", "z"): z}
    x = x.squeeze()
    if kind != "qwen3next" and "norm" not in name:
        x = x.T if "out_proj" in name else x
        shared, values = np.split(x, [2 * keys * key_dim if re.search("qkv|conv", name) else 0])
        each = np.split(values, heads)
        x = np.concatenate(
            [shared, *(h for i in range(heads // keys) for h in each[i :: heads // keys])]
        )
        x = x.T if "out_proj" in name else x
    return {name: x}
