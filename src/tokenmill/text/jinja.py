"""Runs a chat template in Jinja's sandbox, with the helpers that transformers gives it.

The sandbox bounds neither time nor memory, so a template from a client runs in a process of its
own. This file is that process's program too, and so imports nothing of the package.
"""

import contextlib
import contextvars
import functools
import itertools
import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

Template = Callable[[dict[str, Any]], str]  # From its variables to its text.

# Of an isolated template, for all that one request renders.
MAX_CPU_SECONDS = 2
MAX_MEMORY = 512 << 20
MAX_CHARACTERS = 1 << 24

# Of any template, for all that one request renders. A step is a look-up or a call.
MAX_STEPS = 10_000_000  # Some look at every pair of messages, and take a million for 1,000.
_STEPS_A_CHECK = 10_000

_steps = contextvars.ContextVar[Iterator[None] | None]("steps", default=None)


@dataclass
class StoppedClock:
    time: datetime
    was_read: bool = False


_clock = contextvars.ContextVar[StoppedClock | None]("clock", default=None)


def now() -> datetime:
    """The time as templates see it."""
    if clock := _clock.get():
        clock.was_read = True
    return clock.time if clock else datetime.now()


@contextlib.contextmanager
def stopped_clock(time: datetime) -> Iterator[StoppedClock]:
    """Templates that render within it, in this process, give the prompt of that time."""
    token = _clock.set(clock := StoppedClock(time))
    try:
        yield clock
    finally:
        _clock.reset(token)


class TooManySteps(BaseException):
    """It passes the handlers that take a template's errors as its opinion of a chat."""


@contextlib.contextmanager
def counting_steps(check: Callable[[], None]) -> Iterator[None]:
    """Templates that render within it share `MAX_STEPS`, and call `check` now and then."""

    def strides() -> Iterator[Iterator[None]]:
        for _ in range(MAX_STEPS // _STEPS_A_CHECK):
            yield itertools.repeat(None, _STEPS_A_CHECK)
            check()
        raise TooManySteps(f"the chat template may take {MAX_STEPS:,} steps; send fewer messages")

    token = _steps.set(itertools.chain.from_iterable(strides()))
    try:
        yield
    finally:
        _steps.reset(token)


def _counted(method: Callable[..., Any]) -> Callable[..., Any]:
    def step(*arguments: Any, **named: Any) -> Any:
        if steps := _steps.get():
            next(steps)
        return method(*arguments, **named)

    return step


class _Sandbox(ImmutableSandboxedEnvironment):
    getattr = _counted(ImmutableSandboxedEnvironment.getattr)
    getitem = _counted(ImmutableSandboxedEnvironment.getitem)
    call = _counted(ImmutableSandboxedEnvironment.call)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_own_change = isinstance(obj, _OwnList) and attr in ("append", "pop")
        return is_own_change or super().is_safe_attribute(obj, attr, value)


class _OwnList(list[Any]):
    """A namespace's copy of a list. The template may change it, as some of Kimi's do."""


def _namespace(*items: Any, **named: Any) -> Namespace:
    own = {name: _OwnList(value) for name, value in named.items() if isinstance(value, list)}
    return Namespace(*items, **named | own)


def compile_template(source: str) -> Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["namespace"] = _namespace
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda layout: now().strftime(layout)
    try:
        return environment.from_string(source).render
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"it has an error on line {error.lineno} ({error.message})") from error


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text, for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return [_generation_mark(), *body, _generation_mark()]


def _generation_mark() -> jinja2.nodes.Node:
    return jinja2.nodes.Output([jinja2.nodes.Name("generation_mark", "load")])


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    value = list(value) if isinstance(value, Iterator) else value  # As `map` gives.
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@contextlib.contextmanager
def isolated_template(source: str) -> Iterator[Template]:
    """As `compile_template`, under the limits. Errors show only when it renders."""
    child = subprocess.Popen(
        [sys.executable, "-P", "-S", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},  # And none of our secrets.
        text=True,
    )

    def render(variables: dict[str, Any]) -> str:
        assert child.stdin and child.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([source, variables]), file=child.stdin, flush=True)
        if not (line := child.stdout.readline()):
            raise ValueError(
                f"it may take {MAX_CPU_SECONDS} CPU seconds and {MAX_MEMORY >> 20} MiB, "
                f"and write {MAX_CHARACTERS:,} characters"
            )
        text, problem = json.loads(line)
        if problem is not None:
            raise ValueError(problem)
        return str(text)

    try:
        yield render
    finally:
        child.kill()
        child.communicate()


def _serve() -> None:
    """Renders for `isolated_template`, a line at a time. Past a limit, the process ends."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    compiled, written = functools.cache(compile_template), 0
    for source, variables in map(json.loads, sys.stdin):
        try:
            text, problem = compiled(source)(variables), None
        except MemoryError:
            return
        except Exception as error:
            text, problem = "", str(error)[:300]
        if (written := written + len(text)) > MAX_CHARACTERS:
            return
        print(json.dumps([text, problem]), flush=True)


if __name__ == "__main__":
    _serve()
