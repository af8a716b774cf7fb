"""The ways to reach an engine. Each gives a `Complete`: streamed, greedy, with `ignore_eos`."""

import contextlib
import gc
import re
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

from tokenmill.bench.timing import Complete
from tokenmill.errors import RequestError, SetupError
from tokenmill.options import Options
from tokenmill.params import RequestOutputKind, SamplingParams

_DRAIN_SECONDS = 60
_FLAGS = (
    "threads",
    "device",
    "backend",
    "quantization",
    "dtype",
    "kv_cache_dtype",
    "load_format",
    "speculative",
    "disk_cache",
    "disk_cache_dir",
)


@contextlib.asynccontextmanager
async def at_url(url: str) -> AsyncIterator[Complete]:
    from tokenmill.protocols.client import Client

    async def complete(prompt: list[int], tokens: int) -> tuple[list[float], list[int]]:
        body = {
            "model": model,
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        times, output, counted = [time.perf_counter()], list[int](), None
        async for chunk in client.stream("/v1/completions", body):
            for choice in chunk.get("choices") or ():
                times.append(time.perf_counter())
                output += choice.get("token_ids") or ()
            counted = (chunk.get("usage") or {}).get("completion_tokens", counted)
        if counted != tokens:
            raise RequestError(
                f"{url} made {counted} tokens, not {tokens}; it must heed ignore_eos"
            )
        return times, output

    async with contextlib.aclosing(Client(url)) as client:
        model = await client.model()
        yield complete


@contextlib.asynccontextmanager
async def own_server(options: Options) -> AsyncIterator[Complete]:
    with serving(options) as url:
        async with at_url(url) as complete:
            yield complete


@contextlib.contextmanager
def serving(options: Options, *more: str) -> Iterator[str]:
    with launched("serve", *serve_arguments(options, *more)) as (url, _):
        yield url


@contextlib.contextmanager
def fleet(options: Options, own_flags: list[str], *shared_flags: str) -> Iterator[list[str]]:
    """A router's URL, and then those of its workers, which have a flag each and share the cores."""
    options = replace(options, threads=max((options.threads or 1) // len(own_flags), 1))
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(serving(options, *shared_flags, own)) for own in own_flags]
        with launched("route", *shared_flags, *(f"--worker={url}" for url in urls)) as (router, _):
            yield [router, *urls]


def serve_arguments(options: Options, *more: str) -> list[str]:
    given = {name: value for name in _FLAGS if (value := getattr(options, name)) is not None}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    return [*flags, *more, "--", options.model]


@contextlib.contextmanager
def launched(
    name: str, *arguments: str, log: Callable[[str], None] = lambda line: None
) -> Iterator[tuple[str, int]]:
    """Runs that command on a free loopback port, and gives the URL and the process's id."""
    command = [sys.executable, "-m", "tokenmill", name, "--port=0", *arguments]

    def read_on() -> None:  # Unread, its log would fill the pipe.
        for line in server.stderr or ():
            log(line)

    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
        ThreadPoolExecutor(1) as reader,
    ):
        try:
            line = ""
            for line in server.stderr or ():
                if url := re.search(r"http://127\.0\.0\.1:\d+", line):
                    reader.submit(read_on)
                    yield url[0], server.pid
                    return
            raise SetupError(line.strip().removeprefix("error: ") or "the server did not start")
        finally:
            server.terminate()
            try:
                server.wait(_DRAIN_SECONDS)
            except subprocess.TimeoutExpired:
                server.kill()


@contextlib.asynccontextmanager
async def in_process(options: Options) -> AsyncIterator[Complete]:
    from tokenmill.llm import AsyncLLM

    async def complete(prompt: list[int], tokens: int) -> tuple[list[float], list[int]]:
        params = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, output_kind=RequestOutputKind.DELTA
        )
        times, output = [time.perf_counter()], list[int]()
        async for result in llm.generate({"prompt_token_ids": prompt}, params):
            times.append(time.perf_counter())
            output += result.outputs[0].token_ids
        if len(output) != tokens:
            cause = result.outputs[0].finish_detail
            raise RequestError(f"the engine made {len(output)} tokens, not {tokens} ({cause})")
        return times, output

    llm = AsyncLLM(**asdict(options))
    gc.freeze()  # As the server does.
    try:
        yield complete
    finally:
        llm.shutdown()
        gc.unfreeze()
