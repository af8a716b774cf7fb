"""A request's JSON: measured before any object is built, and then parsed."""

import codecs
import re
from typing import Any, NamedTuple

import numpy as np
import pydantic_core

from tokenmill.errors import RequestError

MAX_NESTING = 128
MAX_VALUES = 2_000_000  # Token ids make up most of a real body that has many.
MAX_OBJECTS = 400_000  # Objects, arrays and strings.
MAX_CHARACTERS = 8_000_000  # Of its strings, apart from files in base64.

_FILE_KEYS = "data", "file_data", "images", "result"
_PIECE_BYTES = 1 << 20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_VALUE_BYTES, _OBJECT_BYTES = 50, 200  # Once parsed and validated.
_WIDE = b"\xf0", b"\xf1", b"\xf2", b"\xf3", b"\xf4", b"\\ud", b"\\uD"  # Start a 4-byte character.
_HALF_PAIR = re.compile(
    rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|[c-fC-F](?<!\\u[dD][89abAB]..\\u[dD].)\w\w)"
)
_MOST_HALF_PAIRS = 100_000


class Shape(NamedTuple):
    nesting: int
    values: int
    objects: int


def shape(data: bytes) -> Shape:
    """Counts the marks outside its strings. It stops early once a count is past its limit."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    nesting = depth = commas = containers = quotes = 0
    for start in range(0, len(unescaped), _PIECE_BYTES):
        piece = unescaped[start : start + _PIECE_BYTES].translate(None, _NOT_STRUCTURE)
        marks = np.frombuffer(piece, np.uint8)
        is_quote = marks == ord('"')
        in_string = np.logical_xor.accumulate(is_quote) ^ bool(quotes % 2)
        marks = marks[~(in_string | is_quote)]
        brackets = marks[marks != ord(",")]
        opens = brackets & 2  # That bit is set in [ and {, and not in ] and }.
        depths = depth + (opens.astype(np.int8) - 1).cumsum(dtype=np.int32)
        if len(depths):
            nesting, depth = max(nesting, int(depths.max())), int(depths[-1])
        commas += len(marks) - len(brackets)
        containers += int(np.count_nonzero(opens))
        quotes += int(np.count_nonzero(is_quote))
        if nesting > MAX_NESTING or commas >= MAX_VALUES or containers + quotes // 2 > MAX_OBJECTS:
            break
    return Shape(nesting, commas + 1, containers + quotes // 2)


def check_shape(data: bytes) -> int:
    """Refuses a body that would take too much to parse. Gives about the bytes that it will take."""
    nesting, values, objects = shape(data)
    if nesting > MAX_NESTING:
        raise RequestError(f"the body is nested more than {MAX_NESTING} deep")
    if objects > MAX_OBJECTS:
        raise RequestError(f"the body may have {MAX_OBJECTS:,} objects, arrays and strings")
    if values > MAX_VALUES:
        raise RequestError(f"the body may have {MAX_VALUES:,} values")
    width = 4 if any(start in data for start in _WIDE) else 1
    return width * len(data) + _VALUE_BYTES * values + _OBJECT_BYTES * objects


def parse(data: bytes) -> Any:
    """Half of a surrogate pair, which JavaScript leaves where it cuts a string, becomes U+FFFD.

    `json.loads` would first copy the whole body as text, at up to four times its size.
    """
    data = data.removeprefix(codecs.BOM_UTF8)
    if (b"\\ud" in data or b"\\uD" in data) and b"\0" not in data:  # No JSON has that byte.
        data = _HALF_PAIR.sub(rb"\\ufffd", data.replace(b"\\\\", b"\0"), _MOST_HALF_PAIRS)
        data = data.replace(b"\0", b"\\\\")
    try:
        value = pydantic_core.from_json(data, cache_strings="keys")
    except ValueError as error:
        raise RequestError(f"the body is not JSON: {error}") from None
    if len(data) > MAX_CHARACTERS and (characters := _characters(value)) > MAX_CHARACTERS:
        raise RequestError(
            f"a request may have {MAX_CHARACTERS:,} characters of text, and this one has at least "
            f"{characters:,}; shorten it, or send it in parts",
            code="context_length_exceeded",
        )
    return value


def _characters(value: Any, key: str = "") -> int:
    """Text is copied many times on its way to the tokenizer, at up to 4 bytes a character."""
    if isinstance(value, str):
        is_file = (key in _FILE_KEYS or value.startswith("data:")) and value.isascii()
        return 0 if is_file and " " not in value else len(value)
    if isinstance(value, dict):
        return sum(len(key) + _characters(item, key) for key, item in value.items())
    if isinstance(value, list):
        return sum(_characters(item, key) for item in value if isinstance(item, (str, list, dict)))
    return 0
