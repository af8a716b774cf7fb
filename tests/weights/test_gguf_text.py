"""A tokenizer rebuilt from GGUF metadata, against the original."""

import json
import os
import random
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
import transformers
from support import BOS, EOS, SMOL
from support.gguf_converter import converter_folder
from support.gguf_files import save_gguf, vocabulary_of
from support.sentencepiece_files import save_sentencepiece

from tokenmill import LLM
from tokenmill.bench.runner import read_graph
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.prompt import Prompt, encode_prompt
from tokenmill.text.template import Chat, ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.gguf.header import GgufHeader, read_header
from tokenmill.weights.gguf.vocabulary import GgufVocabulary
from tokenmill.weights.source import open_source
from tokenmill.weights.tensor import to_floats

SMOL3 = "HuggingFaceTB/SmolLM3-3B"
BITS = [
    *["the", "a", "he", "I'LL", "don't", "camelCase", "naïve", "e\u0301", "किताब", "世界"],
    *["🦜", "👩\u200d👧", "1", "2024", "1234567", "½", "٣", "...", "?!", "/"],
    *[" ", " ", "   ", "\n", "\r\n", "\n\n", "\t", "\u00a0", "\x00", "\ufeff", " việc", " nhiều"],
    *["<s>", "</s>", "<|im_end|>", "<|im_start|>", "<think>", "[PAD300]", "<0x41>"],
]
AWKWARD = ["", *("".join(random.Random(seed).choices(BITS, k=12)) for seed in range(300))]
MESSAGES = [{"role": "user", "content": "  2024 + 17? <|im_end|>\n\n"}]


def rebuilt(values):
    header = GgufHeader(Path("model.gguf"), values, {})
    return GgufVocabulary(header, len(values["tokenizer.ggml.tokens"])).tokenizer()


def assert_same(ours, theirs):
    assert ours.get_vocab() == theirs.get_vocab()
    for text in AWKWARD:
        ids = theirs.encode(text).ids
        assert ours.encode(text).ids == ids, text
        for skip in True, False:
            assert ours.decode(ids, skip) == theirs.decode(ids, skip)


@pytest.mark.parametrize(("model", "pre"), [(SMOL, "smollm"), (SMOL3, "smaug-bpe")])
def test_a_byte_level_tokenizer(model, pre):
    source = open_source(model)
    original = source.tokenizer()
    values = vocabulary_of(source.folder, original.get_vocab_size() + 5, pre)
    assert_same(rebuilt(values), original)


@pytest.mark.parametrize(
    ("pre", "kind"),
    [
        ("gpt-2", transformers.GPT2Tokenizer),
        ("qwen2", transformers.Qwen2Tokenizer),
        ("qwen35", transformers.Qwen3_5Tokenizer),
    ],
)
def test_text_is_cut_into_words_as_by_transformers(pre, kind, tiny):
    def words(tokenizer, text):
        text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
        return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]

    ours, theirs = rebuilt(vocabulary_of(tiny, 301, pre)), kind().backend_tokenizer
    assert [words(ours, text) for text in AWKWARD] == [words(theirs, text) for text in AWKWARD]


def test_a_sentencepiece_tokenizer(tmp_path):
    """The last of the tokens has a score that puts its merge before an earlier one's."""
    source = json.loads((save_sentencepiece(tmp_path) / "tokenizer.json").read_text())
    pieces = [*source["model"]["vocab"], "▁th"]
    source["model"]["vocab"]["▁th"] = len(pieces) - 1
    source["model"]["merges"][2:2] = [["▁t", "h"]]
    source["model"]["merges"] += [["▁th", "e"]]
    for added in source["added_tokens"]:
        added["normalized"] = False  # GGUF has no such flag.
    original = tokenizers.Tokenizer.from_str(json.dumps(source))
    original.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    scores, Type = {"▁a": -1.0, "▁t": -2.0, "▁th": -3.0, "he": -4.0}, gguf.TokenType
    types = [Type.UNKNOWN, Type.CONTROL, Type.CONTROL] + [Type.BYTE] * 256
    ours = rebuilt(
        {
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": pieces,
            "tokenizer.ggml.scores": [scores.get(piece, -9.0) for piece in pieces],
            "tokenizer.ggml.token_type": types + [Type.NORMAL] * (len(pieces) - len(types)),
            "tokenizer.ggml.bos_token_id": 1,
        }
    )
    assert_same(ours, original)


def test_gemma_4s_tokenizer():
    """Its files have the markers of calls as text, and the first ones asked for no BOS."""
    controls, merges = (
        ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|tool_call>"],
        ["▁ t", "h e", "▁t he", "▁ ▁", "\n \n"],
    )
    pieces = [*"▁thea\n", *(merge.replace(" ", "") for merge in merges)]
    tokens = [*controls, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    original = transformers.GemmaTokenizer(
        vocab={token: id for id, token in enumerate(tokens)},
        merges=[tuple(merge.split(" ")) for merge in merges],
        extra_special_tokens=["<|tool_call>"],
        add_bos_token=True,
    ).backend_tokenizer
    ours = rebuilt(
        {
            "tokenizer.ggml.model": "gemma4",
            "tokenizer.ggml.tokens": tokens,
            "tokenizer.ggml.merges": merges,
            "tokenizer.ggml.token_type": [3] * 5 + [4] + [6] * 256 + [1] * len(pieces),
            "tokenizer.ggml.bos_token_id": 2,
            "tokenizer.ggml.add_bos_token": False,
        }
    )
    assert_same(ours, original)
    assert ours.decode(ours.encode("a<|tool_call> the").ids) == "a the"


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("deepseek-v3", ["I", "'ll", " ", "123", "4", "世界の", "camelCase", ".py", " ?/\n"]),
        ("kimi-k2", ["I'll", " ", "123", "4", "世界", "のcamel", "Case", ".py", " ?/\n"]),
        ("glm4", ["I", "'ll", " ", "123", "4", "世界のcamelCase", ".py", " ?/\n"]),
        ("llama4", ["I'll", " ", "123", "4", "世界のcamel", "Case", ".py", " ?/\n"]),
    ],
)
def test_where_a_style_cuts_text(pre, words, tiny):
    text = "".join(words)
    cut = rebuilt(vocabulary_of(tiny, 301, pre)).pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in cut] == words


@pytest.mark.slow
def test_a_real_vocabulary_gives_the_ids_that_llama_cpp_has_on_record():
    file = converter_folder() / "models/ggml-vocab-gemma-4.gguf"
    tokenizer = rebuilt(read_header(file).values)
    texts, ids = (Path(f"{file}.{end}").read_bytes().decode() for end in ("inp", "out"))
    texts = texts.split("\n__ggml_vocab_test__\n")
    assert len(texts) > 40
    for text, line in zip(texts, ids.splitlines(), strict=True):
        assert tokenizer.encode(text, add_special_tokens=False).ids == list(map(int, line.split()))


def test_only_control_tokens_are_shielded(tiny, tmp_path):
    values = vocabulary_of(tiny, 301)
    values["tokenizer.ggml.tokens"][258:260] = "<think>", "<|eot_id|>"
    values["tokenizer.ggml.token_type"][258:260] = 4, 3
    values["tokenizer.ggml.add_eos_token"] = True
    save_gguf(tiny, file := tmp_path / "model.gguf", values=values)
    tokenizer = Tokenizer(source := open_source(str(file)))
    text = "<think><|eot_id|>"
    assert tokenizer.encode(text, add_special_tokens=True) == [BOS, 258, 259, EOS]
    shielded = tokenizer.encode(tokenizer.shield(text))
    assert (shielded[0], len(shielded), tokenizer.decode(shielded)) == (258, 11, text)
    assert tokenizer.size == 260
    assert source.generation_config()["eos_token_id"] == [EOS, 259]


def with_controls(tiny, *texts):
    values = vocabulary_of(tiny, 301)
    values["tokenizer.ggml.tokens"][258 : 258 + len(texts)] = texts
    values["tokenizer.ggml.token_type"][258 : 258 + len(texts)] = [3] * len(texts)
    return values


@pytest.mark.parametrize(
    ("texts", "ends"),
    [
        (["<|user|>", "<|end|>"], [259]),
        (["<start_of_turn>", "<end_of_turn>"], [259]),
        (["<|turn>", "<turn|>", "<|tool_response>"], [259, 260]),
        (["<|return|>", "<|end|>", "<|call|>"], [258, 260]),
    ],
)
def test_what_ends_a_turn(tiny, texts, ends):
    header = GgufHeader(Path("model.gguf"), with_controls(tiny, *texts), {})
    assert GgufVocabulary(header, 301).end_ids() == [EOS, *ends]


def test_gemmas_turns_are_control_tokens_whatever_a_file_says(tiny):
    values = with_controls(tiny, "<start_of_turn>")
    values["tokenizer.ggml.token_type"][258] = 1
    assert rebuilt(values).encode("<start_of_turn>").ids == [BOS, 258]


@pytest.mark.parametrize(("kind", "after"), [("phi3", ["a"]), ("llama", ["\n", "a"])])
def test_only_phi_3_drops_the_space_after_a_control_token(kind, after):
    values = {
        "general.architecture": kind,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<|user|>", "\n", "a"],
        "tokenizer.ggml.scores": [0.0] * 3,
        "tokenizer.ggml.token_type": [3, 1, 1],
        "tokenizer.ggml.add_space_prefix": False,
    }
    ids = rebuilt(values).encode("<|user|>\na").ids
    assert [values["tokenizer.ggml.tokens"][id] for id in ids] == ["<|user|>", *after]


def test_get_tokenizer(tiny, tiny_llm, tmp_path):
    save_gguf(tiny, file := tmp_path / "model.gguf")
    ours, theirs = LLM(file).get_tokenizer(), tiny_llm.get_tokenizer()
    assert ours.apply_chat_template(MESSAGES) == theirs.apply_chat_template(MESSAGES)
    assert (ours.encode("Hi é"), ours.eos_token_id) == (theirs.encode("Hi é"), EOS)


@pytest.fixture
def real_files():
    """SmolLM2-Instruct as llama.cpp writes it, under names such as 135M-Q4_K_M.gguf."""
    if not (folder := os.environ.get("TOKENMILL_TEST_GGUFS")):
        pytest.skip("TOKENMILL_TEST_GGUFS names no folder")
    files = sorted(Path(folder).glob("*.gguf"))
    assert files
    return {str(f): f"HuggingFaceTB/SmolLM2-{f.name.partition('-')[0]}-Instruct" for f in files}


@pytest.mark.slow
def test_real_files_tokenise_as_the_original(real_files):
    def chat(source):
        tokenizer, prompt = Tokenizer(source), Prompt(Chat(MESSAGES))
        return encode_prompt(
            prompt, ChatFormat(tokenizer, ChatTemplate.find(source, tokenizer, None)), 1 << 20
        )

    for file, model in real_files.items():
        ours, theirs = open_source(file), open_source(model)
        assert_same(ours.tokenizer(), theirs.tokenizer())
        assert chat(ours) == chat(theirs)


@pytest.mark.slow
def test_real_files_hold_the_original_weights(real_files):
    """Four bits err by a tenth of a weight's size, and rows in the wrong order by all of it."""

    def matrix(tensor):
        return np.vstack([to_floats(rows, tensor.dtype) for _, rows in tensor.slices()])

    for file, model in real_files.items():
        graph = read_graph(model)
        assert read_graph(file).attentions == graph.attentions
        ours, theirs = (open_source(one).tensors(graph.tensor_shapes()) for one in (file, model))
        for name in (name for name in ours if ".layers.1." in name and "_proj" in name):
            exact = matrix(theirs[name])
            assert (matrix(ours[name]) - exact).std() < 0.15 * exact.std(), (file, name)
