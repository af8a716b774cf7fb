"""Every route of the OpenAPI schema, with fields drawn from it and with spoiled bodies."""

import ast
import functools
import json
import random
import re
from pathlib import Path
from urllib.parse import quote

import httpx2
import pytest
import tokenizers
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema
from support import serving
from support.fuzzing import junk, places, quick_and_long, spoiled_json
from support.pictures import picture, save_vlm, url
from support.poolers import save_encoder
from support.tool_samples import EDIT

import tokenmill

IMAGE, TEXT = url(picture((8, 8))), {"type": "text", "text": "Hi"}
FUNCTION = {"name": "edit", "description": "Edits.", "parameters": EDIT}
FORMAT = {"type": "json_schema", "name": "edit", "schema": EDIT}
SAMPLING = {"stop": ["x"], "logit_bias": {"5": 1}, "top_p": 0.9, "seed": 1, "stream": False}
CALL = {"id": "a", "type": "function", "function": {"name": "edit", "arguments": "{}"}}
CHAT = SAMPLING | {
    "messages": [
        {"role": "user", "content": [TEXT, {"type": "image_url", "image_url": {"url": IMAGE}}]},
        {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "Done"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "edit"}},
    "chat_template_kwargs": {"enable_thinking": True},
}
COMPLETION = SAMPLING | {"prompt": ["Hi", [5, 6]], "logprobs": 1, "echo": True, "n": 2}
COMPLETION |= {"response_format": {"type": "json_schema", "json_schema": FORMAT}}
INFILL = {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"text": "c"}], "n_indent": 1}
SOURCE = {"type": "base64", "media_type": "image/png", "data": IMAGE.partition(",")[2]}
USE = {"type": "tool_use", "id": "a", "name": "edit", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [TEXT], "is_error": True}
BASH = {"type": "bash_20250124", "name": "bash"}
MESSAGES = SAMPLING | {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": [TEXT, {"type": "image", "source": SOURCE}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, USE]},
        {
            "role": "user",
            "content": [RESULT, {"type": "search_result", "source": "a", "content": [TEXT]}],
        },
        {"role": "system", "content": [{"type": "tool_addition", "tool": {"definition": BASH}}]},
    ],
    "tools": [{"name": "edit", "input_schema": EDIT}],
    "tool_choice": {"type": "tool", "name": "edit"},
    "thinking": {"type": "enabled", "budget_tokens": 2},
    "output_config": {"effort": "low"},
}
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
    {"type": "function_call", "call_id": "a", "name": "edit", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "Done"},
    {"type": "shell_call", "call_id": "b", "action": {"commands": ["ls"]}},
    {"type": "shell_call_output", "call_id": "b", "output": []},
    {"type": "compaction", "encrypted_content": "a"},
    {"type": "configuration_update", "tools": {"add": [{"definition": {"type": "shell"}}]}},
]
CUSTOM = {"type": "custom", "name": "run", "format": {"syntax": "regex", "definition": "a+"}}
RESPONSE = SAMPLING | {
    "input": ITEMS,
    "tools": [
        {"type": "function"} | FUNCTION,
        {"type": "namespace", "name": "n", "tools": [CUSTOM]},
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "edit"}]},
    "text": {"format": FORMAT},
    "reasoning": {"effort": "low"},
    "metadata": {"a": "b"},
}
OLLAMA = {"options": {"seed": 1, "stop": ["x"]}, "think": True, "keep_alive": "1h", "stream": False}
# A sound body for each route that takes one, by the end of its path.
BODIES = {
    "api/chat": OLLAMA
    | {
        "messages": [
            {"role": "user", "content": "Hi", "images": [SOURCE["data"]]},
            {"role": "assistant", "thinking": "Hm", "tool_calls": [CALL]},
            {"role": "tool", "tool_name": "edit", "content": "Done"},
        ],
        "tools": CHAT["tools"],
    },
    "api/generate": OLLAMA | {"prompt": "Hi", "system": "Be brief", "context": [5], "format": EDIT},
    "api/(embed|embeddings|show)": {"input": "a", "prompt": "a", "name": ""},
    "chat/completions(/render)?|/tokenize": CHAT,
    "fim/completions": SAMPLING | {"prompt": "a", "suffix": "b"},
    "infill": SAMPLING | INFILL,
    "completions(/render)?": COMPLETION,
    "messages(/count_tokens)?": MESSAGES,
    "responses(/input_tokens)?": RESPONSE,
    "compact": RESPONSE
    | {"structured_outputs": {"choice": ["a"]}, "reasoning": {"effort": "none"}},
    "conversations.*": {"items": ITEMS, "metadata": {"a": "b"}},
    "generate": {
        "token_ids": [5, 6],
        "sampling_params": SAMPLING | {"structured_outputs": {"grammar": 'root ::= "a"+'}},
        "chat": {"messages": [], "reasoning_effort": "low"},
    },
    "detokenize": {"tokens": [5, 6]},
    "embeddings|pooling|classify": {"input": ["a", "b c"]},
    "embed": {"texts": ["a", "b c"], "truncate": "START", "embedding_types": ["float"]},
    "score": {"queries": "a", "documents": ["b", "c"]},
    "rerank": {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1},
}


@functools.cache
def words():
    """The names that the readers of requests look for."""
    root = Path(tokenmill.__file__).parent
    readers = "protocols/*.py", "text/content_parts.py", "text/tools.py", "schemas.py", "params.py"
    trees = (ast.parse(file.read_text()) for some in readers for file in root.glob(some))
    constants = (n.value for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant))
    return sorted({c for c in constants if isinstance(c, str) and re.fullmatch(r"[$\w]+", c)})


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    models = save_vlm(folder("vlm")), save_encoder(folder("embedder"))
    tokenizer = tokenizers.Tokenizer.from_file(file := str(models[0] / "tokenizer.json"))
    tokenizer.add_special_tokens(["[PREFIX]", "[SUFFIX]"])
    tokenizer.save(file)
    models += (save_encoder(folder("ranker"), head="ForSequenceClassification", num_labels=1),)
    flags = "--max-output-tokens=6", "--reasoning-parser=think", f"--state-dir={folder('state')}"
    with (
        serving(*models, *flags, "--threads=1") as (address, process),
        httpx2.Client(base_url=address, timeout=120, trust_env=False) as http,
    ):
        yield http
        assert "Traceback" not in "".join(process.log)


class Route:
    def __init__(self, http, method, path, operation, components):
        self.http, self.method, self.path, self.body = http, method.upper(), path, None
        parameters = operation.get("parameters", [])
        self.query = {one["name"]: one["schema"] for one in parameters if one["in"] == "query"}
        self.fields, self.components = self.query, {"components": components}
        if named := re.search(r"schemas/([\w-]+)", json.dumps(operation.get("requestBody"))):
            self.fields = components["schemas"][named[1]]["properties"]
            self.body = next(BODIES[end] for end in BODIES if re.search(f"({end})$", path))

    def ids(self):
        """Of things that exist."""
        if "/conversations/" in self.path:
            id = self.http.post("/v1/conversations", json={"items": ITEMS}).json()["id"]
            return {
                "id": id,
                "item": self.http.get(f"/v1/conversations/{id}/items").json()["last_id"],
            }
        if "/responses/" in self.path:
            return self.http.post("/v1/responses", json={"input": "Hi", "background": True}).json()
        return {"name": self.http.get("/v1/models").json()["first_id"]} if "{" in self.path else {}

    def send(self, body, query=None, ids=None):
        path = self.path.format_map(ids or self.ids())
        query = {name: ascii(value).strip("'") for name, value in (query or {}).items()}
        content, kind = json.dumps(body), {"content-type": "application/json"}
        reply = self.http.request(self.method, path, params=query, content=content, headers=kind)
        failed = '"server_error"' in reply.text.replace(content, "") and reply.is_success
        assert not (reply.is_server_error or failed), (
            self.method,
            path,
            query,
            content,
            reply.text,
        )
        return reply


@pytest.fixture(scope="module")
def routes(http):
    schema = http.get("/openapi.json").json()
    return [
        Route(http, method, path, operation, schema["components"])
        for path, methods in schema["paths"].items()
        for method, operation in methods.items()
    ]


def test_the_fuzzers_start_from_sound_requests(routes):
    assert len(routes) > 30
    for route in (one for one in routes if not one.path.startswith("/v1/audio/")):  # No JSON.
        assert (reply := route.send(route.body)).is_success, (route.path, reply.text)


@quick_and_long(40, 3000)
def test_fields_drawn_from_the_schema(routes, rounds):
    fields = [(route, name) for route in routes for name in route.fields if name != "model"]

    @functools.cache
    def values(route, name):
        schema = route.fields[name]
        return from_schema(schema | route.components if "$ref" in str(schema) else schema)

    @settings(
        max_examples=rounds,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.sampled_from(fields), st.data())
    def check(field, data):
        route, first = field
        names = [first, *data.draw(st.lists(st.sampled_from([*route.fields]), max_size=2))]
        drawn = {name: data.draw(values(route, name)) for name in names}
        route.send(route.body | drawn) if route.body else route.send(None, drawn)

    check()


@quick_and_long(3, 200)
def test_spoiled_requests(routes, rounds):
    for route in routes:
        for dice in (random.Random(f"{route.path} {round}") for round in range(rounds)):
            body, query, ids = route.body, {name: junk(dice, words()) for name in route.query}, None
            if body and dice.random() < 0.3:
                body = body | {dice.choice([*route.fields]): junk(dice, words())}
            elif body:
                body = spoiled_json(body | {"stream": dice.random() < 0.3}, dice, words())
            if dice.random() < 0.5:
                text = quote(str(junk(dice, words(), 0)), errors="surrogatepass")
                ids = route.ids() | {dice.choice(["id", "item", "name"]): text}
            route.send(body, dict(dice.sample([*query.items()], min(len(query), 1))), ids)


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/inference/v1/generate", "request_id"),
        ("/v1/completions/render", "stop"),
        ("/v1/completions/render", "cache_salt"),
    ],
)
def test_half_a_surrogate_pair_in_an_echoed_field(http, path, field):
    body = json.dumps({"prompt": "Hi", "token_ids": [5], field: "\ud800"})
    reply = http.post(path, content=body, headers={"content-type": "application/json"})
    assert "\ufffd" in reply.raise_for_status().text


@pytest.mark.slow
@pytest.mark.parametrize("value", ["\ud800", {"\ud800": "a"}, 10**30, float("nan")], ids=ascii)
def test_what_is_hard_to_write_back_in_every_slot(routes, value):
    for route in (route for route in routes if route.body):
        body = json.loads(json.dumps(dict.fromkeys(route.fields) | route.body))
        for holder, key in list(places(body)):
            holder[key], before = value, holder[key]
            route.send(body)
            holder[key] = before
