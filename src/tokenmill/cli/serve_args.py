"""Rewrites the arguments of `serve`, from vLLM's forms and a --config file, into typer's."""

import json
import logging
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenmill.cli.flags import spelling
from tokenmill.compat.argument_table import NO_EFFECT_SWITCHES
from tokenmill.compat.arguments import BOOLEANS, is_vllms, read_value, translate
from tokenmill.errors import SetupError
from tokenmill.options import SPECS

logger = logging.getLogger(__name__)

Given = dict[str, list[str]]  # Each flag's values, by its name with underscores.

_SHORT = {
    "h": "help",
    "q": "quantization",
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "dpl": "data_parallel_size_local",
    "ep": "enable_expert_parallel",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "n": "nnodes",
    "r": "node_rank",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "ac": "attention_config",
    "asc": "api_server_count",
    "O": "optimization_level",
}
# vLLM's names for flags that only the command has, and for one that may be repeated.
_RENAMED = {
    "lora_modules": "lora",
    "allowed_origins": "allowed_origin",
    "allowed_media_domains": "allowed_media_host",
    "shutdown_timeout": "drain_timeout",
}
# These take every word up to the next flag.
_LISTS = {
    *("lora_modules", "allowed_media_domains", "cudagraph_capture_sizes", "ignore_patterns"),
    *("cpu_offload_params", "offload_params"),
}
_NULLS = "null", "~"


class Rewriter:
    """`params` are the command's own, as typer made them."""

    def __init__(self, params: list[Any]) -> None:
        flags = (one for one in params if one.param_type_name == "option")
        self._own = {_name(max(one.opts, key=len)): one for one in flags}

    def rewrite(self, args: list[str]) -> list[str]:
        given = self._read(args)
        if "help" in given:
            return ["--help"]
        for path in reversed(given.pop("config", [])):
            from_file = self._read_config(path)
            given = {name: one for name, one in from_file.items() if name not in given} | given
        models, ours, no_effect = given.pop("model", []), Given(), []
        for name, values in given.items():  # The command line's come last, and so win.
            if not self._knows(name):
                return [spelling(name)]  # typer refuses it, and suggests a near one.
            if name in self._own and name not in SPECS:
                ours[name] = values
                continue
            value = values[-1] if name in self._own else _merged(values)
            if name == "weight_transfer_config" and value == {"backend": "nccl"}:
                ours["allow_weight_updates"] = ["true"]
            elif fields := translate(name, value, models and models[0], spelling(name)):
                ours |= {field: [str(one)] for field, one in fields.items()}
            elif name not in self._own:
                no_effect.append(spelling(name))
        if no_effect:
            logger.info(f"these flags change nothing here: {', '.join(no_effect)}")
        return [*self._words(ours), "--", *models]

    def _knows(self, name: str) -> bool:
        return name in self._own or name in ("model", *_RENAMED) or is_vllms(name)

    def _read(self, args: list[str]) -> Given:
        given, words = Given(), deque(args)
        names = [_name(word) for word in args if _is_flag(word)]
        while words:
            if (word := words.popleft()) == "--":
                given.setdefault("model", []).extend(words)
                break
            if not _is_flag(word):
                given.setdefault("model", []).append(word)
                continue
            flag, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
            name, key = _name(flag), flag.partition(".")[2]
            values = [value] if equals else self._first_value(name, words)
            # In vLLM, --served-model-name and --api-key take lists too. Here a MODEL may follow.
            has_model = "model" in given or {"model", "config"} & set(names)
            may_be_list = has_model and names.count(name) == 1
            if name in _LISTS or (name == "served_model_name" and may_be_list):
                values += _more_values(words)
            elif name == "api_key" and may_be_list:
                words.extendleft(reversed([_not_a_key(word) for word in _more_values(words)]))
            if key:  # As in --speculative-config.method ngram.
                values = [json.dumps({key: read_value(values[0])})]
            self._add(given, name, values)
        return given

    def _first_value(self, name: str, words: deque[str]) -> list[str]:
        own = self._own.get(name)
        if (own and own.is_flag) or name in NO_EFFECT_SWITCHES or self._opposite(name):
            return ["true"]
        if words and (own or not _is_flag(words[0])):
            return [words.popleft()]
        if own or name in ("model", *_RENAMED):
            raise SetupError(f"{spelling(name)} needs a value")
        return ["true"]

    def _opposite(self, name: str) -> str | None:
        """The switch that this one turns off, as --no-enable-lora and --disable-lora do."""
        if self._knows(name):
            return None
        for other in name.removeprefix("no_"), re.sub("^disable_", "enable_", name):
            if self._own[other].is_flag if other in self._own else is_vllms(other):
                return other
        return None

    def _add(self, given: Given, name: str, values: list[str]) -> None:
        if other := self._opposite(name):
            name, values = other, [str(not _truth(name, values[-1]))]
        elif name == "lora_modules":
            values = list(map(_adapter, values))
        elif name == "allowed_origins":
            values = [str(one) for text in values for one in _listed(read_value(text))]
        given.setdefault(_RENAMED.get(name, name), []).extend(values)

    def _read_config(self, path: str) -> Given:
        import yaml

        try:
            # Values stay text, as on the command line. YAML would make `off` false and 0123 octal.
            settings = yaml.load(Path(path).read_bytes(), yaml.BaseLoader) or {}
        except (OSError, yaml.YAMLError) as error:
            problem = " ".join(str(error).split())
            raise SetupError(f"--config {path} cannot be read: {problem}") from error
        if not isinstance(settings, dict):
            raise SetupError(f"--config {path} must have lines such as `port: 8000`")
        given = Given()
        for key, value in settings.items():
            name = key.replace("-", "_")
            if name in ("config", "help") or not (self._knows(name) or self._opposite(name)):
                raise SetupError(f"--config {path} has {key}, which is no flag of serve")
            if value == "":  # Unset, an API key would open the server. As text, a host would.
                raise SetupError(f"--config {path} has no value for {key}; give one, or null")
            if isinstance(value, dict):
                value = {inner: one for inner, one in value.items() if one not in _NULLS}
            if value not in (*_NULLS, []):
                values = [
                    one if isinstance(one, str) else json.dumps(one) for one in _listed(value)
                ]
                self._add(given, name, values)
        return given

    def _words(self, ours: Given) -> Iterator[str]:
        for name, values in ours.items():
            own = self._own[name]
            if not own.is_flag:
                yield from (f"{spelling(name)}={value}" for value in values)
            else:
                yield from (own.opts if _truth(name, values[-1]) else own.secondary_opts)[:1]


def _is_flag(word: str) -> bool:
    return bool(re.match(r"-(-|[A-Za-z])", word))


def _name(flag: str) -> str:
    name = re.split("[.=]", flag.lstrip("-"))[0].replace("-", "_")
    return name if flag.startswith("--") else _SHORT.get(name, name)


def _more_values(words: deque[str]) -> Iterator[str]:
    while words and not _is_flag(words[0]):
        yield words.popleft()


def _not_a_key(word: str) -> str:
    """A model's name must not open the server, nor a key be looked up on the hub."""
    if not (re.fullmatch(r"[\w.-]+/[\w.:-]+", word) or Path(word).exists()):
        raise SetupError(
            "a word after --api-key could be a key or a MODEL; "
            "name each MODEL first, and repeat --api-key for each key"
        )
    return word


def _truth(name: str, text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise SetupError(f"{spelling(name)} must be true or false, not {text!r}")
    return BOOLEANS[text.lower()]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _merged(texts: list[str]) -> Any:
    """The last of a flag's values, or if they are objects, all of their keys."""
    values = list(map(read_value, texts))
    if all(isinstance(one, dict) for one in values):
        return {key: value for one in values for key, value in one.items()}
    return values[-1]


def _adapter(text: str) -> str:
    """NAME=PATH, which vLLM also takes as a JSON object."""
    fields = read_value(text)
    return (
        f"{fields.get('name', '')}={fields.get('path', '')}" if isinstance(fields, dict) else text
    )
