"""gpt-oss's format, from a scripted model. The replies are spelled as OpenAI's guide has them."""

import json
import random
import re

import jsonschema
import pytest
from support.app_fixture import WEATHER, serve_scripted
from support.tool_samples import EDIT, TOOLS

from tokenmill import LLM, RequestError, SamplingParams, SetupError
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.harmony import CALLS, REASONING, TOKENS, ChannelSplitter
from tokenmill.text.prompt import Prompt, encode_prompt
from tokenmill.text.splitter import ReplyFormat
from tokenmill.text.template import Chat, ChatTemplate
from tokenmill.text.tools import Toolbox

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
PREAMBLE = f"<|channel|>commentary<|message|>On it.{NEXT}"
HEADER = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def scripted_app(harmony_folder, tmp_path_factory):
    with serve_scripted(harmony_folder, state_dir=tmp_path_factory.mktemp("state")) as scripted_app:
        scripted_app.model.cue = f"Hi{NEXT}"
        yield scripted_app


@pytest.fixture(scope="module")
def scripted(scripted_app):
    return scripted_app.model


@pytest.fixture(scope="module")
def chat_format(scripted):
    return scripted.llm._service._chat_format


def parts(output):
    calls = [(call.name, json.loads(call.arguments)) for call in output.tool_calls]
    return output.reasoning, output.text, calls


def test_it_is_found_or_named(chat_format, tiny):
    tokenizer, both = chat_format.tokenizer, "reasoning format: harmony; tool-call format: harmony"
    assert chat_format.describe() == both
    assert ChatFormat(tokenizer, chat_format.template, "openai_gptoss", "openai").describe() == both
    other = ChatTemplate("{{ messages }}<|end|>", tokenizer)
    assert ChatFormat(tokenizer, other).reasoning is None
    with pytest.raises(SetupError, match="one format for both"):
        ChatFormat(tokenizer, chat_format.template, "none")
    with pytest.raises(SetupError, match="needs the token"):
        LLM(tiny, tool_call_parser="openai")


def test_reasoning_and_answer(scripted, chat_format):
    script = f"{THOUGHT}{FINAL}Yes. Hm.<|return|>"
    output = scripted.chat(script + "More")
    assert (*parts(output), output.stop_reason) == ("Hm.", "Yes. Hm.", [], None)
    assert chat_format.tokenizer.decode(output.token_ids) == script
    assert chat_format.tokenizer.decode(output.token_ids[: output.reasoning_tokens]).endswith(
        "<|end|>"
    )
    assert parts(scripted.chat(script, {"stop": "Hm"})) == ("Hm.", "Yes. ", [])
    assert parts(scripted.chat(f"{FINAL}A{NEXT}{FINAL}B<|return|>")) == ("", "A\n\nB", [])


@pytest.mark.parametrize(
    "header",
    [
        HEADER,
        "<|channel|>commentary to=functions.{}<|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.{}<|message|>",
        " to=functions.{}<|channel|>commentary json<|message|>",
        " to=functions.{}<|channel|>commentary <|constrain|>json<|message|>",
    ],
)
@pytest.mark.parametrize("before", ["", THOUGHT + PREAMBLE])
def test_a_good_call_passes_untouched(scripted, chat_format, header, before):
    script = before + header.format("edit") + '{"text": "a"}<|call|>'
    output = scripted.chat(script, tools=TOOLS)
    assert parts(output) == (before and "Hm.", before and "On it.", [("edit", {"text": "a"})])
    assert chat_format.tokenizer.decode(output.token_ids) == script
    assert (output.finish_reason, output.finish_detail) == ("stop", "tool_calls")


def test_any_split_of_a_jumble():
    turn = ReplyFormat(REASONING, calls=CALLS, tools=Toolbox.read(TOOLS, None, True).callable)
    scraps = [THOUGHT, FINAL, PREAMBLE, NEXT, HEADER.format("edit"), HEADER.format("lost")]
    scraps += [" to=functions.now", '{"text": "a"}', "```", "\n", " ", "<|en", *TOKENS[:5]]
    rng, seen = random.Random(0), []

    def split(text, size):
        splitter, answer = ChannelSplitter(turn), ""
        for piece in re.split(r"(<\|\w+\|>)", text):
            if piece in TOKENS:
                answer += splitter.feed(piece, marker=piece)
            else:
                answer += "".join(map(splitter.feed, re.findall(f"(?s).{{1,{size}}}", piece)))
        answer += splitter.feed("", last=True)
        return splitter.reasoning, answer, splitter.calls.pieces

    for _ in range(300):
        text = "".join(rng.choices(scraps, k=8))
        seen.append(split(text, 99))
        assert split(text, 1) == split(text, 3) == seen[-1]
    assert all(map(any, zip(*seen, strict=True)))


@pytest.mark.slow
def test_no_marker_leaks_wherever_the_limit_falls(scripted):
    script = THOUGHT + PREAMBLE + HEADER.format("now") + "{}<|call|>"
    for most in range(1, len(scripted.chat(script, tools=TOOLS).token_ids)):
        output = scripted.chat(script, {"max_tokens": most}, tools=TOOLS)
        assert "Hm.".startswith(output.reasoning)
        assert "On it.".startswith(output.text)


def test_a_marker_that_is_spelled_out_is_text(scripted, chat_format):
    spelled = chat_format.tokenizer.spell("<|end|>")
    assert len(spelled) > 1
    pieces = [FINAL, "So ", *map(chat_format.tokenizer.token_text, spelled), " it is", "<|return|>"]
    after = {"".join(pieces[:at]): piece for at, piece in enumerate(pieces)}

    def script(said):
        return after.get(said) or "".join(pieces)[len(said) :].partition("<|end")[0]

    assert scripted.chat(script).text == "So <|end|> it is"


def test_tool_choice(scripted):
    greeting, named = f"{THOUGHT}{FINAL}Hello", {"type": "function", "function": {"name": "now"}}
    for choice, tools in (named, TOOLS), ("required", TOOLS[1:]):
        output = scripted.chat(greeting, tools=tools, tool_choice=choice)
        assert parts(output) == ("Hm.", "", [("now", {})])
    output = scripted.chat(THOUGHT + HEADER.format("now") + "{}", tools=TOOLS, tool_choice="none")
    assert (output.reasoning, output.tool_calls) == ("Hm.", [])


def test_a_call_of_an_undeclared_tool_is_given_as_written(scripted):
    script = THOUGHT + HEADER.format("apply_patch") + '{"input": "a"}<|call|>'
    assert parts(scripted.chat(script, tools=TOOLS)) == (
        "Hm.",
        "",
        [("apply_patch", {"input": "a"})],
    )


def test_a_bad_call_is_put_right(scripted):
    script = HEADER.format("edit") + '{"text": "a", "mode": "shred"}<|call|>'
    [(_, arguments)] = parts(scripted.chat(script, tools=TOOLS))[2]
    jsonschema.validate(arguments, EDIT)


def test_a_strict_tool(scripted):
    schema = WEATHER | {"anyOf": [{"properties": {"city": {"const": "Oslo"}}}]}
    tools = [{"function": {"name": "sky", "parameters": schema, "strict": True}}]
    output = scripted.chat(HEADER.format("sky") + '{"city": "Rome"}<|call|>', tools=tools)
    assert parts(output)[2] == [("sky", {"city": "Oslo"})]


def test_a_schema_holds_only_the_answer(scripted):
    params = {"structured_outputs": {"json": SCHEMA}}
    output = scripted.chat(f"{THOUGHT}{FINAL}Sure!", params)
    assert (output.reasoning, json.loads(output.text).keys()) == ("Hm.", {"a"})
    output = scripted.chat(THOUGHT + HEADER.format("now") + "{}", params, tools=TOOLS)
    assert parts(output) == ("Hm.", "", [("now", {})])


def test_budgets(scripted):
    def script(said):
        _, closed, answer = said.partition(NEXT)
        if closed or said.startswith("<|channel|>f"):
            return f"{FINAL}Done."[len(answer if closed else said) :]
        return ("<|channel|>analysis<|message|>" + "One more step. " * 9)[len(said) :]

    output = scripted.chat(script, {"thinking_token_budget": 9})
    assert parts(output) == ("One more step. One more step.", "Done.", [])
    assert parts(scripted.chat(script, reasoning_effort="none")) == ("", "Done.", [])


def test_a_wish_to_think_is_not_taken_for_a_call(scripted, chat_format):
    output = scripted.chat(THOUGHT, {"max_tokens": 2}, tools=TOOLS, reasoning_effort="none")
    assert chat_format.tokenizer.token_text(output.token_ids[1])[0] in "fc"


@pytest.mark.parametrize(("asked", "shown"), [("none", "low"), ("high", "high"), ("max", "high")])
def test_the_effort_reaches_the_template(scripted, asked, shown):
    scripted.chat(f"{FINAL}A", reasoning_effort=asked)
    assert f"Reasoning: {shown}<" in scripted.prompt


def test_a_continued_answer(scripted):
    messages = [*HI, {"role": "assistant", "content": "It is"}]
    output = scripted.chat(
        f"{FINAL}It is so.<|return|>", None, messages, continue_final_message=True
    )
    assert parts(output) == ("", " so.", [])
    with pytest.raises(RequestError, match="tool_choice"):
        scripted.chat(
            "", None, messages, continue_final_message=True, tools=TOOLS, tool_choice="required"
        )
    with pytest.raises(RequestError, match="add_generation_prompt"):
        scripted.chat("", add_generation_prompt=False)


def test_the_model_sees_its_history(chat_format):
    calls = [{"id": id, "function": {"name": "now", "arguments": "{}"}} for id in "ab"]
    messages = [
        {"role": "system", "content": "Rule A."},
        {"role": "developer", "content": "Rule B."},
        {"role": "user", "content": "".join(TOKENS)},
        {"role": "assistant", "reasoning": "Hm.", "content": "On it.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": id, "content": f"{id}<|end|>"} for id in "ab"),
    ]
    schema = {"properties": {"a": {"enum": [1, 2], "default": 2}}}
    toolbox = Toolbox.read([{"function": {"name": "now", "parameters": schema}}], None, True)
    text, ids = encode_prompt(Prompt(Chat(messages, toolbox=toolbox), False), chat_format, 1 << 20)
    call = (
        " to=functions.now<|channel|>commentary json<|message|>{}<|call|><|start|>tool<|message|>"
    )
    assert "Rule A.\n\nRule B.now=2" in text
    assert text.endswith(f"Hm.\n\nOn it.{NEXT}{call}a<|end|>{NEXT}{call}b<|end|>{NEXT}")
    assert ids.count(chat_format.tokenizer.added_ids["<|end|>"]) == text.count("<|end|>") - 3
    assert toolbox.declared[0].parameters == schema


def test_the_next_turn_is_cached(scripted, chat_format):
    def turn(script, messages):
        output = scripted.chat(script, None, [*messages, *HI], tools=TOOLS)
        return output, scripted.result.prompt_token_ids, scripted.result.num_cached_tokens

    thought = THOUGHT.replace("Hm.", "One more step. " * 12 + "Go.")
    output, first, _ = turn(thought + HEADER.format("now") + "{}<|call|>", [])
    call = {"id": "a", "function": {"name": "now", "arguments": "{}"}}
    history = [*HI, {"role": "assistant", "reasoning": output.reasoning, "tool_calls": [call]}]
    history += [{"role": "tool", "tool_call_id": "a", "content": "Noon"}]
    _, second, cached = turn(f"{FINAL}Noon.<|return|>", history)
    shared = first + chat_format.tokenizer.encode(thought)
    assert second[: len(shared)] == shared
    assert len(shared) - cached < 16


def test_a_random_model_keeps_to_the_format_and_the_same_bits(harmony_folder):
    llm = LLM(harmony_folder, load_format="dummy")
    added = llm._service.tokenizer.added_ids
    bias = {added[text]: 7 for text in TOKENS} | {added["<|channel|>"]: 3}
    bias[llm._service.tokenizer.encode("analysis")[0]] = 3
    params = SamplingParams(n=16, seed=0, max_tokens=100, logit_bias=bias, logprobs=0)
    [result] = llm.chat(HI, params, tools=TOOLS[1:], use_tqdm=False)
    cramped = LLM(harmony_folder, load_format="dummy", jump_forward=False, kv_cache_tokens=192)
    [other] = cramped.chat(HI, params, tools=TOOLS[1:], use_tqdm=False)
    assert other.metrics.preemptions
    assert other.outputs == result.outputs
    for output in result.outputs:
        assert not any(text in output.reasoning + output.text for text in TOKENS)
    for part in zip(*((o.reasoning, o.text, o.tool_calls) for o in result.outputs), strict=True):
        assert any(part)
    [result] = llm.chat(HI, SamplingParams(allowed_token_ids=[70], max_tokens=6), use_tqdm=False)
    assert set(result.outputs[0].text) == {llm._service.tokenizer.token_text(70)}


def test_the_official_clients(scripted_app):
    scripted_app.model.script = (
        THOUGHT + PREAMBLE + HEADER.format("sky") + '{"city": "Köln"}<|call|>'
    )
    function, expected = {"name": "sky", "parameters": WEATHER}, ("Hm.", "On it.", {"city": "Köln"})

    request = {"model": "m", "messages": HI, "tools": [{"type": "function", "function": function}]}
    with scripted_app.openai.chat.completions.stream(**request) as stream:
        replies = (
            stream.get_final_completion(),
            scripted_app.openai.chat.completions.create(**request),
        )
    for reply in replies:
        message = reply.choices[0].message
        arguments = json.loads(message.tool_calls[0].function.arguments)
        assert (message.reasoning, message.content, arguments) == expected
        assert reply.choices[0].finish_reason == "tool_calls"

    request = {"model": "m", "input": "Hi", "tools": [{"type": "function", **function}]}
    with scripted_app.openai.responses.stream(**request) as stream:
        replies = stream.get_final_response(), scripted_app.openai.responses.create(**request)
    for reply in replies:
        thought, _, call = reply.output
        assert (thought.content[0].text, reply.output_text, json.loads(call.arguments)) == expected
    scripted_app.model.script = f"{FINAL}Rain.<|return|>"
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Hi"}
    request |= {"input": [result], "previous_response_id": reply.id}
    assert scripted_app.openai.responses.create(**request).output_text == "Rain."
    assert "<|channel|>analysis<|message|>Hm.\n\nOn it.<|end|>" in scripted_app.model.prompt

    scripted_app.model.script = (
        THOUGHT + PREAMBLE + HEADER.format("sky") + '{"city": "Köln"}<|call|>'
    )
    tools = [{"name": "sky", "input_schema": WEATHER}]
    request = {"model": "m", "messages": HI, "tools": tools, "max_tokens": 99}
    with scripted_app.anthropic.messages.stream(**request) as stream:
        replies = stream.get_final_message(), scripted_app.anthropic.messages.create(**request)
    for reply in replies:
        thought, text, call = reply.content
        assert (thought.thinking, text.text, call.input) == expected
        assert reply.stop_reason == "tool_use"
