"""From `--speculative` to drafters: which model drafts, the memory that it takes, and its start."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE, Backend
from tokenmill.engine.speculation.drafter import Drafter
from tokenmill.engine.speculation.models import ModelDrafter, SelfDrafter
from tokenmill.engine.speculation.ngram import NgramDrafter
from tokenmill.errors import SetupError
from tokenmill.kv_cache.sizes import CacheSizes
from tokenmill.models import build_model
from tokenmill.models.config import Config
from tokenmill.options import Options, format_size
from tokenmill.startup.placement import Companions, Placement
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.dummy import random_checkpoint
from tokenmill.weights.source import Source, open_source
from tokenmill.weights.tensor import Coding, Tensors

logger = logging.getLogger(__name__)

_MAX_ROWS = 256  # In one pass of a drafter.
_WORTH_A_COPY = 0.8  # One that is not this much smaller than the weights cannot pay.


@dataclass
class DraftModel:
    """A model that drafts. Without a `source`, it is the target's own int4 copy."""

    name: str
    place: Placement
    graph: Graph
    context: int
    source: Source | None = None


def choose_draft_model(
    options: Options, target: Placement, graph: Graph, tokenizer: Tokenizer, context: int
) -> DraftModel | None:
    """Refuses what it can, before any weights download."""
    name = os.fspath(options.speculative)
    small = replace(options, max_num_batched_tokens=min(target.factory.max_rows, _MAX_ROWS))
    if name in ("off", "ngram"):
        return None
    if name == "auto" and target.disk_bytes:
        return None
    if name in ("auto", "self"):
        place = Placement(replace(small, quantization="int4"), graph, {})
        if place.factory.weight_bytes <= _WORTH_A_COPY * target.factory.weight_bytes:
            return DraftModel("its int4 copy", place, graph, context)
        if name == "self":
            raise SetupError(
                "--speculative self drafts with an int4 copy, but the weights are about that small "
                "already; use ngram or a smaller model"
            )
        return None

    try:
        source = open_source(name, None, options.download_dir)
        model = build_model(Config(source.config()))
    except SetupError as error:
        raise SetupError(
            f"--speculative is not auto, off, ngram or self, and as a draft model: {error}"
        ) from error
    own, dummy = Graph(model), options.load_format == "dummy"
    vocabulary = Tokenizer(None if dummy and not source.has_tokenizer() else source)
    usable = min(tokenizer.size or graph.vocab_size, graph.vocab_size)
    if own.vocab_size < usable or vocabulary.vocabulary() != tokenizer.vocabulary():
        raise SetupError(
            f"the draft model {name} ({vocabulary.size or own.vocab_size:,} tokens) has another "
            f"vocabulary than {options.model} ({usable:,} tokens); use one with the same tokenizer"
        )
    codings = {} if dummy else source.codings(own.tensor_shapes())
    place = Placement(replace(small, quantization=options.speculative_quantization), own, codings)
    return DraftModel(name, place, own, min(context, model.context), source)


def share_memory(
    options: Options,
    target: Placement,
    graph: Graph,
    codings: Mapping[str, Coding],
    model: DraftModel,
) -> Placement | None:
    """The target's place beside the drafter. None where `auto` would cramp the target."""
    weights = model.place.factory.weight_bytes
    cache = model.place.cache if model.source else CacheSizes()
    companions = Companions(weights, cache, target.companions.encoder_bytes)
    try:
        place = Placement(options, graph, codings, companions)
    except SetupError:
        if options.speculative != "auto":
            raise
        return None
    cramped = place.blocks < target.blocks and place.blocks * BLOCK_SIZE < model.context
    return None if (cramped or place.disk_bytes) and options.speculative == "auto" else place


def copy_is_ready(copy: DraftModel, tensors: Tensors, calibration: list[int]) -> bool:
    """Whether the int4 copy is on disk, so that --speculative auto can draft with it."""
    if not (ready := copy.place.factory.is_packed(tensors, calibration)):
        logger.info(
            "--speculative self would speed up one stream with the same output, by an int4 copy of "
            f"{format_size(copy.place.factory.weight_bytes)}"
            + ("" if ready is None else "; later starts then use it unasked")
        )
    return bool(ready)


def open_drafters(
    options: Options,
    model: DraftModel | None,
    target: Backend,
    blocks: int,
    tensors: Tensors,
    usable_ids: int,
    calibration: list[int],
) -> list[Drafter]:
    """The cheapest first."""
    drafters: list[Drafter] = [NgramDrafter()] if options.speculative in ("auto", "ngram") else []
    if not model:
        return drafters
    factory, cache = model.place.factory, model.place.cache
    if model.source:
        shapes, dummy = model.graph.tensor_shapes(), options.load_format == "dummy"
        tensors = random_checkpoint(shapes) if dummy else model.source.tensors(shapes)
    backend, rows = factory.open(tensors, model.context, usable_ids, calibration), factory.max_rows
    if model.source:
        backend.allocate(cache.counts(blocks))
        drafters.append(ModelDrafter(backend, rows, cache.manager(blocks), model.context))
    else:
        backend.share_cache(target)
        drafters.append(SelfDrafter(backend, rows))
    logger.info(f"{model.name} drafts, in {format_size(factory.weight_bytes)}")
    return drafters
