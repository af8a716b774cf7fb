"""Undoes what MLX's converters do to a checkpoint. The config of an export does not show it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from typing import Any

import numpy as np

from tokenmill.errors import SetupError
from tokenmill.weights.coding import Floats
from tokenmill.weights.safetensors import Header, PlainTensor

_STACKED = re.compile(r"(.*)\.(?:switch_mlp|experts)\.((?:gate|up|down)_proj\.(?:weight|bias))")
_HYBRID_NORM = re.compile(r".*(_layernorm|\.[qk]_norm|model\.norm)\.weight")
_GPT2 = re.compile(r"model\.((?:h\.\d+|wte|wpe|ln_f)\..*)")
_PATCHES = "vision_model.embeddings.patch_embedding.weight"
_TOWER_KERNEL = re.compile(  # These are square.
    r".*(patch_embed\.proj|vision_tower\..*patch_(embedding|conv)|projection\.layer\d\.conv)\.weight"
)
_REMEDY = "use the model that it was converted from"


class _NormPlusOne(PlainTensor):
    """A norm's weights, stored with the 1 that the model adds already in them."""

    def floats(self) -> Floats:
        return super().floats() - np.float32(1)


def refuse_mlx_quantisation(config: dict[str, Any]) -> None:
    """MLX has a key of its own, and names no `quant_method`."""
    if isinstance(settings := config.get("quantization"), dict) and "bits" in settings:
        raise SetupError(
            f"the weights are quantised for MLX, which is not supported; {_REMEDY} with "
            "--quantization, or a GGUF file of it"
        )


def undo_mlx(headers: Iterable[Header]) -> list[Header]:
    """The tensors as transformers has them. Those of any other checkpoint stay as they are."""
    headers = list(headers)
    # A Qwen hybrid's norms get their 1 when its convolutions turn from [channels, 1, taps].
    shifted = any(
        name.endswith("linear_attn.conv1d.weight")
        and tensor.shape[2:] == (1,)
        and tensor.shape[1] > 1
        for header in headers
        for name, tensor in header.items()
    )
    return [
        dict(view for name, tensor in header.items() for view in _views(name, tensor, shifted))
        for header in headers
    ]


def _views(name: str, tensor: PlainTensor, shifted: bool) -> Iterator[tuple[str, PlainTensor]]:
    if shifted and "hyper_connection" in name:  # Converters differ in which norms get a 1.
        raise SetupError(f"Qwen4 is laid out for MLX, which is not supported; {_REMEDY}")
    if name == _PATCHES and tensor.shape[3:] == (3,):
        raise SetupError(
            f"the image encoder is laid out for MLX, which is not supported; {_REMEDY}"
        )
    if len(shape := tensor.shape) > 3 and shape[-1] != shape[-2] and _TOWER_KERNEL.fullmatch(name):
        return  # It has its channels last. A model that lacks it still serves text.
    if shifted and _HYBRID_NORM.fullmatch(name):
        yield name, _NormPlusOne(*astuple(tensor))
    elif (stacked := _STACKED.fullmatch(name)) and len(tensor.shape) > 1 and all(tensor.shape):
        for index in range(tensor.shape[0]):
            yield f"{stacked[1]}.experts.{index}.{stacked[2]}", tensor[index]
    elif gpt2 := _GPT2.fullmatch(name):
        yield gpt2[1], tensor.transposed() if gpt2[1].startswith("h.") else tensor
    else:
        yield name, tensor
