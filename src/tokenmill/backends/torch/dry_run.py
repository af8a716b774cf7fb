"""Dry runs, in which each kernel is compiled and loaded, but launched on an empty grid."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_dry = ContextVar("dry_run", default=False)


def is_dry_run() -> bool:
    return _dry.get()


@contextlib.contextmanager
def dry_run(is_dry: bool = True) -> Iterator[None]:
    """Torch's own ops still run, so none of them may take an index from a kernel's result."""
    token = _dry.set(is_dry)
    try:
        yield
    finally:
        _dry.reset(token)
