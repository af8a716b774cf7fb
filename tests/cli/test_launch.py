"""`launch`, up to where it becomes the agent. `test_launch_agents.py` has the real ones."""

import socket
import tomllib
from types import SimpleNamespace

import pytest
from support.app_fixture import serve_scripted
from support.scripted_model import save_model

from tokenmill.cli import launch as module
from tokenmill.cli.agents import AGENTS, Endpoint
from tokenmill.cli.main import app
from tokenmill.errors import SetupError
from tokenmill.protocols.client import Client

KEY = "secret-key"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), context=30_000)
    with serve_scripted(folder, api_keys=[KEY], state_dir=tmp_path_factory.mktemp("state")) as one:
        yield one


@pytest.fixture
def launch(server, monkeypatch):
    """Gives the arguments and the environment with which the agent would start."""

    def run(name, *arguments):
        app(["launch", name, f"--url={server.http.base_url}", *arguments], standalone_mode=False)
        return started

    def execve(program, arguments, environment):
        started.arguments, started.environment = arguments[1:], environment

    started = SimpleNamespace()
    monkeypatch.setenv("TOKENMILL_API_KEY", f"{KEY} another")
    monkeypatch.setattr(module.shutil, "which", {"codex": "codex", "claude": "claude"}.get)
    monkeypatch.setattr(module.os, "execve", execve)
    monkeypatch.setattr(module.signal, "signal", lambda *_: None)
    return run


def test_the_agent_gets_the_model_the_key_and_the_other_arguments(launch):
    started = launch("codex", "exec", "-c", "a=1", "--json", "--", "--model", "Fix it")
    assert started.arguments[-6:] == ["exec", "-c", "a=1", "--json", "--model", "Fix it"]
    config = tomllib.loads("\n".join(one.partition("=")[2] for one in started.arguments[:-6]))
    assert (config["model"], config["model_context_window"]) == ("m", 30_000)
    assert started.environment[config["model_providers"]["tokenmill"]["env_key"]] == KEY


@pytest.mark.parametrize("name", AGENTS)
def test_the_key_is_on_no_command_line(name):
    assert KEY not in str(AGENTS[name].invocation(Endpoint("http://a", KEY, "m", 50_000)).arguments)


def test_any_name_stays_text():
    target = Endpoint("http://a", KEY, 'a "b" \\ \N{ROCKET}', 50_000)
    [model, *_], _ = AGENTS["codex"].invocation(target)
    assert tomllib.loads(model.removeprefix("--config=")) == {"model": target.model}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["aider"], "one of claude, codex, opencode"),
        (["opencode"], "npm install -g opencode-ai"),
        (["claude"], "Claude Code needs a context of 40,960 tokens, and m has 30,000"),
        (["codex", "--model=n"], "no chat model 'n'; it has m"),
    ],
)
def test_what_it_refuses(launch, arguments, words):
    with pytest.raises(SetupError, match=words):
        launch(*arguments)


def test_no_server_and_no_key(launch, monkeypatch):
    with socket.socket() as deaf, pytest.raises(SetupError, match="`tokenmill serve`"):
        deaf.bind(("127.0.0.1", 0))
        launch("codex", f"--url=http://127.0.0.1:{deaf.getsockname()[1]}")
    monkeypatch.delenv("TOKENMILL_API_KEY")
    with pytest.raises(SetupError, match=r"needs a key.*TOKENMILL_API_KEY"):
        launch("codex")


def test_the_context_is_that_of_the_loaded_model(launch, monkeypatch):
    async def before_loading(self):
        return [{"id": "m", "max_model_len": 99_000, "loaded": False}]

    monkeypatch.setattr(Client, "models", before_loading)
    assert "--config=model_context_window=30000" in launch("codex").arguments


def test_the_choice_among_several_models():
    def entry(id, context=32_768, **fields):
        return {"id": id, "task": "generate", "max_model_len": context} | fields

    def chosen(*entries):
        return module._choose([*others, *entries], AGENTS["codex"])["id"]

    others = [entry("e", task="embed"), entry("s", 8192, loaded=True)]
    assert chosen(entry("a", root="a"), entry("alias", root="a")) == "a"
    assert chosen(entry("a"), entry("b", loaded=True)) == "b"
    with pytest.raises(SetupError, match=r"--model: a, b$"):
        chosen(entry("a"), entry("b", None))
    with pytest.raises(SetupError, match="s has 8,192"):
        chosen()
