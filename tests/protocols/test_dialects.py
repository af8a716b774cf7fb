"""One conversation in every dialect, whole requests of coding agents, and tokens in and out."""

import json

import anthropic
import httpx2
import openai
import pytest
import transformers
from support import SMOL, ids, serving
from support.app_fixture import THOUGHT, WEATHER, call
from support.patches import PATCH
from support.tool_samples import EDIT

from tokenmill import LLM, SamplingParams
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.prompt import assistant_mask
from tokenmill.text.template import Chat, ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.source import open_source

FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": WEATHER}
RULES = "".join(f"Rule {number}: read before you write.\n" for number in range(60))


@pytest.fixture(scope="module")
def url():
    with serving(SMOL, "--served-model-name=m") as (url, _):
        yield url


def post(url, path, **body):
    return httpx2.post(url + path, json=body, timeout=120).raise_for_status().json()


def test_one_conversation_gives_the_same_tokens_in_each_dialect(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    question, same = (
        {"role": "user", "content": "Weather in Oslo?"},
        {"model": "m", "extra_body": {"seed": 3, "temperature": 1, "min_tokens": 20}},
    )
    made = {"name": "weather", "arguments": '{"city":"Oslo"}'}
    chat = client.chat.completions.create(
        messages=[
            {"role": "system", "content": "Be brief."},
            question,
            {"role": "assistant", "content": "So.", "tool_calls": [{"id": "c", "function": made}]},
            {"role": "tool", "tool_call_id": "c", "content": "Sun"},
        ],
        tools=[{"type": "function", "function": FUNCTION}],
        max_tokens=20,
        **same,
    )
    response = client.responses.create(
        instructions="Be brief.",
        input=[
            question,
            {"role": "assistant", "content": "So."},
            {"type": "function_call", "call_id": "c", **made},
            {"type": "function_call_output", "call_id": "c", "output": "Sun"},
        ],
        tools=[{"type": "function", **FUNCTION}],
        max_output_tokens=20,
        **same,
    )
    used = {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Oslo"}}
    message = anthropic.Anthropic(base_url=url, api_key="none").messages.create(
        system="Be brief.",
        messages=[
            question,
            {"role": "assistant", "content": [{"type": "text", "text": "So."}, used]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Sun"}],
            },
        ],
        tools=[{"name": "weather", "description": "Tells it.", "input_schema": WEATHER}],
        max_tokens=20,
        **same,
    )
    assert chat.choices[0].message.content == response.output_text == message.content[0].text != ""
    read = chat.usage.prompt_tokens
    assert response.usage.input_tokens == read
    assert (
        response.usage.input_tokens_details.cached_tokens
        == message.usage.cache_read_input_tokens
        == (read - 1) // 16 * 16
    )


def last_event(scripted_app, path, body):
    lines = (
        scripted_app.http.post(path, json=body | {"stream": True})
        .raise_for_status()
        .text.splitlines()
    )
    events = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
    return next(e.get("response", e) for e in reversed(events) if e.get("response", e).get("usage"))


def test_a_turn_as_codex_sends_it(scripted_app):
    def says(role, *texts):
        return {
            "type": "message",
            "role": role,
            "content": [{"type": "input_text", "text": t} for t in texts],
        }

    patch = {"type": "grammar", "syntax": "lark", "definition": PATCH}
    body = {
        "model": "m",
        "instructions": RULES,
        "input": [
            says("developer", "<permissions>ask</permissions>"),
            says("user", "<cwd>/a</cwd>", "Fix it."),
        ],
        "tools": [
            {
                "type": "function",
                "name": "edit",
                "description": "Edits.",
                "strict": False,
                "parameters": EDIT,
            },
            {"type": "custom", "name": "apply_patch", "description": "Patches.", "format": patch},
            {
                "type": "namespace",
                "name": "mcp__sky__",
                "description": "",
                "tools": [{"type": "function", **FUNCTION}],
            },
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "0199",
        "text": {"verbosity": "low"},
        "client_metadata": {"x-codex-installation-id": "1"},
    }
    scripted_app.model.script = THOUGHT + call("apply_patch", input="*** Begin\n+a\n*** End")
    first = last_event(scripted_app, "/v1/responses", body)
    reasoning, made = (
        {k: v for k, v in item.items() if k not in ("id", "status")} for item in first["output"]
    )
    result = {"type": "custom_tool_call_output", "call_id": made["call_id"], "output": "Done"}
    body["input"] += reasoning | {"encrypted_content": None}, made, result
    cached = last_event(scripted_app, "/v1/responses", body)["usage"]["input_tokens_details"][
        "cached_tokens"
    ]
    assert cached >= 0.95 * first["usage"]["input_tokens"]


def test_a_turn_as_opencode_sends_it(scripted_app):
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "additionalProperties": False,
    }
    body = {
        "model": "m",
        "max_tokens": 32_000,
        "top_p": 1,
        "messages": [
            {"role": "system", "content": "You are a coding agent."},
            {"role": "system", "content": RULES},
            {
                "role": "user",
                "content": [{"type": "text", "text": "Fix it."}, {"type": "text", "text": "Plan."}],
            },
        ],
        "tools": [{"type": "function", "function": {"name": "edit", "parameters": EDIT | schema}}],
        "tool_choice": "auto",
        "stream_options": {"include_usage": True},
    }
    scripted_app.model.script = "Ok"
    first = last_event(scripted_app, "/v1/chat/completions", body)["usage"]
    made = {
        "id": "c",
        "type": "function",
        "function": {"name": "edit", "arguments": '{"text":"a"}'},
    }
    body["messages"] += [
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "c", "content": "Done"},
    ]
    second = last_event(scripted_app, "/v1/chat/completions", body)["usage"]
    assert second["prompt_tokens_details"]["cached_tokens"] >= 0.95 * first["prompt_tokens"]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("completions", {"prompt": "Tea is", "n": 2, "stop": "."}),
        (
            "chat/completions",
            {
                "messages": [{"role": "user", "content": "Hi"}],
                "response_format": {"type": "json_object"},
            },
        ),
        (
            "chat/completions",
            {
                "messages": [{"role": "user", "content": "Hi"}],
                "tools": [{"function": FUNCTION}],
                "tool_choice": "required",
            },
        ),
    ],
)
def test_render_then_generate_gives_the_same_tokens(url, route, fields):
    body = fields | {"seed": 1, "max_tokens": 30, "logprobs": True, "cache_salt": "s"}
    direct = post(url, f"/v1/{route}", return_token_ids=True, **body)
    rendered = post(url, f"/v1/{route}/render", **body)
    [request] = rendered if route == "completions" else [rendered]
    assert request["token_ids"] == (direct | direct["choices"][0])["prompt_token_ids"]
    reply = post(url, "/inference/v1/generate", **request)
    assert reply["request_id"] == request["request_id"]
    assert [c["token_ids"] for c in reply["choices"]] == [c["token_ids"] for c in direct["choices"]]
    choice = reply["choices"][0]
    assert [s["token"] for s in choice["logprobs"]["content"]] == [
        f"token_id:{id}" for id in choice["token_ids"]
    ]


def test_the_assistant_mask_is_that_of_transformers(url):
    source, roles = open_source("HuggingFaceTB/SmolLM3-3B"), ["user", "assistant"] * 2
    messages = [{"role": role, "content": f"naïve 🦜 {n}"} for n, role in enumerate(roles)]
    chat_format = ChatFormat(
        tokenizer := Tokenizer(source), ChatTemplate.find(source, tokenizer, None)
    )
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(source.folder)
    expected = theirs.apply_chat_template(
        messages, return_dict=True, return_assistant_tokens_mask=True
    )["assistant_masks"]
    assert assistant_mask(Chat(messages, False), chat_format, False) == expected
    assert sum(expected) > 8
    rendered = post(
        url, "/v1/chat/completions/render", messages=messages, return_assistant_tokens_mask=True
    )
    assert rendered["assistant_tokens_mask"] is None  # SmolLM2's template marks nothing.


def test_a_trace(tiny, tmp_path):
    prompts = [{"prompt_token_ids": ids(40, seed)} for seed in range(2)]
    params, options = (
        SamplingParams(max_tokens=30, ignore_eos=True, seed=0),
        {"kv_cache_tokens": 112, "max_num_batched_tokens": 32},
    )
    llm = LLM(tiny, trace=str(tmp_path / "trace.json"), **options)
    traced = llm.generate(prompts, params, use_tqdm=False)
    llm.shutdown()
    assert traced[1].outputs == LLM(tiny).generate(prompts, params, use_tqdm=False)[1].outputs
    events = [
        event for event in json.loads((tmp_path / "trace.json").read_text()) if event["tid"] == 1
    ]
    assert {event["name"] for event in events} == {
        "thread_name",
        "queued",
        "prefill",
        "decode",
        "preempted",
        "finished",
    }
    assert sum(event["args"]["tokens"] for event in events if event["name"] == "prefill") == 40
