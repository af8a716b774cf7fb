"""Chooses among a kernel's variants, by the table that `make test-gpu ARGS=tune` writes.

Nothing is timed at start-up. A variant enters the table only if it gave the default's bits, and
counts only on the kind of GPU and the release of Triton that showed it.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton

from tokenmill.backends.torch.kernels.launch import chip

TABLE = Path(__file__).with_name("tuned.json")  # By platform, then by case: a variant's `repr`.

Variant = TypeVar("Variant")
Chooser = Callable[[str, Sequence[Any]], Any]
_chooser = ContextVar[Chooser | None]("chooser", default=None)


def choose_variant(case: str, variants: Sequence[Variant], device: torch.device) -> Variant:
    """`case` names a kernel and the sizes that matter to it. The first variant is the default."""
    if chooser := _chooser.get():
        chosen: Variant = chooser(case, variants)
        return chosen
    if tuned := _tuned(device).get(case):
        return next((one for one in variants if repr(one) == tuned), variants[0])
    return variants[0]


@contextlib.contextmanager
def choosing(chooser: Chooser) -> Iterator[None]:
    """Puts a function of the case and its variants in the table's place."""
    token = _chooser.set(chooser)
    try:
        yield
    finally:
        _chooser.reset(token)


def platform(device: torch.device) -> str:
    gpu = chip(device)
    return f"sm_{gpu.capability} with {gpu.processors} SMs, Triton {triton.__version__}"


@functools.cache
def _tuned(device: torch.device) -> dict[str, str]:
    return dict(json.loads(TABLE.read_text()).get(platform(device), {}))
