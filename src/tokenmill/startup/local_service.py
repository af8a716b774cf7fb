"""A generator in this process, with what a trainer needs: pause, sleep and updates of weights.

An update frees the model, and opens it again as a start would. So it gives the bits of a fresh
start, and never holds two copies.
"""

import contextlib
import logging
import os
import threading
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenmill.engine.core import Core
from tokenmill.engine.interface import DEFAULT_VERSION, Request, WeightsLabel
from tokenmill.engine.local import PAUSE_MODES, FairLock, LocalEngine
from tokenmill.errors import RequestError, SetupError, check_range
from tokenmill.frontend.service import Service, WeightsIdentity
from tokenmill.startup.adapters import AdapterReader
from tokenmill.startup.checkpoints import Checkpoint
from tokenmill.startup.devices import release_memory
from tokenmill.startup.opening import ModelOpener
from tokenmill.weights.safetensors import Header
from tokenmill.weights.updates import UpdateFolder

logger = logging.getLogger(__name__)

# A folder, or named arrays or tensors.
Weights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]

_MEMORY_TAGS = frozenset({"weights", "kv_cache"})
_TAGS = _MEMORY_TAGS | {"scheduling"}
_POLL_SECONDS = 0.005
_LONGEST = 200  # Characters in a version.


class LocalService(Service):
    """A `Service` whose model can be paused, freed and updated. Those calls block, in turn."""

    engine: LocalEngine[Request]

    def __init__(
        self,
        core: Core,
        step_lock: FairLock | None,
        opener: ModelOpener,
        checkpoint: Checkpoint,
        weights: WeightsIdentity,
    ) -> None:
        plan, (chat_format, defaults, _) = opener.plan, opener.text
        self.options = options = plan.options
        self._adapter_reader = AdapterReader(plan.graph, options.download_dir, checkpoint.tensors)
        parts = weights, self._adapter_reader, plan.processor, core.transfers
        super().__init__(LocalEngine(core, step_lock), chat_format, options, defaults, *parts)
        self._core, self._opener, self.checkpoint = core, opener, checkpoint
        self._lock = threading.Lock()
        self._folder: UpdateFolder | None = None
        self._staged: Header = {}
        self._asleep: frozenset[str] = frozenset()  # The tags that `wake_up` is yet to be given.
        self._is_loaded, self._updates = True, 0
        self.is_paused, self.weight_version = False, DEFAULT_VERSION

    @property
    def is_sleeping(self) -> bool:
        return bool(self._asleep)

    def pause(self, mode: str, clear_cache: bool) -> None:
        with self._changing():
            self._pause(mode)
            self.is_paused = True
            if clear_cache:
                self.engine.call(self._core.empty_cache)

    def resume(self) -> None:
        with self._changing():
            self.is_paused = False

    def sleep(self, level: int, mode: str) -> None:
        check_range("level", level, 0, 2)
        with self._changing():
            self._pause(mode)
            self._asleep |= _MEMORY_TAGS if level else {"scheduling"}
            if level:
                self._unload()

    def wake_up(self, tags: Sequence[str] | None) -> None:
        if isinstance(tags, str) or not _TAGS.issuperset(tags or ()):
            raise RequestError(f"tags must be a list of {', '.join(sorted(_TAGS))}", "tags")
        with self._changing():
            left = self._asleep.difference(tags or _TAGS)
            if not (self._is_loaded or left & _MEMORY_TAGS):
                self._load(self.checkpoint, self.weight_version)
            if self._asleep and not left:
                self.is_paused = False
            self._asleep = left

    def set_weight_version(self, version: str) -> None:
        _check_version(version)
        with self._changing():
            label = WeightsLabel(version, self.weights.fingerprint)
            self.engine.call(lambda: self._core.relabel(label))
            self.weight_version = version

    def update_weights(self, weights: Weights, version: str | None) -> None:
        with self._updating() as folder:
            if isinstance(weights, str | os.PathLike):
                path = Path(weights).expanduser().absolute()
                self._commit(self.checkpoint.with_folder(path, folder), version)
            else:
                self._commit(self.checkpoint.with_tensors(_write(weights, folder)), version)

    def stage(self, tensors: Iterable[tuple[str, Any]]) -> None:
        """Adds to an update that comes in parts. Nothing is checked before `commit_staged`."""
        with self._updating() as folder:
            self._staged |= _write(tensors, folder)

    def drop_staged(self) -> None:
        with self._updating():
            self._staged = {}

    def commit_staged(self, version: str | None) -> None:
        with self._updating():
            staged, self._staged = self._staged, {}
            self._commit(self.checkpoint.with_tensors(staged), version)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Afterwards the engine steps, holds requests back or refuses them, as its state says."""
        with self._lock:
            if fault := self.engine.fault:
                raise SetupError(fault)
            try:
                yield
            finally:
                if self.is_paused or self._asleep:
                    self.engine.pause("keep", is_asleep=not self._is_loaded)
                else:
                    self.engine.resume()

    @contextlib.contextmanager
    def _updating(self) -> Iterator[UpdateFolder]:
        with self._changing():
            self._folder = folder = self._folder or UpdateFolder()
            try:
                yield folder
            except OSError as error:
                raise SetupError(f"cannot save the update ({error}); see TMPDIR") from error
            finally:
                staged = (tensor.file for tensor in self._staged.values())
                folder.keep_only({*self.checkpoint.stamps, *staged})

    def _pause(self, mode: str) -> None:
        if mode not in PAUSE_MODES:
            raise RequestError(f"mode must be one of {', '.join(PAUSE_MODES)}", "mode")
        if mode == "wait" and self._is_loaded:
            self.engine.pause("wait")
            while self.engine.call(lambda: self._core.has_requests):
                time.sleep(_POLL_SECONDS)
        self.engine.pause("abort" if mode == "abort" else "keep", is_asleep=not self._is_loaded)
        self.engine.call(self._core.finish_step)

    def _commit(self, checkpoint: Checkpoint, version: str | None) -> None:
        _check_version(version := str(self._updates + 1) if version is None else version)
        checkpoint.check_unchanged()
        assert self._folder
        self._folder.drop_derived()
        if self._is_loaded:
            self._pause("keep")
            self._unload()
            try:
                self._load(checkpoint, version)
            except BaseException:
                self._asleep, before = self._asleep | _MEMORY_TAGS, self._asleep
                self._load(self.checkpoint, self.weight_version)  # If this fails, it sleeps.
                self._asleep = before
                raise
        else:
            self._rebase_adapters(checkpoint)
        self.checkpoint, self.weight_version = checkpoint, version
        self._updates += 1
        logger.info(f"{self.options.model} has the weights of version {version}")

    def _unload(self) -> None:
        if self._is_loaded:
            self.engine.call(self._core.unload)
            self._is_loaded = False
            release_memory(self.options)

    def _load(self, checkpoint: Checkpoint, version: str) -> None:
        try:
            checkpoint.check_unchanged()
            self._rebase_adapters(checkpoint)
            model, weights = self._opener.open(checkpoint)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold what was loaded so far.
            release_memory(self.options)
            raise
        label = WeightsLabel(version, weights.fingerprint)
        self.engine.call(lambda: self._core.load(model, label))
        self.weights, self._is_loaded = weights, True

    def _rebase_adapters(self, checkpoint: Checkpoint) -> None:
        try:
            self._adapter_reader.rebase(checkpoint.tensors)
        except SetupError as error:  # One that is only cached may well have been deleted.
            traceback.clear_frames(error.__traceback__)
            self._adapters.cache_clear()
            self._adapter_reader.rebase(checkpoint.tensors)


def _check_version(version: object) -> None:
    if not (isinstance(version, str) and version.isprintable() and 0 < len(version) <= _LONGEST):
        message = f"weight_version must be a string of 1 to {_LONGEST} printable characters"
        raise RequestError(message, "weight_version")


def _write(tensors: Mapping[str, Any] | Iterable[tuple[str, Any]], folder: UpdateFolder) -> Header:
    if not isinstance(tensors, Iterable):
        raise SetupError("weights must be a folder, a dict of tensors, or (name, tensor) pairs")
    header: Header = {}
    for pair in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise SetupError("an update's tensors need their names; give (name, tensor) pairs")
        header |= folder.write(*pair)
    return header
