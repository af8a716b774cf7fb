"""BERT, RoBERTa and XLM-RoBERTa."""

from dataclasses import dataclass

from tokenmill.backends.layers import Matrix, Norm
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.block import encoder_layers, layer_norm
from tokenmill.models.config import Config
from tokenmill.models.decoder import Layer

_PARTS = (
    *("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)


@dataclass(frozen=True)
class Bert:
    """A post-norm text encoder, with the head of a classifier if it is one."""

    embedding: Matrix
    types: Matrix
    positions: Matrix
    first_position: int
    norm: Norm
    layers: list[tuple[Layer, Norm]]
    classifier: tuple[Matrix, ...]  # On the first token's state, with a tanh between the two.

    @property
    def context(self) -> int:
        return self.positions.outputs - self.first_position

    def forward(self, ops: Ops) -> Value:
        x = ops.embed(self.types, "type", residual=ops.embed(self.embedding))
        x = ops.embed(self.positions, "position", offset=self.first_position, residual=x)
        x = ops.norm(x, self.norm)
        for layer, norm in self.layers:
            x = ops.norm(layer.forward(ops, x, x), norm)
        return x


def bert(config: Config) -> Bert:
    return _encoder(config, 0, "pooler.dense", "classifier")


def roberta(config: Config) -> Bert:
    """Its positions start after the padding token's id."""
    most = config.size("max_position_embeddings") - 3
    padding = config.size("pad_token_id", 1, least=0, most=most)
    return _encoder(config, padding + 1, "classifier.dense", "classifier.out_proj")


def _encoder(config: Config, first_position: int, pooler: str, classifier: str) -> Bert:
    config = config.with_defaults(layer_norm_eps=1e-12, type_vocab_size=2)
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    hidden, labels = config.size("hidden_size"), len(config.part("id2label").values) or 2
    head = Matrix(pooler, hidden, hidden, bias=True), Matrix(classifier, labels, hidden, bias=True)
    classifies = any(str(name).endswith("Classification") for name in config.items("architectures"))

    def table(name: str, size: str) -> Matrix:
        return Matrix(f"embeddings.{name}_embeddings", config.size(size), hidden)

    return Bert(
        embedding=table("word", "vocab_size"),
        types=table("token_type", "type_vocab_size"),
        positions=table("position", "max_position_embeddings"),
        first_position=first_position,
        norm=layer_norm(config, "embeddings.LayerNorm"),
        layers=encoder_layers(config, "encoder.layer", _PARTS),
        classifier=head if classifies else (),
    )
