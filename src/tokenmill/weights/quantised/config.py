"""What config.json says of a checkpoint's quantisation.

It is not asked which matrices are quantised, nor in how many bits. The tensors' headers show that.
"""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import SetupError
from tokenmill.weights.mlx import refuse_mlx_quantisation

Block = tuple[int, int]  # So many outputs and inputs share a scale.


@dataclass(frozen=True)
class Scheme:
    """A checkpoint's method of quantisation, with the settings that its tensors do not show."""

    method: str
    blocks: tuple[Block, ...] = ()  # Beside a whole row and a whole matrix.
    act_order: bool = False  # A group's inputs are not neighbours.
    zeros_less_one: bool = False


class _Settings:
    """One object within the config's quantisation settings. A null counts as missing."""

    def __init__(self, values: object, name: str) -> None:
        if not isinstance(values, dict | None):
            raise SetupError(f"in the model's config, {name} must be an object; mend it")
        self.values: dict[str, Any] = {k: v for k, v in (values or {}).items() if v is not None}
        self._name = name

    def part(self, key: str) -> "_Settings":
        return _Settings(self.values.get(key), f"{self._name}.{key}")

    def parts(self) -> list["_Settings"]:
        return list(map(self.part, self.values))

    def one_of(self, key: str, *supported: object) -> Any:
        """The first is the default."""
        value = self.values.get(key, supported[0])
        if (value := value.lower() if isinstance(value, str) else value) not in supported:
            raise self.unsupported(key, f"one of {', '.join(map(str, supported))}")
        return value

    def forbid(self, key: str) -> None:
        if self.values.get(key):
            raise self.unsupported(key, "none")

    def blocks(self, key: str) -> list[Block]:
        """From a pair of sizes, or from a group's. A group of -1 is a whole row."""
        if (value := self.values.get(key, -1)) == -1:
            return []
        match value if isinstance(value, list) else [1, value]:
            case [int(outputs), int(inputs)] if min(outputs, inputs) > 0:
                return [(outputs, inputs)]
        raise self.unsupported(key, "positive sizes")

    def unsupported(self, key: str, instead: str) -> SetupError:
        return SetupError(
            f"the config asks for {self._name}.{key}={reprlib.repr(self.values.get(key))}, "
            f"which is not supported; use a model with {instead}"
        )


def read_scheme(config: dict[str, Any]) -> Scheme | None:
    """Refuses one that is not supported."""
    refuse_mlx_quantisation(config)
    key = "quantization_config" if config.get("quantization_config") else "compression_config"
    if not (settings := _Settings(config.get(key), key)).values:
        return None
    if not (read := _METHODS.get(str(settings.values.get("quant_method")).lower())):
        raise settings.unsupported("quant_method", f"one of {', '.join(_METHODS)}")
    return read(settings)


def _awq(settings: _Settings) -> Scheme:
    settings.one_of("bits", 4)
    settings.one_of("zero_point", True)
    for key in "version", "format", "checkpoint_format":
        settings.one_of(key, "gemm")
    return Scheme("awq", _groups(settings))


def _gptq(settings: _Settings) -> Scheme:
    each = [settings, *settings.part("dynamic").parts()]  # Some modules may have their own.
    for one in each:
        one.one_of("bits", 4, 8)
    settings.one_of("pack_dtype", "int32")
    settings.forbid("is_marlin_format")
    settings.forbid("rotation")
    key = "checkpoint_format" if "checkpoint_format" in settings.values else "format"
    ordered = any(one.values.get("desc_act") for one in each)
    return Scheme(
        "gptq",
        _groups(settings),
        act_order=ordered and not settings.values.get("static_groups"),
        zeros_less_one=settings.one_of(key, "gptq", "gptq_v2") == "gptq",
    )


def _groups(settings: _Settings) -> tuple[Block, ...]:
    each = [settings, *settings.part("dynamic").parts()]
    return tuple(block for one in each for block in one.blocks("group_size"))


def _fp8(settings: _Settings) -> Scheme:
    settings.one_of("fmt", "e4m3")
    settings.one_of("expert_dtype", "fp8")
    return Scheme("fp8", tuple(settings.blocks("weight_block_size")))


def _compressed_tensors(settings: _Settings) -> Scheme:
    formats = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
    settings.one_of("format", *formats, "mixed-precision")
    settings.part("sparsity_config").one_of("format", "dense")
    settings.forbid("transform_config")
    blocks = []
    for group in settings.part("config_groups").parts():
        group.one_of("format", *formats)
        weights = group.part("weights")
        weights.one_of("strategy", "tensor", "channel", "group", "block")
        if weights.one_of("type", "int", "float") == "int":
            weights.one_of("num_bits", 8, 4)
        else:
            weights.one_of("num_bits", 8)
            weights.one_of("symmetric", True)
        blocks += weights.blocks("group_size") + weights.blocks("block_structure")
    return Scheme("compressed-tensors", tuple(blocks))


_METHODS: dict[str, Callable[[_Settings], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda _: Scheme("mxfp4", ((1, 32),)),
}
