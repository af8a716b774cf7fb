"""Reads tool calls in any format, and gives their arguments as JSON while they are written."""

import json
import re
from collections.abc import Callable, Iterable

from tokenmill import schemas
from tokenmill.outputs import ToolCall
from tokenmill.text.formats import CallFormat
from tokenmill.text.tape import Parser, Tape
from tokenmill.text.tools import Tool

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORD_CHARACTER = re.compile(r"[\w.+-]")
_DULL = re.compile(r"""[^"'\\<\x00-\x1f]*""")  # In a string, these neither end it nor need escapes.


class CallReader:
    """`on_open` gets the text that opened the calls, in its usual spelling."""

    def __init__(
        self, tape: Tape, format: CallFormat, tools: Iterable[Tool], on_open: Callable[[str], None]
    ) -> None:
        self._tape, self._format, self._on_open = tape, format, on_open
        self._tools = list(tools)
        self.pieces: list[ToolCall] = []  # New text of calls, for the caller to take.
        self.begun = self.completed = 0
        self._name = ""

    def read(self) -> Parser[bool]:
        """Passes the calls that come next, if any do."""
        tape, format, start = self._tape, self._format, self._tape.at
        marked = False
        for marker in filter(None, (format.marker, *format.other_markers)):
            marked = marked or (yield from tape.take(marker))
        if marked:
            self._on_open(format.marker)
        elif format.needs_marker:
            return False
        if not (tool := (yield from self._heading(format.open))):
            tape.at = start
            return False
        if not marked:
            self._on_open(format.open + format.head[0] + tool.name + format.middle[0].rstrip())
        while tool:
            self._name, self.begun = tool.name, self.begun + 1
            self._emit("")
            if not (yield from self._arguments(tool)):
                return True
            self.completed += 1
            yield from tape.take_any(format.tail)
            tool = yield from self._heading(format.between)
        yield from tape.take_any([format.close])
        return True

    def _heading(self, before: str) -> Parser[Tool | None]:
        tape, format, start = self._tape, self._format, self._tape.at
        if (yield from tape.take_any(before + head for head in format.head)):
            yield from tape.skip()
            name = tape.at
            for tool in self._tools:
                if (yield from tape.take(tool.name)):
                    # Spacing counts here, or a link such as [find (more)] would be a call.
                    after = yield from tape.peek()
                    if (yield from tape.take_any(m for m in format.middle if m[0] == after)):
                        return tool
                tape.at = name
        tape.at = start
        return None

    def _emit(self, text: str) -> None:
        if self.pieces and self.pieces[-1].index == self.begun - 1:
            self.pieces[-1].arguments += text
        else:
            self.pieces.append(ToolCall(self.begun - 1, "", self._name, text))

    def _arguments(self, tool: Tool) -> Parser[bool]:
        tape, style, comma = self._tape, self._format.arguments, ""
        if style.kind == "json":
            return (yield from self._literal())
        self._emit("{")
        while True:
            start = tape.at
            if (yield from tape.take_any(self._format.tail)):
                tape.at = start
                self._emit("}")
                return True
            if not (yield from tape.take_any([style.comma * bool(comma) + style.key[0]])):
                return False
            if (key := (yield from tape.until(style.key[1]))) is None:
                return False
            self._emit(f"{comma}{json.dumps(key.strip(), ensure_ascii=False)}: ")
            value = self._bare(tool.types(key.strip())) if style.end else self._literal()
            if not (yield from value):
                return False
            comma = ", "

    def _literal(self) -> Parser[bool]:
        """A value in JSON or in Python."""
        tape, depth = self._tape, 0
        yield from tape.skip()
        while char := (yield from tape.next()):
            if char in "\"'":
                if not (yield from self._quoted(char)):
                    break
            elif _WORD_CHARACTER.match(char):
                while _WORD_CHARACTER.match((yield from tape.peek())):
                    char += yield from tape.next()
                self._emit(_PYTHON_WORDS.get(char, char))
            elif depth or char in "[{":
                depth += (char in "[{") - (char in "]}")
                self._emit(char)
            else:
                tape.at -= 1
                break
            if not depth:
                return True
        return False

    def _quoted(self, quote: str) -> Parser[bool]:
        tape = self._tape
        self._emit('"')
        while (char := (yield from tape.next())) not in (quote, ""):
            if char == "\\":
                escaped = yield from tape.next()
                self._emit("'" if escaped == "'" else char + escaped)
            else:
                self._emit(_escaped(char) + tape.run(_DULL))
        self._emit('"' if char else "")
        return bool(char)

    def _bare(self, types: frozenset[str]) -> Parser[bool]:
        """A value in XML, whose type only the schema tells."""
        tape, style = self._tape, self._format.arguments
        if "string" not in types:
            return (yield from self._literal()) and (yield from tape.take_any([style.end]))
        yield from tape.take(style.pad)
        if types - {"string", "null"}:
            if (text := (yield from tape.until(style.end))) is not None:
                self._emit(_typed(text.removesuffix(style.pad), types))
            return text is not None
        for word in ("null", "None") * ("null" in types):
            if (yield from tape.take(word + style.pad + style.end)):
                self._emit("null")
                return True
        self._emit('"')
        while not (
            (yield from tape.take(style.pad + style.end)) or (yield from tape.take(style.end))
        ):
            if not (char := (yield from tape.next())):
                return False
            self._emit(_escaped(char) + tape.run(_DULL))
        self._emit('"')
        return True


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _typed(text: str, types: frozenset[str]) -> str:
    """As JSON: the value that the text spells if it may have that type, or else the text."""
    try:
        value = json.loads(_PYTHON_WORDS.get(text, text))
        if schemas.type_of(value) in types - {"string"}:
            return json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        pass
    return f'"{_escaped(text)}"'
