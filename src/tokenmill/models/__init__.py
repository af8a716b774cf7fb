"""The architectures. Each is one function from a config to a model."""

from collections.abc import Callable
from dataclasses import replace

from tokenmill.errors import SetupError
from tokenmill.models.bert import Bert, bert, roberta
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.idefics3 import idefics3
from tokenmill.models.llama import llama, mistral
from tokenmill.models.qwen import qwen2, qwen3
from tokenmill.models.smollm3 import smollm3

ARCHITECTURES: dict[str, Callable[[Config], Decoder]] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "smollm3": smollm3,
    "idefics3": idefics3,
}
ENCODERS: dict[str, Callable[[Config], Bert]] = {
    "bert": bert,
    "roberta": roberta,
    "xlm-roberta": roberta,
}


def has_no_head(config: Config) -> bool:
    """Whether the checkpoint cannot generate."""
    bare = any(str(name).endswith("Model") for name in config.items("architectures"))
    return bare or str(config.get("model_type")) in ENCODERS


def build_model(config: Config) -> Decoder:
    if has_no_head(config):
        raise SetupError("this model only embeds or classifies; name one that generates text")
    return ARCHITECTURES[_kind(config, "ForCausalLM", "ForConditionalGeneration")](config)


def build_pooler(config: Config) -> Bert | Decoder:
    if str(config.get("model_type")) in ENCODERS:
        return ENCODERS[_kind(config, "Model", "ForSequenceClassification", "ForMaskedLM")](config)
    return replace(ARCHITECTURES[_kind(config, "Model", "ForCausalLM")](config), head=None)


def _kind(config: Config, *endings: str) -> str:
    kind, kinds = str(config.get("model_type")), [*ARCHITECTURES, *ENCODERS]
    if kind not in kinds:
        raise SetupError(f"the model_type {kind!r} is not supported; use one of {', '.join(kinds)}")
    for name in config.items("architectures"):
        if str(name).lower().removeprefix(kind.replace("-", "")) not in map(str.lower, endings):
            known = " or ".join(endings)
            raise SetupError(f"the architecture {name} is not supported; use one ending in {known}")
    return kind
