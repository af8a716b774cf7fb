"""Finds the draft heads that come in files of their own: Gemma 4's assistants, and EAGLE-3."""

import logging
import re
from pathlib import Path

from tokenmill.backends.graph import Graph
from tokenmill.errors import SetupError
from tokenmill.models.config import Config
from tokenmill.models.draft_heads.eagle3 import eagle3, is_eagle3
from tokenmill.models.draft_heads.gemma4_assistant import ASSISTANTS, gemma4_assistant
from tokenmill.models.draft_heads.head import DraftHead
from tokenmill.options import Options
from tokenmill.weights.files import list_files
from tokenmill.weights.folder import ModelFolder
from tokenmill.weights.hub import Repository
from tokenmill.weights.shards import has_weights
from tokenmill.weights.source import ModelSource

logger = logging.getLogger(__name__)

_GEMMA_SIZE = re.compile(r"gemma-4-(e?\d+b(?:-a\d+b)?)-it", re.IGNORECASE)


def separate_head(config: Config, target: Graph) -> DraftHead | None:
    """None if the config is not a head's."""
    if _is_assistant(config):
        return gemma4_assistant(config, target)
    return eagle3(config, target) if is_eagle3(config) else None


def local_head(name: str, options: Options) -> ModelSource | None:
    """A head in a folder or in the hub's cache, where it needs no tokenizer. It uses no network."""
    try:
        path = Path(name).expanduser()
        folder = path if path.exists() else Repository(name, None, options.download_dir).cached([])
        if not (folder and folder.is_dir() and has_weights(list_files(folder))):
            return None
        config = Config((source := ModelFolder(folder)).config())
    except SetupError:
        return None
    return source if _is_assistant(config) or is_eagle3(config) else None


def find_assistant(options: Options, config: Config) -> tuple[str, ModelSource] | None:
    """That of a Gemma 4, if it is on this machine: under the model's name, or under Google's."""
    if not str(config.get("model_type")).startswith("gemma4"):
        return None
    model = str(options.model).rstrip("/")
    official = [f"google/gemma-4-{s.upper()}-it-assistant" for s in _GEMMA_SIZE.findall(model)[-1:]]
    for name in f"{model}-assistant", *official:
        if source := local_head(name, options):
            return name, source
    for name in official:
        logger.info(
            f"--speculative {name} would download a head that speeds up one stream with the same "
            "output; later starts then use it unasked"
        )
    return None


def _is_assistant(config: Config) -> bool:
    return str(config.get("model_type")) in ASSISTANTS
