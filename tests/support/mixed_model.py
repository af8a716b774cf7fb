"""A made-up architecture with every kind of cache: two windows, a state, full and shared attention.

It is Qwen3.5 with windows in some layers, and a last layer that reads the KV of the one before.
"""

from dataclasses import dataclass, replace

import safetensors.torch
import torch
import transformers

from support import edit_json, save_tiny
from support.families import DELTA
from tokenmill.models.decoder import SelfAttention
from tokenmill.models.qwen_hybrid import qwen3_5

WINDOWS = {0: 37, 2: 20}  # By layer. Layer 1 is a delta net.
SOURCE, SHARED = 3, 4
UNREAD = [f"model.layers.{SHARED}.self_attn.{x}.weight" for x in ("k_proj", "v_proj", "k_norm")]


@dataclass(frozen=True)
class SharedAttention:
    plain: SelfAttention

    def forward(self, ops, x, residual):
        op, queries = replace(self.plain.op, key_norm=None), self.plain.inputs[0]
        earlier = [node for node in ops.nodes if getattr(node, "op", None)][-1]
        both = ops.linear(x, replace(queries, outputs=2 * queries.outputs))
        query, gate = (
            both.take([i for i in range(both.width) if i // op.head_dim % 2 == half])
            for half in (0, 1)
        )
        x = ops.shared_attention(op, query, earlier) * gate.sigmoid()
        return ops.linear(x, self.plain.output, residual=residual)


def mixed(config):
    model = qwen3_5(config)
    sublayers = list(model.sublayers)
    for layer, window in WINDOWS.items():
        branch = sublayers[2 * layer]
        body = replace(branch.body, plain=branch.body.plain.changed(window=window))
        sublayers[2 * layer] = replace(branch, body=body)
    branch = sublayers[2 * SHARED]
    sublayers[2 * SHARED] = replace(branch, body=SharedAttention(branch.body.plain))
    return replace(model, sublayers=sublayers)


def save_original(folder):
    kinds = ["full_attention", "linear_attention"] + ["full_attention"] * 3
    return save_tiny(
        folder, "qwen3_5_text", **DELTA | {"num_hidden_layers": 5, "layer_types": kinds}
    )


def save_mixed(folder):
    file = save_original(folder) / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file({k: v for k, v in tensors.items() if k not in UNREAD}, file)
    edit_json(folder / "config.json", model_type="mixed")
    return folder


def in_transformers(original, dtype):
    """The same model, made of transformers' Qwen3.5 by hooks."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        original, dtype=dtype, attn_implementation="eager"
    )
    layers, seen = model.model.layers, {}
    for layer, window in WINDOWS.items():

        def narrow(_, arguments, named, window=window):
            mask = named["attention_mask"]
            behind = torch.ones(mask.shape[-2:], dtype=torch.bool).tril(-window)
            return arguments, named | {"attention_mask": mask.masked_fill(behind, -torch.inf)}

        layers[layer].self_attn.register_forward_pre_hook(narrow, with_kwargs=True)
    for name in "k_norm", "v_proj":
        source, shared = (getattr(layers[at].self_attn, name) for at in (SOURCE, SHARED))
        source.register_forward_hook(lambda *call, name=name: seen.update({name: call[2]}))
        shared.register_forward_hook(lambda *_, name=name: seen[name])
    return model
