"""The soak test's scenarios. Each is a function of its random seed, so it can be run again."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import httpx2

from tokenmill.bench.isolation.scenarios import user_message
from tokenmill.bench.soak.client import ClientLeft, SoakClient
from tokenmill.bench.soak.random_requests import RandomRequests
from tokenmill.protocols.fields import Json

Scenario = Callable[[SoakClient, RandomRequests], Awaitable[None]]
Names = Sequence[str]  # Of the models and adapters that can do it.

_CHAT = "/v1/chat/completions"


def _choices(rng: RandomRequests, models: Names) -> Json:
    """The fields that chat and completions share."""
    return rng.request(models) | {
        "max_tokens": rng.length(),
        "n": rng.choice([1, 1, 1, 2, 4]),
        "stop": rng.stops() if rng.chance(0.2) else None,
        "return_token_ids": True,
        "stream_options": {"include_usage": rng.chance(0.5)},
    }


def _history(rng: RandomRequests) -> list[Json]:
    """Turns in any order, which every template must take. Clients can cut a character in half."""
    roles = rng.choices(["system", "developer", "user", "assistant"], k=rng.randint(1, 3))
    return [{"role": role, "content": rng.words(4) + rng.choice(["", "\ud83c"])} for role in roles]


def _chat(rng: RandomRequests, models: Names) -> Json:
    scores = {"logprobs": True, "top_logprobs": rng.choice([0, 3])} if rng.chance(0.6) else {}
    messages = _history(rng) * rng.chance(0.3) + user_message(rng.prompt())
    return _choices(rng, models) | {"messages": messages} | scores


def _image_message(rng: RandomRequests) -> list[Json]:
    image = {"url": rng.image(), "detail": "low"}
    return user_message(
        [{"type": "image_url", "image_url": image}, {"type": "text", "text": "And this?"}]
    )


async def completion(models: Names, client: SoakClient, rng: RandomRequests) -> None:
    body = _choices(rng, models) | {
        "prompt": [rng.prompt() for _ in range(rng.choice([1, 1, 3]))],
        "logprobs": rng.choice([None, 0, 2]),
        "echo": rng.chance(0.2),
        "ignore_eos": rng.chance(0.5),
    }
    await client.generate("/v1/completions", body)


async def beams(models: Names, client: SoakClient, rng: RandomRequests) -> None:
    body = {"model": rng.choice(models), "prompt": rng.prompt(), "stream": rng.chance(0.3)}
    search = {"use_beam_search": True, "n": rng.randint(2, 4), "max_tokens": rng.randint(1, 24)}
    await client.generate("/v1/completions", body | search | {"return_token_ids": True})


async def prediction(models: Names, client: SoakClient, rng: RandomRequests) -> None:
    """The second request is told the first one's reply, so that some drafts are right."""
    body = _choices(rng, models) | {"prompt": rng.prompt(), "logprobs": 0, "n": 1}
    reply = await client.generate("/v1/completions", body | {"stream": False})
    await client.generate("/v1/completions", body | {"prediction": reply["choices"][0]["text"]})


async def tokens(models: Names, client: SoakClient, rng: RandomRequests) -> None:
    body = _choices(rng, models) | {"prompt": rng.prompt(), "logprobs": 1}
    text = {"model": body["model"], "prompt": body["prompt"]}
    await client.call("POST", "/detokenize", text | await client.call("POST", "/tokenize", text))
    [rendered] = await client.call("POST", "/v1/completions/render", body)
    await client.generate("/inference/v1/generate", rendered)


async def chat(models: Names, client: SoakClient, rng: RandomRequests) -> None:
    await client.generate(_CHAT, _chat(rng, models))


async def grammar(models: Names, client: SoakClient, rng: RandomRequests) -> None:
    await client.generate(_CHAT, _chat(rng, models) | {"structured_outputs": rng.grammar()})


async def thinking(models: Names, client: SoakClient, rng: RandomRequests) -> None:
    budget = {"thinking_token_budget": rng.randint(0, 24), "reasoning_effort": "high"}
    answer = {"structured_outputs": rng.grammar()} if rng.chance(0.3) else {}
    await client.generate(_CHAT, _chat(rng, models) | budget | answer)


async def tools(models: Names, client: SoakClient, rng: RandomRequests) -> None:
    tool = {"type": "function", "function": {"name": "grind", "parameters": rng.schema()}}
    body = _chat(rng, models) | {
        "messages": user_message(rng.words(6)),
        "tools": [tool],
        "tool_choice": rng.choice(["auto", "required", tool]),
        "thinking_token_budget": 0,
    }
    await client.generate(_CHAT, body)


async def image(models: Names, client: SoakClient, rng: RandomRequests) -> None:
    await client.generate(_CHAT, _chat(rng, models) | {"messages": _image_message(rng)})


async def message(models: Names, client: SoakClient, rng: RandomRequests) -> None:
    tool = {"name": "grind", "input_schema": rng.schema()}
    features: list[Json] = [
        {"system": rng.prompt()},
        {"stop_sequences": rng.stops()},
        {"thinking": {"type": "enabled", "budget_tokens": rng.randint(0, 24)}},
        {"thinking": {"type": "enabled", "budget_tokens": 8, "display": "omitted"}},
        {"tools": [tool], "tool_choice": {"type": "any"}},
        {"output_format": {"type": "json_schema", "schema": rng.schema()}},
    ]
    body = rng.request(models) | {
        "messages": user_message(rng.words(12)),
        "max_tokens": rng.length(),
    }
    body |= rng.choice(features)
    await client.call("POST", "/v1/messages/count_tokens", body)
    await client.generate("/v1/messages", body)


async def _respond(models: Names, client: SoakClient, rng: RandomRequests, **more: Any) -> str:
    body = rng.request(models) | {"input": rng.words(20), "max_output_tokens": rng.length()}
    reply = await client.generate("/v1/responses", body | more)
    return str(reply.get("response", reply)["id"])


async def response(models: Names, client: SoakClient, rng: RandomRequests) -> None:
    first = await _respond(models, client, rng, instructions=rng.prompt())
    tool = {"type": "function", "name": "grind", "parameters": rng.schema()}
    calls = {"tools": [tool], "tool_choice": "required"} if rng.chance(0.3) else {}
    second = await _respond(models, client, rng, previous_response_id=first, **calls)
    await client.call("DELETE", f"/v1/responses/{first}")
    await client.call("GET", f"/v1/responses/{second}/input_items")


async def background(models: Names, client: SoakClient, rng: RandomRequests) -> None:
    path = f"/v1/responses/{await _respond(models, client, rng, background=True)}"
    if rng.chance(0.3):
        await client.call("POST", f"{path}/cancel")
        raise ClientLeft
    await client.call("GET", f"{path}?stream=true")


async def conversation(models: Names, client: SoakClient, rng: RandomRequests) -> None:
    created = await client.call("POST", "/v1/conversations", {"items": user_message(rng.prompt())})
    id = created["id"]
    for _ in range(2):
        await _respond(models, client, rng, conversation=id)
    await client.call("GET", f"/v1/conversations/{id}/items")
    await client.call("DELETE", f"/v1/conversations/{id}")


async def embedding(models: Names, client: SoakClient, rng: RandomRequests) -> None:
    texts = [rng.prompt() for _ in range(rng.randint(1, 8))]
    model, cut = rng.choice(models), rng.choice(["START", "END"])
    routes: list[tuple[str, Json]] = [
        ("/v1/embeddings", {"input": texts, "truncate_prompt_tokens": -1}),
        ("/v1/embeddings", {"input": texts, "truncate": cut}),
        ("/v2/embed", {"texts": texts}),
        ("/v1/rerank", {"query": rng.words(4), "documents": texts}),
    ]
    path, body = rng.choice(routes)
    await client.generate(path, body | {"model": model})


async def classification(models: Names, client: SoakClient, rng: RandomRequests) -> None:
    body = {"model": rng.choice(models), "input": rng.prompt(), "truncate_prompt_tokens": -1}
    await client.generate("/classify", body)


async def chat_models(
    http: httpx2.AsyncClient, listed: list[Json], messages: list[Json] | None = None
) -> Names:
    """Those of the listed models that take these messages, or a greeting."""
    ask = partial(http.post, f"{_CHAT}/render")
    body = {"messages": messages or user_message("Hello")}
    names = (model["id"] for model in listed if model["task"] == "generate")
    return [name for name in names if not (await ask(json=body | {"model": name})).is_client_error]


async def supported_scenarios(http: httpx2.AsyncClient) -> dict[str, Scenario]:
    """The scenarios that this server's models can do."""
    listed = (await http.get("/v1/models")).json()["data"]

    def doing(task: str) -> Names:
        return [model["id"] for model in listed if model["task"] == task]

    chats = chat, grammar, thinking, tools, message, response, background, conversation
    groups = [
        (doing("generate"), (completion, beams, prediction, tokens)),
        (await chat_models(http, listed), chats),
        (await chat_models(http, listed, _image_message(RandomRequests(0))), (image,)),
        (doing("embed"), (embedding,)),
        (doing("classify"), (classification,)),
    ]
    return {one.__name__: partial(one, names) for names, some in groups if names for one in some}
