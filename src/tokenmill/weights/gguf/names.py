"""From the names that a model asks for to those in a GGUF file."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

# Other names for the same parts, which `_SPELLINGS` then need not list.
_ALIASES = {
    r"^(feed_forward|block_sparse_moe|ffn)\.": "mlp.",
    r"^mixer\.(?=[qkvo]_proj)": "self_attn.",
    r"^mixer\.(?=up_|down_|gate|experts|shared_|fc)": "mlp.",
    r"^mixer\.": "mamba.",
    r"^experts\.": "mlp.experts.",
    r"shared_experts": "shared_expert",
    r"\.w1$": ".gate_proj",
    r"\.w3$": ".up_proj",
    r"\.w2$": ".down_proj",
}
# GGUF's words, and Hugging Face's. Those in a layer leave out its prefix and an expert's number.
# Both leave out .weight and .bias, but for where only GGUF's name has one.
_SPELLINGS = {
    "token_embd": "model.embed_tokens transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "model.norm model.norm_f transformer.ln_f",
    "token_embd_norm": "model.embedding_norm",
    "output": "lm_head",
    # Attention.
    "attn_norm": "input_layernorm ln_1 attn_norm operator_norm norm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj attn.c_attn linear_attn.in_proj_qkv",
    "attn_output": "self_attn.o_proj self_attn.out_proj attn.c_proj",
    "attn_q_norm": "self_attn.q_norm self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_norm self_attn.k_layernorm",
    "attn_gate": "self_attn.gate_proj self_attn.g_proj linear_attn.in_proj_z",
    "post_attention_norm": "post_operator_norm",
    "attn_sinks.weight": "self_attn.sinks attn.attn_sink",
    # Latent and compressed attention.
    "attn_q_a": "self_attn.q_a_proj attn.wq_a",
    "attn_q_a_norm": "self_attn.q_a_layernorm attn.q_norm",
    "attn_q_b": "self_attn.q_b_proj attn.wq_b",
    "attn_kv": "attn.wkv",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm attn.kv_norm",
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
    "attn_output_a": "attn.wo_a",
    "attn_output_b": "attn.wo_b",
    "attn_compressor_kv": "attn.compressor.wkv",
    "attn_compressor_gate": "attn.compressor.wgate",
    "attn_compressor_ape.weight": "attn.compressor.ape",
    "attn_compressor_norm": "attn.compressor.norm",
    # Indexers.
    "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
    "indexer.q_norm": "self_attn.indexer.q_layernorm",
    "indexer.k_norm": "self_attn.indexer.k_layernorm self_attn.indexer.k_norm",
    "indexer.attn_q_b": "self_attn.indexer.wq_b attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.proj": "self_attn.indexer.weights_proj attn.indexer.weights_proj",
    "indexer_compressor_kv": "attn.indexer.compressor.wkv",
    "indexer_compressor_gate": (
        "attn.indexer.compressor.wgate self_attn.indexer.index_kpool_compress_gate"
    ),
    "indexer_compressor_ape.weight": (
        "attn.indexer.compressor.ape self_attn.indexer.index_kpool_compress_ape"
    ),
    "indexer_compressor_norm": "attn.indexer.compressor.norm",
    # Recurrences and convolutions.
    "ssm_in": "mamba.in_proj",
    "ssm_d": "mamba.D",
    "ssm_beta": "linear_attn.in_proj_b self_attn.b_proj",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d mamba.conv1d",
    "ssm_a": "linear_attn.A_log self_attn.A_log mamba.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias self_attn.dt_bias mamba.dt_bias",
    "ssm_norm": "linear_attn.norm self_attn.o_norm mamba.norm",
    "ssm_out": "linear_attn.out_proj mamba.out_proj",
    **{f"shortconv.{x}": f"conv.{x}" for x in ("in_proj", "conv", "out_proj")},
    **{f"ssm_conv1d_{x}": f"self_attn.{x}_conv1d" for x in "qkv"},
    **{f"ssm_{x}": f"self_attn.{x}_proj" for x in ("f_a", "f_b", "g_a", "g_b")},
    # MLPs and experts.
    "ffn_norm": "post_attention_layernorm pre_feedforward_layernorm ln_2 ffn_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm": "post_feedforward_layernorm post_ffn_norm",
    **{f"post_ffw_norm_{x}": f"post_feedforward_layernorm_{x}" for x in "12"},
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj mlp.gate_up_proj mlp.c_fc",
    "ffn_down": "mlp.down_proj mlp.c_proj",
    **{f"ffn_{x}_exps": f"mlp.experts.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate mlp.router router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_tid2eid": "mlp.gate.tid2eid",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "exp_probs_b.bias": (
        "mlp.gate.e_score_correction_bias mlp.e_score_correction_bias mlp.expert_bias"
    ),
    "ffn_latent_down": "mlp.fc1_latent_proj",
    "ffn_latent_up": "mlp.fc2_latent_proj",
    # Several residual streams.
    **{
        f"{theirs}_{word}": f"{ours}.{part}"
        for theirs, ours in {
            "hc_attn": "attn_hyper_connection",
            "hc_ffn": "mlp_hyper_connection",
            "output_hc": "model.hyper_connection_mixer",
        }.items()
        for word, part in {
            "norm": "hc_norm",
            "down": "input_mix_weight_down",
            "up": "input_mix_weight_up",
            "inject": "block_inject_weight",
        }.items()
    },
    **{
        f"{theirs}_{word}": f"{ours}_{word.removesuffix('.weight')}"
        for theirs, ours in {
            "hc_attn": "hc_attn",
            "hc_ffn": "hc_ffn",
            "output_hc": "model.hc_head",
        }.items()
        for word in ("fn", "base.weight", "scale.weight")
    },
    # Embeddings for layers.
    "per_layer_token_embd": "model.embed_tokens_per_layer ple.ple_embedding.ngram_embedding",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "ple_key": "ple.key_proj",
    "ple_value": "ple.value_proj",
    **{f"ple_{x}": f"ple.{x}" for x in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}
# The same for text encoders, and for what follows the pooling.
_ENCODER_SPELLINGS = {
    "token_embd": "embeddings.word_embeddings model.embeddings.tok_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": "embeddings.LayerNorm emb_ln model.embeddings.norm",
    "output_norm": "model.final_norm",
    "attn_q": "attention.self.query attention.q_lin",
    "attn_k": "attention.self.key attention.k_lin",
    "attn_v": "attention.self.value attention.v_lin",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attention.output.dense attention.out_lin attn.out_proj attn.Wo",
    "attn_output_norm": "attention.output.LayerNorm sa_layer_norm norm1",
    "ffn_norm": "mlp_norm",
    "ffn_gate": "mlp.fc12",
    "ffn_up": "intermediate.dense mlp.lin1 mlp.fc11 mlp.Wi",
    "ffn_down": "output.dense mlp.lin2 mlp.fc2 mlp.Wo",
    "layer_output_norm": "output.LayerNorm output_layer_norm norm2",
    "cls": "pooler.dense pre_classifier head.dense",
    "cls.norm": "head.norm",
    "cls.output": "classifier score",
    **{f"dense_{number}": f"{number}_Dense/linear" for number in "23"},
}
_WORDS = {
    ours: theirs
    for spellings in (_SPELLINGS, _ENCODER_SPELLINGS)
    for theirs, words in spellings.items()
    for ours in words.split()
}
TABLE = "per_layer_token_embd"  # A file has one, which belongs to no layer.
_OURS = re.compile(r"(?:\w+\.\w+\.(\d+)\.)?(.*?)(?:(\.\d+)(\.\w+))?(\.weight|\.bias)?")
_THEIRS = re.compile(r"(blk\.\d+\.)?(.*?)(\.\d+)?(\.weight|\.bias|\.scale)?")


class Name(NamedTuple):
    """A tensor's name in a file. An expert's own is like blk.0.ffn_up_exps.7.weight."""

    block: str
    word: str
    expert: str
    suffix: str

    @classmethod
    def parse(cls, text: str) -> "Name":
        return cls(*_groups(_THEIRS, text))

    def __str__(self) -> str:
        return "".join(self)

    def with_word(self, word: str) -> str:
        return str(self._replace(word=word))


def stored_name(ours: str, own_words: Mapping[str, str]) -> str:
    layer, start, expert, end, suffix = _groups(_OURS, ours.replace(".text_model.", "."))
    module = _usual(start + end)
    if module + suffix in own_words:
        module, suffix = module + suffix, ""
    word = own_words.get(module) or _WORDS[module]
    return (f"blk.{layer}." if layer and word != TABLE else "") + word + expert + suffix


@functools.cache
def _usual(module: str) -> str:
    for alias, usual in _ALIASES.items():
        module = re.sub(alias, usual, module)
    return module


def _groups(pattern: re.Pattern[str], name: str) -> tuple[str, ...]:
    match = pattern.fullmatch(name)
    assert match  # Both patterns fit any name.
    return match.groups("")
