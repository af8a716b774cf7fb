"""The request fields that the dialects share."""

import json
import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import msgspec
from pydantic import BaseModel, GetCoreSchemaHandler, StrictInt, ValidationError, model_validator

from tokenmill.errors import RequestError, check_range
from tokenmill.params import MAX_TOKENS_RANGE, RequestOutputKind, SamplingParams
from tokenmill.schemas import bounded_copy
from tokenmill.text.content_parts import media_kind
from tokenmill.text.prompt import Prompt

Json = dict[str, Any]

# Fields that would change the reply and are not implemented: what to do instead, then any values
# that change nothing and so are taken. Null, false, "", [] and {} always are.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": ("replies are text",),
    "bad_words": ("use logit_bias",),
    "best_of": ("use n with logprobs", 1),
    "chat_template": ("start the server with --chat-template",),
    "extra_args": ("leave it out",),
    "function_call": ("use tool_choice", "none", "auto"),
    "functions": ("use tools",),
    "guided_choice": ("use structured_outputs.choice",),
    "guided_decoding": ("use structured_outputs",),
    "guided_grammar": ("use structured_outputs.grammar",),
    "guided_json": ("use structured_outputs.json",),
    "guided_regex": ("use structured_outputs.regex",),
    "guided_whitespace_pattern": ("use structured_outputs.whitespace_pattern",),
    "kv_transfer_params": ("send the whole request to one server",),
    "logits_processors": ("use logit_bias",),
    "logprob_token_ids": ("use logprobs",),
    "max_tokens_per_doc": ("use truncate_prompt_tokens",),
    "max_tokens_per_query": ("use truncate_prompt_tokens",),
    "mm_processor_kwargs": ("use an image's detail",),
    "modalities": ("replies are text", ["text"]),
    "prompt_embeds": ("send text or token ids",),
    "repetition_detection": ("use loop_guard",),
    "return_prompt_text": ("use return_token_ids",),
    "routed_experts": ("use the Python API",),
    "structural_tag": ("use tools, or structured_outputs.grammar",),
    "suffix": ("use /v1/completions",),
    "truncate_prompt_tokens": ("shorten the prompt; /tokenize counts it",),
    "use_beam_search": ("use chat or completions",),
    "vllm_xargs": ("leave it out",),
    "watermarking": ("leave it out",),
    "web_search_options": ("declare a search function in tools",),
}

# Forms, and languages with no null, send "", [] or {} for a setting that was left alone.
_ABSENT_IF_EMPTY = {
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "n", "seed"),
    *("temperature", "top_p", "top_k", "min_p", "logit_bias", "logprobs", "top_logprobs"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("stop", "stop_sequences", "stop_token_ids", "stream_options", "structured_outputs"),
    *("tools", "tool_choice", "reasoning", "reasoning_effort", "thinking", "chat_template_kwargs"),
}


@dataclass(frozen=True)
class Generation:
    """The one internal request that every dialect becomes."""

    prompts: list[Prompt]
    params: SamplingParams
    priority: int


def _stop_at_first_error(schema: Any) -> None:
    """Otherwise pydantic describes each bad entry of a list or a dict, in a kilobyte each."""
    if isinstance(schema, dict) and schema.get("type") in ("list", "dict"):
        schema["fail_fast"] = True
    if isinstance(schema, dict | list | tuple):
        for part in schema.values() if isinstance(schema, dict) else schema:
            _stop_at_first_error(part)


class Body(BaseModel):
    """The base of every request body. Null means absent, and unknown fields are ignored."""

    model: str | None = None

    @classmethod
    def read(cls, fields: Any) -> Self:
        """Validates parsed JSON. A fault is a `RequestError`, as it is on the server's routes."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise invalid_body(error.errors()[0]) from None

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        _stop_at_first_error(schema := handler(source))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name in sorted(given.keys() & UNSUPPORTED.keys() - cls.model_fields.keys()):
            instead, *harmless = UNSUPPORTED[name]
            if _asks_for_something(name, given[name]) and given[name] not in harmless:
                raise RequestError(f"{name} is not supported; {instead}", name)
        for name in given.keys() & _ABSENT_IF_EMPTY:
            if given[name] in ("", [], {}):
                del given[name]
        try:
            return well_formed(given)
        except RecursionError:
            raise RequestError("the body is nested too deeply") from None


def well_formed(value: Any) -> Any:
    """A JSON value, with U+FFFD for each half of a surrogate pair that a client's cut has left."""
    try:
        msgspec.json.encode(value)  # The quickest way to find one.
    except UnicodeEncodeError:
        text = json.dumps(value, ensure_ascii=False)
        return json.loads(re.sub("[\ud800-\udfff]", "\ufffd", text))
    return value


def _asks_for_something(name: str, value: Any) -> bool:
    if name == "guided_json":  # The schema {} is a request too.
        return True
    return value is not False and value not in ("", [], {})


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingBody(Body):
    """The fields of every dialect. Those that `SamplingParams` has go there by name."""

    default_max_tokens: ClassVar[int | None] = None  # Unless the model has its own.

    stream: bool = False
    priority: int = 0
    cache_salt: str | None = None

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[StrictInt] | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: str | list[str | None] | None = None
    stop_token_ids: list[StrictInt] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    thinking_token_budget: int | None = None
    loop_guard: str | None = None
    structured_outputs: Any = None

    @abstractmethod
    def generation(self, defaults: Mapping[str, Any]) -> Generation:
        """`defaults` are the model's own sampling parameters."""

    def _generation(
        self, prompts: list[Prompt], defaults: Mapping[str, Any], **own: Any
    ) -> Generation:
        shared = SamplingBody.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        given = {name: getattr(self, name) for name in shared}
        if self.structured_outputs and own.get("structured_outputs"):
            field = prompts[0].grammar_field
            raise RequestError(f"give {field} or structured_outputs, not both", field)
        if self.structured_outputs:
            prompts = [replace(prompt, grammar_field="structured_outputs") for prompt in prompts]
        values = {"max_tokens": self.default_max_tokens, **defaults}
        for some in given, own:
            values |= {name: value for name, value in some.items() if value not in (None, "", {})}
        params = SamplingParams(**values, output_kind=RequestOutputKind.DELTA)
        return Generation(prompts, params, self.priority)


class GenerationBody(SamplingBody):
    """What chat and completions add."""

    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_weight_versions: bool = False
    return_tokens_as_token_ids: bool = False
    echo: bool = False
    n: int = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    prompt_logprobs: int | None = None
    response_format: Any = None
    prediction: Any = None
    use_beam_search: bool = False
    length_penalty: float | None = None

    def _generation(
        self, prompts: list[Prompt], defaults: Mapping[str, Any], **own: Any
    ) -> Generation:
        values = self.model_dump(
            include={"n", "max_tokens", "prompt_logprobs", "use_beam_search", "length_penalty"}
        )
        values["prediction"] = _predicted_text(self.prediction)
        if self.use_beam_search:  # The model's own way to sample is not the client's request.
            kept = "max_tokens", "length_penalty"
            defaults = {name: value for name, value in defaults.items() if name in kept}
        if self.max_completion_tokens is not None:
            check_range("max_completion_tokens", self.max_completion_tokens, *MAX_TOKENS_RANGE)
            if self.max_completion_tokens >= 0 or self.max_tokens is None:
                values["max_tokens"] = self.max_completion_tokens
        if wanted := response_format(self.response_format, "response_format"):
            prompts = [replace(prompt, grammar_field="response_format") for prompt in prompts]
        return super()._generation(prompts, defaults, **values | own, structured_outputs=wanted)


def _predicted_text(prediction: Any) -> str | None:
    match prediction or None:
        case None:
            return None
        case str(text) | {"type": "content", "content": str(text)}:
            return text
        case {"type": "content", "content": list(parts)} if all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts
        ):
            return "".join(part["text"] for part in parts)
    raise RequestError(
        'prediction must be {"type": "content", "content": text or text parts}', "prediction"
    )


def response_format(format: Any, field: str) -> Json | None:
    """As `structured_outputs`."""
    match bounded_copy(format, field) or None:
        case None | {"type": "text" | "" | None}:
            return None
        case (
            {"type": "json_schema", "json_schema": {"schema": dict(schema), **rest}}
            # llama.cpp's form:
            | {"type": "json_object" | "json_schema", "schema": dict(schema), **rest}
        ):
            strict = None if rest.get("strict") is None else bool(rest["strict"])
            return {"json": schema, "strict": strict, "any_key_order": not strict}
        case {"type": "json_object"}:
            return {"json_object": True}
    raise RequestError(
        f"{field}'s type must be text, json_object, or json_schema with a schema", field
    )


def flat_format(format: Any, field: str) -> Json | None:
    """The same, for a dialect that puts the schema beside the type."""
    nested = format | {"json_schema": format} if isinstance(format, dict) else format
    return response_format(nested, field)


def as_text(content: Any) -> str:
    match content:
        case None:
            return ""
        case str(text) | {"text": str(text)} | {"source": {"type": "text", "data": str(text)}}:
            return text
        case list():
            return "\n".join(map(as_text, content))
    return json.dumps(content, ensure_ascii=False)


def result_parts(content: Any) -> list[Any]:
    """Of a tool's result. Agents resend their history, so no kind of part is refused."""
    parts = content if isinstance(content, list) else [content]
    return [part if is_media(part) else as_text(part) for part in parts]


def is_media(part: Any) -> bool:
    match part:
        case {"source": {"type": "text"}}:
            return False
    return bool(media_kind(part))


def invalid_body(problem: Mapping[str, Any]) -> RequestError:
    """From one of pydantic's errors."""
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, RequestError):
        return cause
    match problem["loc"]:
        case (str(field), *_):
            return RequestError(f"{field}: {problem['msg']}", field)
    return RequestError("the body must be a JSON object, sent as application/json")
