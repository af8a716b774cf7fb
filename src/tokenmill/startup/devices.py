"""Chooses the device and the backend that a model runs on."""

import importlib.util
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tokenmill import host
from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BackendFactory
from tokenmill.errors import SetupError
from tokenmill.options import Options
from tokenmill.weights.coding import Coding

if TYPE_CHECKING:
    from tokenmill.ranks.factory import ShardedFactory
    from tokenmill.ranks.launcher import Launcher

logger = logging.getLogger(__name__)


def choose_device(options: Options) -> str:
    """`cpu`, or a GPU that works. `auto` is the CPU while the GPU's backend is unproven."""
    if options.device.startswith("cuda"):
        if not host.has_gpu():
            raise SetupError("no NVIDIA GPU is visible; check `nvidia-smi`, or pass --device cpu")
        _require("gpu", "torch", "triton")
        from tokenmill.backends.torch import gpu

        gpu.check(options.device)
        return options.device
    if options.device == "auto" and options.backend != "native" and host.has_gpu():
        logger.warning("running on the CPU; to try the GPU, which is untested, pass --device cuda")
    return "cpu"


def backend_factory(
    options: Options, graph: Graph, codings: Mapping[str, Coding]
) -> BackendFactory:
    """For a generator, a drafter or an encoder. Only the chosen backend is imported."""
    device = choose_device(options)
    if device == "cpu" and options.backend != "torch":
        from tokenmill.backends.native.factory import NativeFactory

        return NativeFactory(options, graph, codings)
    _require("gpu", "torch")
    from tokenmill.backends.torch.factory import TorchFactory

    return TorchFactory(options, graph, codings, device)


def rank_launcher(options: Options) -> "Launcher":
    """What starts the ranks of a model that has several."""
    _require("shards", "torch", "cloudpickle")
    options = replace(options, device=choose_device(options))
    if options.distributed_executor_backend == "mp":
        from tokenmill.ranks.local import LocalLauncher

        return LocalLauncher(options)
    _require("ray", "ray")
    if ":" in options.device:
        raise SetupError("Ray chooses the ranks' GPUs; pass --device cuda, with no number")
    from tokenmill.ranks.on_ray import RayLauncher

    shape = options.tensor_parallel_size, options.pipeline_parallel_size
    return RayLauncher(*shape, options.device, options.threads)


def sharded_factory(
    options: Options, graph: Graph, codings: Mapping[str, Coding]
) -> "ShardedFactory":
    from tokenmill.ranks.factory import ShardedFactory

    launcher = rank_launcher(options)
    return ShardedFactory(options, graph, partial(backend_factory, codings=codings), launcher)


def release_memory(options: Options) -> None:
    """Gives the system what a model that has just been dropped still holds."""
    host.release_garbage()
    if options.device != "cpu":  # Even with ranks, a draft model and towers were in this process.
        from tokenmill.backends.torch.graphs import empty_cache

        empty_cache()


def _require(extra: str, *packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise SetupError(
                f"{package} is missing; install tokenmill's extra: pip install '.[{extra}]'"
            )
