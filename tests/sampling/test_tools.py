"""Tool calls through the engine: what the grammar lets a model write, and what it does not."""

import functools
import json

import jsonschema
import pytest
from support.call_templates import FORMATS, options_for
from support.scripted_model import ScriptedModel, save_model
from support.tool_samples import CALLS, EDIT, SAMPLES, TOOLS

from tokenmill import LLM, RequestError, SamplingParams
from tokenmill.backends.interface import SampledToken
from tokenmill.engine.interface import Event
from tokenmill.params import RequestOutputKind
from tokenmill.sampling.finish import Finish
from tokenmill.text.prompt import Prompt
from tokenmill.text.template import Chat
from tokenmill.text.tools import Toolbox

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"]
UNION = {"anyOf": [{"anyOf": [{"not": {}}, {"type": "string"}]}, {"type": "null"}]}
PAGE = {
    "type": "object",
    "properties": {"offset": {"type": "integer"}, "limit": {"type": "integer"}},
}
STRICT_NOW = [{"function": {"name": "now", "strict": True}}]
every_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = functools.cache(lambda markers: save_model(tmp_path_factory.mktemp("m"), markers))

    @functools.cache
    def make(name="hermes", whole_markers=False):
        model = folder(tuple(MARKERS) * whole_markers)
        return ScriptedModel(model, whole_markers, reasoning_parser="think", **options_for(name))

    return make


def calls(output):
    return [(call.name, json.loads(call.arguments)) for call in output.tool_calls]


def tool(parameters, **more):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, **more}}]


@pytest.mark.parametrize(
    ("name", "whole_markers"),
    [*((name, False) for name in FORMATS), ("hermes", True), ("mistral", True)],
)
def test_a_good_call_passes_untouched(scripted, name, whole_markers):
    script = f"<think>\nPlan.\n</think>\n\nOn it.\n{SAMPLES[name]}"
    output = scripted(name, whole_markers).chat(script, tools=TOOLS)
    assert (output.reasoning, output.text, calls(output)) == ("Plan.", "On it.", CALLS)
    assert (output.finish_reason, output.finish_detail) == ("stop", "tool_calls")
    assert len({call.id for call in output.tool_calls}) == 2


@every_format
@pytest.mark.parametrize("wrong", [{"line": "seven"}, {"mode": "shred"}])
def test_a_bad_call_is_put_right(scripted, name, wrong):
    script = FORMATS[name].write([("edit", {"text": "a"} | wrong)])
    [(_, arguments), *_] = calls(scripted(name).chat(script, tools=TOOLS))
    jsonschema.validate(arguments, EDIT)


@pytest.mark.parametrize(
    ("name", "script"),
    [("hermes", "<tool_call>>"), ("pythonic", "[now(**a)]"), ("mistral", "[TOOL_CALLS]]")],
)
def test_a_token_that_runs_past_the_opening(scripted, name, script):
    assert calls(scripted(name).chat(script, tools=STRICT_NOW)) == [("now", {})]


def test_another_marker_opens_the_same_grammar(scripted):
    script = '<tool_call>[{"arguments": {}, "name": "now"}]'
    output = scripted("granite").chat(script, tools=STRICT_NOW)
    assert (output.text, calls(output)) == ("", [("now", {})])


@every_format
def test_tool_choice_is_enforced(scripted, name):
    chat, named = scripted(name).chat, {"type": "function", "function": {"name": "now"}}
    assert calls(chat("Hello!", tools=TOOLS, tool_choice=named)) == [("now", {})]
    one = {"tool_choice": "required", "parallel_tool_calls": False}
    thought = chat("<think>\nHm.\n</think>\n\nHello!", tools=TOOLS[1:], **one)
    assert (thought.reasoning, thought.text, calls(thought)) == ("Hm.", "", [("now", {})])
    assert calls(chat(SAMPLES[name], tools=TOOLS, parallel_tool_calls=False)) == CALLS[:1]


@pytest.mark.parametrize("whole_markers", [False, True])
def test_with_none_the_marker_is_masked(scripted, whole_markers):
    chat = functools.partial(scripted("hermes", whole_markers).chat, "<tool_call>")
    assert chat(tools=TOOLS, tool_choice="none").token_ids != chat().token_ids


@pytest.mark.parametrize("name", ["hermes", "llama3_json"])
def test_tools_beside_a_schema(scripted, name):
    schema = {"properties": {"name": {"type": "string"}}, "required": ["name"], "type": "object"}
    chat = functools.partial(
        scripted(name).chat, params={"structured_outputs": {"json": schema}}, tools=TOOLS
    )
    assert calls(chat(SAMPLES[name])) == CALLS
    for script in '{"name": "edit"}', '{"name": "<tool_call>"}':
        assert (chat(script).text, chat(script).tool_calls) == (script, [])
    jsonschema.validate(json.loads(chat("Hello!").text), schema)


def test_a_call_cut_by_the_limit(scripted):
    output = scripted().chat(SAMPLES["hermes"], {"max_tokens": 24}, tools=TOOLS)
    assert (output.finish_reason, output.tool_calls[0].name) == ("length", "edit")
    assert scripted().chat(SAMPLES["hermes"], {"max_tokens": 8}, tools=TOOLS).text == ""


@every_format
def test_no_markup_reaches_the_text_wherever_the_limit_falls(scripted, name):
    """The engine runs once. Its tokens then go through a new reply for each limit."""
    script = "So.\n" + FORMATS[name].write([("now", {}), ("edit", {"text": "a"})])
    tokens, service = (
        scripted(name).chat(script, tools=TOOLS).token_ids,
        scripted(name).llm._service,
    )
    chat = Chat([{"role": "user", "content": "Hi"}], toolbox=Toolbox.read(TOOLS, None, True))
    for most in range(5, len(tokens)):
        reply = service.prepare(
            Prompt(chat, False), SamplingParams(output_kind=RequestOutputKind.DELTA)
        )
        ends = [*[None] * (most - 1), Finish("length")]
        events = (
            Event(reply.request.id, 0, SampledToken(token, 0, 1, []), end, None, 0, None)
            for token, end in zip(tokens, ends, strict=False)
        )
        assert "".join(reply.take(event).outputs[0].text for event in events) == "So.", most


@every_format
def test_a_call_of_an_undeclared_tool_is_given_as_written(scripted, name):
    patch, edit = ("apply_patch", {"input": "*** Begin", "n": 2}), ("edit", {"text": "a"})
    for wanted in [patch, edit], [edit, ("editor", {}), ("no", {})]:
        output = scripted(name).chat(FORMATS[name].write(wanted), tools=TOOLS)
        assert (output.text, calls(output), output.finish_detail) == ("", wanted, "tool_calls")


def test_names_are_forced_for_strict_and_required_calls(scripted):
    script = FORMATS["hermes"].write([("g", {})])
    assert calls(scripted().chat(script, tools=tool({}, strict=True))) == [("f", {})]
    assert calls(scripted().chat(script, tools=tool({}), tool_choice="required")) == [("f", {})]


def test_a_tool_that_is_not_allowed_is_neither_called_nor_swapped(scripted):
    choice = {"allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "edit"}}]}}
    script = FORMATS["hermes"].write([("now", {})])
    [call] = (
        scripted().chat(script, {"max_tokens": 160}, tools=TOOLS, tool_choice=choice).tool_calls
    )
    assert call.name not in ("now", "edit")


@pytest.mark.parametrize("text", ["[f(x) for x in y]", "[note(s)](a.md)", "So [g(a=1)]"])
def test_text_is_not_taken_for_an_undeclared_call(scripted, text):
    output = scripted("pythonic").chat(text, tools=TOOLS)
    assert (output.text, output.tool_calls) == (text, [])


@pytest.mark.parametrize(
    ("name", "openers"),
    [("qwen3_coder", 1), ("qwen3_coder", 2), ("minimax_m2", 1)],
)
def test_a_call_that_lacks_its_opener(scripted, name, openers):
    script = "On it.\n" + SAMPLES[name].replace(FORMATS[name].marker + "\n", "", openers)
    output = scripted(name).chat(script, tools=TOOLS)
    assert (output.text, calls(output), output.finish_detail) == ("On it.", CALLS, "tool_calls")


RATE = {"type": "number", "exclusiveMinimum": 0}
FREE = {"type": "object", "properties": {}}
LINK, WHEN = ({"type": "string", "format": format} for format in ("uri", "date-time"))


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "pythonic", "gemma4", "deepseek_v4"])
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({"properties": {"env": FREE}}, {"env": {"A": "1", "b": {"c": [2]}}}),
        ({"type": "object"}, {"a": "b", "c": [1]}),
        (FREE, {"a": "b"}),
        ({"properties": {"command": {"type": "string"}}}, {"cwd": "/", "command": "ls"}),
        ({"properties": {"a": LINK, "b": WHEN}}, {"a": "/wiki/Köln", "b": "2026-01-02T03:04"}),
        (
            {
                "properties": {
                    "a": {"anyOf": [PAGE, {"type": "array", "items": PAGE, "maxItems": 2}]}
                }
            },
            {"a": [{"limit": 1, "offset": 2}]},
        ),
        ({"properties": {"a": RATE, "b": RATE}}, {"a": 1e-07, "b": 0.5}),
        ({"properties": {"a": {"type": ["string", "null"], "enum": ["F", "C"]}}}, {"a": None}),
    ],
    ids=[
        "free object",
        "any object",
        "no properties",
        "undeclared",
        "format",
        "order",
        "1e-07",
        "null",
    ],
)
def test_valid_arguments_are_kept_as_written(scripted, name, parameters, arguments):
    script = FORMATS[name].write([("f", arguments)])
    assert calls(scripted(name).chat(script, tools=tool(parameters))) == [("f", arguments)]


def test_python_is_spelled_as_python_at_any_depth(scripted):
    arguments = {"page": {"limit": 1}, "any": {"a": [True, None, "b"]}, "mode": "x"}
    parameters = {"properties": {"page": PAGE, "any": FREE, "mode": {"enum": ["w", "x"]}}}
    script = f"[f({', '.join(f'{key}={value!r}' for key, value in arguments.items())})]"
    assert calls(scripted("pythonic").chat(script, tools=tool(parameters))) == [("f", arguments)]


@pytest.mark.parametrize("more", [{"strict": True}, {}])
def test_a_strict_or_forced_call_has_only_the_listed_arguments(scripted, more):
    script = FORMATS["hermes"].write([("f", {"limit": 1, "size": 2})])
    output = scripted().chat(
        script, tools=tool(PAGE, **more), tool_choice="auto" if more else "required"
    )
    assert calls(output)[0][1].keys() <= PAGE["properties"].keys()


def test_format_binds_a_strict_tool(scripted):
    script = FORMATS["hermes"].write([("f", {"a": "2026-13-01"})])
    date = {"properties": {"a": {"type": "string", "format": "date"}}}
    [(_, arguments)] = calls(scripted().chat(script, tools=tool(date, strict=True)))
    assert arguments["a"].startswith("2026-11")


def test_a_stop_string_leaves_a_call_alone(scripted):
    assert (
        calls(scripted().chat(SAMPLES["hermes"], {"stop": ["\n", "print"]}, tools=TOOLS)) == CALLS
    )


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "pythonic", "gemma4", "deepseek_v4"])
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({"properties": {"a": {"type": "string", "pattern": "^(?!x)"}}}, {"a": "b"}),
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, {"a": [1]}),
        ({"properties": {"a": {"$ref": "other.json"}}}, {"a": 1}),
        ({"properties": {"a": {"type": "integer"}, "b": {"$ref": "#/properties/a"}}}, {"b": 1}),
        ({"properties": {"a": {}}, "additionalProperties": {"type": "integer"}}, {"z": 1, "a": []}),
        ({"properties": {"a": {}, "b": {}}, "anyOf": [{"required": ["b"]}]}, {"b": 1}),
        ({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"a": {"const": 1}}}}}, {"a": 1}),
        ({"properties": {f"p{i}": {"type": "integer"} for i in range(70)}}, {"p3": 1, "p69": 2}),
        ({"required": ["a"]}, {"a": 1}),
        ({"properties": {f"p{i}": {"type": "integer"} for i in range(70)}}, {"p9": 1, "p5": 2}),
        ({"properties": {"a": {"type": "string", "nullable": True}}}, {"a": None}),
        (
            {"properties": {"a": UNION, "b": {"$ref": "#/properties/a/anyOf/0"}}},
            {"a": "1", "b": "2"},
        ),
        (
            {"properties": {"a": {"type": "array", "items": PAGE}}},
            {"a": [{"limit": 1, "offset": 2}]},
        ),
        ({"anyOf": [PAGE, {"properties": {"a": {"const": "1"}}}]}, {"limit": 1, "offset": 2}),
    ],
)
def test_awkward_schemas_are_accepted(scripted, name, parameters, arguments):
    script = FORMATS[name].write([("f", arguments)])
    assert calls(scripted(name).chat(script, tools=tool(parameters))) == [("f", arguments)]


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
def test_a_keyword_that_the_grammar_lacks_loosens_nothing_else(scripted, name):
    to = {"type": "string", "pattern": r"(.)\1", "maxLength": 2}
    schema = {"properties": {"a": {"type": "object", "properties": {"to": to}, "not": FREE}}}
    script = FORMATS[name].write([("f", {"a": {"to": "abcd"}})])
    assert calls(scripted(name).chat(script, tools=tool(schema))) == [("f", {"a": {"to": "ab"}})]


@pytest.mark.parametrize("name", ["hermes", "minimax_m2", "gemma4"])
def test_a_strict_tool_is_enforced_or_refused(scripted, name):
    code = {"type": "string", "pattern": "^[a-z]+$", "maxLength": 3}
    script = FORMATS[name].write([("f", {"a": "abcdef"})])
    [(_, arguments)] = calls(
        scripted(name).chat(script, tools=tool({"properties": {"a": code}}, strict=True))
    )
    jsonschema.validate(arguments["a"], code)
    with pytest.raises(RequestError, match="uniqueItems"):
        scripted(name).chat(
            "", tools=tool({"properties": {"a": {"uniqueItems": True}}}, strict=True)
        )


@every_format
def test_a_random_model_writes_valid_calls(tiny, name):
    values = {
        "a": {"enum": ["x y", "z"]},
        "b": {"type": "boolean"},
        "c": {"type": ["null", "integer"], "minimum": 0, "maximum": 9},
    }
    schema = {"properties": values, "required": ["b"], "additionalProperties": False}
    [result] = LLM(tiny, reasoning_parser="none", **options_for(name)).chat(
        [{"role": "user", "content": "Hi"}],
        SamplingParams(n=16, seed=0, max_tokens=None),
        tools=tool(schema),
        tool_choice={"type": "function", "function": {"name": "f"}},
        use_tqdm=False,
    )
    for output in result.outputs:
        [(_, arguments)] = calls(output)
        jsonschema.validate(arguments, schema)
    assert len({output.tool_calls[0].arguments for output in result.outputs}) > 4


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"tools": TOOLS * 2}, "edit twice"),
        ({"tools": [{"type": "custom"}]}, "type must be function"),
        ({"tools": tool({"type": "string"})}, "JSON schema"),
        ({"tools": tool({"properties": []})}, "properties"),
        ({"tools": tool({"required": "a"})}, "required"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "not in",
        ),
        ({"tools": TOOLS, "params": {"allowed_token_ids": [5]}}, "allowed_token_ids"),
    ],
)
def test_bad_tools(scripted, arguments, named):
    with pytest.raises(RequestError, match=named):
        scripted().chat("", **arguments)
