"""The values by which clients say that they want no limit, or have left a setting alone."""

import pytest
from support.app_fixture import serve_scripted
from support.scripted_model import save_model

SCRIPT = "One more word, " * 8 + "and done."
HI = [{"role": "user", "content": "Hi"}]
PROMPT = "<|im_start|>assistant\n"
ROUTES = {
    "chat/completions": {"messages": HI},
    "completions": {"prompt": PROMPT},
    "responses": {"input": "Hi"},
    "messages": {"messages": HI},
}


@pytest.fixture(scope="module")
def scripted_app(tmp_path_factory):
    with serve_scripted(save_model(tmp_path_factory.mktemp("m"))) as scripted_app:
        scripted_app.model.script = SCRIPT
        yield scripted_app


def ask(scripted_app, route, fields):
    return scripted_app.http.post(f"/v1/{route}", json={"model": "m"} | ROUTES[route] | fields).text


@pytest.mark.parametrize("none", [-1, -2])
@pytest.mark.parametrize(
    ("route", "field"),
    [
        ("chat/completions", "max_tokens"),
        ("chat/completions", "max_completion_tokens"),
        ("completions", "max_tokens"),
        ("responses", "max_output_tokens"),
        ("messages", "max_tokens"),
    ],
)
def test_a_negative_limit_is_no_limit(scripted_app, route, field, none):
    assert SCRIPT in ask(scripted_app, route, {field: none})


@pytest.mark.parametrize("route", ROUTES)
def test_settings_that_were_left_alone(scripted_app, route):
    fields = {
        "stop": ["", None],
        "top_p": 0,
        "top_k": -1,
        "seed": -1,
        "logit_bias": [],
        "min_p": "",
    }
    fields |= {"tools": {}, "tool_choice": "", "reasoning_effort": "", "stream_options": []}
    assert "One more word, One" in ask(scripted_app, route, fields)


def test_a_limit_beside_no_limit_holds(scripted_app):
    fields = {"max_tokens": 2, "max_completion_tokens": -1}
    assert '"One more"' in ask(scripted_app, "chat/completions", fields)
