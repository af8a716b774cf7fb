"""An embedder or a classifier, as the Python API and the server use it."""

import functools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.backends.contract import Rows
from tokenmill.engine.interface import Engine, Event, PoolingRequest
from tokenmill.errors import RequestError, check_range
from tokenmill.frontend.checks import token_ids
from tokenmill.frontend.streams import Streams
from tokenmill.models.recipe import Recipe
from tokenmill.outputs import PoolingOutput, PoolingRequestOutput
from tokenmill.params import INT_MAX, PoolingParams
from tokenmill.text.passages import Passage, PassageReader, Text, too_long
from tokenmill.text.prompt import Prompt
from tokenmill.text.tokenizer import Tokenizer

Input = str | tuple[str, str] | list[int]
Pooled = PoolingRequestOutput[PoolingOutput]

_DOCUMENT_PROMPTS = "document", "passage", "corpus"


@dataclass(frozen=True)
class Head:
    """A classifier's."""

    logits: Callable[[Rows], Rows]
    labels: list[str]
    activation: str


@dataclass(frozen=True)
class PoolingReply:
    request: PoolingRequest

    def take(self, event: Event) -> Pooled:
        if event.pooled is None or (event.finish and event.finish.reason != "stop"):
            cause = event.finish and event.finish.detail
            raise RequestError(cause or "the request was aborted", code="server_error")
        output = PoolingOutput(event.pooled)
        return PoolingRequestOutput(self.request.id, output, self.request.prompt, event.metrics)


@dataclass(frozen=True)
class Work:
    """What to stream, and how its outputs, in order, become the results."""

    replies: list[PoolingReply]
    results: Callable[[list[Pooled]], list[Pooled]] = list


class PoolingService(Streams[PoolingRequest, Pooled]):
    def __init__(
        self,
        engine: Engine[PoolingRequest],
        tokenizer: Tokenizer,
        reader: PassageReader,
        recipe: Recipe,
        sizes: tuple[int, int],
        head: Head | None,
    ) -> None:
        """`sizes` are the width of a token's state, and the number of token types."""
        super().__init__(engine)
        self.tokenizer, self.head, self._reader, self._recipe = tokenizer, head, reader, recipe
        self._width, self._types = sizes

    def tokenize(self, prompt: Prompt) -> list[int]:
        """However long it is."""
        if not isinstance(text := prompt.content, str):
            raise RequestError("this model takes no messages; send a prompt", "messages")
        return self._reader.read([(text,)], prompt.add_special_tokens, INT_MAX, False, "prompt")[
            0
        ].tokens

    def prepare(
        self,
        inputs: Sequence[Input],
        params: PoolingParams,
        *,
        priority: int = 0,
        special: bool = True,
        field: str = "input",
    ) -> list[PoolingReply]:
        """Tokenises and checks. Nothing runs until the replies are streamed."""
        context = self.engine.limits.context
        check_range("priority", priority, -(2**63), 2**63 - 1)
        if (cut := params.truncate_prompt_tokens) not in (None, -1):
            check_range("truncate_prompt_tokens", cut, 1, context)
        most = context if cut in (None, -1) else int(cut or 0)
        prompt = self._prompt(params.prompt_name)
        reduce = self._reducer(params, self._reader.prompt_tokens(prompt, special))

        texts: list[Text] = [
            (prompt + one,) if isinstance(one, str) else (prompt + one[0], one[1])
            for one in inputs
            if not isinstance(one, list)
        ]
        read, replies = iter(self._reader.read(texts, special, most, bool(cut), field)), []
        for one in inputs:
            ids = one[: most if cut else None] if isinstance(one, list) else None
            tokens, types = next(read) if ids is None else Passage(ids, [0] * len(ids))
            if not tokens:
                raise RequestError(f"{field} must not be empty", field)
            if len(tokens) > most:
                raise too_long(field, f"{len(tokens)} tokens", context)
            tokens = token_ids(field, tokens, self.engine.limits)
            types = types if self._types > 1 else [0] * len(types)
            replies.append(
                PoolingReply(PoolingRequest(uuid.uuid4().hex, tokens, types, reduce, priority))
            )
        return replies

    def prepare_scores(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        params: PoolingParams,
        priority: int = 0,
    ) -> Work:
        """A classifier of one label reads each pair. An embedder gives the cosine of the two."""
        if not documents or len(queries) not in (1, len(documents)):
            raise RequestError("give some documents, with one query or one for each", "documents")
        prepare = functools.partial(self.prepare, priority=priority, field="documents")
        each = len(documents) // len(queries)
        if self.head:
            if len(self.head.labels) != 1:
                raise RequestError("scoring needs a classifier of one label; use classify", "model")
            pairs = list(zip(list(queries) * each, documents, strict=True))
            return Work(prepare(pairs, replace(params, task="classify")))

        def embedded(texts: Sequence[str], names: Sequence[str]) -> list[PoolingReply]:
            name = params.prompt_name or next(filter(self._recipe.prompts.get, names), None)
            return prepare(texts, replace(params, task="embed", normalize=True, prompt_name=name))

        def cosines(outputs: list[Pooled]) -> list[Pooled]:
            return list(map(_cosine, outputs[: len(queries)] * each, outputs[len(queries) :]))

        return Work(embedded(queries, ["query"]) + embedded(documents, _DOCUMENT_PROMPTS), cosines)

    def _prompt(self, name: str | None) -> str:
        prompts = self._recipe.prompts
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            raise RequestError(f"prompt_name is not among the model's: {known}", "prompt_name")
        return prompts.get(name or self._recipe.default_prompt or "", "")

    def _reducer(self, params: PoolingParams, prompt_tokens: int) -> Callable[[Rows], Rows]:
        head, recipe = self.head, self._recipe
        tasks = ("classify", "token_embed") if head else ("embed", "token_embed")
        if (task := params.task or tasks[0]) not in tasks:
            raise RequestError(f"this model cannot {task}; its task is {tasks[0]}", "model")
        if head and task == "classify":
            if params.dimensions is not None:
                raise RequestError("dimensions is only for embeddings", "dimensions")
            activation = _ACTIVATIONS[
                "identity" if params.use_activation is False else head.activation
            ]
            return lambda states: activation(head.logits(states))

        width = self._width * (len(recipe.modes) if task == "embed" else 1)
        size = recipe.dimensions if params.dimensions is None else params.dimensions
        if params.dimensions is not None:
            check_range("dimensions", size, 1, width)
        asked = params.use_activation if params.normalize is None else params.normalize
        finish = _unit if (recipe.normalises or size if asked is None else asked) else np.copy
        if task == "embed":
            return lambda states: finish(recipe.pool(states, prompt_tokens)[:size])
        return lambda states: finish(states[:, :size])


def _unit(x: Rows) -> Rows:
    return np.asarray(x / np.sqrt(np.square(x).sum(-1, keepdims=True)).clip(1e-12))


def _softmax(x: Rows) -> Rows:
    weights = np.exp(x - x.max())
    return np.asarray(weights / weights.sum())


_ACTIVATIONS: dict[str, Callable[[Rows], Rows]] = {
    "identity": lambda x: x,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "softmax": _softmax,
}


def _cosine(query: Pooled, document: Pooled) -> Pooled:
    score = PoolingOutput((query.outputs.data * document.outputs.data).sum(keepdims=True))
    tokens = query.prompt_token_ids + document.prompt_token_ids
    return replace(document, outputs=score, prompt_token_ids=tokens)
