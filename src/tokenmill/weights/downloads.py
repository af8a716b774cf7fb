"""The models in the Hugging Face cache, whichever program put them there. This uses no network."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.errors import SetupError
from tokenmill.weights.folder import ModelFolder
from tokenmill.weights.gguf.download import gguf_tags, is_projector
from tokenmill.weights.gguf.header import split_names
from tokenmill.weights.gguf.model import GgufModel
from tokenmill.weights.hub import download_folder, snapshot_in
from tokenmill.weights.shards import has_weights
from tokenmill.weights.snapshot import can_start
from tokenmill.weights.source import ModelSource


@dataclass(frozen=True)
class Download:
    """One model in the cache: a repository, or one precision of a GGUF repository."""

    name: str  # As `serve` takes it.
    root: Path  # The repository's folder.
    path: Path | None  # Its snapshot or first GGUF file in the main revision, if that is whole.
    files: frozenset[Path]  # Those of every revision, and what a killed download has left.
    size: int
    modified: float

    def source(self) -> ModelSource:
        if not self.path:
            raise SetupError(
                f"it is incomplete, or no model; `tokenmill pull {self.name}` completes a model"
            )
        return ModelFolder(self.path) if self.path.is_dir() else GgufModel(self.path)

    def delete(self) -> None:
        """Nothing outside the cache goes, even if a link leads there, nor another tag's blob."""
        from huggingface_hub import DeleteCacheStrategy

        none, others = frozenset[Path](), _files(self.root) - self.files
        blobs = set(map(_target, self.files)) - set(map(_target, others))
        blobs = blobs.intersection(self.root.glob("blobs/*")) - self.files
        # With `cache_dir`, it also frees the blobs that repositories share, once none uses them.
        nothing = DeleteCacheStrategy(0, none, none, none, none, cache_dir=self.root.parent)
        replace(nothing, files=self.files, blobs=frozenset(blobs)).execute()
        for blob in blobs:  # The hub's client only logs one that it may not delete.
            if os.path.lexists(blob):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(blob))
        if not others:
            replace(nothing, repos=frozenset([self.root])).execute()


def find_downloads(cache: str | None = None) -> list[Download]:
    """The newest first."""
    found = list[Download]()
    for root in download_folder(cache).resolve().glob("models--*"):
        with contextlib.suppress(OSError):  # It is another user's, or is being deleted.
            found += _in_repository(root)
    return sorted(found, key=lambda one: (-one.modified, one.name))


def _in_repository(root: Path) -> Iterator[Download]:
    def inner_name(file: Path) -> str:
        return "/".join(file.relative_to(root).parts[2:])

    repository = root.name.removeprefix("models--").replace("--", "/")
    main, rest = snapshot_in(root), _files(root)
    tags = gguf_tags(set(map(inner_name, rest)))
    for tag, first in tags.items():
        parts = split_names(first)
        files = {file for file in rest if inner_name(file) in parts}
        if len(tags) == 1:  # Tags share their projectors, which go with the last.
            files |= {file for file in rest if is_projector(inner_name(file))}
        path = main / first if main and all((main / part).exists() for part in parts) else None
        yield _measured(f"{repository}:{tag}", root, path, files)
        rest -= files
    if tags:  # A drafter stays until the last tag has gone.
        rest = {file for file in rest if file.suffix != ".gguf"}
    is_interrupted = any(file.suffix == ".incomplete" for file in rest)
    if not tags or is_interrupted or has_weights(set(map(inner_name, rest))):
        yield _measured(repository, root, main if main and can_start(main) else None, rest)


def _files(root: Path) -> set[Path]:
    """Broken links count too. The walk follows no link to a folder."""
    walk = os.walk(root / "snapshots")
    files = {Path(folder, name) for folder, _, names in walk for name in names}
    return files.union(root.glob("blobs/*.incomplete"))


def _target(file: Path) -> Path:
    """One step along a link. A blob may itself be a link to one that repositories share."""
    return Path(os.path.normpath(file.parent / file.readlink())) if file.is_symlink() else file


def _measured(name: str, root: Path, path: Path | None, files: Iterable[Path]) -> Download:
    files = frozenset(files)
    stats = [blob.stat() for blob in set(map(_target, files)) if blob.exists()]
    modified = max((stat.st_mtime for stat in stats), default=root.stat().st_mtime)
    return Download(name, root, path, files, sum(stat.st_size for stat in stats), modified)
