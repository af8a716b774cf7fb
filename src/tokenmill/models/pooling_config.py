"""How a model's states become one vector, as its sentence-transformers files say."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill import numerics
from tokenmill.backends.interface import Rows
from tokenmill.errors import SetupError
from tokenmill.models.config import Config, unsupported
from tokenmill.weights.snapshot import POOLING
from tokenmill.weights.source import Source

# Each takes a sequence's states from position `first` on.
_POOLS: Mapping[str, Callable[[Rows, int], Rows | numerics.Doubles]] = {
    "cls": lambda x, first: x[0],
    "max": lambda x, first: x.max(0),
    "mean": lambda x, first: numerics.mean(x, 0),
    "mean_sqrt_len": lambda x, first: numerics.total(x, 0) / math.sqrt(len(x)),
    "weightedmean": lambda x, first: _weighted_mean(x, 1 + first + np.arange(len(x))),
    "lasttoken": lambda x, first: x[-1],
}


@dataclass(frozen=True)
class PoolingConfig:
    """How an embedder's states become one vector, as sentence-transformers' files say."""

    modes: tuple[str, ...]  # Their vectors stand side by side.
    pools_prompt: bool
    normalises: bool
    prompts: Mapping[str, str]
    default_prompt: str | None
    lower_case: bool
    context: int
    dimensions: int | None
    activation: object  # A cross-encoder's, if it is stated here.

    def pool(self, states: Rows, prompt_tokens: int) -> Rows:
        first = 0 if self.pools_prompt else min(prompt_tokens, len(states) - 1)
        vectors = [_POOLS[mode](states[first:], first) for mode in self.modes]
        return np.concatenate(vectors, dtype=np.float32)


def _weighted_mean(x: Rows, weights: NDArray[np.intp]) -> numerics.Doubles:
    return numerics.total(x * weights[:, None], 0) / numerics.total(weights)


def has_pooling_config(source: Source) -> bool:
    """Whether sentence-transformers would pool its states."""
    return source.settings(POOLING) is not None or "Pooling" in _module_kinds(source)


def _module_kinds(source: Source) -> list[str]:
    modules = Config({"modules": source.settings("modules.json")}).items("modules")
    kinds = [str(one.get("type", one) if isinstance(one, dict) else one) for one in modules]
    return [kind.rpartition(".")[2] for kind in kinds]


def read_pooling_config(source: Source, context: int, default_mode: str) -> PoolingConfig:
    def settings(name: str) -> Config:
        return Config({name: source.settings(name)}).part(name)

    kinds = _module_kinds(source)
    if other := [kind for kind in kinds if kind not in ("Transformer", "Pooling", "Normalize")]:
        raise unsupported(f"a {other[0]} module in modules.json")
    if "Pooling" in kinds and source.settings(POOLING) is None:
        raise SetupError(f"modules.json names a Pooling module, but {POOLING} is missing; get it")

    pooling, text = settings(POOLING), settings("sentence_bert_config.json")
    switched_on = (name for name, on in pooling.values.items() if on)
    flags = (re.fullmatch("pooling_mode_(.+?)(_tokens?)?", name) for name in switched_on)
    flagged = [match[1] for match in flags if match]
    modes = [str(mode).removesuffix("_tokens") for mode in pooling.items("pooling_mode")]
    modes = modes or [mode for mode in _POOLS if mode in flagged]
    if other := [mode for mode in modes + flagged if mode not in _POOLS]:
        raise unsupported(f"the pooling_mode {other[0]!r}")

    own = settings("config_sentence_transformers.json")
    prompts = {name: str(prompt or "") for name, prompt in own.part("prompts").values.items()}
    if (default := own.get("default_prompt_name")) is not None and str(default) not in prompts:
        raise unsupported(f"the default_prompt_name {default!r}, which is not among its prompts")
    longest = source.tokenizer_config().get("model_max_length")
    longest = min(longest, context) if isinstance(longest, int) and longest > 0 else context
    return PoolingConfig(
        modes=tuple(modes or [default_mode]),
        pools_prompt=bool(pooling.get("include_prompt", True)),
        normalises="Normalize" in kinds or not kinds,
        prompts=prompts,
        default_prompt=default,
        lower_case=bool(text.get("do_lower_case")),
        context=min(text.size("max_seq_length", longest), context),
        dimensions=own.size("truncate_dim") if own.get("truncate_dim") else None,
        activation=own.get("activation_fn"),
    )
