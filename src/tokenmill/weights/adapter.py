"""A LoRA adapter, as the backends take it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill.weights.edits import HeldTensor, Pair
from tokenmill.weights.files import read_json
from tokenmill.weights.hub import Repository
from tokenmill.weights.peft import CONFIG, HEAD, WEIGHTS, Adaptable, PeftReader
from tokenmill.weights.tensor import Tensors


@dataclass(eq=False)
class LoRAAdapter:
    """A loaded LoRA adapter.

    The product with matrix `name` changes by up @ down, where `pairs[name]` is (down, up). The
    other fields are tensors in place of the base's. An adapter may untie head and embedding.
    """

    pairs: Mapping[str, Pair]
    digest: str
    name: str = ""
    embedding: HeldTensor | None = None
    head: HeldTensor | None = None
    replaced: Tensors = field(default_factory=dict)  # Any others, by name.
    edits_base: bool = False  # Whether those three depend on the base's weights.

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
    repository = Repository(path, cache=cache)
    for names in ([CONFIG, weights] for weights in WEIGHTS):
        if (cached := repository.cached(names)) and all((cached / n).exists() for n in names):
            return cached
    offered = repository.files()
    return repository.download([CONFIG, next((n for n in WEIGHTS if n in offered), WEIGHTS[0])])


def base_name(folder: Path) -> str:
    return str(read_json(folder / CONFIG).get("base_model_name_or_path"))


def read_adapter(folder: Path, model: Adaptable, base: Tensors | None = None) -> LoRAAdapter:
    """Without the `base`'s tensors it is checked and has its digest, but is not fit to run."""
    reader = PeftReader(folder, model)
    digest = reader.digest.hexdigest()
    if base is None:
        return LoRAAdapter(reader.pairs, digest)
    held = {
        name: tensor
        for name, edit in reader.edits.items()
        if (tensor := edit.apply(base[model.head if name == HEAD else name]))
    }
    embedding, head = held.pop(model.embedding, None), held.pop(HEAD, None)
    return LoRAAdapter(reader.pairs, digest, "", embedding, head, held, bool(reader.edits))
