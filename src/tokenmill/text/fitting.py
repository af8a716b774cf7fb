"""Renders a conversation so that all of it reaches the model, whatever the template drops.

To see what a template shows, it is given an outline: the same conversation, with a numbered marker
in place of each piece of text. If a marker is missing, or the template refuses, the conversation is
rewritten, as little as will do. The result depends on the template and the conversation alone.
"""

import contextlib
import copy
import functools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tokenmill import schemas
from tokenmill.errors import RequestError
from tokenmill.schemas import Schema
from tokenmill.text.content_parts import STAND_IN
from tokenmill.text.history import SYSTEM_ROLES, Message
from tokenmill.text.rewrites import REWRITES, Conversation, Rewrite
from tokenmill.text.tokenizer import SHIELD

Render = Callable[[Conversation], str]

_MARKER = re.compile(SHIELD + r"(\d{8})")
_DEFINITIONS = "$defs", "definitions"
_MOST_INLINED = 64  # References in one tool. Nested ones can multiply without end.


def fit(chat: Conversation, render: Render) -> str:
    """The prompt of a conversation, after the fewest rewrites with which all of it is shown."""
    try:
        text = render(chat)
        if _Outline(chat).is_shown(render):
            return text
        refusal = RequestError("the chat template leaves out the messages' text", "messages")
    except RequestError as error:
        refusal = error
    chat = replace(chat, tools=_legible_tools(chat, render))
    shows = functools.partial(_Outline(chat, parameters=False).is_shown, render)

    def shows_and_takes(rewrites: Sequence[Rewrite]) -> bool:
        return shows(rewrites) and _tried(render, _rewritten(chat, rewrites)) is not None

    # The outline is enough to choose by, unless the template objects to the text itself.
    for works in shows, shows_and_takes:
        if works(REWRITES):
            with contextlib.suppress(RequestError):
                return render(_rewritten(chat, _needed_rewrites(works)))
    raise refusal


def _needed_rewrites(works: Callable[[Sequence[Rewrite]], bool]) -> list[Rewrite]:
    """Starts with every rewrite, and does without each that can be spared, the harshest first."""
    kept = list(REWRITES)
    for rewrite in REWRITES:
        if works(fewer := [other for other in kept if other is not rewrite]):
            kept = fewer
    return kept


def _rewritten(chat: Conversation, rewrites: Sequence[Rewrite]) -> Conversation:
    return functools.reduce(lambda chat, rewrite: rewrite(chat), rewrites, chat)


def _tried(render: Render, chat: Conversation) -> str | None:
    """The prompt, or None if the template refuses."""
    try:
        return render(chat)
    except RequestError:
        return None


class _Outline:
    """A conversation with markers for its text. With `parameters`, so have the tools' schemas."""

    def __init__(self, chat: Conversation, *, parameters: bool = True) -> None:
        self._markers = 0
        self._with_media: list[str] = []  # The markers of messages with media, which go by order.
        self._outline = replace(
            chat,
            messages=list(map(self._message, chat.messages)),
            tools=[self._tool(tool, parameters) for tool in chat.tools],
            documents=list(map(self._document, chat.documents)),
        )
        self._last_shown: Conversation | None = None

    def is_shown(self, render: Render, rewrites: Sequence[Rewrite] = ()) -> bool:
        """Whether the template shows every marker, after these rewrites."""
        outline = _rewritten(self._outline, rewrites)
        if outline == self._last_shown:  # Most rewrites find nothing to change.
            return True
        text = _tried(render, outline)
        if text is None or len(set(_MARKER.findall(text))) < self._markers:
            return False
        in_order = self._with_media == sorted(self._with_media, key=text.find)
        if not in_order or _mistakes_greeting(outline, text, render):
            return False
        self._last_shown = outline
        return True

    def _marker(self) -> str:
        self._markers += 1
        return f"{SHIELD}{self._markers:08}"

    def _marked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._marker(): self._marked(item) for item in value.values()}
        if isinstance(value, list):
            return list(map(self._marked, value))
        return self._marker() if isinstance(value, str) and value.strip() else value

    def _message(self, message: Message) -> Message:
        """Reasoning is not marked: templates drop that of earlier turns by design."""
        outline = message | {"content": self._marked(message["content"])}
        if STAND_IN.search(message["content"]):
            self._with_media.append(outline["content"])
        if calls := message.get("tool_calls"):
            outline["tool_calls"] = [
                call | {"function": {k: self._marked(v) for k, v in call["function"].items()}}
                for call in calls
            ]
        return outline

    def _document(self, document: Message) -> Message:
        """Its longest field is its text. A template may leave out the rest, such as a URL."""
        name = max(document, key=lambda name: len(str(document[name])), default=None)
        return document if name is None else document | {name: self._marker()}

    def _tool(self, tool: Message, parameters: bool) -> Message:
        function = dict(tool["function"])
        for name in "name", "description":
            function[name] = self._marked(function[name])
        if parameters:
            function["parameters"] = self._schema(function["parameters"])
        return tool | {"function": function}

    def _schema(self, schema: Schema) -> Schema:
        """Names, descriptions, allowed values, references and the branches of unions are marked."""
        schema = copy.deepcopy(schema)
        for part in list(schemas.subschemas(schema)):
            for name in "$ref", "enum", "const", "description":
                if name in part and not (name == "description" and part is schema):
                    part[name] = self._marked(part[name])
            for name in "anyOf", "oneOf", "allOf":
                if branches := schemas.listed(part, name):
                    branches.append({"type": "string", "enum": [self._marker()]})
            if properties := schemas.named(part, "properties"):
                names = {name: self._marker() for name in properties}
                part["properties"] = {names[name]: value for name, value in properties.items()}
                if isinstance(part.get("required"), list):
                    part["required"] = [names.get(str(name), name) for name in part["required"]]
        return schema


def _mistakes_greeting(chat: Conversation, text: str, render: Render) -> bool:
    """Whether the assistant's opening message is shown as the user's, as by Llama 3 with tools."""
    for index, message in enumerate(chat.messages):
        if message["role"] == "assistant":
            swapped = chat.messages.copy()
            swapped[index] = message | {"role": "user"}
            return _tried(render, replace(chat, messages=swapped)) == text
        if message["role"] not in SYSTEM_ROLES:
            break
    return False


def _legible_tools(chat: Conversation, render: Render) -> list[Message]:
    """Each tool in the first form that the template shows whole.

    One that writes schemas in its own notation may miss references, unions or nested descriptions.
    """

    def shows(tools: list[Message], *, parameters: bool = True) -> bool:
        question = {"role": "user", "content": "Hi"}
        alone = replace(chat, messages=[question], tools=tools, documents=[])
        outline = _Outline(alone, parameters=parameters)
        return outline.is_shown(render) and _tried(render, alone) is not None

    def legible(tool: Message) -> Message:
        function = tool["function"]
        inlined = function | {"parameters": _inlined(function["parameters"])}
        for form in function, inlined:
            if shows([tool | {"function": form}]):
                return tool | {"function": form}
        schema = json.dumps(function["parameters"], ensure_ascii=False)
        description = f"{function['description']} The JSON schema of its arguments: {schema}"
        described = inlined | {"description": description.lstrip()}
        for form in described, described | {"parameters": {"type": "object", "properties": {}}}:
            if shows([tool | {"function": form}], parameters=False):
                return tool | {"function": form}
        return tool

    return chat.tools if not chat.tools or shows(chat.tools) else list(map(legible, chat.tools))


def _inlined(root: Schema) -> Schema:
    """A schema with its references written out, and `X or null` as a nullable X."""
    targets = {
        f"#/{place}/{name}": target
        for place in _DEFINITIONS
        for name, target in schemas.named(root, place).items()
    }
    schema = copy.deepcopy({name: root[name] for name in root if name not in _DEFINITIONS})
    remaining = min(_MOST_INLINED, schemas.MAX_BYTES // len(json.dumps(root)))
    for part in schemas.subschemas(schema):  # It goes on into what is written out.
        while remaining >= 0:
            match part:
                case {"$ref": str(path), **own} if isinstance(targets.get(path), dict):
                    inner, remaining = copy.deepcopy(targets[path]), remaining - 1
                case {"allOf": [dict(inner)], **own}:
                    pass
                case {"anyOf": [dict(inner), {"type": "null"}], **own}:
                    own["nullable"] = True
                case _:
                    break
            if "properties" in inner.keys() & own.keys():
                return root
            part.clear()
            part.update(inner | own)
    return schema if remaining >= 0 else root
