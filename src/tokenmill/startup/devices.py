"""Chooses the device and the backend that a model runs on."""

import importlib.util
import logging
from collections.abc import Mapping

from tokenmill import host
from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BackendFactory
from tokenmill.errors import SetupError
from tokenmill.options import Options
from tokenmill.weights.coding import Coding

logger = logging.getLogger(__name__)


def choose_device(options: Options) -> str:
    """`cpu`, or a GPU that works. `auto` is the CPU while the GPU's backend is unproven."""
    if options.device.startswith("cuda"):
        if not host.has_gpu():
            raise SetupError("no NVIDIA GPU is visible; check `nvidia-smi`, or pass --device cpu")
        _require("torch", "triton")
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
    _require("torch")
    from tokenmill.backends.torch.factory import TorchFactory

    return TorchFactory(options, graph, device)


def _require(*packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise SetupError(
                f"{package} is missing; install tokenmill's extra: pip install '.[gpu]'"
            )
