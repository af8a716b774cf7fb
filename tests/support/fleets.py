"""Routers and workers as real processes, and requests for them."""

import asyncio
import contextlib
import itertools
import json
import os
import re
from unittest import mock

import httpx2

from support import ids, routing, serving
from support.app_fixture import metric, wait_for

WORDS = {"type": "array", "minItems": 24, "maxItems": 24, "items": {"enum": ["a", "big", "cat"]}}
SCHEMA = {
    "type": "object",
    "properties": {"words": WORDS, "note": {"type": "string", "maxLength": 40}},
    "required": ["words", "note"],
    "additionalProperties": False,
}
TOOL = {"name": "write", "parameters": SCHEMA, "strict": True}
THINKING = {"chat_template_kwargs": {"lead": "<think>\n"}, "thinking_token_budget": 20}
LONG = {"ignore_eos": True, "max_tokens": 120}
UNLIKE = "portable", None  # The plainest instruction set, and the best that runs here.
DUMMY = "--load-format=dummy", "--served-model-name=m", "--threads=1"


def requests(count, thinking=THINKING):
    """In every dialect, and with each kind of state."""
    for number in range(count):
        text = f"Write {number} words."
        chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 260}
        tools = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"}
        schema = {"type": "json_schema", "json_schema": {"name": "words", "schema": SCHEMA}}
        penalties = {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3}
        path, body = [
            ("/v1/chat/completions", chat | LONG | {"n": 3, "logprobs": True, "top_logprobs": 2}),
            ("/v1/chat/completions", chat | tools | thinking | {"n": 2}),
            ("/v1/chat/completions", chat | {"response_format": schema} | thinking),
            ("/v1/completions", {"prompt": [text, "Hi"], "echo": True, "logprobs": 1} | LONG),
            ("/v1/completions", {"prompt": text, "stop": "zzzz"} | LONG | penalties),
            (
                "/v1/messages",
                chat
                | thinking
                | {"tools": [TOOL | {"input_schema": SCHEMA}], "tool_choice": {"type": "any"}},
            ),
            (
                "/v1/responses",
                {"input": text, "max_output_tokens": 260, "tool_choice": "required"}
                | {"tools": [TOOL | {"type": "function"}]},
            ),
            ("/v1/chat/completions", chat | {"max_tokens": 40, "n": 2, "use_beam_search": True}),
        ][number % 8]
        sampling = {"temperature": 0} if number // 8 % 2 else {"temperature": 1, "seed": number}
        yield path, body | sampling | {"stream": True}


def lasting(value):
    """Without the ids, times and counts that differ between two runs on one server too."""
    if isinstance(value, dict):
        passing = "created", "created_at", "completed_at", "usage", "item_id", "sequence_number"
        return {name: lasting(one) for name, one in value.items() if name not in passing}
    if isinstance(value, list):
        return list(map(lasting, value))
    fresh = isinstance(value, str) and re.fullmatch(r"[a-z]+[-_][0-9a-f]{32,}", value)
    return "ID" if fresh else value


async def stream(http, path, body, seen):
    """Each choice's events, in order."""
    choices = {}
    async with http.stream("POST", path, json=body) as response:
        assert response.status_code == 200, await response.aread()
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                event = lasting(json.loads(line[6:]))
                assert not event.get("error"), event
                if event.get("type") not in ("ping", "response.in_progress"):
                    [choice] = event.get("choices") or [{"index": 0}]
                    choices.setdefault(choice["index"], []).append(event)
                    seen.append(event)
    return choices


def run_all(url, asked, disturb=None, after=8):
    """`disturb` is called once every stream but a beam search has had so many events."""

    async def main():
        seen = [[] for _ in asked]
        async with httpx2.AsyncClient(base_url=url, timeout=300) as http:
            runs = asyncio.gather(
                *(stream(http, *one, s) for one, s in zip(asked, seen, strict=True))
            )
            watched = [
                s for s, (_, body) in zip(seen, asked, strict=True) if "use_beam_search" not in body
            ]
            while disturb and not runs.done() and min(map(len, watched)) < after:
                await asyncio.sleep(0.002)
            if disturb:
                disturb()
            return await runs

    return asyncio.run(main())


@contextlib.contextmanager
def fleet(model, *each_flags, flags=(), isas=()):
    """Gives the router's URL and process, and the workers'. `isas` has each worker's own."""
    with contextlib.ExitStack() as stack:
        workers = []
        for some, isa in itertools.zip_longest(each_flags, isas):
            with mock.patch.dict(os.environ, {"TOKENMILL_ISA": isa} if isa else {}):
                workers.append(stack.enter_context(serving(model, *some)))
            assert not isa or f"{isa} on " in workers[-1][1].early_log
        url, router = stack.enter_context(routing([url for url, _ in workers], *flags))
        wait_for(lambda: metric(url, "tokenmill:worker_up") == len(workers))
        yield url, router, workers


LONGER = [
    (
        "/v1/completions",
        {"prompt": ids(20, n), "seed": n, "logprobs": 0, "stream": True}
        | LONG
        | {"max_tokens": 1000},
    )
    for n in range(4)
]
