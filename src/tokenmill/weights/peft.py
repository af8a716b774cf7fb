"""Reads and checks the files in which PEFT saves a LoRA adapter."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokenmill.errors import SetupError, range_problem
from tokenmill.weights.coding import Floats
from tokenmill.weights.edits import Edit, Pair
from tokenmill.weights.files import read_json
from tokenmill.weights.names import Names, module_of
from tokenmill.weights.safetensors import PlainTensor
from tokenmill.weights.shards import read_weights
from tokenmill.weights.tensor import ITEM_BYTES, Shapes, to_floats

MAX_RANK = 256
CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"  # Early releases wrote the second.
HEAD = "lm_head.weight"  # PEFT's name for it, even where it is tied.
_NAME = re.compile(
    r"""base_model\.model\.(?P<module>.+?)
    (?P<wrappers>(\.(base_layer|original_module|modules_to_save|token_adapter))*)
    \.(?P<part>lora_[AB]\.weight|\w+)""",
    re.VERBOSE,
)
_LINEAR_PAIR = "lora_A.weight", "lora_B.weight"
_TABLE_PAIR = "lora_embedding_A", "lora_embedding_B"
_TOKEN_ROWS = "trainable_tokens_delta"  # Despite the name, they replace the rows.
# These change what the matrices mean. Other variants show in tensors that we do not know.
_VARIANTS = (
    *("alora_invocation_tokens", "arrow_config", "layer_replication", "lora_bias"),
    *("target_parameters", "use_dora", "use_qalora"),
)
_CHANGE_THE_BASE = re.compile("pissa|olora|corda|loftq|lora_ga|astra")


class Adaptable(NamedTuple):
    """What an adapter must fit. All names are those of tensors."""

    shapes: Shapes
    linears: Collection[str]
    tables: Collection[str]
    embedding: str
    head: str  # The embedding, if they are tied.


class PeftReader:
    """Sorts an adapter's tensors into LoRA pairs for products, and edits of the base's tensors."""

    def __init__(self, folder: Path, model: Adaptable) -> None:
        self._folder, self._model, self._config = folder, model, read_json(folder / CONFIG)
        _check_kind(folder, self._config)
        file = next((name for name in WEIGHTS if (folder / name).exists()), WEIGHTS[0])
        self._tensors = read_weights(folder / file)
        self._shapes = {**model.shapes, HEAD: model.shapes[model.head]}
        self._names = Names(self._shapes)
        self.pairs, self.edits = dict[str, Pair](), defaultdict[str, Edit](Edit)
        self.digest = hashlib.sha256()
        if not self._tensors:
            raise self._misfit(file, "has no tensors")
        for stored in sorted(self._tensors):
            self._take(stored)

    def _take(self, stored: str) -> None:
        match = _NAME.fullmatch(stored)
        module, wrappers, part = match.group("module", "wrappers", "part") if match else ("",) * 3
        of_weight = part in (*_LINEAR_PAIR, *_TABLE_PAIR, _TOKEN_ROWS)
        name = self._names.ours(f"{module}.{'weight' if of_weight else part}")
        if name not in self._shapes:
            raise self._misfit(stored, "is for no tensor that an adapter can change")
        model, tied = self._model, self._model.head == self._model.embedding
        self.digest.update(f"{name}{wrappers}.{part}".encode())

        if not of_weight:
            if "base_layer" not in wrappers and "original_module" not in wrappers:
                self.edits[name].whole = self._whole(stored, name)
                return
            # A copy of the base's own tensor. PEFT loads it into that, and so into one tied to it.
            whole = self._whole(stored, name)
            for one in (model.embedding, HEAD) if tied and name in (model.head, HEAD) else [name]:
                self.edits[one].whole = self.edits[one].whole or whole
        elif part == _TOKEN_ROWS and name in (*model.tables, HEAD):
            self.edits[name].rows = rows = self._token_rows(stored, module, name)
            if tied and name == model.embedding:
                self.edits[HEAD].rows = self.edits[HEAD].rows or rows
        elif part in _TABLE_PAIR and name in model.tables:
            if not self.edits[name].pair:
                down, up = self._pair(stored, module, _TABLE_PAIR, *self._shapes[name][::-1])
                self.edits[name].pair = up.T, down.T
        elif part in _LINEAR_PAIR and (name in model.linears or name == HEAD):
            if (matrix := module_of(model.head if name == HEAD else name)) not in self.pairs:
                self.pairs[matrix] = self._pair(stored, module, _LINEAR_PAIR, *self._shapes[name])
        else:
            raise self._misfit(stored, "is for an expert, or another tensor that takes no LoRA")

    def _pair(
        self, stored: str, module: str, parts: tuple[str, str], outputs: int, inputs: int
    ) -> Pair:
        shape = self._tensors[stored].shape or (0,)
        rank = shape[0] if stored.endswith(parts[0]) else shape[-1]
        if not 0 < rank <= MAX_RANK:
            raise self._misfit(stored, f"has a rank of {rank}, and the limit is {MAX_RANK}")
        down = self._floats(f"base_model.model.{module}.{parts[0]}", (rank, inputs))
        up = self._floats(f"base_model.model.{module}.{parts[1]}", (outputs, rank))
        scale = _scale(self._folder, self._config, module, rank)
        self.digest.update(repr(scale).encode())
        return down, up * np.float32(scale)

    def _token_rows(self, stored: str, module: str, name: str) -> tuple[list[int], Floats]:
        ids, (size, width) = self._config.get("trainable_token_indices"), self._shapes[name]
        if isinstance(ids, dict):
            ids = next((own for end, own in ids.items() if module.endswith(end)), None)
        if not isinstance(ids, list) or not all(type(id) is int and 0 <= id < size for id in ids):
            raise self._misfit("trainable_token_indices", f"must be among its {size} tokens")
        self.digest.update(repr(ids).encode())
        return ids, self._floats(stored, (len(ids), width))

    def _whole(self, stored: str, name: str) -> PlainTensor:
        tensor = self._tensors[stored]
        if name.startswith("transformer.h."):  # GPT-2's matrices are [inputs, outputs].
            tensor = tensor.transposed()
        elif len(tensor.shape) == 3:  # A convolution has a row for each output.
            tensor = tensor.reshaped(tensor.shape[0], math.prod(tensor.shape[1:]))
        return self._checked(stored, tensor, self._shapes[name])

    def _floats(self, stored: str, shape: tuple[int, int]) -> Floats:
        if stored not in self._tensors:
            raise self._misfit(stored, "is missing")
        return self._checked(stored, self._tensors[stored], shape).floats().reshape(shape)

    def _checked(self, stored: str, tensor: PlainTensor, shape: tuple[int, ...]) -> PlainTensor:
        """It also goes into the digest."""
        if tensor.shape != shape:
            why = f"has the shape {tensor.shape}, not {shape}"
            if re.search(r"\.(lm_head|embed_tokens|wte)\.", stored):
                why += "; if its vocabulary was resized, merge it into the model"
            raise self._misfit(stored, why)
        if tensor.dtype not in ITEM_BYTES:
            raise self._misfit(stored, f"is stored as {tensor.dtype}, and not as floats")
        for _, rows in tensor.slices() if len(shape) == 2 else [(0, tensor.read().view(np.uint8))]:
            if not np.isfinite(values := to_floats(rows, tensor.dtype)).all():
                raise self._misfit(stored, "is not finite")
            self.digest.update(values.data)
        return tensor

    def _misfit(self, what: str, why: str) -> SetupError:
        return SetupError(f"the adapter in {self._folder} does not fit the model: {what} {why}")


def _check_kind(folder: Path, config: dict[str, Any]) -> None:
    asked = [name for name in _VARIANTS if config.get(name)]
    if config.get("peft_type") != "LORA":
        asked.append("peft_type")
    if _CHANGE_THE_BASE.match(str(config.get("init_lora_weights"))):
        asked.append("init_lora_weights")
    if asked:
        raise SetupError(
            f"the adapter in {folder} has {asked[0]}={config.get(asked[0])!r}, which is not "
            "supported; merge it into the model, or save it as plain LoRA"
        )


def _scale(folder: Path, config: dict[str, Any], matrix: str, rank: int) -> float:
    try:
        patterns = dict(config.get("alpha_pattern") or {}).items()
        own = (alpha for end, alpha in patterns if re.fullmatch(rf"(.*\.)?({end})", matrix))
        alpha = next(own, config.get("lora_alpha", 8))
    except (re.error, TypeError, ValueError) as error:
        raise SetupError(f"alpha_pattern in {folder / CONFIG} cannot be read ({error})") from error
    if problem := range_problem("lora_alpha", alpha, -1e6, 1e6):
        raise SetupError(f"in {folder / CONFIG}, {problem}")
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
