"""Each form of a folder's tokenizer gives the tokens that transformers gives."""

import base64
import io
import json
import random
import shutil
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers
from support import EOS, VOCABULARY, edit_json, run

import tokenmill.text
from tokenmill import LLM, SetupError
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.source import open_source

LINES = Path(tokenmill.text.__file__).with_name("calibration.txt").read_text().splitlines()
PIECES = ["The", " mill", " ", "   ", "\n", "\r\n", "\t", "12345", "I'M", "().", "é", "e\u0301"]
PIECES += ["東京", "🙂", "ﬁ", "▁", "\xa0", "नमस्ते", "<tool>", "<sep>", "<new>"]
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def assert_as_in_transformers(folder):
    source, theirs = open_source(str(folder)), transformers.AutoTokenizer.from_pretrained(folder)
    ours, pieces = Tokenizer(source), PIECES + list(theirs.get_added_vocab())
    rng = random.Random(0)
    for text in LINES + ["".join(rng.choices(pieces, k=rng.randrange(9))) for _ in range(300)]:
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False), text
    assert ours.encode("a b", add_special_tokens=True) == theirs.encode("a b")
    pair, expected = (
        source.tokenizer().encode("a", "b"),
        theirs("a", "b", return_token_type_ids=True),
    )
    assert (pair.ids, pair.type_ids) == (expected.input_ids, expected.token_type_ids)
    assert (ours.size, ours.named_id("eos_token")) == (len(theirs), theirs.eos_token_id)
    assert ours.control_ids == {
        id for id, one in theirs.added_tokens_decoder.items() if one.special
    }


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def test_a_token_that_only_the_config_lists_is_read_whole_and_can_be_sampled(folder):
    listed = {str(VOCABULARY): {"content": "<tool>", "special": False, "normalized": False}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed)
    result = run(LLM(folder), "a<tool>", max_tokens=1, logit_bias={VOCABULARY: 100})
    assert result.prompt_token_ids[2:] == [VOCABULARY]
    assert result.outputs[0].text == "<tool>"


@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"added_tokens_decoder": {"260": {"content": "<new>"}, "258": {"content": "<sep>"}}}, {}),
        ({"added_tokens_decoder": {EOS: {"content": "</s>", "special": True, "rstrip": True}}}, {}),
        ({"additional_special_tokens": ["<tool>"], "pad_token": "<sep>"}, {}),
        ({"extra_special_tokens": {"tool_token": "<tool>"}}, {}),
        ({}, {"added_tokens": {"<tool>": 259, "<new>": 258}}),
        ({}, {"special_tokens_map": {"eos_token": {"content": "<sep>", "lstrip": True}}}),
        ({"added_tokens_decoder": {}}, {"special_tokens_map": {"pad_token": "<sep>"}}),
        ({"add_bos_token": False, "add_eos_token": True}, {}),
    ],
)
def test_the_settings_beside_tokenizer_json(folder, settings, files):
    edit_json(folder / "tokenizer_config.json", **settings)
    write(folder, **files)
    assert_as_in_transformers(folder)


@pytest.fixture(scope="module")
def byte_pairs():
    trained = tokenizers.ByteLevelBPETokenizer()
    specials = ["<|endoftext|>", "<s>", "</s>", "<unk>", "<pad>", "<mask>"]
    trained.train_from_iterator(
        LINES + PIECES * 3, 600, show_progress=False, special_tokens=specials
    )
    return trained


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {}),
        ("gpt2", {"add_prefix_space": True, "add_bos_token": True}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer", "eos_token": "</s>", "add_eos_token": True}),
        ("qwen2", {"added_tokens_decoder": {"600": {"content": "<tool>"}}}),
        ("qwen3_5_text", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("roberta", {}),
    ],
)
def test_vocab_json_with_merges(byte_pairs, tmp_path, kind, settings):
    byte_pairs.save_model(str(tmp_path))
    write(tmp_path, config={"model_type": kind}, tokenizer_config=settings)
    assert_as_in_transformers(tmp_path)


@pytest.mark.parametrize(
    "settings", [{}, {"do_lower_case": False, "tokenize_chinese_chars": False}]
)
@pytest.mark.parametrize("with_json", [False, True])
def test_vocab_txt(tmp_path, settings, with_json):
    trained = tokenizers.BertWordPieceTokenizer(lowercase=False)
    trained.train_from_iterator(LINES + PIECES, 500, show_progress=False)
    trained.save_model(str(tmp_path))
    write(tmp_path, config={"model_type": "bert"})
    if with_json:  # It says lower case, and the settings overrule it.
        transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    write(tmp_path, tokenizer_config=settings)
    assert_as_in_transformers(tmp_path)


def train_sentencepiece(file, **settings):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=(model := io.BytesIO()),
        **{"vocab_size": 600, "hard_vocab_limit": False, "minloglevel": 2} | settings,
    )
    file.write_bytes(model.getvalue())


BPE = {"model_type": "bpe", "byte_fallback": True, "user_defined_symbols": ["<tool>"]}
RAW = BPE | {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
GEMMA = {"bos_piece": "<bos>", "eos_piece": "<eos>", "control_symbols": ["<pad>", "<mask>"]}
LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}


@pytest.mark.parametrize(
    ("kind", "settings", "training"),
    [
        ("llama", LLAMA, RAW),
        ("llama", LLAMA | {"legacy": True}, BPE),
        ("llama", LLAMA | {"add_prefix_space": False}, RAW),
        ("llama", {}, BPE),
        ("llama", {}, {"model_type": "unigram"}),
        ("mistral", LLAMA, RAW),
        ("phi3", LLAMA | {"legacy": False, "added_tokens_decoder": {3: {"content": "<new>"}}}, RAW),
        ("gemma2", {"add_bos_token": True}, RAW | GEMMA | {"add_dummy_prefix": False}),
        ("xlm-roberta", {}, {"model_type": "unigram"}),
    ],
)
def test_a_sentencepiece_model(tmp_path, kind, settings, training):
    name = "sentencepiece.bpe.model" if kind == "xlm-roberta" else "tokenizer.model"
    train_sentencepiece(tmp_path / name, **training)
    write(tmp_path, config={"model_type": kind}, tokenizer_config=settings)
    assert_as_in_transformers(tmp_path)


def ranked_bytes():
    words = sorted(
        {f" {word}".encode() for word in " ".join(LINES).split()[:200] if word.isalpha()}
    )
    starts = sorted({word[:end] for word in words for end in range(2, len(word) + 1)}, key=len)
    return [base64.b64encode(t).decode() for t in [*(bytes([b]) for b in range(256)), *starts]]


def test_tekken_json(tmp_path):
    controls = ["<unk>", "<s>", "</s>", "[INST]"]
    tekken = {
        "config": {"pattern": WORDS, "default_vocab_size": 500, "default_num_special_tokens": 9},
        "vocab": [{"rank": rank, "token_bytes": one} for rank, one in enumerate(ranked_bytes())],
        "special_tokens": [{"rank": rank, "token_str": one} for rank, one in enumerate(controls)],
    }
    settings = LLAMA | {"bos_token": "<s>", "eos_token": "</s>"}
    write(tmp_path, config={"model_type": "mistral"}, tekken=tekken, tokenizer_config=settings)
    assert_as_in_transformers(tmp_path)

    (tmp_path / "tokenizer_config.json").unlink()
    alone = Tokenizer(open_source(str(tmp_path)))
    assert alone.encode("[INST]a", add_special_tokens=True) == [1, 3, 9 + ord("a")]
    assert alone.named_id("eos_token") == 2


def test_a_tiktoken_model(tmp_path):
    lines = [f"{token} {rank}\n" for rank, token in enumerate(ranked_bytes())]
    (tmp_path / "tokenizer.model").write_text("".join(lines))
    listed = {len(lines) + 2: {"content": "<sep>", "special": True}}
    write(tmp_path, tokenizer_config={"added_tokens_decoder": listed})
    tokenizer, word = Tokenizer(open_source(str(tmp_path))), base64.b64decode(ranked_bytes()[-1])
    assert tokenizer.encode(f"a{word.decode()}<sep>") == [97, len(lines) - 1, len(lines) + 2]


def test_kimis_tiktoken_model_cuts_words_its_own_way(tmp_path):
    """Han characters make words apart, and so does a capital after a small letter."""
    merged = [text.encode() for text in ("aB", "中", "a中")]
    tokens = [*(bytes([byte]) for byte in range(256)), merged[1][:2], *merged]
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    for kind, expected in (None, [[257], [259]]), ("TikTokenTokenizer", [[97, 66], [97, 258]]):
        write(tmp_path, tokenizer_config={"tokenizer_class": kind})
        tokenizer = Tokenizer(open_source(str(tmp_path)))
        assert [tokenizer.encode(text) for text in ("aB", "a中")] == expected


def test_a_model_runs_the_same_without_tokenizer_json(folder, tiny_llm):
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", add_bos_token=True)
    llm, expected = LLM(folder), run(tiny_llm, "Hi</s>", seed=0)
    assert run(llm, "Hi</s>", seed=0).outputs == expected.outputs
    assert llm.get_tokenizer().encode("Hi</s>") == expected.prompt_token_ids


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no tokenizer.* vocab.json with merges.txt"),
        ({"tokenizer.model": "nonsense"}, "tokenizer.model cannot be read"),
        ({"tokenizer.model": "version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        ({"tekken.json": "{}"}, "tekken.json cannot be read"),
        ({"vocab.json": '{"a": 0}', "merges.txt": ""}, "tokenizer_class 'TokenizersBackend'"),
    ],
)
def test_a_tokenizer_that_cannot_be_read_says_why(folder, files, message):
    (folder / "tokenizer.json").unlink()
    for name, text in files.items():
        (folder / name).write_text(text)
    with pytest.raises(SetupError, match=message):
        LLM(folder)
