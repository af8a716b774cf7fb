"""What `make test-lowest` runs: a use of each dependency, at the lowest version that we declare.

transformers needs higher versions, so this imports none of the other tests' helpers.
"""

import contextlib
import importlib
import io
import json
import re
import subprocess
import sys
import time

import httpx2
import pydantic
import pytest
from PIL import Image

from tokenmill import LLM, SamplingParams, StructuredOutputsParams
from tokenmill.multimodal.decode import open_image, upright_rgb
from tokenmill.weights.vocabulary.sentencepiece import _fields

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = sys.executable, "-m", "tokenmill"
SECRET = "--cluster-secret=secret"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0}


class Answer(pydantic.BaseModel, extra="forbid"):
    yes: bool


@contextlib.contextmanager
def started(log, *arguments):
    """Gives the first URL that it logs."""
    with (
        log.open("w") as file,
        subprocess.Popen([*COMMAND, *arguments], stderr=file) as run,
    ):
        try:
            while not (url := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
                assert run.poll() is None, log.read_text()
                time.sleep(0.05)
            yield url[0]
        finally:
            run.terminate()
    assert "Traceback" not in log.read_text(), log.read_text()


def wait_for_worker(url):
    for _ in range(600):
        if re.search("^tokenmill:worker_up.* 1.0", httpx2.get(f"{url}/metrics").text, re.M):
            return
        time.sleep(0.1)
    pytest.fail("its worker never came up")


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with started(tmp_path_factory.mktemp("log") / "log", "serve", MODEL, "--port=0", SECRET) as url:
        yield url


@pytest.fixture(scope="module", params=["server", "router"])
def http(request, worker, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        url = worker
        if request.param == "router":
            log, flags = tmp_path_factory.mktemp("log") / "log", ("--port=0", f"--worker={worker}")
            wait_for_worker(url := stack.enter_context(started(log, "route", SECRET, *flags)))
        yield stack.enter_context(httpx2.Client(base_url=url, timeout=120))


def test_a_stream_has_the_whole_replys_text(http):
    whole = http.post("/v1/chat/completions", json=CHAT).json()["choices"][0]["message"]["content"]
    stream = http.post("/v1/chat/completions", json=CHAT | {"stream": True}).text
    deltas = [json.loads(one)["choices"][0]["delta"] for one in re.findall("data: ({.*)", stream)]
    assert whole and whole == "".join(one.get("content") or "" for one in deltas)
    assert http.post("/v1/messages", json=CHAT).json()["content"][0]["text"] == whole


def test_a_schema_holds(http):
    schema = {"name": "answer", "schema": Answer.model_json_schema(), "strict": True}
    body = {"max_tokens": 60, "response_format": {"type": "json_schema", "json_schema": schema}}
    [choice] = http.post("/v1/chat/completions", json=CHAT | body).json()["choices"]
    Answer.model_validate_json(choice["message"]["content"])


def test_a_response_is_stored(http):
    made = http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 4}).json()
    assert http.get(path := f"/v1/responses/{made['id']}").json() == made
    assert len(http.get(f"{path}/input_items?limit=1").json()["data"]) == 1


@pytest.mark.parametrize("body", [b"{", b"[]", b"\xff", b'{"model": 3}', b'{"messages": 3}'])
def test_a_malformed_body_gets_400(http, body):
    headers = {"content-type": "application/json"}
    assert http.post("/v1/chat/completions", content=body, headers=headers).status_code == 400


def test_the_routes_that_describe_it(http):
    assert http.get("/v1/models").json()["data"][0]["id"] == MODEL
    assert "/v1/messages" in http.get("/openapi.json").json()["paths"]
    assert "vllm:generation_tokens_total" in http.get("/metrics").text
    assert http.get("/nowhere").status_code == 404


def test_the_cluster_extra(worker, tmp_path):
    flags = "--port=0", "--metrics-port=0", f"--worker={worker}", SECRET
    with started(log := tmp_path / "log", "pick", *flags) as url:
        wait_for_worker(url)
        while "picking at" not in log.read_text():
            assert "Traceback" not in log.read_text()
            time.sleep(0.05)
    importlib.import_module("tokenmill.cluster.publisher")


def test_the_python_api():
    choice = StructuredOutputsParams(choice=["cat", "dog"])
    [result] = LLM(MODEL).chat(CHAT["messages"], SamplingParams(structured_outputs=choice))
    assert result.outputs[0].text in choice.choice


def test_a_protobuf_message_is_read():
    assert _fields(b"\x08\x05\x12\x02hi") == [(1, 5), (2, b"hi")]


def test_a_command_that_draws_tables():
    assert MODEL in subprocess.check_output([*COMMAND, "info", MODEL], text=True)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "AVIF"])
def test_a_picture_is_read(kind):
    Image.new("RGB", (9, 7), "white").save(file := io.BytesIO(), kind)
    assert upright_rgb(open_image(file.getvalue())).getpixel((8, 6)) == (255, 255, 255)
