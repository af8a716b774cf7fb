"""A draft head's tensors. They take the names of a whole model's, with layers counted from 0."""

import re
from collections.abc import Iterable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import SetupError
from tokenmill.weights.safetensors import INTEGERS, STORED_BYTES, Header, PlainTensor
from tokenmill.weights.tensor import Shapes, Tensors

HeadKind = Literal["mtp", "eagle3", "assistant"]
TokenIds = NDArray[np.int64]
_OFFSETS = "d2t"  # From each id of a smaller vocabulary to the target's.
_MTP = r"(?:model\.|language_model\.|backbone\.)*(mtp\.|layers\.{}\.)"
# They apply in turn. A name that becomes empty is passed over.
_SPELLINGS: dict[HeadKind, dict[str, str]] = {
    "mtp": {
        r"^mtp\.0\.norm\.": "norm.",
        r"^mtp\.(\d)": r"layers.\1",
        r"^mtp\.": "",
        r"^layers\.0\.([eh]norm\.|(eh|e|h)_proj\.|hc_head)": r"\1",
        r"^layers\.0\.shared_head\.norm\.": "norm.",
        r"^layers\.\d+\.final_layernorm\.": "norm_f.",
        r"^pre_fc_norm_([eh])\w+": r"\1norm",
        r"^fc_([eh])\w+": r"\1_proj",
        r"^fc\.": "eh_proj.",
        r"^(layers\.0\.)?(embed_tokens|embeddings|emb|shared_head|head|lm_head)\..*": "",  # Copies.
    },
    "eagle3": {r"^(model\.)?midlayer\.": "layers.0.", r"^(t2d|verifier_.*)$": ""},
    "assistant": {r"^model\.embed_tokens\.": "lm_head.", r"^masked_embedding\..*": ""},
}


def head_header(headers: Iterable[Header], kind: HeadKind, shapes: Shapes, layers: int) -> Header:
    """Those of the stored tensors that are the head's. The target has so many `layers`."""
    stored = {name: tensor for header in headers for name, tensor in header.items()}
    if kind == "mtp":
        stored = _mtp_only(stored, layers, len(set(map(_layer, shapes)) - {None}))
    spellings = [(re.compile(theirs), ours) for theirs, ours in _SPELLINGS[kind].items()]
    found = {}
    for name in sorted(stored, key=lambda name: "lm_head" in name):  # It wins over a tied table.
        tensor = stored[name]
        for pattern, spelling in spellings:
            name = pattern.sub(spelling, name)
        is_borrowed = "embed_tokens" in name and "model.embed_tokens.weight" not in shapes
        if name and not is_borrowed:
            found[name] = tensor
    return found


def take_offsets(header: Header) -> Header:
    """Takes out the table that `token_ids` reads. It is no weight, so no model asks for it."""
    return {_OFFSETS: header.pop(_OFFSETS)} if _OFFSETS in header else {}


def token_ids(tensors: Tensors, count: int, vocabulary: int) -> TokenIds | None:
    """The target's id for each of a head's `count` logits. None if they are the same."""
    if count == vocabulary:
        return None
    ids, table = np.arange(count, dtype=np.int64), tensors.get(_OFFSETS)
    if not any(tensor.files for tensor in tensors.values()):  # Random weights.
        return ids
    if isinstance(table, PlainTensor) and table.dtype in INTEGERS and table.shape == (count,):
        ids += table.read().view(f"<i{STORED_BYTES[table.dtype]}")
        if 0 <= ids.min() <= ids.max() < vocabulary:
            return ids
    raise SetupError(
        f"the draft head needs a tensor {_OFFSETS} that maps its {count:,} ids to the model's "
        f"{vocabulary:,}; use another head"
    )


def _mtp_only(stored: Header, layers: int, own_layers: int) -> Header:
    """The first MTP module. It is under `mtp`, or is the layer after the target's last."""
    start, found = re.compile(_MTP.format(layers)), {}
    for name, tensor in stored.items():
        if match := start.match(name):
            name = ("mtp." if match[1] == "mtp." else "mtp.layers.0.") + name[match.end() :]
            if (_layer(name) or 0) < own_layers:
                found[name] = tensor
    return found


def _layer(name: str) -> int | None:
    match = re.search(r"(?:layers|^mtp)\.(\d+)\.", name)
    return int(match[1]) if match else None
