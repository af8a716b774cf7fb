"""Compares what a template has written, without cutting a tag or a word in two."""

import itertools
import re

TAG = r"(?:<[^<>\s\ue000-\ue00f]+>|\[/?[A-Z][A-Z_ ]+\])"  # It holds no slot.
_PIECE = re.compile(rf"{TAG}|\w+|.", re.DOTALL)


def tags(text: str) -> list[str]:
    return re.findall(TAG, text)


def common_prefix(first: str, second: str) -> str:
    return "".join(_shared(_PIECE.findall(first), _PIECE.findall(second)))


def common_suffix(first: str, second: str) -> str:
    return "".join(_shared(_PIECE.findall(first)[::-1], _PIECE.findall(second)[::-1])[::-1])


def _shared(first: list[str], second: list[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [piece for piece, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]


def before(text: str, marker: str) -> str:
    """All of the text, if the marker is empty or not in it."""
    return text.partition(marker)[0] if marker else text


def around(text: str, *words: str) -> list[str] | None:
    """The text before, between and after the words. None unless they come in this order."""
    parts = []
    for word in words:
        part, found, text = text.partition(word)
        if not found:
            return None
        parts.append(part)
    return [*parts, text]


def split_whitespace(text: str) -> tuple[str, str, str]:
    """The whitespace at its start, the rest, and the whitespace at its end."""
    core = text.strip()
    return text.partition(core) if core else (text, "", "")
