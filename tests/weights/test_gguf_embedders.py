"""Embedders and classifiers from GGUF files, against the folders that they were made from."""

import io
import json

import gguf
import numpy as np
import pytest
import tokenizers
import transformers
from safetensors.torch import load_file
from support import edit_json, save_tiny
from support.gguf_converter import convert, converter_folder
from support.gguf_files import save_gguf, vocabulary_of
from support.pooled import QUIET, arrays
from support.poolers import save_embedding_gemma, save_encoder, save_recipe

from tokenmill import LLM, SetupError
from tokenmill.bench.features import passages

TEXTS = ["A short one.", "Ünïcode,  漢字 and\n<s> [SEP]"]
CLASSIFIER = "ForSequenceClassification"
LABELS = {"id2label": {0: "calm", 1: "angry", 2: "glad"}}
NOMIC = {
    **{"n_embd": 72, "n_inner": 170, "n_head": 3, "n_layer": 2, "n_positions": 8192},
    **{"activation_function": "swiglu", "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None},
    **dict.fromkeys(["causal", "prenorm", "rotary_emb_interleaved"], False),
    **dict.fromkeys(["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"], False),
}


def with_word_pieces(folder, lower=True):
    pieces = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "short", "漢"]
    letters = [x for x in map(chr, range(33, 127)) if not (lower and x.isupper())]
    pieces += [*letters, *(f"##{letter}" for letter in letters)]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    transformers.BertTokenizer(vocabulary, do_lower_case=lower).save_pretrained(folder)
    return folder


def with_bytes(folder, first="[CLS]", last="[SEP]", pair="{0} $A {1} $B {1}"):
    tokens = [
        "[UNK]",
        "[PAD]",
        first,
        last,
        *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
    ]
    merges = [("n", "o"), ("y", "e"), ("ye", "s")]
    vocabulary = {token: id for id, token in enumerate([*tokens, *map("".join, merges)])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        f"{first} $A {last}", pair.format(first, last), [(first, 2), (last, 3)]
    )
    named = {"bos_token": first, "eos_token": last, "pad_token": "[PAD]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **named).save_pretrained(folder)
    return folder


def with_unigram(folder):
    trainer, model = pytest.importorskip("sentencepiece").SentencePieceTrainer, io.BytesIO()
    texts = iter(passages(200))
    trainer.train(sentence_iterator=texts, model_writer=model, vocab_size=299, minloglevel=2)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    (folder / "sentencepiece.bpe.model").write_bytes(model.getvalue())
    edit_json(folder / "config.json", bos_token_id=0, eos_token_id=2)
    return folder


def nomic(folder):
    edit_json(with_word_pieces(save_encoder(folder, "nomic_bert")) / "config.json", **NOMIC)
    return folder


def qwen3(folder):
    return with_bytes(save_tiny(folder, "qwen3"), "<|im_start|>", "<|im_end|>")


CASES = {
    "bert": lambda x: save_recipe(
        with_word_pieces(save_encoder(x)),
        {"pooling_mode_cls_token": True},
        ("Transformer", "Pooling", "Normalize"),
    ),
    "bert, cased": lambda x: with_word_pieces(save_encoder(x, "bert", "ForMaskedLM"), lower=False),
    "roberta": lambda x: with_bytes(
        save_encoder(x, "roberta", CLASSIFIER, num_labels=1, type_vocab_size=1),
        *("<s>", "</s>", "{0} $A {1} {1} $B {1}"),
    ),
    "xlm-roberta": lambda x: with_unigram(
        save_encoder(x, "xlm-roberta", CLASSIFIER, num_labels=1, type_vocab_size=1)
    ),
    "distilbert": lambda x: with_word_pieces(save_encoder(x, "distilbert", CLASSIFIER, **LABELS)),
    "nomic_bert": nomic,
    "modernbert": lambda x: with_bytes(save_encoder(x, "modernbert")),
    "modernbert, reranker": lambda x: with_bytes(
        save_encoder(x, "modernbert", CLASSIFIER, num_labels=1)
    ),
    "embeddinggemma": lambda x: with_bytes(save_embedding_gemma(x)),
    "qwen3": lambda x: save_recipe(
        qwen3(x), {"pooling_mode_lasttoken": True}, ("Transformer", "Pooling", "Normalize")
    ),
}
OTHERS = {
    "qwen3-reranker": qwen3,
    "bert, classifier": lambda x: with_word_pieces(save_encoder(x, "bert", CLASSIFIER, **LABELS)),
}


def assert_same_model(file, folder, **options):
    ours, original = LLM(file, dtype="bfloat16"), LLM(folder, **options)
    for got, want in zip(*(llm.encode(TEXTS, **QUIET) for llm in (ours, original)), strict=True):
        assert got.prompt_token_ids == want.prompt_token_ids
        assert got.outputs.data == pytest.approx(want.outputs.data, abs=1e-6)
    if head := original._pooler.head:
        assert ours._pooler.head.labels == head.labels
    if head and len(head.labels) == 1:
        [got], [want] = (llm.score(*TEXTS, **QUIET) for llm in (ours, original))
        assert (got.prompt_token_ids, got.outputs) == (want.prompt_token_ids, want.outputs)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    converter_folder()
    root = tmp_path_factory.mktemp("converted")
    folders = {name: save(root / name) for name, save in (CASES | OTHERS).items()}
    convert(folders.values())
    return folders


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_file_from_the_real_converter(name, converted):
    assert_same_model(converted[name] / "model.gguf", converted[name])


@pytest.mark.slow
def test_the_real_converters_reranker(converted):
    file = converted["qwen3-reranker"] / "model.gguf"
    written = gguf.GGUFReader(file).fields["tokenizer.chat_template.rerank"].contents()
    template = written.format(query="{{ messages[0].content }}", document="{{messages[1].content}}")
    assert_same_model(file, file.parent, convert="classify", chat_template=template + "\n")


@pytest.mark.slow
def test_the_real_converter_drops_a_layer_of_berts_classifier(converted):
    with pytest.raises(SetupError, match="lost one of its two layers"):
        LLM(converted["bert, classifier"] / "model.gguf")


def save_encoder_gguf(folder, kind, values, tokens=None):
    """With the tensor names of the gguf package."""
    config = transformers.AutoConfig.from_pretrained(folder)
    writer = gguf.GGUFWriter(folder / "model.gguf", kind)
    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
    }
    metadata = {f"{kind}.{key}": value for key, value in (sizes | values).items()}
    for key, value in (metadata | (tokens or vocabulary_of(folder, config.vocab_size))).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    [architecture] = (one for one, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.removeprefix("model.").removeprefix("bert.")
        name = name.replace("classifier", "classifier.out_proj")
        if theirs := names.get_name(name, (".weight", ".bias")):
            writer.add_tensor(theirs, tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


@pytest.mark.parametrize("case", ["bert", "bert, cased"])
def test_word_pieces_in_a_file_that_does_not_state_their_case(case, tmp_path):
    pieces = json.loads((CASES[case](tmp_path) / "tokenizer.json").read_text())["model"]["vocab"]
    marked = [x if id < 5 else x[2:] if x[:2] == "##" else f"▁{x}" for x, id in pieces.items()]
    spare = 301 - len(marked)
    tokens = {
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.tokens": marked + ["[PAD]"] * spare,
        "tokenizer.ggml.token_type": [3] * 5 + [1] * (len(marked) - 5) + [5] * spare,
    }
    values = {"attention.layer_norm_epsilon": 1e-12, "pooling_type": 2 if case == "bert" else None}
    assert_same_model(save_encoder_gguf(tmp_path, "bert", values, tokens), tmp_path)


def test_a_modernbert_that_reranks(tmp_path):
    values = {
        "attention.layer_norm_epsilon": 1e-5,
        "attention.sliding_window": 22,
        "classifier.pooling_type": 2,
        "rope.freq_base": 1.6e5,
    }
    file = save_encoder_gguf(CASES["modernbert, reranker"](tmp_path), "modern-bert", values)
    assert_same_model(file, tmp_path)


def test_a_decoder_that_pools_or_reranks(tmp_path):
    save_gguf(
        qwen3(tmp_path), file := tmp_path / "a.gguf", "BF16", values={"qwen3.pooling_type": 3}
    )
    tokens = [[5, 6, 7]]
    assert np.array_equal(
        arrays(LLM(file), tokens), arrays(LLM(tmp_path, runner="pooling"), tokens)
    )
    values = {
        "qwen3.pooling_type": 4,
        "qwen3.classifier.output_labels": ["yes", "no"],
        "tokenizer.chat_template.rerank": '"{query}"\n{{ {document}?',
    }
    rows = load_file(tmp_path / "model.safetensors")["lm_head.weight"][[262, 260]].float().numpy()
    extra = {"cls.output.weight": rows}
    save_gguf(tmp_path, file := tmp_path / "b.gguf", "BF16", values=values, extra=extra)
    template = "\"{{ messages[0].content }}\"\n{{ '{{' }} {{ messages[1].content }}?"
    original = LLM(tmp_path, convert="classify", chat_template=template)
    [got], [want] = (llm.score(*TEXTS, **QUIET) for llm in (LLM(file), original))
    assert (got.prompt_token_ids, got.outputs) == (want.prompt_token_ids, want.outputs)
