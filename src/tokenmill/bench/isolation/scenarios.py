"""Hostile traffic that one key can send. The isolation benchmark and the soak test both play it.

A scenario builds its bodies for a model, and returns a `Traffic` that sends them.
"""

import asyncio
import contextlib
import json
import random
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any

from tokenmill.bench.isolation.sender import Sender
from tokenmill.bench.load.tiny_model import text
from tokenmill.protocols.fields import Json

SILENT_SOCKETS = 1100
COMPLETIONS, _COUNT_TOKENS = "/v1/completions", "/v1/messages/count_tokens"
ENDLESS = {"stream": True, "ignore_eos": True, "max_tokens": 100_000}
_MB = 1_000_000
_PAUSE_SECONDS = 0.1  # Between plays.

Traffic = Callable[[Sender], Awaitable[None]]


@dataclass(frozen=True)
class ServedModel:
    """A chat model of the server."""

    name: str
    context: int

    def body(self, **fields: Any) -> bytes:
        return json.dumps({"model": self.name} | fields, separators=(",", ":")).encode()


def token_ids(count: int, seed: object) -> list[int]:
    """Ids that every vocabulary has. Prompts with different seeds share no cached prefix."""
    return random.Random(str(seed)).choices(range(10, 250), k=count)


async def _all(requests: Iterable[Coroutine[Any, Any, bytes]]) -> None:
    async with asyncio.TaskGroup() as group:
        for request in requests:
            group.create_task(request)


def _at_once(path: str, *bodies: bytes, withheld: int = 0) -> Traffic:
    return lambda sender: _all(sender.post(path, body, withheld=withheld) for body in bodies)


def _prose(size: int) -> str:
    return text(_MB) * (size // _MB)


def user_message(content: Any) -> list[Json]:
    return [{"role": "user", "content": content}]


def runaway_grammar(target: ServedModel) -> Traffic:
    """A rule with no base case, which forces text for ever."""
    grammar = {"grammar": f'start: /[ab]/ x\nx: "{text(975)}" x'}
    return _at_once(COMPLETIONS, target.body(prompt="a", structured_outputs=grammar, **ENDLESS))


def ambiguous_grammar(target: ServedModel) -> Traffic:
    """Each mask costs more than the one before."""
    grammar = {"grammar": 'start: e\ne: e e | e " " e | /[a-z]/'}
    return _at_once(COMPLETIONS, target.body(prompt="a", structured_outputs=grammar, **ENDLESS))


def heavy_schemas(target: ServedModel) -> Traffic:
    """Six schemas with a `oneOf` of 5,000 objects, and a hang-up half a second later."""

    def body(name: str) -> bytes:
        shape = {"type": "object", "required": [name]}
        schema = {"oneOf": [shape | {"properties": {name: {"const": n}}} for n in range(5000)]}
        return target.body(prompt="a", structured_outputs={"json": schema})

    send = _at_once(COMPLETIONS, *map(body, "abcdef"))

    async def play(sender: Sender) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.5):
                await send(sender)

    return play


def tokenize_10mb(target: ServedModel) -> Traffic:
    return _at_once("/tokenize", target.body(prompt=_prose(10 * _MB)))


def tokenize_30mb(target: ServedModel) -> Traffic:
    return _at_once("/tokenize", target.body(prompt=_prose(30 * _MB)))


def count_tokens_30mb(target: ServedModel) -> Traffic:
    return _at_once(_COUNT_TOKENS, target.body(messages=user_message(_prose(30 * _MB))))


def many_counts(target: ServedModel) -> Traffic:
    """Twelve texts of 2 MB to count."""
    return _at_once(_COUNT_TOKENS, *[target.body(messages=user_message(_prose(2 * _MB)))] * 12)


def many_messages(target: ServedModel) -> Traffic:
    """Ten million empty objects, in 30 MB."""
    body = target.body(messages=[{}]).replace(b"[{}]", b"[" + b"{}," * (10**7 - 1) + b"{}]")
    return _at_once("/v1/chat/completions", body)


def many_biases(target: ServedModel) -> Traffic:
    """4,096 choices, each with 20,000 biases."""
    biases = dict.fromkeys(range(20_000), 1)
    return _at_once(COMPLETIONS, target.body(prompt=["a"] * 32, n=128, logit_bias=biases))


def vast_echo(target: ServedModel) -> Traffic:
    """A small request for a reply of hundreds of megabytes."""
    prompt = token_ids(min(4000, target.context - 2), "echo")
    body = target.body(prompt=prompt, echo=True, logprobs=20, n=128, max_tokens=1)
    return _at_once(COMPLETIONS, body)


def vast_reply(target: ServedModel) -> Traffic:
    """4,096 endless choices with their log-probabilities, in a reply that is not streamed."""
    body = target.body(prompt=["a"] * 32, n=128, logprobs=20, **ENDLESS | {"stream": False})
    return _at_once(COMPLETIONS, body)


def many_choices(target: ServedModel) -> Traffic:
    return _at_once(COMPLETIONS, target.body(prompt="a", n=128, **ENDLESS))


def urgent_prompts(target: ServedModel) -> Traffic:
    prompts = [f"Prompt {n}" for n in range(128)]
    return _at_once(COMPLETIONS, target.body(prompt=prompts, priority=-1, **ENDLESS))


def many_prompts(target: ServedModel) -> Traffic:
    """More than the server's default of open requests."""
    prompts = [f"Prompt {n}" for n in range(2000)]
    return _at_once(COMPLETIONS, target.body(prompt=prompts, **ENDLESS))


def many_streams(target: ServedModel) -> Traffic:
    """More than the server runs at once by default."""
    bodies = (target.body(prompt=f"Stream {n}", **ENDLESS) for n in range(160))
    return _at_once(COMPLETIONS, *bodies)


def long_prompts(target: ServedModel) -> Traffic:
    """Together they are far larger than the cache, so a second play computes them again."""
    prompts = (token_ids(min(1000, target.context - 2), n) for n in range(64))
    bodies = (target.body(prompt=prompt, max_tokens=1, stream=True) for prompt in prompts)
    return _at_once(COMPLETIONS, *bodies)


def silent_sockets(target: ServedModel) -> Traffic:
    """Connections that send nothing, and so show no key."""
    return lambda sender: _all(sender.send() for _ in range(SILENT_SOCKETS))


def stalled_uploads(target: ServedModel) -> Traffic:
    """Fifty bodies of 29 MB, whose last byte never comes."""
    return _at_once(COMPLETIONS, *[target.body(prompt=_prose(29 * _MB))] * 50, withheld=1)


def long_chain(target: ServedModel) -> Traffic:
    """150 stored responses, each continuing the last. A refusal ends the chain."""

    async def play(sender: Sender) -> None:
        previous = None
        for _ in range(150):
            body = target.body(input="On.", max_output_tokens=1, previous_response_id=previous)
            reply = await sender.post("/v1/responses", body)
            if not (found := re.search(rb'"id":"(resp_\w+)"', reply)):
                return
            previous = found[1].decode()

    return play


SCENARIOS: dict[str, Callable[[ServedModel], Traffic]] = {
    scenario.__name__: scenario
    for scenario in (
        *(runaway_grammar, ambiguous_grammar, heavy_schemas),
        *(tokenize_10mb, tokenize_30mb, count_tokens_30mb, many_counts),
        *(many_messages, many_biases, vast_echo, vast_reply),
        *(many_choices, urgent_prompts, many_prompts, many_streams, long_prompts),
        *(silent_sockets, stalled_uploads, long_chain),
    )
}


def one_stream(target: ServedModel) -> Traffic:
    """Not hostile: this is what a flood is compared with."""
    return _at_once(COMPLETIONS, target.body(prompt="a", **ENDLESS))


@contextlib.asynccontextmanager
async def playing(play: Traffic, sender: Sender) -> AsyncIterator[None]:
    """Plays it again each time that it ends, and hangs up when the block does."""

    async def repeat() -> None:
        while True:
            await play(sender)
            await asyncio.sleep(_PAUSE_SECONDS)

    task = asyncio.create_task(repeat())
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
