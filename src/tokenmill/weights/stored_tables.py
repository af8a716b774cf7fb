"""Joins and checks the tables that stay in a checkpoint's files, so that no step fails on one."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenmill.errors import SetupError
from tokenmill.weights import ngrams
from tokenmill.weights.quantised.config import Scheme
from tokenmill.weights.quantised.formats import take_quantised
from tokenmill.weights.rows import Concatenated
from tokenmill.weights.safetensors import Header, PlainTensor, not_floats
from tokenmill.weights.tensor import ITEM_BYTES, MISMATCH, Shapes, Tensor

_NGRAMS, _EXPERT_NUMBERS = "ngram_embedding.weight", "tid2eid.weight"
_TABLES = _NGRAMS, _EXPERT_NUMBERS, "embed_tokens_per_layer.weight"
_COMMON_SCALES = "weight_scale", "weight_scale_2"  # Shards may have one between them.


def take_sharded(stored: Header, shapes: Shapes, scheme: Scheme | None) -> dict[str, Tensor]:
    """The n-gram tables that are stored in shards. Their parts leave `stored`."""
    tables: dict[str, Tensor] = {}
    for name in (name for name in shapes if name.endswith(_NGRAMS)):
        table = name.removesuffix(".weight")
        if not (rows := _shard_rows(stored, table)):
            continue
        for part in _COMMON_SCALES:
            if scale := stored.pop(f"{table}.{part}", None):
                stored |= {f"{shard}.{part}": scale for shard in rows}
        own = {f"{shard}.weight": (count, shapes[name][1]) for shard, count in rows.items()}
        # A table may be in FP8 whatever the rest of the model is in.
        coded = take_quantised(stored, own, scheme or Scheme("fp8"))
        shards = [coded.get(shard) or _plain(stored, shard, own[shard]) for shard in own]
        tables[name] = Concatenated(shards)
    return tables


def open_tables(tensors: Mapping[str, Tensor], stored: Header, config: dict[str, Any]) -> None:
    """Opens their files, and refuses a table whose rows cannot be read or would be misread."""
    for name, table in tensors.items():
        if name.endswith(_TABLES):
            for shard in table.parts if isinstance(table, Concatenated) else [table]:
                shard.gather(np.zeros(1, np.int64))
        if name.endswith(_EXPERT_NUMBERS) and isinstance(table, PlainTensor):
            experts = tensors[name.replace(_EXPERT_NUMBERS, "weight")].shape[0]
            if table.read().max() >= experts:  # Negative ones read as large.
                raise SetupError(f"{name} names an expert beyond the {experts}; {MISMATCH}")
    by_layer = sorted((len(name), name) for name in tensors if name.endswith(_NGRAMS))
    for index, (_, name) in enumerate(by_layer):
        _check_hash(stored, name.removesuffix(_NGRAMS), config.get("text_config") or config, index)


def _shard_rows(stored: Header, table: str) -> dict[str, int]:
    rows: dict[str, int] = {}
    for shard in (f"{table}.shard_{index}" for index in itertools.count()):
        if not (codes := stored.get(f"{shard}.weight") or stored.get(f"{shard}.weight_packed")):
            break
        rows[shard] = codes.shape[0] if codes.shape else 0
    return rows


def _plain(stored: Header, name: str, shape: tuple[int, ...]) -> PlainTensor:
    if not (tensor := stored.pop(name, None)):
        raise SetupError(f"the weights lack the tensor {name}; {MISMATCH}")
    if tensor.dtype not in ITEM_BYTES:
        raise not_floats(name, tensor.dtype)
    if tensor.shape != shape:
        raise SetupError(f"{name} has the shape {tensor.shape}, not {shape}; {MISMATCH}")
    return tensor


def _check_hash(stored: Header, start: str, config: dict[str, Any], index: int) -> None:
    """The model derives the hash's numbers from its config, where transformers reads them."""
    for part, derived in ngrams.hash_buffers(config, index).items():
        if (buffer := stored.get(start + part)) and buffer.read().ravel().tolist() != derived:
            raise SetupError(f"{start}{part} is not what the config's n-grams imply; {MISMATCH}")
