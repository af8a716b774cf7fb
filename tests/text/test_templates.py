"""Every history that OpenAI's API accepts reaches the model whole, on any template.

With `CHAT_TEMPLATES=FOLDER`, the first test tries that folder's .jinja files in place of ours.
"""

import os
from pathlib import Path

import pytest
from support.histories import History
from support.scripted_model import save_model
from transformers.utils.chat_template_utils import render_jinja_template

from tokenmill import RequestError
from tokenmill.text import harmony
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.prompt import Prompt, encode_prompt
from tokenmill.text.template import Chat, ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools import Toolbox
from tokenmill.weights.source import open_source

EFFORTS = None, "none", "minimal", "low", "medium", "high", "xhigh", "max"


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


def template(
    *,
    start="",
    tools="{% if tools %}{{ tools | tojson }}{% endif %}",
    messages="messages",
    check="",
    content="{{ m.content }}",
    calls="m.tool_calls",
):
    """One that shows everything, but for the parts that are given."""
    call = "<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
    return (
        f"{start}{tools}{{% for m in {messages} %}}{check}<|im_start|>{{{{ m.role }}}}\n{content}"
        f"{{% for c in {calls} or [] %}}{call}{{% endfor %}}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


TURNS = (
    "{% set turns = messages | rejectattr('tool_calls') | map(attribute='role')"
    " | select('in', ['user', 'assistant']) | join %}"
)
ALTERNATES = TURNS + refuse("turns.replace('userassistant', '') not in ['', 'user']")
NO_EMPTY = refuse("m.role in ['user', 'assistant'] and not (m.content or m.tool_calls)")
SYSTEMS = "m.role in ['system', 'developer']"
SIGNATURES = (
    "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}"
    "{% for name, p in t.function.parameters.properties.items() %}"
    " {{ name }} {{ p.description }} {{ p.enum }} {{ p.properties }} TYPE{% endfor %}{% endfor %}"
)
# Each has a quirk of a published template, whose family is named.
QUIRKS = {
    "none": template(),
    "skips later systems (Qwen3.6)": template(
        messages=f"messages if not ({SYSTEMS}) or m == messages[0]"
    ),
    "refuses later systems (Qwen3.5)": template(check=refuse(f"{SYSTEMS} and not loop.first")),
    "keeps the last system (R1)": template(
        start="{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}",
        messages="messages if m.role != 'system'",
    ),
    "skips developers (DeepSeek V3.2)": template(messages="messages if m.role != 'developer'"),
    "no system (Gemma 2)": template(start=ALTERNATES, check=refuse(SYSTEMS), tools="", calls="[]"),
    "system inside the first turn (Gemma 3)": template(
        start=ALTERNATES,
        messages="messages if m.role != 'system'",
        content="{% if loop.first and m != messages[0] %}{{ messages[0].content }}{% endif %}"
        "{{ m.content | trim }}",
    ),
    "alternates, with nothing empty (Ministral 3)": template(start=ALTERNATES, check=NO_EMPTY),
    "calls hide text, short ids (Mistral Nemo)": template(
        start=ALTERNATES,
        check=refuse("m.role == 'tool' and m.tool_call_id | length != 9"),
        content="{{ m.content if not m.tool_calls }}",
    ),
    "one call hides text (Llama 3)": template(
        check=refuse("m.tool_calls | length > 1"), content="{{ m.content if not m.tool_calls }}"
    ),
    "the first call only (gpt-oss)": template(calls="(m.tool_calls or [])[:1]"),
    "no stray result (MiniMax M2)": template(
        check=refuse("m.role == 'tool' and (loop.first or loop.previtem.role == 'user')")
    ),
    "results need names (Gemma 4)": template(check=refuse("m.role == 'tool' and not m.name")),
    "needs a question (Qwen3.5)": template(
        start="{% set asked = namespace(yes=false) %}{% for m in messages if m.role == 'user' and "
        "not m.content.startswith('<tool_response>') %}{% set asked.yes = true %}{% endfor %}"
        + refuse("not asked.yes")
    ),
    "cuts at the end of reasoning (Qwen3)": template(
        content="{{ m.content.split('</think>')[-1] }}"
    ),
    "needs reasoning (K2 Horizon)": template(
        check=refuse("m.role == 'assistant' and m.reasoning_content is not string")
    ),
    "signatures for schemas (gpt-oss)": template(tools=SIGNATURES),
    "a type must be a string (Hermes 2)": template(
        tools=SIGNATURES.replace("TYPE", "{{ p.type + '' }}")
    ),
    "tools in a system's field (Phi-4 mini)": template(
        tools="",
        content="{{ m.content }}{{ m.tools }}{# <|tool_call|> <|/tool_call|> #}",
        calls="[]",
    ),
    "tools must be a list (Command R+)": template(
        tools="{% for t in tools %}{{ t | tojson }}{% endfor %}"
    ),
    "parts only (LLaVA)": template(
        content="{% for part in m.content %}{{ part.text }}{% endfor %}"
    ),
    "three efforts (Qwen3.8)": template(
        start=refuse("reasoning_effort | default('low') not in ['low', 'medium', 'xhigh']")
        + "{{ reasoning_effort }}:"
    ),
    "the last message only (Qwen3-ASR)": template(messages="messages[-1:]", tools=""),
}
FOLDER = os.environ.get("CHAT_TEMPLATES")
SOURCES = {f.stem: f.read_text() for f in Path(FOLDER).glob("*.jinja")} if FOLDER else QUIRKS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("templates"), harmony.TOKENS)


@pytest.fixture(scope="module")
def tokenizer(folder):
    tokenizer = Tokenizer(open_source(str(folder)))
    tokenizer.added_ids["</think>"] = tokenizer.size  # So that the model is one that reasons.
    return tokenizer


@pytest.fixture(scope="module")
def render(tokenizer):
    profiles = {}

    def render(source, messages, tools=None, **more):
        source = next((QUIRKS[name] for name in QUIRKS if name.startswith(source)), source)
        if source not in profiles:
            profiles[source] = ChatFormat(tokenizer, ChatTemplate(source, tokenizer))
        chat = Chat(messages, toolbox=Toolbox.read(tools, None, True), **more)
        return encode_prompt(Prompt(chat, False), profiles[source], 1 << 20)[0]

    return render


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*ids, content=None):
    each = [{"id": id, "function": {"name": f"get_{id}", "arguments": "{}"}} for id in ids]
    return says("assistant", content, tool_calls=each)


def result(id):
    return says("tool", f"result {id}", tool_call_id=id)


def turns(text):
    """Of a prompt: each turn's role and text."""
    return [
        tuple(turn.split("\n", 1))
        for turn in text.replace("<|im_end|>", "").split("<|im_start|>")[1:-1]
    ]


HI = says("user", "Hi")


@pytest.mark.parametrize("name", sorted(SOURCES))
def test_every_history_reaches_the_model(render, name):
    for seed in range(len(EFFORTS) * (40 if FOLDER else 6)):
        history, effort = History(seed), EFFORTS[seed % len(EFFORTS)]
        text = render(SOURCES[name], history.messages, history.tools, reasoning_effort=effort)
        assert not [word for word in history.words if word not in text], seed
        assert history.spoken == sorted(history.spoken, key=text.index), seed


@pytest.mark.parametrize(
    "name", [name for name in QUIRKS if "ASR" not in name and "LLaVA" not in name]
)
def test_what_a_template_can_show_is_left_as_transformers_has_it(render, name):
    messages = [HI, says("assistant", "Hello", reasoning_content="Hm."), says("user", "Bye")]
    theirs = render_jinja_template(
        [messages], tools=[], chat_template=QUIRKS[name], add_generation_prompt=True
    )
    assert render(name, messages) == theirs[0][0]


@pytest.mark.parametrize(
    ("quirk", "messages", "expected"),
    [
        ("skips later", [HI, says("developer", "Rule")], [("user", "Hi\n\nRule")]),
        ("skips dev", [HI, says("developer", "Rule")], [("user", "Hi"), ("system", "Rule")]),
        ("system inside", [says("system", "Rule")], [("user", "Rule")]),
        (
            "alternates",
            [says("assistant", "Welcome"), HI],
            [("user", "..."), ("assistant", "Welcome"), ("user", "Hi")],
        ),
        (
            "alternates",
            [HI, calls("a"), result("a"), HI],
            [("user", "Hi"), "get_a", ("tool", "result a"), ("assistant", "..."), ("user", "Hi")],
        ),
        (
            "alternates",
            [HI, calls("a"), HI],
            [("user", "Hi"), "get_a", ("assistant", "..."), ("user", "Hi")],
        ),
        (
            "one call",
            [HI, calls("a", "b", content="On it"), result("b"), result("a")],
            [
                ("user", "Hi"),
                ("assistant", "On it"),
                "get_b",
                ("tool", "result b"),
                "get_a",
                ("tool", "result a"),
            ],
        ),
    ],
)
def test_only_what_a_template_lacks_is_rewritten(render, quirk, messages, expected):
    def call(name):
        return "assistant", f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call>'

    assert turns(render(quirk, messages)) == [
        call(t) if isinstance(t, str) else t for t in expected
    ]


def test_a_greeting_is_not_put_in_the_users_mouth(render):
    source = "<|im_start|>user\n{{ messages[0].content }}" + template(messages="messages[1:]")
    assert ("assistant", "Welcome") in turns(render(source, [says("assistant", "Welcome"), HI]))


def test_results_line_up_with_their_calls_where_no_ids_are_shown(render):
    text = render("none", [HI, calls("a", "b"), calls("c"), result("c"), result("a"), result("b")])
    assert sorted("abc", key=lambda id: text.index(f"get_{id}")) == list("cab")
    assert sorted("abc", key=lambda id: text.index(f"result {id}")) == list("cab")


def test_results_line_up_with_their_calls_past_a_message_between_them(render):
    text = render("none", [HI, calls("a", "b"), says("developer", "Go"), result("b"), result("a")])
    assert text.index("get_b") < text.index("get_a") < text.index("result b")


def test_a_chat_that_grows_keeps_its_start(render):
    messages = [says("system", "Rule"), HI, calls("a", content="On it"), result("a")]
    later = [*messages, says("system", "Late"), calls("b", "c"), result("b"), result("c")]
    for quirk in "one call", "refuses later", "calls hide", "alternates":
        assert render(quirk, later).startswith(render(quirk, messages, add_generation_prompt=False))


def test_references_are_written_out_for_a_template_that_misses_them(render):
    city = {"type": "object", "properties": {"zip": {"type": "string"}}}
    where = {"anyOf": [{"$ref": "#/$defs/City"}, {"type": "null"}]}
    schema = {"properties": {"where": where}, "$defs": {"City": city}}
    text = render("signatures", [HI], [{"function": {"name": "go", "parameters": schema}}])
    assert "zip" in text and "$ref" not in text


@pytest.mark.parametrize(
    ("asked", "given"), [("none", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")]
)
def test_the_nearest_effort_that_renders(render, asked, given):
    assert render("three efforts", [HI], reasoning_effort=asked).startswith(f"{given}:")


def test_documents_reach_a_model_whose_template_has_none(render):
    assert "Oslo" in render("none", [HI], documents=[{"title": "A", "text": "Oslo is cold."}])


def test_a_part_of_thinking_is_its_replys_reasoning(render):
    source = template(content="{{ m.reasoning_content }}|{{ m.content }}")
    for thought in "Hm.", [{"type": "text", "text": "Hm."}]:  # Anthropic's form, and Mistral's.
        parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": "Yes"}]
        assert turns(render(source, [HI, says("assistant", parts)]))[1] == ("assistant", "Hm.|Yes")


@pytest.mark.parametrize("reply", ["Write </think> to end it.", 'It ends at "</think>".'])
def test_a_reply_that_speaks_of_the_end_of_reasoning_is_whole(render, reply):
    assert reply in render("cuts at", [HI, says("assistant", reply), HI])


@pytest.mark.parametrize("thought", ["Hm.", "Hm.\n", "<think> Hm. "])
def test_reasoning_in_an_earlier_replys_text_is_the_templates_to_drop(render, thought):
    text = render("cuts at", [HI, says("assistant", f"{thought}</think>Yes"), HI])
    assert turns(text)[1] == ("assistant", "Yes")


def test_a_call_as_text_keeps_an_argument_that_has_the_end_of_reasoning(render):
    source = template(content="{{ m.content.split('</think>')[-1] }}", calls="[]")
    call = {"id": "a", "function": {"name": "grep", "arguments": '{"for": "</think>"}'}}
    text = render(source, [HI, says("assistant", "Looking", tool_calls=[call]), result("a")])
    assert 'Looking\n<tool_call>\n{"name": "grep", "arguments": {"for": "</think>"}}' in text


@pytest.mark.parametrize("prefill", ["<think>\nFirst,", "<think>\n\n</think>\n\n"])
@pytest.mark.parametrize("lead", ["", "<think>\n\n</think>\n\n", "</think>"])  # R1, Qwen3, V3.1.
def test_a_continued_reply_keeps_the_reasoning_that_it_starts_with(render, prefill, lead):
    content = "{{ lead if m.role == 'assistant' }}{{ m.content.split('</think>')[-1] }}"
    fields = {"continue_final_message": True, "template_kwargs": {"lead": lead}}
    text = render(template(content=content), [HI, says("assistant", prefill)], **fields)
    assert text.endswith(f"Hi<|im_end|><|im_start|>assistant\n{prefill}")


def test_half_of_a_surrogate_pair_is_replaced(render):
    call = {"id": "a", "function": {"name": "f", "arguments": '{"b": "\\ud83e"}'}}
    text = render("none", [says("user", "a\ud83e"), says("assistant", None, tool_calls=[call])])
    assert "a\ufffd" in text and '"b": "\ufffd"' in text


@pytest.mark.parametrize(
    "message",
    [{"role": "user", "text": "Hi"}, says("user", None), {"role": "system", "text": "Hi"}],
)
def test_a_message_needs_content(render, message):
    with pytest.raises(RequestError, match=r"messages\[0\] has no content"):
        render("none", [message])


def test_an_empty_result_or_system_prompt_may_leave_out_its_content(render):
    bare = [{"role": "system"}, HI, calls("a"), {"role": "tool", "tool_call_id": "a"}]
    assert render("none", bare) == render("none", [{"content": ""} | one for one in bare])


def test_a_clients_own_state_under_thinking_is_passed_over(render):
    reply = says("assistant", "Yes")
    assert render("none", [HI, reply | {"thinking": {"seconds": 2}}]) == render("none", [HI, reply])


def test_a_template_that_shows_no_text_is_not_answered(render):
    with pytest.raises(RequestError, match="leaves out"):
        render("{{ messages | length }}", [HI])


def test_the_templates_own_refusal_is_given_if_no_rewrite_helps(render):
    with pytest.raises(RequestError, match="refused: no"):
        render(template(start=refuse("tone")), [HI], template_kwargs={"tone": "dry"})


def test_a_result_may_be_an_object(render):
    text = render("none", [HI, calls("a"), says("tool", {"degrees": 4}, tool_call_id="a")])
    assert ("tool", '{"degrees": 4}') in turns(text)
