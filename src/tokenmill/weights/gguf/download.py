"""The file in a Hugging Face repository that a tag such as Q4_K_M names."""

import re
from collections.abc import Iterable
from pathlib import Path

from tokenmill.errors import SetupError
from tokenmill.weights.gguf.header import SPLIT, split_names
from tokenmill.weights.hub import Repository


def fetch_gguf(repository: Repository, tag: str, download: bool = True) -> Path:
    """A model that is cached whole needs no network. Without `download`, another stays remote."""
    if folder := repository.cached([]):
        names = (file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf"))
        models = _tagged(_models(names), tag)
        if len(models) == 1 and all((folder / name).exists() for name in split_names(models[0])):
            return folder / models[0]
    offered = _models(repository.files())
    if len(models := _tagged(offered, tag)) != 1:
        remedy = f"after the colon, name one of {', '.join(models or offered)}"
        raise SetupError(
            f"{repository.name} has {len(models) or 'no'} GGUF files for {tag!r}; "
            + (remedy if offered else "leave out the tag, or name a GGUF repository")
        )
    if not download:
        return repository.remote(models[0])
    return repository.download(split_names(models[0])) / models[0]


def _models(names: Iterable[str]) -> list[str]:
    """Each one's first file. One that is there both whole and split counts once, as whole."""
    files = {split_names(n)[0] for n in names if n.endswith(".gguf") and "mmproj" not in n}
    return sorted(n for n in files if not (SPLIT.search(n) and SPLIT.sub("", n) in files))


def _tagged(models: list[str], tag: str) -> list[str]:
    """Q4_K is not Q4_K_M, and F16 is not BF16. A file's whole name serves as a tag too."""
    word = re.compile(rf"(^|[-._/]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
    return [tag] if tag in models else list(filter(word.search, models))
