"""What a request gives back."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from tokenmill.params import LoRARequest

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(slots=True)
class Logprob:
    """A token's log-probability: the model's own, unless `logprobs_mode` says otherwise."""

    logprob: float
    rank: int
    decoded_token: str


@dataclass(slots=True)
class RequestMetrics:
    """How a request fared in the engine. Durations are seconds since its arrival."""

    arrival_time: float  # On the clock of `time.time`.
    queue_wait: float | None = None
    time_to_first_token: float | None = None
    steps: int = 0
    batch_size: int = 0  # The most sequences in any of those steps.
    preemptions: int = 0
    drafted_tokens: int = 0  # Those that a step checked.
    accepted_tokens: int = 0  # Those of them that spared a step.


@dataclass(slots=True)
class ToolCall:
    """A call of a tool. In a delta, `arguments` holds only what is new."""

    index: int
    id: str
    name: str
    arguments: str  # JSON, which is cut short if the reply was.


@dataclass(frozen=True, slots=True)
class WeightVersionSpan:
    """The weights of this version wrote a choice's tokens from `start` up to `end`."""

    version: str
    start: int
    end: int


@dataclass(slots=True)
class CompletionOutput:
    """One choice. In a delta, its texts and lists hold only what is new."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # The stop string or id; None on an end token.
    finish_detail: str | None = None  # The limit, "tool_calls", "loop", "handed_over" or the error.
    forked_from: int | None = None  # The choice whose prefill this one shares.
    reasoning: str = ""
    reasoning_tokens: int = 0  # So far.
    thinking: bool = False
    tool_calls: list[ToolCall] = field(default_factory=list)
    # At its end: [tokens, layers, top_k], for the prompt and each token but the last.
    routed_experts: "NDArray[np.int32] | None" = field(default=None, compare=False)
    weight_versions: list[WeightVersionSpan] = field(default_factory=list, compare=False)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    """A request's choices so far, or what is new in them."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics
    lora_request: LoRARequest | None = None
    kv_transfer_params: dict[str, Any] | None = None  # Its lease, if it was handed over.
    system_fingerprint: str | None = None  # Of the arithmetic, the weights and the options.
    # An encoder-decoder's source. `prompt` and its ids are then the decoder's.
    encoder_prompt: str | None = None
    encoder_prompt_token_ids: list[int] | None = None

    @property
    def num_prompt_tokens(self) -> int:
        """As `usage` counts them: the encoder's too."""
        return len(self.prompt_token_ids) + len(self.encoder_prompt_token_ids or ())


@dataclass(slots=True)
class BeamSearchSequence:
    """One beam. As in vLLM, `tokens` and `text` begin with the prompt's."""

    tokens: list[int]
    text: str
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    finish_reason: FinishReason | None
    stop_reason: str | int | None


@dataclass(slots=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # The best first.


@dataclass(slots=True)
class TranscriptionSegment:
    """A stretch of speech. Its last four fields are those of its whole window."""

    seek: int  # Where that window starts, in hundredths of a second.
    start: float
    end: float
    text: str  # With the space, if any, that joins it to the one before.
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(slots=True)
class Transcription:
    """What was said in a recording."""

    text: str
    language: str | None  # The code of the spoken one. None if it was neither given nor heard.
    duration: float
    segments: list[TranscriptionSegment]


@dataclass(slots=True)
class PoolingOutput:
    data: "NDArray[np.float32]"


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[T]):
    """One input's result, from an embedder or a classifier."""

    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    metrics: RequestMetrics
    num_cached_tokens: int = 0
    finished: bool = True
    truncated: bool = False  # The model read only a part of the input.


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass
