"""llama.cpp's /infill, which llama.vim and llama.vscode call."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, model_validator

from tokenmill.errors import RequestError, check_range
from tokenmill.outputs import CompletionOutput, RequestOutput
from tokenmill.params import INT_MAX, MAX_CHOICES, MAX_TOKENS_RANGE
from tokenmill.protocols.dialect import ReplyWriter
from tokenmill.protocols.fields import Generation, Json, SamplingBody
from tokenmill.text.fim import Infill, Snippet
from tokenmill.text.prompt import Prompt

# llama.cpp's fields that are not implemented, with the values that turn each off.
SWITCHED_OFF: dict[str, tuple[Any, ...]] = {
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "logprobs": (0,),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_probs": (0,),
    "return_progress": (False,),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
Sampler = Literal[
    "penalties", "temperature", "top_k", "top_p", "min_p", "infill",
    "dry", "top_n_sigma", "typ_p", "xtc",  # These do nothing while their fields are off.
]  # fmt: skip
_SAMPLER_OF = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
_SAMPLER_OF["repetition_penalty"] = "penalties"
# The `infill` sampler keeps about those tokens that are half as likely as the likeliest.
_INFILL_MIN_P = 0.5


class _Extra(BaseModel):
    text: str
    filename: str = "tmp"


class InfillBody(SamplingBody):
    input_prefix: str
    input_suffix: str
    prompt: str = ""  # The cursor's line so far, which follows `input_prefix`.
    input_extra: list[_Extra] = []
    n_predict: int | None = Field(
        None, validation_alias=AliasChoices("n_predict", "max_completion_tokens", "max_tokens")
    )
    n_cmpl: int = Field(1, validation_alias=AliasChoices("n_cmpl", "n"))
    n_indent: int = 0
    t_max_predict_ms: int = -1
    samplers: list[Sampler] | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    repeat_last_n: int = -1
    grammar: str = ""
    json_schema: Json | None = None
    response_fields: list[str] = Field([], max_length=64)
    return_tokens: bool = False
    timings_per_token: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_on(cls, fields: Any) -> Any:
        for name, off in SWITCHED_OFF.items() if isinstance(fields, dict) else ():
            if fields.get(name) not in (None, *off):
                raise RequestError(f"{name} is not supported; leave it out", name)
        return fields

    def generation(self, defaults: Mapping[str, Any]) -> Generation:
        check_range("n_predict", self.n_predict or 0, *MAX_TOKENS_RANGE)
        check_range("n_cmpl", self.n_cmpl, 1, MAX_CHOICES)
        check_range("n_indent", self.n_indent, 0, INT_MAX)
        check_range("t_max_predict_ms", self.t_max_predict_ms, -1, INT_MAX)
        infill = Infill(
            self.input_prefix + self.prompt,
            self.input_suffix,
            [Snippet(extra.filename, extra.text) for extra in self.input_extra],
            trims=True,
            min_indent=self.n_indent,
            max_seconds=self.t_max_predict_ms / 1000,
            field="input_suffix",
        )
        field, wanted = self._grammar()
        generation = self._generation(
            [Prompt(infill, cache_salt=self.cache_salt, grammar_field=field)],
            self._defaults(defaults),
            max_tokens=self.n_predict,
            n=self.n_cmpl,
            structured_outputs=wanted,
        )
        params = generation.params
        penalties = params.repetition_penalty - 1, params.presence_penalty, params.frequency_penalty
        if self.repeat_last_n != -1 and any(penalties):
            message = "repeat_last_n is not supported with a penalty, which has no window; use -1"
            raise RequestError(message, "repeat_last_n")
        return generation

    def _grammar(self) -> tuple[str, Json | None]:
        """Its field, and the same as `structured_outputs`."""
        if self.json_schema is None:
            return "grammar", {"grammar": self.grammar} if self.grammar else None
        if self.grammar:
            raise RequestError("give grammar or json_schema, not both", "grammar")
        return "json_schema", {"json": self.json_schema}

    def _defaults(self, own: Mapping[str, Any]) -> Mapping[str, Any]:
        """The model's own, but for the samplers that `samplers` leaves out."""
        if self.samplers is None:
            return own
        off = {name for name, sampler in _SAMPLER_OF.items() if sampler not in self.samplers}
        kept = {name: value for name, value in own.items() if name not in off}
        return kept | ({"min_p": _INFILL_MIN_P} if "infill" in self.samplers else {})


class InfillWriter(ReplyWriter):
    """Writes an object for each choice. In a stream, the one that ends a choice has no text."""

    def __init__(self, body: InfillBody, model: str) -> None:
        self._body, self._model, self._began = body, model, time.monotonic()
        self._predicted = Counter[int]()  # Tokens so far, by choice.

    def whole(self, outputs: dict[int, RequestOutput]) -> Any:
        replies = []
        for choice in (output := outputs[0]).outputs:
            self._predicted[choice.index] = len(choice.token_ids)
            tokens = choice.token_ids if self._body.return_tokens else []
            replies.append(self._last(output, choice, choice.text, tokens))
        return replies if len(replies) > 1 else replies[0]

    def chunks(self, place: int, output: RequestOutput) -> Iterator[Json]:
        [choice] = output.outputs
        self._predicted[choice.index] += len(choice.token_ids)
        if choice.token_ids:
            timings = self._timings(output, choice) if self._body.timings_per_token else {}
            yield self._part(output, choice, choice.text, choice.token_ids) | timings
        if choice.finished() and not self.problem(choice):
            yield self._last(output, choice, "", [])

    def _part(
        self, output: RequestOutput, choice: CompletionOutput, text: str, tokens: list[int]
    ) -> Json:
        return {
            "index": choice.index,
            "content": text,
            "tokens": tokens,
            "stop": False,
            "tokens_predicted": self._predicted[choice.index],
            "tokens_evaluated": output.num_prompt_tokens,
        }

    def _last(
        self, output: RequestOutput, choice: CompletionOutput, text: str, tokens: list[int]
    ) -> Json:
        word = choice.stop_reason if isinstance(choice.stop_reason, str) else ""
        reply = self._part(output, choice, text, tokens) | self._timings(output, choice)
        reply |= {
            "stop": True,
            "model": self._model,
            "system_fingerprint": output.system_fingerprint,
            "stop_type": "limit" if choice.finish_reason == "length" else "word" if word else "eos",
            "stopping_word": word,
            "truncated": choice.finish_detail == "context",
            "tokens_cached": output.num_cached_tokens,
        }
        if not (wanted := self._body.response_fields):
            return reply
        paths = reply | {f"timings/{name}": value for name, value in reply["timings"].items()}
        return {path: paths[path] for path in wanted if path in paths}

    def _timings(self, output: RequestOutput, choice: CompletionOutput) -> Json:
        elapsed, cached = time.monotonic() - self._began, output.num_cached_tokens
        prefill = output.metrics.time_to_first_token or elapsed
        timings: Json = {"cache_n": cached}
        for phase, tokens, seconds in (
            ("prompt", output.num_prompt_tokens - cached, prefill),
            ("predicted", self._predicted[choice.index], max(elapsed - prefill, 0.0)),
        ):
            timings |= {
                f"{phase}_n": tokens,
                f"{phase}_ms": 1000 * seconds,
                f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
                f"{phase}_per_second": tokens / seconds if seconds else 0.0,
            }
        return {"timings": timings}
