"""A stack for llguidance's compiler, which recurses along references and would overflow another."""

import contextlib
import contextvars
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenmill.text import limits

T = TypeVar("T")

# Only what is touched takes memory, but all of it counts against a limit such as `ulimit -d`.
_LEAST_BYTES, _LARGE_BYTES, _MOST_BYTES = 16 << 20, 64 << 20, 256 << 20
_BYTES_A_MARK = 8192  # Each level of nesting or reference takes some punctuation to write.
_STACK_SIZE_LOCK = threading.Lock()
_TENANT_LOCKS: dict[str, threading.Lock] = {}  # By tenant.


def on_deep_stack(function: Callable[[], T], source: str) -> T:
    """Runs a function that compiles `source`. A tenant has one large stack at a time."""
    marks = len(re.sub(r"[\w ]+", "", source))
    size = min(_LEAST_BYTES + _BYTES_A_MARK * marks, _MOST_BYTES) >> 20 << 20
    lock = _TENANT_LOCKS.setdefault(limits.tenant.get(), threading.Lock())
    guard = lock if size > _LARGE_BYTES else contextlib.nullcontext()
    with guard, ThreadPoolExecutor(1, "tokenmill-grammar") as thread:
        limits.stop_if_abandoned()
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(size)
            try:
                result = thread.submit(contextvars.copy_context().run, function)
            finally:
                threading.stack_size(usual)
        return result.result()
