"""Formats are inferred from templates: what a template writes is allowed, and parses back.

With `CHAT_TEMPLATES=FOLDER`, the first four tests try that folder's .jinja files, not ours.
"""

import json
import os
import random
from pathlib import Path

import jsonschema
import pytest
from support.call_templates import (
    TEMPLATES,
    byte_tokenizer,
    inferred,
    template,
    with_control_tokens,
)

from tokenmill import SamplingParams, SetupError
from tokenmill.frontend.constraint_builder import ConstraintBuilder
from tokenmill.options import Options
from tokenmill.sampling.finish import Limits
from tokenmill.sampling.sampling_state import SamplingState
from tokenmill.text import markup
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.probe import CALL, NAMES, TemplateProbe
from tokenmill.text.prompt import Prompt, encode_prompt
from tokenmill.text.template import Chat, ChatTemplate
from tokenmill.text.tools import Toolbox

FOLDER = os.environ.get("CHAT_TEMPLATES")
SOURCES = {f.stem: f.read_text() for f in Path(FOLDER).glob("*.jinja")} if FOLDER else TEMPLATES

QUESTION = {"role": "user", "content": "Go."}
TYPES = {"text": "string", "n": "number", "on": "boolean", "rows": "array", "note": "string"}
PROPERTIES = {key: {"type": type, "description": "A."} for key, type in TYPES.items()}
TOOLS = [
    {"function": {"name": "fs.edit", "parameters": {"type": "object", "properties": PROPERTIES}}},
    {"function": {"name": "now"}},
]
FLAGS = {"type": "object", "properties": {"x y": {"type": "boolean"}, "z:": {"enum": ["é", 1]}}}
BOUNDED = {
    "properties": {
        "a": {"type": "string", "maxLength": 3},
        "b": {"type": ["null", "integer"], "minimum": 0, "maximum": 9},
        "c": {"type": "array", "items": FLAGS, "maxItems": 2},
    },
    "required": ["a"],
    "additionalProperties": False,
}
EDIT, NOW = ("fs.edit", {"text": "Köln"}), ("now", {})
ROWS = [1, "a]", {"b": [False, None], "c d": {}}]
CASES = {
    "plain": [EDIT],
    "empty": [NOW],
    "typed": [("fs.edit", {"n": -1.5, "note": "12", "on": True, "rows": ROWS})],
    "several": [EDIT, NOW],
    "markup": [("fs.edit", {"text": ' <a href="b">it\'s</a> & {c: [d]}\\\n```\ne\n'})],
}


class Exchange:
    """A request, and the frontend's and the sampler's part in a reply to it. It needs no model."""

    def __init__(self, chat_format, choice=None, tools=TOOLS, schema=None, ends=(), **chat):
        self.chat_format, self.tokenizer = chat_format, chat_format.tokenizer
        self._chat = {
            "toolbox": Toolbox.read(tools, choice, True),
            "reasoning_effort": "high",
        } | chat
        prompt = Prompt(Chat([QUESTION], **self._chat), False)
        self._text, self._prompt = encode_prompt(prompt, chat_format, 1 << 20)
        added = self.tokenizer.added_ids
        self._ends = frozenset(added[end] for end in ["<eos>", *ends]) | chat_format.turn_end_ids
        self._limits = Limits(10**5, None, self.tokenizer.size, 0, self._ends)
        wanted = schema and {"json": schema}
        self._params = SamplingParams(max_tokens=2000, structured_outputs=wanted)
        builder = ConstraintBuilder(chat_format, self._limits, Options(""))
        self.turn, self._spec = builder.plan(prompt, self._prompt, self._params)

    def written(self, calls=(), answer="", thought=""):
        """The tokens of a reply as the template writes it, without the one that ends it."""
        listed = [
            {"id": f"call0000{index}", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(calls)
        ]
        reply = {"role": "assistant", "content": answer, "reasoning": thought, "tool_calls": listed}
        chat = Chat([QUESTION, reply], add_generation_prompt=False, **self._chat)
        whole = encode_prompt(Prompt(chat, False), self.chat_format, 1 << 20)[0]
        prompt, whole = (text.partition(QUESTION["content"])[2] for text in (self._text, whole))
        text, reasoning = (
            whole.removeprefix(markup.common_prefix(prompt, whole)),
            self.turn.reasoning,
        )
        if self.turn.thinking and reasoning.close not in text:  # Earlier turns have no reasoning.
            text = reasoning.close + reasoning.after_close + text
        tokens = self.tokenizer.encode(text)
        ends = (at for at, token in enumerate(tokens) if token in self._spec.end_tokens and at)
        return tokens[: next(ends, None)]

    def _state(self):
        limits, tokenizer = self._limits, self.tokenizer
        return SamplingState(self._params, self._prompt, 0, limits, tokenizer, self._spec)

    def drawn(self, rng):
        """A reply of random tokens, among those that are allowed."""
        state, tokens = self._state(), []
        while True:
            draw = state.draw()
            token = rng.choice([id for id in range(self.tokenizer.size) if allows(draw, id)])
            if finish := state.advance(token):
                assert finish.reason == "stop", self.tokenizer.decode(tokens)
                return tokens
            tokens.append(token)

    def refused(self, tokens):
        """The text up to the first token that may not come. None if the reply is allowed."""
        state = self._state()
        for at, token in enumerate(tokens):
            if not allows(state.draw(), token) or state.advance(token):
                return self.tokenizer.decode(tokens[: at + 1])
        draw = state.draw()
        return None if any(allows(draw, end) for end in self._spec.end_tokens) else "the end"

    def read(self, tokens, cut_short=False):
        stream = Detokenizer(self.tokenizer, self._params, self._prompt, self.turn)
        answer = "".join(map(stream.push, tokens)) + stream.flush(cut_short)
        return parts(stream.splitter, answer)

    def read_in_chunks(self, tokens, rng):
        """A chunk ends anywhere, and after each marker's token."""
        splitter = Detokenizer(self.tokenizer, self._params, self._prompt, self.turn).splitter
        answer, chunk, size = "", b"", rng.choice([2, 7, 1000])
        for token in tokens:
            piece, is_marker = self.tokenizer.token_bytes(token), token in self.turn.marker_ids
            chunk += piece if is_marker or token not in self.tokenizer.control_ids else b""
            if is_marker or (piece.isascii() and not rng.randrange(size)):
                answer += splitter.feed(chunk.decode(), marker=piece.decode() * is_marker)
                chunk = b""
        return parts(splitter, answer + splitter.feed(chunk.decode(), last=True))


def allows(draw, token):
    if isinstance(draw, int):
        return draw == token
    in_mask = draw.mask is None or draw.mask[token // 8] >> token % 8 & 1
    return in_mask and token not in draw.bias


def parts(splitter, answer):
    pieces = splitter.calls.pieces if splitter.calls else []
    return splitter.reasoning, answer, [(call.name, call.arguments) for call in pieces]


def values(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def own(name, *arguments, **more):
    return Exchange(with_control_tokens(TEMPLATES[name]), *arguments, **more)


def exchange_for(name, choice=None):
    """With the cases that the template can write: some take one call in a turn."""
    chat_format = with_control_tokens(SOURCES[name])
    if FOLDER and not chat_format.support.calls:
        pytest.skip("it writes no calls that we can read")
    several = NAMES[1] in TemplateProbe(chat_format.template).turn(CALL, (NAMES[1], {}))
    several = several and not chat_format.harmony
    cases = {case: calls for case, calls in CASES.items() if several or len(calls) == 1}
    return Exchange(chat_format, choice), cases


@pytest.mark.parametrize("name", sorted(SOURCES))
def test_a_written_call_parses_back_in_any_chunks(name):
    exchange, cases = exchange_for(name)
    for case, wanted in cases.items():
        tokens = exchange.written(wanted, thought="Hm.")
        thought, answer, calls = whole = exchange.read(tokens)
        assert (answer, values(calls)) == ("", wanted), case
        assert thought == ("Hm." if "Hm." in exchange.tokenizer.decode(tokens) else "")
        for seed in range(6):
            assert exchange.read_in_chunks(tokens, random.Random(seed)) == whole, case


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", sorted(SOURCES))
def test_a_written_call_passes_the_grammar(name, choice):
    exchange, cases = exchange_for(name, choice)
    for case, calls in cases.items():
        assert exchange.refused(exchange.written(calls, thought="Hm.")) is None, case


@pytest.mark.parametrize("spelled", [False, True])
@pytest.mark.parametrize("name", sorted(SOURCES))
def test_any_call_that_the_grammar_allows_is_read(name, spelled):
    chat_format = exchange_for(name)[0].chat_format
    if spelled and not chat_format.harmony:
        tokenizer = byte_tokenizer(["<eos>"])
        chat_format = ChatFormat(tokenizer, ChatTemplate(SOURCES[name], tokenizer))
    tools = [{"function": {"name": "f", "parameters": BOUNDED, "strict": True}}]
    exchange = Exchange(chat_format, "required", tools, reasoning_effort="none")
    for seed in range(5):
        tokens = exchange.drawn(random.Random(seed))
        _, answer, calls = exchange.read(tokens)
        assert calls and not answer, exchange.tokenizer.decode(tokens)
        for _, arguments in values(calls):
            jsonschema.validate(arguments, BOUNDED)


@pytest.mark.parametrize("name", sorted(SOURCES))
def test_a_written_answer_has_no_markup(name):
    exchange, _ = exchange_for(name)
    tokens = exchange.written(answer="Yes, to all.", thought="Hm.")
    thought, answer, calls = exchange.read(tokens)
    assert (thought or "Hm.", answer.strip(), calls) == ("Hm.", "Yes, to all.", [])
    assert exchange.refused(tokens) is None


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_markup_shows_wherever_a_reply_is_cut(name):
    exchange = own(name)
    tokens = exchange.written([NOW, EDIT], "So.", "Hm.")
    thought, answer, calls = exchange.read(tokens)
    assert (thought, answer, values(calls)) == ("Hm.", "So.", [NOW, EDIT])
    assert exchange.refused(tokens) is None
    for length in range(len(tokens)):
        cut = exchange.read(tokens[:length], cut_short=True)
        assert thought.startswith(cut[0].rstrip()), length
        # One character does not yet tell a call from text.
        assert answer.startswith(cut[1].rstrip("<f").rstrip()), length
        for (tool, arguments), whole in zip(cut[2], calls, strict=False):
            assert tool == whole[0] and whole[1].startswith(arguments.rstrip("\ufffd"))


@pytest.mark.parametrize("name", ["hermes", "gemma4", "glm", "deepseek_v4", "kimi_k2", "mistral"])
def test_a_control_token_that_is_spelled_out_opens_nothing(name):
    exchange = own(name)
    text = exchange.tokenizer.decode(exchange.written([EDIT], thought="Hm."))
    for spelled in text, text.partition("</think>")[2].lstrip():
        tokens = exchange.tokenizer.spell(spelled)
        assert exchange.read(tokens) == ("", spelled, [])
        assert exchange.refused(tokens) is None


@pytest.mark.parametrize("name", ["gemma4", "glm", "kimi_k2", "mistral"])
@pytest.mark.parametrize("text", ["I run `ls`", "A lone `", "```sh\nls"])
def test_a_control_token_opens_a_call_even_in_code(name, text):
    exchange = own(name)
    tokens = exchange.written(answer=text, thought="Hm.")
    tokens += exchange.chat_format.encode(exchange.chat_format.calls.write([EDIT]))
    _, answer, calls = exchange.read(tokens)
    assert (answer.strip(), values(calls)) == (text, [EDIT])


def test_a_bare_key_may_hold_colons():
    exchange = own("gemma4")
    call = "fs.edit", {"rows": [{"a:b": 1, "http://c": "d", "e": None, "f": [-1.5, True]}]}
    assert values(exchange.read(exchange.written([call], thought="Hm."))[2]) == [call]


def test_a_spelled_close_does_not_end_the_reasoning():
    exchange, thought = own("muse"), "It ends at <|eom|>."
    before, after = map(
        exchange.tokenizer.encode,
        exchange.tokenizer.decode(exchange.written(answer="Yes.", thought="@")).split("@"),
    )
    assert exchange.read(before + exchange.tokenizer.spell(thought) + after) == (
        thought,
        "Yes.",
        [],
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_tool_choice_and_strict_tools_bind(name):
    named = own(name, {"type": "function", "function": {"name": "now"}})
    assert named.refused(named.written([NOW], thought="Hm.")) is None
    for reply in {"calls": [EDIT]}, {"calls": [NOW, NOW]}, {"answer": "No."}:
        assert named.refused(named.written(**reply, thought="Hm."))

    loose, strict = (
        own(name, tools=[{"function": TOOLS[0]["function"] | {"strict": strict}}])
        for strict in (False, True)
    )
    for call in ("other", {"text": "a"}), ("fs.edit", {"extra": "a"}):
        tokens = loose.written([call], thought="Hm.")
        assert loose.refused(tokens) is None and values(loose.read(tokens)[2]) == [call]
        assert strict.refused(tokens) or not strict.read(tokens)[2]
    assert strict.refused(strict.written([EDIT], thought="Hm.")) is None
    assert loose.refused(loose.written([("fs.edit", {"n": "many"})], thought="Hm."))


@pytest.mark.parametrize("name", ["muse", "inkling", "cohere", "kimi_k3", "gemma4"])
def test_a_schema_holds_the_answer_and_not_its_markup(name):
    exchange = own(name, schema={"type": "array"})
    tokens = exchange.written(answer="[1]", thought="Hm.")
    tokens = tokens[: tokens.index(exchange.tokenizer.encode("]")[0]) + 1]
    assert exchange.refused(tokens) is None and exchange.read(tokens) == ("Hm.", "[1]", [])
    assert exchange.refused(exchange.written(answer="No.", thought="Hm.")).endswith("N")
    assert exchange.refused(exchange.written([EDIT], thought="Hm.")) is None


def test_a_header_holds_a_reply_to_what_the_request_allows():
    thinking, plain = (own("muse").written(answer="A.", thought=text) for text in ("Hm.", ""))
    off = own("muse", reasoning_effort="none")
    assert off.refused(plain) is None and off.refused(thinking) == " to=self"
    assert own("muse", "none").refused(own("muse").written([NOW])) == " to=n"


def test_the_end_of_a_thought_is_not_the_end_of_the_turn():
    exchange = own("muse", ends=["<|eom|>"])
    assert exchange.refused(exchange.written([NOW, NOW], thought="Hm.")) is None


def test_a_thought_may_follow_a_question_that_ends_as_thoughts_do():
    source = (
        "{{ tools | tojson }}{% for m in messages %}{% if m.reasoning_content %}"
        "<|model|><|thinking|>{{ m.reasoning_content }}<|done|>{% endif %}{% if m.content %}"
        "<|{{ 'user' if m.role == 'user' else 'model' }}|><|text|>{{ m.content }}<|done|>"
        "{% endif %}"
        "{% for c in m.tool_calls %}<|model|><|call|>{{ c.function | tojson }}<|done|>{% endfor %}"
        "{% endfor %}{{ '<|model|>' if add_generation_prompt }}"
    )
    exchange = Exchange(with_control_tokens(source))
    assert exchange.read(exchange.written(answer="A.", thought="Hm.")) == ("Hm.", "A.", [])


def test_several_messages_join():
    exchange = own("muse")
    text = " to=commentary<|message|>A.<|eom|><|start|>assistant to=user<|message|>B."
    assert exchange.read(exchange.tokenizer.encode(text)) == ("", "A.\n\nB.", [])


def test_a_call_ends_at_the_models_own_end_token():
    source = template("<|call|>{{ f | tojson }}", close="<|wait|><|result|>")
    exchange = Exchange(with_control_tokens(source), ends=["<|wait|>"])
    assert exchange.refused(exchange.written([NOW])) is None


def test_a_label_tells_the_type_of_an_undeclared_argument():
    call = ("other", {"a": "12", "b": 12, "c": "null", "d": None})
    for exchange in own("deepseek_v4"), own("kimi_k3"), own("gemma4"):
        assert values(exchange.read(exchange.written([call], thought="Hm."))[2]) == [call]


def test_prose_that_starts_like_a_call_is_text():
    exchange, text = own("firefunction"), "Use functools[0], from functools."
    tokens = exchange.tokenizer.encode(text)
    assert exchange.read(tokens) == ("", text, []) and exchange.refused(tokens) is None


def test_a_close_with_no_opening_is_dropped():
    exchange = own("glm")
    assert exchange.read(exchange.tokenizer.encode("</think>Yes.")) == ("", "Yes.", [])


def test_a_control_token_that_opens_a_call_ends_the_reasoning():
    exchange = own("gemma4")
    tokens = exchange.tokenizer.encode("<think>Hm.<|tool_call>call:now{}<tool_call|>")
    assert exchange.read(tokens) == ("Hm.", "", [("now", "{}")]) and not exchange.refused(tokens)


def test_a_known_spelling_gets_its_named_format():
    assert inferred(TEMPLATES["hermes"]).describe().endswith("think; tool-call format: hermes")
    assert inferred(TEMPLATES["muse"]).describe().count("the template's own") == 2
    call = '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    text = "{{ '<|a|>' + m.content + '<|b|>' if m.tool_calls else m.content }}"  # As in Llama 4.
    assert inferred(template(call, text=text)).describe().endswith("llama3_json")


def test_a_format_that_does_not_read_back_is_not_used():
    call = "<call {{ f.name }}>{% for k, v in f.arguments.items() %}<{{ k }}>{{ v }}</{{ k }}>"
    described = inferred(template(call + "{% endfor %}</call>")).describe()
    assert described.endswith("hermes, described in the system message")


def test_a_roles_tag_is_not_taken_for_the_opening_of_reasoning():
    source = TEMPLATES["glm"].replace("<think>\n", "").replace("}}\n{% if", "}}<|go|>{% if", 1)
    source = source.replace("assistant\n", "assistant<|go|>").replace("</think>", "</idea>")
    assert inferred(source).reasoning is None


def history(source):
    tokenizer = byte_tokenizer(["<eos>"])
    calls = [{"id": id, "function": {"name": "now", "arguments": "{}"}} for id in "ab"]
    results = [{"role": "tool", "content": "Noon.", "tool_call_id": id} for id in "ab"]
    messages = [QUESTION, {"role": "assistant", "content": "So.", "tool_calls": calls}, *results]
    return ChatFormat(tokenizer, ChatTemplate(source, tokenizer)).render(Chat(messages))


def test_ids_name_the_tool_for_a_template_that_shows_only_ids():
    text = history(
        TEMPLATES["kimi_k2"].replace("{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}")
    )
    assert text.count("functions.now:0") == text.count("functions.now:1") == 2


def test_calls_reach_a_template_that_wants_null_content():
    source = TEMPLATES["deepseek_v3"].replace("if m.tool_calls", "if m.content is none")
    text = history(source.replace("{{ m.content }}", "{{ m.content or '' }}"))
    assert text.index("So.") < text.index("<|calls|><|call|>function<|sep|>now\n```json\n{}")


def test_text_stays_before_its_calls_results():
    late = "{{ messages[1].content if loop.last and m.role == 'tool' and messages[1].tool_calls }}"
    source = template("<|call|>{{ f | tojson }}", text="{{ m.content if not m.tool_calls }}")
    text = history(source.replace("<|im_end|>", late + "<|im_end|>"))
    assert text.index("So.") < text.index("Noon.")


def test_a_template_may_change_only_its_own_lists():
    source = "{% set ns = namespace(all=messages) %}{{ ns.all.pop().role }}{{ messages | length }}"
    assert inferred(source).template.probe([QUESTION]) == "user1"
    assert not inferred("{{ messages.pop() }}").template.probe([QUESTION])


@pytest.mark.parametrize("name", ["qwen3_coder", "minimax_m2", "mistral", "mistral_json"])
def test_vllms_name_for_an_inferred_format_is_held_against_the_template(name):
    def named(source):
        tokenizer = byte_tokenizer(["<eos>"])
        return ChatFormat(tokenizer, ChatTemplate(source, tokenizer), tool_call_parser=name)

    assert named(TEMPLATES[name]).calls == inferred(TEMPLATES[name]).calls
    with pytest.raises(SetupError, match=f"{name}, which the chat template does not write"):
        named(TEMPLATES["hermes"])
