"""The registry of a server that was given no model: all that are downloaded, as they come and go.

A model is first looked at when a request names it or asks for the list. Its plan is then dropped,
since dozens of them would hold much memory, and made again for each load.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tokenmill.engine.local import FairLock
from tokenmill.errors import SetupError
from tokenmill.kv_cache.events import KVEventLog
from tokenmill.options import Options
from tokenmill.server.model_registry import AnyService, LocalModel, ModelDetails, ModelRegistry
from tokenmill.startup.devices import choose_device
from tokenmill.startup.downloads import outline_download
from tokenmill.startup.loader import GeneratorPlan, plan_model
from tokenmill.startup.placement import available_memory
from tokenmill.weights.downloads import Download, find_downloads
from tokenmill.weights.hub import Repository
from tokenmill.weights.snapshot import complete_snapshot

logger = logging.getLogger(__name__)

_CACHE_SHARE = 4  # A generator's KV cache may take one part in so many of the budget.


def list_downloads(options: Options, aliases: Mapping[str, str]) -> ModelRegistry[LocalModel]:
    """It is empty until its first scan."""
    options = replace(options, device=choose_device(options))
    names = {one.name for one in find_downloads(options.download_dir)}
    for alias, name in aliases.items():
        if name not in names or alias in names:
            raise SetupError(
                f"the alias {alias} needs a name of its own, and a model in `tokenmill list`"
            )
    if not names:
        logger.warning("no model is downloaded yet; `tokenmill pull` adds one while this runs")
    budget = available_memory(options)
    return ModelRegistry([], budget, options.download_dir, _Scanner(options, aliases, budget).scan)


class _Seen(NamedTuple):
    download: Download
    model: LocalModel | None  # None if it cannot run.


class _Scanner:
    """Turns the cache's downloads into models, once each."""

    def __init__(self, options: Options, aliases: Mapping[str, str], budget: int) -> None:
        self._options, self._aliases, self._budget = options, aliases, budget
        self._step_lock = FairLock()
        self._seen: dict[str, _Seen] = {}

    def scan(self, name: str | None) -> list[LocalModel]:
        downloads = find_downloads(self._options.download_dir)
        known = {one.name: seen for one in downloads if (seen := self._still_true(one))}
        named = [one for one in downloads if one.name == self._aliases.get(name or "", name)]
        for group in named, downloads:
            for one in group:
                known[one.name] = known.get(one.name) or _Seen(one, self._try_model(one))
            if any(known[one.name].model for one in named):
                break
        self._seen = known
        in_order = (known[one.name].model for one in downloads if one.name in known)
        return list(filter(None, in_order))

    def _still_true(self, download: Download) -> _Seen | None:
        """A model stays as long as its revision does. A failure is tried again on any change."""
        if not (seen := self._seen.get(download.name)):
            return None
        is_same = seen.download.path == download.path if seen.model else seen.download == download
        return seen if is_same else None

    def _try_model(self, download: Download) -> LocalModel | None:
        try:
            return self._model(download) if download.path else None  # It may be on its way.
        except Exception as error:  # Whatever its files hold, the others are served.
            is_ours = isinstance(error, SetupError)
            logger.warning(f"{download.name} is not served: {error}", exc_info=not is_ours)
            return None

    def _model(self, download: Download) -> LocalModel:
        name, quantization = download.name, self._options.quantization
        # auto chooses at each load, within the room that the widest precision would get.
        widest = "none" if quantization == "auto" else quantization
        outline, source = outline_download(download, replace(self._options, quantization=widest))
        needs, generates = outline.footprint(), isinstance(outline, GeneratorPlan)
        has_share = generates and not self._options.kv_cache_tokens
        share = self._budget // _CACHE_SHARE if has_share else 0
        size = min(needs.weights + max(needs.rest, share), self._budget)
        options = replace(outline.options, memory=size, quantization=quantization)
        if needs.optional and size + needs.optional <= self._budget:  # Its towers come on top.
            size, bounds = size + needs.optional, options.media_bounds()
            image, video = bounds["image"], bounds["video"]
            options = replace(options, memory=size, max_image_tokens=image, max_video_tokens=video)
        event_log = KVEventLog(name) if generates else None

        def check() -> None:
            outline_download(download, self._options)

        def load() -> AnyService:
            if download.path and download.path.is_dir():  # As for a model that is named.
                complete_snapshot(Repository(name, cache=options.download_dir))
            plan = plan_model(options, download.source())
            if plan.task != model.task:
                self._seen.pop(name, None)
                raise SetupError("the files that it lacked change its task; ask again")
            if isinstance(plan, GeneratorPlan):
                return plan.open(self._step_lock, event_log)
            return plan.open(self._step_lock)

        def generator() -> GeneratorPlan:
            plan, _ = outline_download(download, self._options)
            assert isinstance(plan, GeneratorPlan)
            return plan

        details = ModelDetails.of(outline, source, needs.weights)
        model = LocalModel(
            name,
            outline.task,
            outline.context,
            aliases=tuple(alias for alias, one in self._aliases.items() if one == name),
            details=replace(details, modified=download.modified),
            load=load,
            check=check,
            size=size,
            event_log=event_log,
        )
        if generates:
            model.traits = cache(lambda: generator().traits())
            model.model_info = lambda: generator().model_info()
        return model
