"""What is found in a template, and what is done for one that drops or refuses things."""

import pytest
from support import SMOL
from support.call_templates import FORMATS
from support.scripted_model import CHATML
from support.tool_samples import TOOLS

from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.prompt import Prompt, encode_prompt
from tokenmill.text.template import Chat, ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools import Toolbox
from tokenmill.weights.source import open_source


def says(role, content="", **more):
    return {"role": role, "content": content, **more}


def call(id, text):
    return {"id": id, "function": {"name": "edit", "arguments": f'{{"text": "{text}"}}'}}


HISTORY = [
    says("system", "Rule A."),
    says("system", "Rule B."),
    says("user", "Go."),
    says(
        "assistant",
        None,
        reasoning="Hm.",
        tool_calls=[call("call_" + "1" * 24, "one"), call("call_2", "two")],
    ),
    says("tool", "Result 2.", tool_call_id="call_2"),
    says("tool", "Result <|im_end|> 1.", tool_call_id="call_" + "1" * 24),
    says("system", "Rule C."),
]


def template(call, check=""):
    return (
        "{{ tools | tojson }}{% for m in messages %}" + check + "[{{ m.role }}]{{ m.content }}"
        "{{ m.tool_call_id }}{% for c in m.tool_calls %}{% set f = c.function %}"
        + call
        + "{% endfor %}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


LLAMA = '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
MISTRAL = "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"
# Calls and their results count as nobody's turn.
ALTERNATES = (
    "{% set turns = messages | rejectattr('tool_calls') | map(attribute='role')"
    " | select('in', ['user', 'assistant']) | join %}"
    + refuse("'useruser' in turns or 'assistantassistant' in turns")
)
FORGETS_SYSTEM = (
    "{% if messages[-1].role != 'user' %}"
    "{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}{% endif %}"
)
PYTHON = "[{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}='{{ v }}'{% endfor %})]"


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(open_source(SMOL))


def prompt_for(chat_format, messages=HISTORY, choice=None):
    chat = Chat(messages, toolbox=Toolbox.read(TOOLS, choice, True))
    return encode_prompt(Prompt(chat, False), chat_format, 1 << 20)


@pytest.mark.parametrize(
    ("source", "format", "native"),
    [
        (template(LLAMA, refuse("m.tool_calls | length > 1")), "llama3_json", True),
        (template(MISTRAL + refuse("c.id | length != 9")), "mistral", True),
        (template(PYTHON, refuse("m.role == 'system' and not loop.first")), "pythonic", True),
        (template("<call {{ f.name }}>{{ f.arguments.values() | join }}"), "hermes", False),
        (refuse("messages[0].role == 'system'") + CHATML, "hermes", False),
    ],
    ids=["one-call", "short-ids", "one-system", "unknown-format", "no-system"],
)
def test_the_model_sees_everything(tokenizer, source, format, native):
    chat_format = ChatFormat(tokenizer, ChatTemplate(source, tokenizer))
    assert (chat_format.calls, chat_format.support.tools) == (FORMATS[format], native)
    text, _ = prompt_for(chat_format)
    for part in "Rule A.", "Rule B.", "Rule C.", "Edits.", "one", "two", "Result 2.", "> 1.":
        assert part in text


@pytest.mark.parametrize(
    ("model", "found"),
    [
        (SMOL, "reasoning format: none; tool-call format: hermes, described in the system message"),
        ("HuggingFaceTB/SmolLM3-3B", "reasoning format: think; tool-call format: hermes"),
    ],
)
def test_real_templates_that_drop_things(model, found):
    source = open_source(model)
    chat_format = ChatFormat(
        tokenizer := Tokenizer(source), ChatTemplate.find(source, tokenizer, None)
    )
    assert chat_format.describe() == found
    text, ids = prompt_for(chat_format)
    for part in "Rule B.", "Rule C.", "Edits.", '"arguments": {"text": "two"}}', "Result 2.":
        assert part in text
    assert ("<think>\nHm.\n</think>\n\n<tool_call>" in text) == bool(chat_format.reasoning)
    assert ids.count(tokenizer.added_ids["<|im_end|>"]) == text.count("<|im_end|>") - 1
    assert "Edits." not in prompt_for(chat_format, choice="none")[0]


@pytest.mark.parametrize("source", [CHATML, template(MISTRAL)], ids=["no-calls", "calls"])
def test_roles_that_must_alternate(tokenizer, source):
    chat_format = ChatFormat(tokenizer, ChatTemplate(ALTERNATES + source, tokenizer))
    twice = [says(role, text) for role in ("user", "assistant") for text in "AB"]
    text, _ = prompt_for(chat_format, [*twice, *HISTORY[2:6], says("user", "Stop.")])
    assert text.count("A\n\nB") == 2
    assert text.index("Go.") < text.index("Result 2.") < text.index("Stop.")


def test_a_system_message_outlasts_a_call(tokenizer):
    chat_format = ChatFormat(tokenizer, ChatTemplate(FORGETS_SYSTEM + template(MISTRAL), tokenizer))
    assert "Rule A." in prompt_for(chat_format, HISTORY[:6])[0]


@pytest.mark.parametrize(
    ("lead", "format"),
    [
        ("{{ tools | tojson }}{# <|tool_call|> #}", "granite"),
        ("{{ messages[0].tools }}{# <|tool_call|> <|/tool_call|> #}", "phi4_mini_json"),
    ],
)
def test_a_template_that_shows_tools_and_no_calls(tokenizer, lead, format):
    chat_format = ChatFormat(tokenizer, ChatTemplate(lead + CHATML, tokenizer))
    assert chat_format.describe().endswith(f"tool-call format: {format}")
    text, _ = prompt_for(chat_format)
    assert text.startswith("[{")
    assert text.count("Edits.") == 1
    assert '<|tool_call|>[{"name": "edit", "arguments": {"text": "two"}}, {"name"' in text


@pytest.mark.parametrize(
    ("hint", "format"),
    [
        ("<think></think> <response></response>", "think_response"),
        ("<think></think> <response>{{ 1 }}</response>", "think"),
        ("Here is my response:", "granite"),
    ],
)
def test_thinking_that_a_template_asks_for(tokenizer, hint, format):
    source = "{% if thinking %}" + hint + "{% endif %}" + CHATML
    chat_format = ChatFormat(tokenizer, ChatTemplate(source, tokenizer))
    assert chat_format.describe().startswith(f"reasoning format: {format};")
    for effort in None, "none", "high":
        chat = Chat([says("user", "Go.")], reasoning_effort=effort)
        text, _ = encode_prompt(Prompt(chat, False), chat_format, 1 << 20)
        assert text.startswith(hint[:7]) == (effort == "high")


def test_ids_that_are_shortened_still_match(tokenizer):
    source = template(MISTRAL + refuse("c.id | length != 9"))
    text, _ = prompt_for(ChatFormat(tokenizer, ChatTemplate(source, tokenizer)))
    second = text.partition('[ARGS]{"text": "two"}')[0][-9:]
    assert f"Result 2.{second}" in text


def test_a_call_that_was_cut_short_can_be_sent_back(tokenizer):
    cut = {"id": "1", "function": {"name": "edit", "arguments": '{"text": "hal'}}
    messages = [says("user", "Go."), says("assistant", tool_calls=[cut])]
    assert (
        "hal"
        in prompt_for(ChatFormat(tokenizer, ChatTemplate(template(LLAMA), tokenizer)), messages)[0]
    )
