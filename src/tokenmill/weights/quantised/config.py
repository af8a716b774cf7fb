"""What config.json says of a checkpoint's quantisation."""

from typing import Any

from tokenmill.errors import SetupError
from tokenmill.weights.names import module_of
from tokenmill.weights.quantised.formats import mxfp4
from tokenmill.weights.quantised.tensor import QuantisedTensor
from tokenmill.weights.safetensors import PlainTensor
from tokenmill.weights.tensor import Coding, Shapes, Tensors


class Quantisation:
    def codings(self, shapes: Shapes) -> dict[str, Coding]:
        return {n: Coding(8, 32) for n, s in shapes.items() if ".experts." in n and len(s) == 2}

    def take(self, stored: dict[str, PlainTensor], shapes: Shapes) -> Tensors:
        """The quantised matrices. Their parts leave `stored`."""
        tensors = {}
        for name, coding in self.codings(shapes).items():
            module = module_of(name)
            if not (blocks := stored.get(f"{module}.blocks")) or f"{module}.scales" not in stored:
                raise SetupError(f"the weights lack {module}.blocks or .scales; check config.json")
            read = mxfp4(stored, module, *shapes[name])
            tensors[name] = QuantisedTensor(name, shapes[name], coding, (blocks.file,), read)
        return tensors


def read_quantisation(config: dict[str, Any]) -> Quantisation | None:
    if (settings := config.get("quantization_config")) is None:
        return None
    if not isinstance(settings, dict) or settings.get("quant_method") != "mxfp4":
        raise SetupError("this quantization_config is not supported; use mxfp4")
    return Quantisation()
