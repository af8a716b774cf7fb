"""From `--speculative` to drafters: which model drafts, the memory that it takes, and its start."""

import logging
import os
from dataclasses import dataclass, replace
from typing import NamedTuple

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE, Backend
from tokenmill.engine.speculation.drafter import Drafter
from tokenmill.engine.speculation.heads import AssistantDrafter, HeadDrafter
from tokenmill.engine.speculation.models import ModelDrafter, SelfDrafter
from tokenmill.engine.speculation.ngram import NgramDrafter
from tokenmill.errors import SetupError
from tokenmill.kv_cache.sizes import CacheSizes
from tokenmill.models import build_model
from tokenmill.models.config import Config
from tokenmill.models.draft_heads.head import DraftHead
from tokenmill.models.draft_heads.mtp import mtp_head
from tokenmill.models.encoder_decoder import EncoderDecoder
from tokenmill.options import Options, format_size
from tokenmill.startup.devices import backend_factory
from tokenmill.startup.head_files import find_assistant, local_head, separate_head
from tokenmill.startup.placement import Companions, Placement
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.draft_heads import token_ids
from tokenmill.weights.dummy import random_checkpoint
from tokenmill.weights.source import ModelSource, open_source
from tokenmill.weights.tensor import Tensors

logger = logging.getLogger(__name__)

_MAX_ROWS = 256  # In one pass of a drafter.
_WORTH_A_COPY = 0.8  # One that is not this much smaller than the weights cannot pay.


class Target(NamedTuple):
    """The model that is drafted for, as it is placed without a drafter."""

    source: ModelSource
    graph: Graph
    place: Placement
    context: int


@dataclass
class DraftModel:
    """A model or a head that drafts. Without a `source`, it is the target's own int4 copy."""

    name: str
    place: Placement
    graph: Graph
    context: int
    source: ModelSource | None = None
    head: DraftHead | None = None
    tensors: Tensors | None = None  # If they have been read already.

    @property
    def has_own_cache(self) -> bool:
        return bool(self.source) and not all(node.cache_of for node in self.graph.mixers)


def choose_draft_model(options: Options, target: Target, tokenizer: Tokenizer) -> DraftModel | None:
    """Refuses what it can, before any weights download. For `auto`, `own_head` comes first."""
    name, small = os.fspath(options.speculative), _in_small_steps(options, target)
    graph, context = target.graph, target.context
    if name in ("off", "ngram"):
        return None
    if name == "auto" and (target.place.disk_bytes or options.ranks > 1):
        return None
    if name == "self" and options.ranks > 1:
        raise _not_with_ranks("--speculative self")
    if name in ("auto", "self"):
        copy = replace(small, quantization="int4")
        size = backend_factory(copy, graph, {}).weight_bytes
        if size <= _WORTH_A_COPY * target.place.factory.weight_bytes:
            return DraftModel("its int4 copy", Placement(copy, graph, {}), graph, context)
        if name == "self":
            raise SetupError(
                "--speculative self drafts with an int4 copy, but the weights are about that small "
                "already; use ngram or a smaller model"
            )
        return None
    if name == "mtp":
        if not (head := mtp_head(Config(target.source.config()), graph)):
            raise _no_mtp(options)
        return _placed(options, target, "its MTP layer", target.source, head)

    try:
        source = local_head(name, options) or open_source(name, None, options.download_dir)
        if head := separate_head(Config(source.config()), graph):
            return _placed(options, target, name, source, head)
        model = build_model(Config(source.config()))
    except SetupError as error:
        raise SetupError(
            f"--speculative is not auto, off, ngram, self or mtp, and as a draft model: {error}"
        ) from error
    if isinstance(model, EncoderDecoder):
        raise SetupError(f"the draft model {name} is an encoder-decoder; use a decoder")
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


def own_head(options: Options, target: Target) -> DraftModel | None:
    """For `auto`, once the target's weights are here: its MTP layer or its assistant.

    It downloads nothing, and a head that cannot be used does not stop the start.
    """
    if options.load_format == "dummy" or target.place.disk_bytes or options.ranks > 1:
        return None
    name, source, config = "its MTP layer", target.source, Config(target.source.config())
    try:
        head = mtp_head(config, target.graph)
        if found := find_assistant(options, config):
            name, source = found
            head = separate_head(Config(source.config()), target.graph)
        if head and (tensors := _head_tensors(source, head, target.graph)):
            return replace(_placed(options, target, name, source, head), tensors=tensors)
    except SetupError as error:
        logger.warning(f"{name} cannot draft: {error}")
    return None


def share_memory(options: Options, target: Placement, model: DraftModel) -> Placement | None:
    """The target's place beside the drafter. None where `auto` would cramp the target."""
    weights = model.place.factory.weight_bytes
    cache = model.place.cache if model.has_own_cache else CacheSizes()
    companions = Companions(weights, cache, target.companions.encoder_bytes)
    graph = target.graph.tapped(model.head.target_taps) if model.head else target.graph
    try:
        place = Placement(options, graph, target.codings, companions)
    except SetupError:
        if options.speculative != "auto":
            raise
        return None
    cramped = place.blocks < target.blocks and place.blocks * BLOCK_SIZE < model.context
    if options.speculative != "auto" or not (cramped or place.disk_bytes):
        return place
    if model.head:
        logger.info(f"{model.name} would leave too little memory, so drafts only if it is named")
    return None


def copy_is_ready(copy: DraftModel, tensors: Tensors, calibration: list[int]) -> bool:
    """Whether the int4 copy is on disk, so that --speculative auto can draft with it."""
    if not (ready := copy.place.factory.is_packed(tensors, calibration)):
        logger.info(
            "--speculative self would speed up one stream with the same output, by an int4 copy of "
            f"{format_size(copy.place.factory.weight_bytes)}"
            + ("" if ready is None else "; later starts then use it unasked")
        )
    return bool(ready)


def draft_tensors(options: Options, model: DraftModel, target: Graph, tensors: Tensors) -> Tensors:
    """Downloads them. `tensors` are the target's."""
    shapes = model.graph.owned.tensor_shapes()
    if model.tensors or not model.source:
        return model.tensors or tensors
    if options.load_format == "dummy":
        return random_checkpoint(shapes)
    if not model.head:
        return model.source.tensors(shapes)
    if not (found := _head_tensors(model.source, model.head, target)):
        raise _no_mtp(options)
    return found


def open_drafters(
    options: Options,
    model: DraftModel | None,
    target: Backend,
    blocks: int,
    tensors: Tensors,
    usable_ids: int,
    calibration: list[int],
) -> list[Drafter]:
    """The cheapest first. `tensors` are the model's `draft_tensors`."""
    drafters: list[Drafter] = [NgramDrafter()] if options.speculative in ("auto", "ngram") else []
    if not model:
        return drafters
    backend = open_backend(model, target, blocks, tensors, usable_ids, calibration)
    factory, features = model.place.factory, model.graph.features
    rows, cache = factory.max_rows, model.place.cache.manager(blocks)
    if model.head and features and model.has_own_cache:
        context = model.head.context
        drafters.append(HeadDrafter(backend, target, rows, features.width, cache, context))
    elif features:
        drafters.append(AssistantDrafter(backend, target, rows, features.width))
    elif model.has_own_cache:
        drafters.append(ModelDrafter(backend, rows, cache, model.context))
    else:
        drafters.append(SelfDrafter(backend, rows))
    logger.info(f"{model.name} drafts, in {format_size(factory.weight_bytes)}")
    return drafters


def open_backend(
    model: DraftModel,
    target: Backend,
    blocks: int,
    tensors: Tensors,
    usable_ids: int,
    calibration: list[int],
) -> Backend:
    """With a cache of so many blocks, or with the target's."""
    factory = model.place.factory
    if model.head:
        ids = token_ids(tensors, model.graph.vocab_size, model.head.vocabulary)
        backend = factory.open_head(tensors, model.context, usable_ids, target, ids)
    else:
        backend = factory.open(tensors, model.context, usable_ids, calibration)
    if model.has_own_cache:
        backend.allocate(model.place.cache.counts(blocks))
    else:
        backend.share_cache(target)
    return backend


def _in_small_steps(options: Options, target: Target) -> Options:
    """A drafter runs in the engine's own process, whatever ranks its target has."""
    options = replace(options, tensor_parallel_size=1, pipeline_parallel_size=1)
    rows = min(target.place.factory.max_rows, _MAX_ROWS)
    return replace(options, max_num_batched_tokens=rows, enable_lora=False)


def _placed(
    options: Options, target: Target, name: str, source: ModelSource, head: DraftHead
) -> DraftModel:
    if options.ranks > 1:
        raise _not_with_ranks("a draft head")
    own = replace(_in_small_steps(options, target), quantization=options.speculative_quantization)
    place = Placement(own, head.graph, {})
    return DraftModel(name, place, head.graph, min(target.context, head.context), source, head)


def _head_tensors(source: ModelSource, head: DraftHead, target: Graph) -> Tensors:
    return source.head_tensors(head.kind, head.graph.owned.tensor_shapes(), target.layers)


def _not_with_ranks(what: str) -> SetupError:
    return SetupError(
        f"{what} needs the model on one rank; use --speculative ngram or a draft model"
    )


def _no_mtp(options: Options) -> SetupError:
    return SetupError(f"{options.model} has no MTP layer; leave --speculative out")
