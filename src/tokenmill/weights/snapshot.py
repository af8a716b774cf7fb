"""A Hugging Face model's folder in the local cache, with all of its small files.

Another program may have cached only the files that it needed. A missing one may change the results,
so the hub is asked once which files the model has, and the answer is kept in the cache.
"""

import logging
from collections.abc import Collection, Iterator
from pathlib import Path

from tokenmill.errors import SetupError
from tokenmill.weights.files import list_files, parse_json, read_json
from tokenmill.weights.gguf.download import gguf_tags
from tokenmill.weights.hub import Repository
from tokenmill.weights.modules import MODULES, POOLING, Module, read_modules
from tokenmill.weights.quantised.config import MODELOPT_FILE
from tokenmill.weights.shards import (
    PYTORCH,
    SAFETENSORS,
    has_weights,
    index_files,
    no_weights,
    weight_files,
)
from tokenmill.weights.vocabulary import settings
from tokenmill.weights.vocabulary.formats import tokenizer_files

logger = logging.getLogger(__name__)

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_PROCESSOR_FILES = "processor_config.json", "video_preprocessor_config.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    MODELOPT_FILE,
    "tokenizer.json",
    *settings.FILES,
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE,
    "preprocessor_config.json",
    *_PROCESSOR_FILES,
    MODULES,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    POOLING,
]
_WEIGHTS = SAFETENSORS, PYTORCH


def complete_snapshot(repository: Repository) -> Path | None:
    """The cache's folder, if it has the weights. Small files that it lacks are fetched."""
    if not ((folder := repository.cached([])) and can_start(folder)):
        return None
    has_media = read_json(folder / "config.json").keys() & {"vision_config", "audio_config"}
    small = [name for name in _SMALL_FILES if has_media or name not in _PROCESSOR_FILES]
    if _complete(repository, folder, small):
        for names in _module_files(folder):
            _complete(repository, folder, names)
    return folder


def _complete(repository: Repository, folder: Path, wanted: list[str]) -> bool:
    """Fetches those that the model has and the cache lacks. False if the hub is out of reach."""
    missing = [name for name in wanted if not (folder / name).exists()]
    pinned = repository.pinned(folder)
    offered = pinned.known_to_offer(folder, missing)
    try:
        if None in offered.values():
            names = pinned.files()
            offered = {name: name in names for name in missing}
        pinned.note_absent(folder, [name for name in missing if not offered[name]])
        if fetched := [name for name in missing if offered[name]]:
            pinned.download(fetched)
    except SetupError as error:
        _check_offline(repository, folder, offered, error)
        return False
    return True


def has_only_gguf(names: Collection[str]) -> bool:
    return bool(gguf_tags(names)) and not ("config.json" in names and has_weights(names))


def download_small_files(repository: Repository, offered: list[str]) -> Path:
    """The cache's folder. `offered` are the names of all the repository's files."""
    if "config.json" not in offered or has_only_gguf(offered):
        raise not_a_model(repository.name, offered)
    small = [name for name in _SMALL_FILES if name in offered]
    small += [name for name in tokenizer_files(offered) if name not in small]
    folder = repository.download(small + index_files(offered))
    repository.note_absent(folder, [name for name in _SMALL_FILES if name not in offered])
    for names in _module_files(folder):
        if wanted := [name for name in names if name in offered]:
            repository.pinned(folder).download(wanted)
    return folder


def _module_files(folder: Path) -> Iterator[list[str]]:
    """The files of sentence-transformers' modules. Each list goes by the files that came before."""
    modules = read_modules(parse_json(folder / MODULES) if (folder / MODULES).exists() else None)
    dense = [one for one in modules if one.kind == "Dense"]
    configs = [one.file("config.json") for one in modules if one.kind in ("Dense", "LogitScore")]

    def lacking() -> list[Module]:
        return [one for one in dense if not any((folder / one.file(x)).exists() for x in _WEIGHTS)]

    yield configs + [one.file(SAFETENSORS) for one in lacking()]
    yield [one.file(PYTORCH) for one in lacking()]


def not_a_model(model: str, names: Collection[str]) -> SetupError:
    """Says what a folder or repository without config.json holds."""
    if gguf_tags(names):
        return no_weights(model, names)
    if "adapter_config.json" in names:
        return SetupError(
            f"{model} is a LoRA adapter, with no config.json; "
            f"serve its base model with --lora NAME={model}"
        )
    if "params.json" in names:
        return SetupError(
            f"{model} has params.json and no config.json, so it is in Mistral's or Meta's own "
            "format; use a copy in the format of transformers"
        )
    inner = sorted(name for name in names if name.endswith("/config.json"))
    if inner:
        return SetupError(f"{model} has no config.json; give the folder that holds {inner[0]}")
    return SetupError(
        f"{model} has no config.json; "
        "for a GGUF model give the file, or the id and a tag, as in ID:Q4_K_M"
    )


def can_start(folder: Path) -> bool:
    names = list_files(folder)
    try:
        return "config.json" in names and bool(tokenizer_files(names) and weight_files(folder))
    except SetupError:
        return False


def _check_offline(
    repository: Repository, folder: Path, offered: dict[str, bool | None], error: SetupError
) -> None:
    """With no hub, a model starts from its cached files, unless there is a sign of missing ones."""
    lacked = [name for name, is_offered in offered.items() if is_offered]
    lacked = [name for name in lacked if name not in _PROCESSOR_FILES]  # Its text needs neither.
    if "tokenizer.json" in lacked and len(lacked) == 1:  # Another of its files serves.
        return
    headless = str(read_json(folder / "config.json").get("architectures")).endswith("Model']")
    # transformers notes the absent files that it looked for, and never looks for modules.json.
    unknown = offered.get(MODULES, False) is None
    if not lacked and headless and unknown and False in offered.values():
        lacked = ["its pooling files, if it has any"]
    if lacked:
        raise SetupError(
            f"the cached copy of {repository.name} lacks {', '.join(lacked)}; "
            f"start once with the hub in reach and a cache that can be written, "
            f"or give the folder {folder} to run without"
        ) from error
    logger.warning(
        f"the hub cannot be asked whether the cached copy of {repository.name} is whole, "
        "so it is used as it is"
    )
