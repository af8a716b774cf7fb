"""The real coding agents, through `launch`, against the scripted model.

`make test-agents` installs them, and runs this in a network namespace that has only loopback.
"""

import json
import os
import re
import shutil
import socket
import subprocess
from types import SimpleNamespace

import pytest
from support import COMMAND
from support.app_fixture import call, metric, serve_scripted
from support.scripted_model import save_model

from tokenmill.cli.agents import AGENTS

pytestmark = pytest.mark.slow

KEY = "key-for-agents"
NO_TELEMETRY = dict.fromkeys(
    [
        *("DO_NOT_TRACK", "DISABLE_TELEMETRY", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"),
        *("OPENCODE_DISABLE_AUTOUPDATE", "OPENCODE_DISABLE_MODELS_FETCH"),
    ],
    "1",
)
# The user's own config, which names another model and a port where nothing listens.
ELSEWHERE = "http://127.0.0.1:9"
CONFIGS = {
    ".claude/settings.json": json.dumps(
        {
            "model": "other",
            "env": {"ANTHROPIC_BASE_URL": ELSEWHERE, "ANTHROPIC_AUTH_TOKEN": "other"},
            "permissions": {"allow": ["Bash(cat:*)"], "defaultMode": "default"},
        }
    ),
    ".codex/config.toml": (
        f'model = "other"\nopenai_base_url = "{ELSEWHERE}"\nsandbox_mode = "danger-full-access"\n'
        "[analytics]\nenabled = false\n"
    ),
    ".config/opencode/opencode.json": json.dumps(
        {"$schema": "https://opencode.ai/config.json", "model": "other/other"}
    ),
}
# For each agent: the arguments of one task, and a call of its shell.
USES = {
    "claude": (["-p"], lambda line: call("Bash", command=line)),
    "codex": (["exec", "--skip-git-repo-check"], lambda line: call("exec_command", cmd=line)),
    "opencode": (["run"], lambda line: call("bash", command=line, description="Reads")),
}
ASKS_FOR_SUMMARY = re.compile(r"(create|write) a[\w ]* summary|<conversation>", re.IGNORECASE)


class Reader:
    """A script that reads numbered files in turn. It knows its place from the prompt alone."""

    def __init__(self, model, shell, files):
        self._model, self._shell, self._files = model, shell, files
        self.summaries = 0

    def __call__(self, said):
        prompt = self._model.prompt
        read = max(map(int, re.findall(r"seen-(\d+)", prompt)), default=0)
        if ASKS_FOR_SUMMARY.search(prompt.rpartition("<|im_start|>user")[2]):
            self.summaries += bool(read and not said)
            reply = f"<summary>seen-{read}</summary>"
        elif read < self._files:
            reply = self._shell(f"cat {read + 1}.txt")
        else:
            reply = f"Finished {read} files."
        return reply.removeprefix(said) if reply.startswith(said) else ""


@pytest.fixture(scope="module", params=AGENTS)
def served(request, tmp_path_factory):
    """An agent, and a server with the shortest context that `launch` takes for it."""
    if not shutil.which(name := request.param):
        pytest.skip(f"{name} is not on PATH")
    if [interface for _, interface in socket.if_nameindex()] != ["lo"]:
        pytest.skip("an agent runs only where the network is loopback alone: make test-agents")
    context = AGENTS[name].min_context
    folder = save_model(tmp_path_factory.mktemp("model"), context=context)
    with serve_scripted(folder, api_keys=[KEY], state_dir=tmp_path_factory.mktemp("state")) as app:
        url = str(app.http.base_url)
        yield SimpleNamespace(name=name, context=context, model=app.model, url=url)


def launch(served, folder, *more):
    """What the agent prints for a task in this folder. Its config files must stay as they are."""
    home, arguments = folder.with_name(f"{folder.name}-home"), USES[served.name][0]
    for path, text in CONFIGS.items():
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_text(text)
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "TOKENMILL_API_KEY": KEY}
    done = subprocess.run(
        [*COMMAND, "launch", served.name, f"--url={served.url}", *arguments, *more, "Read them."],
        cwd=folder,
        env=environment | NO_TELEMETRY,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        timeout=120,
    )
    assert {path: (home / path).read_text() for path in CONFIGS} == CONFIGS
    return done.stdout


def reading(served, folder, texts):
    """Writes a file of each text, and has the model read them."""
    for number, text in enumerate(texts, 1):
        (folder / f"{number}.txt").write_text(f"seen-{number}\n{text}\nseen-{number}\n")
    served.model.script = Reader(served.model, USES[served.name][1], len(texts))
    return served.model.script


def refusals(served):
    return metric(served.url, "tokenmill:http_requests_total", {"x-api-key": KEY}, status="400")


def test_a_tool_round_trip(served, tmp_path):
    reader = reading(served, tmp_path, ["The tide is high."])
    assert "Finished 1 files." in launch(served, tmp_path)
    assert "The tide is high." in served.model.prompt
    assert reader.summaries == 0


def test_it_compacts_before_the_context_is_full(served, tmp_path):
    text = "The tide is high in the harbour today.\n" * (served.context // 200)  # A twentieth.
    reader, before = reading(served, tmp_path, [text] * 15), refusals(served)
    assert "Finished 15 files." in launch(served, tmp_path)
    assert reader.summaries
    assert refusals(served) == before


def test_it_recovers_from_a_full_context(served, tmp_path):
    """Agents take a token to be four bytes. Here it is one, so they overrun the context."""
    line = "1 2 3 4 5 6 7 8 9 0\n"
    texts = [line * (served.context // 450), line * (served.context // 30), "Last."]
    reader, before = reading(served, tmp_path, texts), refusals(served)
    printed = launch(served, tmp_path)
    assert refusals(served) > before
    if served.name == "codex":  # It ends the turn with the error, and compacts before the next.
        assert "Finished" not in printed
        printed = launch(served, tmp_path, "resume", "--last")
    assert "Finished 3 files." in printed
    assert reader.summaries


@pytest.mark.parametrize("served", ["claude"], indirect=True)
def test_a_deferred_tool_follows_the_cached_prompt(served, tmp_path):
    prompts = {}

    def script(said):
        prompts[served.model.prompt] = None
        reply = call("ToolSearch", query="select:NotebookEdit") if len(prompts) == 1 else "Ok"
        return reply.removeprefix(said)

    served.model.script = script
    launch(served, tmp_path)
    first, second = prompts
    assert second.startswith(first)
    assert "notebook_path" in second.removeprefix(first)
