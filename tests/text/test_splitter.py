"""Replies in every format, cut into chunks in any way."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.call_templates import FORMATS
from support.tool_samples import CALLS, SAMPLES, TOOLS

from tokenmill.text.formats import REASONING_FORMATS
from tokenmill.text.splitter import ReplyFormat, Splitter
from tokenmill.text.tools import Toolbox

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
THINK = REASONING_FORMATS["think"]
every_format = pytest.mark.parametrize("name", FORMATS)


def split(chunks, name="hermes", reasoning=THINK, **more):
    tools = Toolbox.read(TOOLS, None, True).callable
    splitter = Splitter(ReplyFormat(reasoning, calls=FORMATS[name], tools=tools, **more))
    answer = "".join(map(splitter.feed, chunks)) + splitter.feed("", last=True)
    return splitter.reasoning, answer, [(c.name, c.arguments) for c in splitter.calls.pieces]


def values(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def cut(text, places):
    places = sorted(place % (len(text) + 1) for place in places)
    return [text[a:b] for a, b in zip([0, *places], [*places, len(text)], strict=True)]


@every_format
@quick
@given(st.lists(st.integers(0, 10**6), max_size=60))
def test_any_split_of_a_sample(name, places):
    text = f"<think>\nA [plan] <of> sorts.\n</think>\n\nLooking.\n\n{SAMPLES[name]}"
    reasoning, answer, calls = split(cut(text, places), name)
    assert (reasoning, answer, values(calls)) == ("A [plan] <of> sorts.", "Looking.", CALLS)


@every_format
@quick
@given(st.data())
def test_any_split_of_a_jumble(name, data):
    sample = SAMPLES[name]
    scraps = st.sampled_from(["<think>", "</think>", "```", "`", "\n", " ", "<stop>", sample])
    slices = st.tuples(*[st.integers(0, len(sample))] * 2).map(lambda ends: sample[slice(*ends)])
    starts = st.integers(0, len(sample)).map(lambda end: sample[:end])
    text = "".join(data.draw(st.lists(scraps | slices | starts, max_size=8)))
    chunks = cut(text, data.draw(st.lists(st.integers(0, 10**6), max_size=40)))
    whole = split([text], name, hard_stops=("<stop>",))
    assert (
        split(chunks, name, hard_stops=("<stop>",))
        == split(text, name, hard_stops=("<stop>",))
        == whole
    )


@every_format
@quick
@given(
    st.text(max_size=30), st.lists(st.none() | st.text(max_size=5) | st.floats(0, 1), max_size=3)
)
def test_what_is_written_reads_back(name, text, tags):
    calls = [("edit", {"text": text, "tags": tags})]
    assert values(split(FORMATS[name].write(calls), name)[2]) == calls


@every_format
def test_arguments_stream_as_they_are_made(name):
    splitter = Splitter(
        ReplyFormat(calls=FORMATS[name], tools=Toolbox.read(TOOLS, None, True).callable)
    )
    splitter.feed(SAMPLES[name].partition("hi")[0])
    assert splitter.calls.pieces[0].arguments.endswith('"    print(\\"')


@every_format
def test_text_that_only_looks_like_a_call(name):
    sample = SAMPLES[name]
    unknown = sample.replace("edit", "editor").replace("now", "then")
    for text in f"See:\n```\n{sample}\n```\n", unknown, sample.partition("edit")[0] + "ed":
        assert split([text], name) == ("", text, [])


def test_json_that_only_names_a_tool():
    text = 'So: {"name": "edit", "age": 3} or [edit] (now) or [now (really)](a.md) \n'
    assert split([text], "llama3_json") == split([text], "pythonic") == ("", text, [])


@pytest.mark.parametrize(
    ("text", "calls"),
    [("Use ``` marks.\n", 2), ("So: ```xml\n", 0), ("I run `ls`", 2), ("```\nls\n```", 2)],
)
def test_backticks_in_mid_line(text, calls):
    assert len(split([text + SAMPLES["hermes"]])[2]) == calls


def test_a_marker_in_inline_code_is_text():
    for start in "Write `", "Not `a` but `", "Write ``":
        text = start + FORMATS["hermes"].write(CALLS[:1])
        assert split([text]) == ("", text, [])


def test_a_call_ends_the_thinking_in_some_formats():
    reasoning, _, calls = split(["Hm.\n" + SAMPLES["qwen3_coder"]], "qwen3_coder", thinking=True)
    assert (reasoning, values(calls)) == ("Hm.", CALLS)
    assert split(["Hm.\n" + SAMPLES["hermes"]], thinking=True) == (
        "Hm.\n" + SAMPLES["hermes"],
        "",
        [],
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[THINK]a[/THINK] b", ("a", " b")),
        ("\n[THINK]``` a[/THI", ("``` a[/THI", "")),
        (" [THIN", ("", " [THIN")),
        ("b [THINK]a[/THINK]", ("", "b [THINK]a[/THINK]")),
    ],
)
def test_reasoning_opens_only_at_the_start(text, expected):
    assert split(text, reasoning=REASONING_FORMATS["mistral"])[:2] == expected


@pytest.mark.parametrize(
    ("name", "text", "answer"),
    [
        ("granite", "Here is my thought process:\nHm. Here.\n\nHere is my response:\n\nA", "A"),
        ("think_response", "<think>Hm. Here.</think><response>A</response>\n", "A"),
        (
            "think_response",
            "<think>Hm. Here.</think><response></response>!</response>",
            "</response>!",
        ),
        ("think_response", "<think>Hm. Here.</think><a></response>", "<a></response>"),
    ],
)
def test_granite_frames_its_answer(name, text, answer):
    for chunks in text, [text]:
        assert split(chunks, reasoning=REASONING_FORMATS[name]) == ("Hm. Here.", answer, [])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("text", "12", "12"),
        ("text", "None", "None"),
        ("line", "12", 12),
        ("note", "None", None),
        ("note", "null and void", "null and void"),
        ("note", " None", " None"),
        ("either", "12", 12),
        ("either", "true", "true"),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(key, text, value):
    call = f"<tool_call>\n<function=edit>\n<parameter={key}>\n{text}\n</parameter>\n</function>"
    assert values(split([call], "qwen3_coder")[2]) == [("edit", {key: value})]
