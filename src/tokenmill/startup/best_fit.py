"""Chooses the best precision, or the best GGUF file of a repository, that fits wholly in memory."""

import collections
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.errors import SetupError
from tokenmill.host import ceil_div
from tokenmill.kv_cache.sizes import CacheSizes
from tokenmill.options import WEIGHT_BITS, Options, format_size, parse_size
from tokenmill.startup.placement import USEFUL_CACHE_TOKENS, available_memory
from tokenmill.weights.gguf.download import GgufFile
from tokenmill.weights.hub import HubError
from tokenmill.weights.source import ModelSource, open_gguf

logger = logging.getLogger(__name__)

_WORTH_ROUNDING = 0.8  # Weights that would not shrink to this share stay as they are.
_SAME_REFUSALS = 3  # So many files with one fault show that it is the model's, not a file's.


class Footprint(NamedTuple):
    """The bytes that a model needs to run wholly from memory."""

    weights: int
    rest: int  # A useful KV cache, an encoder, or an embedder's activations.
    optional: int = 0  # Towers that no flag has asked for. They are not in the total.

    @property
    def total(self) -> int:
        return self.weights + self.rest


class _Measurable(Protocol):
    def footprint(self) -> Footprint: ...


AnyPlan = TypeVar("AnyPlan", bound=_Measurable)


def useful_cache_bytes(options: Options, cache: CacheSizes, context: int) -> int:
    """The room to keep for a KV cache, even at the cost of the weights' precision."""
    tokens = options.kv_cache_tokens or options.max_model_len or min(context, USEFUL_CACHE_TOKENS)
    size = cache.bytes(ceil_div(tokens, BLOCK_SIZE))
    if options.kv_cache_tokens or options.memory is not None or options.device != "cpu":
        return size
    return min(size, available_memory(options) // 4)  # `Placement` would give it no more.


def choose_precision(options: Options, outline: Callable[[Options], AnyPlan]) -> AnyPlan:
    """The plan for `--quantization auto`: the widest that fits, or else the narrowest."""
    plans = (outline(replace(options, quantization=name)) for name in WEIGHT_BITS)
    best, budget = next(plans), available_memory(options)
    needs = best.footprint()
    while needs.total > budget and (plan := next(plans, None)):
        if (smaller := plan.footprint()).weights <= _WORTH_ROUNDING * needs.weights:
            best, needs = plan, smaller
    return best


class _Candidate(NamedTuple):
    file: GgufFile
    source: ModelSource
    bytes: int


def choose_gguf(
    options: Options, files: list[GgufFile], outline: Callable[[Options, ModelSource], _Measurable]
) -> ModelSource:
    """One of a repository's files, which come best first. Only their headers are fetched."""
    if options.quantization == "auto":  # A smaller file beats rounding a larger one again.
        options = replace(options, quantization="none")
    refusals: dict[str, SetupError] = {}

    def readable(files: Iterable[GgufFile]) -> Iterator[_Candidate]:
        for file in files:
            if file.tag in refusals:
                continue
            try:
                source = open_gguf(file.repository, file.name)
                needs = outline(options, source).footprint()
            except HubError:  # A worse file must not win by a fault of the network.
                raise
            except SetupError as error:
                refusals[file.tag] = error
                reasons = (str(one).rpartition(".gguf")[2] for one in refusals.values())
                if max(collections.Counter(reasons).values()) >= _SAME_REFUSALS:
                    raise
            else:
                yield _Candidate(file, source, needs.total)

    if not (chosen := _best(options, files, readable)):
        raise next(iter(refusals.values()))
    for tag, error in refusals.items():
        logger.warning(f"passing over {tag}: {error}")
    (file, source, _), reason = chosen
    level = logging.INFO if file.is_cached else logging.WARNING  # Python shows only warnings.
    logger.log(level, f"using {options.model}:{file.tag} ({format_size(file.size)}), {reason}")
    return source


def _best(
    options: Options,
    files: list[GgufFile],
    readable: Callable[[Iterable[GgufFile]], Iterator[_Candidate]],
) -> tuple[_Candidate, str] | None:
    """A file, and the reason for it."""
    budget, cached = available_memory(options), None
    kept = "which is downloaded already; name another tag to change it"
    for cached in readable(file for file in files if file.is_cached):
        if cached.bytes <= budget:
            return cached, kept
    # Free memory moves from one start to the next, so only --memory causes another download.
    if cached and (options.memory is None or cached.bytes <= parse_size(options.memory)):
        return cached, kept
    remote = [file for file in files if not file.is_cached]
    if options.quantization != "none":  # Every file then takes the same memory.
        widest = cached or next(readable(remote), None)
        return widest and (widest, f"the best file to round to {options.quantization}")
    for one in readable(file for file in remote if file.size <= budget):
        if one.bytes <= budget:
            return one, f"the best file that fits in {format_size(budget)}"
    if cached:
        return cached, kept
    smallest = next(readable(sorted(remote, key=lambda file: file.size)), None)
    return smallest and (smallest, "the smallest file")
