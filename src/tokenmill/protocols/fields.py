"""The request fields that OpenAI's two generation routes share."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, StrictInt, model_validator

from tokenmill.errors import RequestError, check_range
from tokenmill.params import RequestOutputKind, SamplingParams
from tokenmill.text.prompt import Prompt

Json = dict[str, Any]

_FREE_TEXT = "ask for the format in the prompt, or use allowed_token_ids"
_NO_TOOLS = "describe the tools in a message"
# Fields that would change the reply and are not implemented: what to do instead, then any values
# that change nothing and so are taken. Null, false, "", [] and {} always are.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": ("replies are text",),
    "bad_words": ("use logit_bias",),
    "best_of": ("use n with logprobs", 1),
    "chat_template": ("start the server with --chat-template",),
    "function_call": (_NO_TOOLS, "none", "auto"),
    "functions": (_NO_TOOLS,),
    "guided_choice": (_FREE_TEXT,),
    "guided_grammar": (_FREE_TEXT,),
    "guided_json": (_FREE_TEXT,),
    "guided_regex": (_FREE_TEXT,),
    "include_reasoning": ("reasoning is part of the content", True),
    "kv_transfer_params": ("send the whole request to one server",),
    "logits_processors": ("use logit_bias",),
    "logprob_token_ids": ("use logprobs",),
    "modalities": ("replies are text", ["text"]),
    "prompt_embeds": ("send text or token ids",),
    "reasoning_effort": ("use chat_template_kwargs.enable_thinking",),
    "repetition_detection": ("use repetition_penalty",),
    "response_format": (_FREE_TEXT, {"type": "text"}),
    "return_prompt_text": ("use return_token_ids",),
    "structural_tag": (_FREE_TEXT,),
    "structured_outputs": (_FREE_TEXT,),
    "suffix": ("write the model's fill-in-the-middle tokens into the prompt",),
    "thinking_token_budget": ("use max_tokens", -1),
    "tool_choice": (_NO_TOOLS, "none", "auto"),
    "tools": (_NO_TOOLS,),
    "truncate_prompt_tokens": ("shorten the prompt; /tokenize counts it",),
    "use_beam_search": ("use n",),
    "vllm_xargs": ("leave it out",),
    "watermarking": ("leave it out",),
    "web_search_options": (_NO_TOOLS,),
}


@dataclass(frozen=True)
class Generation:
    """The one internal request that every dialect becomes."""

    prompts: list[Prompt]
    params: SamplingParams
    priority: int


class Body(BaseModel):
    """Null means absent, and unknown fields are ignored."""

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name in sorted(given.keys() & _UNSUPPORTED.keys()):
            instead, *harmless = _UNSUPPORTED[name]
            if _asks_for_something(name, given[name]) and given[name] not in harmless:
                raise RequestError(f"{name} is not supported; {instead}", name)
        return given


def _asks_for_something(name: str, value: Any) -> bool:
    if name in ("include_reasoning", "guided_json"):  # Off, and the schema {}, are both requests.
        return True
    return value is not False and value not in ("", [], {})


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(Body):
    """A field that `SamplingParams` also has goes there under the same name."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int = 0
    cache_salt: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    echo: bool = False

    n: int = 1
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
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[StrictInt] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None

    @abstractmethod
    def generation(self, defaults: Mapping[str, Any]) -> Generation:
        """`defaults` are the model's own sampling parameters."""

    def _generation(
        self, prompts: list[Prompt], defaults: Mapping[str, Any], **own: Any
    ) -> Generation:
        shared = GenerationBody.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        values = {name: getattr(self, name) for name in shared} | own
        if self.max_completion_tokens is not None:
            check_range("max_completion_tokens", self.max_completion_tokens, 0, 2**63 - 1)
            values["max_tokens"] = self.max_completion_tokens
        values = {**defaults, **{name: v for name, v in values.items() if v is not None}}
        if values.get("stop") == "":
            del values["stop"]
        params = SamplingParams(**values, output_kind=RequestOutputKind.DELTA)
        return Generation(prompts, params, self.priority)
