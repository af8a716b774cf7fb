"""Reads a generator's adapters, and keeps them true to the weights that it runs on."""

import threading
import weakref
from dataclasses import replace
from pathlib import Path

from tokenmill.backends.graph import Graph
from tokenmill.errors import RequestError, SetupError
from tokenmill.params import LoRARequest
from tokenmill.weights.adapter import LoRAAdapter, find_adapter, read_adapter
from tokenmill.weights.tensor import Tensors


class AdapterReader:
    """Reads the adapter that a request names.

    Without the `base`'s tensors, an adapter is only checked and named, and cannot run.
    """

    def __init__(self, graph: Graph, download_dir: str | None, base: Tensors | None = None) -> None:
        self._graph, self._download_dir, self._base = graph, download_dir, base
        self._merged = weakref.WeakKeyDictionary[LoRAAdapter, Path]()
        self._lock = threading.Lock()

    def __call__(self, lora: LoRARequest) -> LoRAAdapter:
        if self._graph.longest_source:
            raise RequestError("an encoder-decoder takes no adapter; merge it in", "lora_request")
        try:
            folder = find_adapter(lora.lora_path, self._download_dir)
            while True:
                adapter = read_adapter(folder, self._graph.adaptable, base := self._base)
                adapter = replace(adapter, name=lora.lora_name)
                with self._lock:
                    if base is self._base:  # Or the weights were updated meanwhile.
                        if adapter.edits_base:
                            self._merged[adapter] = folder
                        return adapter
        except SetupError as error:
            raise RequestError(str(error), "lora_request") from error

    def rebase(self, base: Tensors) -> None:
        """Merges again, in place, those that edit the base's tensors. No backend may have them."""
        with self._lock:
            if base is self._base:
                return
            again = {old: self._read_again(old, at, base) for old, at in self._merged.items()}
            for old, new in again.items():
                old.embedding, old.head, old.replaced = new.embedding, new.head, new.replaced
            self._base = base

    def _read_again(self, old: LoRAAdapter, folder: Path, base: Tensors) -> LoRAAdapter:
        new = read_adapter(folder, self._graph.adaptable, base)
        if new.digest != old.digest:
            raise SetupError(f"the files of the adapter {old.name} have changed; load it again")
        return new
