"""A file's MTP layer, which llama.cpp calls NextN and keeps in the block after the model's last."""

import re
from dataclasses import replace

from tokenmill.weights.gguf.architectures import Architecture
from tokenmill.weights.gguf.header import GgufHeader
from tokenmill.weights.gguf.metadata import Settings
from tokenmill.weights.gguf.views import Views
from tokenmill.weights.tensor import Shapes, Tensors

_WORDS = {f"model.{word}": word for word in ("enorm", "hnorm", "eh_proj")}
# From names within the block to a whole model's. They apply in turn, and "" passes a tensor over.
_SPELLINGS = {
    r"^(?!nextn\.)": "blk.0.",
    r"^nextn\.(embed_tokens|shared_head_head)\..*": "",
    r"^nextn\.shared_head_": "output_",
    r"^nextn\.hc_head_": "output_hc_",
    r"^nextn\.": "",
}
# Nemotron's attention and experts are two layers, which share the block.
_UNFOLDED = {r"^blk\.0\.post_attention_": "blk.1.attn_", r"^blk\.0\.(?=ffn_|exp_)": "blk.1."}


def mtp_tensors(
    header: GgufHeader, architecture: Architecture, config: Settings, shapes: Shapes
) -> Tensors:
    """Empty if the file has none."""
    block, own = f"blk.{config['num_hidden_layers']}.", {}
    spellings = _SPELLINGS | (_UNFOLDED if config["model_type"] == "nemotron_h" else {})
    for stored in (name for name in header.tensors if name.startswith(block)):
        name = stored.removeprefix(block)
        for pattern, spelling in spellings.items():
            name = re.sub(pattern, spelling, name)
        if name:
            own[name] = header.tensors[stored]
    if not own:
        return {}
    architecture = replace(architecture, words={**architecture.words, **_WORDS})
    views = Views(replace(header, tensors=own), architecture, config | {"unused_layers": []})
    return views.tensors(shapes)
