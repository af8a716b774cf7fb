"""Downloaded models: fetching one, planning it from its files, and removing it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tokenmill.errors import SetupError
from tokenmill.options import Options
from tokenmill.startup.loader import GeneratorPlan, find_model, outline_model
from tokenmill.startup.pooler import PoolerPlan
from tokenmill.weights.downloads import Download, find_downloads
from tokenmill.weights.ollama_names import ollama_advice
from tokenmill.weights.source import ModelSource
from tokenmill.weights.tensor import files_of


def pull(options: Options) -> tuple[str, int]:
    """Fetches what a start would, and gives the model's name in the cache and its weights' bytes.

    A model that cannot run is refused before its weights.
    """
    path = os.path.expanduser(options.model)  # noqa: PTH111 (Path's raises for an unknown user)
    if os.path.lexists(path) or (path.endswith(".gguf") and ":" not in path):
        raise SetupError(f"{options.model} is a path; pull takes a Hugging Face id")
    tensors = outline_model(options, find_model(options)).tensors()
    files = files_of(tensors.values())
    links = {file.parent.resolve() / file.name for file in files}
    names = (one.name for one in find_downloads(options.download_dir) if links & one.files)
    return next(names, options.model), sum(file.stat().st_size for file in files)


def outline_download(
    download: Download, options: Options
) -> tuple[GeneratorPlan | PoolerPlan, ModelSource]:
    """Plans it and checks its weights' headers, with no network. `max_model_len` is only a cap."""
    source, cap = download.source(), options.max_model_len
    options = replace(options, model=download.name, max_model_len=None)
    plan = outline_model(options, source)
    if cap and cap < plan.context and isinstance(plan, GeneratorPlan):
        plan = outline_model(replace(options, max_model_len=cap), source)
    plan.tensors()
    return plan, source


def packed_copies(download: Download) -> list[Path]:
    """The quantised weights and draft copies in our own cache that were made from its files."""
    from tokenmill.backends.native.weight_cache import packed_files

    own = {Path(os.path.realpath(file)) for file in download.files}
    return [path for path, sources in packed_files().items() if sources and sources <= own]


def named_downloads(names: Sequence[str], cache: str | None) -> list[Download]:
    """Only a whole name matches, so that nothing else can be removed by mistake."""
    found = {one.name: one for one in find_downloads(cache)}
    for name in names:
        if name not in found:
            repository = name.partition(":")[0].lower()
            alike = [one for one in sorted(found) if one.lower().partition(":")[0] == repository]
            remedy = f"name {' or '.join(alike)}" if alike else ollama_advice(name)
            raise SetupError(
                f"{name[:200]} is not downloaded; {remedy or '`tokenmill list` has the names'}"
            )
    return [found[name] for name in dict.fromkeys(names)]


def remove(download: Download) -> int:
    """Deletes it and its packed copies, and gives their bytes."""
    copies = packed_copies(download)
    try:
        size = download.size + sum(copy.stat().st_size for copy in copies)
        download.delete()
        for copy in copies:
            copy.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(
            f"cannot remove {error.filename}: {error.strerror}; check who owns it"
        ) from error
    return size
