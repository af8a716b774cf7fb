"""The Python API. Its names and arguments are vLLM's; docs/python.md is its manual."""

import asyncio
import contextlib
import functools
import itertools
import os
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NotRequired, TypedDict, TypeVar, cast

from tokenmill.errors import RequestError, check_range
from tokenmill.loader import find_model, load
from tokenmill.options import Options
from tokenmill.outputs import BeamSearchOutput, BeamSearchSequence, RequestOutput
from tokenmill.params import MAX_BEAMS, BeamSearchParams, RequestOutputKind, SamplingParams
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat
from tokenmill.text.tools import Toolbox


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


T = TypeVar("T")
PromptType = str | TextPrompt | TokensPrompt
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class _Model:
    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        options = Options.from_arguments(model, arguments)
        self._source = find_model(options)
        self._service = load(options, self._source)

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own. A call that gives none uses these."""
        return SamplingParams(**self._service.defaults)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer as a transformers object. That package must be installed."""
        return self._source.transformers_tokenizer()

    def shutdown(self) -> None:
        """Aborts open requests and stops the engine. Dropping the last reference does the same."""
        self._service.engine.close()


class LLM(_Model):
    """Runs batches of prompts. Several threads may call it at once."""

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        super().__init__(model, **arguments)
        self._ids = itertools.count()

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """One finished output for each prompt, in order. A lower priority runs sooner."""
        _refuse(unsupported)
        batch = [prompts] if isinstance(prompts, str | Mapping) else prompts
        return self._run(list(map(_prompt, batch)), sampling_params, priority, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """One finished output for a conversation, or for each of a list of them."""
        _refuse(unsupported)
        chat = Chat(
            (),
            add_generation_prompt,
            continue_final_message,
            None,
            chat_template_kwargs or {},
            Toolbox.read(tools, tool_choice, parallel_tool_calls),
            reasoning_effort,
        )
        batch: Sequence[Any] = (
            messages if messages and isinstance(messages[0], list | tuple) else [messages]
        )
        prompts = [Prompt(replace(chat, messages=one), add_special_tokens=False) for one in batch]
        return self._run(prompts, sampling_params, None, use_tqdm)

    def beam_search(
        self,
        prompts: PromptType | Iterable[PromptType],
        params: BeamSearchParams,
        *,
        use_tqdm: bool = False,
        **unsupported: Any,
    ) -> list[BeamSearchOutput]:
        """For each prompt, its `beam_width` best continuations."""
        check_range("beam_width", params.beam_width, 1, MAX_BEAMS)
        fields = dict(vars(params))
        search = SamplingParams(
            n=fields.pop("beam_width"), use_beam_search=True, logprobs=0, **fields
        )
        results = self.generate(prompts, search, use_tqdm=use_tqdm, **unsupported)
        return list(map(self._beams, results))

    def _beams(self, result: RequestOutput) -> BeamSearchOutput:
        ids = result.prompt_token_ids
        text = self._service.tokenizer.whole_text(ids) if result.prompt is None else result.prompt
        return BeamSearchOutput(
            [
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
        )

    def _run(
        self, prompts: list[Prompt], params: Params, priority: Sequence[int] | None, show: bool
    ) -> list[RequestOutput]:
        if params is None:
            params = self.get_default_sampling_params()
        each_params = _one_each("sampling_params", params, prompts)
        priorities = _one_each("priority", 0 if priority is None else priority, prompts)
        replies = [
            self._service.prepare(
                prompt, replace(one, output_kind=RequestOutputKind.FINAL_ONLY), rank
            )
            for prompt, one, rank in zip(prompts, each_params, priorities, strict=True)
        ]
        with contextlib.closing(self._service.stream(replies)) as stream:
            done = dict(_with_progress(stream, len(replies)) if show else stream)
        return [replace(done[i], request_id=str(next(self._ids))) for i in range(len(replies))]


class AsyncEngineArgs:
    """The arguments of `AsyncLLM`, for `AsyncLLM.from_engine_args`."""

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        vars(self).update(arguments, model=model)


class AsyncLLM(_Model):
    """Streams outputs. Concurrent calls share the engine's steps."""

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        super().__init__(model, **arguments)
        self._open: dict[str, str] = {}  # The caller's ids, and the engine's.

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> "AsyncLLM":
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput]:
        """Outputs of the kind in `sampling_params.output_kind`. Closing it aborts."""
        params = sampling_params or self.get_default_sampling_params()
        prepare = functools.partial(self._service.prepare, _prompt(prompt), params, priority)
        reply = await asyncio.to_thread(prepare) if params.structured_outputs else prepare()
        name = reply.request.id if request_id is None else request_id
        if name in self._open:
            raise RequestError(f"request_id {name!r} is already running", "request_id")
        self._open[name] = reply.request.id
        try:
            async with contextlib.aclosing(self._service.stream_async([reply])) as stream:
                async for _, output in stream:
                    output.request_id = name
                    if output.finished:
                        break  # The name is free again by the time that the caller sees the end.
                    yield output
        finally:
            del self._open[name]
        yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Their streams end with the `finish_reason` "abort"."""
        names = [request_id] if isinstance(request_id, str) else request_id
        self._service.engine.abort([self._open[name] for name in names if name in self._open])


def _refuse(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise RequestError(f"the argument {name} is not supported; leave it out", name)


def _prompt(prompt: Any) -> Prompt:
    match prompt:
        case str():
            return Prompt(prompt)
        case {"prompt_token_ids": ids} if isinstance(ids, str) or not isinstance(ids, Collection):
            raise RequestError("prompt_token_ids must be a list of token ids", "prompt")
        case {"prompt_token_ids": content, **rest} | {"prompt": str(content), **rest}:
            if unknown := sorted(map(str, rest.keys() - {"prompt", "cache_salt"})):
                raise RequestError(f"the prompt's key {unknown[0]} is not supported", "prompt")
            return Prompt(content, cache_salt=cast(str | None, rest.get("cache_salt")))
    raise RequestError(
        'a prompt is a string, {"prompt": ...} or {"prompt_token_ids": ...}', "prompt"
    )


def _one_each(name: str, value: T | Collection[T], prompts: list[Prompt]) -> Collection[T]:
    if not isinstance(value, Collection):
        return [value] * len(prompts)
    if len(value) != len(prompts):
        raise RequestError(f"{name} has {len(value)} entries for {len(prompts)} prompts", name)
    return value


def _with_progress(items: Iterable[T], total: int) -> Iterable[T]:
    from tqdm.auto import tqdm

    with tqdm(items, total=total, desc="Generating", unit=" prompts") as bar:
        yield from bar
