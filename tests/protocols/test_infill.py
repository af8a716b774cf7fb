"""`suffix`, /infill and /v1/fim/completions, alone and behind a router."""

import itertools
import json
from types import SimpleNamespace

import httpx2
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support import routing, wait_for
from support.app_fixture import metric, serve_scripted
from support.scripted_model import save_model

from tokenmill.frontend import line_limits

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|file_sep|>"]
PREFIX, SUFFIX = "def f(x):\n    y", "\n    return y\n"
BLOCK = " = x\n    if x:\n        y += 1\n"
MIDDLE = BLOCK + "print(f(1))\n"
INFILL = {"input_prefix": "def f(x):\n", "prompt": "    y", "input_suffix": SUFFIX}
# The fields that llama.vim sends, and those with which it warms the cache.
EXTRA = [{"text": "import os\n" * 20, "time": [1, 2], "filename": "a.py"}]
COMMON = {"model": "", "id_slot": 0, "input_extra": EXTRA, "stream": False, "cache_prompt": True}
VIM = COMMON | INFILL | {"n_predict": 128, "stop": [], "n_cmpl": 1, "n_indent": 4, "top_k": 40}
VIM |= {"top_p": 0.9, "samplers": ["top_k", "top_p", "infill"], "t_max_prompt_ms": 500}
VIM |= {"t_max_predict_ms": 600_000, "response_fields": ["content", "timings/prompt_n", "no/such"]}
WARM_UP = COMMON | dict.fromkeys(INFILL, "") | {"n_predict": 0, "temperature": 0.0, "samplers": []}
WARM_UP |= {"t_max_prompt_ms": 1, "t_max_predict_ms": 1, "response_fields": [""]}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("coder"), MARKERS)
    with serve_scripted(folder, linked=True, state_dir=tmp_path_factory.mktemp("state")) as app:
        app.model.cue = "<|fim_middle|>"
        yield app


@pytest.fixture
def coder(running):
    running.model.script = MIDDLE + "<|fim_pad|>more"
    return running


def post(http, path, body):
    reply = http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    if not body.get("stream"):
        return reply.json()
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]


def test_each_dialect_gives_the_same_prompt_and_tokens(coder):
    prompts, sampling = set(), {"temperature": 9, "max_tokens": 12, "return_token_ids": True}
    body, replies = sampling | {"prompt": PREFIX, "suffix": SUFFIX}, []
    for path, fields in (
        ("/v1/completions", body | {"seed": 3}),
        ("/v1/fim/completions", body | {"random_seed": 3}),
        ("/infill", sampling | INFILL | {"seed": 3, "return_tokens": True}),
    ):
        reply = post(coder.http, path, fields)
        replies.append(reply.get("tokens") or reply["choices"][0]["token_ids"])
        prompts.add(coder.model.prompt)
    assert prompts == {f"<|fim_prefix|>{PREFIX}<|fim_suffix|>{SUFFIX}"}
    assert replies[0] == replies[1] == replies[2]


@pytest.mark.parametrize("end", [*MARKERS[:2], *MARKERS[3:], "<|endoftext|>", "<|im_end|>"])
def test_the_tokens_that_end_a_middle(coder, end):
    coder.model.script = f" = x{end}more"
    reply = coder.openai.completions.create(model="m", prompt=[PREFIX, "y"], suffix=SUFFIX)
    assert [(one.text, one.finish_reason) for one in reply.choices] == [(" = x", "stop")] * 2


def test_ignore_eos_goes_past_them(coder):
    body = {"prompt": PREFIX, "suffix": SUFFIX, "ignore_eos": True, "max_tokens": 40}
    assert post(coder.http, "/v1/completions", body)["choices"][0]["text"] == MIDDLE + "more"


def test_mistrals_replies(coder):
    body = {"model": "m", "prompt": PREFIX}
    whole = ChatCompletion(**post(coder.http, "/v1/fim/completions", body))
    assert whole.choices[0].message.content == MIDDLE
    assert coder.model.prompt.endswith("<|fim_suffix|>")
    events = post(coder.http, "/v1/fim/completions", body | {"stream": True})
    chunks = [ChatCompletionChunk(**event) for event in events]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == MIDDLE
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens


def test_llama_vims_requests(coder):
    assert post(coder.http, "/infill", WARM_UP) == {}
    reply = post(coder.http, "/infill", VIM)
    assert reply.keys() == {"content", "timings/prompt_n"}
    assert reply["content"] == BLOCK
    assert EXTRA[0]["text"] in coder.model.prompt
    assert reply["timings/prompt_n"] < 40  # The 60 tokens of the snippet were cached.
    several = post(coder.http, "/infill", VIM | {"n_cmpl": 2})
    assert [one["content"] for one in several] == [BLOCK] * 2


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({}, MIDDLE, "eos"),
        ({"n_predict": 2}, " = x", "limit"),
        ({"stop": ["if"]}, " = x\n    ", "word"),
        ({"n_indent": 4}, BLOCK, "limit"),
        ({"n_indent": 5}, " = x\n    ", "limit"),
        ({"grammar": 'root ::= " = 7"'}, " = 7", "eos"),
    ],
)
def test_how_an_infill_ends(coder, fields, content, stop_type):
    whole = post(coder.http, "/infill", INFILL | fields)
    assert (whole["content"], whole["stop_type"]) == (content, stop_type)
    *parts, last = post(coder.http, "/infill", INFILL | fields | {"stream": True})
    assert "".join(part["content"] for part in parts if not part["stop"]) == content
    assert (last["stop"], last["content"], last["stop_type"]) == (True, "", stop_type)
    assert last["tokens_predicted"] == whole["tokens_predicted"] == len(parts)


def test_a_time_limit_ends_with_a_line_and_frees_the_engine(coder, monkeypatch):
    seconds = itertools.count(1)  # One for each token.
    monkeypatch.setattr(line_limits, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    coder.model.script, engine = "a\n" * 2000, coder.model.llm._service.engine
    before = engine.stats().generated_tokens
    assert post(coder.http, "/infill", INFILL | {"t_max_predict_ms": 3500})["content"] == "a\n" * 3
    wait_for(lambda: not engine.stats().running)
    assert engine.stats().generated_tokens - before < 2000


def test_samplers_turn_off_the_models_defaults(coder, monkeypatch):
    monkeypatch.setitem(coder.model.llm._service.defaults, "temperature", 100)
    body = INFILL | {"seed": 1, "n_predict": 30}
    assert post(coder.http, "/infill", body | {"samplers": ["infill"]})["content"] == MIDDLE
    assert post(coder.http, "/infill", body | {"samplers": ["temperature"]})["content"] != MIDDLE


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/completions", {"prompt": [1, 2], "suffix": "a"}, "suffix"),
        ("/v1/completions", {"prompt": "a", "suffix": "a", "echo": True}, "echo"),
        ("/v1/completions", {"prompt": "a", "suffix": "a " * 5000}, "prompt"),
        ("/v1/chat/completions", {"messages": [], "suffix": "a"}, "suffix"),
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", INFILL | {"input_extra": [{"filename": "a"}]}, "input_extra"),
        ("/infill", INFILL | {"samplers": ["tail_free"]}, "samplers"),
        ("/infill", INFILL | {"lora": [{"id": 0, "scale": 0.5}]}, "lora"),
        ("/infill", INFILL | {"mirostat": 2, "typical_p": 1.0}, "mirostat"),
        ("/infill", INFILL | {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ("/infill", INFILL | {"n_indent": -1}, "n_indent"),
        ("/infill", INFILL | {"n_cmpl": 0}, "n_cmpl"),
    ],
)
def test_refusals_name_the_field(coder, path, body, field):
    reply = coder.http.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


def test_a_model_without_the_tokens(scripted_app):
    body = INFILL | {"suffix": SUFFIX}
    for path in "/v1/completions", "/v1/fim/completions", "/infill":
        reply = scripted_app.http.post(path, json=INFILL if path == "/infill" else body)
        assert reply.status_code == 400
        assert "suffix needs a model with fill-in-the-middle tokens" in reply.text
    assert post(scripted_app.http, "/v1/completions", {"prompt": "a", "suffix": ""})["choices"]


def test_behind_a_router(coder):
    """It passes requests for "m" on, and makes those for "linked" into tokens itself."""
    with routing([str(coder.http.base_url)]) as (url, _), httpx2.Client(base_url=url) as http:
        wait_for(lambda: metric(url, "tokenmill:worker_up") == 1)
        for model in "m", "linked":
            body = {"model": model, "prompt": PREFIX, "suffix": SUFFIX}
            body |= {"temperature": 0, "max_tokens": 50}
            assert post(http, "/v1/completions", body)["choices"][0]["text"] == MIDDLE
            [choice] = post(http, "/v1/fim/completions", body)["choices"]
            assert choice["message"]["content"] == MIDDLE
            assert post(http, "/infill", WARM_UP | {"model": model}) == {}
            for indent, content in (4, BLOCK), (0, MIDDLE):
                fields = {"model": model, "n_indent": indent}
                assert post(http, "/infill", VIM | fields)["content"] == content
