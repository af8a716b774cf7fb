"""Keeps a trainer's weights in a temporary folder, so that they load as any checkpoint does.

Each tensor gets a file of its own. So the files in use, which the fingerprint hashes, depend on
the weights and not on the order in which they came, and none holds what has been replaced.
"""

import itertools
import json
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill import host
from tokenmill.errors import SetupError
from tokenmill.weights.safetensors import Header, read_tensors

_PREFIX = "tokenmill-updates-"
_DERIVED = "derived"
# By numpy's and torch's names. The integers are for buffers, such as a table of experts' numbers.
DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "int32": "I32", "int64": "I64"}


def cache_folder(part: str, files: Iterable[Path]) -> Path | None:
    """For what is derived from these files. That of an update stays out of the user's cache."""
    for folder in {parent for file in files for parent in file.parents[:2]}:
        if folder.name.startswith(_PREFIX):
            return folder / _DERIVED / part
    return host.cache_folder(part)


class UpdateFolder:
    """One engine's folder of updates. It is deleted with this object, or at exit."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._numbers = itertools.count()
        weakref.finalize(self, _delete, self._folder, os.getpid())

    def write(self, name: str, tensor: Any) -> Header:
        """Saves a numpy array, or a torch tensor on any device."""
        if not isinstance(name, str) or name == "__metadata__":
            raise SetupError(f"an update's tensors need their names, not {name!r}")
        dtype, content = _as_bytes(name, tensor)
        entry = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [0, content.nbytes]}
        header = json.dumps({name: entry}).encode()
        header += b" " * (-len(header) % 8)
        file = self._folder / f"{next(self._numbers)}.safetensors"
        with file.open("wb") as stream:
            stream.writelines([len(header).to_bytes(8, "little"), header, content])
        return read_tensors(file)

    def copy(self, files: Iterable[Path]) -> list[Path]:
        """A trainer soon deletes or overwrites its checkpoints."""
        folder = self._folder / str(next(self._numbers))
        folder.mkdir()
        return [Path(shutil.copyfile(file, folder / file.name)) for file in files]

    def keep_only(self, files: Collection[Path]) -> None:
        for path in [*self._folder.glob("[0-9]*/*"), *self._folder.glob("[0-9]*")]:
            if path.is_file() and path not in files:
                path.unlink()
            elif path.is_dir() and not any(path.iterdir()):
                path.rmdir()

    def drop_derived(self) -> None:
        shutil.rmtree(self._folder / _DERIVED, ignore_errors=True)


def _delete(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A trainer may fork.
        shutil.rmtree(folder, ignore_errors=True)


def _as_bytes(name: str, tensor: Any) -> tuple[str, memoryview]:
    if not isinstance(tensor, np.ndarray) and not hasattr(tensor, "data_ptr"):
        raise SetupError(f"{name} must be a numpy array or a torch tensor, not {type(tensor)}")
    if (kind := str(tensor.dtype).removeprefix("torch.")) not in DTYPES:
        raise SetupError(f"{name} has the type {kind}; use bfloat16, float16 or float32")
    try:
        if (tensor != tensor).any():  # Infinity may be meant, as a bound.
            raise SetupError(f"{name} holds NaN; has the training diverged?")
        if not isinstance(tensor, np.ndarray):
            uint8 = sys.modules["torch"].uint8
            tensor = tensor.detach().cpu().contiguous().view(-1).view(uint8).numpy()
    except RuntimeError as error:  # It is sharded, or has no data.
        raise SetupError(f"{name} cannot be read; give the whole tensor: {error}") from error
    return DTYPES[kind], np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data
