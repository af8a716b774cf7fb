"""A LoRA adapter, as PEFT saves it."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import SetupError, range_problem
from tokenmill.weights.files import read_json
from tokenmill.weights.hub import Repository
from tokenmill.weights.names import Names, module_of
from tokenmill.weights.safetensors import read_tensors
from tokenmill.weights.tensor import ITEM_BYTES

MAX_RANK = 256
_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# These change what the matrices mean. Other variants show in tensors that we do not know.
_VARIANTS = "alora_invocation_tokens", "arrow_config", "layer_replication", "use_dora", "use_qalora"
_CHANGE_THE_BASE = re.compile("pissa|olora|corda|loftq|lora_ga|astra")

Pair = tuple[NDArray[np.float32], NDArray[np.float32]]  # [rank, inputs] and [outputs, rank].


@dataclass(frozen=True, eq=False)
class Adapter:
    """Matrix `name` changes by up @ down, where `pairs[name]` is (down, up)."""

    pairs: Mapping[str, Pair]
    digest: str
    name: str = ""

    def joined(self, columns: Mapping[str, NDArray[np.int64]], width: int) -> Pair | None:
        """One pair for matrices that are packed side by side, with outputs in these columns."""
        if not (names := [name for name in columns if name in self.pairs]):
            return None
        down = np.concatenate([self.pairs[name][0] for name in names])
        up, first = np.zeros((width, len(down)), np.float32), 0
        for name in names:
            own = self.pairs[name][1]
            up[columns[name], first : first + own.shape[1]] = own
            first += own.shape[1]
        return down, up


def find_adapter(path: str, cache: str | None = None) -> Path:
    """`path` is a folder or a Hugging Face id."""
    if (folder := Path(path).expanduser()).is_dir():
        return folder
    repository, names = Repository(path, cache=cache), [_CONFIG, _WEIGHTS]
    cached = repository.cached(names)
    whole = cached and all((cached / name).exists() for name in names)
    return cached if cached and whole else repository.download(names)


def base_name(folder: Path) -> str:
    return str(read_json(folder / _CONFIG).get("base_model_name_or_path"))


def read_adapter(
    folder: Path, shapes: Mapping[str, tuple[int, int]], base: object = None
) -> Adapter:
    """`shapes` are those of the base's matrices that may change."""
    config, tensors = read_json(folder / _CONFIG), read_tensors(folder / _WEIGHTS)
    _check_kind(folder, config)

    def misfit(tensor: str, why: str) -> SetupError:
        return SetupError(f"the adapter in {folder} does not fit the model: {tensor} {why}")

    def read(name: str, shape: tuple[int, int]) -> NDArray[np.float32]:
        if name not in tensors:
            raise misfit(name, "is missing")
        if tensors[name].shape != shape:
            raise misfit(name, f"has the shape {tensors[name].shape}, not {shape}")
        if tensors[name].dtype not in ITEM_BYTES:
            raise misfit(name, f"is stored as {tensors[name].dtype}, and not as floats")
        if not np.isfinite(values := tensors[name].floats().reshape(shape)).all():
            raise misfit(name, "is not finite")
        return values

    pairs, digest = dict[str, Pair](), hashlib.sha256()
    names = Names({f"{matrix}.weight": shape for matrix, shape in shapes.items()})
    for name in sorted(tensors):
        stored = match[1] if (match := _NAME.fullmatch(name)) else ""
        if (matrix := module_of(names.ours(f"{stored}.weight"))) not in shapes:
            raise misfit(name, "is for no matrix in its attention or MLP layers")
        if matrix in pairs:
            continue
        shape, (outputs, inputs) = tensors[name].shape or (0,), shapes[matrix]
        rank = shape[0] if name.endswith("A.weight") else shape[-1]
        if not 0 < rank <= MAX_RANK:
            raise misfit(name, f"has a rank of {rank}, and the limit is {MAX_RANK}")
        down = read(f"base_model.model.{stored}.lora_A.weight", (rank, inputs))
        up = read(f"base_model.model.{stored}.lora_B.weight", (outputs, rank))
        pairs[matrix] = down, (up := up * np.float32(_scale(folder, config, stored, rank)))
        digest.update(matrix.encode() + down.tobytes() + up.tobytes())
    if not pairs:
        raise misfit(_WEIGHTS, "has no tensors")
    return Adapter(pairs, digest.hexdigest())


def _check_kind(folder: Path, config: dict[str, Any]) -> None:
    asked = [name for name in _VARIANTS if config.get(name)]
    asked += ["peft_type"] * (config.get("peft_type") != "LORA")
    asked += ["init_lora_weights"] * bool(
        _CHANGE_THE_BASE.match(str(config.get("init_lora_weights")))
    )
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
        raise SetupError(f"alpha_pattern in {folder / _CONFIG} cannot be read ({error})") from error
    if problem := range_problem("lora_alpha", alpha, -1e6, 1e6):
        raise SetupError(f"in {folder / _CONFIG}, {problem}")
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
