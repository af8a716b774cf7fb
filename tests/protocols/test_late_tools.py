"""A tool that is loaded late leaves the prompt before it as it was."""

import os
from pathlib import Path

import pytest
from support import SMOL
from support.app_fixture import WEATHER, call
from support.call_templates import JSON, NAME, template
from support.scripted_model import CHATML

from tokenmill.protocols import opaque
from tokenmill.protocols.messages import MessagesBody
from tokenmill.protocols.responses import ResponsesBody
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.markup import common_prefix
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.source import open_source

HI = {"role": "user", "content": "Hi"}
ANSWER = {"role": "assistant", "content": "Hello."}
TIDES = {"name": "tides", "description": "Tells the tides.", "defer_loading": True}

FIND = {"name": "find", "input_schema": WEATHER}
DEFERRED = TIDES | {"input_schema": WEATHER}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "find"}]}
REFERENCE = {"type": "tool_reference", "tool_name": "tides"}
FOUND = {"type": "tool_result", "tool_use_id": "a", "content": [REFERENCE]}
SEARCHED = [HI, USE, {"role": "user", "content": [FOUND]}]

SEARCH = {"type": "tool_search", "execution": "client"}
FUNCTION = TIDES | {"type": "function", "parameters": WEATHER}
SEARCH_CALL = {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "sea"}}
LOADED = [HI, SEARCH_CALL, {"type": "tool_search_output", "call_id": "a", "tools": [FUNCTION]}]


def messages(history, tools):
    return MessagesBody(messages=history, tools=tools).as_prompt().chat


def responses(history, tools):
    return ResponsesBody(input=history, tools=tools).as_prompt().chat


def added(**tool):
    return [HI, ANSWER, {"role": "system", "content": [{"type": "tool_addition", "tool": tool}]}]


def updated(**entry):
    return [HI, ANSWER, {"type": "configuration_update", "tools": {"add": [entry]}}]


# The dialect, a history whose last entry loads the tool, and `tools` before and after it.
LOADS = {
    "reference": (messages, SEARCHED, [FIND, DEFERRED], [FIND, DEFERRED]),
    "declared once found": (messages, SEARCHED, [FIND], [DEFERRED, FIND]),
    "addition": (messages, added(definition=DEFERRED), [FIND], [FIND]),
    "added reference": (
        messages,
        added(type="tool_reference", name="tides"),
        *[[FIND, DEFERRED]] * 2,
    ),
    "search": (responses, LOADED, [SEARCH], [SEARCH]),
    "declared search": (responses, LOADED, [SEARCH, FUNCTION], [SEARCH, FUNCTION]),
    "additional": (
        responses,
        [HI, ANSWER, {"type": "additional_tools", "tools": [FUNCTION]}],
        *[[SEARCH]] * 2,
    ),
    "update": (responses, updated(definition=FUNCTION), [SEARCH], [SEARCH]),
    "namespace": (
        responses,
        updated(reference={"type": "namespace", "name": "sea"}),
        *[[SEARCH, {"type": "namespace", "name": "sea", "tools": [FUNCTION]}]] * 2,
    ),
}
NATIVE = template(f'<tool_call>\n{{"name": "{NAME}", "arguments": {JSON}}}\n</tool_call>')
TEMPLATES = {
    "no tools": CHATML,
    "tools first": NATIVE,
    "systems first": (
        "{% set messages = messages | selectattr('role', 'eq', 'system') | list"
        " + messages | rejectattr('role', 'eq', 'system') | list %}" + NATIVE
    ),
}
if folder := os.environ.get("CHAT_TEMPLATES"):
    TEMPLATES |= {path.stem: path.read_text() for path in sorted(Path(folder).glob("*.jinja"))}


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(open_source(SMOL))


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_prompt_keeps_its_prefix(tokenizer, name):
    """As much of it is kept as if the same turn had brought no tool."""
    render = ChatFormat(tokenizer, ChatTemplate(TEMPLATES[name], tokenizer)).render
    for case, (dialect, history, before, after) in LOADS.items():
        earlier, later = render(dialect([HI], before)), render(dialect(history, after))
        assert "Tells the tides." not in earlier, case
        assert later.count("Tells the tides.") == 1, case
        plain = {"role": "user", "content": "More."}
        if history is SEARCHED:
            plain = {"role": "user", "content": [FOUND | {"content": "None."}]}
        elif history is LOADED:
            plain = LOADED[-1] | {"tools": []}
        kept = common_prefix(earlier, render(dialect([*history[:-1], plain], before)))
        assert later.startswith(kept), case


def test_a_late_tool_is_called_and_the_cache_hits(scripted_app):
    create = scripted_app.anthropic.messages.create
    scripted_app.model.script = call("find", city="Oslo")
    first = create(model="m", max_tokens=99, messages=[HI], tools=[FIND, DEFERRED]).usage
    scripted_app.model.script = call("tides", city="Oslo")
    second = create(model="m", max_tokens=99, messages=SEARCHED, tools=[FIND, DEFERRED])
    assert (second.content[0].name, second.content[0].input) == ("tides", {"city": "Oslo"})
    read = first.input_tokens + first.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens >= read // 16 * 16


@pytest.mark.parametrize(
    "chat",
    [
        messages([HI], [FIND, DEFERRED, {"type": "tool_search_tool_bm25", "name": "search"}]),
        messages([HI], [DEFERRED]),
        responses([HI], [{"type": "shell"}, FUNCTION, {"type": "tool_search"}]),
        responses([{"type": "additional_tools", "tools": [FUNCTION]}, HI], []),
    ],
)
def test_a_tool_that_nothing_could_load_is_listed(chat):
    assert "tides" in [tool.name for tool in chat.toolbox.listed]


def test_a_late_tool_outlasts_a_compaction(scripted_app):
    block = {"role": "assistant", "content": [{"type": "compaction", "content": "Short."}]}
    item = {"type": "compaction", "encrypted_content": opaque.pack("Short.")}
    scripted_app.model.script = "Short."
    compacted = scripted_app.http.post("/v1/responses/compact", json={"input": LOADED}).json()
    for chat in (
        messages([*SEARCHED, block, HI], [FIND, DEFERRED]),
        responses([*LOADED, item, HI], [SEARCH]),
        responses([*compacted["output"], HI], [SEARCH]),
    ):
        assert str(chat.messages).partition("Short.")[2].count("Tells the tides.") == 1
