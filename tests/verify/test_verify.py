"""`tokenmill verify` on replies that the real app wrote, as they are and after a change."""

import asyncio
import contextlib
import copy
import json
import shutil
import subprocess
from datetime import datetime, timedelta

import httpx2
import pytest
from conftest import INSTRUCTION_SETS
from support import COMMAND, TEMPLATE, ids
from support.adapters import save_adapter
from support.app_fixture import THOUGHT, WEATHER, call
from support.fleets import requests
from support.scripted_model import ScriptedModel

from tokenmill.backends.native.backend import NativeBackend
from tokenmill.errors import SetupError
from tokenmill.options import Options
from tokenmill.server.app import create_worker
from tokenmill.server.model_registry import list_models
from tokenmill.server.settings import Settings
from tokenmill.server.store import Store
from tokenmill.text import jinja
from tokenmill.verify.files import read_reply, read_request
from tokenmill.verify.replay import Replayer
from tokenmill.verify.verdicts import NOTHING, Difference, Unverifiable, Verified

HI = {"messages": [{"role": "user", "content": "Hi"}]}
LETTERS = list(range(64, 90))  # The tiny tokenizer's a to z, so that text spells its tokens.
PLAIN = {"seed": 1, "max_tokens": 40, "allowed_token_ids": LETTERS}


@contextlib.contextmanager
def server(folder, state, loras=None, **options):
    """Gives a function from a request's body to its reply's text."""
    registry = list_models(Options("", **options), {"m": str(folder)}, loras or {})
    settings = Settings(state_dir=state)
    app = create_worker(registry, settings, Store(state, 30))
    http = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://127.0.0.1")
    with asyncio.Runner() as loop:

        def ask(body):
            path = f"/v1/{'chat/' * ('messages' in body)}completions"
            response = loop.run(http.post(path, json=body))
            assert response.status_code == 200, response.text
            return response.text

        yield ask


@pytest.fixture(scope="module")
def ask(tiny, tmp_path_factory):
    with server(tiny, tmp_path_factory.mktemp("state")) as ask:
        yield ask


@pytest.fixture(scope="module")
def replayer(tiny):
    return Replayer(Options(str(tiny)))


@pytest.fixture
def save(tmp_path):
    def save(body, reply):
        files = tmp_path / "request.json", tmp_path / "reply.json"
        for file, content in zip(files, (body, reply), strict=True):
            text = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
            file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return files

    return save


@pytest.fixture
def verify(replayer, save):
    def verify(body, reply, replayer=replayer):
        request, reply = save(body, reply)
        return replayer.verify(read_request(request), read_reply(reply))

    return verify


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        HI | {"temperature": 0},
        HI | {"n": 3, "top_p": 0.8, "top_k": 30, "logprobs": True, "top_logprobs": 2},
        HI | {"presence_penalty": 1, "repetition_penalty": 1.3, "return_token_ids": True},
        HI | {"min_tokens": 9, "logit_bias": {257: 100}, "prompt_logprobs": 1},
        HI | {"structured_outputs": {"regex": "[a-z]{5} and then [0-9]{9}"}},
        {"prompt": ["One", "Two"], "n": 2, "echo": True, "logprobs": 1},
        {"prompt": ids(300), "stop": ["a", "bc"], "stream_options": {"include_usage": True}},
        {"prompt": "One", "max_tokens": 0, "echo": True, "logprobs": 0},
    ],
)
def test_a_true_reply_is_accepted(ask, verify, body, stream):
    body = {"seed": 5, "max_tokens": 90, "stream": stream} | body
    assert isinstance(verify(body, ask(body)), Verified)


def test_a_message_cannot_be_made_up_of_parts(ask, verify):
    body = HI | PLAIN
    head = json.loads(ask(body))
    tail, both = copy.deepcopy(head), copy.deepcopy(head)
    text = head["choices"][0]["message"]["content"]
    head["choices"] = [{"index": 0, "message": {"role": "assistant", "content": text[:9]}}]
    tail["choices"][0]["message"] = {"content": text[9:]}
    both["choices"][0] |= head["choices"][0] | {"delta": {"content": text[9:]}}
    for reply in both, [head, tail]:
        with pytest.raises(SetupError, match="not in OpenAI's form"):
            verify(body, reply)


def test_an_invented_field_is_found(ask, verify):
    body = HI | PLAIN
    verdict = verify(body, json.loads(ask(body)) | {"prompt_logprobs": [7]})
    assert verdict == Difference("prompt_logprobs", "7", NOTHING)


def test_grammars_calls_and_thinking_budgets(scripted_folder, tmp_path, verify):
    replayer = Replayer(Options(str(scripted_folder), load_format="dummy"))
    with server(scripted_folder, tmp_path, load_format="dummy") as ask:
        for path, body in list(requests(5)):
            assert "completions" in path
            assert isinstance(verify(body, ask(body), replayer), Verified)


def test_a_loop_guards_retries(tiny, tmp_path, verify):
    body = {"prompt": "Hi", "seed": 0, "max_tokens": 600, "logit_bias": {LETTERS[0]: 40}}
    body |= {"return_token_ids": True}
    with server(tiny, tmp_path) as ask:
        plain, guarded = ask(body), ask(body := body | {"loop_guard": "retry"})
    assert isinstance(verify(body, guarded), Verified)
    assert isinstance(verify(body, plain), Difference)


@pytest.mark.parametrize("case", ["qwen3_next", "gemma3", "phi4, longrope", "torch", "int4"])
def test_other_caches_backends_and_precisions(case, tiny, family, tmp_path, verify):
    options = {"torch": {"backend": "torch"}, "int4": {"quantization": "int4"}}.get(case, {})
    folder, body = tiny if options else family(case), {"prompt": ids(220), "logprobs": 1}
    body |= PLAIN | {"max_tokens": 70, "n": 2}
    with server(folder, tmp_path, **options) as ask:
        assert verify(body, ask(body), Replayer(Options(str(folder), **options))).tokens == 140


@pytest.mark.parametrize("record", [{}, {"return_token_ids": True}, {"logprobs": 0}])
def test_it_takes_one_pass(ask, verify, tiny, monkeypatch, record):
    body = PLAIN | {"prompt": ids(50), "max_tokens": 300} | record
    reply, replayer, rows = ask(body), Replayer(Options(str(tiny))), []
    forward = NativeBackend.forward
    monkeypatch.setattr(
        NativeBackend, "forward", lambda self, b: rows.append(len(b.tokens)) or forward(self, b)
    )
    assert verify(body, reply, replayer).tokens == 300
    assert rows == [50, 60, 60, 60, 60, 59]


@pytest.mark.parametrize("record", ["text", "token_ids", "tokens", "token_logprobs"])
@pytest.mark.parametrize("at", [0, 17, 39])
def test_a_changed_token_is_named(ask, verify, record, at):
    body = PLAIN | {"prompt": "Hi", "n": 2, "stop": [f"{c}!" for c in "abcdefghijklm"]}
    body |= {} if record == "text" else {"return_token_ids": True, "logprobs": 0}
    choice = (reply := json.loads(ask(body)))["choices"][1]
    drawn = choice["text"][at]
    if record == "text":
        choice["text"] = f"{choice['text'][:at]}Z{choice['text'][at + 1 :]}"
    elif record == "token_ids":
        choice["token_ids"][at] = 57
    else:
        values = choice["logprobs"][record]
        values[at] = "Z" if record == "tokens" else values[at] + 1e-7
    difference = verify(body, reply)
    assert (difference.choice, difference.position) == (1, at)
    assert difference.field.endswith(record)
    if record != "token_logprobs":
        assert difference.found.startswith('"Z"') and difference.expected.startswith(f'"{drawn}"')


def test_a_reply_that_was_cut_extended_or_is_anothers(ask, verify):
    def changed(**fields):
        return verify(body, reply | {"choices": [reply["choices"][0] | fields]})

    reply = json.loads(ask(body := PLAIN | {"prompt": "Hi"}))
    text = reply["choices"][0]["text"]
    assert (changed(text=text[:30]).position, changed(text=text[:30]).found) == (30, NOTHING)
    assert (changed(text=text + "a").position, changed(text=text + "a").expected) == (40, NOTHING)
    assert changed(finish_reason="stop").field == "finish_reason"
    assert changed(index=1).field == "choices"
    assert verify(body, reply | {"usage": {"completion_tokens": 41}}).found == "41"
    for other in {"seed": 2}, {"prompt": "Ho"}, {"max_tokens": 41}, {"max_tokens": 39}, {"n": 2}:
        assert isinstance(verify(body | other, reply), Difference)
    events = ask(body | {"stream": True}).split("\n\n")
    assert verify(body, "\n\n".join(events[:20])).position == 20
    assert verify(body, "\n\n".join(events[:5] + events[4:])).position in range(5, 8)


def test_changed_reasoning_and_calls(scripted_app, scripted_folder, verify):
    def changed(edit):
        edit((other := copy.deepcopy(reply))["choices"][0]["message"])
        return verify(body, other, replayer)

    model = ScriptedModel(scripted_folder)
    model.script = scripted_app.model.script = THOUGHT + "Wait." + call("weather", city="Oslo")
    replayer = Replayer(Options(str(scripted_folder), load_format="dummy", loop_guard="off"))
    replayer._service.engine._core._backend = model
    tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
    body = HI | {"model": "m", "tools": tools, "temperature": 0}
    reply = scripted_app.openai.chat.completions.create(**body).model_dump()
    assert isinstance(changed(lambda message: None), Verified)
    assert isinstance(changed(lambda message: message.pop("reasoning")), Verified)
    with scripted_app.openai.chat.completions.create(**body, stream=True) as stream:
        lines = "\n".join(chunk.model_dump_json() for chunk in stream)
    assert isinstance(verify(body, lines, replayer), Verified)

    city = changed(lambda m: m["tool_calls"][0]["function"].update(arguments='{"city": "Rome"}'))
    assert city.field == "tool_calls[0].function.arguments" and "Os" in city.expected
    for field, edit in [
        ("reasoning_content", lambda m: m.update(reasoning_content="No.")),
        ("reasoning", lambda m: m.pop("reasoning") and m.pop("reasoning_content")),
        ("tool_calls[0].function.name", lambda m: m["tool_calls"][0]["function"].update(name="rm")),
        ("tool_calls[0].id", lambda m: m.pop("tool_calls")),
        ("tool_calls[1].id", lambda m: m["tool_calls"].append(m["tool_calls"][0])),
        ("refusal", lambda m: m.update(refusal="No.")),
    ]:
        assert changed(edit).field == field


def test_what_cannot_be_verified_is_refused_by_name(ask, verify, tiny, tmp_path):
    def refused(why, *arguments):
        with pytest.raises(Unverifiable, match=why):
            verify(*arguments)

    reply = json.loads(ask(body := HI | PLAIN))
    refused("no seed", HI, reply)
    refused("no seed", body | {"seed": -1, "temperature": 0.5}, reply)
    refused("beam", HI | {"use_beam_search": True}, reply)
    refused("an error", body, 'data: {"error": {"message": "lost"}}')
    refused("different fingerprints", body, reply | {"system_fingerprint": "mixed"})
    refused("did not write it", body, reply | {"system_fingerprint": "fp_44709d6fcb"})
    refused("in its options", body, reply, Replayer(Options(str(tiny), kv_cache_dtype="int8")))
    refused("in its weights", body, reply, Replayer(Options(str(tiny), load_format="dummy")))
    refused("arithmetic", body, reply, Replayer(Options(str(tiny), backend="torch")))
    refused("KV cache", body, reply, Replayer(Options(str(tiny), kv_cache_tokens=32)))
    with server(tiny, tmp_path, max_model_len=40) as short:
        refused("--max-model-len", body, reply := short(body))
    assert isinstance(verify(body, reply, Replayer(Options(str(tiny), max_model_len=40))), Verified)


def test_an_adapter(tiny, tmp_path, verify):
    adapter, body = str(save_adapter(tiny, tmp_path / "adapter")), HI | PLAIN | {"model": "a"}
    with server(tiny, tmp_path, {"a": adapter}) as ask:
        reply = ask(body)
    assert isinstance(verify(body, reply, Replayer(Options(str(tiny)), adapter)), Verified)
    with pytest.raises(Unverifiable, match="--lora"):
        verify(body, reply)


def test_a_template_gets_the_date_of_the_reply_in_any_time_zone(
    tiny, tmp_path, verify, monkeypatch
):
    template, then = "{{ strftime_now('%d %b %Y') }}" + TEMPLATE, datetime(2025, 3, 1, 0, 30)
    with monkeypatch.context() as patch, server(tiny, tmp_path, chat_template=template) as ask:
        patch.setattr(jinja, "now", lambda: then)
        reply = json.loads(ask(body := HI | PLAIN | {"logprobs": True}))
    replayer = Replayer(Options(str(tiny), chat_template=template))
    for hours, verdict in (0, Verified), (-9, Verified), (-48, Difference):
        created = int((then + timedelta(hours=hours)).timestamp())
        assert isinstance(verify(body, reply | {"created": created}, replayer), verdict)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(ask, verify, encoding):
    def saved(text):
        return text.replace("\n", "\r\n").encode(encoding)

    body = {"prompt": "a\u2028b\x85", "echo": True} | PLAIN
    whole, events = json.loads(ask(body)), ask(body | {"stream": True})
    chunks = [json.loads(line[6:]) for line in events.split("\n") if line.startswith("data: {")]
    line = {"custom_id": "1", "response": {"body": whole}, "error": None}
    replies = [json.dumps(one, indent=2, ensure_ascii=False) for one in (whole, chunks, line)]
    for reply in *replies, ": waiting\n\n" + events:
        request = json.dumps({"custom_id": "1", "body": body}, indent=2)
        assert isinstance(verify(saved(request), saved(reply)), Verified)


@pytest.mark.parametrize(
    ("body", "reply", "why"),
    [
        ("", "", "request.json is not JSON"),
        ({"choices": []}, HI, "name the request first"),
        ({"input": "Hi"}, "", "with messages or prompt"),
        (HI | {"extra_body": {}}, "", "as the server got it"),
        (HI | {"seed": "x"}, "", "request.json, seed"),
        (HI, "", "has no choices"),
        (HI, b"\xff\xff\xff", "not UTF-8"),
        (HI, "Hello", "line 1 of .* is not JSON"),
        (HI, 'data: {"choices": []}\n\ndata: {"cho', "line 3 of"),
        (HI, {"content": []}, "with choices"),
        (HI, {"choices": [1]}, "not in OpenAI's form"),
        (HI, {"choices": [{"index": 0, "logprobs": 1}]}, "not in OpenAI's form"),
        (HI, {"choices": [{"index": 0}, {"index": 0}]}, "not in OpenAI's form"),
    ],
)
def test_a_bad_file(verify, body, reply, why):
    with pytest.raises(SetupError, match=why):
        verify(body, reply)


def test_the_command_verifies_what_another_processor_wrote(tiny, tmp_path, save, monkeypatch):
    def run(body, reply):
        command = [*COMMAND, "verify", folder, *save(body, reply), "--threads=1"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        return done.returncode, done.stdout or done.stderr

    sampled, greedy = (HI | PLAIN | {"logprobs": True, "temperature": t} for t in (1, 0))
    monkeypatch.setenv(
        "TOKENMILL_ISA", "avx2" if "avx2" in INSTRUCTION_SETS else INSTRUCTION_SETS[-1]
    )
    with server(tiny, tmp_path) as ask:
        replies = ask(sampled), ask(greedy)
    monkeypatch.setenv("TOKENMILL_ISA", "portable")
    folder = shutil.copytree(tiny, tmp_path / "elsewhere")
    for body, reply in zip((sampled, greedy), replies, strict=True):
        code, said = run(body, reply)
        assert code == 0 and "wrote these 40 tokens" in said and "logprobs" in said
    code, said = run(sampled, replies[1])
    assert code == 3 and said.startswith("differs: choice 0, token ")
    assert run(HI | {"temperature": 1}, replies[0])[0] == 4
    assert run(sampled, "")[0] == 1
