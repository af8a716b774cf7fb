"""Tiny random draft heads under their published names, and their references in transformers.

A reference takes a text and draft tokens. It gives a row of logits for each token but the first.
"""

import functools
import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel
from transformers.models.llama import modeling_llama as llama

from support import SHAPE, auto_class, save_tiny
from support.families import CASES

HIDDEN = SHAPE["hidden_size"]
_ONE_LAYER = {
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "mlp_layer_types": ["sparse"],
    "index_topk_pattern": "F",
    "ple_layer_ids": [],
    "compress_ratios": [0],
    "num_hash_layers": 0,
}


def load(folder, dtype):
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )


def _random(**shapes):
    torch.manual_seed(1)
    return {
        f"{name}.weight": (
            torch.randn(shape) * shape[1] ** -0.5 if shape[1:] else torch.rand(shape) + 0.5
        ).bfloat16()
        for name, shape in shapes.items()
    }


def _norm(x, weight):
    normed = x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return normed.to(x.dtype) * weight


def _chained(step, states, tokens, drafted):
    """`step` gives the logits and the head's own states, from all rows' tokens and states."""
    for count in range(len(drafted) + 1):
        logits, own = step(torch.tensor([tokens[1:] + drafted[:count]]), states)
        states = torch.cat([states, own[:, -1:]], 1)
    return logits[0].float()


def _inputs_of(modules, run):
    """What each of the modules reads during a call, and the call's result."""
    seen = {}
    hooks = [
        module.register_forward_pre_hook(lambda module, inputs: seen.update({module: inputs[0]}))
        for module in modules
    ]
    result = run()
    for hook in hooks:
        hook.remove()
    return [seen[module] for module in modules], result


def save_mtp(folder, original, case):
    """A copy of `save_tiny(**case)`, with an MTP layer. `block` has that as a model of its own."""
    settings = case.get("text_config", case)
    kind, layers = case["kind"], settings.get("num_hidden_layers", 2)
    one = settings | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    one |= {name: value for name, value in _ONE_LAYER.items() if name in settings}
    if "layer_types" in settings:
        one["layer_types"] = [next(x for x in settings["layer_types"] if "linear" not in x)]
    if kind == "glm4_moe_lite":
        one["mlp_layer_types"] = ["sparse"]
    if kind == "nemotron_h":
        one = settings | {"layers_block_type": ["full_attention", "moe"]}
        one.pop("hybrid_override_pattern", None)
    shutil.copytree(original, folder, dirs_exist_ok=True)
    sizes = one.get("hidden_size", HIDDEN), one.get("hc_count", 4)
    one = case | {"text_config": one} if "text_config" in case else one
    block = load_file(save_tiny(folder / "block", **one) / "model.safetensors")
    if kind.startswith("qwen"):
        block = {name.replace("language_model.", ""): one for name, one in block.items()}
    own = _mtp_tensors(kind, layers, block, *sizes)
    save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    count = "mtp_num_hidden_layers" if kind.startswith("qwen") else "num_nextn_predict_layers"
    config.get("text_config", config)[count] = 1
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _mtp_tensors(kind, layers, block, hidden, streams):
    def moved(pattern, to):
        found = ((re.search(pattern, name), tensor) for name, tensor in block.items())
        return {to + match.string[match.end() :]: tensor for match, tensor in found if match}

    def extras(start, **shapes):
        return {start + name: tensor for name, tensor in _random(**shapes).items()}

    row, square, wide = (hidden,), (hidden, hidden), (hidden, 2 * hidden)
    if kind.startswith("qwen4"):
        own = extras("mtp.", pre_fc_norm_embedding=row, pre_fc_norm_hidden=(streams * hidden,))
        own |= extras("mtp.", fc_embedding=square, fc_hidden=square)
        return own | moved(r"^model\.(?=layers|hyper)", "mtp.")
    if kind.startswith("qwen3"):
        own = extras("mtp.", pre_fc_norm_embedding=row, pre_fc_norm_hidden=row, fc=wide)
        return own | moved(r"^model\.(?=layers|norm)", "mtp.")
    if kind == "deepseek_v4":
        own = extras("mtp.0.", enorm=row, hnorm=row, e_proj=square, h_proj=square)
        own |= moved(r"hc_head(\.hc)?_", "mtp.0.hc_head_") | moved(r"layers\.0\.", "mtp.0.")
        return own | moved(r"^(model\.)?norm\.", "mtp.0.norm.")
    if kind == "nemotron_h":
        own = extras("mtp.layers.0.", enorm=row, hnorm=row, eh_proj=wide)
        own |= moved(r"norm_f\.", "mtp.layers.1.final_layernorm.")
        return own | moved(r"layers\.", "mtp.layers.")
    start = f"model.{'language_model.' * (kind == 'glm5_next')}layers.{layers}."
    own = extras(start, enorm=row, hnorm=row, eh_proj=wide) | moved(r"layers\.0\.(?!hc_)", start)
    own |= moved(r"(^|language_)model\.norm\.", f"{start}shared_head.norm.")
    own |= moved(r"lm_head\.", f"{start}shared_head.head.")
    return own | moved(r"embed_tokens\.", f"{start}embed_tokens.")


def mtp_reference(folder, dtype):
    target = load(folder, dtype)
    decoder, kind = target.get_decoder(), target.config.model_type
    has_parts_only = kind in ("deepseek_v4", "glm5_next", "nemotron_h")
    step = _mtp_from_parts(folder, target) if has_parts_only else _mtp_model(folder, target)
    mixer = "hc_head" if kind == "deepseek_v4" else "hyper_connection_mixer"
    reader = getattr(decoder, mixer, target.lm_head)

    def reference(tokens, drafted):
        [states], _ = _inputs_of([reader], lambda: target(torch.tensor([tokens[:-1]])))
        return _chained(step, states, tokens, drafted)

    return reference


def _mtp_model(folder, target):
    config, block = target.config, transformers.AutoConfig.from_pretrained(folder / "block")
    config.num_mtp_layers = 1
    for name in "layer_types", "mlp_layer_types":
        setattr(config, f"mtp_{name}", getattr(block, name, None))
    target._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"layers\.{config.num_hidden_layers}"]
    decoder = target.get_decoder()
    layers = decoder.layers  # It takes the last one's classes, so that must have attention.
    decoder.layers = torch.nn.ModuleList(one for one in layers if hasattr(one, "self_attn"))
    model, decoder.layers = MtpModel.from_pretrained(target), layers
    if config.model_type == "glm_moe_dsa":  # Its layer also gives the indexer's choice.
        model.layers[0].mtp_block.register_forward_hook(lambda _, inputs, results: results[0])
    reader = getattr(model.layers[0], "hyper_connection_mixer", target.lm_head)

    def step(tokens, states):
        positions = torch.arange(1, tokens.shape[1] + 1)[None]
        run = functools.partial(model.forward_layer, 0, states, positions, None, tokens)
        [own], logits = _inputs_of([reader], lambda: target.lm_head(run()))
        return logits, own

    return step


class _OneStream(torch.nn.Module):
    """In place of a hyper-connection, it keeps all streams equal to a plain residual."""

    def forward(self, streams):
        count = streams.shape[2]
        mix = torch.eye(count).expand(*streams.shape[:2], count, count)
        return torch.ones(streams.shape[:3]), mix, streams[:, :, 0]


def _mtp_from_parts(folder, target):
    """transformers has these layers, but does not join them for MTP. This follows vLLM."""
    stored = load_file(folder / "model.safetensors").items()
    own = {name.split(".")[-2]: tensor.to(target.dtype) for name, tensor in stored if "." in name}
    block = load(folder / "block", target.dtype).get_decoder()
    first, fused = block.layers[0], []
    if target.config.model_type == "glm5_next":
        first.attn_hc = first.ffn_hc = _OneStream()
    first.register_forward_pre_hook(lambda _, inputs: (fused.pop(),) if fused else None)
    has_streams = "h_proj" in own
    reader = block.hc_head if has_streams else target.lm_head

    def step(tokens, states):
        x = _norm(target.get_input_embeddings()(tokens), own["enorm"])
        states = _norm(states, own["hnorm"])
        if has_streams:
            fused.append(states @ own["h_proj"].T + (x @ own["e_proj"].T)[:, :, None])
        else:
            x = torch.cat([x, states], -1) @ own["eh_proj"].T
        [after], logits = _inputs_of([reader], lambda: target.lm_head(block(inputs_embeds=x)[0]))
        return logits, after

    return step


def save_assistant(folder, case, **settings):
    """For a case of Gemma 4."""
    text = CASES[case] | {
        "hidden_size": 40,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "use_double_wide_mlp": False,
    }
    text["model_type"] = text.pop("kind")
    kind = text["model_type"].replace("text", "assistant")
    return save_tiny(folder, kind, text_config=text, backbone_hidden_size=HIDDEN, **settings)


def assistant_reference(folder, head, dtype):
    """It gives only the last row, since each has a cache of its own length."""
    target, assistant = load(folder, dtype), load(head, dtype)
    window = target.config.sliding_window
    run = functools.cache(
        lambda tokens: target.model(torch.tensor([tokens]), return_shared_kv_states=True)
    )

    def reference(text, length, drafted):
        seen, last = run(tuple(text)), length - 1
        starts = {"full_attention": 0, "sliding_attention": max(last - window, 0)}
        kv = {k: [x[:, :, at:last] for x in seen.shared_kv_states[k]] for k, at in starts.items()}
        state, position = seen.last_hidden_state[:, last - 1 : last], torch.tensor([[last]])
        for token in text[last], *drafted:
            x = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], -1)
            result = assistant(inputs_embeds=x, position_ids=position, shared_kv_states=kv)
            state = result.last_hidden_state
        return result.logits[0, 0].float()

    return reference


def save_eagle3(folder, speculators, **settings):
    """In the speculators project's format, or in that of EAGLE's authors. It has no tokenizer."""
    layer = SHAPE | {"model_type": "llama", "num_hidden_layers": 1, "rope_theta": 700.0}
    config = {"draft_vocab_size": 200} | settings
    if speculators:
        config |= {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
    else:
        config |= layer | {"architectures": ["LlamaForCausalLM"]}
    parts = _eagle3_layer(layer).state_dict().items()
    start, row = "layers.0." if speculators else "midlayer.", (HIDDEN,)
    shapes = {start + name.removesuffix(".weight"): tensor.shape for name, tensor in parts}
    shapes |= {f"{start}hidden_norm": row, "norm": row, "fc": (HIDDEN, 3 * HIDDEN)}
    shapes |= {"lm_head": (200, HIDDEN)}
    shapes |= {"embed_tokens": (301, HIDDEN)} if speculators else {}
    shapes |= {"input_norm": (3 * HIDDEN,)} if settings.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{index}": row for index in range(3) if settings.get("fc_norm")}
    tensors = _random(**shapes)
    ids = torch.randperm(301)[:200].sort().values
    tensors |= {"d2t": ids - torch.arange(200), "t2d": torch.isin(torch.arange(301), ids)}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if speculators:
        save_file(tensors, folder / "model.safetensors")
    else:
        torch.save(tensors, folder / "pytorch_model.bin")
    return folder


def _eagle3_layer(settings):
    config = transformers.LlamaConfig(**settings, attn_implementation="sdpa")
    layer = llama.LlamaDecoderLayer(config, 0)
    for name in "q_proj", "k_proj", "v_proj":
        outputs = getattr(layer.self_attn, name).out_features
        setattr(layer.self_attn, name, torch.nn.Linear(2 * HIDDEN, outputs, bias=False))
    return layer


def eagle3_reference(folder, head, layers, dtype):
    """It reads the inputs of these `layers`. A token outside its vocabulary has NaN."""
    target, config = load(folder, dtype), json.loads((head / "config.json").read_text())
    settings, file = config.get("transformer_layer_config", config), head / "model.safetensors"
    stored = load_file(file) if file.exists() else torch.load(head / "pytorch_model.bin")
    ids = torch.arange(200) + stored["d2t"]
    stored = {re.sub(r"midlayer\.|layers\.0\.", "", n): t.to(dtype) for n, t in stored.items()}
    own = {name.removesuffix(".weight"): tensor for name, tensor in stored.items()}
    layer = _eagle3_layer(settings).to(dtype)
    layer.load_state_dict({name: stored[name] for name in layer.state_dict()})
    rotary = llama.LlamaRotaryEmbedding(layer.self_attn.config)
    table = target.get_input_embeddings().weight
    table = own["embed_tokens"] if config.get("embed_requires_grad") else table

    def step(tokens, x):
        normed = _norm(x, own["hidden_norm"])
        both = torch.cat([layer.input_layernorm(table[tokens]), normed], -1)
        x = normed if config.get("norm_before_residual") else x
        x = x + layer.self_attn(both, rotary(x, torch.arange(x.shape[1])[None]), None)[0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits, normed = x.new_full((*tokens.shape, 301), torch.nan), _norm(x, own["norm"])
        logits[..., ids] = normed @ own["lm_head"].T
        return logits, normed if config.get("norm_output") else x

    def reference(tokens, drafted):
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        states = [states[index] for index in layers]
        if config.get("fc_norm"):
            states = [_norm(x, own[f"fc_norm.{index}"]) for index, x in enumerate(states)]
        x = torch.cat(states, -1)
        x = _norm(x, own["input_norm"]) if config.get("norm_before_fc") else x
        return _chained(step, x @ own["fc"].T, tokens, drafted)

    return reference
