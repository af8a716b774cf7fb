"""An embedder or a classifier, as the Python API and the server use it."""

import functools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokenmill import numerics
from tokenmill.backends.interface import Rows
from tokenmill.engine.interface import Engine, Event, PoolingRequest
from tokenmill.errors import RequestError, check_range
from tokenmill.frontend.checks import token_ids
from tokenmill.frontend.streams import BaseService
from tokenmill.models.pooling_config import PoolingConfig
from tokenmill.outputs import PoolingOutput, PoolingRequestOutput
from tokenmill.params import INT_MAX, PoolingParams
from tokenmill.text.limits import check_counted
from tokenmill.text.passages import PassageReader, ReadOptions, Text
from tokenmill.text.prompt import Prompt, check_countable
from tokenmill.text.tokenizer import Tokenizer

Input = str | tuple[str, str] | list[int]
Pooled = PoolingRequestOutput[PoolingOutput]

# The names that models give to their prompts, for each `input_type` that clients send.
_PROMPT_NAMES = {
    **dict.fromkeys(["query", "search_query"], ("query", "search_query")),
    **dict.fromkeys(
        ["document", "passage", "search_document"],
        ("document", "passage", "corpus", "search_document"),
    ),
}
_DEFAULT_OPTIONS = ReadOptions()


@dataclass(frozen=True)
class ClassifierHead:
    """How a classifier's logits are made and read."""

    rows: Callable[[list[int]], range]  # For an input's tokens, the positions that it averages.
    labels: list[str]
    activation: str


@dataclass(frozen=True)
class PreparedPooling:
    """One input's request, whose single event becomes its output."""

    request: PoolingRequest
    truncated: bool

    def take(self, event: Event) -> Pooled:
        if event.pooled is None or (event.finish and event.finish.reason != "stop"):
            cause = event.finish and event.finish.detail
            raise RequestError(cause or "the request was aborted", code="server_error")
        output = PoolingOutput(event.pooled)
        return PoolingRequestOutput(
            self.request.id, output, self.request.prompt, event.metrics, truncated=self.truncated
        )


@dataclass(frozen=True)
class PoolingJob:
    """The requests of one call, and the function that turns their outputs into its results."""

    prepared: list[PreparedPooling]
    results: Callable[[list[Pooled]], list[Pooled]] = list


class PoolingService(BaseService[PoolingRequest, Pooled]):
    """The frontend of an embedder or a classifier, as `Service` is of a generating model."""

    def __init__(
        self,
        engine: Engine[PoolingRequest],
        tokenizer: Tokenizer,
        reader: PassageReader,
        config: PoolingConfig,
        sizes: tuple[int, int],
        project: Callable[[Rows], Rows],
        head: ClassifierHead | None,
        truncate_inputs: bool = False,
    ) -> None:
        """`sizes` are the width of a token's state, and the number of token types.

        `project` turns a pooled state into the embedding, or with a `head` into the logits.
        """
        super().__init__(engine)
        self.tokenizer, self.head, self._reader, self._config = tokenizer, head, reader, config
        self.width, self._types = sizes
        self._project, self._truncate_inputs = project, truncate_inputs

    def tokenize(self, prompt: Prompt) -> list[int]:
        """The prompt's tokens, which may exceed the context."""
        if not isinstance(text := prompt.content, str):
            raise RequestError("this model takes no messages; send a prompt", "messages")
        context = self.engine.limits.context
        check_countable(text, self.tokenizer, context, "prompt")
        options = ReadOptions(prompt.add_special_tokens)
        [passage] = self._reader.read([(text,)], "", INT_MAX, options, "prompt")
        check_counted(len(passage.tokens), context, "prompt")
        return passage.tokens

    def prepare(
        self,
        inputs: Sequence[Input],
        params: PoolingParams,
        priority: int = 0,
        options: ReadOptions = _DEFAULT_OPTIONS,
        *,
        field: str = "input",
    ) -> list[PreparedPooling]:
        """Tokenises and checks. Nothing runs until the replies are streamed."""
        most = self.engine.limits.context
        check_range("priority", priority, -(2**63), 2**63 - 1)
        if (cut := params.truncate_prompt_tokens) is not None:
            options = replace(options, truncate=True)
            if cut != -1:
                check_range("truncate_prompt_tokens", cut, 1, most)
                most = cut
        elif options.truncate is None:
            options = replace(options, truncate=self._truncate_inputs)
        prompt = self._prompt(params.prompt_name, options.input_type)
        reducer = functools.cache(functools.partial(self._reducer, params))

        texts: list[Text] = [
            (one,) if isinstance(one, str) else one for one in inputs if not isinstance(one, list)
        ]
        passages, prepared = iter(self._reader.read(texts, prompt, most, options, field)), []
        for one in inputs:
            if isinstance(one, list):
                passage = self._reader.read_ids(one, most, options, field)
            else:
                passage = next(passages)
            if not passage.tokens:
                raise RequestError(f"{field} must not be empty", field)
            tokens = token_ids(field, passage.tokens, self.engine.limits)
            types = passage.types if self._types > 1 else [0] * len(tokens)
            reduce, rows = reducer(passage.prompt_tokens), self._rows(params, tokens)
            request = PoolingRequest(
                uuid.uuid4().hex, tokens, types, rows, reduce, priority, options.tenant
            )
            prepared.append(PreparedPooling(request, passage.truncated))
        return prepared

    def prepare_scores(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        params: PoolingParams,
        priority: int = 0,
        options: ReadOptions = _DEFAULT_OPTIONS,
    ) -> PoolingJob:
        """A classifier of one label reads each pair. An embedder gives the cosine of the two."""
        if not documents or len(queries) not in (1, len(documents)):
            raise RequestError("give some documents, with one query or one for each", "documents")
        prepare = functools.partial(self.prepare, priority=priority, field="documents")
        each = len(documents) // len(queries)
        if self.head:
            if len(self.head.labels) != 1:
                raise RequestError("scoring needs a classifier of one label; use classify", "model")
            pairs = list(zip(list(queries) * each, documents, strict=True))
            return PoolingJob(prepare(pairs, replace(params, task="classify"), options=options))

        def embedded(texts: Sequence[str], kind: str, limit: int) -> list[PreparedPooling]:
            own = replace(options, input_type=kind, max_text_tokens=(limit, 0))
            return prepare(texts, replace(params, task="embed", normalize=True), options=own)

        def cosines(outputs: list[Pooled]) -> list[Pooled]:
            return list(map(_cosine, outputs[: len(queries)] * each, outputs[len(queries) :]))

        query_limit, document_limit = options.max_text_tokens
        prepared = embedded(queries, "query", query_limit)
        return PoolingJob(prepared + embedded(documents, "document", document_limit), cosines)

    def _prompt(self, name: str | None, input_type: str | None) -> str:
        prompts = self._config.prompts
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            raise RequestError(f"prompt_name is not among the model's: {known}", "prompt_name")
        if input_type and not name:
            name = next(filter(prompts.get, _PROMPT_NAMES.get(input_type, [input_type])), None)
        return prompts.get(name or self._config.default_prompt or "", "")

    def _rows(self, params: PoolingParams, tokens: list[int]) -> range:
        if params.task == "token_embed":
            return range(len(tokens))
        return self.head.rows(tokens) if self.head else self._config.rows(len(tokens))

    def _reducer(self, params: PoolingParams, prompt_tokens: int) -> Callable[[Rows], Rows]:
        head, config, project = self.head, self._config, self._project
        tasks = ("classify", "token_embed") if head else ("embed", "token_embed")
        if (task := params.task or tasks[0]) not in tasks:
            raise RequestError(f"this model cannot {task}; its task is {tasks[0]}", "model")
        if head and task == "classify":
            if params.dimensions is not None:
                raise RequestError("dimensions is only for embeddings", "dimensions")
            activate = _ACTIVATIONS[
                "identity" if params.use_activation is False else head.activation
            ]
            return lambda states: activate(project(numerics.mean(states, 0).astype(np.float32)))

        width = config.width if task == "embed" else self.width
        size = config.dimensions if params.dimensions is None else params.dimensions
        if params.dimensions is not None:
            check_range("dimensions", size, 1, width)
        normalise = params.use_activation if params.normalize is None else params.normalize
        if normalise is None:
            normalise = config.normalises or bool(size)
        finish = _unit if normalise else np.copy
        if task == "embed":
            return lambda states: finish(project(config.pool(states, prompt_tokens))[:size])
        return lambda states: finish(states[:, :size])


def _unit(x: Rows) -> Rows:
    lengths = np.sqrt(numerics.total(np.square(x))[..., None])
    return np.asarray(x / lengths.clip(1e-12), np.float32)


def _softmax(x: Rows) -> Rows:
    weights = numerics.exp(x - x.max())
    return (weights / numerics.total(weights)).astype(np.float32)


_ACTIVATIONS: dict[str, Callable[[Rows], Rows]] = {
    "identity": lambda x: x,
    "sigmoid": lambda x: numerics.sigmoid(x).astype(np.float32),
    "softmax": _softmax,
}


def _cosine(query: Pooled, document: Pooled) -> Pooled:
    cosine = numerics.total(query.outputs.data * document.outputs.data)
    score = PoolingOutput(np.array([cosine], np.float32))
    tokens = query.prompt_token_ids + document.prompt_token_ids
    truncated = query.truncated or document.truncated
    return replace(document, outputs=score, prompt_token_ids=tokens, truncated=truncated)
