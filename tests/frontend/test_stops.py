"""Stop strings that hold the text of a control token, which a reply does not show."""

import pytest
from support.scripted_model import ASSISTANT, ScriptedModel, save_model

from tokenmill import SamplingParams

SCRIPT = "a<file_sep>b<file_sep><repo_name>c"


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return ScriptedModel(save_model(tmp_path_factory.mktemp("m")), reasoning_parser="think")


@pytest.mark.parametrize(
    ("params", "text", "reason"),
    [
        ({"stop": "<file_sep>"}, "a", "<file_sep>"),
        ({"stop": "<file_sep>", "include_stop_str_in_output": True}, "a<file_sep>", "<file_sep>"),
        ({"stop": "<file_sep>", "min_tokens": 3}, "ab", "<file_sep>"),
        ({"stop": "b<file_sep>"}, "a", "b<file_sep>"),
        ({"stop": "<file_sep><repo_name>"}, "ab", "<file_sep><repo_name>"),
        ({"stop": ["<file_sep>x", "file", ">b"]}, "abc", None),
    ],
)
def test_a_control_token_in_a_stop_string(scripted, params, text, reason):
    chatted = scripted.chat(SCRIPT, params)
    params = SamplingParams(temperature=0, **params)
    [completed] = scripted.llm.generate(ASSISTANT, params, use_tqdm=False)[0].outputs
    for output in chatted, completed:
        assert (output.text, output.finish_reason, output.stop_reason) == (text, "stop", reason)


def test_it_does_not_stop_the_reasoning(scripted):
    output = scripted.chat(f"<think>\nSo<file_sep>.\n</think>\n\n{SCRIPT}", {"stop": "<file_sep>"})
    assert (output.reasoning, output.text) == ("So.", "a")
