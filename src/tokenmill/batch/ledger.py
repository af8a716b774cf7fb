"""Which lines of a batch are still to do, and in what order. It is kept on disk, at any size."""

import contextlib
import fcntl
import hashlib
import io
import itertools
import json
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tokenmill.errors import SetupError

_ID_PREFIX = "batch_req_"
_KEY_CHARACTERS = 8192
# In the order in which they come in a prompt.
_PROMPT_FIELDS = "cache_salt", "tools", "system", "instructions", "messages", "input", "prompt"
_NOT_LINES = re.compile(r'\s*(\[\s*[{\]]|\{ *\n\s*")')  # An array, or an indented object.
_REQUEST_START = re.compile(r"[^\s,\[\]]")
_SCHEMA = (
    "CREATE TABLE lines (id PRIMARY KEY, digest, number, custom_id, repeats, key, text);"
    "CREATE INDEX by_digest ON lines (digest); CREATE INDEX by_name ON lines (custom_id);"
)


class Line(NamedTuple):
    id: str  # From the model and the line's text, so that a later run knows it again.
    number: int
    text: str
    repeats: bool  # An earlier line has its custom_id.


class Ledger:
    """A batch's unfinished lines, in a temporary database, and its file of results."""

    def __init__(self, model: str, requests: Path, results: Path) -> None:
        self._sql = sqlite3.connect("")  # A temporary file, which SQLite removes.
        self._path, self.failures = results.resolve(), 0
        if results.exists() and not results.is_file():
            raise SetupError(f"{results} must be a plain file, so that a run can resume")
        try:
            with _temporary_folder():
                self._sql.executescript(_SCHEMA)
                self._read_requests(model, requests)
                self.total = self.left()
                self._results = _locked(results)
                self._read_results()
        except BlockingIOError:
            raise SetupError(f"another run is writing {results}; wait for it") from None
        except OSError as error:
            raise SetupError(f"cannot use {error.filename}: {error.strerror}") from error
        except UnicodeError as error:
            raise SetupError(f"{requests} is damaged ({error}); save it as UTF-8") from error

    def left(self) -> int:
        return int(self._sql.execute("SELECT count(*) FROM lines").fetchone()[0])

    def lines(self) -> Iterator[Line]:
        """Sorted by their prompts, so that those with one prefix come together."""
        query = "SELECT id, number, text, repeats FROM lines ORDER BY key, number"
        with _temporary_folder():
            for id, number, text, repeats in self._sql.execute(query):
                yield Line(id, number, json.loads(text), bool(repeats))

    def write(self, record: dict[str, Any]) -> None:
        self.failures += bool(record["error"])
        data = memoryview(json.dumps(record, default=msgspec.to_builtins).encode() + b"\n")
        try:
            while data:
                data = data[self._results.write(data) :]
        except OSError as error:
            raise SetupError(
                f"cannot write {self._path}: {error.strerror}; run again to go on"
            ) from error

    def _read_requests(self, model: str, path: Path) -> None:
        def count(column: str, value: str) -> int:
            query = f"SELECT count(*) FROM lines WHERE {column} = ?"
            return int(self._sql.execute(query, [value]).fetchone()[0])

        for number, text in _split_requests(path):
            digest = hashlib.sha256(ascii((model, text)).encode()).hexdigest()[:24]
            name, key = _name_and_key(text)
            row = f"{_ID_PREFIX}{digest}_{count('digest', digest)}", digest, number, name
            repeats = bool(name and count("custom_id", name))
            values = [*row, repeats, key, json.dumps(text)]
            self._sql.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?)", values)

    def _read_results(self) -> None:
        """Strikes off what is done, and drops the records that no longer count.

        Those are one that a kill left unfinished, and the errors of lines that have been mended.
        """
        start, dropped = f'{{"id": "{_ID_PREFIX}'.encode(), set()
        strike_off = "DELETE FROM lines WHERE id = ?"
        with self._path.open("rb") as file:
            for number, line in enumerate(file):
                ours, whole = start.startswith(line[: len(start)]), line.endswith(b"\n")
                id = line[len('{"id": "') :].partition(b'"')[0].decode(errors="replace")
                is_error = b'"response": null, "error": {' in line
                if ours and whole and self._sql.execute(strike_off, [id]).rowcount:
                    self.failures += is_error
                elif ours and (is_error or not whole):
                    dropped.add(number)
                else:
                    raise SetupError(
                        f"{self._path} holds other results than this batch's; name another file"
                    )
            if dropped:
                draft = self._path.with_name(f"{self._path.name}.draft")
                file.seek(0)
                with draft.open("wb") as kept:
                    kept.writelines(line for at, line in enumerate(file) if at not in dropped)
                self._results = _locked(draft)
                draft.replace(self._path)


@contextlib.contextmanager
def _temporary_folder() -> Iterator[None]:
    """Names the cause where SQLite cannot write its temporary files."""
    try:
        yield
    except sqlite3.OperationalError as error:
        raise SetupError(
            f"cannot sort the batch in the temporary folder ({error}); "
            "free about three times the input's size there, or set TMPDIR"
        ) from error


def _locked(path: Path) -> io.FileIO:
    file = path.open("ab", buffering=0)
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return file


def _split_requests(path: Path) -> Iterator[tuple[int, str]]:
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


def _name_and_key(text: str) -> tuple[str | None, str]:
    try:
        request = json.loads(text)
        prompt = [request["body"].get(name) for name in _PROMPT_FIELDS]
        parts = (json.dumps(part, sort_keys=True) for part in prompt)
        # Long tools or instructions must leave room for what follows them.
        key = "".join(part[:_KEY_CHARACTERS] for part in parts)
        return json.dumps(request["custom_id"]), key
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None, ""  # The line will get its error when it runs.
