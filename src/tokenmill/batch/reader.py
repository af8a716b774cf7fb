"""Splits a batch file into its requests."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from tokenmill.errors import SetupError

_NOT_LINES = re.compile(r'\s*(\[\s*[{\]]|\{ *\n\s*")')  # An array, or an indented object.
_REQUEST_START = re.compile(r"[^\s,\[\]]")


def read_requests(path: Path) -> Iterator[tuple[int, str]]:
    """The text of each request, after the number of the line on which it starts."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        file = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
        head = list(itertools.islice(file, 8))
        if _NOT_LINES.match(start := "".join(head)):
            yield from _values(start + file.read(), path)
            return
        for number, line in enumerate(itertools.chain(head, file), 1):
            if text := line.strip().removeprefix("\ufeff"):
                yield number, text


def _values(text: str, path: Path) -> Iterator[tuple[int, str]]:
    """Nothing shows where the next request starts after a broken one, so that stops the run."""
    decoder, number, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _REQUEST_START.search(text, end):
        number += text.count("\n", start, found.start())
        start = found.start()
        try:
            _, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path} is not JSON ({error}); mend it") from None
        yield number, text[start:end]
