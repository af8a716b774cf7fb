"""A classifier's head, and what its config says of the labels."""

from dataclasses import dataclass
from typing import Literal

from tokenmill.backends.layers import Matrix
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Decoder
from tokenmill.models.projection import Dense, TokenScore


@dataclass(frozen=True)
class Classifier:
    """The layers that turn one pooled state into a logit for each label."""

    layers: tuple[Dense | TokenScore, ...]
    pooling: Literal["first", "mean", "last"] = "first"
    padding: int | None = None  # As in transformers, this token does not count as the last.

    @property
    def labels(self) -> int:
        return self.layers[-1].outputs

    def rows(self, tokens: list[int]) -> range:
        """The positions whose mean state it reads."""
        if self.pooling != "last":
            return range(len(tokens) if self.pooling == "mean" else 1)
        last = next((at for at in reversed(range(len(tokens))) if tokens[at] != self.padding), 0)
        return range(last, last + 1)


def classifies(config: Config) -> bool:
    names = map(str, config.items("architectures"))
    return any(name.endswith("ForSequenceClassification") for name in names)


def label_matrix(config: Config, name: str, inputs: int, bias: bool = True) -> Matrix:
    """A classifier's last."""
    labels = len(config.part("id2label").values) or config.size("num_labels", 2)
    return Matrix(name, labels, inputs, bias)


def decoder_classifier(config: Config, model: Decoder) -> Classifier:
    """That of a decoder saved `ForSequenceClassification`."""
    score = label_matrix(config, "score", model.embedding.inputs, bias=False)
    if config.get("scores_yes_and_no"):  # A GGUF reranker keeps those two rows of its head.
        return Classifier((TokenScore(Matrix("score", 2, score.inputs), (0, 1)),), "last")
    padding = config.part("text_config").get("pad_token_id", config.get("pad_token_id"))
    return Classifier((Dense(score),), "last", padding)


def token_classifier(model: Decoder, ids: tuple[int, ...]) -> Classifier:
    """Scores by how much likelier the first of `ids` is to come next than any second."""
    assert model.head
    if max(ids) >= model.head.outputs:
        raise unsupported(f"the score of the token {max(ids)}, which is outside the vocabulary")
    return Classifier((TokenScore(model.head, ids, model.logit_scale, model.logit_cap),), "last")


def read_labels(config: Config, count: int) -> list[str]:
    names = config.part("id2label")
    return [str(names.get(str(index), f"LABEL_{index}")) for index in range(count)]


def read_activation(config: Config, count: int, stated: object) -> str:
    """identity, sigmoid or softmax. A cross-encoder may state one, in any of three places."""
    stated = stated or config.part("sentence_transformers").get("activation_fn")
    if stated := stated or config.get("sbert_ce_default_activation_function"):
        name = str(stated).rpartition(".")[2].lower()
        if name not in ("identity", "sigmoid", "softmax"):
            raise unsupported(f"the activation {stated}")
        return name
    independent = count == 1 or config.get("problem_type") == "multi_label_classification"
    return "sigmoid" if independent else "softmax"
