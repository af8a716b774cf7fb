"""Tools that Anthropic and OpenAI name by a type, against the types of their SDKs."""

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from anthropic.types import beta
from openai.types.responses import ResponseStreamEvent
from support.app_fixture import call, check

HI = [{"role": "user", "content": "Hi"}]
SCREEN = {"name": "computer", "display_width_px": 640, "display_height_px": 480}
EDITOR = {"name": "str_replace_based_edit_tool"}
EDIT = {"command": "insert", "path": "a", "insert_line": 1}
CLICK = {"type": "click", "button": "left", "x": 1, "y": 2}
PATCH = {"type": "create_file", "path": "a", "diff": "+b"}


def message(scripted_app, script, tools, messages=HI, **fields):
    scripted_app.model.script = script
    create = scripted_app.anthropic.beta.messages.create
    return create(model="m", max_tokens=200, messages=messages, tools=tools, **fields)


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ({"type": "bash_20250124", "name": "bash"}, {"command": "ls"}),
        ({"type": "text_editor_20250728"} | EDITOR, EDIT | {"insert_text": "b"}),
        ({"type": "text_editor_20250429"} | EDITOR, EDIT | {"new_str": "b"}),
        (
            {"type": "memory_20250818", "name": "memory"},
            {"command": "rename", "old_path": "a", "new_path": "b"},
        ),
        ({"type": "computer_20250124"} | SCREEN, {"action": "left_click", "coordinate": [1, 2]}),
        ({"type": "wait_20261101", "name": "wait"}, {"timeout_seconds": 1}),
    ],
)
def test_anthropics_typed_tools_can_be_called(scripted_app, tool, arguments):
    forced = {"type": "tool", "name": tool["name"]}
    [use] = message(
        scripted_app, call(tool["name"], **arguments), [tool], tool_choice=forced
    ).content
    assert (use.name, use.input) == (tool["name"], arguments)
    assert all(f'"{name}"' in scripted_app.model.prompt for name in arguments)


def test_a_toolsets_member_is_called_and_read_back(scripted_app):
    tools = [{"type": "computer_toolset_20260801", "configs": {"zoom": {"enabled": False}}}]
    script = call("computer.type", text="a")
    [use] = check(beta.BetaMessage, message(scripted_app, script, tools)).content
    assert (use.toolset_name, use.name, use.input) == ("computer", "type", {"text": "a"})
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Typed."}
    history = [*HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    message(scripted_app, "Ok", tools, history)
    assert (script in scripted_app.model.prompt, "zoom" in scripted_app.model.prompt) == (
        True,
        False,
    )


@pytest.mark.parametrize("family", ["Computer", "Browser"])
def test_toolsets_have_the_sdks_members_and_fields(family):
    from tokenmill.protocols.typed_tools import anthropic_functions

    members = getattr(beta, f"Beta{family}ToolsetConfigs").model_fields
    configs = {name: {"enabled": True} for name in members}
    ours = anthropic_functions({"type": f"{family.lower()}_toolset_20260801", "configs": configs})
    assert {one["name"] for one in ours} == set(members)
    for one in ours:
        kind = getattr(beta, f"Beta{family}{one['name'].title().replace('_', '')}Input")
        theirs, schema = pydantic.TypeAdapter(kind).json_schema(), one["parameters"]
        jsonschema.Draft202012Validator.check_schema(schema)
        assert schema["properties"].keys() <= theirs["properties"].keys()
        assert set(schema["required"]) == set(theirs.get("required", []))


def test_messages_with_only_hosted_tools_are_refused(scripted_app):
    hosted = [{"type": "web_search_20250305", "name": "web_search"}]
    with pytest.raises(anthropic.BadRequestError, match="web_search_20250305"):
        message(scripted_app, "Invented.", hosted)
    with pytest.raises(anthropic.BadRequestError, match="mcp_servers"):
        message(
            scripted_app, "Invented.", [], mcp_servers=[{"type": "url", "name": "a", "url": "b"}]
        )
    assert message(scripted_app, "Ok", hosted, tool_choice={"type": "none"}).content[0].text == "Ok"
    message(scripted_app, "Ok", [*hosted, {"type": "bash_20250124", "name": "bash"}])
    assert "web_search" not in scripted_app.model.prompt


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "web_search"},
        {"type": "mcp", "server_label": "a"},
        {"type": "shell", "environment": {"type": "container_auto"}},
    ],
)
def test_responses_with_only_hosted_tools_are_refused(scripted_app, tool):
    scripted_app.model.script = "Invented."
    with pytest.raises(openai.BadRequestError, match=f"hosted tools .{tool['type']}"):
        scripted_app.openai.responses.create(model="m", input="Hi", tools=[tool])


@pytest.mark.parametrize(
    ("tool", "arguments", "fields", "output"),
    [
        (
            {"type": "shell"},
            {"commands": ["ls"]},
            {"type": "shell_call", "action": {"commands": ["ls"]}},
            {"output": [{"stdout": "Sun", "stderr": "", "outcome": {"type": "timeout"}}]},
        ),
        (
            {"type": "local_shell"},
            {"command": ["ls"]},
            {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
            {"output": "Sun"},
        ),
        (
            {"type": "apply_patch"},
            PATCH,
            {"type": "apply_patch_call", "operation": PATCH},
            {"status": "failed", "output": "Sun"},
        ),
        (
            {"type": "computer"},
            {"actions": [CLICK]},
            {"type": "computer_call", "actions": [CLICK]},
            {"output": {"type": "computer_screenshot", "image_url": "data:;base64,QUJD"}},
        ),
        (
            {"type": "tool_search", "execution": "client"},
            {"query": "sky"},
            {"type": "tool_search_call", "arguments": {"query": "sky"}},
            {"type": "tool_search_output", "tools": [{"type": "function", "name": "Sun"}]},
        ),
    ],
)
def test_openais_typed_tools_are_called_and_answered(scripted_app, tool, arguments, fields, output):
    create = scripted_app.openai.responses.create
    scripted_app.model.script = call(tool["type"], **arguments)
    stream = create(model="m", input="Hi", tools=[tool], tool_choice=tool, stream=True)
    _, _, *events, last = stream
    added, done = (check(ResponseStreamEvent, event).to_dict() for event in events)
    last = last.to_dict(warnings=False)
    [made] = last["response"]["output"]
    assert (added["item"]["type"], done["item"]) == (fields["type"], made)
    assert made == made | fields

    result = {"type": f"{made['type']}_output", "call_id": made["call_id"]} | output
    scripted_app.model.script, previous = "Ok", last["response"]["id"]
    create(model="m", input=[result], tools=[tool], previous_response_id=previous)
    history = scripted_app.model.prompt.rpartition(f'{{"name": "{tool["type"]}", "arguments"')[2]
    assert f'"{next(iter(arguments))}"' in history
    assert ("[image" if tool["type"] == "computer" else "Sun") in history


def test_a_shells_skills_are_shown(scripted_app):
    skills = [{"name": "tides", "description": "Tells them.", "path": "/skills/tides"}]
    tool = {"type": "shell", "environment": {"type": "local", "skills": skills}}
    scripted_app.openai.responses.create(model="m", input="Hi", tools=[tool], max_output_tokens=1)
    assert "/skills/tides" in scripted_app.model.prompt


def test_a_typed_call_that_is_cut_short_cannot_be_run(scripted_app):
    scripted_app.model.script = call("shell", commands=["rm -r a/b/c/d/e/f/g/h/i/j/k"])
    reply = scripted_app.openai.responses.create(
        model="m", input="Hi", tools=[{"type": "shell"}], max_output_tokens=28
    )
    assert [(one.type, one.status) for one in reply.output] == [("function_call", "incomplete")]
