"""A repository on Hugging Face, and the local cache of it."""

import contextlib
import glob
import io
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path, PosixPath
from typing import Any, BinaryIO, ClassVar, cast
from urllib.parse import quote

from tokenmill.errors import SetupError
from tokenmill.host import can_write
from tokenmill.weights.ollama_names import search_advice

_DOWNLOADS = 8  # At once.
_WAIT_SECONDS = 20
_RANGE_BYTES = 1 << 20
_MOVE_CACHE = "set HF_HOME to a folder that this user can write to"

Watcher = Callable[[str, int, int], None]  # Is told a file's name, its bytes so far, and its size.
watcher = ContextVar[Watcher | None]("watcher", default=None)  # It may raise, to end a download.


class HubError(SetupError):
    """The hub or its cache failed, or withheld a model. It says nothing of a file's content."""


class _RemotePath(PosixPath):
    """OWNER/NAME@REVISION/FILE. Of a path's calls on its file it has only `open`, to read."""

    repository: ClassVar["Repository"]  # Of the class, which `with_name` keeps.

    def open(self, mode: str) -> Any:  # type: ignore[override]
        return self.repository.open(str(self).partition("@")[2].partition("/")[2])


class _RemoteFile(io.RawIOBase):
    """Each read is a request for a range. HfFileSystem would need listings that mirrors lack."""

    def __init__(self, url: str) -> None:
        from huggingface_hub import get_hf_file_metadata

        self._url, self._size, self._position = url, get_hf_file_metadata(url).size or 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        import huggingface_hub

        utils: Any = huggingface_hub.utils  # It declares no exports.
        start, stop = self._position, min(self._position + len(buffer), self._size)
        if start >= stop:
            return 0
        headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        reply = utils.http_backoff("GET", self._url, headers=headers, timeout=_WAIT_SECONDS)
        utils.hf_raise_for_status(reply)
        data = reply.content if reply.status_code == 206 else reply.content[start:stop]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def download_folder(given: str | None) -> Path:
    from huggingface_hub import constants

    try:
        return Path(given or constants.HF_HUB_CACHE).expanduser()
    except RuntimeError as error:
        raise SetupError(f"this user has no home for downloads; {_MOVE_CACHE}") from error


def snapshot_in(root: Path, revision: str | None = None) -> Path | None:
    """A branch, tag or commit's folder, in a repository's folder of the cache."""
    commit = revision or "main"
    with contextlib.suppress(OSError, ValueError):
        commit = (root / "refs" / commit).read_text().strip()
    folder = root / "snapshots" / commit
    return folder if commit.isalnum() and os.path.isdir(folder) else None  # noqa: PTH112


def _progress_bar(name: str, watch: Watcher | None, is_over: threading.Event) -> Any:
    """The hub's class of bar, for one file. An update ends the download once that `is_over`."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        _done = 0  # A bar that is hidden keeps no count.

        def update(self, n: float = 1) -> bool | None:
            if is_over.is_set():
                raise CancelledError
            self._done += int(n)
            if watch:
                watch(name, self._done, int(self.total or 0))
            return super().update(n)

        def update_transfer(self, n: float = 1) -> None:
            """With this method, a download through Xet has one bar and not two."""

    return Bar


def _absence(folder: Path, name: str) -> Path:
    """The empty file by which the cache marks `name` as absent from a snapshot's commit."""
    return folder.parents[1] / ".no_exist" / folder.name / name


@dataclass(frozen=True)
class Repository:
    """A model on Hugging Face at one revision, with the folder of the cache that it goes to."""

    name: str
    revision: str | None = None
    cache: str | None = None

    def __post_init__(self) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

    def pinned(self, folder: Path) -> "Repository":
        """At the commit of this snapshot, which is the folder's name."""
        return replace(self, revision=folder.name)

    def cached(self, names: list[str]) -> Path | None:
        """The cache's folder, unless it is known to lack one of `names`. This uses no network."""
        root = self._folder() / f"models--{self.name.replace('/', '--')}"
        if not names and (found := snapshot_in(root, self.revision)):
            return found  # Importing the hub's client would take 0.1 s.
        from huggingface_hub import errors, snapshot_download

        try:
            folder = snapshot_download(
                self.name,
                revision=self.revision,
                cache_dir=self._folder(),
                allow_patterns=list(map(glob.escape, names)),
                local_files_only=True,
            )
        except errors.HFValidationError as error:
            raise SetupError(
                f"{self.name} is neither a folder nor a Hugging Face id; check the spelling"
            ) from error
        except errors.LocalEntryNotFoundError:
            return None
        except PermissionError as error:
            raise SetupError(f"cannot read {error.filename}; {_MOVE_CACHE}") from error
        return Path(folder)

    def known_to_offer(self, folder: Path, names: list[str]) -> dict[str, bool | None]:
        """Whether the commit in `folder` has each file, or None if the cache does not tell."""
        if all(self.is_noted_absent(folder, name) for name in names):
            return dict.fromkeys(names, False)
        from huggingface_hub import errors, get_cached_repo_tree

        try:  # `hf download` leaves a listing.
            tree = get_cached_repo_tree(self.name, revision=folder.name, cache_dir=self._folder())
        except errors.CachedRepoTreeNotFoundError:
            return {name: False if _absence(folder, name).exists() else None for name in names}
        listed = {file.path for file in tree}
        return {name: name in listed for name in names}

    def is_noted_absent(self, folder: Path, name: str) -> bool:
        return _absence(folder, name).exists()

    def note_absent(self, folder: Path, names: list[str]) -> None:
        """Records that the commit in `folder` has no such files, as huggingface_hub would."""
        with contextlib.suppress(OSError):  # The hub is then asked again at the next start.
            for mark in (_absence(folder, name) for name in names):
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()

    def files(self) -> list[str]:
        from huggingface_hub import model_info

        with self.explained():
            info = model_info(self.name, revision=self.revision, timeout=_WAIT_SECONDS)
        return [file.rfilename for file in info.siblings or ()]

    def sizes(self, names: list[str]) -> dict[str, int]:
        """The bytes in each file. Each is asked for, since a mirror's listing may not have them."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        def size(name: str) -> int:
            url = hf_hub_url(self.name, name, revision=self.revision)
            return get_hf_file_metadata(url, timeout=_WAIT_SECONDS).size or 0

        with self.explained(), ThreadPoolExecutor(_DOWNLOADS) as pool:
            return dict(zip(names, pool.map(size, names), strict=True))

    def header(self, name: str) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The type and shape of each tensor in a safetensors file. Only its start is fetched."""
        from huggingface_hub import errors, parse_safetensors_file_metadata

        try:
            with self.explained():
                found = parse_safetensors_file_metadata(self.name, name, revision=self.revision)
        except errors.SafetensorsParsingError as error:
            raise SetupError(f"{name} of {self.name} is damaged; use another revision") from error
        return {key: (one.dtype, tuple(one.shape)) for key, one in found.tensors.items()}

    def remote(self, name: str) -> Path:
        """A file that stays on the hub. Only the parts that are read are fetched."""
        kind = type("RemotePath", (_RemotePath,), {"repository": self})
        return cast(Path, kind(f"{self.name}@{quote(self.revision or 'main', safe='')}", name))

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """Reads a file from the cache if it is there, and otherwise in ranges from the hub."""
        import huggingface_hub as hub

        with self.explained():
            local = hub.try_to_load_from_cache(self.name, name, self._folder(), self.revision)
            url = hub.hf_hub_url(self.name, name, revision=self.revision)
            raw = io.FileIO(local) if isinstance(local, str) else _RemoteFile(url)
            with io.BufferedReader(raw, _RANGE_BYTES) as file:
                yield file

    def download(self, names: list[str]) -> Path:
        """The cache's folder for the commit that all of them come from."""
        from huggingface_hub import HfApi, hf_hub_download

        if not can_write(folder := self._folder()):
            raise SetupError(f"cannot download {self.name} into {folder}; {_MOVE_CACHE}")
        watch, is_over = watcher.get(), threading.Event()

        def fetch(name: str) -> str:
            bar = _progress_bar(name, watch, is_over)
            return hf_hub_download(
                self.name, name, revision=commit, cache_dir=self.cache, tqdm_class=bar
            )

        with self.explained(), ThreadPoolExecutor(_DOWNLOADS) as pool:
            commit = HfApi().resolve_revision(
                self.name, revision=self.revision, cache_dir=self.cache
            )
            try:
                first, *_ = pool.map(fetch, names)
            except KeyboardInterrupt:  # Or the pool would wait for gigabytes.
                is_over.set()
                raise
        return Path(first).parents[names[0].count("/")]

    def _folder(self) -> Path:
        return download_folder(self.cache)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        import httpx2
        from huggingface_hub import errors

        model = self.name
        try:
            yield
        except errors.GatedRepoError as error:
            raise HubError(
                f"{model} is gated; accept its terms at https://huggingface.co/{model}, "
                "then run `hf auth login` or set HF_TOKEN"
            ) from error
        except errors.RepositoryNotFoundError as error:
            other = "set HF_TOKEN if it is private" if "/" in model else search_advice(model)
            raise HubError(
                f"{model} is neither a folder nor a model on Hugging Face; check the spelling, "
                f"or {other}"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise HubError(f"{model} has no revision {self.revision}; name another") from error
        except PermissionError as error:
            raise HubError(f"cannot use {error.filename}; {_MOVE_CACHE}") from error
        except (OSError, httpx2.HTTPError) as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise HubError(
                f"{model} is not cached and could not be downloaded ({cause}); "
                "check the name, the network and the disk, or give a folder"
            ) from error
