"""Each request's work has a bound, which is checked before the work is done."""

import json
import socket
import threading
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.app_fixture import wait_for

from tokenmill.errors import RequestError
from tokenmill.frontend.service import Service
from tokenmill.text.tokenizer import Tokenizer

CHAT, COMPLETE, COUNT = "/v1/chat/completions", "/v1/completions", "/v1/messages/count_tokens"
JSON = {"content-type": "application/json"}


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that is tokenised. A vast one fails, and is not read."""
    lengths, encode = [], Tokenizer.encode

    def watched(self, text, **more):
        lengths.append(len(text))
        assert len(text) < 100_000
        return encode(self, text, **more)

    monkeypatch.setattr(Tokenizer, "encode", watched)
    return lengths


@pytest.mark.parametrize(
    ("size", "limit"),
    [(10_000_000, "8,000,000 characters"), (3_000_000, "2,000,000 characters"), (10**6, "250,000")],
)
def test_a_vast_text_is_refused_and_not_counted(scripted_app, tokenised, size, limit):
    reply = scripted_app.http.post("/tokenize", json={"prompt": "1" * size})
    assert (reply.status_code, limit in reply.text) == (400, True)
    assert sum(tokenised) < 400_000


def test_a_vast_chat_is_refused_and_not_counted(scripted_app, tokenised):
    reply = scripted_app.http.post(COUNT, json={"messages": user("word " * 10**6)})
    assert "prompt is too long" in reply.text and "> 4095 maximum" in reply.text
    assert not tokenised


def test_a_text_past_the_context_is_still_counted(scripted_app):
    assert (
        scripted_app.http.post("/tokenize", json={"prompt": " word" * 20_000}).json()["count"]
        == 20_000
    )


@pytest.mark.parametrize(
    ("entry", "count", "limit"),
    [(b"{},", 1_000_000, "400,000 objects"), (b"999,", 2_000_000, "2,000,000 values")],
)
def test_a_body_is_counted_before_its_objects_are_built(scripted_app, entry, count, limit):
    body = b'{"messages": [' + entry * count + b"1]}"
    tracemalloc.start()
    try:
        reply = scripted_app.http.post(CHAT, content=body, headers=JSON)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (reply.status_code, limit in reply.text) == (400, True)
    assert peak < 10 * len(body)


def test_only_the_first_bad_entry_is_described():
    from pydantic import ValidationError

    from tokenmill.protocols.chat import ChatBody

    with pytest.raises(ValidationError) as caught:
        ChatBody.model_validate({"messages": [1] * 99, "stop_token_ids": ["a"] * 99})
    assert caught.value.error_count() == 2


@pytest.mark.parametrize(
    ("path", "body", "limit"),
    [
        (COMPLETE, {"prompt": [5] * 400, "echo": True, "logprobs": 20, "n": 128}, "1,000,000 log"),
        (COMPLETE, {"prompt": [[5] * 4000] * 16, "echo": True, "n": 128}, "64,000,000 bytes"),
        (
            f"{COMPLETE}/render",
            {"prompt": [[5]] * 300, "prediction": "-" * 250_000},
            "64,000,000 bytes",
        ),
        ("/detokenize", {"tokens": [5] * 250_001}, "250,000 tokens"),
        ("/tokenize", {"messages": user("a") * 20_001}, "20,000 messages"),
        (CHAT, {"messages": user("a"), "documents": [{"a": [1] * 200_000}]}, "200,000 keys"),
        (CHAT, {"messages": user("<|im_end|>" * 20_001)}, "20,000 control tokens"),
    ],
    ids=["logprobs", "echo", "render", "detokenize", "messages", "values", "controls"],
)
def test_a_limit_is_named(scripted_app, monkeypatch, path, body, limit):
    monkeypatch.setattr(Service, "_predicted", lambda *_: [])
    monkeypatch.setattr(scripted_app.model.llm._service.engine, "submit", None)  # Nothing may run.
    reply = scripted_app.http.post(path, json=body)
    assert reply.status_code == 400
    assert limit in reply.text


def test_the_tokens_of_all_prompts_count_together(scripted_app, monkeypatch):
    monkeypatch.setattr("tokenmill.text.limits.MAX_REQUEST_TOKENS", 99)
    reply = scripted_app.http.post(COMPLETE, json={"prompt": [[5] * 50] * 2})
    assert "may have 99 tokens in all" in reply.text


def test_only_a_stream_may_have_any_number_of_logprobs(scripted_app, monkeypatch):
    monkeypatch.setattr("tokenmill.protocols.reply_size.MAX_LOGPROBS", 3)
    scripted_app.model.script = lambda _: " on"
    body = {"prompt": "Hi", "logprobs": 0, "max_tokens": 5}
    assert (
        "may have 3 log-probabilities; stream it"
        in scripted_app.http.post(COMPLETE, json=body).text
    )
    chunks = scripted_app.openai.completions.create(model="m", stream=True, **body)
    assert sum(len(chunk.choices[0].logprobs.tokens) for chunk in chunks) == 5


def test_a_template_has_a_budget_of_steps(scripted_app, monkeypatch):
    monkeypatch.setattr("tokenmill.text.jinja.MAX_STEPS", 10_000)
    assert scripted_app.http.post("/tokenize", json={"messages": user("a") * 100}).is_success
    reply = scripted_app.http.post("/tokenize", json={"messages": user("a") * 6000})
    assert "may take 10,000 steps" in reply.text


def test_preparation_stops_when_its_client_hangs_up(scripted_app, monkeypatch):
    prepared, go, prepare = [], threading.Event(), Service.prepare_checked

    def held(*arguments):
        prepared.append(1)
        go.wait(60)
        return prepare(*arguments)

    monkeypatch.setattr(Service, "prepare_checked", held)
    body, slots = json.dumps({"prompt": ["a"] * 50}), scripted_app.app.state.serving.slots
    head = f"POST {COMPLETE} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    try:
        with socket.create_connection(scripted_app.address) as connection:
            connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            wait_for(lambda: prepared)
        wait_for(lambda: not slots.taken)
    finally:
        go.set()
    scripted_app.http.post(COMPLETE, json={"prompt": "a", "max_tokens": 1}).raise_for_status()
    assert len(prepared) == 2


TEXTS = st.text([*'"\\[]{},a', "\ud83d", "\ude00"])
VALUES = st.recursive(
    st.lists(TEXTS | st.just("\\ud83d")).map("".join),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('"\\[,'), inner),
    max_leaves=8,
)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(VALUES)
def test_a_body_is_measured_and_parsed_as_json_would(value):
    from tokenmill.protocols import bodies
    from tokenmill.protocols.fields import well_formed

    def measured(value):
        if isinstance(value, str):
            return 0, 0, 1
        parts = list(map(measured, value.values() if isinstance(value, dict) else value))
        depths, commas, objects = zip((0, 0, 0), *parts, strict=True)
        keys = len(value) * isinstance(value, dict)
        return 1 + max(depths), sum(commas) + max(len(value) - 1, 0), 1 + sum(objects) + keys

    data, (depth, commas, objects) = json.dumps(value).encode(), measured(value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_PIECE_BYTES", 7)
        assert bodies.shape(data) == (depth, commas + 1, objects)
    assert bodies.parse(data) == well_formed(json.loads(data))


def test_files_do_not_count_as_text(monkeypatch):
    from tokenmill.protocols import bodies

    monkeypatch.setattr(bodies, "MAX_CHARACTERS", 50)
    files = [{"url": "data:;base64," + "A" * 99}, {"data": "A" * 99}]
    assert bodies.parse(json.dumps(files).encode()) == files
    with pytest.raises(RequestError, match="50 characters"):
        bodies.parse(json.dumps({"text": "A" * 99}).encode())
