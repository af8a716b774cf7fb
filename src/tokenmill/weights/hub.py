"""A repository on Hugging Face, and the local cache of it."""

import contextlib
import glob
import io
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PosixPath
from typing import Any
from urllib.parse import quote

from tokenmill.errors import SetupError
from tokenmill.host import can_write

_DOWNLOADS = 8  # At once.
_RANGE_BYTES = 1 << 20
_MOVE_CACHE = "set HF_HOME to a folder that this user can write to"


class _RemotePath(PosixPath):
    """OWNER/NAME@REVISION/FILE. Of a path's calls on its file it has only `open`, to read."""

    @contextlib.contextmanager
    def open(self, mode: str) -> Iterator[Any]:  # type: ignore[override]
        from huggingface_hub import HfFileSystem

        with (
            Repository(str(self).partition("@")[0]).explained(),
            HfFileSystem().open(str(self), mode, block_size=_RANGE_BYTES) as file,
        ):
            yield io.BufferedReader(file)


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None
    cache: str | None = None

    def __post_init__(self) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

    def cached(self, names: list[str]) -> Path | None:
        """The cache's folder, unless it is known to lack one of `names`. This uses no network."""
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

    def files(self) -> list[str]:
        from huggingface_hub import model_info

        with self.explained():
            info = model_info(self.name, revision=self.revision)
        return [file.rfilename for file in info.siblings or ()]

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
        return _RemotePath(f"{self.name}@{quote(self.revision or 'main', safe='')}", name)

    def download(self, names: list[str]) -> Path:
        """The cache's folder for the commit that all of them come from."""
        from huggingface_hub import HfApi, hf_hub_download

        if not can_write(folder := self._folder()):
            raise SetupError(f"cannot download {self.name} into {folder}; {_MOVE_CACHE}")
        with self.explained(), ThreadPoolExecutor(_DOWNLOADS) as pool:
            commit = HfApi().resolve_revision(
                self.name, revision=self.revision, cache_dir=self.cache
            )
            fetch = partial(hf_hub_download, self.name, revision=commit, cache_dir=self.cache)
            first, *_ = pool.map(fetch, names)
        return Path(first).parents[names[0].count("/")]

    def _folder(self) -> Path:
        from huggingface_hub import constants

        try:
            return Path(self.cache or constants.HF_HUB_CACHE).expanduser()
        except RuntimeError as error:
            raise SetupError(f"this user has no home for downloads; {_MOVE_CACHE}") from error

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        import httpx2
        from huggingface_hub import errors

        model = self.name
        try:
            yield
        except errors.GatedRepoError as error:
            raise SetupError(
                f"{model} is gated; accept its terms at https://huggingface.co/{model}, "
                "then run `hf auth login` or set HF_TOKEN"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise SetupError(
                f"{model} is neither a folder nor a model on Hugging Face; check the spelling, "
                "or set HF_TOKEN if it is private"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise SetupError(f"{model} has no revision {self.revision}; name another") from error
        except PermissionError as error:
            raise SetupError(f"cannot use {error.filename}; {_MOVE_CACHE}") from error
        except (OSError, httpx2.HTTPError) as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise SetupError(
                f"{model} is not cached and could not be downloaded ({cause}); "
                "check the name, the network and the disk, or give a folder"
            ) from error
