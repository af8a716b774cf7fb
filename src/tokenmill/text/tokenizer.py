"""A model's tokenizer, with a way to keep a control token's text as text."""

import codecs
import copy
import functools
import itertools
import re
import secrets
from collections.abc import Collection
from typing import Any, Protocol

import tokenizers
from tokenizers import normalizers

from tokenmill.weights.vocabulary.bpe import BYTE_OF
from tokenmill.weights.vocabulary.settings import CHAT_START, token_text

# Put inside a control token's text, this stops it matching; the normaliser then takes it out.
# Random, so that no request holds it. Digits, so that no template filter changes it.
SHIELD = str(10**29 + secrets.randbelow(9 * 10**29))
_LEAD = "\x02"  # No token joins this character to the next.


class TokenizerSource(Protocol):
    def tokenizer(self) -> tokenizers.Tokenizer: ...

    def tokenizer_config(self) -> dict[str, Any]: ...


def open_tokenizer(source: TokenizerSource, transient: bool) -> tokenizers.Tokenizer:
    """The library's tokenizer, set never to pad or cut a text."""
    inner = source.tokenizer()
    inner.no_padding()
    inner.no_truncation()
    # Its cache of words outlives it, so one that comes and goes has none.
    if transient and isinstance(inner.model, tokenizers.models.BPE):
        inner.model._resize_cache(0)
    return inner


def _first_character(texts: list[str]) -> re.Pattern[str]:
    """Matches the first character of any of the texts. The leading set makes the search fast."""
    firsts = re.escape("".join({text[:1] for text in texts}))
    whole = "|".join(map(re.escape, texts))
    return re.compile(f"[{firsts}](?<=(?={whole}).)" if firsts else "(?!)", re.DOTALL)


class Tokenizer:
    """Converts between text and tokens. With no source it refuses text, and tokens have none."""

    def __init__(self, source: TokenizerSource | None, transient: bool = False) -> None:
        empty = tokenizers.models.BPE()
        inner = open_tokenizer(source, transient) if source else tokenizers.Tokenizer(empty)
        self._inner, config = inner, source.tokenizer_config() if source else {}
        unshield = normalizers.Replace(SHIELD, "")
        inner.normalizer = (
            normalizers.Sequence([unshield, inner.normalizer]) if inner.normalizer else unshield
        )
        self._byte_level = "ByteLevel" in repr(inner.decoder)
        self.can_write = not source or self._byte_level or "▁" in repr(inner.decoder)
        self.named_tokens = {
            name: text
            for name, value in config.items()
            if name.endswith("_token") and (text := token_text(value))
        }
        self._added = inner.get_added_tokens_decoder()
        self.added_ids = {token.content: id for id, token in self._added.items()}
        self.control_ids = {
            id
            for id, token in self._added.items()
            if token.special or token.content in self.named_tokens.values()
        }
        self._control_start = _first_character([self._added[id].content for id in self.control_ids])
        own = inner.get_vocab_size(with_added_tokens=False)
        self.size = max(own, max(self._added, default=-1) + 1)
        self._bytes: dict[int, bytes] = {}

    def vocabulary(self) -> list[bytes]:
        return list(map(self.token_bytes, range(self.size)))

    def named_id(self, name: str) -> int | None:
        text = self.named_tokens.get(name)
        return self.token_id(text) if text else None

    def token_id(self, spelling: str) -> int | None:
        id: int | None = self._inner.token_to_id(spelling)
        return id

    def with_controls(self, ids: Collection[int]) -> "Tokenizer":
        """A view in which these are control tokens too, so that `shield` keeps them out of text."""
        view = copy.copy(self)
        view.control_ids = self.control_ids.union(ids)
        texts = [self._content(id).removeprefix("▁") for id in view.control_ids]
        view._control_start = _first_character(texts)
        return view

    def start_chat(self, text: str) -> str:
        """A rendered chat, with BOS before it if the model needs one that the template left out."""
        start = self.named_tokens.get(CHAT_START, "")
        return text if text.lstrip().startswith(start) else start + text

    def shield(self, text: str) -> str:
        """Marks `text` so that `encode` finds no control token in it."""
        return self._control_start.sub(lambda start: start[0] + SHIELD, text)

    def count_controls(self, text: str, most: int) -> int:
        """The places that `shield` would mark, up to `most`."""
        return sum(1 for _ in itertools.islice(self._control_start.finditer(text), most))

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self._encode(text, add_special_tokens, with_places=False)[0]

    def encode_continuation(self, text: str) -> list[int]:
        """As `encode`, but without the space that SentencePiece puts before a text."""
        if self._byte_level:
            return self.encode(text)
        return self.encode(_LEAD + text)[len(self.encode(_LEAD)) :]

    def adds_space_after(self, ids: Collection[int]) -> bool:
        """Whether a text would start after these, with the space that SentencePiece puts first."""
        return not self._byte_level and self.control_ids.issuperset(ids)

    def places(self, text: str, *, add_special_tokens: bool) -> list[tuple[int, int]]:
        """Where each of `encode`'s tokens starts and ends in the text."""
        return self._encode(text, add_special_tokens, with_places=True)[1]

    def _encode(
        self, text: str, add_special_tokens: bool, *, with_places: bool
    ) -> tuple[list[int], list[tuple[int, int]]]:
        # Unlike `encode`, the batch calls release the GIL. The fast one keeps no offsets.
        with_places = with_places or SHIELD in text
        encode = self._inner.encode_batch if with_places else self._inner.encode_batch_fast
        [encoding] = encode([text], add_special_tokens=add_special_tokens)
        ids, places = encoding.ids, encoding.offsets if with_places else []
        # A control token that is matched after normalisation gets past the shield.
        for index, (start, end) in reversed(list(enumerate(places))):
            if ids[index] in self.control_ids and SHIELD in text[start:end]:
                spelled = self._spell_control(ids[index])
                ids[index : index + 1] = spelled
                places[index : index + 1] = [(start, end)] * len(spelled)
        bos = self.named_id("bos_token")
        if ids[:2] == [bos, bos] and encoding.special_tokens_mask[0]:
            del ids[0], places[:1]  # The text brought its own.
        return ids, places

    def spell(self, text: str) -> list[int]:
        """Tokens of exactly this text, which `encode` may normalise or put a space before."""
        for lead in "", _LEAD:
            ids = self.encode(self.shield(lead + text))[len(self.encode(lead)) :]
            if b"".join(map(self.token_bytes, ids)) == text.encode():
                return ids
        return [self._byte_ids[byte] for byte in text.encode() if byte in self._byte_ids]

    @functools.cached_property
    def _byte_ids(self) -> dict[int, int]:
        return {piece[0]: id for id, piece in enumerate(self.vocabulary()) if len(piece) == 1}

    def _content(self, id: int) -> str:
        return str(self._added[id].content) if id in self._added else self.spelling(id)

    def _spell_control(self, id: int) -> list[int]:
        characters = self._content(id)
        if id in self._added and self._added[id].normalized:
            characters = self._inner.normalizer.normalize_str(characters)
        if self._byte_level:
            return [self._byte_ids[byte] for byte in characters.encode() if byte in self._byte_ids]
        return [token.id for one in characters for token in self._inner.model.tokenize(one)]

    def decode(self, ids: list[int]) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=False))

    def spelling(self, id: int) -> str:
        """The token as the vocabulary writes it."""
        return self._inner.id_to_token(id) or ""

    def token_bytes(self, id: int) -> bytes:
        """What the token adds to a text. It may be part of a character."""
        if id not in self._bytes:
            self._bytes[id] = self._find_bytes(id)
        return self._bytes[id]

    def _find_bytes(self, id: int) -> bytes:
        if id in self._added:
            return str(self._added[id].content).encode()
        token = self.spelling(id)
        if self._byte_level:
            spells_bytes = BYTE_OF.keys() >= set(token)
            return bytes(map(BYTE_OF.__getitem__, token)) if spells_bytes else token.encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()

    def token_text(self, id: int) -> str:
        return self.token_bytes(id).decode(errors="replace")

    def whole_text(self, ids: list[int]) -> str:
        """The text that output continues: a last, unfinished character is left to the output."""
        return codecs.utf_8_decode(b"".join(map(self.token_bytes, ids)), "replace", False)[0]
