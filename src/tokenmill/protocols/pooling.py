"""/v1/embeddings, /pooling, /classify, /score and /v1/rerank, in OpenAI's and vLLM's shapes."""

import base64
import time
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field, NonNegativeInt, StrictInt

from tokenmill.errors import RequestError
from tokenmill.outputs import PoolingOutput, PoolingRequestOutput
from tokenmill.params import PoolingParams
from tokenmill.protocols.fields import Body, Json

MAX_INPUTS = 2048
_MAX_REPEATED = 8_000_000  # Characters of one query, times its documents.

Results = Sequence[PoolingRequestOutput[PoolingOutput]]


class PoolerBody(Body):
    # The kinds of model that answer it. If it names none, it goes to one of the first kind.
    tasks: ClassVar[tuple[str, ...]]
    id_prefix: ClassVar[str]

    priority: int = 0
    truncate_prompt_tokens: StrictInt | None = None
    truncation_side: Literal["right"] = "right"
    use_activation: bool | None = None
    prompt_name: str | None = None

    def params(self) -> PoolingParams:
        return PoolingParams(**self.model_dump(include=set(PoolingParams.__dataclass_fields__)))

    @abstractmethod
    def entries(self, results: Results, labels: Sequence[str]) -> Json: ...

    def reply(self, model: str, results: Results, labels: Sequence[str]) -> Json:
        tokens = sum(len(result.prompt_token_ids) for result in results)
        return {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        } | self.entries(results, labels)


class InputsBody(PoolerBody):
    input: Any
    add_special_tokens: bool = True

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
    dimensions: StrictInt | None = None
    normalize: bool | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["little", "native"] = "little"

    def entries(self, results: Results, labels: Sequence[str]) -> Json:
        (kind, name), arrays = self.names, (result.outputs.data for result in results)
        written = (
            base64.b64encode(array.astype("<f4").tobytes()).decode()
            if self.encoding_format == "base64"
            else array.tolist()
            for array in arrays
        )
        return {"data": [{"index": i, "object": kind, name: one} for i, one in enumerate(written)]}


class EmbeddingsBody(PoolingBody):
    tasks = ("embed",)
    id_prefix = "embd"
    names = "embedding", "embedding"

    task: Literal["embed"] = "embed"


class ClassifyBody(InputsBody):
    tasks = ("classify",)
    id_prefix = "classify"

    task: Literal["classify"] = "classify"

    def entries(self, results: Results, labels: Sequence[str]) -> Json:
        arrays = enumerate(result.outputs.data for result in results)
        return {
            "data": [
                {
                    "index": i,
                    "label": labels[int(p.argmax())],
                    "probs": p.tolist(),
                    "num_classes": len(p),
                }
                for i, p in arrays
            ]
        }


class ScoreBody(PoolerBody):
    tasks = "classify", "embed"
    id_prefix = "score"

    queries: Any = Field(validation_alias=AliasChoices("queries", "text_1", "data_1", "query"))
    documents: Any = Field(validation_alias=AliasChoices("documents", "text_2", "data_2", "items"))

    def texts(self) -> tuple[list[str], list[str]]:
        queries, documents = _texts(self.queries, "queries"), _texts(self.documents, "documents")
        if len(queries) == 1 and len(queries[0]) * len(documents) > _MAX_REPEATED:
            message = f"the query's characters times the documents may be {_MAX_REPEATED:,}"
            raise RequestError(message, "documents")
        return queries, documents

    def entries(self, results: Results, labels: Sequence[str]) -> Json:
        scores = enumerate(result.outputs.data.item() for result in results)
        return {"data": [{"index": i, "object": "score", "score": score} for i, score in scores]}


class RerankBody(ScoreBody):
    id_prefix = "rerank"

    queries: str = Field(validation_alias="query")
    top_n: NonNegativeInt = 0
    return_documents: bool = True

    def entries(self, results: Results, labels: Sequence[str]) -> Json:
        scores, texts = [result.outputs.data.item() for result in results], self.texts()[1]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        return {
            "results": [
                {"index": i, "relevance_score": scores[i]}
                | ({"document": {"text": texts[i]}} if self.return_documents else {})
                for i in best
            ]
        }


def _counted(inputs: list[Any], field: str) -> list[Any]:
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise RequestError(f"{field} must have from 1 to {MAX_INPUTS:,} entries", field)
    return inputs


def _texts(given: Any, field: str) -> list[str]:
    each = _counted(given if isinstance(given, list) else [given], field)
    texts: list[Any] = [one.get("text") if isinstance(one, dict) else one for one in each]
    if not all(isinstance(text, str) for text in texts):
        raise RequestError(f"{field} must be text, or a list of texts", field)
    return texts


ROUTES: dict[str, type[PoolerBody]] = {
    "/v1/embeddings": EmbeddingsBody,
    "/pooling": PoolingBody,
    "/classify": ClassifyBody,
    **dict.fromkeys(["/score", "/v1/score"], ScoreBody),
    **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], RerankBody),
}
