"""Finds the `mmproj` files that may belong to a GGUF model, on disk or in its repository."""

import functools
import logging
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from tokenmill.errors import SetupError
from tokenmill.weights.gguf.download import PRECISION, gguf_tags, is_projector, stem
from tokenmill.weights.hub import Repository

logger = logging.getLogger(__name__)

_ANY = "mmproj.gguf"  # The cache notes this as absent from a commit that has no projector at all.


class ProjectorFile(NamedTuple):
    path: Path
    is_doubtful: bool  # Several models share its folder, and its name does not tell whose it is.
    download: Callable[[], Path] | None = None  # If it is still on the hub.


def projector_files(model: Path, repository: Repository | None) -> Iterator[ProjectorFile]:
    """Best first. The hub is asked only if none is on disk, and only once if it has none either."""
    if repository and not model.is_absolute():  # A path on the hub is not.
        yield from _on_hub(model, repository, repository.files())
    elif beside := _beside(model):
        yield from beside
    elif repository and (folder := repository.cached([])):
        pinned = repository.pinned(folder)
        if pinned.is_noted_absent(folder, _ANY):
            return
        try:
            offered = _on_hub(model, pinned, pinned.files())
        except SetupError:
            logger.info(f"{model.name} reads only text: the hub cannot be asked for its mmproj")
            return
        if not offered:
            pinned.note_absent(folder, [_ANY])
        yield from offered


def _beside(model: Path) -> list[ProjectorFile]:
    """A repository may give each precision a folder, and keep its projectors above those."""
    root = folder = model.absolute().parent
    if PRECISION.match(f"{folder.name}/") or folder.parent.parent.name == "snapshots":
        root = folder.parent
    files = filter(Path.exists, {*root.glob("*.gguf"), *folder.glob("*.gguf")})
    names = [file.relative_to(root).as_posix() for file in files]
    return [ProjectorFile(root / name, doubt) for name, doubt in _ranked(model, names)]


def _on_hub(model: Path, repository: Repository, names: list[str]) -> list[ProjectorFile]:
    def download(name: str) -> Path:
        return repository.download([name]) / name

    return [
        ProjectorFile(repository.remote(name), doubt, functools.partial(download, name))
        for name, doubt in _ranked(model, names)
    ]


def _ranked(model: Path, names: Collection[str]) -> list[tuple[str, bool]]:
    """The projectors, each with whether it is doubtful. Towers are held in 16 bits at most."""

    def is_its_own(name: str) -> bool:
        own = stem(name).replace("mmproj", "").removesuffix("gguf")
        return bool(own) and stem(model.name).startswith(own)

    def rank(name: str) -> tuple[object, ...]:
        lacks = (not re.search(f"fp?{bits}", name, re.IGNORECASE) for bits in (16, 32))
        return not is_its_own(name), -len(stem(name)) * is_its_own(name), *lacks, name

    is_shared = len(set(map(stem, gguf_tags(names).values()))) > 1
    projectors = sorted(filter(is_projector, names), key=rank)
    return [(name, is_shared and not is_its_own(name)) for name in projectors]
