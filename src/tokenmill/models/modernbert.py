"""ModernBERT: pre-norm, with a gated MLP, and local and global layers with a rotary each."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from tokenmill.backends.layers import Matrix, Norm, Rotary
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.classifier import Classifier, label_matrix
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Branch, Mlp, SelfAttention
from tokenmill.models.encoder_layers import GATES, full_attention
from tokenmill.models.parts import FULL, SLIDING
from tokenmill.models.projection import ACTIVATIONS, Dense
from tokenmill.models.rope import read_rope

_POOLINGS: Mapping[str, Literal["first", "mean"]] = {"cls": "first", "mean": "mean"}


@dataclass(frozen=True)
class ModernBert:
    embedding: Matrix
    first_norm: Norm
    branches: list[Branch]
    last_norm: Norm
    context: int

    def forward(self, ops: Ops) -> Value:
        x = ops.norm(ops.embed(self.embedding), self.first_norm)
        for branch in self.branches:
            x = branch.forward(ops, x)
        return ops.norm(x, self.last_norm)


def modernbert(config: Config) -> tuple[ModernBert, Classifier]:
    vocabulary, hidden = config.size("vocab_size"), config.size("hidden_size")
    model = ModernBert(
        Matrix("model.embeddings.tok_embeddings", vocabulary, hidden),
        _norm(config, "model.embeddings.norm"),
        _branches(config),
        _norm(config, "model.final_norm"),
        config.size("max_position_embeddings", 8192),
    )
    return model, _classifier(config)


def _branches(config: Config) -> list[Branch]:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    op, window = full_attention(config), config.size("local_attention", 128) // 2 + 1
    full = _rotary(config, FULL, config.get("global_rope_theta", 160_000), op.head_dim)
    local = _rotary(config, SLIDING, config.get("local_rope_theta", 10_000), op.head_dim)
    ops = {FULL: replace(op, rotary=full), SLIDING: replace(op, rotary=local, window=window)}
    attention_bias, mlp_bias = bool(config.get("attention_bias")), bool(config.get("mlp_bias"))

    branches = list[Branch]()
    for index, kind in enumerate(_layer_types(config)):
        name = f"model.layers.{index}"
        attention = SelfAttention(
            (Matrix(f"{name}.attn.Wqkv", 3 * hidden, hidden, attention_bias),),
            ops[kind],
            Matrix(f"{name}.attn.Wo", hidden, hidden, attention_bias),
        )
        mlp = Mlp(
            (Matrix(f"{name}.mlp.Wi", 2 * inner, hidden, mlp_bias),),
            config.choice("hidden_activation", "gelu", GATES),
            Matrix(f"{name}.mlp.Wo", hidden, inner, mlp_bias),
        )
        first = _norm(config, f"{name}.attn_norm") if index else None
        branches += Branch(first, attention), Branch(_norm(config, f"{name}.mlp_norm"), mlp)
    return branches


def _layer_types(config: Config) -> list[str]:
    count = config.size("num_hidden_layers", most=1024)
    period = config.size("global_attn_every_n_layers", 3)
    kinds = config.items("layer_types") or [SLIDING if n % period else FULL for n in range(count)]
    if len(kinds) != count or any(kind not in (FULL, SLIDING) for kind in kinds):
        raise unsupported(f"layer_types other than {FULL} or {SLIDING} for each layer")
    return kinds


def _rotary(config: Config, kind: str, theta: object, head_dim: int) -> Rotary:
    parameters = config.part("rope_parameters").part(kind).values
    own = {
        "rope_parameters": parameters | config.part("rope_scaling").values,
        "rope_theta": theta,
        "max_position_embeddings": config.get("max_position_embeddings", 8192),
    }
    return read_rope(Config(own), head_dim)[0]


def _norm(config: Config, name: str) -> Norm:
    size, epsilon = config.size("hidden_size"), config.number("norm_eps", 1e-5)
    return Norm(name, size, epsilon, centred=True, bias=bool(config.get("norm_bias")))


def _classifier(config: Config) -> Classifier:
    hidden = config.size("hidden_size")
    inner = Dense(
        Matrix("head.dense", hidden, hidden, bool(config.get("classifier_bias"))),
        config.choice("classifier_activation", "gelu", {name: name for name in ACTIVATIONS}),
        _norm(config, "head.norm"),
    )
    layers = inner, Dense(label_matrix(config, "classifier", hidden))
    return Classifier(layers, config.choice("classifier_pooling", "cls", _POOLINGS))
