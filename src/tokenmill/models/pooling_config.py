"""How a model's states become one vector, as its sentence-transformers files say."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill import numerics
from tokenmill.backends.interface import Rows
from tokenmill.backends.layers import Matrix
from tokenmill.errors import SetupError
from tokenmill.models.config import Config, unsupported
from tokenmill.models.projection import ACTIVATIONS, Dense
from tokenmill.weights.modules import MODULES, POOLING, Module, read_modules
from tokenmill.weights.source import ModelSource

# Each takes a sequence's states from position `first` on.
_POOLS: Mapping[str, Callable[[Rows, int], Rows | numerics.Doubles]] = {
    "cls": lambda x, first: x[0],
    "max": lambda x, first: x.max(0),
    "mean": lambda x, first: numerics.mean(x, 0),
    "mean_sqrt_len": lambda x, first: numerics.total(x, 0) / math.sqrt(len(x)),
    "weightedmean": lambda x, first: _weighted_mean(x, 1 + first + np.arange(len(x))),
    "lasttoken": lambda x, first: x[-1],
}
_ORDER = re.compile("(Transformer )?(LogitScore |(Pooling (Dense )*)?(Normalize )?)")


@dataclass(frozen=True)
class PoolingConfig:
    """How an embedder's states become one vector, as sentence-transformers' files say."""

    modes: tuple[str, ...]  # Their vectors stand side by side.
    pools_prompt: bool
    dense: tuple[Dense, ...]  # They follow the pooling.
    width: int  # Of their result.
    normalises: bool
    prompts: Mapping[str, str]
    default_prompt: str | None
    lower_case: bool
    context: int
    dimensions: int | None
    activation: object  # A cross-encoder's, if it is stated here.
    score_ids: tuple[int, ...]  # If a decoder reranks: the token for yes, and any for no.
    template_variables: Mapping[str, Any]

    def rows(self, length: int) -> range:
        """The positions whose states `pool` needs."""
        return range(length - 1 if self.modes == ("lasttoken",) else 0, length)

    def pool(self, states: Rows, prompt_tokens: int) -> Rows:
        first = 0 if self.pools_prompt else min(prompt_tokens, len(states) - 1)
        vectors = [_POOLS[mode](states[first:], first) for mode in self.modes]
        return np.concatenate(vectors, dtype=np.float32)


def _weighted_mean(x: Rows, weights: NDArray[np.intp]) -> numerics.Doubles:
    return numerics.total(x * weights[:, None], 0) / numerics.total(weights)


def has_pooling_config(source: ModelSource) -> bool:
    """Whether sentence-transformers would pool its states, or score by its logits."""
    kinds = {module.kind for module in read_modules(source.settings(MODULES))}
    return source.settings(POOLING) is not None or bool(kinds & {"Pooling", "LogitScore"})


def read_pooling_config(
    source: ModelSource, context: int, default_mode: str, hidden: int
) -> PoolingConfig:
    def settings(name: str) -> Config:
        return Config.of(name, source.settings(name))

    def required(kind: str, name: str) -> Config:
        if source.settings(name) is None:
            raise SetupError(f"{MODULES} names a {kind} module, but {name} is missing; get it")
        return settings(name)

    def of_kind(kind: str) -> list[tuple[Module, Config]]:
        return [(x, required(kind, x.file("config.json"))) for x in modules if x.kind == kind]

    modules = read_modules(source.settings(MODULES))
    kinds = [module.kind for module in modules]
    if not _ORDER.fullmatch("".join(f"{kind} " for kind in kinds)):
        raise unsupported(f"the modules {', '.join(kinds)} in {MODULES}")

    pooling = required("Pooling", POOLING) if "Pooling" in kinds else settings(POOLING)
    text = settings("sentence_bert_config.json")
    switched_on = (name for name, on in pooling.values.items() if on)
    flags = (re.fullmatch("pooling_mode_(.+?)(_tokens?)?", name) for name in switched_on)
    flagged = [match[1] for match in flags if match]
    modes = [str(mode).removesuffix("_tokens") for mode in pooling.items("pooling_mode")]
    modes = modes or [mode for mode in _POOLS if mode in flagged]
    if other := [mode for mode in modes + flagged if mode not in _POOLS]:
        raise unsupported(f"the pooling_mode {other[0]!r}")

    width, dense = hidden * (len(modes) or 1), list[Dense]()
    for module, config in of_kind("Dense"):
        layer = _dense(module, config, width)
        # The product of EmbeddingGemma's two is an eighth of their size.
        if dense and dense[-1] == Dense(dense[-1].matrix) and not dense[-1].matrix.bias:
            layer = replace(layer, first=dense.pop().matrix)
        dense.append(layer)
        width = layer.outputs
    score_ids = tuple(
        config.size(name, least=0)
        for _, config in of_kind("LogitScore")
        for name in ("true_token_id", "false_token_id")
        if name == "true_token_id" or config.get(name) is not None
    )

    own = settings("config_sentence_transformers.json")
    prompts = {name: str(prompt or "") for name, prompt in own.part("prompts").values.items()}
    if (default := own.get("default_prompt_name")) is not None and str(default) not in prompts:
        raise unsupported(f"the default_prompt_name {default!r}, which is not among its prompts")
    longest = source.tokenizer_config().get("model_max_length")
    longest = min(longest, context) if isinstance(longest, int) and longest > 0 else context
    return PoolingConfig(
        modes=tuple(modes or [default_mode]),
        pools_prompt=bool(pooling.get("include_prompt", True)),
        dense=tuple(dense),
        width=width,
        normalises="Normalize" in kinds or not kinds,
        prompts=prompts,
        default_prompt=default,
        lower_case=bool(text.get("do_lower_case")),
        context=min(text.size("max_seq_length", longest), context),
        dimensions=own.size("truncate_dim") if own.get("truncate_dim") else None,
        activation=own.get("activation_fn"),
        score_ids=score_ids,
        template_variables=text.part("processing_kwargs").part("chat_template").values,
    )


def _dense(module: Module, config: Config, inputs: int) -> Dense:
    config.require("use_residual", False)
    for name in "module_input_name", "module_output_name":
        config.require(name, "sentence_embedding")
    stated = str(config.get("activation_function", "Tanh"))
    if (activation := stated.rpartition(".")[2].lower()) not in ACTIVATIONS:
        raise unsupported(f"the activation_function {stated}", ACTIVATIONS)
    outputs, bias = config.size("out_features"), bool(config.get("bias", True))
    return Dense(Matrix(module.file("linear"), outputs, inputs, bias), activation)
