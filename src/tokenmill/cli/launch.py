"""`tokenmill launch`: finds the model and its context, and then becomes the agent."""

import contextlib
import os
import shutil
import signal
import sys
from typing import Annotated, Any

from typer import Argument, Context, Option

from tokenmill.cli import flags
from tokenmill.cli.agents import AGENTS, KEY_VARIABLE, Agent, Endpoint
from tokenmill.errors import RequestError, SetupError


def launch(
    context: Context,
    name: Annotated[str, Argument(metavar="AGENT", help="claude, codex or opencode.")],
    url: Annotated[str, Option(help="The server.")] = flags.DEFAULT_URL,
    model: Annotated[
        str | None, Option(help="Default: the only one that suits, or else the one that is loaded.")
    ] = None,
) -> None:
    """Run a coding agent against a server, without changing the agent's config files.

    Any other arguments, and all after --, go to the agent. The key is read from TOKENMILL_API_KEY.
    """
    import asyncio

    if not (agent := AGENTS.get(name)):
        raise SetupError(f"AGENT must be one of {', '.join(AGENTS)}, not {name!r}")
    if not (program := shutil.which(name)):
        raise SetupError(f"{name} is not on PATH; install it with `npm install -g {agent.package}`")
    target = asyncio.run(_find_target(agent, url, model))
    print(f"{agent.title} on {target.model}, with {target.context:,} tokens", file=sys.stderr)
    arguments, environment = agent.invocation(target)
    environment = os.environ | environment | {KEY_VARIABLE: target.key}
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and so would the agent.
    try:
        os.execve(program, [program, *arguments, *context.args], environment)
    except OSError as error:
        raise SetupError(f"cannot run {program}: {error.strerror}; install it again") from error


async def _find_target(agent: Agent, url: str, model: str | None) -> Endpoint:
    from tokenmill.protocols.client import Client

    async with contextlib.aclosing(Client(url)) as client:
        try:
            listed = await client.models()
        except SetupError as error:
            raise SetupError(f"{error}. Start one with `tokenmill serve`, or give --url") from error
        except RequestError as error:
            if error.code != "invalid_api_key":
                raise
            raise SetupError(f"{url} needs a key; put one of its own in {KEY_VARIABLE}") from error
        entry = _named(listed, model) if model else _choose(listed, agent)
        if _suits(entry, agent) and not entry.get("loaded"):
            print(f"loading {entry['id']}", file=sys.stderr)
            # A cache that is short of memory shortens the context, which shows only once it loads.
            entry = entry | {"max_model_len": await client.context(entry["id"])}
    if not _suits(entry, agent):
        raise _too_short([entry], agent)
    return Endpoint(client.url, client.key or "none", entry["id"], entry["max_model_len"])


def _suits(entry: dict[str, Any], agent: Agent) -> bool:
    """Whether its context is long enough, or is not known yet."""
    return bool((entry.get("max_model_len") or agent.min_context) >= agent.min_context)


def _generators(listed: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if found := [one for one in listed if one.get("task") in (None, "generate")]:
        return found
    raise SetupError("the server has no chat model; serve one that was trained on tools")


def _named(listed: list[dict[str, Any]], model: str) -> dict[str, Any]:
    entries = {one["id"]: one for one in _generators(listed)}
    if model not in entries:
        raise SetupError(f"the server has no chat model {model!r}; it has {', '.join(entries)}")
    return entries[model]


def _choose(listed: list[dict[str, Any]], agent: Agent) -> dict[str, Any]:
    """The only model that suits the agent, or else the only such one that is loaded."""
    by_root: dict[str, dict[str, Any]] = {}  # Aliases and adapters come after their model.
    for one in _generators(listed):
        by_root.setdefault(one.get("root") or one["id"], one)
    models = list(by_root.values())
    if not (suitable := [one for one in models if _suits(one, agent)]):
        raise _too_short(models, agent)
    for candidates in suitable, [one for one in suitable if one.get("loaded")]:
        if len(candidates) == 1:
            return candidates[0]
    raise SetupError(f"choose a model with --model: {', '.join(one['id'] for one in suitable)}")


def _too_short(entries: list[dict[str, Any]], agent: Agent) -> SetupError:
    contexts = ", ".join(f"{one['id']} has {one['max_model_len']:,}" for one in entries)
    return SetupError(
        f"{agent.title} needs a context of {agent.min_context:,} tokens, and {contexts}; serve a "
        "model with a longer one, or raise serve's --max-model-len, --kv-cache-tokens or --memory"
    )
