"""Reasoning, its budget, and the guards on a turn."""

import asyncio
import json

import pytest
from support.scripted_model import ASSISTANT, ScriptedModel, save_model

from tokenmill import AsyncLLM, SamplingParams, SetupError

THOUGHT = "<think>\nIt is 7, 8.\n</think>\n\n"
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}


@pytest.fixture(scope="module", params=[(), ("<think>", "</think>")], ids=["spelled", "tokens"])
def folder(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture(scope="module")
def scripted(folder):
    return ScriptedModel(folder, reasoning_parser="think")


def thinks(text):
    """Endlessly, and answers once it is closed."""

    def script(said):
        _, closed, answer = said.partition("</think>")
        return "\n\nDone."[len(answer) :] if closed else f"<think>\n{text}"[len(said) :]

    return script


def test_reasoning_is_split_and_counted(scripted):
    output = scripted.chat(THOUGHT + "So 7, 8, 9.", {"stop": "8"})
    assert (output.reasoning, output.text, output.thinking) == ("It is 7, 8.", "So 7, ", False)
    reasoning = scripted.llm._service.tokenizer.decode(output.token_ids[: output.reasoning_tokens])
    assert reasoning == THOUGHT.strip()
    assert scripted.chat(THOUGHT, {"max_tokens": 7}).thinking


def test_a_template_that_opens_the_block(scripted):
    output = scripted.chat(THOUGHT + "Yes", chat_template_kwargs={"lead": "<think>\n"})
    assert (output.reasoning, output.text) == ("It is 7, 8.", "Yes")


def test_a_message_that_is_continued_in_mid_thought(scripted):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>\nIt"}]
    output = scripted.chat(THOUGHT + "Yes", None, messages, continue_final_message=True)
    assert (output.reasoning, output.text) == (" is 7, 8.", "Yes")


@pytest.mark.parametrize("off", [{"reasoning_effort": "none"}, {}])
def test_thinking_can_be_switched_off_whatever_the_template(scripted, off):
    variables = {"lead": "<think>\n"} | ({} if off else {"enable_thinking": False})
    output = scripted.chat(thinks("Hm."), chat_template_kwargs=variables, **off)
    assert (output.reasoning, output.text) == ("", "Done.")


def test_a_budget_closes_at_the_next_sentence_end(scripted):
    text = "First we look. Then pi is about 3.14 or so, we recall. Next we go on."
    output = scripted.chat(thinks(text), {"thinking_token_budget": 10})
    assert (output.reasoning, output.text) == (text.partition(" Next")[0], "Done.")


def test_a_budget_waits_for_a_fence(scripted):
    text = "Code:\n```\na = 1.\nb = 2\nc = 3\n```\nMore. And more."
    output = scripted.chat(thinks(text), {"thinking_token_budget": 12})
    assert output.reasoning == text.partition("\nMore")[0]


@pytest.mark.parametrize(
    ("text", "ending"), [("on and on, " * 99, "on,"), ("Code:\n```" + " on" * 99, "on\n```")]
)
def test_the_grace_is_bounded(scripted, text, ending):
    output = scripted.chat(thinks(text), {"thinking_token_budget": 10, "loop_guard": "off"})
    assert 40 < output.reasoning_tokens <= 10 + 64
    assert output.reasoning.endswith(ending)
    assert output.text == "Done."


def test_an_effort_is_a_budget(scripted):
    text = "".join(f"Try {number} now. " for number in range(200))
    output = scripted.chat(thinks(text), {"loop_guard": "off"}, reasoning_effort="minimal")
    assert 256 < output.reasoning_tokens < 280


def test_reasoning_neither_closes_in_a_word_nor_ends_the_reply(scripted):
    assert scripted.chat("<think>\nHm.</think>Yes").text == "Yes"
    abrupt = scripted.llm._service.tokenizer.encode("<think>\nHm</think>")
    said = scripted.chat("<think>\nHm</think>", {"max_tokens": len(abrupt)}).token_ids
    assert said[:-1] == abrupt[:-1]
    assert said != abrupt
    assert scripted.chat("<think>\nHm.", {"max_tokens": 16}).finish_reason == "length"


def test_an_answer_follows_the_reasoning(scripted):
    assert scripted.chat(THOUGHT).text.strip()


def test_a_loop_in_reasoning_only_closes_it(scripted):
    loop = "But wait, let me check that again. " * 60
    output = scripted.chat(thinks(loop))
    assert (output.text, output.finish_detail) == ("Done.", None)
    assert output.reasoning.endswith("again.")
    assert scripted.chat(loop, {"max_tokens": 200}).finish_reason == "length"
    assert scripted.chat(thinks(loop), {"loop_guard": "off", "max_tokens": 200}).thinking


@pytest.mark.parametrize("thought", [THOUGHT, ""])
def test_a_grammar_applies_after_the_reasoning(scripted, thought):
    output = scripted.chat(thought + "Sure!", {"structured_outputs": {"json": SCHEMA}})
    assert output.reasoning == thought[8:19]
    assert json.loads(output.text).keys() == {"a"}


def test_a_closing_token_that_runs_into_the_answer(scripted):
    output = scripted.chat("<think>\nHm.\n</think>>", {"structured_outputs": {"choice": ["no"]}})
    assert (output.reasoning, output.text) == ("Hm.", "no")


def test_an_answer_may_start_with_a_newline_if_its_grammar_does(scripted):
    assert scripted.chat(THOUGHT, {"structured_outputs": {"choice": ["\nno"]}}).text == "\nno"


def test_a_plain_prompt_is_watched_and_not_split(folder):
    async def stream():
        params = SamplingParams(thinking_token_budget=0, structured_outputs={"choice": ["no"]})
        llm = AsyncLLM(folder, load_format="dummy", reasoning_parser="think")
        return [result.outputs[0] async for result in llm.generate(ASSISTANT + "<think>", params)]

    first, *_, last = asyncio.run(stream())
    assert (first.thinking, last.thinking, last.text) == (True, False, "\n</think>\n\nno")


def test_markers_that_are_control_tokens(tmp_path):
    scripted = ScriptedModel(save_model(tmp_path, ["<think>", "</think>", "<tool_response>"]))
    assert scripted.chat("Hi.<tool_response>9").text == "Hi."
    opener, *rest = scripted.chat(THOUGHT + "<think>").token_ids
    assert opener not in rest


def test_a_turn_ends_where_the_model_starts_another(scripted, folder):
    output = scripted.chat("Hi.<|im_start|>user\nMore")
    assert (output.text, output.finish_reason, output.stop_reason) == ("Hi.", "stop", 1)
    made_up = "Hi.\n<tool_response>\n9"
    assert (scripted.chat(made_up).text, scripted.chat(made_up).stop_reason) == (
        "Hi.\n",
        "<tool_response>",
    )
    assert scripted.chat(f"```\n{made_up}").text == f"```\n{made_up}"
    assert ScriptedModel(folder, stop_at_tool_response=False).chat(made_up).text == made_up


@pytest.mark.parametrize("option", ["reasoning_parser", "tool_call_parser", "loop_guard"])
def test_an_unknown_name(folder, option):
    with pytest.raises(SetupError, match=f"{option} must be one of"):
        ScriptedModel(folder, **{option: "clever"})
