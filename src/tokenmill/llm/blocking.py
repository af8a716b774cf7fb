"""`LLM`: whole batches, in a call that waits for them."""

import contextlib
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tokenmill.errors import check_range
from tokenmill.frontend.pooling import Pooled, PoolingJob
from tokenmill.llm.base import Audio, open_audio
from tokenmill.llm.prompts import (
    PromptType,
    per_prompt,
    read_input,
    read_lora,
    read_prompts,
    read_texts,
    refuse,
)
from tokenmill.llm.training import TrainerMethods
from tokenmill.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    Transcription,
)
from tokenmill.params import (
    MAX_BEAMS,
    BeamSearchParams,
    LoRARequest,
    PoolingParams,
    RequestOutputKind,
    SamplingParams,
)
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat
from tokenmill.text.tools import Toolbox

T = TypeVar("T")
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None
Prompts = PromptType | Iterable[PromptType]


class LLM(TrainerMethods):
    """Runs batches of prompts. Several threads may call it at once."""

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        super().__init__(model, **arguments)
        self._ids = itertools.count()

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        lora_request: Loras = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """One finished output for each prompt, in order. A lower priority runs sooner."""
        refuse(unsupported)
        return self._run(read_prompts(prompts), sampling_params, priority, lora_request, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        lora_request: Loras = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """One finished output for a conversation, or for each of a list of them."""
        refuse(unsupported)
        chat = Chat(
            (),
            add_generation_prompt,
            continue_final_message,
            None,
            chat_template_kwargs or {},
            Toolbox.read(tools, tool_choice, parallel_tool_calls),
            reasoning_effort,
            chat_template,
        )
        is_batch = messages and isinstance(messages[0], list | tuple)
        batch: Sequence[Any] = messages if is_batch else [messages]
        prompts = [
            Prompt(replace(chat, messages=one), add_special_tokens=False, trusted=True)
            for one in batch
        ]
        return self._run(prompts, sampling_params, None, lora_request, use_tqdm)

    def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams,
        *,
        use_tqdm: bool = False,
        **unsupported: Any,
    ) -> list[BeamSearchOutput]:
        """For each prompt, its `beam_width` best continuations."""
        check_range("beam_width", params.beam_width, 1, MAX_BEAMS)
        fields = dict(vars(params))
        width = fields.pop("beam_width")
        search = SamplingParams(n=width, use_beam_search=True, logprobs=0, **fields)
        results = self.generate(prompts, search, use_tqdm=use_tqdm, **unsupported)
        return list(map(self._beams, results))

    def encode(
        self,
        prompts: Prompts,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        pooling_task: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        **unsupported: Any,
    ) -> list[Pooled]:
        """For each prompt, an array: by default its embedding, or a classifier's probabilities."""
        refuse(unsupported)
        inputs, prepared = list(map(read_input, read_prompts(prompts))), []
        each = per_prompt("pooling_params", pooling_params, inputs)
        for params, run in itertools.groupby(zip(each, inputs, strict=True), lambda pair: pair[0]):
            params = _pooling(params, pooling_task, truncate_prompt_tokens)
            prepared += self._pooler.prepare([one for _, one in run], params, field="prompt")
        return self._pool(PoolingJob(prepared), use_tqdm)

    def embed(self, prompts: Prompts, **arguments: Any) -> list[EmbeddingRequestOutput]:
        """It takes the keywords of `encode`."""
        return [
            _as(EmbeddingRequestOutput, one, EmbeddingOutput(one.outputs.data.tolist()))
            for one in self.encode(prompts, pooling_task="embed", **arguments)
        ]

    def classify(self, prompts: Prompts, **arguments: Any) -> list[ClassificationRequestOutput]:
        """It takes the keywords of `encode`."""
        return [
            _as(ClassificationRequestOutput, one, ClassificationOutput(one.outputs.data.tolist()))
            for one in self.encode(prompts, pooling_task="classify", **arguments)
        ]

    def score(
        self,
        data_1: Prompts,
        data_2: Prompts,
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        **unsupported: Any,
    ) -> list[ScoringRequestOutput]:
        """How well each document of `data_2` fits the one query of `data_1`, or its own."""
        refuse(unsupported)
        texts = read_texts("data_1", data_1), read_texts("data_2", data_2)
        params = _pooling(pooling_params, None, truncate_prompt_tokens)
        return [
            _as(ScoringRequestOutput, one, ScoringOutput(one.outputs.data.item()))
            for one in self._pool(self._pooler.prepare_scores(*texts, params), use_tqdm)
        ]

    def transcribe(self, audio: Audio, **params: Any) -> Transcription:
        """With Whisper. The keywords are language, prompt, temperature, seed and translate."""
        with open_audio(audio) as file:
            transcriber = self._transcriber(file, params)
            return transcriber.result(transcriber.segments())

    def _pool(self, work: PoolingJob, show: bool) -> list[Pooled]:
        stream = self._pooler.stream(work.prepared)
        results = work.results(_in_order(stream, len(work.prepared), show))
        return [replace(result, request_id=str(next(self._ids))) for result in results]

    def _beams(self, result: RequestOutput) -> BeamSearchOutput:
        ids = result.prompt_token_ids
        text = self._service.tokenizer.whole_text(ids) if result.prompt is None else result.prompt
        sequences = [
            BeamSearchSequence(
                ids + beam.token_ids,
                text + beam.text,
                beam.logprobs or [],
                beam.cumulative_logprob,
                beam.finish_reason,
                beam.stop_reason,
            )
            for beam in result.outputs
        ]
        return BeamSearchOutput(sequences)

    def _run(
        self,
        prompts: list[Prompt],
        params: Params,
        priority: Sequence[int] | None,
        loras: Loras,
        show: bool,
    ) -> list[RequestOutput]:
        if params is None:
            params = self.get_default_sampling_params()
        each = zip(
            prompts,
            per_prompt("sampling_params", params, prompts),
            per_prompt("priority", 0 if priority is None else priority, prompts),
            map(read_lora, per_prompt("lora_request", loras, prompts)),
            strict=True,
        )
        prepared = []
        for prompt, one, rank, lora in each:
            final_only = replace(one, output_kind=RequestOutputKind.FINAL_ONLY)
            prepared.append(self._service.prepare(prompt, final_only, rank, lora=lora))
        results = _in_order(self._service.stream(prepared), len(prepared), show)
        return [replace(result, request_id=str(next(self._ids))) for result in results]


def _pooling(params: PoolingParams | None, task: str | None, cut: int | None) -> PoolingParams:
    params = params or PoolingParams()
    cut = params.truncate_prompt_tokens if cut is None else cut
    return replace(params, task=task or params.task, truncate_prompt_tokens=cut)


def _as(kind: Callable[..., T], result: Pooled, outputs: object) -> T:
    """The result as that subclass, with its own type of outputs."""
    return kind(**vars(result) | {"outputs": outputs})


def _in_order(stream: Generator[tuple[int, T]], total: int, show: bool) -> list[T]:
    """Waits for all results, which come with their indices as they finish."""
    with contextlib.closing(stream):
        if show:
            from tqdm.auto import tqdm

            with tqdm(stream, total=total, unit=" prompts") as bar:
                done = dict(bar)
        else:
            done = dict(stream)
    return [done[index] for index in range(total)]
