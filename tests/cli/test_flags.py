"""Every command's flags agree with the one declaration of the engine's options."""

from dataclasses import fields

import httpx2
import pytest
import torch
import typer
from support import COMMAND, ids, refusal, serving, started
from support.hubs import hub_with

from tokenmill import LLM, SamplingParams, SetupError
from tokenmill.cli import flags
from tokenmill.cli.main import app
from tokenmill.compat.arguments import read_options
from tokenmill.options import SPECS, Options
from tokenmill.server.settings import Settings

COMMANDS = typer.main.get_command(app).commands
# These share an option's name, but are the command's own: a request's seed, and a list of drafters.
OWN = {("chat", "seed"), ("generate", "seed"), ("soak", "seed"), ("bench", "speculative")}
# A value other than the default, for each option that has no choices and is no switch or number.
SAMPLES = {"device": "cpu", "memory": "1GB", "disk_cache": "1GB", "gpu_memory_utilization": 0.5}
# Each command's other arguments, and the function that it gives its `Options` to.
RUNS = {
    "serve": (["m"], "tokenmill.server.run.serve"),
    "batch": (["m", "-i=in", "-o=out"], "tokenmill.cli.batch.run_batch"),
    "chat": (["m"], "tokenmill.cli.talk.local"),
    "generate": (["m", "Hi"], "tokenmill.cli.talk.local"),
    "bench": (["m"], "tokenmill.cli.bench_reports.report"),
    "info": (["m"], "tokenmill.cli.info.Options"),
}


def engine_flags(command):
    names = SPECS.keys() - {name for owner, name in OWN if owner == command}
    return {one.name: one for one in COMMANDS[command].params if one.name in names}


def test_every_field_is_declared_and_serve_takes_it():
    assert {one.name for one in fields(Options)} == {"model", *SPECS}
    assert SPECS.keys() - engine_flags("serve").keys() == {"jump_forward"}
    assert {one.name for one in fields(Settings)} - {"aliases"} == {
        *flags.SERVER_FLAGS,
        *flags.WORKER_FLAGS,
    }


@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_declares_an_option_for_itself(command):
    def described(flag):
        return flag.opts, flag.secondary_opts, flag.help, flag.default, flag.multiple

    for name, flag in engine_flags(command).items():
        assert flag.help.startswith(SPECS[name].help)
        assert described(flag) == described(engine_flags("serve")[name])


def unusual(name, flag):
    """An argument that gives the option another value than its default, and that value."""
    spec, default = SPECS[name], getattr(Options, name)
    if isinstance(default, bool):
        return (flag.secondary_opts if default else flag.opts)[0], not default
    if spec.choices:
        value = next(one for one in reversed(spec.choices) if one != default)
    else:
        value = SAMPLES.get(name, 17 if spec.bounds else "other")
    return f"{flag.opts[0]}={value}", [value] if flag.multiple else value


@pytest.mark.parametrize("command", RUNS)
def test_each_flag_reaches_its_option(command, monkeypatch):
    class Reached(Exception):
        pass

    def stop(options, *_, **named):
        raise Reached(Options(options, **named) if command == "info" else options)

    arguments, target = RUNS[command]
    monkeypatch.setattr(target, stop)
    chosen = {name: unusual(name, flag) for name, flag in engine_flags(command).items()}
    with pytest.raises(Reached) as reached:
        app([command, *arguments, *(text for text, _ in chosen.values())], standalone_mode=False)
    [options] = reached.value.args
    for name, (_, value) in chosen.items():
        assert getattr(options, name) == value != getattr(Options, name)


def test_dtype_has_vllms_spellings():
    given = None, "auto", "bfloat16", torch.bfloat16, "float16", "half", torch.half
    taken = [read_options("m", {"dtype": one}).dtype for one in given]
    assert taken == ["auto"] * 2 + ["bfloat16"] * 2 + ["float16"] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "float"}, "dtype=float is not supported.*use auto"),
        ({"dtype": torch.float32}, "dtype=float32 is not supported.*use auto"),
        ({"dtype": "int8"}, "dtype must be one of auto, bfloat16, float16"),
        ({"dtype": "half", "backend": "torch"}, "dtype=float16 runs only on the native backend"),
    ],
)
def test_a_dtype_that_cannot_be_honoured_is_refused(tiny, arguments, message):
    with pytest.raises(SetupError, match=message):
        LLM(tiny, **arguments)


def test_bench_needs_a_named_precision():
    with pytest.raises(SetupError, match="bench measures one precision"):
        app(["bench", "m", "--quantization=auto"], standalone_mode=False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--scenario=many_prompts", "standard benchmark takes no --scenario"),
        ("--workload=embed --lora=a", "embed benchmark takes no --lora"),
        ("--workload=split --runs=2", "split benchmark takes no --runs"),
        ("--workload=edit --in-process", "speculation benchmark takes no --in-process"),
        ("--accuracy --grammars", "accuracy benchmark takes no --grammars"),
        ("--grammars --workload=decode", "grammars benchmark takes no --workload"),
        ("--workload=image --workload=decode", "--workload image runs alone"),
    ],
)
def test_bench_refuses_a_flag_that_it_would_not_use(line, message):
    with pytest.raises(SetupError, match=message):
        app(["bench", "m", *line.split()], standalone_mode=False)


def test_serve_heeds_seed_max_logprobs_and_prefix_caching(tiny):
    def complete(**more):
        body = {"prompt": ids(64), "max_tokens": 8, "temperature": 1, "return_token_ids": True}
        return httpx2.post(f"{url}/v1/completions", json=body | more, timeout=60)

    llm, params = LLM(tiny, seed=7, threads=1), SamplingParams(max_tokens=8)
    results = llm.generate([{"prompt_token_ids": ids(64)}] * 2, params, use_tqdm=False)
    new = "--seed=7", "--max-logprobs=30", "--no-enable-prefix-caching"
    with serving(tiny, "--threads=1", *new) as (url, _):
        for result in results:
            reply = complete().json()
            assert reply["choices"][0]["token_ids"] == result.outputs[0].token_ids
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert [complete(logprobs=count).status_code for count in (30, 31)] == [200, 400]
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "logprobs": True}
        most, more = (
            httpx2.post(f"{url}/v1/chat/completions", json=chat | {"top_logprobs": count}).json()
            for count in (30, 31)
        )
        assert len(most["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 30
        assert more["error"]["param"] == "top_logprobs"


def test_serve_downloads_into_its_download_dir(tiny, tmp_path):
    with hub_with(tiny) as (hub, _):
        environment = "env", f"HF_ENDPOINT={hub}", f"HF_HOME={tmp_path}/home", "HF_HUB_OFFLINE=0"
        serve = "serve", "some/model", "--port=0", f"--download-dir={tmp_path}/chosen"
        with started([*environment, *COMMAND, *serve]):
            found = [path.relative_to(tmp_path) for path in tmp_path.rglob("*.safetensors")]
    assert [path.parts[0] for path in found] == ["chosen"]


@pytest.mark.parametrize(
    ("flag", "others"),
    [
        ("--seed=1", ["--replicas=2"]),
        ("--no-enable-prefix-caching", ["--kv-events=0"]),
        ("--no-enable-prefix-caching", ["--role=decode", "--cluster-secret=a"]),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused_by_name(tiny, flag, others):
    assert flag.partition("=")[0] in refusal(tiny, flag, *others)
