"""OpenAI's Responses and Conversations, through its SDK."""

import json

import openai
import pydantic
import pytest
from openai.types.conversations import Conversation, ConversationDeletedResource, ConversationItem
from openai.types.responses import (
    CompactedResponse,
    InputTokenCountResponse,
    Response,
    ResponseItem,
    ResponseStreamEvent,
)
from support.app_fixture import THOUGHT, WEATHER, call, check, wait_for
from support.patches import PATCH

from tokenmill.server import replies

HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}


def create(scripted_app, script, input="Hi", **fields):
    scripted_app.model.script = script
    reply = scripted_app.openai.responses.create(model="m", input=input, **fields)
    return reply if fields.get("stream") else check(Response, reply)


def without_ids(response):
    return [{k: v for k, v in item.to_dict().items() if k != "id"} for item in response.output]


def test_streamed_and_not(scripted_app):
    script = f"{THOUGHT}Let me see.\n{call('weather', city='Oslo')}"
    whole = create(scripted_app, script, tools=[TOOL], instructions="Be brief.")
    reasoning, _, made = whole.output
    assert (reasoning.content[0].text, whole.output_text) == ("Hm.", "Let me see.")
    assert (made.name, made.arguments, whole.status) == ("weather", '{"city": "Oslo"}', "completed")
    assert whole.usage.output_tokens_details.reasoning_tokens == 7
    assert "Be brief." in scripted_app.model.prompt

    events = create(scripted_app, script, tools=[TOOL], instructions="Be brief.", stream=True)
    events = [check(ResponseStreamEvent, event) for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert without_ids(events[-1].response) == without_ids(whole)
    assert "".join(e.delta for e in events if e.type.endswith("arguments.delta")) == made.arguments
    with scripted_app.openai.responses.stream(model="m", input="Hi", tools=[TOOL]) as stream:
        assert stream.get_final_response().output_text == whole.output_text


def test_cut_short(scripted_app):
    cut = create(scripted_app, "One, two, three.", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.output[0].status) == (
        "incomplete",
        "max_output_tokens",
        "incomplete",
    )
    assert (
        list(create(scripted_app, "One, two.", max_output_tokens=2, stream=True))[-1].type
        == "response.incomplete"
    )


def test_text_format(scripted_app):
    class Answer(pydantic.BaseModel):
        sure: bool

    scripted_app.model.script = "Of course!"
    parsed = scripted_app.openai.responses.parse(model="m", input="Hi", text_format=Answer)
    assert isinstance(parsed.output_parsed, Answer)


def test_four_ways_to_go_on_give_one_prompt(scripted_app):
    conversation = scripted_app.openai.conversations.create().id
    first = create(
        scripted_app,
        f"{THOUGHT}So.\n{call('weather', city='Oslo')}",
        tools=[TOOL],
        conversation=conversation,
        instructions="Only once.",
    )
    result = [
        {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Sun"}
    ]
    replayed = [{k: v for k, v in item.items() if k != "status"} for item in without_ids(first)]
    question, prompts = [{"role": "user", "content": "Hi"}], set()
    for fields in (
        {"input": question + replayed + result},
        {
            "input": question
            + [{"type": "item_reference", "id": i.id} for i in first.output]
            + result
        },
        {"input": result, "previous_response_id": first.id},
        {"input": result, "conversation": conversation},
    ):
        create(scripted_app, "Ok", tools=[TOOL], **fields)
        prompts.add(scripted_app.model.prompt)
    [prompt] = prompts
    assert ("Oslo" in prompt, "Sun" in prompt, "Only once." in prompt) == (True, True, False)
    assert len(list(scripted_app.openai.conversations.items.list(conversation))) == 6


def test_get_list_and_delete(scripted_app):
    api = scripted_app.openai.responses
    made = create(
        scripted_app,
        "Ok",
        [{"role": "user", "content": str(n)} for n in range(5)],
        metadata={"a": "b"},
    )
    assert api.retrieve(made.id) == made
    for order, expected in ("asc", "01234"), ("desc", "43210"):
        items = [
            check(ResponseItem, item)
            for item in api.input_items.list(made.id, limit=2, order=order)
        ]
        assert "".join(item.content[0].text for item in items) == expected
    later = create(scripted_app, "Ok", previous_response_id=made.id)
    api.delete(made.id)
    for id in made.id, create(scripted_app, "Ok", store=False).id:
        with pytest.raises(openai.NotFoundError):
            api.retrieve(id)
    assert len(list(api.input_items.list(later.id))) == 7


def test_in_the_background(scripted_app):
    api = scripted_app.openai.responses
    scripted_app.model.go.clear()
    started = create(scripted_app, "One, two.", background=True)
    assert started.status == api.retrieve(started.id).status == "in_progress"
    scripted_app.model.go.set()
    wait_for(lambda: api.retrieve(started.id).status == "completed")
    assert api.cancel(started.id).output_text == "One, two."
    rest = list(api.retrieve(started.id, stream=True, starting_after=3))
    assert (rest[0].sequence_number, rest[-1].response.output_text) == (4, "One, two.")


def test_cancelling_and_deleting_in_the_background(scripted_app):
    api, endless = scripted_app.openai.responses, lambda _: " on"
    with create(scripted_app, endless, background=True, stream=True) as events:
        id = next(events).response.id  # And the client hangs up.
    assert check(Response, api.cancel(id)).status == api.retrieve(id).status == "cancelled"
    api.delete(id := create(scripted_app, endless, background=True).id)
    with pytest.raises(openai.NotFoundError):
        api.retrieve(id)


def test_namespaces_and_hosted_tools(scripted_app):
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "sky", "description": "", "tools": [TOOL]},
    ]
    [made] = create(scripted_app, call("sky.weather", city="Oslo"), tools=tools).output
    assert (made.namespace, made.name) == ("sky", "weather")
    create(
        scripted_app, "Ok", [made.to_dict(), {"type": "web_search_call", "id": "ws_1"}], tools=tools
    )
    assert '{"name": "sky.weather", "arguments"' in scripted_app.model.prompt


@pytest.mark.parametrize(
    ("syntax", "grammar", "written", "expected"),
    [
        ("lark", 'start: "ok"', "no", "ok"),
        ("lark", 'start: "(" start ")" | "\\n"', "((\n))", "((\n))"),
        ("lark", 'start: (" ".."~")+', 'a"b\\', 'a"b\\'),
        ("lark", r"start: /[\p{L}\n]+/", "a\nb", "a\nb"),
        ("regex", "o[k]", "no", "ok"),
        ("lark", PATCH, *['*** Begin\n+say("a\\b")\n-\tx\n*** End'] * 2),
        ("lark", r'start: /[^a]\s/ "\\"', '"\n\\', '"\n\\'),
        (None, None, 'any "text"\n', 'any "text"\n'),
    ],
)
def test_a_custom_tool(scripted_app, syntax, grammar, written, expected):
    format = (
        {"type": "grammar", "syntax": syntax, "definition": grammar} if syntax else {"type": "text"}
    )
    fields = {
        "tools": [{"type": "custom", "name": "t", "format": format}],
        "tool_choice": {"type": "custom", "name": "t"},
    }
    *events, last = (
        check(ResponseStreamEvent, e)
        for e in create(scripted_app, call("t", input=written), stream=True, **fields)
    )
    [made] = last.response.output
    assert (made.type, made.input) == ("custom_tool_call", expected)
    assert "".join(e.delta for e in events if e.type.endswith("input.delta")) == expected


def test_a_call_of_a_tool_that_was_not_declared(scripted_app):
    [made] = create(scripted_app, call("apply_patch", input="a"), tools=[TOOL]).output
    assert (made.type, made.name) == ("function_call", "apply_patch")


def test_reasoning_comes_back_through_encrypted_content(scripted_app):
    script, fields = f"{THOUGHT}{call('weather', city='Oslo')}", {"tools": [TOOL], "store": False}
    thought, made = without_ids(create(scripted_app, script, **fields))
    result = {"type": "function_call_output", "call_id": made["call_id"], "output": "Sun"}

    def next_prompt(**kept):
        create(
            scripted_app,
            "Ok",
            [*HI, {"type": "reasoning", "summary": []} | kept, made, result],
            **fields,
        )
        return scripted_app.model.prompt

    whole = next_prompt(content=thought["content"])
    assert "Hm." in whole == next_prompt(encrypted_content=thought["encrypted_content"])
    assert next_prompt(encrypted_content="gAAAAABo") == next_prompt()


def output(**fields):
    return {"type": "function_call_output", "output": "One Two"} | fields


@pytest.mark.parametrize(
    "items",
    [
        [output()],
        [
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            output(name="f"),
        ],
        [{"type": "additional_tools", "role": "developer", "tools": [TOOL | {"name": "OneTwo"}]}],
        [{"type": "web_search_call", "action": {"query": "One"}, "results": [{"title": "Two"}]}],
        [{"type": "file_search_call", "queries": ["One"], "results": [{"text": "Two"}]}],
        [{"type": "code_interpreter_call", "code": "One", "outputs": [{"logs": "Two"}]}],
        [{"type": "image_generation_call", "revised_prompt": "One Two", "result": "QUJD"}],
        [{"type": "mcp_call", "name": "One", "arguments": "{}", "error": {"message": "Two"}}],
        [{"type": "mcp_list_tools", "server_label": "One", "tools": [{"name": "Two"}]}],
        [
            {"type": "mcp_approval_request", "id": "a", "name": "One", "arguments": "{}"},
            {"type": "mcp_approval_response", "approval_request_id": "a", "reason": "Two"},
        ],
        [
            {"type": "program", "call_id": "a", "code": "One", "fingerprint": "QUJD"},
            {"type": "program_output", "call_id": "a", "result": "Two"},
        ],
        [
            {"type": "clock_call", "call_id": "a"},
            {"type": "clock_call_output", "call_id": "a", "output": "One Two"},
        ],
        [
            {"type": "current_time_reminder", "current_time": "One"},
            {"type": "reasoning_deadline", "deadline": "Two", "reason": "updated"},
        ],
        [
            {"role": "user", "content": "One Two"},
            {"type": "compaction", "encrypted_content": "QUJD"},
        ],
    ],
    ids=lambda items: items[-1]["type"],
)
def test_the_text_of_each_item_reaches_the_model(scripted_app, items):
    create(scripted_app, "Ok", [*HI, *items, *HI])
    assert scripted_app.model.prompt.index("One") < scripted_app.model.prompt.index("Two")
    assert "QUJD" not in scripted_app.model.prompt


def test_a_configuration_update_holds_for_later_responses(scripted_app):
    def after(previous, script="Ok", **update):
        items = [{"type": "configuration_update"} | update, *HI]
        return create(scripted_app, script, items, tools=[TOOL], previous_response_id=previous)

    def shown():
        return [name for name in ("weather", "tides") if f'"{name}"' in scripted_app.model.prompt]

    weather = {"type": "function", "name": "weather"}
    tides = {"definition": {"type": "custom", "name": "tides"}}
    first = after(None, tools={"add": [tides], "remove": [weather]})
    assert shown() == ["tides"]
    assert after(first.id, call("tides", input="a")).output[0].type == "custom_tool_call"
    after(first.id, tools={"replace": [{"reference": weather}]})
    assert shown() == ["weather"]

    format = {"type": "json_schema", "name": "a", "schema": {"const": {"a": 1}}}
    settings = {"reasoning": {"effort": "none"}, "text": {"format": format}}
    later = after(after(None, **settings, tools={"replace": []}).id, f"{THOUGHT}Ok")
    assert ([one.type for one in later.output], json.loads(later.output_text)) == (
        ["message"],
        {"a": 1},
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_compaction_takes_the_place_of_earlier_replies(scripted_app, stream):
    history = [*HI, {"role": "assistant", "content": "Wordy."}, {"type": "compaction_trigger"}]
    made = create(scripted_app, "In short.", history, tools=[TOOL], stream=stream)
    made = [check(ResponseStreamEvent, event) for event in made][-1].response if stream else made
    assert [item.type for item in made.output] == ["compaction"]
    assert "Wordy." in scripted_app.model.prompt
    create(scripted_app, "Ok", previous_response_id=made.id)
    assert ("In short." in scripted_app.model.prompt, "Wordy." in scripted_app.model.prompt) == (
        True,
        False,
    )


def test_input_tokens_are_those_of_the_response(scripted_app):
    count = scripted_app.openai.responses.input_tokens.count
    earlier = create(scripted_app, "Hello.")
    fields = {"instructions": "Be brief.", "tools": [TOOL], "previous_response_id": earlier.id}
    counted = check(InputTokenCountResponse, count(model="m", input="Hi", **fields))
    assert counted.input_tokens == create(scripted_app, "Ok", **fields).usage.input_tokens
    assert count(input="1" * 5000).input_tokens > 5000  # Past the context.


def test_a_client_that_reserves_tokens_is_told_to_compact_by_usage(scripted_app):
    def last_event(history, **fields):
        fields["extra_headers"] = {"x-tokenmill-reserved-tokens": "1000"}
        *_, last = create(scripted_app, "Ok", history, stream=True, **fields)
        return last.response

    long, reply = (
        {"role": "user", "content": "1" * 3500},
        {"role": "assistant", "content": "Hello."},
    )
    full = last_event([*HI, reply, long], tools=[TOOL])
    assert (full.status, full.output, full.end_turn) == ("completed", [], False)
    assert 3500 < check(Response, full).usage.total_tokens < 4096
    assert last_event([*HI, reply, *HI], tools=[TOOL]).output_text == "Ok"
    # Its request for a summary, and a history that one would not shorten.
    for hopeless in last_event([*HI, reply, long]), last_event([long], tools=[TOOL]):
        assert hopeless.error.code == "context_length_exceeded"


def compact(scripted_app, script, **fields):
    scripted_app.model.script = script
    return scripted_app.openai.responses.compact(model="m", **fields)


def plain(compacted):
    return compacted.to_dict(warnings=False)["output"]


def test_a_compacted_history_comes_back(scripted_app):
    earlier = create(scripted_app, "Wordy.")
    made = compact(scripted_app, f"{THOUGHT}In short.", previous_response_id=earlier.id)
    assert "Wordy." in scripted_app.model.prompt
    question, summary = made.output
    assert (question.role, question.content[0].text) == ("user", "Hi")
    # The SDK's type has no user's message, though its description allows one.
    check(CompactedResponse, made.model_copy(update={"output": [summary]}))

    create(scripted_app, "Ok", [*HI, *earlier.output, summary, *HI])
    expected = scripted_app.model.prompt
    create(scripted_app, "Ok", [*plain(made), *HI])
    assert scripted_app.model.prompt == expected
    assert "In short." in expected and "Wordy." not in expected

    again = compact(scripted_app, "Shorter.", input=plain(made))
    assert "In short." in scripted_app.model.prompt
    for history in plain(again), [*plain(made), again.output[-1]]:
        create(scripted_app, "Ok", history)
        assert "Shorter." in scripted_app.model.prompt
        assert "In short." not in scripted_app.model.prompt


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "give input"),
        ({"input": "Hi", "extra_body": {"stream": True}}, "stream is not supported"),
        ({"input": "Hi", "extra_body": {"max_output_tokens": 2}}, "cut short after 2 tokens"),
        ({"input": "1" * 5000}, "maximum context length"),
    ],
)
def test_what_cannot_be_compacted(scripted_app, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        compact(scripted_app, "One, two, three.", **fields)


def test_half_a_surrogate_pair_is_mended_where_it_is_stored_and_echoed(scripted_app):
    def post(path, **body):
        kind = {"content-type": "application/json"}
        return scripted_app.http.post(
            path, content=json.dumps(body), headers=kind
        ).raise_for_status()

    half, scripted_app.model.script = "a\ud83d", "Ok"
    fields = {"metadata": {half: half}, "tools": [TOOL | {"description": half}]}
    talk = post("/v1/conversations", items=[{"role": "user", "content": half}]).json()["id"]
    made = post("/v1/responses", input=half, instructions=half, conversation=talk, **fields).json()
    assert scripted_app.model.prompt.count("a\ufffd") == 4
    stored = scripted_app.openai.responses.retrieve(made["id"])
    assert (stored.instructions, stored.metadata) == ("a\ufffd", {"a\ufffd": "a\ufffd"})
    items = scripted_app.openai.conversations.items.list(talk, order="asc")
    assert [item.content[0].text for item in items] == ["a\ufffd", "a\ufffd", "Ok"]


def test_an_overlong_prompt(scripted_app):
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        create(scripted_app, "", "a " * 5000)
    last = list(create(scripted_app, "", "a " * 5000, stream=True))[-1]
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")


def test_a_waiting_stream_gets_real_events(scripted_app, monkeypatch):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.02)
    scripted_app.model.go.clear()
    with scripted_app.openai.responses.stream(
        model="m", input="Hi", max_output_tokens=99
    ) as stream:
        assert [next(stream).type for _ in range(4)][1:] == ["response.in_progress"] * 3
        scripted_app.model.script = "Ok"
        scripted_app.model.go.set()
        assert stream.get_final_response().output_text == "Ok"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("input", []),
        ("input", [{"type": "function_call"}]),
        ("input", [{"type": "compaction"}]),
        ("input", [{"role": "user", "content": [{"type": "input_image"}]}]),
        ("metadata", {str(n): "" for n in range(17)}),
        ("max_output_tokens", -3),
        ("top_logprobs", 2),
        ("max_tokens", 2),
        ("tools", [{"name": "w"}]),
        ("input", [{"role": "user", "content": "a"}] * 10_001),
        ("prompt", {"id": "p"}),
        ("tool_choice", {"type": "web_search"}),
        (
            "tools",
            [{"type": "custom", "name": "t", "format": {"syntax": "lark", "definition": "("}}],
        ),
    ],
    ids=lambda value: json.dumps(value)[:30],
)
def test_a_bad_field_is_named(scripted_app, field, value):
    body, kind = json.dumps({"input": "Hi", field: value}), {"content-type": "application/json"}
    reply = scripted_app.http.post("/v1/responses", content=body, headers=kind)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


def test_conversations(scripted_app):
    api = scripted_app.openai.conversations
    made = check(
        Conversation, api.create(items=[{"role": "user", "content": "a"}], metadata={"k": "1"})
    )
    assert api.update(made.id, metadata={"k": "2"}) == api.retrieve(made.id) != made
    more = [
        {"role": "assistant", "content": "b"},
        {"type": "function_call_output", "call_id": "c", "output": "d"},
    ]
    added = api.items.create(made.id, items=more).data
    listed = [
        check(ConversationItem, item) for item in api.items.list(made.id, limit=1, order="asc")
    ]
    assert listed[1:] == added
    assert api.items.retrieve(added[0].id, conversation_id=made.id) == added[0]
    check(Conversation, api.items.delete(added[0].id, conversation_id=made.id))
    assert list(api.items.list(made.id)) == [listed[2], listed[0]]
    assert check(ConversationDeletedResource, api.delete(made.id)).deleted
    for gone in (
        lambda: api.items.list(made.id),
        lambda: create(scripted_app, "", conversation=made.id),
    ):
        with pytest.raises(openai.NotFoundError):
            gone()


def test_awkward_items(scripted_app, monkeypatch):
    api = scripted_app.openai.conversations
    items = [{"id": id, "role": "user", "content": str(n)} for n, id in enumerate("abac")]
    id = api.create(items=items).id
    monkeypatch.setattr("tokenmill.server.state.transaction.MAX_READ_BYTES", 999)
    with pytest.raises(openai.BadRequestError, match="999 bytes"):
        api.items.create(id, items=[{"id": "b"}] * 20)
    assert [item.content[0].text for item in api.items.list(id, limit=1, order="asc")] == list(
        "0123"
    )
