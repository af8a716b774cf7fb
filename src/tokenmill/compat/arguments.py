"""Turns vLLM's arguments into ours, for `LLM(...)` and `tokenmill serve` alike."""

import json
import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from tokenmill.compat.argument_table import (
    DETECTED,
    NO_EFFECT_SWITCHES,
    NO_EFFECT_VALUES,
    REFUSALS,
)
from tokenmill.errors import SetupError
from tokenmill.options import SPECS, Options

NAMES = [
    *("speculative_config", "allowed_media_domains", "limit_mm_per_prompt"),
    *NO_EFFECT_SWITCHES,
    *NO_EFFECT_VALUES,
    *(name for refusal in REFUSALS for name in refusal.names.split()),
]
BOOLEANS = dict.fromkeys(["true", "yes", "on"], True) | dict.fromkeys(["false", "no", "off"], False)


def is_vllms(name: str) -> bool:
    return not name.startswith("no_") and _matches(name, NAMES)


def translate(name: str, value: Any, model: object, spelling: str) -> dict[str, Any]:
    """The fields of `Options` that one argument stands for. A refusal calls it by `spelling`."""
    if name in SPECS:
        return {} if value in DETECTED.get(name, "").split() else {name: value}
    if _matches(name, NO_EFFECT_SWITCHES + NO_EFFECT_VALUES):
        return {}
    match name, value:
        case "speculative_config", _:
            return {"speculative": _drafter(value, spelling)} if value else {}
        case "allowed_media_domains", _:
            return {"allowed_media_hosts": value}
        case "limit_mm_per_prompt", _:
            return _without_media(value) if isinstance(value, Mapping) else {}
        case "task", "generate":
            return {"runner": "generate"}
        case "task", "embed" | "embedding" | "score":
            return {"runner": "pooling"}
        case "task", "classify":
            return {"convert": "classify"}
        case "hf_overrides", {"classifier_from_token": [*tokens], **rest} if _reranks(tokens, rest):
            return {"classifier_from_token": ",".join(map(str, tokens))}
        case "tokenizer", _ if str(value) == str(model):
            return {}
    for refusal in REFUSALS:
        if _matches(name, refusal.names.split()):
            if not value or value in refusal.usual:
                return {}
            raise SetupError(f"{spelling} is not supported: {refusal.reason}")
    raise SetupError(f"the argument {spelling} is not supported; leave it out")


def read_options(model: str | os.PathLike[str], arguments: Mapping[str, Any]) -> Options:
    """Takes our own arguments and vLLM's. None means absent."""
    if not isinstance(model, str | os.PathLike):
        raise SetupError("model must be a Hugging Face id, a folder or a GGUF file")
    fields: dict[str, Any] = {}
    for name, value in arguments.items():
        if value is not None:
            fields |= translate(name, value, model, name)
    return Options(os.fspath(model), **fields)


def read_value(text: str) -> Any:
    """What a flag's text means to vLLM: a truth value, JSON, or else the text itself."""
    try:
        return BOOLEANS[text.lower()] if text.lower() in BOOLEANS else json.loads(text)
    except ValueError:
        return text


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, one) if "*" in one else name == one for one in patterns)


def _reranks(tokens: list[Any], overrides: Mapping[Any, Any]) -> bool:
    """Whether vLLM would make a classifier of one label from these tokens, and change no more."""
    methods = {1: "no_post_processing", 2: "from_2_way_softmax"}
    method = overrides.get("method", methods[2])
    known = {"architectures", "is_original_qwen3_reranker", "method"}
    return overrides.keys() <= known and method == methods.get(len(tokens))


def _without_media(limits: Mapping[str, Any]) -> dict[str, Any]:
    """Only zeros count, since nothing is reserved for each item. From a file, they are text."""
    counts = {k: one.get("count") if isinstance(one, Mapping) else one for k, one in limits.items()}
    off = {kind for kind, count in counts.items() if count in (0, "0")}
    if off >= {"image", "video", "audio"}:
        return {"language_model_only": True}
    return {f"max_{kind}_tokens": 0 for kind in ("image", "video") if kind in off}


def _drafter(config: Any, spelling: str) -> str:
    """Its other keys only tune the drafts, whose length adapts here, and cannot change a reply."""
    if not isinstance(config, Mapping):
        raise SetupError(f"{spelling} must be a JSON object")
    method, model = str(config.get("method") or "draft_model"), config.get("model")
    if method.startswith("ngram") or model in ("ngram", "[ngram]"):
        return "ngram"
    if method.endswith("mtp"):
        return str(model or "mtp")
    if method not in ("draft_model", "eagle3"):
        raise SetupError(
            f"{spelling} is not supported with the method {method}; "
            "use ngram, mtp, eagle3 or draft_model"
        )
    if not model:
        raise SetupError(f"{spelling} needs a model, or the method ngram or mtp")
    return str(model)
