"""How every kernel is launched."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.dry_run import is_dry_run
from tokenmill.backends.torch.eager import is_eager


class Chip(NamedTuple):
    capability: int
    processors: int
    shared_bytes: int  # That one program may use.


INTERPRETER = Chip(0, 4, 1 << 20)


@functools.cache
def chip(device: torch.device) -> Chip:
    if device.type != "cuda":
        return INTERPRETER
    gpu: Any = torch.cuda.get_device_properties(device)
    capability = 10 * gpu.major + gpu.minor
    return Chip(capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def launch(
    kernel: Any, device: torch.device, grid: tuple[int, ...], *arguments: Any, **constants: Any
) -> None:
    """From Hopper on, a kernel starts while the one before it runs, and waits in `take_turn`.

    Same bits: the compiler may not fuse a multiply and an add for one tile shape and not another.
    No argument may be a tuple: Triton 3.6 fails to compile most uses of one that holds None.
    """
    early = chip(device).capability >= 90 and not is_eager()
    grid = (0,) if is_dry_run() else grid
    kernel[grid](*arguments, **constants, EARLY=early, launch_pdl=early, enable_fp_fusion=False)


@triton.jit
def take_turn(EARLY: tl.constexpr) -> None:
    """Every program calls this before it writes, or reads what another kernel wrote."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
