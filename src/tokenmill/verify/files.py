"""Reads a saved request and its saved reply."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenmill.errors import RequestError, SetupError
from tokenmill.protocols.chat import ChatBody
from tokenmill.protocols.completions import CompletionBody
from tokenmill.protocols.fields import Json
from tokenmill.verify import fields
from tokenmill.verify.fields import Fields
from tokenmill.verify.verdicts import Unverifiable
from tokenmill.weights.files import reading

RequestBody = ChatBody | CompletionBody

_LINE_END = re.compile(r"\r\n?|\n")  # `splitlines` would also cut at characters inside a string.
_NOT_DATA = re.compile(r"\s*$|:|(event|id|retry):|data: ?\[DONE]")
_LAST_SECOND = 2**37  # Far short of where `datetime` ends.


@dataclass
class SavedReply:
    """A reply's fields, with a stream's chunks joined."""

    choices: dict[int, Fields] = field(default_factory=dict)
    outer: Fields = field(default_factory=dict)
    fingerprints: set[str] = field(default_factory=set)
    created: int | None = None
    _whole: set[int] = field(default_factory=set)  # The choices that came as one message.

    def add(self, chunk: Json) -> None:
        choices = {int(choice["index"]): choice for choice in chunk["choices"]}
        if len(choices) < len(chunk["choices"]):
            raise ValueError("two choices have one index")
        for index, choice in choices.items():
            has_more = index in self.choices or choice.get("delta") is not None
            if index in self._whole or (choice.get("message") is not None and has_more):
                raise ValueError("a whole message has other parts")
            if choice.get("message") is not None:
                self._whole.add(index)
            joined: dict[str, Any] = self.choices.setdefault(index, {})
            for name, piece in fields.of_choice(choice):
                joined.setdefault(name, piece[:0])
                joined[name] += piece
        self.outer |= fields.of_reply(chunk)
        if fingerprint := chunk.get("system_fingerprint"):
            self.fingerprints.add(str(fingerprint))
        if isinstance(created := chunk.get("created"), int) and 0 < created < _LAST_SECOND:
            self.created = created


def read_request(path: Path) -> RequestBody:
    """A request's body, or a line of a batch's input."""
    body = _parse(_read(path), path)
    match body:
        case {"custom_id": _, "body": inner}:
            body = inner
        case {"choices": _}:
            raise SetupError(f"{path} is a reply; name the request first")
        case {"extra_body": _}:  # The SDK merges it into the body, but a server ignores it.
            raise SetupError(f"{path} has extra_body; give the body as the server got it")
    if not (isinstance(body, dict) and body.keys() & {"messages", "prompt"}):
        raise SetupError(
            f"{path} must be a request of chat or completions, with messages or prompt"
        )
    try:
        return (ChatBody if "messages" in body else CompletionBody).read(body)
    except RequestError as error:
        raise SetupError(f"in {path}, {error}") from None


def read_reply(path: Path) -> SavedReply:
    reply = SavedReply()
    for chunk in _chunks(path):
        match chunk:
            case {"error": error} if error:
                raise Unverifiable(f"{path} holds an error, so the model did not finish the reply")
            case {"response": {"body": {"choices": list()} as body}} | (
                {"choices": list()} as body
            ):
                try:
                    reply.add(body)
                except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
                    raise SetupError(f"{path} has choices that are not in OpenAI's form") from None
            case _:
                raise SetupError(f"{path} must be a reply of chat or completions, with choices")
    if not reply.choices:
        raise SetupError(f"{path} has no choices; save the whole reply")
    return reply


def _chunks(path: Path) -> list[Any]:
    """From a whole reply, an event stream, or chunks in an array or one a line."""
    text = _read(path).strip()
    lines = list(enumerate(_LINE_END.split(text), 1))
    if text.startswith("[") or (text.startswith("{") and not re.match(r'{.*}[\r\n]+{"', text)):
        return whole if isinstance(whole := _parse(text, path), list) else [whole]
    data = ((number, line) for number, line in lines if not _NOT_DATA.match(line))
    return [_parse(line.removeprefix("data:"), f"line {number} of {path}") for number, line in data]


def _read(path: Path) -> str:
    with reading(path):
        content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))  # PowerShell's `>` writes UTF-16.
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _parse(text: str, where: Path | str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{where} is not JSON ({error}); save it again, whole") from None
