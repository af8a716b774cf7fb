"""Ollama's API, through its own Python client and LiteLLM, against a scripted model."""

import json
import math

import pydantic
import pytest
from support import routing, serving
from support.app_fixture import THOUGHT, WEATHER, call, serve_scripted

from tokenmill.errors import SetupError
from tokenmill.options import parse_duration
from tokenmill.protocols.ollama_reply import line

ollama = pytest.importorskip("ollama")

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": WEATHER}}
    for name in ("rain", "sun")
]


@pytest.fixture(scope="module")
def app(scripted_folder, tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    with serve_scripted(scripted_folder, linked=True, state_dir=state) as app:
        app.ollama = ollama.Client(str(app.http.base_url))
        yield app


def test_a_chat_is_the_same_whole_streamed_and_in_openais_dialect(app):
    app.model.script = THOUGHT + "One, two, three."
    whole = app.ollama.chat("m:latest", HI, logprobs=True, options={"seed": -1, "num_ctx": 2048})
    *pieces, last = app.ollama.chat("m", HI, stream=True, logprobs=True)
    other = app.openai.chat.completions.create(model="m", messages=HI, logprobs=True)
    [choice] = other.choices

    assert (whole.model, whole.done, whole.done_reason) == ("m:latest", True, "stop")
    assert whole.message.content == "".join(one.message.content for one in pieces)
    assert whole.message.content == choice.message.content == "One, two, three."
    assert whole.message.thinking == "".join(one.message.thinking or "" for one in pieces) == "Hm."
    scores = [one.logprob for one in choice.logprobs.content]
    assert [one.logprob for one in whole.logprobs] == scores
    assert [one.logprob for piece in pieces for one in piece.logprobs or ()] == scores
    assert last.done and not any(one.done for one in pieces)
    for reply in whole, last:
        counts = reply.prompt_eval_count, reply.eval_count
        assert counts == (other.usage.prompt_tokens, other.usage.completion_tokens)
        assert reply.total_duration > reply.eval_duration > 0


def test_a_line_holds_nothing_at_which_the_client_would_cut_it():
    event = {"response": "a\u2028b\x85c\n"}
    assert list(map(json.loads, line(event).decode().splitlines())) == [event]


def test_calls_and_their_results_in_another_order(app):
    app.model.script = call("rain", city="Oslo") + "\n" + call("sun", city="Rome")
    whole = app.ollama.chat("m", HI, tools=TOOLS).message
    pieces = list(app.ollama.chat("m", HI, tools=TOOLS, stream=True))
    assert [(one.function.name, one.function.arguments) for one in whole.tool_calls] == [
        ("rain", {"city": "Oslo"}),
        ("sun", {"city": "Rome"}),
    ]
    assert [one for piece in pieces for one in piece.message.tool_calls or ()] == whole.tool_calls
    cut = app.ollama.chat("m", HI, tools=TOOLS, options={"num_predict": 16})
    assert (cut.done_reason, cut.message.tool_calls) == ("length", None)

    app.model.script = "Done."
    results = [{"role": "tool", "tool_name": name, "content": name * 2} for name in ("sun", "rain")]
    app.ollama.chat("m", [*HI, whole, *results], tools=TOOLS)
    places = [app.model.prompt.rindex(text) for text in ("Rome", "Oslo", "sunsun", "rainrain")]
    assert places == sorted(places)


def test_formats_and_options(app):
    class Weather(pydantic.BaseModel):
        city: str

    app.model.script = "Not JSON. Stop here."
    reply = app.ollama.chat("m", HI, format=Weather.model_json_schema())
    Weather.model_validate_json(reply.message.content)
    assert isinstance(json.loads(app.ollama.generate("m", "Hi", format="json").response), dict)
    assert app.ollama.generate("m", "Hi", options={"stop": [" Stop"]}).response == "Not JSON."


def test_generate_with_a_system_prompt_a_context_and_raw(app):
    app.model.script = "Yes."
    first = app.ollama.generate("m", "One", system="Be brief")
    assert "system\nBe brief<|im_end|>\n<|im_start|>user\nOne" in app.model.prompt
    second = app.ollama.generate("m", "Two", context=first.context)
    assert second.context[: len(first.context)] == first.context
    assert "assistant\nYes.<|im_end|><|im_start|>user\nTwo" in app.model.prompt
    raw = app.ollama.generate("m", "Three" + app.model.cue, raw=True)
    assert (app.model.prompt, raw.response, raw.context) == ("Three", "Yes.", None)


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "llama3.2:1b"}, 404, "type bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M"),
        ({"model": "hf.co/a/b:Q8_0"}, 404, "type a/b:Q8_0 in"),
        ({"keep_alive": "soon"}, 400, "keep_alive must be"),
        ({"options": {"typical_p": 0.5}}, 400, "typical_p"),
        ({"options": {"repeat_penalty": 1.2, "repeat_last_n": 8}}, 400, "repeat_last_n"),
        ({"options": {"temperature": "hot"}}, 400, "options"),
        ({"template": "{{ .Prompt }}"}, 400, "template"),
        ({"raw": True, "system": "a"}, 400, "system cannot be used with raw"),
        ({"context": [10**7]}, 400, "token id"),
        ({"suffix": "a"}, 400, "fill-in-the-middle"),
        ({"images": ["AAAA"]}, 400, "cannot read"),
        ({"prompt": "a " * 5000}, 400, "maximum context length"),
    ],
)
def test_a_refusal_has_ollamas_shape(app, fields, status, words):
    reply = app.http.post("/api/generate", json={"model": "m", "prompt": "Hi"} | fields)
    assert reply.status_code == status
    assert words in reply.json()["error"]


def test_curls_default_type_is_json_unless_a_web_page_sent_it(app):
    app.model.script, form = "Yes.", {"content-type": "application/x-www-form-urlencoded"}
    body = json.dumps({"model": "m", "messages": HI})
    reply = app.http.post("/api/chat", content=body, headers=form)
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert json.loads(reply.text.splitlines()[-1])["done"]
    from_page = form | {"origin": "http://localhost"}
    assert app.http.post("/api/chat", content=body, headers=from_page).status_code == 400


def test_changes_to_the_models_need_their_flags(app):
    for change in app.ollama.pull, app.ollama.delete:
        with pytest.raises(ollama.ResponseError, match=r"--allow-model-management.*403"):
            change("some/model")
    for path in "/v1/load_lora_adapter", "/v1/unload_lora_adapter":
        reply = app.http.post(path, json={"lora_name": "a", "lora_path": "b"})
        assert reply.status_code == 403
        assert "--allow-runtime-lora-updating" in reply.text


def test_behind_a_router(app):
    app.model.script = THOUGHT + "Yes."
    with routing([app.http.base_url], "--api-key=a") as (url, _):
        with pytest.raises(ollama.ResponseError, match="401"):
            ollama.Client(url).list()
        client = ollama.Client(url, headers={"authorization": "Bearer a"})
        assert [one.model for one in client.list().models] == ["m", "linked"]
        assert "thinking" in client.show("linked").capabilities
        for name in "m", "linked":
            pieces = client.chat(name, HI, stream=True, options={"temperature": 0}, keep_alive=9)
            assert "".join(one.message.content for one in pieces) == "Yes."
        with pytest.raises(ollama.ResponseError, match="a router cannot unload"):
            client.generate("linked", keep_alive=0)


def test_durations_are_read_as_go_reads_them():
    given = {"1h30m": 5400, "1.5s": 1.5, "300ms": 0.3, "0": 0, "-0s": 0, 20: 20, 0.5: 0.5}
    given |= dict.fromkeys([-1, "-1m", 1e30, "9999999h"], math.inf)
    assert {text: parse_duration(text, "it") for text in given} == given
    for text in "", "5 m", "1d", "m", "nan", True, [1]:
        with pytest.raises(SetupError, match="it must be"):
            parse_duration(text, "it")


@pytest.mark.slow
def test_litellm_with_a_real_model(monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    litellm, model = pytest.importorskip("litellm"), "ibm-granite/granite-4.0-350m"
    with serving(model) as (url, _):

        def ask(messages, **fields):
            fields |= {"api_base": url, "temperature": 0, "max_tokens": 60}
            return litellm.completion(f"ollama_chat/{model}", messages, **fields)

        function = {"name": "weather", "description": "A city's weather.", "parameters": WEATHER}
        tools = [{"type": "function", "function": function}]
        question = [{"role": "user", "content": "What is the weather in Oslo?"}]
        whole = ask(question, tools=tools)
        streamed = litellm.stream_chunk_builder(list(ask(question, tools=tools, stream=True)))
        for [choice] in whole.choices, streamed.choices:
            [made] = choice.message.tool_calls
            assert choice.finish_reason == "tool_calls"
            assert json.loads(made.function.arguments) == {"city": "Oslo"}
        result = {"role": "tool", "tool_call_id": made.id, "content": "17 degrees"}
        answer = ask([*question, choice.message, result], tools=tools)
        assert "17" in answer.choices[0].message.content
        format = {"type": "json_schema", "json_schema": {"name": "city", "schema": WEATHER}}
        assert "city" in json.loads(
            ask(question, response_format=format).choices[0].message.content
        )
