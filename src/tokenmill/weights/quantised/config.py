"""What config.json says of a checkpoint's quantisation.

It is not asked which matrices are quantised, nor in how many bits. The tensors' headers show that.
"""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.errors import SetupError
from tokenmill.weights.files import read_json
from tokenmill.weights.mlx import refuse_mlx_quantisation

Block = tuple[int, int]  # So many outputs and inputs share a scale.
MODELOPT_FILE = "hf_quant_config.json"
_MODELOPT_ALGORITHMS = "fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "nvfp4", "w4a16_nvfp4"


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


def read_folder_config(folder: Path) -> dict[str, Any]:
    """Its config.json, with any settings that only its text half or ModelOpt's own file has."""
    config = read_json(folder / "config.json")
    text = config.get("text_config")
    if isinstance(text, dict) and not config.get("quantization_config"):
        config |= {key: text[key] for key in text.keys() & {"quantization_config"}}
    if config.get("quantization_config") or not (folder / MODELOPT_FILE).exists():
        return config
    settings = {"quant_method": "modelopt"} | read_json(folder / MODELOPT_FILE)
    return config | {"quantization_config": settings}


def read_scheme(config: dict[str, Any]) -> Scheme | None:
    """Refuses one that is not supported."""
    refuse_mlx_quantisation(config)
    key = "quantization_config" if config.get("quantization_config") else "compression_config"
    if not (settings := _Settings(config.get(key), key)).values:
        return None
    # ModelOpt's earlier releases name no method.
    default = "modelopt" if settings.values.keys() & {"quant_algo", "quantization"} else None
    method = str(settings.values.get("quant_method", default)).lower()
    if not (read := _METHODS.get("modelopt" if method.startswith("modelopt") else method)):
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
    settings.one_of("fmt", "e4m3", "float8_e4m3fn")
    settings.one_of("expert_dtype", "fp8", "fp4")
    return Scheme("fp8", tuple(settings.blocks("weight_block_size")))


def _compressed_tensors(settings: _Settings) -> Scheme:
    formats = [
        f"{name}-quantized"
        for name in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack")
    ]
    settings.one_of("format", *formats, "mixed-precision")
    settings.part("sparsity_config").one_of("format", "dense")
    settings.forbid("transform_config")
    blocks = []
    for group in settings.part("config_groups").parts():
        group.one_of("format", *formats)
        weights = group.part("weights")
        weights.one_of("strategy", "tensor", "channel", "group", "block", "tensor_group")
        if weights.one_of("type", "int", "float") == "int":
            weights.one_of("num_bits", 8, 4)
        else:
            if weights.one_of("num_bits", 8, 4) == 4:
                weights.one_of("group_size", 16, 32)
            weights.one_of("symmetric", True)
        blocks += weights.blocks("group_size") + weights.blocks("block_structure")
    return Scheme("compressed-tensors", tuple(blocks))


def _modelopt(settings: _Settings) -> Scheme:
    """`quantization` is there in hf_quant_config.json. With no algorithm, only KV is quantised."""
    if "quantization" in settings.values:
        settings = settings.part("quantization")
    settings.one_of("quant_algo", *_MODELOPT_ALGORITHMS, "mixed_precision")
    is_mixed = str(settings.values.get("quant_algo")).lower() == "mixed_precision"
    blocks: list[Block] = []
    for one in settings.part("quantized_layers").parts() if is_mixed else [settings]:
        algorithm = one.one_of("quant_algo", *_MODELOPT_ALGORITHMS)
        if algorithm.endswith("nvfp4"):
            one.one_of("group_size", 16)
        elif algorithm == "fp8_pb_wo":
            blocks += [(side, side) for _, side in one.blocks("group_size") or [(1, 128)]]
    return Scheme("modelopt", tuple(dict.fromkeys(blocks)))


_METHODS: dict[str, Callable[[_Settings], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda _: Scheme("mxfp4", ((1, 32),)),
    "modelopt": _modelopt,
}
