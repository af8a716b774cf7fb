"""The tokenizers of BERT and XLM-RoBERTa, for the formats that store only their pieces."""

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import Unigram, WordPiece


def word_pieces(
    ids: dict[str, int], unknown: str, lowercase: bool = True, strip_accents: bool | None = None
) -> Tokenizer:
    tokenizer = Tokenizer(WordPiece(ids, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=strip_accents
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def unigram(
    scored: list[tuple[str, float]], unknown: int, character_map: bytes, adds_space: bool
) -> Tokenizer:
    tokenizer = Tokenizer(Unigram(scored, unknown, False))
    if character_map:
        tokenizer.normalizer = normalizers.Precompiled(character_map)
    scheme = "always" if adds_space else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return tokenizer
