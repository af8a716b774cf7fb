"""The architectures. Each is one function from a config to a model."""

from collections.abc import Callable

from tokenmill.errors import SetupError
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.llama import llama, mistral
from tokenmill.models.qwen import qwen2, qwen3
from tokenmill.models.smollm3 import smollm3

ARCHITECTURES: dict[str, Callable[[Config], Decoder]] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "smollm3": smollm3,
}


def build_model(config: Config) -> Decoder:
    kind = str(config.get("model_type"))
    if kind not in ARCHITECTURES:
        raise SetupError(
            f"the model_type {kind!r} is not supported; use one of {', '.join(ARCHITECTURES)}"
        )
    for name in config.items("architectures"):
        if str(name).lower() != f"{kind}forcausallm":
            raise SetupError(f"the architecture {name} is not supported; use a ForCausalLM model")
    config.require("quantization_config", None)
    return ARCHITECTURES[kind](config)
