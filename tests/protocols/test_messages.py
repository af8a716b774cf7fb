"""Anthropic's dialect, through its SDK."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import (
    ErrorResponse,
    Message,
    MessageTokensCount,
    ModelInfo,
    RawMessageStreamEvent,
)
from support.app_fixture import THOUGHT, WEATHER, call, check

from tokenmill.server import replies

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"name": "weather", "description": "Tells it.", "input_schema": WEATHER}]


def create(scripted_app, script, messages=HI, **fields):
    scripted_app.model.script = script
    return scripted_app.anthropic.messages.create(
        model="any", messages=messages, **{"max_tokens": 200} | fields
    )


def test_streamed_and_not(scripted_app):
    script = f"{THOUGHT}Let me see.\n{call('weather', city='Oslo')}\n{call('weather', city='Rome')}"
    whole = check(Message, create(scripted_app, script, tools=TOOLS))
    thinking, text, first, second = whole.content
    assert (thinking.thinking, text.text, whole.stop_reason) == ("Hm.", "Let me see.", "tool_use")
    assert (first.input, second.input) == ({"city": "Oslo"}, {"city": "Rome"})

    events = [
        check(RawMessageStreamEvent, e)
        for e in create(scripted_app, script, tools=TOOLS, stream=True)
    ]
    names = [getattr(getattr(e, "delta", None), "type", e.type) for e in events]
    assert [e.index for e in events if e.type == "content_block_start"] == [0, 1, 2, 3]
    assert names[names.index("content_block_stop") - 1] == "signature_delta"
    with scripted_app.anthropic.messages.stream(
        model="any", messages=HI, max_tokens=200, tools=TOOLS
    ) as stream:
        folded = stream.get_final_message()
    assert [b.to_dict() for b in folded.content] == [b.to_dict() for b in whole.content]
    assert folded.usage.output_tokens == whole.usage.output_tokens > 30


def test_ways_to_stop(scripted_app):
    stopped = create(scripted_app, "One, two, three.", stop_sequences=["two"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "One, ",
        "stop_sequence",
        "two",
    )
    assert create(scripted_app, "One, two.").stop_reason == "end_turn"
    cut = check(
        Message,
        create(scripted_app, call("weather", city="a b c d e f g"), tools=TOOLS, max_tokens=24),
    )
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})


def test_a_final_assistant_message_is_continued(scripted_app):
    begun = [*HI, {"role": "assistant", "content": "One,"}]
    assert create(scripted_app, "One, two.", begun).content[0].text == " two."
    with pytest.raises(anthropic.BadRequestError, match="has begun"):
        create(
            scripted_app, "", begun, output_config={"format": {"type": "json_schema", "schema": {}}}
        )


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_tool_choice(scripted_app, choice):
    assert [
        block.type for block in create(scripted_app, "Hi!", tools=TOOLS, tool_choice=choice).content
    ] == ["tool_use"]


def test_thinking_settings(scripted_app):
    script = "<think>\nOne. Two. Three. Four.\n</think>\n\nYes"

    def thought(**fields):
        return [
            block.thinking
            for block in create(scripted_app, script, **fields).content
            if block.type == "thinking"
        ]

    assert thought(thinking={"type": "enabled", "budget_tokens": 5}) == ["One. Two."]
    assert thought(thinking={"type": "disabled"}) == []
    assert thought(thinking={"type": "adaptive", "display": "omitted"}) == [""]
    assert thought(thinking={"type": "adaptive"}, output_config={"effort": "max"}) == [script[8:30]]


@pytest.mark.parametrize("stream", [False, True])
def test_omitted_thinking_comes_back_through_its_signature(scripted_app, stream):
    def next_prompt(display, **changes):
        fields = {"tools": TOOLS, "thinking": {"type": "adaptive", "display": display}}
        scripted_app.model.script = f"<think>\nÉté, so.\n</think>\n\n{call('weather', city='Oslo')}"
        if stream:
            api = scripted_app.anthropic.messages
            with api.stream(model="any", messages=HI, max_tokens=99, **fields) as events:
                thought, use = events.get_final_message().content
        else:
            thought, use = create(scripted_app, scripted_app.model.script, **fields).content
        assert bool(thought.thinking) == (display != "omitted")
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "Sun"}
        reply = {"role": "assistant", "content": [thought.to_dict() | changes, use]}
        create(scripted_app, "Ok", [*HI, reply, {"role": "user", "content": [result]}], **fields)
        return scripted_app.model.prompt

    assert "Été, so." in next_prompt("omitted") == next_prompt("summarized")
    foreign = "RXF1aXZhbGVudA==", "not base64", "dG9rZW5taWxsOjE6////", "dG9rZW5taWxsOjE6é", 7
    [without] = {next_prompt("omitted", signature=one) for one in foreign}
    assert "<think>" not in without


def test_structured_output(scripted_app):
    class Answer(pydantic.BaseModel):
        sure: bool

    scripted_app.model.script = "Of course!"
    parsed = scripted_app.anthropic.messages.parse(
        model="any", messages=HI, max_tokens=99, output_format=Answer
    )
    assert isinstance(parsed.parsed_output, Answer)


def test_a_history_of_every_kind_of_block(scripted_app):
    cached = {"cache_control": {"type": "ephemeral"}}
    picture = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "QUJD"},
    }
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "First.", **cached}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                {"type": "redacted_thinking", "data": "x"},
                {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "toolu_1",
                    "is_error": True,
                    "content": [{"type": "novel", "n": 7}, picture],
                },
                {"type": "text", "text": "Second."},
            ],
        },
        {"role": "system", "content": "Third."},
    ]
    create(
        scripted_app,
        "Ok",
        messages,
        tools=[*TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
    )
    parts = (
        "First.",
        '"city": "Oslo"',
        'Error: {"type": "novel", "n": 7}',
        "[image",
        "Second.",
        "Third.",
    )
    places = list(map(scripted_app.model.prompt.index, parts))
    assert places == sorted(places)
    assert "QUJD" not in scripted_app.model.prompt


def text(words):
    return [{"type": "text", "text": words}]


FOUND = {"type": "search_result", "source": "Two", "title": "One", "content": text("Three")}
PAPER = {"type": "document", "title": "One", "context": "Two"}
PLAIN = PAPER | {"source": {"type": "text", "media_type": "text/plain", "data": "Three"}}
PARTS = PAPER | {"source": {"type": "content", "content": text("Three")}}
USE = {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "One"}}
HIT = {"type": "web_search_result", "title": "Two", "url": "Three", "encrypted_content": "QUJD"}
RUN = {"type": "bash_code_execution_result", "stdout": "Two", "stderr": "Three"}
PAGE = {"type": "web_fetch_result", "url": "a", "content": PLAIN}


def answered(kind, content, use=USE):
    return [use, {"type": f"{kind}_tool_result", "tool_use_id": "a", "content": content}]


@pytest.mark.parametrize(
    ("role", "blocks"),
    [
        *(("user", [block]) for block in (FOUND, PLAIN, PARTS)),
        *(
            ("user", [{"type": "tool_result", "tool_use_id": "a", "content": [block]}])
            for block in (FOUND, PLAIN, PARTS)
        ),
        ("assistant", answered("web_search", [HIT])),
        ("assistant", answered("web_fetch", PAGE)),
        ("assistant", answered("bash_code_execution", RUN)),
        ("assistant", answered("mcp", "Two", USE | {"type": "mcp_tool_use"}) + text("Three")),
        ("assistant", [{"type": "compaction", "content": "One Two"}, *text("Three")]),
        ("user", [{"type": "compaction", "content": None}, *text("One Two Three")]),
    ],
)
def test_the_text_of_each_block_reaches_the_model(scripted_app, role, blocks):
    create(scripted_app, "Ok", [*HI, {"role": role, "content": blocks}, *HI])
    places = list(map(scripted_app.model.prompt.rindex, ["Two", "Three"]))
    assert scripted_app.model.prompt.index("One") < places[0] < places[1]
    assert "QUJD" not in scripted_app.model.prompt


def test_system_messages_change_the_tools_and_may_lapse(scripted_app):
    added = {"type": "tool_definition", "definition": {"name": "tides", "input_schema": WEATHER}}
    changes = [
        {"type": "tool_addition", "tool": added},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    ]
    messages = [
        *HI,
        {"role": "system", "content": "Lapsed.", "clear_at": "next_user_message"},
        {"role": "system", "content": changes},
        {"role": "system", "output_config": {"effort": "low"}},
        *HI,
        {"role": "system", "content": "Current.", "clear_at": "next_user_message"},
    ]
    create(scripted_app, "Ok", messages, tools=TOOLS)
    shown = [
        word
        for word in ("tides", "weather", "Lapsed", "Current")
        if word in scripted_app.model.prompt
    ]
    assert shown == ["tides", "Current"]


def test_half_a_surrogate_pair_in_any_field(scripted_app):
    def prompt(half):
        use = {"type": "tool_use", "id": half, "name": "weather", "input": {half: half}}
        result = {"type": "tool_result", "tool_use_id": half, "content": half}
        messages = [*HI, {"role": "assistant", "content": [use]}]
        body = {
            "system": half,
            "stop_sequences": [half],
            "tools": [TOOLS[0] | {"description": half}],
        }
        body |= {"messages": [*messages, {"role": "user", "content": [result]}]}
        kind = {"content-type": "application/json"}
        scripted_app.http.post(
            "/v1/messages", content=json.dumps(body), headers=kind
        ).raise_for_status()
        return scripted_app.model.prompt

    scripted_app.model.script = "Ok"
    assert prompt("\ud83d") == prompt("\ufffd")


def test_counting_and_the_cache_with_a_billing_header(scripted_app):
    def request(stamp):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cch={stamp};"}
        return {"system": [header, {"type": "text", "text": "Be brief. " * 99}], "tools": TOOLS}

    counted = check(
        MessageTokensCount,
        scripted_app.anthropic.messages.count_tokens(
            model="any", messages=HI, **request(0), extra_query={"beta": "true"}
        ),
    )
    first, second = (create(scripted_app, "Ok", **request(stamp)).usage for stamp in (1, 2))
    for usage in first, second:
        assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    assert second.input_tokens <= 16 < first.input_tokens


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (
            {"messages": [{"role": "user", "content": "a " * 5000}]},
            r"prompt is too long: 50\d\d tokens > 4095 maximum",
        ),
        ({"messages": []}, "messages"),
        ({"extra_body": {"thread": {"type": "continue", "previous_message_id": "a"}}}, "thread"),
        ({"extra_body": {"compaction": {"type": "summarize"}}}, "compaction"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "image"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
        ({"max_tokens": -3}, "max_tokens"),
        ({"tool_choice": {"type": "tool", "name": "x"}, "tools": TOOLS}, "tool_choice"),
        ({"thinking": {"type": "enabled", "budget_tokens": "a"}}, "budget_tokens"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            "output_config",
        ),
    ],
)
def test_errors(scripted_app, fields, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as caught:
        create(scripted_app, "", **fields)
    assert ErrorResponse.model_validate(caught.value.body).error.type == "invalid_request_error"


def test_a_waiting_stream_gets_pings(scripted_app, monkeypatch):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.02)
    scripted_app.model.go.clear()
    with scripted_app.http.stream(
        "POST", "/v1/messages", json={"messages": HI, "stream": True}
    ) as reply:
        lines = reply.iter_lines()
        assert next(lines) == "event: ping"
        scripted_app.model.go.set()
        assert "event: message_stop" in list(lines)


def test_models(scripted_app):
    assert [check(ModelInfo, model).id for model in scripted_app.anthropic.models.list()] == ["m"]
