"""Parts of BPE tokenizers, for the formats that store less than tokenizer.json does."""

from collections.abc import Container, Iterable, Sequence

from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

# Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_SPELLING = {byte: character for character, byte in BYTE_OF.items()}


def _words(words: str, digits: str, after: str = r"\r\n", letters: str = r"\p{L}") -> str:
    """A pattern that cuts text into words. `after` may follow a run of punctuation."""
    return rf"{words}|{digits}| ?[^\s{letters}\p{{N}}]+[{after}]*|\s*[\r\n]+|\s+(?!\S)|\s+"


_SUFFIX, _LEAD = "'s|'t|'re|'ve|'m|'ll|'d", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ANY_CASE = rf"(?i:{_SUFFIX})|{_LEAD}\p{{L}}+"
_BY_CASE = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_WITH_SUFFIX = "|".join(f"{word}(?i:{_SUFFIX})?" for word in _BY_CASE.split("|"))
_MARKED = r"\p{L}\p{M}"

DEEPSEEK3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT2 = _SUFFIX + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
KIMI = _words(r"\p{Han}+|" + _WITH_SUFFIX.replace(r"\p{M}]", r"\p{M}&&\P{Han}]"), r"\p{N}{1,3}")
LLAMA3 = _words(_ANY_CASE, r"\p{N}{1,3}")
O200K = _words(_WITH_SUFFIX, r"\p{N}{1,3}", r"\r\n/")
QWEN2 = _words(_ANY_CASE, r"\p{N}")
QWEN35 = _words(rf"(?i:{_SUFFIX})|{_LEAD}[{_MARKED}]+", r"\p{N}", letters=_MARKED)
TEKKEN = _words(_BY_CASE, r"\p{N}", r"\r\n/")


def byte_level(model: BPE, patterns: Iterable[str]) -> Tokenizer:
    """A byte-level tokenizer. Each pattern cuts the text further into words."""
    tokenizer = Tokenizer(model)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def implied_merges(ranked: Iterable[str], known: Container[str]) -> list[tuple[str, str]]:
    """Merges for a format that has none: any two tokens that spell a third, in its order."""
    return [
        (token[:cut], token[cut:])
        for token in ranked
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]


def from_ranks(ranked: Sequence[bytes], pattern: str, controls: Sequence[str] = ()) -> Tokenizer:
    """A tokenizer of tiktoken's kind, from its tokens in order. `controls` take the first ids."""
    tokens = [token.decode("latin-1").translate(_SPELLING) for token in ranked]
    ids = {token: id for id, token in enumerate([*controls, *tokens])}
    model = BPE(ids, implied_merges(tokens, set(tokens)), ignore_merges=True)
    tokenizer = byte_level(model, [pattern])
    tokenizer.add_special_tokens(list(controls))
    return tokenizer
