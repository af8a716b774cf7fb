"""Configs as they are published, which leave out and spell much that transformers now writes."""

import copy
import json
import math

import pytest
import torch
import transformers
from support import VOCABULARY, ids, run, save_tiny
from support.families import CASES
from support.logprobs import TOKENS, error, ours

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
        ("Mistral Small 3.1", {"model_type": "ministral3"}, "'ministral3'.* one of mistral"),
        ("Qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid'"),
    ],
)
def test_a_text_half_that_computes_otherwise_is_refused(name, change, message):
    config = PUBLISHED[name] | {"text_config": PUBLISHED[name]["text_config"] | change}
    with pytest.raises(SetupError, match=message):
        build_model(Config(config))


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
