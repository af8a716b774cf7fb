"""What clients come for. An errand is a function of its dice, so it can be run again."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import httpx2

from tokenmill.bench.soak.client import Left, Visit
from tokenmill.bench.soak.random_requests import Dice
from tokenmill.protocols.fields import Json

Errand = Callable[[Visit, Dice], Awaitable[None]]
Names = Sequence[str]  # Of the models and adapters that can do it.

_CHAT = "/v1/chat/completions"


def _user(content: Any) -> list[Json]:
    return [{"role": "user", "content": content}]


def _choices(dice: Dice, models: Names) -> Json:
    """The fields that chat and completions share."""
    return dice.request(models) | {
        "max_tokens": dice.length(),
        "n": dice.choice([1, 1, 1, 2, 4]),
        "stop": dice.stops() if dice.chance(0.2) else None,
        "return_token_ids": True,
        "stream_options": {"include_usage": dice.chance(0.5)},
    }


def _history(dice: Dice) -> list[Json]:
    """Turns in any order, which every template must take. Clients can cut a character in half."""
    roles = dice.choices(["system", "developer", "user", "assistant"], k=dice.randint(1, 3))
    return [
        {"role": role, "content": dice.words(4) + dice.choice(["", "\ud83c"])} for role in roles
    ]


def _chat(dice: Dice, models: Names) -> Json:
    scores = {"logprobs": True, "top_logprobs": dice.choice([0, 3])} if dice.chance(0.6) else {}
    messages = _history(dice) * dice.chance(0.3) + _user(dice.prompt())
    return _choices(dice, models) | {"messages": messages} | scores


def _picture(dice: Dice) -> list[Json]:
    image = {"url": dice.image(), "detail": "low"}
    return _user([{"type": "image_url", "image_url": image}, {"type": "text", "text": "And this?"}])


async def completion(models: Names, visit: Visit, dice: Dice) -> None:
    body = _choices(dice, models) | {
        "prompt": [dice.prompt() for _ in range(dice.choice([1, 1, 3]))],
        "logprobs": dice.choice([None, 0, 2]),
        "echo": dice.chance(0.2),
        "ignore_eos": dice.chance(0.5),
    }
    await visit.generate("/v1/completions", body)


async def beams(models: Names, visit: Visit, dice: Dice) -> None:
    body = {"model": dice.choice(models), "prompt": dice.prompt(), "stream": dice.chance(0.3)}
    search = {"use_beam_search": True, "n": dice.randint(2, 4), "max_tokens": dice.randint(1, 24)}
    await visit.generate("/v1/completions", body | search | {"return_token_ids": True})


async def prediction(models: Names, visit: Visit, dice: Dice) -> None:
    """The second request is told the first one's reply, so that some drafts are right."""
    body = _choices(dice, models) | {"prompt": dice.prompt(), "logprobs": 0, "n": 1}
    reply = await visit.generate("/v1/completions", body | {"stream": False})
    await visit.generate("/v1/completions", body | {"prediction": reply["choices"][0]["text"]})


async def tokens(models: Names, visit: Visit, dice: Dice) -> None:
    body = _choices(dice, models) | {"prompt": dice.prompt(), "logprobs": 1}
    text = {"model": body["model"], "prompt": body["prompt"]}
    await visit.call("POST", "/detokenize", text | await visit.call("POST", "/tokenize", text))
    [rendered] = await visit.call("POST", "/v1/completions/render", body)
    await visit.generate("/inference/v1/generate", rendered)


async def chat(models: Names, visit: Visit, dice: Dice) -> None:
    await visit.generate(_CHAT, _chat(dice, models))


async def grammar(models: Names, visit: Visit, dice: Dice) -> None:
    await visit.generate(_CHAT, _chat(dice, models) | {"structured_outputs": dice.grammar()})


async def thinking(models: Names, visit: Visit, dice: Dice) -> None:
    budget = {"thinking_token_budget": dice.randint(0, 24), "reasoning_effort": "high"}
    answer = {"structured_outputs": dice.grammar()} if dice.chance(0.3) else {}
    await visit.generate(_CHAT, _chat(dice, models) | budget | answer)


async def tools(models: Names, visit: Visit, dice: Dice) -> None:
    tool = {"type": "function", "function": {"name": "grind", "parameters": dice.schema()}}
    body = _chat(dice, models) | {
        "messages": _user(dice.words(6)),
        "tools": [tool],
        "tool_choice": dice.choice(["auto", "required", tool]),
        "thinking_token_budget": 0,
    }
    await visit.generate(_CHAT, body)


async def image(models: Names, visit: Visit, dice: Dice) -> None:
    await visit.generate(_CHAT, _chat(dice, models) | {"messages": _picture(dice)})


async def message(models: Names, visit: Visit, dice: Dice) -> None:
    tool = {"name": "grind", "input_schema": dice.schema()}
    features: list[Json] = [
        {"system": dice.prompt()},
        {"stop_sequences": dice.stops()},
        {"thinking": {"type": "enabled", "budget_tokens": dice.randint(0, 24)}},
        {"thinking": {"type": "enabled", "budget_tokens": 8, "display": "omitted"}},
        {"tools": [tool], "tool_choice": {"type": "any"}},
        {"output_format": {"type": "json_schema", "schema": dice.schema()}},
    ]
    body = dice.request(models) | {"messages": _user(dice.words(12)), "max_tokens": dice.length()}
    body |= dice.choice(features)
    await visit.call("POST", "/v1/messages/count_tokens", body)
    await visit.generate("/v1/messages", body)


async def _respond(models: Names, visit: Visit, dice: Dice, **more: Any) -> str:
    body = dice.request(models) | {"input": dice.words(20), "max_output_tokens": dice.length()}
    reply = await visit.generate("/v1/responses", body | more)
    return str(reply.get("response", reply)["id"])


async def response(models: Names, visit: Visit, dice: Dice) -> None:
    first = await _respond(models, visit, dice, instructions=dice.prompt())
    tool = {"type": "function", "name": "grind", "parameters": dice.schema()}
    calls = {"tools": [tool], "tool_choice": "required"} if dice.chance(0.3) else {}
    second = await _respond(models, visit, dice, previous_response_id=first, **calls)
    await visit.call("DELETE", f"/v1/responses/{first}")
    await visit.call("GET", f"/v1/responses/{second}/input_items")


async def background(models: Names, visit: Visit, dice: Dice) -> None:
    path = f"/v1/responses/{await _respond(models, visit, dice, background=True)}"
    if dice.chance(0.3):
        await visit.call("POST", f"{path}/cancel")
        raise Left
    await visit.call("GET", f"{path}?stream=true")


async def conversation(models: Names, visit: Visit, dice: Dice) -> None:
    id = (await visit.call("POST", "/v1/conversations", {"items": _user(dice.prompt())}))["id"]
    for _ in range(2):
        await _respond(models, visit, dice, conversation=id)
    await visit.call("GET", f"/v1/conversations/{id}/items")
    await visit.call("DELETE", f"/v1/conversations/{id}")


async def embedding(models: Names, visit: Visit, dice: Dice) -> None:
    texts = [dice.prompt() for _ in range(dice.randint(1, 8))]
    model, cut = dice.choice(models), dice.choice(["START", "END"])
    routes: list[tuple[str, Json]] = [
        ("/v1/embeddings", {"input": texts, "truncate_prompt_tokens": -1}),
        ("/v1/embeddings", {"input": texts, "truncate": cut}),
        ("/v2/embed", {"texts": texts}),
        ("/v1/rerank", {"query": dice.words(4), "documents": texts}),
    ]
    path, body = dice.choice(routes)
    await visit.generate(path, body | {"model": model})


async def classification(models: Names, visit: Visit, dice: Dice) -> None:
    body = {"model": dice.choice(models), "input": dice.prompt(), "truncate_prompt_tokens": -1}
    await visit.generate("/classify", body)


async def chat_models(
    http: httpx2.AsyncClient, cards: list[Json], messages: list[Json] | None = None
) -> Names:
    """Those of the listed models that take these messages, or a greeting."""
    ask, body = partial(http.post, f"{_CHAT}/render"), {"messages": messages or _user("Hello")}
    names = (card["id"] for card in cards if card["task"] == "generate")
    return [name for name in names if not (await ask(json=body | {"model": name})).is_client_error]


async def offered(http: httpx2.AsyncClient) -> dict[str, Errand]:
    """The errands that this server's models can do."""
    cards = (await http.get("/v1/models")).json()["data"]

    def doing(task: str) -> Names:
        return [card["id"] for card in cards if card["task"] == task]

    chats = chat, grammar, thinking, tools, message, response, background, conversation
    groups = [
        (doing("generate"), (completion, beams, prediction, tokens)),
        (await chat_models(http, cards), chats),
        (await chat_models(http, cards, _picture(Dice(0))), (image,)),
        (doing("embed"), (embedding,)),
        (doing("classify"), (classification,)),
    ]
    return {one.__name__: partial(one, names) for names, some in groups if names for one in some}
