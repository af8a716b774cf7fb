"""Reads tool calls in any format, and gives their arguments as JSON while they are written."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable

from tokenmill import schemas
from tokenmill.outputs import ToolCall
from tokenmill.text.formats import Arguments, CallFormat, fill_slots
from tokenmill.text.stream_buffer import Parsing, StreamBuffer
from tokenmill.text.tools import MAX_NAME_LENGTH, NAME, Tool

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_VALUE_STARTS = *"{[\"'-0123456789", *_PYTHON_WORDS, *_PYTHON_WORDS.values()
_PYTHON_PIECE = re.compile(r"""\w+|"(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?""")
_WORD_CHARACTER = re.compile(r"[\w.+-]")
# In a string, these neither end it nor need escapes.
_PLAIN_TEXT = re.compile(r"""[^"'\\<\]\x00-\x1f]*""")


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

    def read(self, *, expected: bool = True, spelled: bool = False) -> Parsing[bool]:
        """Passes the calls that come next, if any do.

        Unless a call is `expected` here, it takes a marker or a declared name to open one. Unless
        they may be `spelled`, the control tokens that open it must have come as tokens.
        """
        self.reading_from = self._buffer.at
        found = yield from self._calls(expected, spelled)
        if not found:
            self._buffer.at = self.reading_from
        self.reading_from = None
        return found

    def _calls(self, expected: bool, spelled: bool) -> Parsing[bool]:
        buffer, format, start = self._buffer, self._format, self._buffer.at
        marked = False
        for marker in filter(None, (format.marker, *format.other_markers)):
            marked = marked or (yield from buffer.take_marker(marker, spelled=spelled))
        if marked:
            self._on_open(fill_slots(format.marker, next(iter(self._tools), "")))
        elif format.needs_marker and not format.unique_head:
            return False
        sure = marked or format.unique_head
        if not (tool := (yield from self._heading([format.open], sure or expected))):
            return False
        if not marked:
            if not spelled and buffer.has_spelled_control(start):
                return False
            if not (sure or tool.name in self._tools or (yield from self._arguments_follow())):
                return False
            heading = format.usual_opening + format.head[0] + tool.name + format.middle[0].rstrip()
            self._on_open(fill_slots(heading, tool.name))
        while tool:
            self._name, self.begun = tool.name, self.begun + 1
            self._emit("")
            if not (yield from self._arguments(tool)):
                return True
            self.completed += 1
            yield from buffer.take_any(format.tail)
            tool = yield from self._heading(format.between, True)
        yield from buffer.take_any([format.close])
        return True

    def _heading(self, leads: Iterable[str], may_be_unknown: bool) -> Parsing[Tool | None]:
        """Passes a lead and then a call up to its arguments, if those come next."""
        buffer, format, start = self._buffer, self._format, self._buffer.at
        if (yield from buffer.take_any(lead + head for lead in leads for head in format.head)):
            yield from buffer.skip()
            begins, word = buffer.at, ""
            while NAME.match((yield from buffer.peek())) and len(word) < 2 * MAX_NAME_LENGTH:
                word += yield from buffer.next()
            for middle in format.middle:
                # The framing may start with a character that names have, as in `NAME:0`.
                name = word.rpartition(middle[0])[0] if NAME.match(middle[:1]) else word
                buffer.at = begins + len(name)
                may_call = name in self._tools or (self._any_name and may_be_unknown)
                if may_call and NAME.fullmatch(name) and (yield from self._middle(middle)):
                    return self._tools.get(name) or Tool(name)
        buffer.at = start
        return None

    def _middle(self, middle: str) -> Parsing[bool]:
        buffer = self._buffer
        # Spacing counts here, or a link such as [find (more)] would be a call.
        if not (yield from buffer.peek()).startswith(middle[:1]):
            return False
        return (
            yield from (buffer.take_any([middle]) if middle.strip() else self._arguments_follow())
        )

    def _arguments_follow(self) -> Parsing[bool]:
        """Tells `[f(a=1)]` and `[f()]` from `[f(x) for x in y]`, and so on. It passes nothing."""
        buffer, style, start = self._buffer, self._format.arguments, self._buffer.at
        starts = [style.open] if style.open else [style.key[0], *self._format.tail]
        if style.kind == "python":
            while _WORD_CHARACTER.match((yield from buffer.peek())):
                buffer.at += 1
            starts = ["="] if buffer.at > start else [")]", "),"]
        found = yield from buffer.take_any(starts)
        buffer.at = start
        return found

    def _emit(self, text: str) -> None:
        if self.pieces and self.pieces[-1].index == self.begun - 1:
            self.pieces[-1].arguments += text
        else:
            self.pieces.append(ToolCall(self.begun - 1, "", self._name, text))

    def _arguments(self, tool: Tool) -> Parsing[bool]:
        buffer, style, comma = self._buffer, self._format.arguments, ""
        types = frozenset[str]()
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
            if style.labels and not (types := (yield from self._label())):
                return False
            self._emit(f'{comma}"{_escaped(key.strip())}": ')
            value = self._bare(types or tool.types(key.strip())) if style.end else self._literal()
            if not (yield from value):
                return False
            comma = ", "

    def _label(self) -> Parsing[frozenset[str]]:
        """The types that the label after a key tells of."""
        for label, types in self._format.arguments.types_by_label().items():
            if (yield from self._buffer.take(label)):
                return types
        return frozenset()

    def _literal(self) -> Parsing[bool]:
        """A value in JSON or in Python, or one with raw strings and bare keys."""
        buffer, quote, nests = self._buffer, self._format.arguments.quote, list[str]()
        yield from buffer.skip()
        while char := (yield from buffer.peek()):
            if quote and (yield from buffer.take(quote)):
                if not (yield from self._raw_string([quote])):
                    break
            elif char in "\"'":
                if not (yield from self._quoted((yield from buffer.next()))):
                    break
            elif _WORD_CHARACTER.match(char):
                word = ""
                while _WORD_CHARACTER.match((yield from buffer.peek())):
                    word += yield from buffer.next()
                self._emit(_PYTHON_WORDS.get(word, word))
            elif nests or char in "[{":
                self._emit((yield from buffer.next()))
                if char in "[{":
                    nests.append(char)
                elif char in "]}":
                    nests.pop()
                if quote and char in "{," and nests[-1] == "{" and not (yield from self._key()):
                    break
            else:
                break
            if not nests:
                return True
        return False

    def _key(self) -> Parsing[bool]:
        """Quotes a bare key, if one comes next. False if the text ends in it."""
        buffer = self._buffer
        yield from buffer.skip()
        if (yield from buffer.peek()) in "}<\"'":
            return True
        start = buffer.at
        while (yield from buffer.until(":")) is not None:  # A key may hold one too.
            end = buffer.at
            if (yield from buffer.take_any([self._format.arguments.quote, *_VALUE_STARTS])):
                buffer.at = end
                self._emit(f'"{_escaped(buffer.text[start : end - 1])}":')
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
                self._emit(_typed(text.removesuffix(style.pad), types, style))
            return text is not None
        for word in ("null", "None") if "null" in types else ():
            if (yield from buffer.take(word + style.pad + style.end)):
                self._emit("null")
                return True
        ends = [style.pad + style.end, style.end]
        if style.cdata[0] and (yield from buffer.take(style.cdata[0])):
            ends.insert(0, style.cdata[1] + ends[0])
        return (yield from self._raw_string(ends))

    def _raw_string(self, ends: list[str]) -> Parsing[bool]:
        """Text with no escapes, up to one of the ends."""
        buffer = self._buffer
        self._emit('"')
        while True:
            for end in ends:
                if (yield from buffer.take(end)):
                    self._emit('"')
                    return True
                if buffer.ended and end.startswith(buffer.text[buffer.at : buffer.at + len(end)]):
                    return False  # The text is cut off in that marker.
            if not (char := (yield from buffer.next())):
                return False
            self._emit(_escaped(char) + buffer.run(_PLAIN_TEXT))


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _typed(text: str, types: frozenset[str], style: Arguments) -> str:
    """As JSON: the value that the text spells if it may have that type, or else the text."""
    left, right = style.cdata
    if left and text.startswith(left):
        return f'"{_escaped(text.removeprefix(left).removesuffix(right))}"'
    spellings = [_PYTHON_WORDS.get(text, text)]
    if style.python_values:
        spellings.append(_PYTHON_PIECE.sub(_as_json, text))
    for spelling in spellings:
        with contextlib.suppress(ValueError, RecursionError):
            if schemas.type_of(value := json.loads(spelling)) in types - {"string"}:
                return json.dumps(value, allow_nan=False)
    return f'"{_escaped(text)}"'


def _as_json(piece: re.Match[str]) -> str:
    """A word or a string of Python's."""
    if not piece[0].startswith("'"):
        return _PYTHON_WORDS.get(piece[0], piece[0])
    swapped = {"\\'": "'", '"': '\\"'}
    inner = re.sub(r'\\.|"', lambda found: swapped.get(found[0], found[0]), piece[0][1:-1])
    return f'"{inner}"'
