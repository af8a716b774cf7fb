"""All that loading asks of a model's files, whatever their format."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import tokenizers

from tokenmill.errors import SetupError
from tokenmill.weights.coding import Coding
from tokenmill.weights.draft_heads import HeadKind
from tokenmill.weights.folder import ModelFolder
from tokenmill.weights.gguf.download import GgufFile, cached_ggufs, fetch_gguf, list_ggufs
from tokenmill.weights.hub import HubError, Repository
from tokenmill.weights.ollama_names import ollama_advice
from tokenmill.weights.snapshot import complete_snapshot, has_only_gguf
from tokenmill.weights.tensor import Shapes, Tensors


class ModelSource(Protocol):
    """A model's files. Settings and tensors have the names of a Hugging Face folder's."""

    def config(self) -> dict[str, Any]: ...

    def generation_config(self) -> dict[str, Any]: ...

    def settings(self, name: str) -> Any:
        """What another of its JSON files holds, or None."""

    def has_tokenizer(self) -> bool: ...

    def tokenizer(self) -> tokenizers.Tokenizer:
        """A new one on each call."""

    def tokenizer_digest(self) -> str:
        """Of the files that it is read from, other than those that hold the weights."""

    def tokenizer_config(self) -> dict[str, Any]: ...

    def chat_template(self) -> str | None: ...

    def transformers_tokenizer(self) -> Any: ...

    def codings(self, shapes: Shapes) -> dict[str, Coding]:
        """Those of the quantised tensors. This downloads no weights."""

    def check_part(self, shapes: Shapes) -> None:
        """Refuses if it lacks these tensors, whatever else it has. It goes by headers."""

    def tensors(self, shapes: Shapes) -> Tensors:
        """The model's tensors, which must be those in `shapes`."""

    def head_tensors(self, kind: HeadKind, shapes: Shapes, layers: int) -> Tensors:
        """Likewise a draft head's, for a target of so many layers. Empty if the files have none."""


def open_source(
    model: str,
    revision: str | None = None,
    cache: str | None = None,
    choose: Callable[[list[GgufFile]], ModelSource] | None = None,
) -> ModelSource:
    """`model` is a folder, a GGUF file, a Hugging Face id, or an id and a GGUF's tag.

    A GGUF repository with no tag needs `choose`. Weights are downloaded only by `tensors`.
    """
    path, (name, colon, tag) = Path(model).expanduser(), model.partition(":")
    if path.is_dir():
        return ModelFolder(path)
    if path.exists() or (path.suffix == ".gguf" and not colon):
        from tokenmill.weights.gguf.model import GgufModel  # Its tables would slow every start.

        return GgufModel(path)
    if advice := ollama_advice(model):
        raise SetupError(advice)
    repository = Repository(name, revision, cache)
    if colon:
        return open_gguf(repository, tag)
    if folder := complete_snapshot(repository):
        return ModelFolder(folder)
    try:
        offered = repository.files()
        files = list_ggufs(repository, offered) if choose and has_only_gguf(offered) else []
    except HubError:
        if not (choose and (files := list_ggufs(repository, cached_ggufs(repository)))):
            raise
    return choose(files) if choose and files else ModelFolder.download(repository, offered)


def open_gguf(repository: Repository, tag: str) -> ModelSource:
    from tokenmill.weights.gguf.model import GgufModel

    file = fetch_gguf(repository, tag, download=False)
    cached = file.is_absolute()  # A path on the hub is not.
    return GgufModel(file, None if cached else lambda: fetch_gguf(repository, tag), repository)
