"""Tiny random encoders, and their sentence-transformers files."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SHAPE = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 170,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 322,
    "pad_token_id": 1,
}
_FRAME = {"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
_OWN = {
    "distilbert": {"hidden_dim": 170},
    "modernbert": _FRAME | {"num_hidden_layers": 4, "local_attention": 22},
    "gemma3_text": {
        "use_bidirectional_attention": True,
        "num_hidden_layers": 6,  # The last is global.
        "sliding_window": 22,
        "num_key_value_heads": 1,
        "head_dim": 24,
        "query_pre_attn_scalar": 24,
    },
}
# A prompt of Qwen3-Reranker's form.
PAIR_TEMPLATE = (
    "{% set task = messages[0].content if messages[0].role == 'system' else 'Match them' %}"
    "<s>Task: {{ task }}\nAsked: {{ messages[-2].content }}\n"
    "Found: {{ messages[-1].content | trim }}</s>Verdict:"
)


def spread(model):
    """Weights large enough that every part of the model moves its output."""
    for name, weight in model.named_parameters():
        if weight.ndim == 1 and name.endswith("weight"):
            weight.data.uniform_(0.5, 1.5)
        elif weight.ndim > 1:
            weight.data.normal_(0, 1.2 * weight[0].numel() ** -0.5)
        else:
            weight.data.normal_(0, 0.3)
    return model.to(torch.bfloat16)


def save_encoder(folder, kind="bert", head="", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | _OWN.get(kind, {}) | settings)
    spread(getattr(transformers, f"AutoModel{head}").from_config(config)).save_pretrained(folder)
    pieces = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *map(chr, range(33, 127))]
    pieces += [f"##{piece}" for piece in pieces[4:]]
    model = tokenizers.models.WordPiece({piece: id for id, piece in enumerate(pieces)})
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    second = "$B:1 [SEP]:1" if kind in ("bert", "nomic_bert") else "[SEP] $B [SEP]"
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]", f"[CLS] $A [SEP] {second}", [("[CLS]", 2), ("[SEP]", 3)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="[PAD]",
        cls_token="[CLS]",
        sep_token="[SEP]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    ).save_pretrained(folder)
    return folder


def save_recipe(folder, pooling, modules=("Transformer", "Pooling"), **settings):
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    files = {
        "modules.json": [
            {
                "name": str(index),
                "path": paths.get(kind, f"{index}_{kind}"),
                "type": f"sentence_transformers.models.{kind}",
            }
            for index, kind in enumerate(modules)
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 72} | pooling,
        "sentence_bert_config.json": {"max_seq_length": 40},
        "config_sentence_transformers.json": settings,
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def save_dense(folder, inputs, outputs, activation="Identity", bias=False):
    """A Dense module's own folder."""
    folder.mkdir()
    config = {"in_features": inputs, "out_features": outputs, "bias": bias}
    config["activation_function"] = f"torch.nn.{activation}"
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(outputs)
    linear = spread(torch.nn.ModuleDict({"linear": torch.nn.Linear(inputs, outputs, bias)}))
    save_file(linear.float().state_dict(), folder / "model.safetensors")


def save_embedding_gemma(folder):
    save_encoder(folder, "gemma3_text", vocab_size=266)
    modules = "Transformer", "Pooling", "Dense", "Dense", "Normalize"
    save_recipe(folder, {"pooling_mode_mean_tokens": True}, modules)
    save_dense(folder / "2_Dense", 72, 90)
    save_dense(folder / "3_Dense", 90, 50)
    return folder
