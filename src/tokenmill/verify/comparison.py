"""Compares the model's own choice with a saved one, a token at a time."""

import bisect
import collections
import itertools
import json
from typing import Any

from tokenmill.protocols.fields import Json
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.verify import fields
from tokenmill.verify.fields import TOKEN_IDS, Fields, Piece
from tokenmill.verify.verdicts import NOTHING, Difference

_SHOWN = 200  # Characters of a value.


class ChoiceComparison:
    """Takes the chunks that the model's tokens give. Each must go on as the saved choice does."""

    def __init__(self, index: int, saved: Fields, tokenizer: Tokenizer) -> None:
        self._index, self._saved, self._tokenizer = index, saved, tokenizer
        self._agreed = collections.Counter[str]()  # Of each field's length.
        self.tokens: list[int] = []

    def take(self, chunk: Json) -> Difference | None:
        self.tokens += chunk.get(TOKEN_IDS, ())
        for name, piece in fields.of_choice(chunk):
            if name in self._saved or fields.is_required(name, self._saved):
                start = self._agreed[name]
                found = self._saved.get(name, piece[:0])[start : start + len(piece)]
                if found != piece:
                    return self._difference(name, start, found, piece)
                self._agreed[name] += len(piece)
        return self._excess(chunk) if chunk["finish_reason"] else None

    def _excess(self, last: Json) -> Difference | None:
        """What the saved choice has beyond the model's end."""
        at_end_token = last["finish_reason"] == "stop" and not isinstance(last["stop_reason"], str)
        for name, value in self._saved.items():
            if rest := value[self._agreed[name] :]:
                found, count = self._show(name, rest), len(self.tokens)
                if at_end_token and name in ("content", "text") and not last["finish_detail"]:
                    end = self._token(self.tokens[-1])
                    return Difference(name, found, end, self._index, count - 1)
                return Difference(name, found, NOTHING, self._index, count)
        return None

    def _difference(self, name: str, start: int, found: Piece, piece: Piece) -> Difference:
        same, position = _common(found, piece), max(len(self.tokens) - 1, 0)
        if isinstance(piece, str):
            return self._in_text(name, start + same, piece[same:], position)
        values = self._show(name, found[same:]), self._show(name, piece[same:])
        if name.startswith("prompt") or same < len(piece) - 1:  # The prompt's, or its echo's.
            return Difference(f"{name}[{start + same}]", *values, self._index)
        return Difference(name, *values, self._index, position)

    def _in_text(self, name: str, offset: int, wrong: str, position: int) -> Difference:
        """Text can be held back for some tokens, so this looks for the one that wrote `wrong`."""
        saved = str(self._saved.get(name, ""))
        pieces = list(map(self._tokenizer.token_bytes, self.tokens))
        at = b"".join(pieces).rfind(wrong.encode())
        if at < 0:  # No token spells it, as a call's id.
            found = _quoted(saved[offset:]) if saved[offset:] else NOTHING
            return Difference(name, found, _quoted(wrong), self._index, position)
        starts = [0, *itertools.accumulate(map(len, pieces))]
        position = bisect.bisect(starts, at) - 1
        shared = pieces[position][: at - starts[position]].decode(errors="ignore")
        found, drawn = self._show(name, shared + saved[offset:]), self._token(self.tokens[position])
        return Difference(name, found, drawn, self._index, position)

    def _show(self, name: str, rest: Piece) -> str:
        """The first token or value of what is left of a field."""
        if not rest:
            return NOTHING
        if isinstance(rest, str):
            text = rest[:_SHOWN].encode(errors="replace").decode()
            spelled = self._tokenizer.spell(text) if self._tokenizer.size else []
            first = self._tokenizer.token_text(spelled[0]) if spelled else text
            return _quoted(first if text.startswith(first) else text[0])
        is_id = name.endswith(TOKEN_IDS) and type(rest[0]) is int
        return self._token(rest[0]) if is_id and 0 <= rest[0] < 2**31 else _quoted(rest[0])

    def _token(self, id: int) -> str:
        return f"{_quoted(self._tokenizer.token_text(id))} (id {id})"


def compare_outer(saved: Fields, own: Fields) -> Difference | None:
    """Of the fields outside the choices, those that both have."""
    for name, value in own.items():
        if (found := saved.get(name, value)) != value:
            same = _common(found, value)
            shown = [_quoted(one[same]) if one[same:] else NOTHING for one in (found, value)]
            return Difference(f"{name}[{same}]" if len(value) > 1 else name, shown[0], shown[1])
    return None


def excess_outer(saved: Fields, own: Fields) -> Difference | None:
    """A field outside the choices that the model's whole reply does not have."""
    extra = [name for name in saved if name not in own]
    return Difference(extra[0], _quoted(saved[extra[0]][0]), NOTHING) if extra else None


def _common(one: Piece, other: Piece) -> int:
    """The length of the start that they share."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def _quoted(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
