"""The architectures. Each is one function from a config to a model."""

import pkgutil
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from tokenmill.errors import SetupError
from tokenmill.models.classifier import Classifier, classifies, decoder_classifier
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder

if TYPE_CHECKING:
    from tokenmill.models.bert import Bert
    from tokenmill.models.modernbert import ModernBert


def _lazy(name: str) -> Callable[..., Any]:
    """The function FILE:NAME of this package. Importing every file would slow each start."""
    return lambda *given, **named: pkgutil.resolve_name(f"{__name__}.{name}")(*given, **named)


def _text_half(*kinds: str, inherits_tying: bool = True) -> Callable[[Config], Decoder]:
    """Of a multimodal checkpoint, whose other tensors are left unread."""

    def build(config: Config) -> Decoder:
        text, tied = config.part("text_config"), config.get("tie_word_embeddings")
        outer = {"tie_word_embeddings": tied} if inherits_tying and tied is not None else {}
        kind = text.choice("model_type", kinds[0], {kind: kind for kind in kinds})
        return ARCHITECTURES[kind](text.with_values(**outer))

    return build


def _qwen_vl(text: str, *, deep_stack: bool = False) -> Callable[[Config], Decoder]:
    return partial(_lazy("qwen_vl:qwen_with_towers"), _text_half(text), deep_stack=deep_stack)


ENCODER_DECODERS = {
    "bart": _lazy("bart:bart"),
    "t5": _lazy("t5:t5"),
    "whisper": _lazy("whisper:whisper"),
}
ARCHITECTURES: dict[str, Callable[[Config], Decoder]] = {
    "llama": _lazy("llama:llama"),
    "llama4": _text_half("llama4_text"),
    "llama4_text": _lazy("llama4:llama4"),
    "mistral": _lazy("llama:mistral"),
    "ministral": _lazy("llama:mistral"),
    "ministral3": _lazy("ministral3:ministral3"),
    # transformers saves it as tied even when it is not.
    "mistral3": partial(
        _lazy("mistral3:mistral3_with_towers"),
        _text_half("mistral", "ministral3", "llama", inherits_tying=False),
    ),
    "mixtral": _lazy("llama:mixtral"),
    "qwen2": _lazy("qwen:qwen2"),
    "qwen2_moe": _lazy("qwen:qwen2_moe"),
    "qwen3": _lazy("qwen:qwen3"),
    "qwen3_moe": _lazy("qwen:qwen3_moe"),
    "qwen3_vl": _qwen_vl("qwen3_vl_text", deep_stack=True),
    "qwen3_vl_text": _lazy("qwen:qwen3_vl"),
    "qwen3_vl_moe": _qwen_vl("qwen3_vl_moe_text", deep_stack=True),
    "qwen3_vl_moe_text": _lazy("qwen:qwen3_vl_moe"),
    "qwen3_next": _lazy("qwen_hybrid:qwen3_next"),
    "qwen3_5": _qwen_vl("qwen3_5_text"),
    "qwen3_5_text": _lazy("qwen_hybrid:qwen3_5"),
    "qwen3_5_moe": _qwen_vl("qwen3_5_moe_text"),
    "qwen3_5_moe_text": _lazy("qwen_hybrid:qwen3_5_moe"),
    "qwen4": _qwen_vl("qwen4_text"),
    "qwen4_text": _lazy("qwen4:qwen4"),
    "qwen4_moe": _qwen_vl("qwen4_moe_text"),
    "qwen4_moe_text": _lazy("qwen4:qwen4_moe"),
    "qwen4_exp": _qwen_vl("qwen4_exp_text"),
    "qwen4_exp_text": _lazy("qwen4:qwen4_moe"),
    "gemma2": _lazy("gemma:gemma2"),
    "gemma3": partial(_lazy("gemma3_tower:gemma3_with_towers"), _text_half("gemma3_text")),
    "gemma3_text": _lazy("gemma:gemma3"),
    "gemma4": partial(_lazy("gemma4_towers:gemma4_with_towers"), _text_half("gemma4_text")),
    "gemma4_text": _lazy("gemma4:gemma4"),
    "gemma4_unified": partial(
        _lazy("gemma4_towers:gemma4_with_towers"), _text_half("gemma4_unified_text")
    ),
    "gemma4_unified_text": _lazy("gemma4:gemma4_unified"),
    "deepseek_v3": _lazy("deepseek:deepseek_v3"),
    "kimi_k2": _lazy("deepseek:deepseek_v3"),
    "kimi_k25": _text_half("deepseek_v3", "kimi_k2", inherits_tying=False),
    "deepseek_v32": _lazy("deepseek:deepseek_v32"),
    "deepseek_v4": _lazy("deepseek_v4:deepseek_v4"),
    "glm4_moe": _lazy("glm4_moe:glm4_moe"),
    "glm4v_moe": _text_half("glm4v_moe_text"),
    "glm4v_moe_text": _lazy("glm4_moe:glm4v_moe"),
    "glm4_moe_lite": _lazy("deepseek:glm4_moe_lite"),
    "glm_moe_dsa": _lazy("deepseek:glm_moe_dsa"),
    "glm5_next": _text_half("glm5_next_text"),
    "glm5_next_text": _lazy("glm5:glm5_next"),
    "cohere": _lazy("cohere:cohere"),
    "gpt2": _lazy("gpt2:gpt2"),
    "gpt_oss": _lazy("gpt_oss:gpt_oss"),
    "granite": _lazy("granite:granite"),
    "granitemoehybrid": _lazy("granite:granite_hybrid"),
    "lfm2": _lazy("lfm2:lfm2"),
    "lfm2_moe": _lazy("lfm2:lfm2_moe"),
    "lfm2_vl": _text_half("lfm2"),
    "lfm3": _lazy("lfm3:lfm3"),
    "lfm3_vl": _text_half("lfm3"),
    "minimax_m2": _lazy("minimax_m2:minimax_m2"),
    "muse_glimmer": _text_half("muse_glimmer_text"),
    "muse_glimmer_text": _lazy("muse_glimmer:muse_glimmer"),
    "nemotron_h": _lazy("nemotron_h:nemotron_h"),
    "nemotron_h_omni": _text_half("nemotron_h"),
    "olmo2": _lazy("olmo2:olmo2"),
    "phi3": _lazy("phi3:phi3"),
    "smollm3": _lazy("smollm3:smollm3"),
    "idefics3": _lazy("idefics3:idefics3"),
    "smolvlm": _lazy("idefics3:idefics3"),
    **ENCODER_DECODERS,
}
# Each also gives the head that it has if it is saved as a classifier.
ENCODERS: dict[str, Callable[[Config], tuple["Bert | ModernBert", Classifier]]] = {
    "bert": _lazy("bert:bert"),
    "roberta": _lazy("bert:roberta"),
    "xlm-roberta": _lazy("bert:roberta"),
    "distilbert": _lazy("bert:distilbert"),
    "mpnet": _lazy("bert:mpnet"),
    "nomic_bert": _lazy("nomic_bert:nomic_bert"),
    "modernbert": _lazy("modernbert:modernbert"),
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


def build_pooler(config: Config) -> tuple["Bert | ModernBert | Decoder", Classifier | None]:
    """A decoder still has its language model's head, which the checkpoint may lack."""
    if (kind := str(config.get("model_type"))) in ENCODER_DECODERS:
        raise SetupError(f"a {kind} model cannot embed; use one with a head, to generate")
    endings = "Model", "ForSequenceClassification"
    if kind in ENCODERS:
        encoder, classifier = ENCODERS[_kind(config, *endings, "ForMaskedLM")](config)
        return encoder, classifier if classifies(config) else None
    kind = _kind(config, *endings, *_GENERATING)
    is_encoder = kind == "gemma3_text" and config.get("use_bidirectional_attention")
    build = _lazy("embedding_gemma:embedding_gemma") if is_encoder else ARCHITECTURES[kind]
    model = build(config)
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
