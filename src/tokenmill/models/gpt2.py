"""GPT-2: learned positions, layer norms, and a bias on everything."""

from tokenmill import numerics
from tokenmill.backends.layers import Attention, Matrix, Norm
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Branch, Decoder, Mlp, SelfAttention
from tokenmill.models.encoder_layers import ACTIVATIONS


def gpt2(config: Config) -> Decoder:
    config.require("add_cross_attention", False)
    hidden, heads = config.size("n_embd"), config.size("n_head")
    if hidden % (2 * heads):
        raise unsupported(f"{heads} heads in an n_embd of {hidden}")
    inner, context = config.size("n_inner", 4 * hidden), config.size("n_positions", 1024)
    activation = config.choice("activation_function", "gelu_new", ACTIVATIONS)
    scale = numerics.power(hidden // heads, -0.5) if config.get("scale_attn_weights", True) else 1.0

    def norm(name: str) -> Norm:
        return Norm(name, hidden, config.number("layer_norm_epsilon", 1e-5), centred=True)

    branches = list[Branch]()
    for layer in range(config.size("n_layer", most=1024)):
        name = f"transformer.h.{layer}"
        divisor = layer + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
        mixer = SelfAttention(
            (Matrix(f"{name}.attn.c_attn", 3 * hidden, hidden, bias=True),),
            Attention(heads, heads, hidden // heads, rotary=None, scale=scale / divisor),
            Matrix(f"{name}.attn.c_proj", hidden, hidden, bias=True),
        )
        up = Matrix(f"{name}.mlp.c_fc", inner, hidden, bias=True)
        mlp = Mlp((up,), activation, Matrix(f"{name}.mlp.c_proj", hidden, inner, bias=True))
        branches += Branch(norm(f"{name}.ln_1"), mixer), Branch(norm(f"{name}.ln_2"), mlp)

    table = Matrix("transformer.wte", config.size("vocab_size"), hidden)
    tied = config.get("tie_word_embeddings", True)
    head = table if tied else Matrix("lm_head", table.outputs, hidden)
    positions = Matrix("transformer.wpe", context, hidden)
    return Decoder(table, branches, norm("transformer.ln_f"), head, context, positions)
