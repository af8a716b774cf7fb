"""Builds outputs. Each event gives a delta, and a cumulative output is the deltas folded."""

import hashlib
from dataclasses import replace

import numpy as np

from tokenmill.backends.interface import SampledToken
from tokenmill.engine.interface import Event, Request
from tokenmill.frontend.line_limits import LineLimits
from tokenmill.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall, WeightVersionSpan
from tokenmill.params import LoRARequest, RequestOutputKind
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.splitter import ReplyFormat, Splitter
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.identity import with_adapter


class OutputProcessor:
    """Turns one request's events into its outputs: text, log-probabilities and tool calls."""

    def __init__(
        self,
        request: Request,
        prompt_text: str | None,
        tokenizer: Tokenizer,
        reply_format: ReplyFormat | None,
        lora: LoRARequest | None = None,
        fingerprint: str = "",
        line_limits: LineLimits | None = None,
    ) -> None:
        self.request, self._reply_format, self._lora = request, reply_format, lora
        self._prompt_text, self._tokenizer, self._fingerprint = prompt_text, tokenizer, fingerprint
        params = request.params
        self._streams = [
            Detokenizer(tokenizer, params, request.prompt, reply_format) for _ in range(params.n)
        ]
        self._choices = [self._empty(index) for index in range(params.n)]
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._routed: list[list[SampledToken]] = [[] for _ in range(params.n)]
        self._unfinished, self._line_limits = params.n, line_limits
        # An encoder-decoder's output is a whole text, which does not show that space.
        drops_space = request.encoder_input and tokenizer.adds_space_after(request.prompt)
        self._unbegun = set(range(params.n) if drops_space else ())

    def take(self, event: Event) -> RequestOutput | None:
        """The output that this event gives, under the request's `output_kind`."""
        if self._choices[event.choice].finished():  # By a line limit. The engine went on.
            return None
        wanted = self.request.params.prompt_logprobs is not None
        if wanted and event.prompt_scores is not None and self._prompt_logprobs is None:
            self._prompt_logprobs = [None, *map(self._logprobs, event.prompt_scores)]
        delta = self._delta(event)
        _fold(self._choices[event.choice], delta)
        self._unfinished -= delta.finished()
        if self._line_limits and not self._unfinished:
            self._line_limits.abort()

        kind = self.request.params.output_kind
        if kind is RequestOutputKind.FINAL_ONLY and self._unfinished:
            return None
        output = RequestOutput(
            request_id=self.request.id,
            prompt=self._prompt_text,
            prompt_token_ids=self.request.prompt,
            prompt_logprobs=self._prompt_logprobs,
            outputs=[delta],
            finished=not self._unfinished,
            num_cached_tokens=event.cached_tokens,
            metrics=event.metrics,
            lora_request=self._lora,
        )
        if own := event.fingerprint or self._fingerprint:
            adapter = self.request.adapter
            output.system_fingerprint = with_adapter(own, adapter.digest) if adapter else own
        if source := self.request.encoder_input:
            output.encoder_prompt, output.encoder_prompt_token_ids = source.text, source.tokens
        if lease := event.lease:
            output.kv_transfer_params = {"lease_id": lease.id, "block_ids": lease.blocks.copy()}
        return output if kind is RequestOutputKind.DELTA else self.folded(output)

    def folded(self, latest: RequestOutput) -> RequestOutput:
        """`latest`, with a copy of all that each choice has so far in place of the delta."""
        choices = [_fold(self._empty(choice.index), choice) for choice in self._choices]
        return replace(latest, outputs=choices)

    def keep_no_logprobs(self) -> None:
        """For a reply that is never `folded`. Each delta still has its own."""
        for choice in self._choices:
            choice.logprobs = None

    def _empty(self, index: int) -> CompletionOutput:
        logprobs = self.request.params.logprobs is not None
        return CompletionOutput(
            index, "", [], 0.0, [] if logprobs else None, forked_from=0 if index else None
        )

    def _delta(self, event: Event) -> CompletionOutput:
        params, stream = self.request.params, self._streams[event.choice]
        sampled, finish = event.sampled, event.finish
        delta = self._empty(event.choice)
        delta.cumulative_logprob = self._choices[event.choice].cumulative_logprob
        if sampled:
            delta.token_ids.append(sampled.token)
            at = len(self._choices[event.choice].token_ids)
            delta.weight_versions.append(WeightVersionSpan(event.weight_version, at, at + 1))
            delta.cumulative_logprob += sampled.logprob
            if delta.logprobs is not None:
                delta.logprobs.append(self._logprobs(sampled))
            if params.include_stop_str_in_output or not (finish and finish.at_stop_token):
                delta.text = stream.push(sampled.token)
        if finish:
            delta.text += stream.flush(cut_short=finish.reason != "stop")
            delta.finish_reason, delta.stop_reason = finish.reason, finish.stop
            delta.finish_detail = finish.detail
        if delta.text and event.choice in self._unbegun:
            self._unbegun.remove(event.choice)
            delta.text = delta.text.removeprefix(" ")
        if params.routed_experts:
            self._add_routes(delta, event)
        delta.thinking, delta.reasoning_tokens = stream.thinking, stream.reasoning_tokens
        if stream.splitter and self._reply_format and not self._reply_format.plain:
            self._add_parts(delta, stream.splitter)
        if not params.detokenize:
            delta.text = delta.reasoning = ""
        if self._line_limits:
            self._line_limits.apply(delta)
        return delta

    def _add_routes(self, delta: CompletionOutput, event: Event) -> None:
        """Each sampled token carries the experts that the token before it was routed to."""
        own = self._routed[event.choice]
        if event.sampled:
            own.append(event.sampled)
        if event.finish and (tokens := [*(event.prompt_scores or ()), *own]):
            delta.routed_experts = np.array([sampled.routes for sampled in tokens], np.int32)

    def _add_parts(self, delta: CompletionOutput, splitter: Splitter) -> None:
        delta.reasoning, splitter.reasoning = splitter.reasoning, ""
        if not (calls := splitter.calls):
            return
        delta.tool_calls, calls.pieces = calls.pieces, []
        so_far = self._choices[delta.index]
        for piece in delta.tool_calls:
            if piece.index < len(so_far.tool_calls):
                piece.id = so_far.tool_calls[piece.index].id
            else:  # An id goes into later prompts, so it has the same bits too.
                origin = self.request.prompt, so_far.token_ids, delta.index, piece.index
                piece.id = "call_" + hashlib.sha256(repr(origin).encode()).hexdigest()[:24]
        if delta.finish_reason == "stop" and calls.begun == calls.completed > 0:
            delta.finish_detail = "tool_calls"

    def _logprobs(self, sampled: SampledToken) -> dict[int, Logprob]:
        """The sampled token first, then the likeliest ones."""
        text = self._tokenizer.token_text
        own = {sampled.token: Logprob(sampled.logprob, sampled.rank, text(sampled.token))}
        return own | {
            token: Logprob(logprob, rank, text(token))
            for rank, (token, logprob) in enumerate(sampled.top, 1)
        }


def _fold(total: CompletionOutput, delta: CompletionOutput) -> CompletionOutput:
    """Appends `delta` to `total`, in place."""
    total.text += delta.text
    total.reasoning += delta.reasoning
    total.thinking, total.reasoning_tokens = delta.thinking, delta.reasoning_tokens
    for piece in delta.tool_calls:
        if piece.index == len(total.tool_calls):
            total.tool_calls.append(ToolCall(piece.index, piece.id, piece.name, ""))
        total.tool_calls[piece.index].arguments += piece.arguments
    total.token_ids += delta.token_ids
    for span in delta.weight_versions:
        if (spans := total.weight_versions) and spans[-1].version == span.version:
            span = WeightVersionSpan(span.version, spans.pop().start, span.end)
        spans.append(span)
    total.routed_experts = delta.routed_experts
    if total.logprobs is not None:
        total.logprobs += delta.logprobs or ()
    total.cumulative_logprob, total.finish_reason = delta.cumulative_logprob, delta.finish_reason
    total.stop_reason, total.finish_detail = delta.stop_reason, delta.finish_detail
    return total
