"""From a Hugging Face id or a path to a folder. A model that is cached whole needs no network."""

import os
from pathlib import Path

from tokenmill.errors import SetupError
from tokenmill.weights.safetensors import INDEX, weight_files

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INDEX,
]


class ModelSource:
    """`folder` has the small files at once, so that a model can be refused before its weights."""

    def __init__(self, model: str, revision: str | None = None, cache: str | None = None) -> None:
        self._model, self._revision, self._cache = model, revision, cache
        path = Path(model).expanduser()
        if path.is_dir():
            self.folder, self._complete = path, True
        elif path.exists():
            raise SetupError(f"{model} is a file; give the folder that holds config.json")
        else:
            os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
            cached = self._cached()
            self.folder, self._complete = cached or self._download(_SMALL_FILES), bool(cached)

    def fetch_weights(self) -> None:
        if not self._complete:
            self._revision = self.folder.name  # The commit that the small files came from.
            self._download([file.name for file in weight_files(self.folder)])

    def _cached(self) -> Path | None:
        from huggingface_hub import errors

        try:
            folder = self._snapshot(_SMALL_FILES, local_files_only=True)
        except errors.HFValidationError as error:
            raise SetupError(
                f"{self._model} is neither a folder nor a Hugging Face id; check the spelling"
            ) from error
        except errors.LocalEntryNotFoundError:
            return None
        # Another program may have fetched only the files that it needed.
        small = (
            folder / name for name in ("config.json", "tokenizer.json", "tokenizer_config.json")
        )
        return folder if all(file.exists() for file in (*small, *weight_files(folder))) else None

    def _snapshot(self, names: list[str], *, local_files_only: bool) -> Path:
        from huggingface_hub import snapshot_download

        return Path(
            snapshot_download(
                self._model,
                revision=self._revision,
                cache_dir=self._cache,
                allow_patterns=names,
                local_files_only=local_files_only,
            )
        )

    def _download(self, names: list[str]) -> Path:
        import httpx2
        from huggingface_hub import errors

        model = self._model
        try:
            return self._snapshot(names, local_files_only=False)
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
            raise SetupError(f"{model} has no revision {self._revision}; name another") from error
        except (OSError, httpx2.HTTPError) as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise SetupError(
                f"{model} is not cached and could not be downloaded ({cause}); "
                "check the name, the network and the disk, or give a folder"
            ) from error
