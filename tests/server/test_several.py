"""One server for chat, adapters, images, embeddings and scores, through the official SDKs."""

import base64
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import anthropic
import httpx2
import numpy as np
import openai
import psutil
import pytest
from support import COMMAND, SMOL, refusal, save_tiny, serving
from support.adapters import save_adapter
from support.app_fixture import check
from support.pictures import asking, file, picture, save_vlm, url
from support.poolers import MARCO, MINILM, save_encoder

from tokenmill import LLM, LoRARequest, SamplingParams
from tokenmill.multimodal import fetch

GREEDY = {"max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def web():
    """Serves a picture on loopback. It is allowed as 127.0.0.1, and not as localhost."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            while self.path == "/drip":  # Until the client hangs up.
                self.wfile.write(b"H")
                time.sleep(0.05)
            targets = {
                "/moved": "/picture",
                "/away": f"http://localhost:{port}/secret",
                "/loop": "/loop",
            }
            bodies = {"/picture": file(picture()), "/huge": bytes(33_000_000)}
            self.send_response(302 if self.path in targets else 200 if self.path in bodies else 404)
            self.send_header("Location", targets.get(self.path, ""))
            self.end_headers()
            self.wfile.write(bodies.get(self.path, b""))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        asked, port = [], server.server_port
        threading.Thread(target=server.serve_forever).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", asked=asked)
        server.shutdown()


@pytest.fixture(scope="module")
def app(tiny, tmp_path_factory):
    new = tmp_path_factory.mktemp
    head = "ForSequenceClassification"
    models = {
        "chat": tiny,
        "eye": save_vlm(new("eye")),
        "embedder": save_encoder(new("embedder")),
        "ranker": save_encoder(new("ranker"), head=head, num_labels=1),
        "sorter": save_encoder(new("sorter"), head=head, id2label={0: "no", 1: "yes"}),
    }
    tuned = save_adapter(tiny, new("tuned"))
    flags = [f"--served-model-name={name}" for name in models]
    flags += [f"--lora=tuned={tuned}", "--allowed-media-host=127.0.0.1"]
    with serving(*map(str, models.values()), *flags) as (address, _):
        yield SimpleNamespace(
            folders=models | {"tuned": tuned},
            http=httpx2.Client(base_url=address, timeout=60),
            openai=openai.OpenAI(base_url=f"{address}/v1", api_key="a", max_retries=0),
            anthropic=anthropic.Anthropic(base_url=address, api_key="a", max_retries=0, timeout=60),
        )


def post(app, path, **body):
    reply = app.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_embeddings(app):
    create, texts = app.openai.embeddings.create, ["One.", "And another."]
    want = LLM(app.folders["embedder"]).embed(texts)
    vectors, tokens = (
        [one.outputs.embedding for one in want],
        [one.prompt_token_ids for one in want],
    )
    reply = check(openai.types.CreateEmbeddingResponse, create(model="embedder", input=texts))
    assert [one.embedding for one in reply.data] == vectors  # The SDK asks for base64.
    assert reply.usage.prompt_tokens == sum(map(len, tokens))
    for given, count in (tokens, 2), (tokens[0], 1), (texts[0], 1):
        reply = create(model="embedder", input=given, encoding_format="float")
        assert [one.embedding for one in reply.data] == vectors[:count]
    cut = np.array(vectors[0][:10])
    [short] = create(model="embedder", input=texts[0], dimensions=10).data
    assert short.embedding == pytest.approx(cut / np.linalg.norm(cut), abs=1e-6)
    assert (
        post(app, "/v1/embeddings", input="a " * 999, truncate_prompt_tokens=9)["usage"][
            "total_tokens"
        ]
        == 9
    )
    assert post(app, "/tokenize", model="embedder", prompt=texts[0])["tokens"] == tokens[0]


def test_scores_classes_and_states(app):
    texts = ["one", "the second", "3"]
    want = [one.outputs.score for one in LLM(app.folders["ranker"]).score("which?", texts)]
    for names in ("text_1", "text_2"), ("queries", "documents"):
        reply = post(app, "/score", **dict(zip(names, ("which?", texts), strict=True)))
        assert [one["score"] for one in reply["data"]] == want
    reply = post(app, "/v1/rerank", model="ranker", query="which?", documents=texts, top_n=2)
    assert reply["results"] == [
        {
            "index": want.index(score),
            "relevance_score": score,
            "document": {"text": texts[want.index(score)]},
        }
        for score in sorted(want, reverse=True)[:2]
    ]
    [own] = post(app, "/score", model="embedder", text_1="same", text_2="same")["data"]
    assert own["score"] == pytest.approx(1)

    [got] = post(app, "/classify", model="sorter", input="one")["data"]
    probs = LLM(app.folders["sorter"]).classify("one")[0].outputs.probs
    assert got == {
        "index": 0,
        "label": ["no", "yes"][np.argmax(probs)],
        "probs": probs,
        "num_classes": 2,
    }
    [states] = post(app, "/pooling", model="embedder", input="one", task="token_embed")["data"]
    assert np.shape(states["data"]) == (5, 72)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/embeddings", {"model": "chat", "input": "a"}, "model"),
        ("/v1/embeddings", {"model": "ranker", "input": "a"}, "model"),
        ("/v1/completions", {"model": "embedder", "prompt": "a"}, "model"),
        ("/classify", {"model": "embedder", "input": "a"}, "model"),
        ("/score", {"model": "sorter", "text_1": "a", "text_2": "b"}, "model"),
        ("/v1/embeddings", {"input": "a " * 999}, "input"),
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": [1, "a"]}, "input"),
        ("/v1/embeddings", {"input": [[1.5]]}, "input"),
        ("/v1/embeddings", {"input": {"a": 1}}, "input"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": [1]}, "documents"),
        (
            "/v1/rerank",
            {"query": "a" * 10**4, "documents": ["b"] * 801, "truncate_prompt_tokens": 9},
            "documents",
        ),
    ],
)
def test_a_bad_request(app, path, body, param):
    reply = app.http.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_only_what_is_listed_can_be_named(app):
    for path in "/v1/chat/completions", "/v1/messages":
        body = {"model": str(app.folders["chat"]), "messages": asking("Hi")}
        assert app.http.post(path, json=body).status_code == 404
    cards = {card.id: (card.task, card.parent) for card in app.openai.models.list()}
    assert list(cards) == ["chat", "tuned", "eye", "embedder", "ranker", "sorter"]
    assert (cards["tuned"], cards["ranker"]) == (("generate", "chat"), ("classify", None))


def test_the_name_chooses_the_adapter(app):
    llm, params = LLM(app.folders["chat"]), SamplingParams(**GREEDY)
    loras = {"chat": None, "tuned": LoRARequest("tuned", 1, app.folders["tuned"])}
    texts = set()
    for name, lora in loras.items():
        reply = app.openai.completions.create(model=name, prompt="Hi", **GREEDY)
        [want] = llm.generate("Hi", params, lora_request=lora)[0].outputs
        assert (reply.model, reply.choices[0].text) == (name, want.text)
        texts.add(want.text)
    assert len(texts) == 2


def test_claudes_names_reach_the_first_chat_model(app):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    assert app.anthropic.messages.create(model="claude-x", **body).model == "chat"
    assert app.http.post("/v1/messages", json=body | {"model": "chta"}).status_code == 404


def test_images_in_every_dialect(app, web):
    first, second = picture(), picture((30, 90), 1)
    [want] = LLM(app.folders["eye"]).chat(asking("Hi", first, second), SamplingParams(**GREEDY))
    want, tokens = want.outputs[0].text, len(want.prompt_token_ids)
    messages = asking("Hi", first, second)
    messages[0]["content"][0]["image_url"]["url"] = f"{web.url}/moved"
    reply = app.openai.chat.completions.create(model="eye", messages=messages, **GREEDY)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (want, tokens)

    data = base64.b64encode(file(second)).decode()
    sources = (
        {"type": "url", "url": f"{web.url}/picture"},
        {"type": "base64", "media_type": "image/png", "data": data},
    )
    blocks = [
        *({"type": "image", "source": one} for one in sources),
        {"type": "text", "text": "Hi"},
    ]
    body = {"model": "eye", "messages": [{"role": "user", "content": blocks}]}
    reply = app.anthropic.messages.create(**body, max_tokens=8, extra_body={"temperature": 0})
    assert reply.content[0].text == want
    assert app.anthropic.messages.count_tokens(**body).input_tokens == tokens

    parts = [{"type": "input_image", "image_url": url(one)} for one in (first, second)]
    given = [{"role": "user", "content": [*parts, {"type": "input_text", "text": "Hi"}]}]
    reply = app.openai.responses.create(
        model="eye", input=given, max_output_tokens=8, temperature=0
    )
    assert reply.output_text == want
    [item] = app.openai.responses.input_items.list(reply.id).data
    assert check(openai.types.responses.ResponseInputMessageItem, item).content[1].image_url == url(
        second
    )
    more = {"input": "More.", "previous_response_id": reply.id, "max_output_tokens": 1}
    assert app.openai.responses.create(model="eye", **more).usage.input_tokens > tokens
    assert app.openai.responses.create(model="chat", **more).usage.input_tokens < tokens


def test_an_image_in_a_tool_result_is_seen(app):
    def count(content):
        result = {"type": "function_call_output", "call_id": "a", "output": content}
        call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
        given = [{"role": "user", "content": "Hi"}, call, result]
        return post(app, "/v1/responses", model="eye", input=given, max_output_tokens=1)["usage"][
            "input_tokens"
        ]

    assert (
        count([{"type": "input_image", "image_url": url(picture()), "detail": "low"}])
        == count("") + 19
    )


@pytest.mark.parametrize(
    ("link", "message"),
    [
        ("{local}/secret", "needs --allowed-media-host"),
        ("{web}/away", "needs --allowed-media-host"),
        ("{web}/loop", "redirects more than 5"),
        ("{web}/gone", "answered 404"),
        ("{web}/huge", "32,000,000 bytes"),
        ("file:///secret", "must be a data URL"),
        ("data:image/png;base64,AAAA", "damaged"),
    ],
)
def test_a_bad_link(app, web, link, message):
    link = link.format(web=web.url, local=web.url.replace("127.0.0.1", "localhost"))
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": link}}]}]
    with pytest.raises(openai.BadRequestError, match=message):
        app.openai.chat.completions.create(model="eye", messages=messages)
    assert "/secret" not in web.asked


def test_a_slow_host_is_given_up(web, monkeypatch):
    monkeypatch.setattr(fetch, "MAX_SECONDS", 0.3)
    with pytest.raises(ValueError, match=r"within 0\.3 s"):
        fetch.Fetcher(["127.0.0.1"]).read(f"{web.url}/drip")


def test_render_gives_features_and_generate_trusts_no_hash(app):
    def render(image):
        body = {"model": "eye", "messages": asking("Hi", image), "logprobs": True} | GREEDY
        want = post(app, "/v1/chat/completions", **body, return_token_ids=True)
        return post(app, "/v1/chat/completions/render", **body), want["choices"][0]["token_ids"]

    (one, first), (other, second) = render(picture(seed=5)), render(picture(seed=6))
    assert first != second
    assert one["features"]["mm_hashes"] != other["features"]["mm_hashes"]
    assert one["features"]["mm_placeholders"] == {"image": [{"offset": 6, "length": 130}]}
    other["features"]["mm_hashes"] = one["features"]["mm_hashes"]
    for body, want in (one, first), (other, second):
        assert post(app, "/inference/v1/generate", **body)["choices"][0]["token_ids"] == want
    one["features"]["mm_placeholders"]["image"][0]["offset"] = 5
    assert app.http.post("/inference/v1/generate", json=one).json()["error"]["param"] == "features"


def test_what_cannot_be_served_is_refused_at_the_start(app, tmp_path):
    chat, embedder, tuned = (app.folders[name] for name in ("chat", "embedder", "tuned"))
    wide = save_tiny(tmp_path, intermediate_size=96)
    assert "down_proj.lora_A.weight has the shape" in refusal(wide, f"--lora=a={tuned}")
    assert "a model that generates" in refusal(embedder, f"--lora=a={tuned}")
    assert "NAME=PATH" in refusal(chat, f"--lora={tuned}")
    assert "of its own" in refusal(chat, embedder, "--served-model-name=a")
    assert "neither a folder" in refusal(chat, "./no/such/folder")


def test_a_batch_of_embeddings(app, tmp_path):
    body = {"input": ["One.", "Two."]}
    (tmp_path / "in").write_text(
        json.dumps({"custom_id": "a", "url": "/v1/embeddings", "body": body})
    )
    subprocess.check_call(
        [*COMMAND, "batch", app.folders["embedder"], "-i", "in", "-o", "out"], cwd=tmp_path
    )
    got = json.loads((tmp_path / "out").read_text())["response"]["body"]
    assert got["data"] == post(app, "/v1/embeddings", **body)["data"]


def test_the_retrieval_example():
    script = Path(__file__).parents[2] / "examples" / "retrieval.py"
    with serving(SMOL, MINILM, MARCO) as (address, _):
        cards = httpx2.get(f"{address}/v1/models").json()["data"]
        assert [card["loaded"] for card in cards] == [False] * 3
        environment = os.environ | {"OPENAI_BASE_URL": f"{address}/v1"}
        command = [sys.executable, script, "Where is the spare key?"]
        note, answer = subprocess.check_output(command, env=environment, text=True).split("\n", 1)
        assert "flowerpot" in note
        assert "flower" in answer
        assert [card["loaded"] for card in httpx2.get(f"{address}/v1/models").json()["data"]] == [
            True
        ] * 3


def test_the_least_recently_used_leaves_and_a_failed_load_is_tried_again(tmp_path):
    def loaded_after(name):
        status = http.post("/v1/completions", json={"model": name, "prompt": "Hi"}).status_code
        return status, [one["id"] for one in http.get("/v1/models").json()["data"] if one["loaded"]]

    folders = [str(save_tiny(tmp_path / name)) for name in "abc"]
    flags = [f"--served-model-name={name}" for name in "abc"]
    with serving(*folders, *flags, "--memory=1.3MB", "--kv-cache-tokens=256") as (address, _):
        http = httpx2.Client(base_url=address, timeout=60)
        assert [loaded_after(name)[1] for name in "abac"] == [
            ["a"],
            ["a", "b"],
            ["a", "b"],
            ["a", "c"],
        ]
        shutil.move(tmp_path / "b" / "model.safetensors", tmp_path)
        assert loaded_after("b") == (503, ["a", "c"])  # Nothing leaves for damaged weights.
        shutil.move(tmp_path / "model.safetensors", tmp_path / "b")
        assert loaded_after("b") == (200, ["b", "c"])
        assert re.search(
            r'generation_tokens_total{model_name="a"} [1-9]', http.get("/metrics").text
        )
        (tmp_path / "a" / "tokenizer.json").write_text("{")  # This shows only as it loads.
        assert loaded_after("a") == (503, ["b"])
        assert [loaded_after(name) for name in "ca"] == [(200, ["b", "c"]), (503, ["b", "c"])]


def test_a_wait_for_a_busy_model(tmp_path):
    """It blocks no model that fits, and ends with its client or with the server."""

    def ask(name, timeout=60):
        return http.post("/v1/completions", json={"model": name, "prompt": "Hi"}, timeout=timeout)

    shape = {"intermediate_size": 20_000, "max_position_embeddings": 2**16}
    models = [str(save_tiny(tmp_path / name, **shape)) for name in "ab"]
    flags = [f"--served-model-name={name}" for name in "abe"]
    flags += ["--memory=70MB", "--kv-cache-tokens=65536", "--drain-timeout=1", "--speculative=off"]
    endless = {
        "model": "a",
        "prompt": "Hi",
        "max_tokens": 60_000,
        "ignore_eos": True,
        "stream": True,
    }
    with serving(*models, str(save_encoder(tmp_path / "e")), *flags) as (address, process):
        http = httpx2.Client(base_url=address, timeout=60)
        with http.stream("POST", "/v1/completions", json=endless), ThreadPoolExecutor(1) as pool:
            with pytest.raises(httpx2.ReadTimeout):
                ask("b", 0.3)
            assert ask("a").status_code == 200
            waiting = pool.submit(ask, "b")
            with pytest.raises(httpx2.ReadTimeout):
                while True:  # Until that request has arrived.
                    ask("a", 1)
            assert http.post("/v1/embeddings", json={"input": "Hi"}).status_code == 200
            process.terminate()
            assert waiting.result().status_code == 503


def swap_under_load(models, memory, swaps):
    """Resident memory after each swap. Every reply must be that model's first."""

    def ask(name, kind):
        schema = {"structured_outputs": {"regex": "[a-z ]{30}"}} if kind else {}
        body = {"model": name, "prompt": "Once", "max_tokens": 12, "seed": 1} | schema
        reply = httpx2.post(f"{address}/v1/completions", json=body, timeout=300)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["text"]

    def client(number):
        name, kind = models[number % 2], number // 2 % 2
        first = ask(name, kind)
        while (left := sum("has left" in line for line in process.log)) < swaps:
            assert ask(name, kind) == first
            if name == models[0]:  # By its last client's reply, it may have left already.
                sizes.setdefault(left, []).append(psutil.Process(process.pid).memory_info().rss)
        return first

    sizes = {}
    with (
        serving(*models, f"--memory={memory}") as (address, process),
        ThreadPoolExecutor(8) as pool,
    ):
        texts = list(pool.map(client, range(8)))
    assert texts[:4] == texts[4:]
    assert texts[0] != texts[1]
    return list(map(max, sizes.values()))


@pytest.mark.slow
def test_fifty_swaps_lose_no_request_and_leak_no_memory(tmp_path):
    shapes = {"a": {"intermediate_size": 20_000}, "b": {"intermediate_size": 20_016}}
    models = [str(save_tiny(tmp_path / name, **shape)) for name, shape in shapes.items()]
    # Peaks, since a reading between two models is 40 MB lower.
    sizes = np.maximum.accumulate(swap_under_load(models, "25MB", 50))
    assert np.median(sizes[-5:]) - np.median(sizes[5:10]) < 17e6  # One model's weights.


@pytest.mark.slow
def test_fifty_swaps_of_real_models():
    sizes = swap_under_load([SMOL, "HuggingFaceTB/SmolLM2-360M-Instruct"], "900MB", 50)
    print([size // 10**6 for size in sizes])
    assert max(sizes[-8:]) - max(sizes[4:12]) < 15e6
