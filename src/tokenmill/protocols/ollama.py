"""Ollama's API: the requests, and the replies of its embeddings."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PrivateAttr, StrictInt

from tokenmill.errors import RequestError, SetupError
from tokenmill.options import parse_duration
from tokenmill.protocols.fields import Body, Generation, Json, SamplingBody, response_format
from tokenmill.protocols.pooling import EmbeddingsBody, Results
from tokenmill.text.fim import Infill
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat
from tokenmill.text.tools import Toolbox

PREFIX = "/api/"
# Each option that is a field of `SamplingParams`, and its name there.
OPTION_NAMES = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "num_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
}
_USUAL_LAST_N = 64  # Ollama's default, which clients send for a setting that was left alone.
_WAV = re.compile("UklGR.{6}XQVZF")  # "RIFF", a length and "WAVE", in base64.


def _seconds(duration: Any) -> float | None:
    try:
        return None if duration == "" else parse_duration(duration, "keep_alive")
    except SetupError as error:
        raise RequestError(str(error), "keep_alive") from None


KeepAlive = Annotated[float | None, BeforeValidator(_seconds)]


class _Options(BaseModel):
    """Its other options say how to load a model, which the server's flags decide."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    num_predict: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    typical_p: float | None = None

    def params(self) -> Json:
        if self.typical_p not in (None, 1):
            raise RequestError("options.typical_p is not supported; use min_p", "options")
        params = {ours: getattr(self, name) for name, ours in OPTION_NAMES.items()}
        params["seed"] = None if self.seed == -1 else self.seed
        params["repetition_penalty"] = self.repeat_penalty or None  # LiteLLM sends 0 for none.
        neutral = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
        if self.repeat_last_n == 0:
            return params | neutral
        penalises = any(params[name] not in (None, value) for name, value in neutral.items())
        if penalises and self.repeat_last_n not in (None, -1, _USUAL_LAST_N):
            message = "options.repeat_last_n is not supported, since penalties have no window"
            raise RequestError(f"{message}; leave it out", "options")
        return params


class OllamaBody(SamplingBody):
    """What chat and generate share."""

    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    options: _Options = _Options()
    keep_alive: KeepAlive = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """Such a request only loads its model, or unloads it."""

    @abstractmethod
    def as_prompt(self) -> Prompt: ...

    def generation(self, defaults: Mapping[str, Any]) -> Generation:
        schema = {"schema": self.format} if isinstance(self.format, dict) else {}
        format = response_format(self.format and {"type": "json_object", **schema}, "format")
        return self._generation(
            [replace(self.as_prompt(), cache_salt=self.cache_salt, grammar_field="format")],
            defaults,
            **self.options.params(),
            logprobs=self.top_logprobs if self.logprobs else None,
            structured_outputs=format,
        )

    def _chat(self, messages: list[Json], tools: Any = None) -> Chat:
        last, think = messages[-1], self.think
        is_continued = last["role"] == "assistant" and last["content"] and not last["tool_calls"]
        return Chat(
            messages,
            continue_final_message=bool(is_continued),
            template_kwargs={"enable_thinking": think} if isinstance(think, bool) else {},
            toolbox=Toolbox.read(tools, None, True),
            reasoning_effort=think if isinstance(think, str) else None,
        )


class _Message(BaseModel):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[Json] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def as_openai(self) -> Json:
        images = list(map(_media_part, self.images or ()))
        return {
            "role": self.role.lower(),
            "content": [*images, self.content or ""] if images else self.content or "",
            "reasoning": self.thinking,
            "tool_calls": self.tool_calls,
            "tool_call_id": self.tool_call_id,
        }


def _media_part(file: str) -> Json:
    """Ollama's clients send a WAV file among the images. Others can name a type in a data URL."""
    kind = "audio" if _WAV.match(file) else "image"
    if file.startswith(("data:video/", "data:audio/")):
        kind = file[5:10]
    return {"type": kind, "url": file if file.startswith("data:") else f"data:;base64,{file}"}


class OllamaChatBody(OllamaBody):
    messages: list[_Message] = []
    tools: Any = None

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def as_prompt(self) -> Prompt:
        """Most clients send no ids, and name the tool that a result is from."""
        messages, unanswered = [], dict[str, list[str]]()
        for place, given in enumerate(self.messages):
            messages.append(message := given.as_openai())
            if given.tool_calls:
                message["tool_calls"], unanswered = [], {}
                for index, call in enumerate(given.tool_calls):
                    id = str(call.get("id") or f"call_{place}_{index}")
                    message["tool_calls"].append(call | {"id": id})
                    match call:
                        case {"function": {"name": str(name)}}:
                            unanswered.setdefault(name, []).append(id)
            elif not given.tool_call_id and (ids := unanswered.get(given.tool_name or "")):
                message["tool_call_id"] = ids.pop(0)
        return Prompt(self._chat(messages, self.tools), False)


class OllamaGenerateBody(OllamaBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    images: list[str] = []
    context: list[StrictInt] = []
    raw: bool = False
    _tokens: list[int] = PrivateAttr([])

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def go_on_from_context(self, turn: list[int]) -> None:
        """`turn` are the tokens of `as_prompt`, which from now on come after `context`."""
        self._tokens = self.context + turn

    def as_prompt(self) -> Prompt:
        self._check()
        if self.suffix:
            return Prompt(Infill(self.prompt, self.suffix))
        if self.raw:
            return Prompt(self.prompt)
        system = [_Message(role="system", content=self.system)] if self.system else []
        user = _Message(role="user", content=self.prompt, images=self.images)
        chat = self._chat([message.as_openai() for message in (*system, user)])
        if self._tokens:
            return Prompt(self._tokens, False, rendered_from=chat)
        return Prompt(chat, False, chat_field="prompt")

    def _check(self) -> None:
        if self.template:
            raise RequestError("template is not supported; write it out, with raw", "template")
        clashes = [("raw", name) for name in ("suffix", "system", "context", "images")]
        clashes += [("suffix", "context"), ("suffix", "images"), ("images", "context")]
        for one, other in clashes:
            if getattr(self, one) and getattr(self, other):
                raise RequestError(f"{other} cannot be used with {one}; leave one out", other)


class OllamaEmbedBody(EmbeddingsBody):
    """/api/embed, which cuts long inputs unless it is told not to."""

    default_truncate = True

    input: str | list[str] = ""
    dimensions: Annotated[StrictInt | None, BeforeValidator(lambda size: size or None)] = None
    normalize: bool = True
    keep_alive: KeepAlive = None

    def reply(self, model: str, results: Results, labels: Sequence[str]) -> Json:
        return {
            "model": model,
            "embeddings": [result.outputs.data.tolist() for result in results],
            "prompt_eval_count": sum(len(result.prompt_token_ids) for result in results),
        }


class OllamaEmbeddingBody(OllamaEmbedBody):
    """The older /api/embeddings, for one text, whose vector is not normalised."""

    input: str = Field("", validation_alias="prompt")
    normalize: bool = False

    def reply(self, model: str, results: Results, labels: Sequence[str]) -> Json:
        reply = super().reply(model, results, labels)
        return reply | {"embedding": next(iter(reply.pop("embeddings")), [])}


class NamedBody(Body):
    """Of show, pull and delete. Older clients send `name`."""

    name: str | None = None
    stream: bool = True

    @property
    def named(self) -> str:
        if not (name := self.model or self.name):
            raise RequestError("model is required", "model")
        return name
