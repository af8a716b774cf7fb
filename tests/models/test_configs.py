"""Configs as they are published, which leave out and spell much that transformers now writes."""

import copy
import json
import math

import pytest
import torch
import transformers
from support import VOCABULARY, ids, run, save_tiny
from support.families import CASES, TINY_VISION, TOWER
from support.logprobs import TOKENS, error, error_but_ties, ours, theirs

from tokenmill import LLM, SetupError
from tokenmill.backends.graph import Graph
from tokenmill.models import build_model
from tokenmill.models.config import Config


def sized(kind, hidden, inner, heads, kv_heads, context, **more):
    return {
        "model_type": kind,
        "vocab_size": 1000,
        "num_hidden_layers": 6,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
    } | more


def half(kind, text, **more):
    return {"model_type": kind, "text_config": text} | more


def phi(kv_heads, kind, count, **more):
    rope = {"type": kind, "short_factor": [1.0] * count, "long_factor": [*range(1, count + 1)]}
    more |= {"rope_scaling": rope, "original_max_position_embeddings": 4096}
    return sized("phi3", 3072, 8192, 24, kv_heads, 131_072, sliding_window=262_144, **more)


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 512}
NO_WINDOW = {"use_sliding_window": False, "max_window_layers": 3, "rope_theta": 1e6}
DELTA = {"full_attention_interval": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
MROPE = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
QWEN3_5 = DELTA | {"rope_parameters": MROPE | {"rope_type": "default", "rope_theta": 1e7}}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
GLM4V = {"kind": "glm4v_moe_text", "rope_parameters": {"rope_theta": 1e4, "mrope_section": [2] * 3}}
ROUTED = {"n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 2048}
LATENT = ROUTED | {"q_lora_rank": 1536}
PUBLISHED = {
    "Gemma 2": sized("gemma2", 4608, 36864, 32, 16, 8192, head_dim=128, query_pre_attn_scalar=144),
    "Gemma 3 1B": sized("gemma3_text", 1152, 6912, 4, 1, 32_768)
    | {"sliding_window": 512, "sliding_window_pattern": 6, "rope_scaling": None}
    | {"rope_local_base_freq": 10_000, "rope_theta": 1e6, "final_logit_softcapping": None},
    "Gemma 3 4B": half(
        "gemma3",
        {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 6}
        | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024},
    ),
    "Mistral v0.1": sized("mistral", 4096, 14336, 32, 8, 32_768, sliding_window=4096),
    "Ministral": sized("mistral", 4096, 12288, 32, 8, 131_072, sliding_window=32_768)
    | {"head_dim": 128, "layer_types": ["full_attention", *["sliding_attention"] * 5]},
    "Mistral Small 3.1": half(
        "mistral3",
        sized("mistral", 5120, 32768, 32, 8, 131_072, head_dim=128, sliding_window=None),
    ),
    "Mixtral": sized("mixtral", 4096, 14336, 32, 8, 32_768, sliding_window=None)
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "Qwen1.5 MoE": sized("qwen2_moe", 2048, 5632, 16, 16, 8192, sliding_window=32_768)
    | SHARED
    | NO_WINDOW,
    "Qwen3 MoE": sized("qwen3_moe", 2048, 6144, 32, 4, 40_960, head_dim=128, norm_topk_prob=True)
    | EXPERTS
    | NO_WINDOW,
    "Qwen3-Next": sized("qwen3_next", 2048, 5120, 16, 2, 262_144, rope_scaling=None, rope_theta=1e7)
    | SHARED
    | DELTA,
    "Qwen3.5": half(
        "qwen3_5",
        sized("qwen3_5_text", 1024, 3584, 8, 2, 262_144, output_gate_type="swish") | QWEN3_5,
        tie_word_embeddings=True,
    ),
    "Qwen3.5 MoE": half(
        "qwen3_5_moe", sized("qwen3_5_moe_text", 3072, 512, 32, 2, 262_144) | QWEN3_5 | SHARED
    ),
    "gpt-oss": sized("gpt_oss", 2880, 2880, 64, 8, 131_072, swiglu_limit=7.0, rope_theta=150_000)
    | {"num_local_experts": 8, "num_experts_per_tok": 4}
    | {"rope_scaling": YARN | {"truncate": False}},
    "Phi-3 4k": sized("phi3", 3072, 8192, 32, 32, 4096, sliding_window=2047, rope_scaling=None),
    "Phi-3 128k": phi(24, "su", 64),
    "Phi-4-mini": phi(8, "longrope", 48, partial_rotary_factor=0.75, tie_word_embeddings=True),
    "Granite": sized("granite", 2048, 8192, 32, 8, 131_072, rope_scaling=None, logits_scaling=8.0),
    "GPT-2": {"model_type": "gpt2", "vocab_size": 1000, "n_embd": 768, "n_head": 12, "n_layer": 2},
    "Qwen3.8-Flash-Next": half(
        "qwen4_exp",
        sized("qwen4_exp_text", 2560, 640, 24, 2, 262_144, output_gate_type="sigmoid")
        | QWEN3_5
        | SHARED
        | {"layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2}
        | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
        | {"indexer_budget": 2048, "indexer_compress_ratio": 4}
        | {"ple_layer_ids": [2], "eos_token_id": 44},
    ),
    "Gemma 4 26B-A4B": half(
        "gemma4",
        sized("gemma4_text", 2816, 2112, 16, 8, 262_144, use_bidirectional_attention="vision")
        | {"global_head_dim": 512, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 704, "hidden_size_per_layer_input": 0},
    ),
    "DeepSeek V3.2": sized("deepseek_v32", 7168, 18432, 128, 128, 163_840, index_n_heads=64)
    | LATENT
    | {"rope_scaling": YARN | {"factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}},
    "Kimi K2.5": half(
        "kimi_k25",
        sized("kimi_k2", 7168, 18432, 64, 64, 262_144, n_group=1, topk_group=1, rope_theta=5e4)
        | LATENT
        | {"rope_scaling": YARN | {"factor": 64.0, "mscale": 1.0, "mscale_all_dim": 1.0}},
        tie_word_embeddings=False,
    ),
    "GLM 5.2": sized("glm_moe_dsa", 6144, 12288, 64, 64, 1_048_576, head_dim=192, index_n_heads=32)
    | LATENT
    | {"qk_nope_head_dim": 192, "v_head_dim": 256, "n_group": 1, "topk_group": 1}
    | {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    "DeepSeek V4": sized("deepseek_v4", 4096, 2048, 64, 1, 1_048_576, qk_rope_head_dim=64)
    | ROUTED
    | {"compress_ratios": [0, 0, 4, 128, 4, 128, 0], "num_hash_layers": 3, "head_dim": 512}
    | {"rope_scaling": YARN | {"factor": 16, "original_max_position_embeddings": 65_536}},
    "GLM 5.3 Flash": half(
        "glm5_next",
        sized("glm5_next_text", 4096, 12288, 64, 64, 1_048_576, head_dim=0, pad_token_id=None)
        | LATENT
        | {"qk_nope_head_dim": 256, "v_head_dim": 256, "index_n_heads": 32, "index_kpool": 4}
        | {"linear_attn_config": {"num_heads": 64, "head_dim": 128, "gate_lower_bound": -5.0}},
    ),
    "Nemotron 3 Super": sized("nemotron_h", 4096, 2688, 32, 2, 262_144, moe_latent_size=1024)
    | ROUTED
    | {"hybrid_override_pattern": "MEM*E-", "moe_shared_expert_intermediate_size": 5376}
    | {"time_step_limit": [0.0, 1e308]},
    "Granite 4 H": sized("granitemoehybrid", 1536, 512, 12, 4, 131_072, mamba_n_heads=48)
    | {"layer_types": ["mamba"] * 5 + ["attention"], "position_embedding_type": "nope"}
    | {"num_experts_per_tok": 6, "mamba_d_state": 128},
    "Ministral 3": half("mistral3", sized("ministral3", 3072, 9216, 32, 8, 262_144)),
    "GLM 4.5 Air": sized("glm4_moe", 4096, 10944, 96, 8, 131_072, head_dim=128) | ROUTED,
    "MiniMax M2": sized("minimax_m2", 3072, 1536, 48, 8, 196_608, rotary_dim=64)
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "LFM3": sized("lfm3", 2048, 7680, 16, 4, 262_144),
    "Muse Glimmer": half("muse_glimmer", sized("muse_glimmer_text", 6656, 19968, 32, 2, 131_072)),
    "Llama 4 Scout": half(
        "llama4",
        sized("llama4_text", 5120, 8192, 40, 8, 10_485_760, intermediate_size_mlp=16384)
        | {"num_local_experts": 4, "no_rope_layers": []},
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_means_the_same_once_transformers_has_written_it_out(name):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(PUBLISHED[name]))
    published, written = (
        Graph(build_model(Config(values)))
        for values in (PUBLISHED[name], json.loads(config.to_json_string(use_diff=False)))
    )
    assert list(map(repr, published.nodes)) == list(map(repr, written.nodes))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "Mistral Small 3.1",
            {"model_type": "mistral4"},
            "'mistral4'.* one of mistral, ministral3",
        ),
        ("Qwen3.5", {"output_gate_type": "tanh"}, "output_gate_type='tanh'"),
        ("Qwen3.8-Flash-Next", {"head_dim": 1024}, "head_dim"),
        ("Kimi K2.5", {"kv_lora_rank": 1024}, "kv_lora_rank"),
        ("Kimi K2.5", {"n_group": 16, "topk_group": 4}, "n_group=16"),
        ("GLM 5.3 Flash", {"index_n_heads": 128}, "index_n_heads"),
        ("GLM 5.3 Flash", {"mhc": False}, "mhc=False"),
        ("Muse Glimmer", {"layer_rope_theta": [500.0] * 6}, "layer_rope_theta of 500"),
        ("Llama 4 Scout", {"num_experts_per_tok": 2}, "num_experts_per_tok=2"),
    ],
)
def test_a_text_half_that_computes_otherwise_is_refused(name, change, message):
    config = PUBLISHED[name] | {"text_config": PUBLISHED[name]["text_config"] | change}
    with pytest.raises(SetupError, match=message):
        build_model(Config(config))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("Nemotron 3 Super", {"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
        ("Nemotron 3 Super", {"ssm_state_size": 250, "mamba_head_dim": 98}, "heads of 250 by 98"),
        ("Nemotron 3 Super", {"hybrid_override_pattern": "MX"}, "layers_block_type of 'X'"),
        ("MiniMax M2", {"attn_type_list": [0, 1]}, "attn_type_list"),
        ("DeepSeek V4", {"model_type": "deepseek_v41"}, "'deepseek_v41' is not supported"),
        ("DeepSeek V4", {"architectures": ["DeepseekV41ForCausalLM"]}, "V41ForCausalLM is not"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused(name, change, message):
    with pytest.raises(SetupError, match=message):
        build_model(Config(PUBLISHED[name] | change))


@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        ("gemma4", CASES["gemma4, shared KV"] | {"pad_token_id": 0}, TOWER),
        ("kimi_k25", CASES["deepseek_v3"], TOWER),
        ("qwen4_moe", CASES["qwen4_moe, n-grams"], TINY_VISION),
        ("mistral3", CASES["ministral3"], TOWER),
        ("llama4", CASES["llama4"], TOWER | {"vision_output_dim": 16, "projector_input_dim": 16}),
        ("lfm2_vl", CASES["lfm2"], TOWER),
        ("nemotron_h_omni", CASES["nemotron_h"], TOWER | {"video_temporal_patch_size": 2}),
        ("lfm3_vl", CASES["lfm3"], TOWER | {"num_key_value_heads": 2}),
        ("glm4v_moe", CASES["glm4_moe, biases"] | GLM4V, TINY_VISION),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_multimodal_checkpoint_runs_as_its_text_half(kind, text, vision, tmp_path):
    text = {"model_type" if name == "kind" else name: value for name, value in text.items()}
    save_tiny(tmp_path, kind, text_config=text, vision_config=vision, tie_word_embeddings=False)
    assert error_but_ties(ours(tmp_path), theirs(tmp_path, torch.float32)) < 0.03


def save_multimodal(folder, kind, case, tied, **more):
    text = transformers.AutoModelForCausalLM.from_pretrained(
        save_tiny(folder, **CASES[case] | {"tie_word_embeddings": tied} | more)
    )
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    tower |= {"depth": 1} if kind == "qwen3_5" else {"num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text.config.to_dict(), vision_config=tower, tie_word_embeddings=tied
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "case", "tied", "stated"),
    [
        ("gemma3", "gemma3", True, None),
        ("qwen3_5", "qwen3_5", True, True),
        ("mistral3", "mistral", False, None),
        ("mistral3", "mistral", False, True),
    ],
)
def test_a_text_half_has_the_head_that_transformers_gives_it(kind, case, tied, stated, tmp_path):
    config = json.loads((save_multimodal(tmp_path, kind, case, tied) / "config.json").read_text())
    del config["tie_word_embeddings"]
    config |= {"tie_word_embeddings": stated} if stated else {}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    logits = model(torch.tensor([TOKENS])).logits[0, :-1].detach()
    assert error(ours(tmp_path), logits.log_softmax(-1)[:, :VOCABULARY]) < 0.05


def test_an_end_token_may_be_in_the_text_half(tmp_path):
    save_multimodal(tmp_path, "qwen3_5", "qwen3_5", False, eos_token_id=7)
    (tmp_path / "generation_config.json").unlink()
    [choice] = run(LLM(tmp_path), ids(5), logit_bias={7: 100}).outputs
    assert (choice.token_ids, choice.finish_reason) == ([7], "stop")


def test_lfm2_350m_has_its_published_size():
    """Its config gives the MLP a size that is then adjusted, and has no `layer_types`."""
    values = {"model_type": "lfm2", "hidden_size": 1024, "block_ff_dim": 6656, "vocab_size": 65536}
    values |= {"num_hidden_layers": 16, "num_attention_heads": 16}
    model = build_model(Config(values | {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}))
    shapes = Graph(model).tensor_shapes().values()
    assert (len(shapes), sum(map(math.prod, shapes))) == (148, 354_483_968)
