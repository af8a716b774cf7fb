"""The original tokenizer, rebuilt from a GGUF file's list of tokens."""

import reprlib
from collections import Counter
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, normalizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from tokenmill.weights.gguf.header import GgufHeader
from tokenmill.weights.vocabulary import bpe, encoders

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)  # The types of token.
_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_FIM_KEYS = "fim_pre", "fim_suf", "fim_mid", "fim_pad", "fim_rep", "fim_sep"
# A file gives one id for each kind of end, and drops the others that its model lists.
_USUAL_ENDS = {
    "[EOS]",
    "[EOT]",
    "<end_of_turn>",
    "<eos>",
    "<|call|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<turn|>",
}
# Control tokens of Gemma's, which files have as text.
_ALWAYS_CONTROL = {"<start_of_turn>", "<end_of_turn>", '<|"|>'} | {
    marker
    for name in ("channel", "tool_call", "tool_response")
    for marker in (f"<|{name}>", f"<{name}|>")
}
_ALWAYS_CONTROL |= {"<start_of_image>", "<image_soft_token>", "<end_of_image>"}
_ENCODERS = "bert", "modern-bert", "nomic-bert"
_PHI3_KEEPS_SPACE = {"<unk>", "<s>", "<|endoftext|>"}  # Its other added tokens take what follows.


class _Style(NamedTuple):
    """What `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]  # Each cuts the text further into words.
    whole_words: bool = False  # A word that is a token needs no merges.
    composed: bool = False  # The text is put in NFC.
    bos: bool = False  # For a file that does not say.


_STYLES = {
    name: style
    for names, style in {
        "gpt-2 granite-docling roberta-bpe": _Style((bpe.GPT2,)),
        "modern-bert": _Style((bpe.GPT2,), composed=True),
        "smollm starcoder refact": _Style((r"\p{N}", bpe.GPT2)),
        "llama-bpe llama3 llama-v3 lfm2": _Style((bpe.LLAMA3,), whole_words=True, bos=True),
        "smaug-bpe glm4 glm5": _Style((bpe.LLAMA3,), whole_words=True),
        "dbrx chatglm-bpe": _Style((bpe.LLAMA3,)),
        "qwen2 deepseek-r1-qwen": _Style((bpe.QWEN2,), composed=True),
        "qwen35": _Style((bpe.QWEN35,), composed=True),
        "gpt-4o llama4": _Style((bpe.O200K,), whole_words=True),
        "minimax-m2": _Style((bpe.O200K,), composed=True),
        "kimi-k2": _Style((bpe.KIMI,), whole_words=True),
        "deepseek-v3": _Style((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", bpe.DEEPSEEK3)),
        "tekken pixtral": _Style((bpe.TEKKEN,), whole_words=True, bos=True),
        "deepseek-coder": _Style(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
        ),
    }.items()
    for name in names.split()
}


def _word_piece(token: str, type: int) -> str:
    """A file marks the pieces that start a word, where WordPiece marks the others."""
    if type in (_CONTROL, _UNKNOWN):
        return token
    return token[1:] if token.startswith("▁") and token != "▁" else f"##{token}"


class GgufVocabulary:
    """A file's tokens, for an embedding of so many `rows`, and what it says of them."""

    def __init__(self, header: GgufHeader, rows: int) -> None:
        self._header = header
        tokens = header.items("tokenizer.ggml.tokens", str, rows)
        types = header.items("tokenizer.ggml.token_type", int, rows)
        while rows and types[rows - 1] == _UNUSED:  # Padding up to the embedding's size.
            rows -= 1
        self._tokens = tokens[:rows]
        self._types = [
            _CONTROL if tokens[id] in _ALWAYS_CONTROL else types[id] for id in range(rows)
        ]
        if header.get("tokenizer.ggml.model", str) == "bert":
            self._tokens = list(map(_word_piece, self._tokens, self._types))

    def named_tokens(self) -> dict[str, str]:
        ids = {name: self._id(key) for key, name in _NAMES.items()}
        return {name: self._tokens[id] for name, id in ids.items() if id is not None}

    def fim_tokens(self) -> dict[str, str]:
        """The older keys, such as `prefix_token_id`, are not read: many files have wrong ones."""
        ids = {key: self._id(key) for key in _FIM_KEYS}
        return {f"{key}_token": self._tokens[id] for key, id in ids.items() if id is not None}

    def end_ids(self) -> list[int]:
        named = (id for key in ("eos", "eot", "eom") if (id := self._id(key)) is not None)
        usual = {text: id for id, text in self._of_type(_CONTROL).items() if text in _USUAL_ENDS}
        within = usual.get("<|end|>") if "<|return|>" in usual else None  # Harmony goes on.
        return sorted(id for id in {*named, *usual.values()} if id != within)

    def tokenizer(self) -> Tokenizer:
        ids = {token: id for id, token in enumerate(self._tokens)}
        if len(ids) < len(self._tokens):
            [(token, _)] = Counter(self._tokens).most_common(1)
            raise self._header.damaged(f"the token {reprlib.repr(token)} comes twice")
        kind = self._header.need("tokenizer.ggml.model", str)
        models = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._gemma4}
        models |= {"bert": self._word_pieces, "t5": self._unigram}
        if kind not in models:
            raise self._header.unsupported(f"the tokenizer {reprlib.repr(kind)}")
        tokenizer = models[kind](ids)
        is_encoder = self._header.get("general.architecture", str) in _ENCODERS
        tokenizer.post_processor = self._encoder_frame(ids) if is_encoder else self._frame()
        phi3 = kind == "llama" and self._header.get("general.architecture", str) == "phi3"
        added = [
            AddedToken(
                text,
                special=type != _USER_DEFINED,
                normalized=False,
                lstrip=is_encoder and text in ("[MASK]", "<mask>"),
                rstrip=phi3 and text not in _PHI3_KEEPS_SPACE,
            )
            for type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            for text in self._of_type(type).values()
        ]
        tokenizer.add_tokens(added)
        return tokenizer

    def _byte_level(self, ids: dict[str, int]) -> Tokenizer:
        name = self._header.get("tokenizer.ggml.pre", str) or "default"
        if not (style := _STYLES.get(name)):
            choices = f"use one of {', '.join(_STYLES)}"
            raise self._header.unsupported(f"the pre-tokenizer {reprlib.repr(name)}", choices)
        model = BPE(ids, self._merges(ids), ignore_merges=style.whole_words)
        tokenizer = bpe.byte_level(model, style.patterns)
        if style.composed or self._header.get("tokenizer.ggml.normalizer.nfc", bool):
            tokenizer.normalizer = normalizers.NFC()
        return tokenizer

    def _merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        merges, key = [], "tokenizer.ggml.merges"
        only_bytes = len(self._of_type(_NORMAL)) <= 256  # Writers leave out an empty list.
        if only_bytes and key not in self._header.values:
            return []
        for merge in self._header.items(key, str):
            left, _, right = merge.partition(" ")
            if left not in ids or right not in ids or left + right not in ids:
                raise self._header.damaged(f"the merge {reprlib.repr(merge)} lacks its tokens")
            merges.append((left, right))
        return merges

    def _gemma4(self, ids: dict[str, int]) -> Tokenizer:
        """SentencePiece's spelling, with merges that the file lists."""
        return self._with_byte_fallback(ids, self._merges(ids), spaces=0)

    def _sentencepiece(self, ids: dict[str, int]) -> Tokenizer:
        """Any two neighbours that spell a piece merge, those with the highest score first."""
        scores = self._scores()
        pieces = sorted(self._of_type(_NORMAL).values(), key=lambda piece: -scores[ids[piece]])
        spaces = int(self._header.get("tokenizer.ggml.add_space_prefix", bool) is not False)
        return self._with_byte_fallback(ids, bpe.implied_merges(pieces, ids), spaces)

    def _word_pieces(self, ids: dict[str, int]) -> Tokenizer:
        """Older files do not say whether text is put in lower case, but their pieces show it."""
        lowercase = self._header.get("tokenizer.ggml.normalizer.lowercase", bool)
        return encoders.word_pieces(
            ids,
            self._tokens[self._special(ids, "[UNK]", "unknown")],
            "A" not in ids if lowercase is None else lowercase,
            self._header.get("tokenizer.ggml.normalizer.strip_accents", bool),
        )

    def _unigram(self, ids: dict[str, int]) -> Tokenizer:
        header, key = self._header, "tokenizer.ggml.precompiled_charsmap"
        listed = header.items(key, int) if key in header.values else []
        character_map = bytes(x & 255 for x in listed)
        scored = list(zip(self._tokens, self._scores(), strict=False))
        unknown = self._special(ids, "<unk>", "unknown")
        adds_space = header.get("tokenizer.ggml.add_space_prefix", bool) is not False
        try:
            return encoders.unigram(scored, unknown, character_map, adds_space)
        except Exception as error:  # The library raises nothing narrower.
            raise header.damaged(f"{key} cannot be read") from error

    def _scores(self) -> list[float]:
        scores = self._header.items("tokenizer.ggml.scores", float)
        if len(scores) < len(self._tokens):
            raise self._header.damaged("tokenizer.ggml.scores has fewer entries than the tokens")
        return scores

    def _with_byte_fallback(
        self, ids: dict[str, int], merges: list[tuple[str, str]], spaces: int
    ) -> Tokenizer:
        """It puts so many `spaces` before a text."""
        unknown = next(iter(self._of_type(_UNKNOWN).values()), None)
        tokenizer = Tokenizer(BPE(ids, merges, unk_token=unknown, byte_fallback=True))
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁")] * spaces + [normalizers.Replace(" ", "▁")]
        )
        to_text = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*to_text, decoders.Strip(" ", spaces)])
        return tokenizer

    def adds(self, key: str) -> bool:
        """Whether the file asks for its "bos" before each prompt, or its "eos" after."""
        style = _STYLES.get(self._header.get("tokenizer.ggml.pre", str) or "")
        kind = self._header.get("tokenizer.ggml.model", str)
        usual = key == "bos" and (kind == "llama" or bool(style and style.bos))
        wanted = self._header.values.get(f"tokenizer.ggml.add_{key}_token", usual)
        wanted = wanted or (key, kind) == ("bos", "gemma4")  # Its first files said no.
        return bool(wanted) and self._id(key) is not None

    def _frame(self) -> TemplateProcessing:
        parts, added = ["bos", "$A", "eos"], []
        for key in "bos", "eos":
            if self.adds(key) and (id := self._id(key)) is not None:
                added.append({"id": key, "ids": [id], "tokens": [self._tokens[id]]})
            else:
                parts.remove(key)
        return TemplateProcessing(single=parts, special_tokens=added)

    def _encoder_frame(self, ids: dict[str, int]) -> TemplateProcessing:
        """RoBERTa's has two separators between a pair, and BERT's gives the second a type."""
        own = {"cls": self._special(ids, "[CLS]", "bos"), "sep": self._special(ids, "[SEP]", "eos")}
        second = "sep $B sep" if self._tokens[own["cls"]] == "<s>" else "$B:1 sep:1"
        added = [{"id": key, "ids": [id], "tokens": [self._tokens[id]]} for key, id in own.items()]
        return TemplateProcessing("cls $A sep", f"cls $A sep {second}", added)

    def _special(self, ids: dict[str, int], usual: str, key: str) -> int:
        """The id of a token that the tokenizer needs: by its usual text, or else by its key."""
        if (id := ids.get(usual, self._id(key))) is None:
            raise self._header.damaged(f"it lacks tokenizer.ggml.{key}_token_id")
        return id

    def _of_type(self, type: int) -> dict[int, str]:
        return {id: self._tokens[id] for id, its in enumerate(self._types) if its == type}

    def _id(self, key: str) -> int | None:
        """Some files write -1, or the id of padding, for a token that they do not have."""
        id = self._header.get(f"tokenizer.ggml.{key}_token_id", int)
        return id if id is not None and 0 <= id < len(self._tokens) else None
