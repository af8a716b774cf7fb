"""A model as the Python API, the server and the commands all use it."""

import contextlib
import copy
import functools
import uuid
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenmill.engine.interface import Engine, Request
from tokenmill.engine.kv_transfer import KVTransfers
from tokenmill.engine.lru import LRUCache
from tokenmill.errors import RequestError, check_range
from tokenmill.frontend.checks import checked_params, checked_prompt
from tokenmill.frontend.constraint_builder import ConstraintBuilder
from tokenmill.frontend.line_limits import LineLimits
from tokenmill.frontend.output_processor import OutputProcessor
from tokenmill.frontend.sources import split_prompt
from tokenmill.frontend.streams import BaseService
from tokenmill.multimodal import DECODED_CACHE_BYTES, ProcessorSpec
from tokenmill.options import Options
from tokenmill.outputs import RequestOutput
from tokenmill.params import LoRARequest, SamplingParams
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.content_parts import MediaInput, MediaKind, plural, take_media
from tokenmill.text.fim import FimFormat, Infill, cannot_fill_in
from tokenmill.text.limits import tenant as preparing_tenant
from tokenmill.text.prompt import Prompt, assistant_mask, encode_infill, encode_prompt
from tokenmill.text.template import Chat
from tokenmill.weights.adapter import LoRAAdapter

if TYPE_CHECKING:
    from tokenmill.multimodal.placeholders import Placeholders
    from tokenmill.multimodal.reader import MediaReader, SharedReading


class Caller(NamedTuple):
    """Who sent a request."""

    tenant: str = ""  # Tenants share no cached blocks.
    label: str | None = None  # Its request's name in the trace.


class WeightsIdentity(NamedTuple):
    """The hashes by which two workers tell that they hold the same weights."""

    digest: str | None = None  # If they are quantised.
    fingerprint: str = ""  # A router has none. Its events bring their workers'.


class ModelTraits(NamedTuple):
    """What a client may want to know of a generator before it sends a request."""

    template: str | None
    defaults: dict[str, Any]
    media: tuple[MediaKind, ...]  # The kinds that it reads.
    reasons: bool
    fills_in: bool

    @classmethod
    def of(
        cls, chat: ChatFormat, defaults: dict[str, Any], processor: ProcessorSpec | None
    ) -> "ModelTraits":
        template = chat.template.source if chat.template else None
        fim = FimFormat.find(chat.tokenizer)
        media = processor.kinds if processor else ()
        return cls(template, defaults, media, bool(chat.reasoning), bool(fim))


_ANYONE = Caller()
_ADAPTERS = 64  # Stay in memory. One that has left is read again.
_CHARACTERS_A_TOKEN = 8  # More than ordinary text has.


class Service(BaseService[Request, RequestOutput]):
    """A generating model's frontend: it turns prompts into requests, and events into outputs.

    `defaults` are the model's own values for fields of `SamplingParams`.
    """

    def __init__(
        self,
        engine: Engine[Request],
        chat_format: ChatFormat,
        options: Options,
        defaults: dict[str, Any],
        weights: WeightsIdentity,
        adapters: Callable[[LoRARequest], LoRAAdapter],
        processor: ProcessorSpec | None,
        transfers: KVTransfers | None = None,
    ) -> None:
        super().__init__(engine)
        self.tokenizer, self.defaults, self.transfers = chat_format.tokenizer, defaults, transfers
        self._chat_format, self.weights = chat_format, weights
        self._read_adapter, self._adapters = adapters, functools.lru_cache(_ADAPTERS)(adapters)
        self._pinned = weakref.WeakKeyDictionary[LoRARequest, LoRAAdapter]()
        self._trusts_templates = options.trust_request_chat_template
        self._has_stages = options.pipeline_parallel_size > 1
        self._constraint_builder = ConstraintBuilder(chat_format, engine.limits, options)
        self._processor, self._media_hosts = processor, options.allowed_media_hosts
        self._media_kinds = processor.kinds if processor else ()

    def pin_adapter(self, lora: LoRARequest) -> LoRAAdapter:
        """Reads an adapter now, and keeps it in memory for just as long as `lora` lives."""
        self._pinned[lora] = adapter = self._read_adapter(lora)
        return adapter

    @functools.cached_property
    def traits(self) -> ModelTraits:
        return ModelTraits.of(self._chat_format, self.defaults, self._processor)

    def tokenize(self, prompt: Prompt) -> list[int]:
        """The prompt's tokens, which may exceed the context."""
        tenant = preparing_tenant.get()
        with self._chat_format_for(prompt) as chat_format:
            prompt = self._without_media(prompt, tenant, counting=True)
            return self._encode(prompt, chat_format, tenant, counting=True)[1]

    def assistant_mask(self, chat: Chat, add_special_tokens: bool) -> list[int] | None:
        prompt = self._without_media(Prompt(chat), preparing_tenant.get(), counting=True)
        if prompt.media or not prompt.chat:
            return None
        with self._chat_format_for(prompt) as chat_format:
            return assistant_mask(prompt.chat, chat_format, add_special_tokens)

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        priority: int = 0,
        caller: Caller = _ANYONE,
        lora: LoRARequest | None = None,
    ) -> OutputProcessor:
        """Tokenises, checks and compiles a request. Nothing runs until it is streamed."""
        return self.prepare_checked(prompt, self.checked(params), priority, caller, lora)

    def checked(self, params: SamplingParams) -> SamplingParams:
        """A checked copy of the parameters, which many prompts can share."""
        if params.routed_experts and self._has_stages:  # Only the last stage answers.
            raise RequestError(
                "routed_experts needs the model in one pipeline stage; leave it out",
                "routed_experts",
            )
        return checked_params(params, self.engine.limits)

    def prepare_checked(
        self,
        prompt: Prompt,
        params: SamplingParams,
        priority: int,
        caller: Caller,
        lora: LoRARequest | None,
    ) -> OutputProcessor:
        limits = self.engine.limits
        check_range("priority", priority, -(2**63), 2**63 - 1)
        prompt = self._without_media(prompt, caller.tenant)
        source = placeholders = None
        with self._chat_format_for(prompt) as chat_format:
            if limits.source:
                source, text, tokens = split_prompt(prompt, params, chat_format, limits)
            elif prompt.encoder_input is not None:
                raise RequestError("encoder_prompt needs an encoder-decoder model", prompt.field)
            else:
                text, tokens, placeholders = self._encode(prompt, chat_format, caller.tenant)
        if not params.ignore_eos and (ends := self._unlisted_ends(prompt, chat_format)):
            params = copy.copy(params)  # Its other lists stay shared among a request's prompts.
            params.stop_token_ids = [*(params.stop_token_ids or ()), *ends]
        tokens = checked_prompt(prompt, tokens, params, limits)
        reply_format, constraint_spec = self._constraint_builder.plan(prompt, tokens, params)
        predicted = self._predicted(params.prediction) if params.prediction else []
        request = Request(
            uuid.uuid4().hex,
            tokens,
            params,
            priority,
            prompt.cache_salt,
            constraint_spec,
            caller.label,
            predicted,
            adapter=(self._pinned.get(lora) or self._adapters(lora)) if lora else None,
            media=tuple(placeholders.decode(tokens)) if placeholders else (),
            tenant=caller.tenant,
            chat=prompt.chat,
            hands_over=bool(params.extra_args),
            encoder_input=source,
        )
        line_limits = None
        if isinstance(infill := prompt.content, Infill) and infill.limits_lines:
            line_limits = LineLimits(infill, functools.partial(self.engine.abort, [request.id]))
        return OutputProcessor(
            request, text, self.tokenizer, reply_format, lora, self.weights.fingerprint, line_limits
        )

    @functools.cached_property
    def fim(self) -> FimFormat | None:
        """None if the model has no fill-in-the-middle tokens."""
        return FimFormat.find(self.tokenizer)

    def _unlisted_ends(self, prompt: Prompt, chat_format: ChatFormat) -> list[int]:
        """The tokens beside the model's own that end a middle, or a request's template's turn."""
        limits, ends = self.engine.limits, chat_format.turn_end_ids - self._chat_format.turn_end_ids
        if isinstance(prompt.content, Infill) and self.fim:
            ends = self.fim.end_ids
        return sorted(id for id in ends - limits.end_tokens if id < limits.vocabulary)

    def _chat_format_for(self, prompt: Prompt) -> contextlib.AbstractContextManager[ChatFormat]:
        """The model's chat format, unless the request brings a chat template."""
        if not (isinstance(chat := prompt.content, Chat) and chat.template):
            return contextlib.nullcontext(self._chat_format)
        if not (prompt.trusted or self._trusts_templates):
            message = "chat_template needs a server started with --trust-request-chat-template"
            raise RequestError(message, "chat_template")
        return self._chat_format.with_template(chat.template, trusted=prompt.trusted)

    @functools.cached_property
    def _reading(self) -> "SharedReading":
        """It is made for the first request with media, since it imports Pillow."""
        from tokenmill.multimodal.reader import SharedReading

        assert self._processor
        processor, hosts = self._processor.build(), self._media_hosts
        return SharedReading(processor, self.tokenizer, hosts, LRUCache(DECODED_CACHE_BYTES))

    def _reader(self, prompt: Prompt, tenant: str, counting: bool) -> "MediaReader":
        from tokenmill.multimodal.reader import MediaReader

        context = None if counting else self.engine.limits.context
        return MediaReader(self._reading, prompt.field, repr((tenant, prompt.cache_salt)), context)

    def _without_media(self, prompt: Prompt, tenant: str, *, counting: bool = False) -> Prompt:
        """Moves a chat's media from its messages to the prompt's own list."""
        if not isinstance(chat := prompt.content, Chat):
            return prompt
        reader = functools.cache(lambda: self._reader(prompt, tenant, counting))

        def screen(item: MediaInput, newest: bool) -> MediaInput | None:
            return reader().screen(item, newest)

        messages, media = take_media(chat.messages, self._media_kinds, prompt.field, screen)
        return replace(prompt, content=replace(chat, messages=messages), media=media)

    def _encode(
        self, prompt: Prompt, chat_format: ChatFormat, tenant: str, *, counting: bool = False
    ) -> tuple[str | None, list[int], "Placeholders | None"]:
        context = self.engine.limits.context
        if isinstance(prompt.content, Infill):
            if not self.fim:
                raise cannot_fill_in(prompt.content)
            return None, encode_infill(prompt, self.fim, context), None
        if not prompt.media:
            return *encode_prompt(prompt, chat_format, context, counting=counting), None
        if unread := {item.kind for item in prompt.media} - set(self._media_kinds):
            raise RequestError(f"this model cannot read {plural(min(unread))}", prompt.field)
        from tokenmill.multimodal.placeholders import Placeholders

        placeholders = Placeholders(prompt, self._reader(prompt, tenant, counting))
        text, tokens = encode_prompt(
            prompt, chat_format, context, counting=counting, expand=placeholders.expand_text
        )
        return text, placeholders.locate(tokens), placeholders

    def _predicted(self, text: str) -> list[int]:
        """A prediction's tokens, but no more than an output could match."""
        limits, tokenizer = self.engine.limits, self.tokenizer
        text = text[: _CHARACTERS_A_TOKEN * limits.context].encode(errors="replace").decode()
        tokens = tokenizer.encode(tokenizer.shield(text))[: limits.context]
        return [token for token in tokens if token < limits.vocabulary]
