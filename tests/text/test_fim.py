"""Fill-in-the-middle prompts, in each family's layout."""

from types import SimpleNamespace

import pytest
import tokenizers
import transformers
from support import save_tokenizer
from support.gguf_files import save_gguf

from tokenmill.errors import PromptTooLong, RequestError
from tokenmill.text.fim import FimFormat, Infill, Snippet
from tokenmill.text.prompt import Prompt, encode_infill
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.source import open_source

QWEN = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|fim_pad|> <|repo_name|> <|file_sep|>"
BAR = "\N{FULLWIDTH VERTICAL LINE}"
BEGIN, HOLE, END = (f"<{BAR}fim▁{name}{BAR}>" for name in ("begin", "hole", "end"))
# As each model's card writes a prompt, with its tokens set apart.
CARDS = [
    "<|fim_prefix|> P <|fim_suffix|> S <|fim_middle|>",
    "<fim_prefix> P <fim_suffix> S <fim_middle>",
    f"{BEGIN} P {HOLE} S {END}",
    "<|code_prefix|> P <|code_suffix|> S <|code_middle|>",
    "<[fim-suffix]> S <[fim-prefix]> P <[fim-middle]>",
    "[SUFFIX] S [PREFIX] P",
]


def opened(inner):
    return Tokenizer(SimpleNamespace(tokenizer=lambda: inner, tokenizer_config=dict))


@pytest.fixture
def with_markers(tmp_path):
    """A token for each byte, and these. Qwen's and DeepSeek's are not marked as special."""
    save_tokenizer(tmp_path)

    def make(markers, normalized=False):
        inner = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        inner.add_tokens([tokenizers.AddedToken(one, normalized=normalized) for one in markers])
        return FimFormat.find(opened(inner))

    return make


def written(fim, infill, context=1000):
    return fim.tokenizer.whole_text(encode_infill(Prompt(infill), fim, context))


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("card", CARDS)
def test_a_familys_layout_and_its_tokens_in_users_code(card, normalized, with_markers):
    markers = [word for word in card.split() if len(word) > 1]
    fim = with_markers([*markers, "<|endoftext|>"], normalized)
    assert written(fim, Infill("P", "S")) == "<s>" + card.replace(" ", "")

    code = "".join([*markers, "<|endoftext|></s>é"])
    tokens = encode_infill(Prompt(Infill(code, code), add_special_tokens=False), fim, 1000)
    assert [fim.tokenizer.spelling(id) for id in tokens if id >= 256] == markers
    assert fim.tokenizer.whole_text(tokens).count(code) == 2


def test_a_model_needs_all_of_a_familys_tokens(with_markers):
    assert with_markers(["<|fim_prefix|>", "<|fim_suffix|>", "<fim_middle>"]) is None


@pytest.mark.parametrize("prefix", ["def a", "  a"])
def test_codellama_as_in_transformers(prefix):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁adef<>PRE"]
    merges = [("▁", "a"), ("▁", "<"), ("▁<", "P"), ("▁<P", "R"), ("▁<PR", "E"), ("▁<PRE", ">")]
    pieces += [*map("".join, merges), "▁<SUF>", "▁<MID>", "▁<EOT>"]
    theirs = transformers.CodeLlamaTokenizer({p: id for id, p in enumerate(pieces)}, merges)
    fim = FimFormat.find(opened(tokenizers.Tokenizer.from_str(theirs._tokenizer.to_str())))
    expected = theirs(prefix, suffix=" a").input_ids
    assert encode_infill(Prompt(Infill(prefix, " a")), fim, 100) == expected
    # The format has no space before a suffix, though transformers 5.27 puts one there.
    assert written(fim, Infill(prefix, "a")).endswith("<SUF>a▁<MID>")
    assert theirs.eot_id in fim.end_ids
    # Here the merges alone can reach the token.
    quoting = encode_infill(Prompt(Infill("a <PRE>", "a")), fim, 100)
    assert quoting.count(theirs.prefix_id) == 1
    assert " a <PRE>" in fim.tokenizer.whole_text(quoting)


def test_a_gguf_file_names_its_own_tokens(tiny, tmp_path):
    ids = {"pre": 1, "suf": 2, "mid": 3, "pad": 4}
    values = {f"tokenizer.ggml.fim_{name}_token_id": id for name, id in ids.items()}
    save_gguf(tiny, file := tmp_path / "model.gguf", values=values)
    fim = FimFormat.find(tokenizer := Tokenizer(open_source(str(file))))
    [a], [b] = map(tokenizer.encode, "ab")
    assert encode_infill(Prompt(Infill("a", "b"), False), fim, 100) == [1, a, 2, b, 3]
    assert fim.end_ids == set(ids.values())


def test_snippets_are_laid_out_as_in_llama_cpp(with_markers):
    infill = Infill("P", "S", [Snippet("a.py", "A\n"), Snippet("b.py", "B\n")])
    local = "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>"
    files = (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nA\n<|file_sep|>b.py\nB\n<|file_sep|>filename\n"
    )
    assert written(with_markers(QWEN.split()), infill) == f"<s>{files}{local}"
    plain = "\n\n--- snippet ---\n\nA\n\n\n--- snippet ---\n\nB\n"
    assert written(with_markers(QWEN.split()[:3]), infill) == f"<s>{plain}{local}"


def test_trimming_keeps_what_is_near_the_cursor_and_the_same_snippets(with_markers):
    fim, snippets = with_markers(QWEN.split()), [Snippet(name, name * 30) for name in "xyz"]
    long, short = "0123456789" * 900, "ab"
    heads = set()
    for prefix, suffix, kept in (long, long, (60, 20)), (short, long, (2, 78)), (long, "", (80, 0)):
        head, rest = written(fim, Infill(prefix, suffix, snippets, True), 195).split(QWEN[:14])
        assert rest == f"{prefix[-kept[0] :]}<|fim_suffix|>{suffix[: kept[1]]}<|fim_middle|>"
        heads.add(head)
    [head] = heads
    assert [snippet.text in head for snippet in snippets] == [False, True, True]


def test_a_prompt_past_the_limits_is_refused_before_it_is_tokenised(with_markers):
    fim = with_markers(QWEN.split())
    with pytest.raises(PromptTooLong, match="at least"):
        written(fim, Infill("a", "b" * 100_000))
    with pytest.raises(RequestError, match="20,000 control tokens"):
        written(fim, Infill("<|fim_pad|>" * 20_001, "", trims=True))
