"""Runs a saved request again, through the server's own frontend, engine and writer."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import msgspec

from tokenmill.errors import SetupError
from tokenmill.frontend.output_processor import OutputProcessor
from tokenmill.options import Options
from tokenmill.outputs import CompletionOutput
from tokenmill.params import LoRARequest
from tokenmill.protocols.chat import ChatBody, ChatWriter
from tokenmill.protocols.completions import CompletionWriter
from tokenmill.protocols.fields import Json, StreamOptions
from tokenmill.startup.loader import GeneratorPlan, find_model, plan_model
from tokenmill.text import jinja
from tokenmill.verify import drafts, fields
from tokenmill.verify.comparison import ChoiceComparison, compare_outer, excess_outer
from tokenmill.verify.fields import TOKEN_IDS, TOKEN_NAMES, Fields
from tokenmill.verify.files import RequestBody, SavedReply
from tokenmill.verify.verdicts import NOTHING, Difference, Unverifiable, Verified
from tokenmill.weights.identity import MIXED, first_difference, with_adapter

_UTC_OFFSETS = range(-12, 15)
_REMEDIES = {
    "engine": "tokenmill did not write it",
    "arithmetic": "use the server's release of tokenmill, --backend and --device",
    "weights": "name the model and --revision that the server had",
    "options": "pass the server's --quantization, --dtype, --kv-cache-dtype, --chat-template, "
    "--max-output-tokens, --logprobs-mode, and parser and guard flags",
    "adapter": "pass --lora with the reply's adapter, or leave it out if there was none",
}


def check_repeatable(body: RequestBody, reply: SavedReply, default_temperature: float = 0) -> None:
    """Refuses what no run could repeat. It needs no model."""
    temperature = default_temperature if body.temperature is None else body.temperature
    if body.use_beam_search:
        raise Unverifiable("a beam search depends on beams that its reply does not have")
    if temperature > 0 and body.seed in (None, -1):
        raise Unverifiable("the request samples and has no seed; send a seed, or temperature 0")
    if MIXED in reply.fingerprints or len(reply.fingerprints) > 1:
        raise Unverifiable("workers with different fingerprints wrote parts of the reply")
    if isinstance(body, ChatBody) and "strftime_now" in (body.chat_template or ""):
        raise Unverifiable("the request's own chat_template reads the clock")


class Replayer:
    """A model that is loaded to verify replies."""

    def __init__(self, options: Options, lora: str | None = None) -> None:
        options = replace(
            options, speculative="off", disk_cache="off", trust_request_chat_template=True
        )
        plan = plan_model(options, find_model(options))
        if not isinstance(plan, GeneratorPlan):
            raise SetupError(f"{options.model} does not generate text; name the reply's model")
        self._lora = LoRARequest("adapter", 1, lora) if lora else None
        adapter = self._lora and plan.read_adapter(self._lora)
        self._continuations: dict[tuple[str, int], drafts.Continuation] = {}
        planner = functools.partial(drafts.ReplyPlanner, self._continuations)
        self._service, self._context = plan.open(make_planner=planner), plan.context
        own = self._service.weights.fingerprint
        self.fingerprint = with_adapter(own, adapter.digest) if adapter else own

    def verify(self, body: RequestBody, reply: SavedReply) -> Verified | Difference:
        if theirs := min(reply.fingerprints - {self.fingerprint, MIXED}, default=None):
            part = first_difference(theirs, self.fingerprint)
            raise Unverifiable(
                f"the reply's system_fingerprint {theirs[:60]!r} differs from "
                f"{self.fingerprint!r} in its {part}; {_REMEDIES[part]}"
            )
        check_repeatable(body, reply, self._service.defaults.get("temperature", 1))
        usage = StreamOptions(include_usage=True)
        body = body.model_copy(
            update={"stream": True, "stream_options": usage, "return_token_ids": True}
        )
        differences = []
        for prepared in self._preparations(body, reply.created):
            if isinstance(verdict := self._replay(body, reply, prepared), Verified):
                return verdict
            differences.append(verdict)
        return max(differences, key=lambda one: one.position or 0)

    def _preparations(
        self, body: RequestBody, created: int | None
    ) -> Iterator[list[OutputProcessor]]:
        """One, unless the template prints the date. Then the server's time zone is unknown."""
        generation, seen = body.generation(self._service.defaults), []
        params = self._service.checked(generation.params)
        moment = datetime.fromtimestamp(created, UTC) if created else datetime.now(UTC)
        for time in moment.astimezone(), *(moment + timedelta(hours=n) for n in _UTC_OFFSETS):
            with jinja.stopped_clock(time.replace(tzinfo=None)) as clock:
                prepare = functools.partial(self._service.prepare, lora=self._lora)
                prepared = [prepare(prompt, params) for prompt in generation.prompts]
            if (prompts := [one.request.prompt for one in prepared]) not in seen:
                seen.append(prompts)
                yield prepared
            if not clock.was_read:
                return

    def _replay(
        self, body: RequestBody, reply: SavedReply, prepared: list[OutputProcessor]
    ) -> Verified | Difference:
        tokenizer, indices = self._service.tokenizer, range(len(prepared) * body.n)
        if sorted(reply.choices) != list(indices):
            return Difference("choices", f"{sorted(reply.choices)}", f"{list(indices)}")
        writer = (
            ChatWriter(body, "", tokenizer)
            if isinstance(body, ChatBody)
            else CompletionWriter(body, "", tokenizer)
        )
        choices = [ChoiceComparison(index, reply.choices[index], tokenizer) for index in indices]
        own_outer: Fields = {}
        for place, one in enumerate(prepared):
            echoed = len(one.request.prompt) if body.echo else 0
            for choice in range(body.n):
                saved = reply.choices[place * body.n + choice]
                continuation = self._continuation(saved, writer, echoed)
                self._continuations[one.request.id, choice] = continuation
            with contextlib.closing(self._service.stream([one])) as deltas:
                for _, delta in deltas:
                    self._check_end(delta.outputs[0])
                    for chunk in map(_as_sent, writer.chunks(place, delta)):
                        [own] = chunk["choices"]
                        own_outer |= fields.of_reply(chunk)
                        outer = compare_outer(reply.outer, fields.of_reply(chunk))
                        if difference := outer or choices[own["index"]].take(own):
                            _check_context(reply.choices[own["index"]], difference)
                            return difference
        [last] = writer.last_chunks()
        names = dict.fromkeys(itertools.chain(*reply.choices.values(), reply.outer))
        verified = Verified(sum(len(one.tokens) for one in choices), len(choices), list(names))
        own_outer |= fields.of_reply(last)
        difference = compare_outer(reply.outer, own_outer) or excess_outer(reply.outer, own_outer)
        return difference or verified

    def _continuation(
        self, saved: Fields, writer: ChatWriter | CompletionWriter, echoed: int
    ) -> drafts.Continuation:
        """From the best record of its tokens that the choice has."""
        vocabulary = range(self._service.engine.limits.vocabulary)
        ids = saved.get(TOKEN_IDS, [])
        if not ids and (names := saved.get(TOKEN_NAMES)):
            id_of = {writer.token_name(id): id for id in vocabulary}
            ids = [id_of.get(str(name)) for name in names[echoed:]]
        if ids:
            return drafts.from_tokens(
                [id if type(id) is int and id in vocabulary else 0 for id in ids]
            )
        reasoning = saved.get("reasoning") or saved.get("reasoning_content", "")
        said = (one for name, one in saved.items() if name.endswith(("text", "arguments")))
        text = "".join(map(str, [reasoning, saved.get("content", ""), *said]))
        return drafts.from_text(text, self._service.tokenizer, len(vocabulary))

    def _check_end(self, choice: CompletionOutput) -> None:
        if choice.finish_reason in ("error", "abort"):
            raise Unverifiable(f"the request fails here: {choice.finish_detail}")
        if (
            choice.finish_detail == "context"
            and self._service.engine.limits.context < self._context
        ):
            raise Unverifiable("the reply fills this machine's KV cache; raise --memory")


def _check_context(saved: Fields, difference: Difference) -> None:
    """A server's context is not in its fingerprint, and may have been shorter than ours."""
    if saved.get("finish_detail") == ["context"] and difference.found == NOTHING:
        raise Unverifiable(
            f"the reply agrees until token {difference.position}, where it says that the context "
            "ended; pass the server's max_model_len as --max-model-len"
        )


def _as_sent(chunk: Json) -> Json:
    sent: Json = msgspec.json.decode(msgspec.json.encode(chunk))
    return sent
