"""What a request asks of the model."""

import enum
import json
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, fields
from typing import Any

from tokenmill.errors import RequestError, check_range
from tokenmill.schemas import bounded_copy

MAX_CHOICES = 128
MAX_BEAMS = 64
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 4096
MAX_LISTED_TOKENS = 2**19  # In `logit_bias` or `allowed_token_ids`. No vocabulary is so large.
MAX_GRAMMAR_LENGTH = 65_536
MAX_REGEX_LENGTH = 8192
MAX_GBNF_RULES = 500  # The time to convert them grows with their square.
INT_MAX = 2**31 - 1
# Below 0 there is no limit. llama.cpp, LM Studio and Ollama say so with -1, and Ollama with -2 too.
MAX_TOKENS_RANGE = (-2, 2**63 - 1)
LOOP_GUARDS = ("off", "stop", "retry")
_LEAST_TOP_P = 1e-9  # Keeps the likeliest token alone, which is what 0 asks for.

_RANGES: dict[str, tuple[float, float]] = {
    "n": (1, MAX_CHOICES),
    "temperature": (0.0, 100),
    "top_p": (0.0, 1),
    "top_k": (-1, INT_MAX),
    "min_p": (0.0, 1),
    "presence_penalty": (-2.0, 2),
    "frequency_penalty": (-2.0, 2),
    "repetition_penalty": (0.01, 100),
    "min_tokens": (0, INT_MAX),
    "length_penalty": (-10.0, 10),
}
_OPTIONAL_RANGES = {
    "seed": (-(2**63), 2**64 - 1),
    "max_tokens": MAX_TOKENS_RANGE,
    "logprobs": (0, INT_MAX),
    "prompt_logprobs": (0, INT_MAX),
    "thinking_token_budget": (-1, INT_MAX),
}
_LONGEST = {
    "stop_token_ids": MAX_STOP_TOKENS,
    "logit_bias": MAX_LISTED_TOKENS,
    "allowed_token_ids": MAX_LISTED_TOKENS,
}

# A beam search ranks by the model's own probabilities, and cannot heed these.
_NOT_FOR_BEAMS: dict[str, list[object]] = {
    "presence_penalty": [0],
    "frequency_penalty": [0],
    "repetition_penalty": [1],
    "logit_bias": [None, {}],
    "allowed_token_ids": [None],
    "stop": [[]],
    "structured_outputs": [None],
    "thinking_token_budget": [None, -1],
    "loop_guard": [None, "off"],
    "extra_args": [None, {}],
    "routed_experts": [False],
}
_HAND_OVER = {"kv_transfer_params": {"do_remote_decode": True}}


class RequestOutputKind(enum.Enum):
    """What each output of a stream holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """A grammar for the answer. Exactly one of the first five fields is set."""

    json: Any = None  # A schema, its text, or a pydantic class.
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    strict: bool | None = None  # True refuses what cannot be enforced. False frees `format`.
    any_key_order: bool = False  # Even in an object with no optional key.

    def __post_init__(self) -> None:
        def refuse(problem: str) -> RequestError:
            return RequestError(f"structured_outputs{problem}", "structured_outputs")

        kinds = self.json, self.regex, self.choice, self.grammar, self.json_object or None
        if sum(kind is not None for kind in kinds) != 1:
            raise refuse(" takes exactly one of json, regex, choice, grammar and json_object")
        if hasattr(self.json, "model_json_schema"):
            self.json = self.json.model_json_schema()
        try:
            self.json = json.loads(self.json) if isinstance(self.json, str) else self.json
        except (ValueError, RecursionError) as error:
            raise refuse(f".json is not JSON: {error}") from None
        vars(self).update(bounded_copy(vars(self), "structured_outputs"))
        if kinds[0] is not None and not isinstance(self.json, dict):
            raise refuse(".json must be a JSON schema")
        for name in "regex", "grammar", "whitespace_pattern":
            text = getattr(self, name)
            most = MAX_GRAMMAR_LENGTH if name == "grammar" else MAX_REGEX_LENGTH
            if text is not None and not (isinstance(text, str) and len(text) <= most):
                raise refuse(f".{name} must be a string of up to {most:,} characters")
        if (self.grammar or "").count("::=") > MAX_GBNF_RULES:
            raise refuse(f".grammar may have {MAX_GBNF_RULES} rules in GBNF; use Lark")
        if not isinstance(self.strict, bool | None):
            raise refuse(".strict must be true or false")
        listed = isinstance(self.choice, list) and {type(one) for one in self.choice} == {str}
        if self.choice is not None and not listed:
            raise refuse(".choice must be a list of one or more strings")


def _structured(value: Any) -> StructuredOutputsParams:
    given = vars(value) if isinstance(value, StructuredOutputsParams) else value
    if not isinstance(given, Mapping):
        raise RequestError("structured_outputs must be an object", "structured_outputs")
    given = {name: one for name, one in given.items() if one is not None}
    if unknown := given.keys() - {one.name for one in fields(StructuredOutputsParams)}:
        name = min(map(str, unknown))[:40]
        raise RequestError(f"structured_outputs.{name} is not supported", "structured_outputs")
    return StructuredOutputsParams(**given)


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. Names and defaults are vLLM's; docs/python.md describes each."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    detokenize: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None
    thinking_token_budget: int | None = None
    loop_guard: str | None = None
    prediction: str | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    routed_experts: bool = False
    extra_args: Mapping[str, Any] | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        for name, bounds in (_RANGES | _OPTIONAL_RANGES).items():
            if name in _RANGES or getattr(self, name) is not None:
                check_range(name, getattr(self, name), *bounds)
        if self.max_tokens is not None and self.max_tokens < 0:
            self.max_tokens = None
        self.top_p = max(self.top_p, _LEAST_TOP_P)
        if self.max_tokens is not None:
            check_range("min_tokens", self.min_tokens, 0, self.max_tokens)

        for name, most in _LONGEST.items():
            if isinstance(ids := getattr(self, name), Sized) and len(ids) > most:
                raise RequestError(f"{name} may have at most {most:,} tokens", name)

        # Copies, so that the caller's later edits cannot reach a running request.
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        self.stop = [stop for stop in stops if stop not in ("", None)]
        self.stop_token_ids = [] if self.stop_token_ids is None else list(self.stop_token_ids)
        if self.logit_bias is not None:
            self.logit_bias = dict(self.logit_bias)
            for bias in self.logit_bias.values():
                check_range("logit_bias", bias, -100.0, 100)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = list(self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise RequestError("allowed_token_ids must not be empty", "allowed_token_ids")
        if len(self.stop) > MAX_STOPS or not all(
            isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in self.stop
        ):
            raise RequestError(
                f"stop takes at most {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters",
                "stop",
            )
        if self.structured_outputs is not None:
            self.structured_outputs = _structured(self.structured_outputs)
        if self.loop_guard not in (None, *LOOP_GUARDS):
            raise RequestError(f"loop_guard must be one of {', '.join(LOOP_GUARDS)}", "loop_guard")
        if not isinstance(self.output_kind, RequestOutputKind):
            raise RequestError("output_kind must be a RequestOutputKind", "output_kind")
        if not isinstance(self.prediction, str | None):
            raise RequestError("prediction must be a string", "prediction")
        if self.extra_args not in (None, {}, _HAND_OVER):
            raise RequestError(f"extra_args can only be {_HAND_OVER}", "extra_args")
        if self.use_beam_search:
            self._check_beams()

    @property
    def scores_prompt(self) -> bool:
        """Whether each of the prompt's tokens must run, even if it is cached."""
        return self.prompt_logprobs is not None or self.routed_experts

    def _check_beams(self) -> None:
        if self.n > MAX_BEAMS:
            raise RequestError(f"n is a beam search's width, and at most {MAX_BEAMS}", "n")
        for name, harmless in _NOT_FOR_BEAMS.items():
            if getattr(self, name) not in harmless:
                raise RequestError(f"{name} cannot be used in a beam search; leave it out", name)


@dataclass
class BeamSearchParams:
    """vLLM's arguments of `LLM.beam_search`. `temperature` has no effect."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False


@dataclass(kw_only=True)
class PoolingParams:
    """What a request asks of an embedder or a classifier. None leaves it to the model."""

    task: str | None = None
    dimensions: int | None = None
    normalize: bool | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None  # -1 is the context.
    prompt_name: str | None = None


@dataclass(kw_only=True)
class TranscriptionParams:
    """How to transcribe a recording. docs/speech.md describes each."""

    language: str | None = None
    prompt: str = ""
    temperature: float = 0.0
    seed: int = 0
    translate: bool = False

    def __post_init__(self) -> None:
        check_range("temperature", self.temperature, 0.0, 2)
        check_range("seed", self.seed, *_OPTIONAL_RANGES["seed"])
        for name, text in ("language", self.language or ""), ("prompt", self.prompt):
            if not isinstance(text, str):
                raise RequestError(f"{name} must be a string", name)


@dataclass(frozen=True)
class LoRARequest:
    """An adapter that PEFT saved: a folder, or a Hugging Face id."""

    lora_name: str
    lora_int_id: int
    lora_path: str
