"""The architectures. Each is one function from a config to a model."""

import re
from collections.abc import Callable
from functools import partial

from tokenmill.errors import SetupError
from tokenmill.models.bart import bart
from tokenmill.models.bert import Bert, bert, distilbert, mpnet, roberta
from tokenmill.models.classifier import Classifier, classifies, decoder_classifier
from tokenmill.models.cohere import cohere
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.deepseek import deepseek_v3, deepseek_v32, glm4_moe_lite, glm_moe_dsa
from tokenmill.models.deepseek_v4 import deepseek_v4
from tokenmill.models.embedding_gemma import embedding_gemma
from tokenmill.models.gemma import gemma2, gemma3
from tokenmill.models.gemma3_tower import gemma3_with_towers
from tokenmill.models.gemma4 import gemma4, gemma4_unified
from tokenmill.models.gemma4_towers import gemma4_with_towers
from tokenmill.models.glm4_moe import glm4_moe, glm4v_moe
from tokenmill.models.glm5 import glm5_next
from tokenmill.models.gpt2 import gpt2
from tokenmill.models.gpt_oss import gpt_oss
from tokenmill.models.granite import granite, granite_hybrid
from tokenmill.models.idefics3 import idefics3
from tokenmill.models.lfm2 import lfm2, lfm2_moe
from tokenmill.models.lfm3 import lfm3
from tokenmill.models.llama import llama, mistral, mixtral
from tokenmill.models.llama4 import llama4
from tokenmill.models.minimax_m2 import minimax_m2
from tokenmill.models.ministral3 import ministral3
from tokenmill.models.mistral3 import mistral3_with_towers
from tokenmill.models.modernbert import ModernBert, modernbert
from tokenmill.models.muse_glimmer import muse_glimmer
from tokenmill.models.nemotron_h import nemotron_h
from tokenmill.models.nomic_bert import nomic_bert
from tokenmill.models.olmo2 import olmo2
from tokenmill.models.phi3 import phi3
from tokenmill.models.qwen import qwen2, qwen2_moe, qwen3, qwen3_moe, qwen3_vl, qwen3_vl_moe
from tokenmill.models.qwen4 import qwen4, qwen4_moe
from tokenmill.models.qwen_hybrid import qwen3_5, qwen3_5_moe, qwen3_next
from tokenmill.models.qwen_vl import with_vision
from tokenmill.models.smollm3 import smollm3
from tokenmill.models.t5 import t5
from tokenmill.models.whisper import whisper


def _text_half(*kinds: str, inherits_tying: bool = True) -> Callable[[Config], Decoder]:
    """Of a multimodal checkpoint, whose other tensors are left unread."""

    def build(config: Config) -> Decoder:
        text, tied = config.part("text_config"), config.get("tie_word_embeddings")
        outer = {"tie_word_embeddings": tied} if inherits_tying and tied is not None else {}
        kind = text.choice("model_type", kinds[0], {kind: kind for kind in kinds})
        return ARCHITECTURES[kind](Config(text.values | outer))

    return build


ENCODER_DECODERS = {"bart": bart, "t5": t5, "whisper": whisper}
ARCHITECTURES: dict[str, Callable[[Config], Decoder]] = {
    **ENCODER_DECODERS,
    "llama": llama,
    "llama4": _text_half("llama4_text"),
    "llama4_text": llama4,
    "mistral": mistral,
    "ministral": mistral,
    "ministral3": ministral3,
    # transformers saves it as tied even when it is not.
    "mistral3": partial(
        mistral3_with_towers, _text_half("mistral", "ministral3", "llama", inherits_tying=False)
    ),
    "mixtral": mixtral,
    "qwen2": qwen2,
    "qwen2_moe": qwen2_moe,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "qwen3_vl": with_vision(_text_half("qwen3_vl_text"), deep_stack=True),
    "qwen3_vl_text": qwen3_vl,
    "qwen3_vl_moe": with_vision(_text_half("qwen3_vl_moe_text"), deep_stack=True),
    "qwen3_vl_moe_text": qwen3_vl_moe,
    "qwen3_next": qwen3_next,
    "qwen3_5": with_vision(_text_half("qwen3_5_text")),
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe": with_vision(_text_half("qwen3_5_moe_text")),
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen4": with_vision(_text_half("qwen4_text")),
    "qwen4_text": qwen4,
    "qwen4_moe": with_vision(_text_half("qwen4_moe_text")),
    "qwen4_moe_text": qwen4_moe,
    "qwen4_exp": with_vision(_text_half("qwen4_exp_text")),
    "qwen4_exp_text": qwen4_moe,
    "gemma2": gemma2,
    "gemma3": partial(gemma3_with_towers, _text_half("gemma3_text")),
    "gemma3_text": gemma3,
    "gemma4": partial(gemma4_with_towers, _text_half("gemma4_text")),
    "gemma4_text": gemma4,
    "gemma4_unified": partial(gemma4_with_towers, _text_half("gemma4_unified_text")),
    "gemma4_unified_text": gemma4_unified,
    "deepseek_v3": deepseek_v3,
    "kimi_k2": deepseek_v3,
    "kimi_k25": _text_half("deepseek_v3", "kimi_k2", inherits_tying=False),
    "deepseek_v32": deepseek_v32,
    "deepseek_v4": deepseek_v4,
    "glm4_moe": glm4_moe,
    "glm4v_moe": _text_half("glm4v_moe_text"),
    "glm4v_moe_text": glm4v_moe,
    "glm4_moe_lite": glm4_moe_lite,
    "glm_moe_dsa": glm_moe_dsa,
    "glm5_next": _text_half("glm5_next_text"),
    "glm5_next_text": glm5_next,
    "cohere": cohere,
    "gpt2": gpt2,
    "gpt_oss": gpt_oss,
    "granite": granite,
    "granitemoehybrid": granite_hybrid,
    "lfm2": lfm2,
    "lfm2_moe": lfm2_moe,
    "lfm2_vl": _text_half("lfm2"),
    "lfm3": lfm3,
    "lfm3_vl": _text_half("lfm3"),
    "minimax_m2": minimax_m2,
    "muse_glimmer": _text_half("muse_glimmer_text"),
    "muse_glimmer_text": muse_glimmer,
    "nemotron_h": nemotron_h,
    "nemotron_h_omni": _text_half("nemotron_h"),
    "olmo2": olmo2,
    "phi3": phi3,
    "smollm3": smollm3,
    "idefics3": idefics3,
    "smolvlm": idefics3,
}
# Each also gives the head that it has if it is saved as a classifier.
ENCODERS: dict[str, Callable[[Config], tuple[Bert | ModernBert, Classifier]]] = {
    "bert": bert,
    "roberta": roberta,
    "xlm-roberta": roberta,
    "distilbert": distilbert,
    "mpnet": mpnet,
    "nomic_bert": nomic_bert,
    "modernbert": modernbert,
}
_GENERATING = "ForCausalLM", "ForConditionalGeneration", "LMHeadModel"


def has_no_head(config: Config) -> bool:
    """Whether the checkpoint cannot generate."""
    bare = any(re.search("(?<!LMHead)Model$", str(name)) for name in config.items("architectures"))
    return bare or classifies(config) or str(config.get("model_type")) in ENCODERS


def build_model(config: Config) -> Decoder:
    if has_no_head(config):
        raise SetupError("this model only embeds or classifies; name one that generates text")
    return ARCHITECTURES[_kind(config, *_GENERATING)](config)


def build_pooler(config: Config) -> tuple[Bert | ModernBert | Decoder, Classifier | None]:
    """A decoder still has its language model's head, which the checkpoint may lack."""
    if (kind := str(config.get("model_type"))) in ENCODER_DECODERS:
        raise SetupError(f"a {kind} model cannot embed; use one with a head, to generate")
    endings = "Model", "ForSequenceClassification"
    if kind in ENCODERS:
        encoder, classifier = ENCODERS[_kind(config, *endings, "ForMaskedLM")](config)
        return encoder, classifier if classifies(config) else None
    kind = _kind(config, *endings, *_GENERATING)
    is_encoder = kind == "gemma3_text" and config.get("use_bidirectional_attention")
    model = embedding_gemma(config) if is_encoder else ARCHITECTURES[kind](config)
    return model, decoder_classifier(config, model) if classifies(config) else None


def _kind(config: Config, *endings: str) -> str:
    kind, kinds = str(config.get("model_type")), [*ARCHITECTURES, *ENCODERS]
    if kind not in kinds:
        raise SetupError(f"the model_type {kind!r} is not supported; use one of {', '.join(kinds)}")
    # As in transformers, the model_type decides: a renamed fine-tune may keep a relative's class.
    classes = {_letters(one + ending) for one in kinds for ending in endings}
    classes.add(_letters("NemotronH_Omni_Reasoning_V3"))
    for name in config.items("architectures"):
        if _letters(str(name)) not in classes:
            known = " or ".join(endings)
            raise SetupError(f"the architecture {name} is not supported; use one ending in {known}")
    return kind


def _letters(name: str) -> str:
    return re.sub("[-_]|text", "", name.lower())
