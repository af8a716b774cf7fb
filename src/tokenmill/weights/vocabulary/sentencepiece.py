"""A tokenizer from a SentencePiece model, such as tokenizer.model."""

import re
import struct
from typing import Any, NamedTuple

from google.protobuf import empty_pb2, unknown_fields
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, Unigram

from tokenmill.weights.vocabulary.bpe import implied_merges
from tokenmill.weights.vocabulary.encoders import unigram
from tokenmill.weights.vocabulary.settings import TokenizerSettings

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # The types of piece.
_OWN_RULES = "mistral", "ministral", "mixtral", "phi3"


class _Piece(NamedTuple):
    text: str
    score: float
    type: int


class _Model(NamedTuple):
    pieces: list[_Piece]
    unigram: bool  # Otherwise BPE.
    character_map: bytes
    adds_space: bool  # Before the text.
    squeezes_spaces: bool


def read_sentencepiece(data: bytes, settings: TokenizerSettings) -> Tokenizer:
    model, stated = _parse(data), settings.stated
    if settings.kind == "XLMRoberta":
        return _xlm_roberta(model, settings)
    # In transformers these classes put their own rules in place of the file's. Mistral's and
    # Phi-3's folders name Llama's class too, but there the file's rules hold.
    if settings.kind in ("Llama", "Gemma") and not settings.model_type.startswith(_OWN_RULES):
        adds_space = settings.kind == "Llama" and stated.get("add_prefix_space") is not False
        model = model._replace(adds_space=adds_space)
        tokenizer = _tokenizer(model, legacy=bool(stated.get("legacy")))
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        user_defined = _texts(model, _USER_DEFINED)
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in user_defined])
        return tokenizer

    for id, token in settings.listed_tokens().items():  # It may give a spare piece a name.
        if 0 <= id < len(model.pieces):
            model.pieces[id] = model.pieces[id]._replace(text=token.content)
    legacy = bool(stated.get("legacy", True))
    tokenizer = _tokenizer(model, legacy, whole=_texts(model, _USER_DEFINED))
    steps = [normalizers.Precompiled(model.character_map)] if model.character_map else []
    changes = [(r"\A +| +\z", ""), (" +", " ")] if model.squeezes_spaces else []
    if model.adds_space and legacy:  # Metaspace adds none to a text that starts with one.
        changes.append((r"\A[ ▁]", "▁▁"))
    replacements = [normalizers.Replace(Regex(old), new) for old, new in [*changes, (" ", "▁")]]
    tokenizer.normalizer = normalizers.Sequence([*steps, *replacements])
    return tokenizer


def _tokenizer(model: _Model, legacy: bool, whole: list[str] | None = None) -> Tokenizer:
    """With `legacy`, a space follows each added token. The pieces in `whole` are never merged."""
    ids = {piece.text: id for id, piece in enumerate(model.pieces)}
    [unknown], has_bytes = _texts(model, _UNKNOWN), bool(_texts(model, _BYTE))
    if model.unigram:
        scored = [(piece.text, piece.score) for piece in model.pieces]
        tokenizer = Tokenizer(Unigram(scored, ids[unknown], has_bytes))
    else:
        # By score, as SentencePiece merges. Ids are in that order but for runs of spaces.
        ranked = sorted(_texts(model, _NORMAL), key=lambda text: -model.pieces[ids[text]].score)
        merges = implied_merges(ranked, set(ranked))
        unknowns: dict[str, Any] = {"unk_token": unknown, "byte_fallback": has_bytes}
        bpe = BPE(ids, merges, fuse_unk=True, ignore_merges=bool(whole), **unknowns)
        tokenizer = Tokenizer(bpe)
    scheme = "never" if not model.adds_space else "always" if legacy else "first"
    cuts: list[Any] = [pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)]
    if whole:
        pattern = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        cuts.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    to_text = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*to_text, decoders.Strip(" ", int(model.adds_space))])
    tokenizer.add_special_tokens([unknown, *_texts(model, _CONTROL)])
    return tokenizer


def _xlm_roberta(model: _Model, settings: TokenizerSettings) -> Tokenizer:
    """fairseq put four tokens of its own in place of the first three pieces, and one at the end."""
    *first, mask = ((str(settings.token(n)), 0.0) for n in ("bos", "pad", "eos", "unk", "mask"))
    scored = [(piece.text, piece.score) for piece in model.pieces[3:]]
    adds_space = bool(settings.stated.get("add_prefix_space", True))
    return unigram([*first, *scored, mask], 3, model.character_map, adds_space)


def _texts(model: _Model, type: int) -> list[str]:
    return [piece.text for piece in model.pieces if piece.type == type]


def _parse(data: bytes) -> _Model:
    """The fields' numbers and defaults are those of sentencepiece_model.proto."""
    fields = _fields(data)
    pieces = []
    for piece in (dict(_fields(value)) for number, value in fields if number == 1):
        [score] = struct.unpack("f", struct.pack("I", piece.get(2, 0)))
        pieces.append(_Piece(piece[1].decode(), score, piece.get(3, _NORMAL)))
    trainer, normaliser = (dict(_fields(dict(fields).get(number, b""))) for number in (2, 3))
    if not pieces or (algorithm := trainer.get(3, 1)) not in (1, 2):
        raise ValueError("it is neither a unigram nor a BPE model")
    return _Model(
        pieces,
        unigram=algorithm == 1,
        character_map=normaliser.get(2, b""),
        adds_space=bool(normaliser.get(3, True)),
        squeezes_spaces=bool(normaliser.get(4, True)),
    )


def _fields(message: bytes) -> list[tuple[int, Any]]:
    """A protobuf message's fields by number. Generated classes would fix protobuf's version."""
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [(field.field_number, field.data) for field in fields]
