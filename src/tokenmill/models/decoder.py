"""The pre-norm decoder that Llama and its relatives share."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.backends.ops import Attention, Matrix, Norm, Ops, T
from tokenmill.models.config import Config, unsupported
from tokenmill.models.rope import read_rope
from tokenmill.models.vision import Vision

# Found in the configs of relatives that keep one of our model types.
_OTHER_FEATURES = (
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "dual_chunk_attention_config",
    "embedding_multiplier",
    "final_logit_softcapping",
    "logits_scaling",
    "residual_multiplier",
)


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: tuple[Matrix, Matrix, Matrix]
    attention: Attention
    output: Matrix
    mlp_norm: Norm
    gate: Matrix
    up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Decoder:
    embedding: Matrix
    layers: list[Layer]
    norm: Norm
    head: Matrix | None  # An embedder has none.
    context: int
    window: int | None  # Sliding windows are not implemented, so the context must fit this.
    vision: Vision | None = None

    def forward(self, ops: Ops[T]) -> T:
        x = ops.embed(self.embedding)
        for layer in self.layers:
            qkv = ops.linear(ops.norm(x, layer.attention_norm), *layer.qkv)
            x = ops.linear(ops.attention(qkv, layer.attention), layer.output, residual=x)
            inner = ops.gated(ops.norm(x, layer.mlp_norm), layer.gate, layer.up)
            x = ops.linear(inner, layer.down, residual=x)
        x = ops.norm(x, self.norm)
        return ops.linear(x, self.head) if self.head else x


def decoder(
    config: Config,
    *,
    prefix: str = "model",
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
    windowed: bool = False,
    rotates: Callable[[int], bool] = lambda layer: True,
) -> Decoder:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", hidden // heads, most=4096)
    if heads % kv_heads or head_dim % 2:
        raise unsupported(f"{heads} heads on {kv_heads} KV heads with a head_dim of {head_dim}")
    config.require("hidden_act", "silu")
    config.require("is_causal", True)
    for name in _OTHER_FEATURES:
        config.require(name, None)
    windowed = windowed and config.get("sliding_window") is not None
    for kind in config.items("layer_types"):
        if kind != "full_attention" and not (kind == "sliding_attention" and windowed):
            raise unsupported(f"layer_types of {kind!r}")
    rotary, context = read_rope(config, head_dim)
    epsilon = config.number("rms_norm_eps", 1e-6)

    def layer(index: int) -> Layer:
        name = f"{prefix}.layers.{index}"
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        return Layer(
            attention_norm=Norm(f"{name}.input_layernorm", hidden, epsilon),
            qkv=(
                Matrix(f"{attention}.q_proj", heads * head_dim, hidden, qkv_bias),
                Matrix(f"{attention}.k_proj", kv_heads * head_dim, hidden, qkv_bias),
                Matrix(f"{attention}.v_proj", kv_heads * head_dim, hidden, qkv_bias),
            ),
            attention=Attention(
                heads,
                kv_heads,
                head_dim,
                rotary if rotates(index) else None,
                Norm(f"{attention}.q_norm", head_dim, epsilon) if qk_norm else None,
                Norm(f"{attention}.k_norm", head_dim, epsilon) if qk_norm else None,
            ),
            output=Matrix(f"{attention}.o_proj", hidden, heads * head_dim, output_bias),
            mlp_norm=Norm(f"{name}.post_attention_layernorm", hidden, epsilon),
            gate=Matrix(f"{mlp}.gate_proj", inner, hidden, mlp_bias),
            up=Matrix(f"{mlp}.up_proj", inner, hidden, mlp_bias),
            down=Matrix(f"{mlp}.down_proj", hidden, inner, mlp_bias),
        )

    embedding = Matrix(f"{prefix}.embed_tokens", config.size("vocab_size"), hidden)
    tied = config.get("tie_word_embeddings")
    return Decoder(
        embedding=embedding,
        layers=[layer(index) for index in range(config.size("num_hidden_layers", most=1024))],
        norm=Norm(f"{prefix}.norm", hidden, epsilon),
        head=embedding if tied else Matrix("lm_head", embedding.outputs, hidden),
        context=context,
        window=config.size("sliding_window") if windowed else None,
    )
