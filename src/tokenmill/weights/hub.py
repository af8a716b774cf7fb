"""A repository on Hugging Face, and the local cache of it."""

import contextlib
import glob
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tokenmill.errors import SetupError

_DOWNLOADS = 8  # At once.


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
                cache_dir=self.cache,
                allow_patterns=list(map(glob.escape, names)),
                local_files_only=True,
            )
        except errors.HFValidationError as error:
            raise SetupError(
                f"{self.name} is neither a folder nor a Hugging Face id; check the spelling"
            ) from error
        except errors.LocalEntryNotFoundError:
            return None
        return Path(folder)

    def files(self) -> list[str]:
        from huggingface_hub import model_info

        with self._explained():
            info = model_info(self.name, revision=self.revision)
        return [file.rfilename for file in info.siblings or ()]

    def header(self, name: str) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The type and shape of each tensor in a safetensors file. Only its start is fetched."""
        from huggingface_hub import errors, parse_safetensors_file_metadata

        try:
            with self._explained():
                found = parse_safetensors_file_metadata(self.name, name, revision=self.revision)
        except errors.SafetensorsParsingError as error:
            raise SetupError(f"{name} of {self.name} is damaged; use another revision") from error
        return {key: (one.dtype, tuple(one.shape)) for key, one in found.tensors.items()}

    def download(self, names: list[str]) -> Path:
        """The cache's folder for the commit that all of them come from."""
        from huggingface_hub import HfApi, hf_hub_download

        with self._explained(), ThreadPoolExecutor(_DOWNLOADS) as pool:
            commit = HfApi().resolve_revision(
                self.name, revision=self.revision, cache_dir=self.cache
            )
            fetch = partial(hf_hub_download, self.name, revision=commit, cache_dir=self.cache)
            first, *_ = pool.map(fetch, names)
        return Path(first).parents[names[0].count("/")]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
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
        except (OSError, httpx2.HTTPError) as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise SetupError(
                f"{model} is not cached and could not be downloaded ({cause}); "
                "check the name, the network and the disk, or give a folder"
            ) from error
