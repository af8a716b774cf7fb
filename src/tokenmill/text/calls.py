"""Reads tool calls in any format, and gives their arguments as JSON while they are written."""

import json
import re
from collections.abc import Callable, Iterable

from tokenmill import schemas
from tokenmill.outputs import ToolCall
from tokenmill.text.formats import CallFormat
from tokenmill.text.stream_buffer import Parsing, StreamBuffer
from tokenmill.text.tools import MAX_NAME_LENGTH, NAME, Tool

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORD_CHARACTER = re.compile(r"[\w.+-]")
_DULL = re.compile(r"""[^"'\\<\x00-\x1f]*""")  # In a string, these neither end it nor need escapes.


class ToolCallParser:
    """`on_open` gets the text that opened the calls, in its usual spelling.

    With `any_name`, it also reads calls of tools that are not among `tools`.
    """

    def __init__(
        self,
        tape: StreamBuffer,
        format: CallFormat,
        tools: Iterable[Tool],
        any_name: bool,
        on_open: Callable[[str], None],
    ) -> None:
        self._tape, self._format, self._on_open = tape, format, on_open
        self._tools, self._any_name = {tool.name: tool for tool in tools}, any_name
        self.reading_from: int | None = None  # Where the text starts that may be a call.
        self.pieces: list[ToolCall] = []  # New text of calls, for the caller to take.
        self.begun = self.completed = 0
        self._name = ""

    def read(self, expected: bool = True) -> Parsing[bool]:
        """Passes the calls that come next, if any do.

        Unless a call is `expected` here, it takes a marker or a declared name to open one.
        """
        self.reading_from = self._tape.at
        found = yield from self._calls(expected)
        if not found:
            self._tape.at = self.reading_from
        self.reading_from = None
        return found

    def _calls(self, expected: bool) -> Parsing[bool]:
        tape, format = self._tape, self._format
        marked = False
        for marker in filter(None, (format.marker, *format.other_markers)):
            marked = marked or (yield from tape.take(marker))
        if marked:
            self._on_open(format.marker)
        elif format.needs_marker and not format.telling_head:
            return False
        sure = marked or format.telling_head
        if not (tool := (yield from self._heading([format.open], sure or expected))):
            return False
        if not sure and tool.name not in self._tools and not (yield from self._arguments_follow()):
            return False
        if not marked:
            heading = format.open + format.head[0] + tool.name + format.middle[0].rstrip()
            self._on_open(format.marker * format.needs_marker + heading)
        while tool:
            self._name, self.begun = tool.name, self.begun + 1
            self._emit("")
            if not (yield from self._arguments(tool)):
                return True
            self.completed += 1
            yield from tape.take_any(format.tail)
            tool = yield from self._heading([format.between, *format.other_betweens], True)
        yield from tape.take_any([format.close])
        return True

    def _heading(self, leads: list[str], may_be_unknown: bool) -> Parsing[Tool | None]:
        """Passes a lead and then a call up to its arguments, if those come next."""
        tape, format, start = self._tape, self._format, self._tape.at
        if (yield from tape.take_any(lead + head for lead in leads for head in format.head)):
            yield from tape.skip()
            name, unknown = "", self._any_name and may_be_unknown
            while NAME.match(char := (yield from tape.peek())) and len(name) < MAX_NAME_LENGTH:
                name += yield from tape.next()
            # Spacing counts here, or a link such as [find (more)] would be a call.
            middles = (middle for middle in format.middle if middle[0] == char)
            if (name in self._tools or (name and unknown)) and (yield from tape.take_any(middles)):
                return self._tools.get(name) or Tool(name)
        tape.at = start
        return None

    def _arguments_follow(self) -> Parsing[bool]:
        """Tells `[f(a=1)]` and `[f()]` from `[f(x) for x in y]`. It passes nothing."""
        tape, style, start = self._tape, self._format.arguments, self._tape.at
        if style.kind != "python":
            return True
        while _WORD_CHARACTER.match((yield from tape.peek())):
            tape.at += 1
        found = yield from tape.take_any(["="] if tape.at > start else [")]", "),"])
        tape.at = start
        return found

    def _emit(self, text: str) -> None:
        if self.pieces and self.pieces[-1].index == self.begun - 1:
            self.pieces[-1].arguments += text
        else:
            self.pieces.append(ToolCall(self.begun - 1, "", self._name, text))

    def _arguments(self, tool: Tool) -> Parsing[bool]:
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

    def _literal(self) -> Parsing[bool]:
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

    def _quoted(self, quote: str) -> Parsing[bool]:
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

    def _bare(self, types: frozenset[str]) -> Parsing[bool]:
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
