"""A cache that is bounded in bytes."""

import collections
import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class LRUCache(Generic[T]):
    """Drops the least recently used values to stay within `capacity`. Threads may share it."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.bytes, self._lock = capacity, 0, threading.Lock()
        self._entries = collections.OrderedDict[Hashable, tuple[T, int]]()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: T, size: int) -> None:
        with self._lock:
            if size > self.capacity or key in self._entries:
                return
            self._entries[key] = value, size
            self.bytes += size
            while self.bytes > self.capacity:
                _, (_, dropped) = self._entries.popitem(last=False)
                self.bytes -= dropped
