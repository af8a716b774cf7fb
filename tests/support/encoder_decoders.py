"""Tiny random encoder-decoders."""

import numpy as np
import torch
import transformers

from support import BOS, EOS, save_tokenizer
from tokenmill import SamplingParams
from tokenmill.text.prompt import Prompt

FRAMES, MELS = 2 * 275, 13  # More positions than one segment of attention has.
_TOKENS = {"vocab_size": 301, "decoder_start_token_id": BOS, "eos_token_id": EOS}
_HALVES = _TOKENS | {
    "d_model": 72,
    "bos_token_id": BOS,
    "pad_token_id": 300,
    "encoder_layers": 3,
    "decoder_layers": 2,
    "encoder_attention_heads": 6,
    "decoder_attention_heads": 3,
    "encoder_ffn_dim": 170,
    "decoder_ffn_dim": 90,
}
_T5 = _TOKENS | {"d_model": 72, "d_kv": 10, "num_heads": 5, "d_ff": 170, "pad_token_id": 300}
CASES = {
    "whisper": _HALVES
    | {"num_mel_bins": MELS, "max_source_positions": FRAMES // 2, "begin_suppress_tokens": None},
    "bart": _HALVES
    | {"max_position_embeddings": 330, "scale_embedding": True, "forced_eos_token_id": None},
    "t5": _T5 | {"num_layers": 2},
    "flan-t5": _T5
    | {"num_layers": 3, "num_decoder_layers": 2, "feed_forward_proj": "gated-gelu"}
    | {"tie_word_embeddings": False, "relative_attention_max_distance": 50},
}


def save_encoder_decoder(folder, case, settings=None, **generation):
    """Gives the reference. Its weights are large enough that every part moves the logits."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        case.removeprefix("flan-"), **CASES[case] | (settings or {})
    )
    auto = "AutoModelForSpeechSeq2Seq" if case == "whisper" else "AutoModelForSeq2SeqLM"
    model = getattr(transformers, auto).from_config(config).eval()
    if case == "flan-t5":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
        else:
            weight.data.normal_(0, 1.2 * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5)
        if name.endswith(".q.weight"):  # T5 does not scale its scores.
            weight.data /= 3
        elif "relative_attention_bias" in name or (case == "t5" and name == "shared.weight"):
            weight.data.normal_(0, 2)
        weight.data = weight.data.bfloat16().float()
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def window(seed=0):
    return np.random.default_rng(seed).standard_normal((FRAMES, MELS), np.float32)


def decode(llm, sources, prompt=(), **params):
    """An output for each source, which is token ids or a window of features."""
    prompts = [Prompt(list(prompt), encoder_input=source) for source in sources]
    return llm._run(prompts, SamplingParams(**params), None, None, False)
