"""A server with no MODEL, and models and adapters that come and go while it runs."""

import asyncio
import contextlib
import gc
import math
import shutil
import threading
import weakref
from datetime import UTC, datetime

import anthropic
import httpx2
import openai
import pytest
from support import edit_json, routing, run, wait_for
from support.adapters import save_adapter
from support.app_fixture import serve_registry
from support.hubs import put_repository
from support.pictures import file, picture, save_vlm, url
from support.poolers import save_encoder

from tokenmill import LLM, LoRARequest, SamplingParams, SetupError
from tokenmill.cli.main import app as command
from tokenmill.options import Options
from tokenmill.server import downloaded_models, replies
from tokenmill.server.model_registry import list_models
from tokenmill.server.settings import Settings

ollama = pytest.importorskip("ollama")

HI = [{"role": "user", "content": "Hi"}]
BRIEF = {"num_predict": 4, "temperature": 0}


@pytest.fixture
def cache(online, tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def serve(tmp_path):
    def start(registry=None, aliases=None, **fields):
        registry = registry or downloaded_models.list_downloads(Options(""), aliases or {})
        settings = Settings(state_dir=tmp_path / "state", **fields)
        app = stack.enter_context(serve_registry(registry, settings))
        app.ollama = ollama.Client(str(app.http.base_url))
        app.loaded = lambda: [one.model for one in app.ollama.ps().models]
        app.names = lambda: {one.id for one in app.openai.models.list()}
        return app

    with contextlib.ExitStack() as stack:
        yield start


def test_what_cannot_run_stops_nothing_and_is_not_looked_at(tiny, cache, serve, monkeypatch):
    names = "good", "unsupported", "cut", "half", "broken", "garbled"
    good, odd, cut, half, broken, garbled = (put_repository(cache, f"a/{n}", tiny) for n in names)
    edit_json(odd / "config.json", model_type="odd")
    (cut / "model.safetensors").write_bytes((good / "model.safetensors").read_bytes()[:-99])
    (half / "model.safetensors").unlink()
    (broken / "model.safetensors").resolve().unlink()
    (garbled / "config.json").write_text("[")
    (cache / "models--a--empty").mkdir()
    looked_at, outline = [], downloaded_models.outline_download
    monkeypatch.setattr(
        downloaded_models,
        "outline_download",
        lambda download, options: looked_at.append(download.name) or outline(download, options),
    )
    app = serve(aliases={"llama3.2": "a/good"})
    assert not looked_at
    reply = app.openai.completions.create(model="llama3.2", prompt="Hi", max_tokens=4, seed=1)
    assert reply.choices[0].text == run(LLM(tiny), "Hi", max_tokens=4, seed=1).outputs[0].text
    assert (reply.model, looked_at) == ("llama3.2", ["a/good"])
    assert app.names() == {"a/good", "llama3.2"}
    with pytest.raises(ollama.ResponseError, match="`tokenmill list` shows"):
        app.ollama.chat("a/cut", HI)
    with pytest.raises(SetupError, match="the alias b needs"):
        serve(aliases={"b": "a/none"})


def test_models_are_pulled_and_deleted_while_it_runs(tiny, cache, online, serve):
    app = serve(allow_model_management=True)
    assert not app.names()
    with online(tiny):
        *progress, last = app.ollama.pull("some/model", stream=True)
    done = {one.digest: one.completed for one in progress if one.completed == one.total}
    assert done["model.safetensors"] == (tiny / "model.safetensors").stat().st_size
    assert last.status == "success"
    assert app.ollama.chat("some/model", HI, options=BRIEF).done
    for name in str(tiny), "../model", "qwen3", "some/other":
        with pytest.raises(ollama.ResponseError, match="400"):
            app.ollama.pull(name)

    app.ollama.delete("some/model")
    assert not app.names()
    wait_for(lambda: not app.loaded())
    with pytest.raises(ollama.ResponseError, match="404"):
        app.ollama.delete("some/model")


def test_idle_models_leave(tiny, cache, serve, capsys):
    put_repository(cache, "a/b", tiny)
    app = serve()
    shown = app.ollama.show("a/b")
    assert (shown.modelinfo["llama.context_length"], app.loaded()) == (1024, [])
    assert shown.capabilities == ["completion", "tools"]
    assert app.ollama.generate("a/b").done_reason == "load"
    [running] = app.ollama.ps().models
    assert 0 < (running.expires_at - datetime.now(UTC)).total_seconds() <= 300
    first = app.ollama.chat("a/b", HI, options=BRIEF, keep_alive=-1)
    command(["ps", f"--url={app.http.base_url}"], standalone_mode=False)
    assert "1,024     when room is needed" in capsys.readouterr().out
    assert app.ollama.chat("a/b", keep_alive=0).done_reason == "unload"
    wait_for(lambda: not app.loaded())
    assert app.ollama.chat("a/b", HI, options=BRIEF, keep_alive="5ms").message == first.message
    wait_for(lambda: not app.loaded())

    app = serve(keep_alive=0)  # A model never leaves under a request.
    assert app.ollama.chat("a/b", HI, options=BRIEF).message == first.message
    wait_for(lambda: not app.loaded())


@pytest.mark.parametrize("is_named", [False, True])
def test_a_model_that_leaves_is_freed_at_once(tiny, cache, serve, request, is_named):
    put_repository(cache, "a/b", tiny)
    app = serve(list_models(Options(""), {"a/b": "a/b"}, {}) if is_named else None)
    models = app.app.state.serving.models
    request.addfinalizer(gc.enable)
    request.addfinalizer(gc.unfreeze)
    gc.disable()  # An idle server may not collect again for hours.
    gc.freeze()  # As `serve` does, once a lone model has loaded.
    for _ in range(2):
        app.ollama.chat("a/b", HI, options=BRIEF, format="json")
        [service] = models.loaded().values()
        backend, service.cycle = weakref.ref(service.engine._core._backend), service
        del service  # Requests can leave it in such a cycle.
        app.ollama.chat("a/b", keep_alive=0)
        wait_for(lambda: not app.loaded())
        assert models._loader.submit(backend).result() is None  # That thread unloads.


def test_a_model_that_is_pulled_again_is_served_while_its_old_copy_is_busy(tiny, cache, serve):
    async def hold():
        [model] = models.loaded()
        await models.hold(model, request)

    snapshot, request = put_repository(cache, "a/b", tiny), contextlib.ExitStack()
    app = serve(keep_alive=math.inf)
    models = app.app.state.serving.models
    first = app.ollama.chat("a/b", HI, options=BRIEF)
    asyncio.run(hold())
    shutil.rmtree(snapshot.parents[1])
    assert not app.names()
    put_repository(cache, "a/b", tiny)
    assert app.ollama.chat("a/b", HI, options=BRIEF).message == first.message


def test_a_model_with_no_chat_template_takes_only_a_raw_prompt(tiny, cache, serve, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "base")
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    put_repository(cache, "a/b", folder)
    app = serve()
    want = run(LLM(folder), "Hi", max_tokens=4, temperature=0).outputs[0].text
    assert app.ollama.generate("a/b", "Hi", options=BRIEF).response == want
    with pytest.raises(ollama.ResponseError, match="chat template"):
        app.ollama.generate("a/b", "Hi", system="Be brief.")


def test_a_traced_model_stays(tiny, serve, tmp_path):
    app = serve(list_models(Options("", trace=str(tmp_path / "trace")), {"m": str(tiny)}, {}))
    app.ollama.chat("m", HI, options=BRIEF, keep_alive=0)
    assert [one.expires_at.year for one in app.ollama.ps().models] == [9999]


def test_ollamas_images_and_embeddings_are_openais(cache, serve, tmp_path):
    put_repository(cache, "a/eye", save_vlm(tmp_path / "eye"))
    put_repository(cache, "a/embedder", save_encoder(tmp_path / "embedder"))
    app, image = serve(), picture((8, 8))
    parts = [{"type": "image_url", "image_url": {"url": url(image)}}, "Hi"]
    messages = [{"role": "user", "content": parts}]
    [want] = app.openai.chat.completions.create(
        model="a/eye", messages=messages, max_tokens=4, temperature=0, logprobs=True
    ).choices
    got = app.ollama.generate("a/eye", "Hi", images=[file(image)], options=BRIEF, logprobs=True)
    assert [one.logprob for one in got.logprobs] == [one.logprob for one in want.logprobs.content]
    assert "vision" in app.ollama.show("a/eye").capabilities

    def embedded(**fields):
        body = {"model": "a/embedder", "input": texts, "truncate": True} | fields
        return [
            one["embedding"] for one in app.http.post("/v1/embeddings", json=body).json()["data"]
        ]

    texts = ["One.", "a " * 999]
    assert app.ollama.embed("a/embedder", texts).embeddings == embedded(normalize=True)
    assert app.ollama.embeddings("a/embedder", "One.").embedding == embedded(normalize=False)[0]
    assert app.ollama.embed("a/embedder").embeddings == []
    with pytest.raises(ollama.ResponseError, match="400"):
        app.ollama.embed("a/embedder", texts, truncate=False)


@pytest.mark.parametrize("fails", [False, True])
def test_streams_are_kept_alive_while_their_model_loads(tiny, serve, monkeypatch, fails):
    def load():
        assert go.wait(60)
        if fails:
            raise SetupError("it is damaged")
        return real()

    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.02)
    registry, go = list_models(Options(""), dict.fromkeys("mn", str(tiny)), {}), threading.Event()
    real, registry.models[0].load = registry.models[0].load, load
    app, fields = serve(registry), {"model": "m", "messages": HI, "max_tokens": 4, "stream": True}
    # Each of these returns once its stream has begun, which is before the model is there.
    streams = [
        app.openai.chat.completions.create(**fields),
        app.openai.responses.create(model="m", input="Hi", max_output_tokens=4, stream=True),
        app.anthropic.messages.create(**fields),
        app.ollama.chat("m", HI, options=BRIEF, stream=True),
    ]
    assert next(streams[-1]).message.content == ""
    go.set()
    if fails:
        for stream in streams:
            errors = openai.APIError, anthropic.APIError, ollama.ResponseError
            with pytest.raises(errors, match="m did not load"):
                list(stream)
    else:
        chat, response, message, last = (list(stream)[-1] for stream in streams)
        assert chat.choices[0].finish_reason and response.response.usage and last.done
        assert message.type == "message_stop"


def test_adapters_come_and_go_and_a_reloaded_name_hits_no_stale_block(tiny, serve, tmp_path):
    def ask(url):
        body = {"model": "tuned", "prompt": prompt, "max_tokens": 4, "seed": 1, "logprobs": 0}
        return httpx2.post(f"{url}/v1/completions", json=body).json()

    def change(verb, **fields):
        body = {"lora_name": "tuned", "lora_path": str(tmp_path / "tuned")} | fields
        return app.http.post(f"/v1/{verb}_lora_adapter", json=body).status_code

    def alone(folder):
        params, lora = SamplingParams(max_tokens=4, seed=1), LoRARequest("a", 1, str(folder))
        [result] = LLM(tiny).generate(prompt, params, lora_request=lora, use_tqdm=False)
        return result.outputs[0].cumulative_logprob

    registry = list_models(Options(""), {"m": str(tiny)}, {}, {"n": "m"})
    app, prompt = serve(registry, allow_runtime_lora_updating=True), "A long prompt. " * 5
    [service] = app.app.state.serving.models.loaded().values()
    with routing([app.http.base_url]) as (router, _):
        for seed in 0, 1:
            folder = save_adapter(tiny, tmp_path / "tuned", seed)
            assert change("load") == (400 if seed else 200)
            assert not seed or change("load", load_inplace=True) == 200
            reply = ask(app.http.base_url)
            [choice] = reply["choices"]
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
            assert sum(choice["logprobs"]["token_logprobs"]) == pytest.approx(alone(folder))
            fingerprint = reply["system_fingerprint"]
            wait_for(lambda want=fingerprint: ask(router).get("system_fingerprint") == want)
            assert ask(router)["choices"] == [choice]
        assert httpx2.post(f"{router}/tokenize", json={"model": "n", "prompt": "Hi"}).is_success

        bad = shutil.copytree(folder, tmp_path / "bad")
        edit_json(bad / "adapter_config.json", use_dora=True)
        for fields in {"lora_path": str(bad)}, {"lora_path": "/none"}, {"lora_name": "n"}:
            assert change("load", load_inplace=True, **fields) == 400
        assert ask(app.http.base_url)["choices"] == [choice]
        assert [change("unload"), change("unload"), change("unload", lora_name="m")] == [
            200,
            404,
            404,
        ]
        assert app.names() == {"m", "n"}
        wait_for(lambda: "error" in ask(router))
    gc.collect()
    assert not service._pinned
