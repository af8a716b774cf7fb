"""Whether a GPU can be used, and how much of its memory is free."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch

from tokenmill.backends.torch.graphs import empty_cache
from tokenmill.errors import SetupError


def check(device: str) -> str:
    """Gives the GPU's name."""
    if torch.version.cuda is None:
        raise SetupError(
            f"torch {torch.__version__} was built without CUDA; install a CUDA build of it"
        )
    count = torch.cuda.device_count()
    if count and int(device.partition(":")[2] or 0) >= count:
        raise SetupError(f"there is no {device}; the GPUs here go from cuda:0 to cuda:{count - 1}")
    try:
        gpu = torch.cuda.get_device_properties(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(f"torch cannot use {device} ({cause}); check `nvidia-smi`") from error
    if gpu.major < 8:
        raise SetupError(f"{gpu.name} has no bf16; use an Ampere or later GPU, or --device cpu")
    if not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
        raise SetupError("Triton needs a C compiler to launch kernels; install gcc")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise SetupError("Triton needs Python's headers to launch kernels; install python3-dev")
    return str(gpu.name)


def memory(device: str) -> tuple[int, int]:
    """Free and total bytes."""
    empty_cache()
    return torch.cuda.mem_get_info(device)
