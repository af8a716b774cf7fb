"""Eager mode: no CUDA graphs and no early launch, so that kernels run strictly one by one."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

from tokenmill.errors import SetupError

# Not a global, since only some of a process's engines may have `enforce_eager`.
_enforced = ContextVar("enforce_eager", default=False)


def is_eager() -> bool:
    """Whether the environment asks for eager mode, or the engine that is running does."""
    value = os.environ.get("TOKENMILL_ENFORCE_EAGER") or "0"
    if value not in ("0", "1"):
        raise SetupError(f"TOKENMILL_ENFORCE_EAGER must be 0 or 1, not {value!r}")
    return value == "1" or _enforced.get()


@contextlib.contextmanager
def eager_mode(enforced: bool) -> Iterator[None]:
    token = _enforced.set(enforced)
    try:
        yield
    finally:
        _enforced.reset(token)
