"""From options to a running model. All that can be refused is, before the weights download."""

import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE, Backend
from tokenmill.engine.core import Core
from tokenmill.engine.local import FairLock, LocalEngine
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.speculation.planner import DraftPlanner
from tokenmill.engine.trace import Trace
from tokenmill.errors import RequestError, SetupError
from tokenmill.frontend.model_info import OPTIONS, ModelInfo
from tokenmill.frontend.service import ModelTraits, Service, WeightsIdentity
from tokenmill.kv_cache.events import KVEventLog
from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.kv_cache.sizes import CacheSizes
from tokenmill.models import build_model, has_no_head
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.encoder_decoder import EncoderDecoder
from tokenmill.models.pooling_config import has_pooling_config
from tokenmill.multimodal import ProcessorSpec
from tokenmill.options import Options, format_size
from tokenmill.params import LoRARequest
from tokenmill.sampling.finish import Limits
from tokenmill.startup.best_fit import Footprint, choose_gguf, choose_precision, useful_cache_bytes
from tokenmill.startup.devices import choose_device
from tokenmill.startup.drafting import (
    Target,
    choose_draft_model,
    copy_is_ready,
    draft_tensors,
    open_drafters,
    own_head,
    share_memory,
)
from tokenmill.startup.fingerprints import Fingerprints
from tokenmill.startup.generation_config import (
    decoder_rules,
    end_tokens,
    not_honoured,
    sampling_defaults,
    suppressed_tokens,
    with_decoder_settings,
)
from tokenmill.startup.placement import (
    USEFUL_CACHE_TOKENS,
    Companions,
    Placement,
    generator_factory,
)
from tokenmill.startup.pooler import PoolerPlan
from tokenmill.startup.source_encoder import SourceEncoderPlan
from tokenmill.text.calibration import calibration_tokens
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.adapter import LoRAAdapter, find_adapter, read_adapter
from tokenmill.weights.dummy import random_checkpoint
from tokenmill.weights.gguf.download import GgufFile
from tokenmill.weights.identity import WeightsHash
from tokenmill.weights.source import Source, open_source
from tokenmill.weights.tensor import Shapes, Tensors

if TYPE_CHECKING:
    from tokenmill.startup.media import MediaPlan

logger = logging.getLogger(__name__)

PlannerFactory = Callable[[Backend, KVCacheManager, int], DraftPlanner]

# These are downloaded to see, so their towers come before precision and context.
_VISION_FIRST = "idefics3", "smolvlm", "qwen3_vl", "qwen3_vl_moe"
_NEARLY_ALL = 0.95  # Of a cache. Free memory moves between one placement and the next.


def find_model(options: Options) -> Source:
    """Of a GGUF repository with no tag, it takes the best file that fits."""

    def choose(files: list[GgufFile]) -> Source:
        return choose_gguf(replace(options, device=choose_device(options)), files, outline_model)

    return open_source(options.model, options.revision, options.download_dir, choose)


def pools(options: Options, source: Source) -> bool:
    """Whether it is to embed or classify, and not to generate."""
    if options.runner != "auto":
        return options.runner == "pooling"
    if options.convert in ("embed", "classify") or options.classifier_from_token:
        return True
    return has_no_head(Config(source.config())) or has_pooling_config(source)


def outline_model(options: Options, source: Source) -> "GeneratorPlan | PoolerPlan":
    """A plan that may not fit. Its own options name the precision that `auto` has chosen."""

    def outline(options: Options) -> GeneratorPlan | PoolerPlan:
        return (PoolerPlan if pools(options, source) else GeneratorPlan)(options, source)

    options = replace(options, device=choose_device(options))
    is_auto = options.quantization == "auto"
    return choose_precision(options, outline) if is_auto else outline(options)


def auto_precision(options: Options, source: Source) -> str | None:
    """What `--quantization auto` would start the model in, or None if it would be refused."""
    try:
        plan = outline_model(replace(options, quantization="auto"), source)
        plan.fit()
    except SetupError:
        return None
    return plan.options.quantization


def plan_model(options: Options, source: Source) -> "GeneratorPlan | PoolerPlan":
    """A plan that fits in the memory that is free now."""
    plan, is_auto = outline_model(options, source), options.quantization == "auto"
    try:
        plan.fit()
    except SetupError as error:
        name = None if is_auto else auto_precision(plan.options, source)
        if name in (None, options.quantization):
            raise
        raise SetupError(f"{error}. With --quantization auto it would start in {name}") from error
    if is_auto:
        name = plan.options.quantization
        level = logging.INFO if name == "none" else logging.WARNING  # Python shows only warnings.
        logger.log(level, f"{options.model}: --quantization auto takes {name}")
    return plan


def load(options: Options) -> Service:
    """A model that generates."""
    options = replace(options, device=choose_device(options), runner="generate")
    plan = plan_model(options, find_model(options))
    assert isinstance(plan, GeneratorPlan)
    return plan.open()


class GeneratorPlan:
    """Plans a generator from its config. No weights are read until `open`."""

    def __init__(self, options: Options, source: Source) -> None:
        self.options, self._source, self._config = options, source, Config(source.config())
        model = build_model(self._config)
        self.context = _context(options, model)
        self._media: MediaPlan | None = None
        self._is_vision_first = self._config.get("model_type") in _VISION_FIRST
        self._unread: list[str] = []  # Why it does not read all that its family can.
        if model.towers and not options.language_model_only:
            from tokenmill.startup import media

            try:
                self._media = media.MediaPlan(options, source, model.towers())
                self._unread = self._media.unread
            except SetupError as error:
                self._unread = [f"only text: {error}"]
        self.graph = Graph(model, self._media.longest_run if self._media else 0)
        self.encoder = None
        if isinstance(model, EncoderDecoder):
            self.encoder = SourceEncoderPlan(options, model.encoder)
        self.task = "transcribe" if self.encoder and self.encoder.features else "generate"
        if self.task == "transcribe" and options.logprobs_mode != Options.logprobs_mode:
            raise SetupError("transcription reads raw log-probabilities; leave --logprobs-mode out")
        self.codings = {} if options.load_format == "dummy" else source.codings(self.shapes)

    @property
    def shapes(self) -> Shapes:
        beside = self._media or self.encoder
        return self.graph.tensor_shapes() | (beside.shapes if beside else {})

    @property
    def _processor(self) -> ProcessorSpec | None:
        return self._media.processor_spec if self._media else None

    def footprint(self) -> Footprint:
        factory = generator_factory(self.options, self.graph, self.codings)
        sizes = CacheSizes.of(self.graph, factory.block_bytes, factory.max_rows)
        cache = useful_cache_bytes(self.options, sizes, self.context)
        if self._media and not (self._is_vision_first or self.options.asks_for_media()):
            return Footprint(factory.weight_bytes, cache, self._media.bytes)
        encoder = sum(one.bytes for one in (self._media, self.encoder) if one)
        return Footprint(factory.weight_bytes, cache + encoder)

    def fit(self) -> None:
        """Finds it a place in the memory that is free now, or refuses. Towers give way to text."""
        if not (place := self._place_with_towers()):
            companions = Companions(encoder_bytes=self.encoder.bytes if self.encoder else 0)
            place = Placement(self.options, self.graph, self.codings, companions)
            if self._media:
                size = format_size(self._media.bytes)
                reason = f"its encoders need {size} more memory; free some, or raise --memory"
                if not (self._is_vision_first or self.options.asks_for_media()):
                    reason += ", or put media before precision and context with --max-image-tokens"
                self._media, self._unread = None, [f"only text: {reason}"]
        self.place = place
        # Without its cache.
        self.bytes = place.factory.weight_bytes + place.companions.encoder_bytes

    def _place_with_towers(self) -> Placement | None:
        """None if they do not fit, or would take room that the text needs."""
        if not self._media:
            return None
        placed = functools.partial(Placement, self.options, self.graph, self.codings)
        try:
            place = placed(Companions(encoder_bytes=self._media.bytes))
        except SetupError:
            return None
        if self._is_vision_first:
            return place
        alone, wanted = placed(), self.context
        if self.options.asks_for_media():
            wanted = min(wanted, USEFUL_CACHE_TOKENS)
        elif place.disk_bytes and not alone.disk_bytes:
            return None
        is_enough = place.blocks * BLOCK_SIZE >= wanted
        return place if is_enough or place.blocks >= _NEARLY_ALL * alone.blocks else None

    def chat_format(self) -> ChatFormat:
        return self._text(transient=True)[0]

    def traits(self) -> ModelTraits:
        chat_format, defaults, _ = self._text(transient=True)
        return ModelTraits.of(chat_format, defaults, self._processor)

    def model_info(self) -> ModelInfo:
        chat_format, defaults, limits = self._text(transient=True)
        tokenizer, template = chat_format.tokenizer, chat_format.template
        return ModelInfo(
            self._source.tokenizer().to_str() if tokenizer.size else "",
            tokenizer.named_tokens,
            template.source if template else None,
            {name: getattr(self.options, name) for name in OPTIONS},
            defaults,
            limits,
            self._processor,
        )

    def tensors(self) -> Tensors:
        """Downloads the weights and checks their headers. That takes next to no memory."""
        dummy = self.options.load_format == "dummy"
        return random_checkpoint(self.shapes) if dummy else self._source.tensors(self.shapes)

    def open(
        self,
        turns: FairLock | None = None,
        event_log: KVEventLog | None = None,
        make_planner: PlannerFactory | None = None,
    ) -> Service:
        """`make_planner` brings draft tokens in place of the options' drafters."""
        with self.place.factory.expecting():
            return self._open(turns, event_log, make_planner)

    def _open(
        self,
        turns: FairLock | None,
        event_log: KVEventLog | None,
        make_planner: PlannerFactory | None,
    ) -> Service:
        options, graph, place = self.options, self.graph, self.place
        dummy, context = options.load_format == "dummy", self.context
        chat_format, defaults, limits = self._text(transient=bool(turns))
        tokenizer, vocabulary = chat_format.tokenizer, limits.vocabulary
        target = Target(self._source, graph, place, context)
        draft = None if self.encoder else choose_draft_model(options, target, tokenizer)
        shared = draft and share_memory(options, place, graph, self.codings, draft)

        trace = Trace(options.trace) if options.trace else None
        tensors = self.tensors()
        files = WeightsHash(tensors)
        media = self._media.open(tensors) if self._media else None
        if self._media:  # The decoder's packed copy must not depend on a GGUF's projector.
            towers = self._media.shapes.keys() - graph.tensor_shapes().keys()
            tensors = {name: one for name, one in tensors.items() if name not in towers}
        # Text alone cannot calibrate a decoder that attends to a source.
        calibration = [] if self.encoder else calibration_tokens(tokenizer, graph.vocab_size)
        if options.speculative == "auto" and not self.encoder:
            head = own_head(options, target)
            if beside := head and share_memory(options, place, graph, self.codings, head):
                draft, shared = head, beside
            elif not (draft and shared and copy_is_ready(draft, tensors, calibration)):
                draft = shared = None
        place, drafting = (
            shared or place,
            draft_tensors(options, draft, graph, tensors) if draft else {},
        )
        # A GPU's trial step measures the whole device, so no other model may step meanwhile.
        with turns.take() if turns and options.device != "cpu" else contextlib.nullcontext():
            backend = place.open(tensors, context, vocabulary, calibration)
            factory, blocks, digest = place.factory, place.blocks, backend.digest
            drafters = open_drafters(
                options, draft, backend, blocks, drafting, vocabulary, calibration
            )
        if (cached := blocks * BLOCK_SIZE) < context:
            logger.warning(f"the context shrinks from {context:,} to the {cached:,} cached tokens")
            limits = replace(limits, context=(context := cached))
        cache, budget = place.cache.manager(blocks, event_log), factory.max_rows - graph.longest_run
        scheduler = Scheduler(cache, budget, options.max_num_seqs, graph.longest_run)
        if drafters and not make_planner:
            make_planner = functools.partial(DraftPlanner, drafters)
        planner = make_planner(backend, cache, budget) if make_planner else None
        prints = Fingerprints(options, self._source, factory, self._processor, files.result())
        weights = WeightsIdentity(digest, prints.of_replies(chat_format, defaults, limits))
        # A source would have to be encoded anyway.
        on_disk = None if self.encoder else prints.block_files(digest)
        sources = self.encoder.open(tensors, backend, scheduler) if self.encoder else None
        parts = trace, planner, media, prints.of_blocks(digest), on_disk, sources
        core = Core(backend, scheduler, tokenizer, limits, options, *parts)
        logger.info(
            f"{options.model}: {format_size(factory.weight_bytes)} of {'random ' * dummy}weights"
            f"{f' with the digest {digest}' if digest else ''}, "
            f"{factory.name}, a context of {context:,} tokens, a cache of up to {cached:,} "
            f"({format_size(place.cache.bytes(blocks))})"
        )
        for line in filter(None, [chat_format.template and chat_format.describe(), factory.hint()]):
            logger.info(line)
        if ignored := not_honoured(self._generation(), self.context, bool(self.encoder)):
            what = f"its generation config sets {', '.join(ignored)}"
            logger.warning(f"{options.model}: {what}, which tokenmill ignores")
        for reason in self._unread:
            logger.warning(f"{options.model} reads {reason}")
        engine, processor = LocalEngine(core, turns), self._processor
        adapters = functools.partial(self.read_adapter, base=tensors)
        return Service(
            engine, chat_format, options, defaults, weights, adapters, processor, core.transfers
        )

    def read_adapter(self, lora: LoRARequest, base: Tensors | None = None) -> LoRAAdapter:
        """Without the `base`'s tensors, the adapter is only checked and named, and cannot run."""
        if self.encoder:
            raise RequestError("an encoder-decoder takes no adapter; merge it in", "lora_request")
        try:
            folder = find_adapter(lora.lora_path, self.options.download_dir)
            return replace(read_adapter(folder, self.graph.adaptable, base), name=lora.lora_name)
        except SetupError as error:
            raise RequestError(str(error), "lora_request") from error

    def _generation(self) -> Config:
        generation = Config(self._source.generation_config())
        return with_decoder_settings(generation, self._config) if self.encoder else generation

    def _text(self, transient: bool) -> tuple[ChatFormat, dict[str, Any], Limits]:
        options, source, size = self.options, self._source, self.graph.vocab_size
        absent = options.load_format == "dummy" and not source.has_tokenizer()
        tokenizer = Tokenizer(None if absent else source, transient)
        if not tokenizer.can_write:
            raise SetupError(
                "the tokenizer is neither byte-level nor SentencePiece; use another model"
            )
        template = ChatTemplate.find(source, tokenizer, options.chat_template)
        if self.task == "generate":  # Many of Whisper's tokenizers leave its timestamps out.
            size = min(tokenizer.size or size, size)
        chat_format = ChatFormat(
            tokenizer, template, options.reasoning_parser, options.tool_call_parser
        )
        generation = self._generation()
        suppressed, suppressed_first = suppressed_tokens(generation, size)
        limits = Limits(
            self.context,
            options.max_output_tokens,
            size,
            options.max_logprobs,
            end_tokens(generation, self._config, chat_format, size),
            bool(self.graph.routed),
            short_context=self.graph.short_context,
            suppressed=suppressed,
            suppressed_first=suppressed_first,
            processed_scores=options.logprobs_mode.startswith("processed"),
            logit_scores=options.logprobs_mode.endswith("logits"),
        )
        if self.encoder:
            rules = decoder_rules(generation, tokenizer, size)
            limits = replace(limits, source=self.encoder.limits(generation, size), rules=rules)
        return chat_format, sampling_defaults(generation, bool(self.encoder)), limits


def _context(options: Options, model: Decoder) -> int:
    wanted = options.max_model_len or model.context
    if wanted > model.context:
        raise SetupError(
            f"--max-model-len is {wanted}, but the model's context is {model.context}; lower it"
        )
    return wanted
