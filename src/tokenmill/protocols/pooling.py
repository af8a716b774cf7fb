"""The routes of embedders and classifiers, in OpenAI's, vLLM's and Cohere's shapes."""

import base64
import time
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field, NonNegativeInt, StrictInt, field_validator

from tokenmill.errors import RequestError
from tokenmill.outputs import PoolingOutput, PoolingRequestOutput
from tokenmill.params import PoolingParams
from tokenmill.protocols.fields import Body, Json, as_text
from tokenmill.text.passages import ReadOptions

MAX_INPUTS = 2048
_MAX_REPEATED = 8_000_000  # Characters of one query, times its documents.

Results = Sequence[PoolingRequestOutput[PoolingOutput]]


class PoolerBody(Body):
    """A request to an embedder or a classifier, which also writes its own reply."""

    # The kinds of model that answer it. If it names none, it goes to one of the first kind.
    tasks: ClassVar[tuple[str, ...]]
    id_prefix: ClassVar[str]
    # For a request that does not say. Cohere's and Ollama's routes cut long inputs.
    default_truncate: ClassVar[bool | None] = None

    priority: int = 0
    truncate_prompt_tokens: StrictInt | None = None
    # Cohere and NVIDIA name the end that is cut; TEI, Ollama, Jina and Voyage send a boolean.
    truncate: bool | Literal["none", "start", "end", "left", "right"] | None = Field(
        None, validation_alias=AliasChoices("truncate", "truncation")
    )
    truncation_side: Literal["left", "right"] = Field(
        "right", validation_alias=AliasChoices("truncation_side", "truncation_direction")
    )
    use_activation: bool | None = None
    prompt_name: str | None = None

    @field_validator("truncate", "truncation_side", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    def read_options(self) -> ReadOptions:
        truncate = self.default_truncate if self.truncate is None else self.truncate
        return ReadOptions(
            truncate=None if truncate is None else truncate not in (False, "none"),
            keep_end=truncate in ("start", "left") or self.truncation_side == "left",
        )

    def params(self) -> PoolingParams:
        return PoolingParams(**self.model_dump(include=set(PoolingParams.__dataclass_fields__)))

    @abstractmethod
    def entries(self, results: Results, labels: Sequence[str]) -> Json: ...

    def reply(self, model: str, results: Results, labels: Sequence[str]) -> Json:
        tokens = sum(len(result.prompt_token_ids) for result in results)
        reply: Json = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        if cut := [index for index, result in enumerate(results) if result.truncated]:
            warning = f"{len(cut)} of {len(results)} inputs were truncated"
            billed = {"input_tokens": tokens}  # Cohere's client fails on a `meta` without it.
            reply["meta"] = {"warnings": [warning], "truncated": cut, "billed_units": billed}
        return reply | self.entries(results, labels)


class InputsBody(PoolerBody):
    input: Any
    input_type: str | None = None
    add_special_tokens: bool = True

    def read_options(self) -> ReadOptions:
        options = replace(super().read_options(), input_type=self.input_type)
        return replace(options, add_special_tokens=self.add_special_tokens)

    def inputs(self) -> list[str | list[int]]:
        given = self.input
        flat = isinstance(given, list) and given and not isinstance(given[0], str | list)
        inputs = _counted(given if isinstance(given, list) and not flat else [given], "input")
        if not all(isinstance(one, str | list) for one in inputs):
            raise RequestError("input must be text, token ids, or a list of either", "input")
        return inputs


class PoolingBody(InputsBody):
    tasks: ClassVar[tuple[str, ...]] = "embed", "classify"
    id_prefix = "pool"
    names: ClassVar[tuple[str, str]] = "pooling", "data"  # Of an entry's kind, and of its array.

    task: Literal["embed", "classify", "token_embed"] | None = None
    dimensions: StrictInt | None = Field(
        None, validation_alias=AliasChoices("dimensions", "output_dimension")
    )
    normalize: bool | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float"] = Field(
        "float32", validation_alias=AliasChoices("embed_dtype", "output_dtype")
    )
    endianness: Literal["little", "native"] = "little"

    def entries(self, results: Results, labels: Sequence[str]) -> Json:
        (kind, name), written = self.names, _written(results, self.encoding_format)
        return {"data": [{"index": i, "object": kind, name: one} for i, one in enumerate(written)]}


class EmbeddingsBody(PoolingBody):
    tasks = ("embed",)
    id_prefix = "embd"
    names = "embedding", "embedding"

    task: Literal["embed"] = "embed"

    def read_options(self) -> ReadOptions:
        """To OpenAI's clients, token ids are those of OpenAI's tokenizer."""
        return replace(super().read_options(), own_ids_only=self.add_special_tokens)


class EmbedBody(EmbeddingsBody):
    """Cohere's /v2/embed."""

    default_truncate = True

    input: Any = Field(None, validation_alias=AliasChoices("texts", "inputs"))
    images: list[Any] = []
    embedding_types: list[Literal["float", "base64"]] = []
    max_tokens: NonNegativeInt = 0

    def read_options(self) -> ReadOptions:
        return replace(super().read_options(), max_text_tokens=(self.max_tokens, 0))

    def inputs(self) -> list[str | list[int]]:
        if self.images:
            raise RequestError("images are not supported; send texts", "images")
        each = self.input if isinstance(self.input, list) else [self.input]
        return list(_texts(list(map(_content_text, each)), "texts"))

    def entries(self, results: Results, labels: Sequence[str]) -> Json:
        by_type = {kind: _written(results, kind) for kind in {*self.embedding_types} or ["float"]}
        return {
            "response_type": "embeddings_by_type",
            "embeddings": by_type,
            "texts": self.inputs(),
        }


class EmbedV1Body(EmbedBody):
    """Cohere's /v1/embed, which gives a plain list unless it is asked for types."""

    def entries(self, results: Results, labels: Sequence[str]) -> Json:
        reply = super().entries(results, labels)
        if not self.embedding_types:
            reply["response_type"] = "embeddings_floats"
            reply["embeddings"] = reply["embeddings"]["float"]
        return reply


class ClassifyBody(InputsBody):
    tasks = ("classify",)
    id_prefix = "classify"

    task: Literal["classify"] = "classify"

    def entries(self, results: Results, labels: Sequence[str]) -> Json:
        entries = []
        for index, result in enumerate(results):
            probs = result.outputs.data
            entry = {"index": index, "label": labels[int(probs.argmax())]}
            entries.append(entry | {"probs": probs.tolist(), "num_classes": len(probs)})
        return {"data": entries}


class ScoreBody(PoolerBody):
    tasks = "classify", "embed"
    id_prefix = "score"

    queries: Any = Field(validation_alias=AliasChoices("queries", "text_1", "data_1", "query"))
    documents: Any = Field(validation_alias=AliasChoices("documents", "text_2", "data_2", "items"))
    max_tokens_per_query: NonNegativeInt = 0
    max_tokens_per_doc: NonNegativeInt = 0
    rank_fields: list[str] = Field(["text"], max_length=100)  # Of a document that is an object.
    instruction: str | None = Field(None, max_length=10_000)

    def read_options(self) -> ReadOptions:
        limits = self.max_tokens_per_query, self.max_tokens_per_doc
        return replace(super().read_options(), max_text_tokens=limits, instruction=self.instruction)

    def texts(self) -> tuple[list[str], list[str]]:
        queries = _texts(self.queries, "queries")
        documents = _texts(self.documents, "documents", self.rank_fields or ["text"])
        if len(queries) == 1 and len(queries[0]) * len(documents) > _MAX_REPEATED:
            message = f"the query's characters times the documents may be {_MAX_REPEATED:,}"
            raise RequestError(message, "documents")
        return queries, documents

    def entries(self, results: Results, labels: Sequence[str]) -> Json:
        scores = enumerate(result.outputs.data.item() for result in results)
        return {"data": [{"index": i, "object": "score", "score": score} for i, score in scores]}


class RerankBody(ScoreBody):
    id_prefix = "rerank"
    default_truncate = True

    queries: str = Field(validation_alias="query")
    top_n: NonNegativeInt = 0
    return_documents: bool = True

    def entries(self, results: Results, labels: Sequence[str]) -> Json:
        given = self.documents if isinstance(self.documents, list) else [self.documents]
        entries: list[Json] = []
        for index, (result, document) in enumerate(zip(results, given, strict=True)):
            entry: Json = {"index": index, "relevance_score": result.outputs.data.item()}
            if self.return_documents:
                entry["document"] = document if isinstance(document, dict) else {"text": document}
            entries.append(entry | ({"truncated": True} if result.truncated else {}))
        entries.sort(key=lambda entry: -entry["relevance_score"])
        return {"results": entries[: self.top_n or None]}


def _written(results: Results, format: str) -> list[Any]:
    arrays = (result.outputs.data for result in results)
    if format == "base64":
        return [base64.b64encode(array.astype("<f4").tobytes()).decode() for array in arrays]
    return [array.tolist() for array in arrays]


def _content_text(one: Any) -> Any:
    """One of Cohere's `inputs` is a list of parts."""
    match one:
        case {"content": list(parts)}:
            if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
                raise RequestError("inputs may have only parts of type text", "inputs")
            return as_text(parts)
    return one


def _counted(inputs: list[Any], field: str) -> list[Any]:
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise RequestError(f"{field} must have from 1 to {MAX_INPUTS:,} entries", field)
    return inputs


def _texts(given: Any, field: str, keys: Sequence[str] = ("text",)) -> list[str]:
    """Of an object, the text is the values of these keys."""

    def text(one: Any) -> str:
        if isinstance(one, dict) and (found := [key for key in keys if one.get(key) is not None]):
            return as_text([one[key] for key in dict.fromkeys(found)])
        if not isinstance(one, str):
            raise RequestError(f"{field} must be texts, or objects with {' or '.join(keys)}", field)
        return one

    return list(map(text, _counted(given if isinstance(given, list) else [given], field)))


ROUTES: dict[str, type[PoolerBody]] = {
    "/v1/embeddings": EmbeddingsBody,
    "/v1/embed": EmbedV1Body,
    "/v2/embed": EmbedBody,
    "/pooling": PoolingBody,
    "/classify": ClassifyBody,
    **dict.fromkeys(["/score", "/v1/score"], ScoreBody),
    **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], RerankBody),
}
