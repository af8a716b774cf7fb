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
# In a string, these neither end it nor need escapes.
_PLAIN_TEXT = re.compile(r"""[^"'\\<\x00-\x1f]*""")


class ToolCallParser:
    """Parses the tool calls in a reply, as its text arrives.

    `on_open` gets the text that opened the calls, in its usual spelling. With `any_name`, it also
    reads calls of tools that are not among `tools`.
    """

    def __init__(
        self,
        buffer: StreamBuffer,
        format: CallFormat,
        tools: Iterable[Tool],
        any_name: bool,
        on_open: Callable[[str], None],
    ) -> None:
        self._buffer, self._format, self._on_open = buffer, format, on_open
        self._tools, self._any_name = {tool.name: tool for tool in tools}, any_name
        self.reading_from: int | None = None  # Where the text starts that may be a call.
        self.pieces: list[ToolCall] = []  # New text of calls, for the caller to take.
        self.begun = self.completed = 0
        self._name = ""

    def read(self, expected: bool = True) -> Parsing[bool]:
        """Passes the calls that come next, if any do.

        Unless a call is `expected` here, it takes a marker or a declared name to open one.
        """
        self.reading_from = self._buffer.at
        found = yield from self._calls(expected)
        if not found:
            self._buffer.at = self.reading_from
        self.reading_from = None
        return found

    def _calls(self, expected: bool) -> Parsing[bool]:
        buffer, format = self._buffer, self._format
        marked = False
        for marker in filter(None, (format.marker, *format.other_markers)):
            marked = marked or (yield from buffer.take(marker))
        if marked:
            self._on_open(format.marker)
        elif format.needs_marker and not format.unique_head:
            return False
        sure = marked or format.unique_head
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
            yield from buffer.take_any(format.tail)
            tool = yield from self._heading([format.between, *format.other_betweens], True)
        yield from buffer.take_any([format.close])
        return True

    def _heading(self, leads: list[str], may_be_unknown: bool) -> Parsing[Tool | None]:
        """Passes a lead and then a call up to its arguments, if those come next."""
        buffer, format, start = self._buffer, self._format, self._buffer.at
        if (yield from buffer.take_any(lead + head for lead in leads for head in format.head)):
            yield from buffer.skip()
            name, unknown = "", self._any_name and may_be_unknown
            while NAME.match(char := (yield from buffer.peek())) and len(name) < MAX_NAME_LENGTH:
                name += yield from buffer.next()
            # Spacing counts here, or a link such as [find (more)] would be a call.
            middles = (middle for middle in format.middle if middle[0] == char)
            is_callable = name in self._tools or (name and unknown)
            if is_callable and (yield from buffer.take_any(middles)):
                return self._tools.get(name) or Tool(name)
        buffer.at = start
        return None

    def _arguments_follow(self) -> Parsing[bool]:
        """Tells `[f(a=1)]` and `[f()]` from `[f(x) for x in y]`. It passes nothing."""
        buffer, style, start = self._buffer, self._format.arguments, self._buffer.at
        if style.kind != "python":
            return True
        while _WORD_CHARACTER.match((yield from buffer.peek())):
            buffer.at += 1
        found = yield from buffer.take_any(["="] if buffer.at > start else [")]", "),"])
        buffer.at = start
        return found

    def _emit(self, text: str) -> None:
        if self.pieces and self.pieces[-1].index == self.begun - 1:
            self.pieces[-1].arguments += text
        else:
            self.pieces.append(ToolCall(self.begun - 1, "", self._name, text))

    def _arguments(self, tool: Tool) -> Parsing[bool]:
        buffer, style, comma = self._buffer, self._format.arguments, ""
        if style.kind == "json":
            return (yield from self._literal())
        self._emit("{")
        while True:
            start = buffer.at
            if (yield from buffer.take_any(self._format.tail)):
                buffer.at = start
                self._emit("}")
                return True
            if not (yield from buffer.take_any([(style.comma if comma else "") + style.key[0]])):
                return False
            if (key := (yield from buffer.until(style.key[1]))) is None:
                return False
            self._emit(f"{comma}{json.dumps(key.strip(), ensure_ascii=False)}: ")
            value = self._bare(tool.types(key.strip())) if style.end else self._literal()
            if not (yield from value):
                return False
            comma = ", "

    def _literal(self) -> Parsing[bool]:
        """A value in JSON or in Python."""
        buffer, depth = self._buffer, 0
        yield from buffer.skip()
        while char := (yield from buffer.next()):
            if char in "\"'":
                if not (yield from self._quoted(char)):
                    break
            elif _WORD_CHARACTER.match(char):
                while _WORD_CHARACTER.match((yield from buffer.peek())):
                    char += yield from buffer.next()
                self._emit(_PYTHON_WORDS.get(char, char))
            elif depth or char in "[{":
                depth += (char in "[{") - (char in "]}")
                self._emit(char)
            else:
                buffer.at -= 1
                break
            if not depth:
                return True
        return False

    def _quoted(self, quote: str) -> Parsing[bool]:
        buffer = self._buffer
        self._emit('"')
        while (char := (yield from buffer.next())) not in (quote, ""):
            if char == "\\":
                escaped = yield from buffer.next()
                self._emit("'" if escaped == "'" else char + escaped)
            else:
                self._emit(_escaped(char) + buffer.run(_PLAIN_TEXT))
        self._emit('"' if char else "")
        return bool(char)

    def _bare(self, types: frozenset[str]) -> Parsing[bool]:
        """A value in XML, whose type only the schema tells."""
        buffer, style = self._buffer, self._format.arguments
        if "string" not in types:
            return (yield from self._literal()) and (yield from buffer.take_any([style.end]))
        yield from buffer.take(style.pad)
        if types - {"string", "null"}:
            if (text := (yield from buffer.until(style.end))) is not None:
                self._emit(_typed(text.removesuffix(style.pad), types))
            return text is not None
        for word in ("null", "None") if "null" in types else ():
            if (yield from buffer.take(word + style.pad + style.end)):
                self._emit("null")
                return True
        self._emit('"')
        while not (
            (yield from buffer.take(style.pad + style.end)) or (yield from buffer.take(style.end))
        ):
            if not (char := (yield from buffer.next())):
                return False
            self._emit(_escaped(char) + buffer.run(_PLAIN_TEXT))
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
