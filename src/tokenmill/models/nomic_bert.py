"""Nomic's BERT: a rotary in place of a table of positions, a gated MLP, and no biases."""

from dataclasses import replace

from tokenmill.backends.layers import Matrix, Norm
from tokenmill.models.bert import Bert, pooled, table, type_table
from tokenmill.models.classifier import Classifier
from tokenmill.models.config import Config
from tokenmill.models.decoder import Layer, Mlp, SelfAttention
from tokenmill.models.encoder_layers import full_attention, layer_norm
from tokenmill.models.rope import read_rope

# transformers' names, each with the one that Nomic's own configs use, and its default.
_NAMES = {
    "hidden_size": ("n_embd", None),
    "intermediate_size": ("n_inner", None),
    "num_attention_heads": ("n_head", None),
    "num_hidden_layers": ("n_layer", None),
    "layer_norm_eps": ("layer_norm_epsilon", 1e-12),
    "max_position_embeddings": ("max_trained_positions", 2048),
    "rope_theta": ("rotary_emb_base", 1000),
}
# Nomic's own code has other values for these, and transformers has none.
_FIXED = {
    "moe_every_n_layers": 0,
    "activation_function": "swiglu",
    "hidden_act": "silu",
    "rotary_emb_fraction": 1,
    "rotary_emb_scale_base": None,
    **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm"), False),
    "rotary_emb_interleaved": False,
}


def nomic_bert(config: Config) -> tuple[Bert, Classifier]:
    for name, value in _FIXED.items():
        config.require(name, value)
    usual = {name: config.get(name, config.get(*own)) for name, own in _NAMES.items()}
    config = config.with_values(**usual)
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    op = full_attention(config)
    rotary, context = read_rope(config, op.head_dim)

    layers = list[tuple[Layer, Norm]]()
    for index in range(config.size("num_hidden_layers", most=1024)):
        name = f"encoder.layers.{index}"
        attention = SelfAttention(
            (Matrix(f"{name}.attn.Wqkv", 3 * hidden, hidden),),
            replace(op, rotary=rotary),
            Matrix(f"{name}.attn.out_proj", hidden, hidden),
        )
        gate, up = (Matrix(f"{name}.mlp.{part}", inner, hidden) for part in ("fc12", "fc11"))
        mlp = Mlp((gate, up), "swiglu", Matrix(f"{name}.mlp.fc2", hidden, inner))
        first, second = (layer_norm(config, f"{name}.norm{number}") for number in (1, 2))
        layers += (attention, first), (mlp, second)
    words = table(config, "word", config.size("vocab_size"))
    model = Bert(words, layer_norm(config, "emb_ln"), layers, context, type_table(config))
    return model, pooled(config, "pooler.dense", "classifier")
