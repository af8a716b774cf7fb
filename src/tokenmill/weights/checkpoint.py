"""A folder's weights, under the names and in the shapes that a model asks for."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.errors import SetupError
from tokenmill.weights.coding import Coding
from tokenmill.weights.draft_heads import take_offsets
from tokenmill.weights.experts import unstack_experts
from tokenmill.weights.latents import as_stored, split_latents, stored_name
from tokenmill.weights.mlx import undo_mlx
from tokenmill.weights.names import Names, module_of
from tokenmill.weights.quantised.config import read_folder_config, read_scheme
from tokenmill.weights.quantised.formats import take_quantised
from tokenmill.weights.safetensors import INTEGERS, Header, PlainTensor, not_floats
from tokenmill.weights.shards import read_weights, weight_files
from tokenmill.weights.spares import spare_tensors
from tokenmill.weights.stored_tables import open_tables, take_sharded
from tokenmill.weights.tensor import ITEM_BYTES, MISMATCH, Shapes, Tensor, Tensors, check_shapes

_EMBEDDINGS = {"model.embed_tokens.weight", "transformer.wte.weight"}
# The names of an encoder-decoder's embedding. A file may keep any of them.
_SHARED = re.compile(r"(model\.)?(shared|(en|de)coder\.embed_tokens)\.weight|lm_head\.weight")
_CONV1D = re.compile(r".*\.(c_attn|c_proj|c_fc)\.weight")  # GPT-2's are [inputs, outputs].


def open_checkpoint(folder: Path, shapes: Shapes, files: list[Path] | None = None) -> Tensors:
    """The folder's tensors, which must be those in `shapes`."""
    config = read_folder_config(folder)
    stored = _renamed(map(read_weights, files or weight_files(folder)), config, shapes)
    tensors = _matched(stored, config, shapes, folder)
    _check_tied(stored, config, shapes)
    open_tables(tensors, stored, config)
    return tensors


def open_update(header: Header, config: dict[str, Any], shapes: Shapes, old: Tensors) -> Tensors:
    """The tensors that are to replace some of the `old`. Their names are as in a checkpoint."""
    stored = _renamed([header], config, shapes)
    modules = {module_of(name) for name in stored if ".shard_" in name}
    names = {*stored, *(f"{module_of(module)}.weight" for module in modules)}
    given = {name: shape for name, shape in shapes.items() if stored_name(name) in names}
    tensors = _matched(stored, config, given, Path("the update"), "the update is refused")
    if not tensors:
        unused = f"no use for {min(header)}" if header else "no tensors in the update"
        raise SetupError(f"the model has {unused}; the update is refused")
    _check_tied(stored, config, shapes)
    open_tables({**old, **tensors}, stored, config)
    return tensors


def check_headers(headers: Iterable[Header], folder: Path, shapes: Shapes) -> None:
    """Refuses a missing, extra or misshapen tensor. The files need not be here."""
    config = read_folder_config(folder)
    _matched(_renamed(headers, config, shapes), config, shapes, folder)


def check_part(headers: Iterable[Header], folder: Path, shapes: Shapes) -> None:
    """As `check_headers`, for only the modules that `shapes` name."""
    config, modules = read_folder_config(folder), set(map(module_of, shapes))
    stored = _renamed(headers, config, shapes).items()
    _matched({k: v for k, v in stored if module_of(k) in modules}, config, shapes, folder)


def open_head(header: Header, folder: Path, shapes: Shapes) -> Tensors:
    """A draft head's tensors, from its `head_header`."""
    config, offsets = read_folder_config(folder), take_offsets(header)
    return {**_matched(_renamed([header], config, shapes), config, shapes, folder), **offsets}


def _matched(
    stored: Header, config: dict[str, Any], shapes: Shapes, folder: Path, remedy: str = MISMATCH
) -> Tensors:
    scheme, asked, shapes = read_scheme(config), shapes, as_stored(shapes)
    tensors: dict[str, Tensor] = take_sharded(stored, shapes, scheme)
    tensors |= take_quantised(stored, shapes, scheme) if scheme else {}
    quantised, spare = set(map(module_of, tensors)), spare_tensors(config)
    for name, tensor in stored.items():
        if name in tensors:
            raise _twice(name)
        if name in shapes:
            if tensor.dtype not in (INTEGERS if name.endswith("tid2eid.weight") else ITEM_BYTES):
                raise not_floats(name, tensor.dtype)
        elif (
            spare.fullmatch(name)
            or (module_of(name) in quantised and _is_idle_bias(name, tensor))
            or (name == "final_logits_bias" and _is_zero(tensor))
        ):
            continue
        if len(shape := tensor.shape) > 2:  # A convolution has a row for each output.
            tensor = tensor.reshaped(shape[0], math.prod(shape[1:]))
        tensors[name] = tensor
    check_shapes(tensors, shapes, folder, remedy)
    split_latents(tensors, asked)
    return tensors


def read_codings(
    headers: Iterable[Header], config: dict[str, Any], shapes: Shapes
) -> dict[str, Coding]:
    """The files need not be here. Without a scheme, not even their headers are read."""
    if not (scheme := read_scheme(config)):
        return {}
    tensors = take_quantised(_renamed(headers, config, shapes), shapes, scheme)
    return {name: tensor.coding for name, tensor in tensors.items() if tensor.coding}


def _renamed(headers: Iterable[Header], config: dict[str, Any], shapes: Shapes) -> Header:
    kind = str(config.get("model_type"))
    names = Names(as_stored(shapes), kind)
    theirs = _unique(one for header in undo_mlx(headers) for one in header.items())
    stored = _unique(
        (names.ours(name), one.transposed() if kind == "gpt2" and _CONV1D.fullmatch(name) else one)
        for name, one in unstack_experts(theirs, kind)
    )
    if "lm_head.weight" in stored and "lm_head.weight" not in shapes:
        # Of two tied tensors, safetensors' `save_model` keeps only the one whose name sorts first.
        modules = set(map(module_of, stored))
        for table in shapes.keys() & _EMBEDDINGS:
            if module_of(table) not in modules and config.get("tie_word_embeddings", True):
                stored[table] = stored["lm_head.weight"]
    if kind in ("bart", "t5") and (copies := sorted(filter(_SHARED.fullmatch, stored))):
        shared = stored[min(copies, key=lambda name: name == "lm_head.weight")]
        for name in filter(_SHARED.fullmatch, shapes):
            if name != "lm_head.weight" or config.get("tie_word_embeddings", True):
                stored.setdefault(name, shared)
    return stored


def _check_tied(stored: Header, config: dict[str, Any], shapes: Shapes) -> None:
    """A spare head that differs from the embedding is the one that was trained."""
    if not config.get("tie_word_embeddings") or "lm_head.weight" in shapes:
        return
    head, table = stored.get("lm_head.weight"), stored.get("model.embed_tokens.weight")
    if not (head and table and head.shape == table.shape and head.dtype == table.dtype):
        return
    if not np.array_equal(head[:4].read(), table[:4].read()):
        raise SetupError(
            "lm_head.weight differs from the embedding that the config ties it to; "
            "set tie_word_embeddings to false"
        )


def _unique(tensors: Iterable[tuple[str, PlainTensor]]) -> Header:
    header: Header = {}
    for name, tensor in tensors:
        if name in header:
            raise _twice(name)
        header[name] = tensor
    return header


def _twice(name: str) -> SetupError:
    return SetupError(f"the weights hold {name} twice; remove one")


def _is_idle_bias(name: str, tensor: PlainTensor) -> bool:
    """AutoGPTQ gives every matrix a bias."""
    return name.endswith(".bias") and _is_zero(tensor)


def _is_zero(tensor: PlainTensor) -> bool:
    """One that is yet to be downloaded is checked later."""
    return not (tensor.file.exists() and tensor.read().any())
