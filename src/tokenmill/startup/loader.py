"""From options to a running model. All that can be refused is, before the weights download."""

import functools
import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.engine.core import Core
from tokenmill.engine.interface import DEFAULT_VERSION, WeightsLabel
from tokenmill.engine.local import FairLock
from tokenmill.engine.trace import Trace
from tokenmill.errors import SetupError
from tokenmill.frontend.model_info import OPTIONS, ModelInfo
from tokenmill.frontend.service import ModelTraits, Service
from tokenmill.kv_cache.events import KVEventLog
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
from tokenmill.startup import cpu_experts
from tokenmill.startup.adapters import AdapterReader
from tokenmill.startup.best_fit import Footprint, choose_gguf, choose_precision, useful_cache_bytes
from tokenmill.startup.checkpoints import Checkpoint, stamps_of
from tokenmill.startup.devices import choose_device
from tokenmill.startup.generation_config import (
    TextSettings,
    decoder_rules,
    end_tokens,
    not_honoured,
    sampling_defaults,
    suppressed_tokens,
    with_decoder_settings,
)
from tokenmill.startup.local_service import LocalService
from tokenmill.startup.opening import ModelOpener, PlannerFactory
from tokenmill.startup.placement import (
    USEFUL_CACHE_TOKENS,
    Companions,
    Placement,
    generator_factory,
)
from tokenmill.startup.pooler import PoolerPlan
from tokenmill.startup.source_encoder import SourceEncoderPlan
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.adapter import LoRAAdapter
from tokenmill.weights.dummy import random_checkpoint
from tokenmill.weights.gguf.download import GgufFile
from tokenmill.weights.source import ModelSource, open_source
from tokenmill.weights.tensor import Shapes, Tensors

if TYPE_CHECKING:
    from tokenmill.startup.media import MediaPlan

logger = logging.getLogger(__name__)

# These are downloaded to see, so their towers come before precision and context.
_VISION_FIRST = "idefics3", "smolvlm", "qwen3_vl", "qwen3_vl_moe"
_NEARLY_ALL = 0.95  # Of a cache. Free memory moves between one placement and the next.


def find_model(options: Options) -> ModelSource:
    """Of a GGUF repository with no tag, it takes the best file that fits."""

    def choose(files: list[GgufFile]) -> ModelSource:
        return choose_gguf(replace(options, device=choose_device(options)), files, outline_model)

    return open_source(options.model, options.revision, options.download_dir, choose)


def pools(options: Options, source: ModelSource) -> bool:
    """Whether it is to embed or classify, and not to generate."""
    if options.runner != "auto":
        return options.runner == "pooling"
    if options.convert in ("embed", "classify") or options.classifier_from_token:
        return True
    return has_no_head(Config(source.config())) or has_pooling_config(source)


def outline_model(options: Options, source: ModelSource) -> "GeneratorPlan | PoolerPlan":
    """A plan that may not fit. Its own options name the precision that `auto` has chosen."""

    def outline(options: Options) -> GeneratorPlan | PoolerPlan:
        return (PoolerPlan if pools(options, source) else GeneratorPlan)(options, source)

    options = replace(options, device=choose_device(options))
    is_auto = options.quantization == "auto"
    return choose_precision(options, outline) if is_auto else outline(options)


def auto_precision(options: Options, source: ModelSource) -> str | None:
    """What `--quantization auto` would start the model in, or None if it would be refused."""
    try:
        plan = outline_model(replace(options, quantization="auto"), source)
        plan.fit()
    except SetupError:
        return None
    return plan.options.quantization


def plan_model(options: Options, source: ModelSource) -> "GeneratorPlan | PoolerPlan":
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

    def __init__(self, options: Options, source: ModelSource) -> None:
        self.options, self.source, self._config = options, source, Config(source.config())
        model = build_model(self._config)
        self.context = _context(options, model)
        self.media: MediaPlan | None = None
        self._is_vision_first = self._config.get("model_type") in _VISION_FIRST
        self._wants_media = self._is_vision_first or options.asks_for_media()
        self._unread: list[str] = []  # Why it does not read all that its family can.
        if model.towers and not options.language_model_only:
            from tokenmill.startup import media

            try:
                self.media = media.MediaPlan(options, source, model.towers())
                self._unread = self.media.unread
            except SetupError as error:
                self._unread = [f"only text: {error}"]
        graph = Graph(model, self.media.longest_run if self.media else 0)
        self.graph = cpu_experts.as_given(options, graph)
        self.encoder = None
        if isinstance(model, EncoderDecoder):
            self.encoder = SourceEncoderPlan(options, model.encoder)
        self.task = "transcribe" if self.encoder and self.encoder.features else "generate"
        if self.task == "transcribe" and options.logprobs_mode != Options.logprobs_mode:
            raise SetupError("transcription reads raw log-probabilities; leave --logprobs-mode out")
        self.codings = {} if options.load_format == "dummy" else source.codings(self.shapes)

    @property
    def shapes(self) -> Shapes:
        beside = self.media or self.encoder
        return self.graph.tensor_shapes() | (beside.shapes if beside else {})

    @property
    def processor(self) -> ProcessorSpec | None:
        return self.media.processor_spec if self.media else None

    def footprint(self) -> Footprint:
        factory = generator_factory(self.options, self.graph, self.codings)
        sizes = CacheSizes.of(self.graph, factory.block_bytes, factory.max_rows)
        cache = useful_cache_bytes(self.options, sizes, self.context)
        if self.media and not self._wants_media:
            return Footprint(factory.weight_bytes, cache, self.media.bytes)
        encoder = sum(one.bytes for one in (self.media, self.encoder) if one)
        return Footprint(factory.weight_bytes, cache + encoder)

    def fit(self) -> None:
        """Finds it a place in the memory that is free now, or refuses. Towers give way to text."""
        if self.graph.routed:
            self.graph = cpu_experts.as_fits(self.options, self.graph, self.codings, self.footprint)
        if not (place := self._place_with_towers()):
            companions = Companions(encoder_bytes=self.encoder.bytes if self.encoder else 0)
            place = Placement(self.options, self.graph, self.codings, companions)
            if self.media:
                size = format_size(self.media.bytes)
                reason = f"its encoders need {size} more memory; free some, or raise --memory"
                if not self._wants_media:
                    reason += ", or put media before precision and context with --max-image-tokens"
                self.media, self._unread = None, [f"only text: {reason}"]
        self.place = place
        self.bytes = place.factory.weight_bytes + place.companions.encoder_bytes  # With no cache.

    def _place_with_towers(self) -> Placement | None:
        """None if they do not fit, or would take room that the text needs."""
        if not self.media:
            return None
        placed = functools.partial(Placement, self.options, self.graph, self.codings)
        try:
            place = placed(Companions(encoder_bytes=self.media.bytes))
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
        return self._text(transient=True).chat_format

    def traits(self) -> ModelTraits:
        chat_format, defaults, _ = self._text(transient=True)
        return ModelTraits.of(chat_format, defaults, self.processor)

    def model_info(self) -> ModelInfo:
        chat_format, defaults, limits = self._text(transient=True)
        tokenizer, template = chat_format.tokenizer, chat_format.template
        return ModelInfo(
            self.source.tokenizer().to_str() if tokenizer.size else "",
            tokenizer.named_tokens,
            template.source if template else None,
            {name: getattr(self.options, name) for name in OPTIONS},
            defaults,
            limits,
            self.processor,
        )

    def tensors(self) -> Tensors:
        """Downloads the weights and checks their headers. That takes next to no memory."""
        dummy = self.options.load_format == "dummy"
        return random_checkpoint(self.shapes) if dummy else self.source.tensors(self.shapes)

    def open(
        self,
        step_lock: FairLock | None = None,
        event_log: KVEventLog | None = None,
        make_planner: PlannerFactory | None = None,
    ) -> LocalService:
        """`make_planner` brings draft tokens in place of the options' drafters."""
        options, dummy = self.options, self.options.load_format == "dummy"
        with self.place.factory.expecting():
            chat_format, _, limits = text = self._text(transient=bool(step_lock))
            opener = ModelOpener(self, text, step_lock, event_log, make_planner)
            trace = Trace(options.trace) if options.trace else None
            tensors, config = self.tensors(), self.source.config()
            planned = self.source, self.shapes, self.codings
            checkpoint = Checkpoint(tensors, config, stamps_of(tensors), *planned)
            model, weights = opener.open(checkpoint)
        place, factory, digest = opener.place, opener.place.factory, weights.digest
        cached, context = place.blocks * BLOCK_SIZE, self.context
        if cached < context:
            logger.warning(f"the context shrinks from {context:,} to the {cached:,} cached tokens")
            limits, context = replace(limits, context=cached), cached
        assert opener.scheduler
        core = Core(opener.scheduler, chat_format.tokenizer, limits, options, trace)
        core.load(model, WeightsLabel(DEFAULT_VERSION, weights.fingerprint))
        logger.info(
            f"{options.model}: {format_size(factory.weight_bytes)} of {'random ' * dummy}weights"
            f"{f' with the digest {digest}' if digest else ''}, "
            f"{factory.name}, a context of {context:,} tokens, a cache of up to {cached:,} "
            f"({format_size(place.cache.bytes(place.blocks))})"
        )
        for line in filter(None, [chat_format.template and chat_format.describe(), factory.hint()]):
            logger.info(line)
        if ignored := not_honoured(self._generation(), self.context, bool(self.encoder)):
            what = f"its generation config sets {', '.join(ignored)}"
            logger.warning(f"{options.model}: {what}, which tokenmill ignores")
        for reason in self._unread:
            logger.warning(f"{options.model} reads {reason}")
        return LocalService(core, step_lock, opener, checkpoint, weights)

    def read_adapter(self, lora: LoRARequest) -> LoRAAdapter:
        """It is only checked and named, and cannot run."""
        return AdapterReader(self.graph, self.options.download_dir)(lora)

    def _generation(self) -> Config:
        generation = Config(self.source.generation_config())
        return with_decoder_settings(generation, self._config) if self.encoder else generation

    def _text(self, transient: bool) -> TextSettings:
        options, source, size = self.options, self.source, self.graph.vocab_size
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
        return TextSettings(chat_format, sampling_defaults(generation, bool(self.encoder)), limits)


def _context(options: Options, model: Decoder) -> int:
    wanted = options.max_model_len or model.context
    if wanted > model.context:
        raise SetupError(
            f"--max-model-len is {wanted}, but the model's context is {model.context}; lower it"
        )
    return wanted
