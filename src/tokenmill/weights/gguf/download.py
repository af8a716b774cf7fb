"""The GGUF files of a Hugging Face repository, and the one that a tag such as Q4_K_M names."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from tokenmill.errors import SetupError
from tokenmill.weights.gguf.header import SPLIT, split_names
from tokenmill.weights.hub import Repository

_DRAFTERS = "mtp|draft|drafter|dflash|dspark|eagle3?"
# An importance matrix or a drafter, by the name that llama.cpp's tools give it.
_COMPANION = re.compile(rf"(^|/)({_DRAFTERS}|imatrix)[-._/]|\.imatrix\.gguf$", re.IGNORECASE)
_DRAFTER_WORD = re.compile(rf"(?<![a-z])({_DRAFTERS})(?![a-z])", re.IGNORECASE)
PRECISION = re.compile(
    r"(?<![a-z\d])(UD-)?([IT]?Q\d\w*|B?FP?(16|32)|(FP?8|(MX|NV)FP4)\w*)(?=[-./])", re.IGNORECASE
)


class GgufFile(NamedTuple):
    """One precision of a repository's model. If it is split, `name` is its first part."""

    repository: Repository
    name: str
    tag: str
    size: int  # Of all its parts.
    is_cached: bool


def list_ggufs(repository: Repository, names: Collection[str]) -> list[GgufFile]:
    """The whole ones, of `names` and the cache, best first. Empty if they are several models."""
    cached = cached_ggufs(repository)
    names = {*names, *cached}
    tags = {tag: name for tag, name in gguf_tags(names).items() if not _lacking(name, names)}
    if len(set(map(stem, tags.values()))) != 1:
        return []
    parts = [part for name in tags.values() for part in split_names(name)]
    sizes = cached | repository.sizes([part for part in parts if part not in cached])
    files = [
        GgufFile(repository, n, tag, sum(sizes[p] for p in split_names(n)), not _lacking(n, cached))
        for tag, n in tags.items()
    ]
    # Weights are held in at most 16 bits, so float32 ranks just behind a file of half its size.
    return sorted(files, key=lambda f: -f.size * (0.45 if f.tag.endswith("32") else 1))


def cached_ggufs(repository: Repository) -> dict[str, int]:
    """The name and size of each GGUF file in the cache."""
    if not (folder := repository.cached([])):
        return {}
    files = filter(Path.exists, folder.rglob("*.gguf"))  # A link may have lost its file.
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}


def fetch_gguf(repository: Repository, tag: str, download: bool = True) -> Path:
    """A model that is cached whole needs no network. Without `download`, another stays remote."""
    if folder := repository.cached([]):
        cached = cached_ggufs(repository)
        if len(models := _tagged(cached, tag)) == 1 and not _lacking(models[0], cached):
            return folder / models[0]
    names = repository.files()
    if len(models := _tagged(names, tag)) != 1:
        offered = _models(names)
        remedy = f"after the colon, name one of {', '.join(models or offered)}"
        raise SetupError(
            f"{repository.name} has {len(models) or 'no'} GGUF files for {tag!r}; "
            + (remedy if offered else "leave out the tag, or name a GGUF repository")
        )
    if part := _lacking(models[0], names):
        raise SetupError(f"{repository.name} lacks the part {part}; name another tag")
    if not download:
        return repository.remote(models[0])
    return repository.download(split_names(models[0])) / models[0]


def gguf_tags(names: Collection[str]) -> dict[str, str]:
    """The models among these files, each under a tag that names it alone."""
    tags = {}
    for model in _models(names):
        precisions = [match[0] for match in PRECISION.finditer(model)][::-1]
        tags[next((tag for tag in precisions if _tagged(names, tag) == [model]), model)] = model
    return tags


def is_projector(name: str) -> bool:
    return name.endswith(".gguf") and "mmproj" in name.lower()


def _lacking(model: str, names: Collection[str]) -> str | None:
    """The first of its parts that is not among these files."""
    return next((part for part in split_names(model) if part not in names), None)


def stem(name: str) -> str:
    """What the names of one model's files share."""
    plain = PRECISION.sub("", SPLIT.sub("", name.rpartition("/")[2]))
    return re.sub(r"imat(rix)?|[-._]", "", plain.lower())


def _models(names: Iterable[str]) -> list[str]:
    """Each one's first file. One that is there both whole and split counts once, as whole."""
    files = {split_names(n)[0] for n in names if n.endswith(".gguf") and not is_projector(n)}
    files = {n for n in files if not _COMPANION.search(n)} or files  # A model may be named Eagle.
    files = {n for n in files if "imatrix" not in n.lower() or PRECISION.search(n)}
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
