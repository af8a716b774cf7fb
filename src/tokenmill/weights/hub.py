"""A repository on Hugging Face, and the local cache of it."""

import contextlib
import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenmill.errors import SetupError


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None
    cache: str | None = None

    def __post_init__(self) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

    def cached(self, names: list[str]) -> Path | None:
        """The cache's folder, unless it is known to lack one of `names`. This uses no network."""
        from huggingface_hub import errors

        try:
            return self._snapshot(names, local_files_only=True)
        except errors.HFValidationError as error:
            raise SetupError(
                f"{self.name} is neither a folder nor a Hugging Face id; check the spelling"
            ) from error
        except errors.LocalEntryNotFoundError:
            return None

    def files(self) -> list[str]:
        from huggingface_hub import list_repo_files

        with self._explained():
            return list_repo_files(self.name, revision=self.revision)

    def download(self, names: list[str]) -> Path:
        with self._explained():
            return self._snapshot(names, local_files_only=False)

    def _snapshot(self, names: list[str], *, local_files_only: bool) -> Path:
        from huggingface_hub import snapshot_download

        return Path(
            snapshot_download(
                self.name,
                revision=self.revision,
                cache_dir=self.cache,
                allow_patterns=list(map(glob.escape, names)),
                local_files_only=local_files_only,
            )
        )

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
