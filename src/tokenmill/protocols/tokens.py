"""Tokens in and tokens out, in vLLM's shapes: /tokenize, /detokenize, /render and /generate."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from pydantic import BaseModel, NonNegativeInt, StrictInt, model_validator

from tokenmill.errors import RequestError
from tokenmill.outputs import CompletionOutput, RequestOutput
from tokenmill.params import SamplingParams
from tokenmill.protocols.chat import ChatBody, TemplateFields
from tokenmill.protocols.fields import Body, Generation, GenerationBody, Json
from tokenmill.protocols.writer import ChoicesWriter
from tokenmill.text.content_parts import KINDS, MediaInput, MediaKind
from tokenmill.text.prompt import Prompt
from tokenmill.text.tokenizer import Tokenizer


class TokenizeBody(TemplateFields):
    prompt: str | None = None
    messages: list[Json] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def as_prompt(self) -> Prompt:
        if self.prompt is not None and self.messages is None:
            return Prompt(self.prompt, self.add_special_tokens is not False)
        if self.messages is not None and self.prompt is None:
            return Prompt(self.chat(self.messages), bool(self.add_special_tokens))
        raise RequestError("give either prompt or messages", "prompt")


class DetokenizeBody(Body):
    tokens: list[StrictInt]


class _ChatFields(TemplateFields):
    """What a rendered chat needs, beside its tokens, for its reply to be parsed."""

    messages: list[Json] = []


class _Placeholder(BaseModel):
    offset: NonNegativeInt
    length: NonNegativeInt


class _MediaData(BaseModel):
    url: str
    detail: str = "auto"


class _Features(Body):
    """`mm_hashes` is not read: a hash that a client chose could name another's cached media."""

    mm_placeholders: dict[MediaKind, list[_Placeholder]] = {}
    mm_data: dict[MediaKind, list[_MediaData]] = {}

    def in_order(self) -> list[tuple[range, MediaInput]]:
        """Each item's place and file."""
        items = []
        for kind in KINDS:
            places, data = self.mm_placeholders.get(kind, []), self.mm_data.get(kind, [])
            if len(data) != len(places):
                raise RequestError("features needs mm_data for each placeholder", "features")
            for place, one in zip(places, data, strict=True):
                span = range(place.offset, place.offset + place.length)
                items.append((span, MediaInput(kind, one.url, one.detail == "low")))
        return sorted(items, key=lambda item: item[0].start)


def features(media: Sequence[tuple[str, range, MediaInput]]) -> Json:
    """From each item's hash, place and file."""
    lists: Json = {"mm_hashes": {}, "mm_placeholders": {}, "mm_data": {}}
    for digest, place, (kind, file, low_detail) in media:
        hashes, places, data = (by_kind.setdefault(kind, []) for by_kind in lists.values())
        hashes.append(digest)
        places.append({"offset": place.start, "length": len(place)})
        url = f"data:;base64,{base64.b64encode(file).decode()}"
        data.append({"url": url, "detail": "low" if low_detail else "auto"})
    return lists


def rendered(body: GenerationBody, model: str, params: SamplingParams) -> Json:
    """The body for /inference/v1/generate that gives what `body` does, but for its prompt."""
    values = {name: value for name, value in asdict(params).items() if value is not None}
    del values["output_kind"]
    request: Json = {"sampling_params": values, "model": model}
    request |= body.model_dump(include={"stream", "stream_options", "cache_salt", "priority"})
    if isinstance(body, ChatBody):
        names = _ChatFields.model_fields.keys() - {"messages", "model", "documents"}
        continued = body.messages[-1:] if body.continue_final_message else []
        request["chat"] = body.model_dump(include=names) | {"messages": continued}
    return request


class GenerateBody(GenerationBody):
    token_ids: list[Any]
    request_id: str | None = None
    logprobs: int | None = None
    chat: _ChatFields | None = None
    features: _Features | None = None
    return_tokens_as_token_ids: bool = True
    return_weight_versions: bool = True

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if not isinstance(params := fields.get("sampling_params") or {}, dict):
            raise RequestError("sampling_params must be an object", "sampling_params")
        return params | {name: value for name, value in fields.items() if value is not None}

    def generation(self, defaults: Mapping[str, Any]) -> Generation:
        turn = self.chat.chat(self.chat.messages) if self.chat else None
        prompt = Prompt(self.token_ids, cache_salt=self.cache_salt, rendered_from=turn)
        if self.features and (items := self.features.in_order()):
            spans, media = zip(*items, strict=True)
            prompt = replace(prompt, media=media, media_spans=spans)
        return self._generation([prompt], defaults, logprobs=self.logprobs)


class GenerateWriter(ChoicesWriter[GenerateBody]):
    id_prefix = "generate"
    whole_object = chunk_object = "generate"

    def __init__(self, body: GenerateBody, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, model, tokenizer)
        self._head["request_id"] = body.request_id or self._head["id"]

    def choices(
        self, index: int, output: RequestOutput, choice: CompletionOutput, first: bool
    ) -> Iterator[Json]:
        scores = self.scored(choice, self.body.logprobs or 0, with_ids=True)
        yield {"token_ids": choice.token_ids} | scores
