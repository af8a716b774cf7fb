"""The file in a Hugging Face repository that a tag such as Q4_K_M names."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from tokenmill.errors import SetupError
from tokenmill.weights.gguf.header import SPLIT, split_names
from tokenmill.weights.hub import Repository

_DRAFTERS = "mtp|draft|drafter|dflash|dspark|eagle3?"
# An importance matrix or a drafter, by the name that llama.cpp's tools give it.
_COMPANION = re.compile(rf"(^|/)({_DRAFTERS}|imatrix)[-._/]|\.imatrix\.gguf$", re.IGNORECASE)
_DRAFTER_WORD = re.compile(rf"(?<![a-z])({_DRAFTERS})(?![a-z])", re.IGNORECASE)
_PRECISION = re.compile(
    r"(?<![a-z\d])(UD-)?([IT]?Q\d\w*|B?FP?(16|32)|(MX|NV)FP4\w*)(?=[-./])", re.IGNORECASE
)


def fetch_gguf(repository: Repository, tag: str, download: bool = True) -> Path:
    """A model that is cached whole needs no network. Without `download`, another stays remote."""
    if folder := repository.cached([]):
        names = [file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf")]
        models = _tagged(names, tag)
        if len(models) == 1 and all((folder / name).exists() for name in split_names(models[0])):
            return folder / models[0]
    names = repository.files()
    if len(models := _tagged(names, tag)) != 1:
        offered = _models(names)
        remedy = f"after the colon, name one of {', '.join(models or offered)}"
        raise SetupError(
            f"{repository.name} has {len(models) or 'no'} GGUF files for {tag!r}; "
            + (remedy if offered else "leave out the tag, or name a GGUF repository")
        )
    if not download:
        return repository.remote(models[0])
    return repository.download(split_names(models[0])) / models[0]


def gguf_tags(names: Collection[str]) -> dict[str, str]:
    """The models among these files, each under a tag that names it alone."""
    tags = {}
    for model in _models(names):
        precisions = [match[0] for match in _PRECISION.finditer(model)][::-1]
        tags[next((tag for tag in precisions if _tagged(names, tag) == [model]), model)] = model
    return tags


def _models(names: Iterable[str]) -> list[str]:
    """Each one's first file. One that is there both whole and split counts once, as whole."""
    files = {split_names(n)[0] for n in names if n.endswith(".gguf") and "mmproj" not in n.lower()}
    files = {n for n in files if not _COMPANION.search(n)} or files  # A model may be named Eagle.
    files = {n for n in files if "imatrix" not in n.lower() or _PRECISION.search(n)}
    # A model's own name may have a word such as MTP. Its drafter's name then has one more.
    words = {name: len(_DRAFTER_WORD.findall(name.rpartition("/")[2])) for name in files}
    files = {name for name in files if words[name] == min(words.values())}
    return sorted(n for n in files if not (SPLIT.search(n) and SPLIT.sub("", n) in files))


def _tagged(names: Collection[str], tag: str) -> list[str]:
    """Q4_K is not Q4_K_M, and F16 is not BF16. Any file's whole name serves as a tag too."""
    if tag in names and tag.endswith(".gguf"):
        return split_names(tag)[:1]
    word = re.compile(rf"(^|[-._/]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
    models = list(filter(word.search, _models(names)))
    # Beside a plain Q4_K_M, that tag means neither UD-Q4_K_M nor Q4_K_M-imatrix.
    variant = re.compile(rf"UD-{re.escape(tag)}|imatrix", re.IGNORECASE)
    return [name for name in models if not variant.search(name)] or models
