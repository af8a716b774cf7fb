"""BERT and its post-norm relatives: RoBERTa, XLM-RoBERTa, DistilBERT and MPNet."""

from dataclasses import dataclass, replace

from tokenmill.backends.layers import Matrix, Norm, RelativeBias
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.classifier import Classifier, label_matrix
from tokenmill.models.config import Config
from tokenmill.models.decoder import Layer, SelfAttention
from tokenmill.models.encoder_layers import encoder_layers, layer_norm
from tokenmill.models.projection import Dense
from tokenmill.models.t5 import distance_buckets

_PARTS = (
    *("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT_PARTS = (
    *(f"attention.{part}_lin" for part in ("q", "k", "v", "out")),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
_DISTILBERT_NAMES = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers",
    "hidden_act": "activation",
}
_MPNET_PARTS = *(f"attention.attn.{x}" for x in "qkvo"), "attention.LayerNorm", *_PARTS[5:]


@dataclass(frozen=True)
class Bert:
    """A post-norm text encoder."""

    embedding: Matrix
    norm: Norm
    layers: list[tuple[Layer, Norm]]
    context: int
    types: Matrix | None = None
    positions: Matrix | None = None  # Its last rows are those of the context.

    def forward(self, ops: Ops) -> Value:
        x = ops.embed(self.embedding)
        if self.types:
            x = ops.embed(self.types, "type", residual=x)
        if self.positions:
            first = self.positions.outputs - self.context
            x = ops.embed(self.positions, "position", offset=first, residual=x)
        x = ops.norm(x, self.norm)
        for layer, norm in self.layers:
            x = ops.norm(layer.forward(ops, x, x), norm)
        return x


def bert(config: Config) -> tuple[Bert, Classifier]:
    model = _encoder(config, "encoder.layer", _PARTS)
    return replace(model, types=type_table(config)), pooled(config, "pooler.dense", "classifier")


def roberta(config: Config) -> tuple[Bert, Classifier]:
    """Its positions start after the padding token's id."""
    model, _ = bert(config)
    padding = config.size("pad_token_id", 1, least=0, most=model.context - 3)
    classifier = pooled(config, "classifier.dense", "classifier.out_proj")
    return replace(model, context=model.context - padding - 1), classifier


def distilbert(config: Config) -> tuple[Bert, Classifier]:
    usual = {ours: config.get(own, config.get(ours)) for ours, own in _DISTILBERT_NAMES.items()}
    config = config.with_values(**usual)
    model = _encoder(config, "transformer.layer", _DISTILBERT_PARTS)
    return model, pooled(config, "pre_classifier", "classifier", "relu")


def mpnet(config: Config) -> tuple[Bert, Classifier]:
    """Its positions start at 2, and all layers share one table of relative biases."""
    config.size("max_position_embeddings", least=3)
    model = _encoder(config, "encoder.layer", _MPNET_PARTS)
    bias = RelativeBias(
        "encoder.relative_attention_bias.weight",
        config.size("relative_attention_num_buckets", 32, least=32),
        distance_buckets(32, 128, causal=False),
    )
    layers = [
        (layer.changed(bias=bias) if isinstance(layer, SelfAttention) else layer, norm)
        for layer, norm in model.layers
    ]
    classifier = pooled(config, "classifier.dense", "classifier.out_proj")
    return replace(model, layers=layers, context=model.context - 2), classifier


def table(config: Config, name: str, rows: int) -> Matrix:
    return Matrix(f"embeddings.{name}_embeddings", rows, config.size("hidden_size"))


def type_table(config: Config) -> Matrix:
    return table(config, "token_type", config.size("type_vocab_size", 2))


def pooled(config: Config, first: str, last: str, activation: str = "tanh") -> Classifier:
    """Two matrices on the first token's state."""
    hidden = config.size("hidden_size")
    inner = Dense(Matrix(first, hidden, hidden, bias=True), activation)
    return Classifier((inner, Dense(label_matrix(config, last, hidden))))


def _encoder(config: Config, prefix: str, parts: tuple[str, ...]) -> Bert:
    config = config.with_defaults(layer_norm_eps=1e-12)
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    context = config.size("max_position_embeddings")
    return Bert(
        embedding=table(config, "word", config.size("vocab_size")),
        norm=layer_norm(config, "embeddings.LayerNorm"),
        layers=encoder_layers(config, prefix, parts),
        context=context,
        positions=table(config, "position", context),
    )
