"""From options to a running model. All that can be refused is, before the weights download."""

import logging
from pathlib import Path
from typing import Any

from tokenmill import host
from tokenmill.backends.contract import BLOCK_SIZE
from tokenmill.backends.graph import Graph
from tokenmill.backends.native.backend import NativeBackend, block_bytes
from tokenmill.backends.native.machine import instruction_set
from tokenmill.backends.native.packing import weight_bytes
from tokenmill.cache.pool import BlockPool
from tokenmill.engine.core import Core
from tokenmill.engine.local import LocalEngine
from tokenmill.engine.scheduler import Scheduler
from tokenmill.errors import RequestError, SetupError
from tokenmill.frontend.service import Service
from tokenmill.models import build_model
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.options import Options, format_size, parse_size
from tokenmill.params import SamplingParams
from tokenmill.sampling.rules import Limits
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.files import read_json
from tokenmill.weights.hub import ModelSource
from tokenmill.weights.safetensors import open_checkpoint

logger = logging.getLogger(__name__)

_LEAST_CACHE_TOKENS = 256
_WORKING_MEMORY = 128 << 20  # Activations, logits and the server, beside weights and cache.


def find_model(options: Options) -> ModelSource:
    return ModelSource(options.model, options.revision, options.download_dir)


def load(options: Options, source: ModelSource | None = None) -> Service:
    isa, threads = instruction_set(), options.threads or host.usable_cores()
    source = source or find_model(options)
    config = Config(read_json(source.folder / "config.json"))
    model = build_model(config)
    graph = Graph(model)
    blocks = _cache_blocks(options, weight_bytes(graph), block_bytes(graph))
    context = _context(options, model, blocks * BLOCK_SIZE)

    tokenizer = Tokenizer(source.folder)
    template = ChatTemplate.find(source.folder, tokenizer, options.chat_template)
    vocabulary = min(tokenizer.size, graph.vocab_size)
    defaults, end_tokens = _generation_defaults(source.folder, config, tokenizer, vocabulary)
    limits = Limits(
        context, options.max_output_tokens, vocabulary, options.max_logprobs, end_tokens
    )

    source.fetch_weights()
    backend = NativeBackend(
        graph,
        open_checkpoint(source.folder, graph.tensor_shapes()),
        blocks=blocks,
        max_rows=options.max_num_batched_tokens,
        usable_ids=vocabulary,
        threads=threads,
    )
    scheduler = Scheduler(BlockPool(blocks), options.max_num_batched_tokens, options.max_num_seqs)
    engine = LocalEngine(Core(backend, scheduler, tokenizer, limits, options))
    logger.info(
        f"{options.model}: {format_size(weight_bytes(graph))} of weights, {isa} on {threads} "
        f"threads, a context of {context:,} tokens, a cache of up to {blocks * BLOCK_SIZE:,} "
        f"({format_size(blocks * block_bytes(graph))})"
    )
    return Service(engine, tokenizer, template, defaults)


def _cache_blocks(options: Options, weights: int, block: int) -> int:
    free = host.free_memory()
    budget, limit = free - _WORKING_MEMORY, f"{format_size(free)} is free"
    remedy = "free some memory or use a smaller model"
    if options.memory is not None and (given := parse_size(options.memory)) < budget:
        budget, limit, remedy = given, f"--memory is {format_size(given)}", "raise --memory"
    if options.kv_cache_tokens:
        remedy = f"lower --kv-cache-tokens, or {remedy}"

    needed = (options.kv_cache_tokens or _LEAST_CACHE_TOKENS) // BLOCK_SIZE
    if weights + needed * block > budget:
        raise SetupError(
            f"too little memory: the weights need {format_size(weights)} and a cache of "
            f"{needed * BLOCK_SIZE:,} tokens {format_size(needed * block)}, but {limit}; {remedy}"
        )
    if options.kv_cache_tokens:
        return needed
    room = budget - weights
    return max(1, (room if options.memory is not None else min(room, free // 4)) // block)


def _context(options: Options, model: Decoder, cache_tokens: int) -> int:
    wanted = options.max_model_len or model.context
    if wanted > model.context:
        raise SetupError(
            f"--max-model-len is {wanted}, but the model's context is {model.context}; lower it"
        )
    if model.window is not None and model.window < wanted:
        raise SetupError(
            f"config.json asks for sliding_window={model.window}, which is not supported; "
            f"within --max-model-len {model.window} it changes nothing, so pass that"
        )
    if cache_tokens < wanted:
        logger.warning(f"the context shrinks from {wanted:,} to the {cache_tokens:,} cached tokens")
    return min(wanted, cache_tokens)


def _generation_defaults(
    folder: Path, config: Config, tokenizer: Tokenizer, vocabulary: int
) -> tuple[dict[str, Any], frozenset[int]]:
    """The model's own sampling parameters, and its end tokens."""
    generation = Config(read_json(folder / "generation_config.json", optional=True))
    names = {
        name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    }
    names["max_new_tokens"] = "max_tokens"
    defaults = {ours: v for name, ours in names.items() if (v := generation.get(name)) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise SetupError(f"in generation_config.json, {error}; mend it") from error
    ends = generation.items("eos_token_id") or config.items("eos_token_id")
    ends = [*ends, tokenizer.named_id("eos_token")]
    return defaults, frozenset(id for id in ends if isinstance(id, int) and 0 <= id < vocabulary)
