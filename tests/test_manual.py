"""The manual's code runs, and its lists and links are true."""

import importlib
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from support import SMOL, save_tiny, serving
from support.families import CASES
from support.logprobs import excess

import tokenmill
from tokenmill import LLM, SamplingParams, SetupError
from tokenmill.cli.main import app
from tokenmill.compat.arguments import read_options
from tokenmill.models import ARCHITECTURES

ROOT = Path(__file__).parents[1]
MOVING = (ROOT / "docs/from-vllm.md").read_text()


def section(title):
    return MOVING.split(f"## {title}\n")[1].split("\n## ")[0]


def rows(text):
    return re.findall(r"^\| (.*?) \| (.*) \|$", text, re.MULTILINE)


def test_the_worked_example_of_a_new_model(monkeypatch, tmp_path):
    page, names = (ROOT / "docs/adding-a-model.md").read_text(), {}
    module, listed, cases = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(module, names)
    names["_lazy"] = lambda name: names[name.partition(":")[2]]  # It has no file here.
    monkeypatch.setitem(ARCHITECTURES, *eval(listed, names).popitem())
    case, settings = eval(cases).popitem()
    monkeypatch.setitem(CASES, case, settings)
    assert excess(case, folder := save_tiny(tmp_path, **settings), folder) <= 1


def test_vllms_flags(parsed):
    def lines(text):
        found = re.findall(r"`(-.*?)`", text)
        assert found
        return found

    _, same, translated, no_effect, refused = section("Flags of `serve`").split("### ")
    ours = {f for one in typer.main.get_command(app).commands["serve"].params for f in one.opts}
    assert set(lines(same)) <= ours
    for theirs, means in rows(translated)[2:]:
        assert parsed(f"m {lines(theirs)[0]}") == parsed(f"m {lines(means)[0]}")
    for line in lines(no_effect):
        assert parsed(f"m {line}") == parsed("m")
    theirs, instead = map("".join, zip(*rows(refused)[2:], strict=True))
    assert set(lines(instead)) <= ours
    for line in lines(theirs):
        with pytest.raises(SetupError, match="is not supported: "):
            parsed(f"m {line}")


def test_the_config_file(parsed, tmp_path):
    [text] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/cli.md").read_text(), re.DOTALL)
    (tmp_path / "serve.yaml").write_text(text)
    assert parsed(f"--config {tmp_path}/serve.yaml").options.max_model_len == 4096


def test_vllms_python_names():
    def made(text):
        return eval(text, {"LLM": Stand, "SamplingParams": SamplingParams})

    class Stand(LLM):
        def __init__(self, **arguments):
            read_options("model", arguments)

    assert set(re.findall(r"`([A-Z]\w+)`", section("Python"))) <= set(tokenmill.__all__)
    assert all(map(importlib.import_module, re.findall(r"`(tokenmill[\w.]*)`", section("Python"))))
    for theirs, instead in rows(section("Python")):
        for code in re.findall(r"`(.*?)`", theirs):
            with pytest.raises(
                (SetupError, TypeError, AttributeError), match=re.findall(r"\w+", code)[1]
            ):
                made(code)
        assert all(map(made, re.findall(r"`(\w+\(.*?\))`", instead)))


def test_vllms_routes(scripted_app):
    listed = {name: re.findall(r"`(.*?)`", paths) for name, paths in rows(section("Routes"))}
    for path in listed["served"] + listed["absent"]:
        assert (scripted_app.http.get(path).status_code == 404) == (path in listed["absent"]), path
    metrics = scripted_app.http.get("/metrics").text
    assert not any(name in metrics for name in re.findall(r"`(vllm:\w+)`", section("Metrics")))


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/adding-a-model.md"])
def test_the_files_that_a_page_names_exist(page):
    named = set(re.findall(r"`((?:\w+/)+(?:\w+\.\w+)?)`", (ROOT / page).read_text()))
    folders = ROOT, ROOT / "src/tokenmill", ROOT / "src/tokenmill/backends/torch"
    missing = {name for name in named if not any((one / name).exists() for one in folders)}
    assert len(named) > 10 and missing <= {"models/starcoder2.py"}


@pytest.mark.parametrize(
    ("name", "expected"), [("offline", "The same alone: True"), ("structured", "kind='dog' age=7")]
)
def test_an_example_in_python(name, expected, smol, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, SMOL])
    monkeypatch.setattr(tokenmill, "LLM", {SMOL: smol}.get)  # It is loaded already.
    runpy.run_path(ROOT / "examples" / f"{name}.py")
    assert expected in capsys.readouterr().out


@pytest.mark.slow
def test_the_tools_example():
    with serving("HuggingFaceTB/SmolLM3-3B") as (url, _):
        command = [sys.executable, ROOT / "examples/tools.py", "How warm is it in Oslo?"]
        environment = os.environ | {"OPENAI_BASE_URL": f"{url}/v1"}
        result, answer = subprocess.check_output(command, env=environment, text=True).split("\n", 1)
    assert result == "Oslo: 4 degrees Celsius"
    assert "4" in answer


@pytest.mark.slow
def test_the_check_of_a_wheel():
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run([sys.executable, ROOT / "tests/check_install.py"], env=environment, check=True)
