"""Splits the tensors that stack a layer's experts into a view for each expert's matrix."""

import math
import re
from collections.abc import Iterator

from tokenmill.errors import SetupError
from tokenmill.weights.safetensors import Header, PlainTensor

_STACKED = re.compile(
    r"""(?P<stack>(?P<experts>.*\.experts)\.(?P<matrix>gate_up|up|down)_proj)
    (_(?P<part>bias|blocks|scales|scale_inv|weight_scale|weight_scale_2))?""",
    re.VERBOSE,
)
_GRANITE = {
    "_moe.input_linear.weight": "_moe.experts.gate_up_proj",
    "_moe.output_linear.weight": "_moe.experts.down_proj",
}
_PARTS = {None: "weight", "scale_inv": "weight_scale_inv"}
# Their matrices are [inputs, outputs]. Shapes can be square, so this goes by the model's type.
_TRANSPOSED = "gpt_oss", "llama4", "llama4_text"


def unstack_experts(stored: Header, kind: str) -> Iterator[tuple[str, PlainTensor]]:
    """All of the tensors, with experts one by one, and as [outputs, inputs]."""
    is_transposed = kind in _TRANSPOSED or (kind == "qwen3_vl_moe" and _looks_transposed(stored))
    for name, tensor in stored.items():
        for theirs, ours in _GRANITE.items():
            name = name.replace(theirs, ours)
        if not (match := _STACKED.fullmatch(name)) or not all(tensor.shape):
            yield name, tensor
            continue
        part = _PARTS.get(match["part"], match["part"])
        if is_transposed and part == "weight_scale_inv":
            raise SetupError(f"{name} has FP8 blocks, which {kind} cannot have; use another copy")
        is_scale = part in ("weight_scale", "weight_scale_2")
        if is_scale and math.prod(tensor.shape) == 1 and (codes := stored.get(match["stack"])):
            each = [tensor] * math.prod(codes.shape[:1])  # ModelOpt may have one for the stack.
        elif len(tensor.shape) > (0 if is_scale else 1):
            each = [tensor[index] for index in range(tensor.shape[0])]
        else:
            yield name, tensor
            continue
        for index, one in enumerate(each):
            if is_transposed and part.startswith("weight"):
                one = one.transposed()
            for role, view in _roles(match["matrix"], one, kind).items():
                yield f"{match['experts']}.{index}.{role}_proj.{part}", view


def _looks_transposed(stored: Header) -> bool:
    """Qwen3-VL's are published so, but transformers saves them the usual way."""
    return any(
        tensor.shape[2:] != down.shape[1:2]
        for name, tensor in stored.items()
        if name.endswith("experts.gate_up_proj")
        and (down := stored.get(name.replace("gate_up", "down")))
    )


def _roles(matrix: str, tensor: PlainTensor, kind: str) -> dict[str, PlainTensor]:
    if matrix != "gate_up":
        return {matrix: tensor}
    if math.prod(tensor.shape) == 1:  # One scale for both.
        return dict.fromkeys(("gate", "up"), tensor.reshaped())
    if kind == "gpt_oss":
        return {"gate": tensor[::2], "up": tensor[1::2]}
    half = tensor.shape[0] // 2
    return {"gate": tensor[:half], "up": tensor[half:]}
