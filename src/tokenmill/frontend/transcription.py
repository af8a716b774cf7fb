"""Transcribes a recording of any length with Whisper. Each window is an ordinary request."""

import contextlib
import math
import zlib
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from tokenmill import numerics
from tokenmill.errors import RequestError
from tokenmill.frontend import preparation
from tokenmill.frontend.output_processor import OutputProcessor
from tokenmill.frontend.service import Caller, Service
from tokenmill.multimodal.container import require_pyav
from tokenmill.multimodal.whisper import FRAMES_A_SECOND, Recording, Window
from tokenmill.outputs import RequestOutput, Transcription, TranscriptionSegment
from tokenmill.params import RequestOutputKind, SamplingParams, TranscriptionParams
from tokenmill.text.prompt import Prompt
from tokenmill.text.whisper import WhisperTokens

# The schedule and the thresholds are those of Whisper's paper.
_TEMPERATURES = 0.0, 0.2, 0.4, 0.6, 0.8, 1.0
_MOST_COMPRESSION, _LEAST_LOGPROB, _MOST_NO_SPEECH = 2.4, -1.0, 0.6
# It can be sure of what it makes of a noise, which is a loop or as short as "Thanks for watching!"
# Real phrases of that length reach a probability of 0.6 for "no speech", so they get more room.
_SHORT_TOKENS, _MOST_NO_SPEECH_IF_SURE = 8, 0.8
_LISTED_TOKENS = 20  # If "no speech" is not among the likeliest so many, it counts as impossible.

Run = Callable[[Sequence[OutputProcessor]], AsyncGenerator[tuple[int, RequestOutput]]]
# A request, which is to be answered with its whole output, or else a window's segments.
_Step = OutputProcessor | list[TranscriptionSegment]


@dataclass(frozen=True)
class _Reading:
    """What the model made of a window at one temperature."""

    tokens: list[int]
    word_tokens: int
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    @property
    def repeats(self) -> bool:
        return self.compression_ratio > _MOST_COMPRESSION

    @property
    def is_unsure(self) -> bool:
        return self.avg_logprob < _LEAST_LOGPROB

    @property
    def is_invented(self) -> bool:
        if self.is_unsure:
            return self.no_speech_prob > _MOST_NO_SPEECH
        is_suspect = self.repeats or self.word_tokens <= _SHORT_TOKENS
        return is_suspect and self.no_speech_prob > _MOST_NO_SPEECH_IF_SURE


class Transcriber:
    """One recording's transcription. Making it checks the parameters, and decodes a window.

    The file must be seekable. Errors call it by `name`.
    """

    def __init__(
        self,
        service: Service,
        file: BinaryIO,
        name: str,
        params: TranscriptionParams,
        caller: Caller | None = None,
        most_seconds: float = math.inf,
    ) -> None:
        limits = service.engine.limits
        if not (limits.source and limits.source.features):
            raise RequestError("this model cannot transcribe; use a Whisper model", "model")
        require_pyav("file")
        self._service, self._params, self._caller = service, params, caller or Caller()
        self._tokens = tokens = WhisperTokens(service.tokenizer, limits.vocabulary)
        if params.translate and not tokens.is_multilingual:
            raise RequestError("this model knows only English, and cannot translate", "model")
        given = params.language or (None if tokens.is_multilingual else "en")
        self._language = tokens.language(given) if given else None
        self._context = tokens.context(params.prompt, limits.context // 2)
        self._name, self._recording = name, Recording(file, limits.source.features, most_seconds)
        self._fill()

    def segments(self) -> Iterator[TranscriptionSegment]:
        steps, output = self._steps(), None
        while (step := _resume(steps, output)) is not None:
            if isinstance(step, list):
                yield from step
            else:
                *_, (_, last) = self._service.stream([step])
                output = step.folded(last)

    async def segments_async(self, run: Run) -> AsyncGenerator[TranscriptionSegment]:
        """`run` streams requests, as `Service.stream_async` does."""
        steps, output = self._steps(), None
        while (step := await preparation.run(_resume, steps, output, media=True)) is not None:
            if isinstance(step, list):
                for segment in step:
                    yield segment
            else:
                async with contextlib.aclosing(run([step])) as deltas:
                    *_, last = [delta async for _, delta in deltas]
                output = step.folded(last)

    def result(self, segments: Iterable[TranscriptionSegment]) -> Transcription:
        every = list(segments)
        text = "".join(segment.text for segment in every).strip()
        return Transcription(text, self._language, self._recording.seconds, every)

    def _fill(self) -> bool:
        try:
            return self._recording.fill()
        except ValueError as error:
            raise RequestError(f"cannot read {self._name[:200]!r}: {error}", "file") from error

    def _steps(self) -> Generator[_Step, Any]:
        while self._fill():
            segments = []
            if window := self._recording.window():
                language = self._language or (yield from self._detect_language(window))
                reading = yield from self._best_reading(window, language)
                if reading.is_invented:
                    self._recording.advance(window.length)
                else:
                    self._language, segments = language, self._accept(window, reading)
            yield segments

    def _detect_language(self, window: Window) -> Generator[_Step, Any, str]:
        codes = {id: code for code, id in self._tokens.languages.items()}
        output = yield from self._ask(
            window, [self._tokens.start], temperature=0, max_tokens=1, allowed_token_ids=list(codes)
        )
        return codes[output.outputs[0].token_ids[0]]

    def _best_reading(self, window: Window, language: str) -> Generator[_Step, Any, _Reading]:
        """From a temperature of 0, it tries higher ones while the text repeats or is unlikely."""
        failed = []
        for temperature in [given] if (given := self._params.temperature) else _TEMPERATURES:
            reading = yield from self._read(window, language, temperature)
            if reading.is_invented or not (reading.repeats or reading.is_unsure):
                return reading
            failed.append(reading)
        return max(failed, key=lambda one: (not one.repeats, one.avg_logprob))

    def _read(
        self, window: Window, language: str, temperature: float
    ) -> Generator[_Step, Any, _Reading]:
        task = self._tokens.task(language, self._params.translate)
        listed = min(_LISTED_TOKENS, self._service.engine.limits.logprobs)
        output = yield from self._ask(
            window,
            self._context + task,
            temperature=temperature,
            max_tokens=None,
            prompt_logprobs=listed,
            logprobs=0 if task[1:] else listed,
        )
        tokens, scores = output.outputs[0].token_ids, output.outputs[0].logprobs or []
        after_start = [*(output.prompt_logprobs or ()), *scores][len(self._context) + 1] or {}
        no_speech = after_start.get(self._tokens.no_speech)
        # Scores are from before the masks, so the first only says whether it expected timestamps.
        logprobs = [score[token].logprob for token, score in zip(tokens, scores, strict=True)][1:]
        text = self._tokens.text(tokens).strip().encode()
        return _Reading(
            tokens,
            len(self._tokens.words(tokens)),
            temperature,
            math.fsum(logprobs) / len(tokens),
            len(text) / len(zlib.compress(text)),
            float(numerics.exp(no_speech.logprob)) if no_speech else 0.0,
        )

    def _ask(
        self, window: Window, prompt: list[int], **sampling: Any
    ) -> Generator[_Step, Any, RequestOutput]:
        params = SamplingParams(
            seed=self._params.seed,
            detokenize=False,
            loop_guard="off",
            output_kind=RequestOutputKind.DELTA,
            **sampling,
        )
        output: RequestOutput = yield self._service.prepare(
            Prompt(prompt, encoder_input=window.features), params, caller=self._caller
        )
        [choice] = output.outputs
        if choice.finish_reason == "abort":
            raise RequestError("the engine stopped before the recording's end", code="unavailable")
        if choice.finish_reason == "error":
            raise RequestError(str(choice.finish_detail), code="server_error")
        return output

    def _accept(self, window: Window, reading: _Reading) -> list[TranscriptionSegment]:
        """Moves past the reading's whole segments, and gives those that have text."""
        parts, frames = self._tokens.split(reading.tokens, window.length)
        self._recording.advance(frames)
        return [
            TranscriptionSegment(
                window.start,
                (window.start + part.start) / FRAMES_A_SECOND,
                (window.start + part.end) / FRAMES_A_SECOND,
                text,
                part.tokens,
                reading.temperature,
                reading.avg_logprob,
                reading.compression_ratio,
                reading.no_speech_prob,
            )
            for part in parts
            if part.start < window.length and (text := self._tokens.text(part.tokens).rstrip())
        ]


def _resume(steps: Generator[_Step, Any], output: RequestOutput | None) -> _Step | None:
    try:
        return steps.send(output)
    except StopIteration:
        return None
