"""Puts the placeholders of a prompt's media in place of their markers."""

import hashlib
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from tokenmill.engine.interface import MediaItem, Piece
from tokenmill.errors import RequestError
from tokenmill.multimodal.reader import Measured, MediaReader
from tokenmill.text.content_parts import KINDS, STAND_INS, MediaKind
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat


class _Placeholder(NamedTuple):
    item: Measured
    place: range  # From its first added token to its last. Text at its edges joins the prompt's.


class Placeholders:
    """Those of one prompt: `expand_text` if it has text, then `locate`, and last `decode`."""

    def __init__(self, prompt: Prompt, reader: MediaReader) -> None:
        self._prompt, self._reader, self._tokenizer = prompt, reader, reader.tokenizer
        self._items = list(map(reader.measure, prompt.media))
        self._found: list[_Placeholder] = []
        self._markers = {
            kind: marker if isinstance(marker, str) else self._tokenizer.spelling(marker)
            for kind, (marker, *_) in reader.processor.modalities.items()
        }

    def expand_text(self, text: str) -> tuple[str, str]:
        """The text as the caller is shown it, with markers, and as it is to be tokenised."""
        kinds = {marker: kind for kind, marker in self._markers.items()}
        if isinstance(self._prompt.content, Chat):  # Its messages may quote all but control tokens.
            kinds = {m: kind for m, kind in kinds.items() if self._tokenizer.count_controls(m, 1)}
            kinds |= {STAND_INS[kind]: kind for kind in self._markers}
        shown = re.split(f"({'|'.join(map(re.escape, kinds))})", text)
        self._put_in_order([kinds[marker] for marker in shown[1::2]])
        expanded = shown.copy()
        shown[1::2] = [self._markers[item.file.kind] for item in self._items]
        expanded[1::2] = [item.layout.text for item in self._items]
        return "".join(shown), "".join(expanded)

    def locate(self, tokens: list[int]) -> list[int]:
        """The prompt's tokens. Token ids get their placeholders here, unless they were rendered."""
        given = self._prompt.media_spans
        if given is None and not isinstance(self._prompt.content, str | Chat):
            tokens = self._expand_tokens(tokens)
        done = 0
        for index, item in enumerate(self._items):
            own = self._own_tokens(item)
            if given:
                place = given[index]
            else:
                start = next(_occurrences(own, tokens, done), done)
                place = range(start, start + len(own))
            if place.start < done or tokens[place.start : place.stop] != own:
                message = f"the tokens at {item.name}'s placeholder are not that {item.file.kind}'s"
                raise RequestError(message, "features" if given else self._prompt.field)
            self._found.append(_Placeholder(item, place))
            done = place.stop
        return tokens

    def decode(self, tokens: list[int]) -> Iterator[MediaItem]:
        for item, place in self._found:
            _, inputs, digests = self._reader.decode(item)
            places = (at for at in place if tokens[at] == item.layout.token)
            pieces = [
                Piece(digest, list(itertools.islice(places, count)), array, both_ways, positions)
                for (count, both_ways, positions), array, digest in zip(
                    item.layout.pieces, inputs, digests, strict=True
                )
            ]
            digest = hashlib.sha256("".join(digests).encode()).hexdigest()
            yield MediaItem(item.file, digest, place, pieces)

    def _expand_tokens(self, tokens: list[int]) -> list[int]:
        markers = {kind: self._tokenizer.encode(text) for kind, text in self._markers.items()}
        found = sorted(
            (at, kind) for kind, marker in markers.items() for at in _occurrences(marker, tokens)
        )
        self._put_in_order([kind for _, kind in found])
        expanded, done = list[int](), 0
        for (at, kind), item in zip(found, self._items, strict=True):
            expanded += tokens[done:at] + self._tokenizer.encode(item.layout.text)
            done = at + len(markers[kind])
        return expanded + tokens[done:]

    def _put_in_order(self, marked: list[MediaKind]) -> None:
        """Each marker takes the next item of its kind."""
        of_kind = {kind: [one for one in self._items if one.file.kind == kind] for kind in KINDS}
        for kind, items in of_kind.items():
            if (room := marked.count(kind)) != len(items):
                message = f"the prompt has room for {room} {kind}s, not {len(items)}"
                raise RequestError(message, self._prompt.field)
        self._items = [of_kind[kind].pop(0) for kind in marked]

    def _own_tokens(self, item: Measured) -> list[int]:
        """Those of its placeholder that the text around it cannot change."""
        tokens = self._tokenizer.encode(item.layout.text)
        if tokens.count(item.layout.token) != sum(piece.tokens for piece in item.layout.pieces):
            message = f"the model's tokenizer lacks the token for {item.file.kind}"
            raise RequestError(message, self._prompt.field)
        added = {item.layout.token, *self._tokenizer.added_ids.values()}
        anchors = [at for at, token in enumerate(tokens) if token in added]
        return tokens[anchors[0] : anchors[-1] + 1]


def _occurrences(run: list[int], tokens: list[int], start: int = 0) -> Iterator[int]:
    for at in range(start, len(tokens) if run else 0):
        if tokens[at] == run[0] and tokens[at : at + len(run)] == run:
            yield at
