"""A folder's safetensors, under the names and in the shapes that a model asks for."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from tokenmill.errors import SetupError
from tokenmill.weights.files import read_json
from tokenmill.weights.names import Names, is_spare
from tokenmill.weights.quantised.config import read_quantisation
from tokenmill.weights.safetensors import PlainTensor, not_floats, read_tensors, weight_files
from tokenmill.weights.tensor import ITEM_BYTES, Shapes, Tensor, Tensors, check_shapes

_REMEDY = "check that config.json belongs to these weights"
_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(|_bias|_blocks|_scales|_scale_inv)")
_FUSED_PARTS = {"": "weight", "_scale_inv": "weight_scale_inv"}
_CONV1D = re.compile(r".*\.(c_attn|c_proj|c_fc)\.weight")


def open_checkpoint(folder: Path, shapes: Shapes) -> Tensors:
    """The folder's tensors, which must be those in `shapes`."""
    config, names = read_json(folder / "config.json"), Names(shapes)
    stored: dict[str, PlainTensor] = {}
    for file in weight_files(folder):
        for whole in read_tensors(file).items():
            for theirs, tensor in _views(*whole, str(config.get("model_type"))):
                if (name := names.ours(theirs)) in stored:
                    raise SetupError(f"the weights in {folder} hold {name} twice; remove one")
                stored[name] = tensor

    tensors: dict[str, Tensor] = {}
    if quantisation := read_quantisation(config):
        tensors |= quantisation.take(stored, shapes)
    for name, tensor in stored.items():
        if name not in shapes and is_spare(name):
            continue
        if name in shapes and tensor.dtype not in ITEM_BYTES:
            raise not_floats(name, tensor.dtype)
        if len(shape := tensor.shape) > 2:  # A convolution has a row for each output.
            tensor = tensor.reshaped(shape[0], math.prod(shape[1:]))
        tensors[name] = tensor
    check_shapes(tensors, shapes, folder, _REMEDY)
    return tensors


def _views(name: str, tensor: PlainTensor, kind: str) -> Iterator[tuple[str, PlainTensor]]:
    """Experts one by one, and matrices as [outputs, inputs].

    Shapes can be square, so the layout goes by the model's `kind`.
    """
    if (fused := _FUSED.fullmatch(name)) and len(tensor.shape) > 1 and all(tensor.shape):
        experts, matrix, suffix = fused.groups()
        part = _FUSED_PARTS.get(suffix, suffix[1:])
        for index in range(tensor.shape[0]):
            one = tensor[index].transposed() if kind == "gpt_oss" and not suffix else tensor[index]
            if matrix == "down":
                views = {"down": one}
            elif kind == "gpt_oss":
                views = {"gate": one[::2], "up": one[1::2]}
            else:
                views = {"gate": one[: one.shape[0] // 2], "up": one[one.shape[0] // 2 :]}
            for role, view in views.items():
                yield f"{experts}.{index}.{role}_proj.{part}", view
    else:
        yield name, tensor.transposed() if kind == "gpt2" and _CONV1D.fullmatch(name) else tensor
