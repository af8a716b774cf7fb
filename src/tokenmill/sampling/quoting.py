"""Rewrites a Lark grammar of some text into that of the same text inside a JSON string."""

import json
import re

from tokenmill.errors import RequestError

_ESCAPED = '"\\\n\r\t'
_PLAIN = r'[^"\\\x00-\x1f]'
# Those of Lark's common terminals that hold characters which JSON escapes.
_COMMON = {
    "LF": r'"\n"',
    "CR": r'"\r"',
    "NEWLINE": r"/(\r?\n)+/",
    "WS": r"/[ \t\r\n]+/",
    "WS_INLINE": r"/[ \t]+/",
    "ESCAPED_STRING": r'/"([^"\\\n]|\\.)*"/',
}
# Python lacks these classes, and they hold no such character.
_WORD_CLASS = re.compile(
    r"\\p\{([LMN][a-z]?|(Emoji|Extended_Pictographic|Regional|Script)[\w=]*)\}"
)
_IMPORT = re.compile(rf"%import\s+common\.({'|'.join(_COMMON)})\b(?:\s*->\s*(\w+))?")
_LARK_PIECE = re.compile(
    r"(?://|#).*|%(?P<inline>json|regex|lark)"
    r'|"(?P<low>[^"\\]|\\[^"]+|\\")"\s*\.\.\s*"(?P<high>[^"\\]|\\[^"]+|\\")"'
    r'|(?P<string>"(?:[^"\\\n]|\\.)*")'
    r"|/(?P<regex>(?:[^/\\\n]|\\.)+)/(?P<flags>[ims]*)"
)
_REGEX_PIECE = re.compile(
    r"\(\?[\w<>-]*[:>)]|\{[\d,]*\}|[()|*+?^$]"  # Structure, or else what matches one character:
    r"|(\[\^?\]?(?:[^\]\\]|\\.)*\]|\\[pPxu]\{\w*\}|\\x..|\\u....|\\.|.)"
)


def quoted(grammar: str) -> str:
    without_imports = _IMPORT.sub(lambda m: f"{m[2] or m[1]}: {_COMMON[m[1]]}", grammar)
    return _LARK_PIECE.sub(_piece, without_imports)


def as_terminal(grammar: str) -> str:
    """The same, with its rules as terminals. It compiles only if no rule leads back to itself.

    Every escape starts with a backslash, and llguidance's lexer never backs up. So it cannot leave
    one terminal for the next at an escape, if the first could go on with another.
    """

    def renamed(match: re.Match[str]) -> str:
        if match["rule"]:
            return f"RULE_{match['rule'].upper()}"
        return "" if match["alias"] else match[0]

    names = r"%.*|(?P<alias>->\s*\w+)|(?m:^\s*[?!])?\b(?P<rule>_?[a-z]\w*)"
    return "start: RULE_START\n" + re.sub(f"{_LARK_PIECE.pattern}|{names}", renamed, grammar)


def _piece(match: re.Match[str]) -> str:
    if match["inline"]:
        raise RequestError(f"in tools, a grammar cannot hold %{match['inline']}", "tools")
    if match["low"]:
        low, high = (
            re.sub(r"^[^\w\\]$", lambda c: f"\\u{ord(c[0]):04x}", end)
            for end in match.group("low", "high")
        )
        return f"/{_character(f'[{low}-{high}]', dot_all=False)}/"
    if match["string"]:
        try:
            text = json.dumps(json.loads(match["string"], strict=False), ensure_ascii=False)
        except ValueError:
            return match[0]  # llguidance will say what is wrong with it.
        return json.dumps(text[1:-1], ensure_ascii=False)
    if not (regex := match["regex"]):
        return match[0]
    return f"/{quoted_regex(regex, 's' in match['flags'])}/{match['flags']}"


def quoted_regex(regex: str, dot_all: bool = False) -> str:
    dot_all = dot_all or bool(re.search(r"\(\?\w*s", regex))
    return _REGEX_PIECE.sub(
        lambda piece: _character(piece[1], dot_all) if piece[1] else piece[0], regex
    )


def _character(pattern: str, dot_all: bool) -> str:
    """What it matches that needs no escape, or the escape of what does."""
    known = _WORD_CLASS.sub("a", pattern)
    try:
        if "[:" in known:
            raise re.error("a POSIX class")
        matched = [char for char in _ESCAPED if re.fullmatch(known, char, re.DOTALL * dot_all)]
    except re.error:
        raise RequestError(f"in tools, a grammar cannot hold {pattern[:40]}", "tools") from None
    if not matched:
        return pattern
    plain = _PLAIN if pattern == "." else f"[{pattern}&&{_PLAIN}]"
    return f"(?:{'|'.join([plain, *(re.escape(json.dumps(char)[1:-1]) for char in matched)])})"
