"""Streams replies to the terminal, from a model in this process or from a server."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

import typer

from tokenmill.errors import RequestError
from tokenmill.options import Options
from tokenmill.params import RequestOutputKind, SamplingParams

Messages = list[dict[str, str]]
# Pieces of reasoning and of the answer, with the number of tokens that they add.
Pieces = AsyncGenerator[tuple[str, str, int]]


def local(options: Options, sampling: dict[str, Any]) -> Callable[[str | Messages], Pieces]:
    from tokenmill.startup.loader import load
    from tokenmill.text.prompt import Prompt
    from tokenmill.text.template import Chat

    SamplingParams(**sampling)  # A bad flag need not wait for the model.
    service = load(options)
    values: dict[str, Any] = {"max_tokens": None} | service.defaults | sampling
    params = SamplingParams(**values, output_kind=RequestOutputKind.DELTA)

    async def answer(content: str | Messages) -> Pieces:
        prompt = Prompt(content) if isinstance(content, str) else Prompt(Chat(content), False)
        async for _, delta in service.stream_async([service.prepare(prompt, params)]):
            [choice] = delta.outputs
            if choice.finish_reason == "error":
                raise RequestError(str(choice.finish_detail))
            yield choice.reasoning, choice.text, len(choice.token_ids)

    return answer


def remote(url: str, model: str | None, sampling: dict[str, Any]) -> Callable[[Messages], Pieces]:
    from tokenmill.protocols.client import Client, first_model

    served = first_model(url)  # This also shows that the server is there.

    async def answer(messages: Messages) -> Pieces:
        body = {"model": model or served, "messages": messages} | sampling
        async with contextlib.aclosing(Client(url)) as client:
            async for chunk in client.stream("/v1/chat/completions", body):
                delta: dict[str, Any] = next(
                    (choice["delta"] for choice in chunk.get("choices") or ()), {}
                )
                reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
                tokens = (chunk.get("usage") or {}).get("completion_tokens", 0)
                yield reasoning, delta.get("content") or "", tokens

    return answer


def show(pieces: Pieces, shown: list[str] | None = None) -> None:
    """Prints a reply as it comes, then its speed. `shown` receives the pieces of text."""

    async def relay() -> None:
        start, first, tokens = time.perf_counter(), None, 0
        thinking = False
        async for reasoning, text, count in pieces:
            first, tokens = first or time.perf_counter(), tokens + count
            if reasoning or (thinking and text):
                typer.secho(reasoning + "\n\n" * bool(text), dim=True, nl=False, err=True)
                thinking = not text
            print(text, end="", flush=True)
            if shown is not None:
                shown.append(text)
        print(flush=True)
        if first and tokens > 1:
            speed = (tokens - 1) / (time.perf_counter() - first)
            summary = f"{tokens} tokens, {speed:.1f} tokens/s, the first in {first - start:.2f} s"
            typer.secho(summary, dim=True, err=True)

    asyncio.run(relay())


def converse(answer: Callable[[Messages], Pieces], system: str | None) -> None:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` its line editing)
    history = [{"role": "system", "content": system}] if system else []
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip() == "/clear":
            del history[bool(system) :]
        if line.strip() in ("", "/clear"):
            continue
        question, reply = {"role": "user", "content": line}, list[str]()
        try:
            show(answer([*history, question]), reply)
        except KeyboardInterrupt:
            print()
        except RequestError as error:
            typer.echo(f"error: {error} (/clear forgets the conversation)", err=True)
            continue
        history += question, {"role": "assistant", "content": "".join(reply)}
