"""Which of a folder's files hold its weights."""

import re
from collections.abc import Collection
from pathlib import Path

from tokenmill.errors import SetupError
from tokenmill.weights.files import list_files, read_json
from tokenmill.weights.gguf.download import gguf_tags
from tokenmill.weights.pytorch import read_pytorch
from tokenmill.weights.safetensors import Header, read_tensors

SAFETENSORS, PYTORCH = "model.safetensors", "pytorch_model.bin"
_SHARD = re.compile(r"-(\d{1,6})-of-(\d{1,6})(?=\.\w+$)")
# An adapter, Mistral's own layout and a trainer's state are not the model's tensors.
_OTHER_TENSORS = "adapter_model", "consolidated", "optimizer"
_OTHER_FORMATS = {".onnx": "ONNX", ".h5": "TensorFlow", ".msgpack": "Flax", ".pth": "PyTorch .pth"}


def read_weights(file: Path) -> Header:
    return read_pytorch(file) if file.suffix == ".bin" else read_tensors(file)


def weight_files(folder: Path, names: Collection[str] | None = None) -> list[Path]:
    """`names` are the files to choose among, if they are not all in the folder yet."""
    names = list_files(folder) if names is None else names
    if not (found := _in_format(folder, names, SAFETENSORS) or _in_format(folder, names, PYTORCH)):
        raise no_weights(str(folder), names)
    return [folder / name for name in found]


def index_files(names: Collection[str]) -> list[str]:
    """The index that `weight_files` will read, if there is one."""
    whole = SAFETENSORS if _candidates(names, SAFETENSORS) else PYTORCH
    return [index] if (index := f"{whole}.index.json") in names else []


def has_weights(names: Collection[str]) -> bool:
    return bool(_candidates(names, SAFETENSORS) or _candidates(names, PYTORCH))


def no_weights(model: str, names: Collection[str]) -> SetupError:
    """Says what the model has in their place."""
    if tags := gguf_tags(names):
        if Path(model).is_dir():
            files = ", ".join(tags.values())
            return SetupError(f"{model} holds GGUF files; give the path of one of {files}")
        return SetupError(
            f"{model} holds GGUF files; name one by its tag, as in {model}:{next(iter(tags))}. "
            f"The tags are {', '.join(tags)}"
        )
    others = {_OTHER_FORMATS.get(Path(name).suffix) for name in names}
    others |= {"Mistral's consolidated" for name in names if name.startswith("consolidated")}
    instead = " and ".join(sorted(filter(None, others)))
    return SetupError(
        f"{model} has no {SAFETENSORS} or {PYTORCH}, whole or in shards"
        f"{f', only {instead} weights' if instead else ''}; use a copy of the model that has them"
    )


def _candidates(names: Collection[str], whole: str) -> list[str]:
    """Files that may hold weights in the format of `whole`."""
    own = sorted(n for n in names if "/" not in n and not n.startswith((".", *_OTHER_TENSORS)))
    if whole == PYTORCH:
        return [name for name in own if name.startswith("pytorch_model") and name.endswith(".bin")]
    own = [name for name in own if name.endswith(".safetensors")]
    # Beside PyTorch weights, a file of another name is an extra, such as a head.
    usual = any(name.startswith(("model.", "model-")) for name in own)
    return own if usual or not _candidates(names, PYTORCH) else []


def _in_format(folder: Path, names: Collection[str], whole: str) -> list[str]:
    candidates, index = _candidates(names, whole), f"{whole}.index.json"
    indexed = _read_index(folder / index) if index in index_files(names) else []
    if whole in names:  # As in transformers. Saving one file leaves an earlier index behind.
        return [whole]
    if indexed and all(name in names for name in indexed):
        return indexed
    if any(name in names for name in indexed) or (indexed and not candidates):
        raise _missing(folder, next(name for name in indexed if name not in names))

    # There is no index, or one that a converter copied from the original.
    sets: dict[str, list[str]] = {}
    for name in [name for name in candidates if _SHARD.search(name)] or candidates:
        sets.setdefault(_SHARD.sub(r"-of-\2", name), []).append(name)
    if len(sets) > 1:
        firsts = ", ".join(files[0] for files in sets.values())
        raise SetupError(f"{folder} has several sets of weights ({firsts}); keep one")
    files = next(iter(sets.values()), [])
    if files and (shard := _SHARD.search(files[0])):
        numbers = range(1, int(shard[2]) + (0 if int(shard[1]) == 0 else 1))  # Some count from 0.
        for number in numbers:
            name = _SHARD.sub(rf"-{number:0{len(shard[1])}}-of-\2", files[0])
            if name not in names:
                raise _missing(folder, name)
    return files


def _read_index(file: Path) -> list[str]:
    shards = read_json(file).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in shards.values()
    ):
        raise SetupError(f"{file} does not map tensors to files beside it; download it")
    return sorted(set(shards.values()))


def _missing(folder: Path, name: str) -> SetupError:
    return SetupError(f"{folder} lacks the shard {name}; download it")
