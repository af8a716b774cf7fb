"""The commands, as a user runs them."""

import json
import math
import re
import subprocess
import sys

import pytest
from support import COMMAND, SHAPE, SMOL, TEMPLATE, save_tiny, serving

from tokenmill.bench.runner import SHAPES, read_graph
from tokenmill.estimate.limit import Precision, Rates, least_seconds
from tokenmill.estimate.workloads import FIGURES

ON_A_CPU = ["prefill", "decode", "prefill_4k", "decode_4k", "batch", "agents"]


def command(*arguments, **more):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **more)
    assert done.returncode == 0, done.stderr
    return done


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "fastapi", "tokenizers", "huggingface_hub", "torch"}


def test_generate():
    done = command(
        "generate", SMOL, "Name France's capital.", "--chat", "--temperature=0", "--max-tokens=12"
    )
    assert "Paris" in done.stdout
    assert "tokens/s" in done.stderr


def test_the_remedy_for_a_missing_template_works(tmp_path):
    (save_tiny(tmp_path) / "chat_template.jinja").unlink()
    asked = [*COMMAND, "generate", tmp_path, "hi", "--chat", "--max-tokens=4", "--seed=0"]
    assert "--chat-template" in subprocess.run(asked, capture_output=True, text=True).stderr
    assert command(*asked[len(COMMAND) :], "--chat-template", TEMPLATE).stdout.strip()


def test_chat_remembers_and_is_the_same_through_a_server():
    flags, lines = ["--temperature=0", "--max-tokens=12"], "My name is Ada.\n\nWhat is my name?\n"
    here = command("chat", SMOL, *flags, input=lines)
    assert "Ada" in here.stdout.splitlines()[-1]
    with serving(SMOL) as (url, _):
        there = command("chat", "--url", f"{url}/v1", *flags, input=lines)
    assert there.stdout == here.stdout
    assert there.stderr.count("tokens/s") == 2


def test_bench_runs_every_workload(tmp_path):
    model = save_tiny(tmp_path, max_position_embeddings=8192, vocab_size=258)
    figures = json.loads(command("bench", model, "--json").stdout)["workloads"]
    assert [figure["name"] for figure in figures] == ON_A_CPU
    for figure in figures:
        assert figure["share_of_limit"] == figure["tokens_per_second"] / figure["limit"]
        assert list(figure["first_token_ms"]) == ["p50", "p90", "p99"]
    with serving(model) as (url, _):
        [row] = [
            line
            for line in command("bench", "--url", url, "--workload=decode").stdout.splitlines()
            if "decode " in line
        ]
    assert "%" in row


def test_bench_takes_turns_with_a_peer(tmp_path):
    model = save_tiny(tmp_path, vocab_size=258)
    with serving(model) as (url, _):
        flags = "bench", model, "--peer", url, "--workload=decode", "--runs=2"
        result = json.loads(command(*flags, "--json", "--in-process").stdout)
        table = command(*flags, "--url", url).stdout
    [peer] = [figure["peer"] for figure in result["workloads"]]
    assert result["peer"] == url
    assert 0 < peer["min_ratio"] <= peer["ratio"] <= peer["max_ratio"]
    assert re.search(r"decode .*%.* [\d.]+ +[\d.]+ to [\d.]+", table)


@pytest.mark.parametrize(
    "flag", ["--accuracy", "--speculative=auto", "--workload=routing", "--workload=embed"]
)
def test_bench_refuses_a_peer_that_it_would_not_time(tiny, flag):
    asked = [*COMMAND, "bench", tiny, "--peer=unused", flag]
    done = subprocess.run(asked, capture_output=True, text=True)
    assert done.returncode == 1
    assert "takes no --peer" in done.stderr


@pytest.mark.slow
def test_bench_times_drafters_against_off(tiny):
    flags = "--workload=edit", "--speculative=self", "--speculative=off", "--json"
    drafter, control = json.loads(command("bench", tiny, *flags).stdout)["workloads"]
    assert (drafter["drafter"], control["drafter"]) == ("self", "off")
    assert drafter["tokens_per_second_off"] == control["tokens_per_second_off"] > 0
    assert drafter["accepted"] > control["drafted"] == 0


@pytest.mark.slow
def test_bench_routes_over_real_workers(tmp_path):
    model = save_tiny(tmp_path, max_position_embeddings=8192, vocab_size=258)
    done = command("bench", model, "--workload=routing", "--json")
    figures = json.loads(done.stdout)
    picker, turns = figures["policies"]
    assert picker["hit_rate"] > turns["hit_rate"] > 0
    assert figures["overhead"]["prompt_tokens"] == pytest.approx(2000, abs=10)
    assert "Traceback" not in done.stderr


def test_bench_accuracy(tiny):
    def texts(*flags):
        return json.loads(command("bench", tiny, "--accuracy", "--json", *flags).stdout)["texts"]

    assert texts("--workload=chat") == [
        {"name": "chat", "tokens": 1024, "kl": 0, "same_top_token": 1}
    ]
    results = texts("--quantization=int4")
    assert [each["name"] for each in results] == ["prose", "code", "chat", "long"]
    assert all(0 < each["kl"] < 0.3 < each["same_top_token"] < 1 for each in results)


@pytest.mark.slow
def test_bench_in_process_beside_transformers_with_no_http_stack(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | {"model_type": "llama"}))
    script = """if True:
        import sys
        missing = "fastapi pydantic uvicorn msgspec"
        sys.modules |= dict.fromkeys(missing.split())
        from tokenmill.cli.bench_reports import Options, report
        options = Options(sys.argv[1], backend="torch", load_format="dummy")
        report(options, None, ["decode"], 1, in_process=True, transformers=True, as_json=True)
    """
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path])
    [figure] = json.loads(output)["workloads"]
    assert figure["tokens_per_second"] > 0 < figure["transformers"]


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        ("llama-3.2-1b", 1_235_814_400),
        ("llama-3.1-8b", 8_030_261_248),
        ("gemma-3-1b", 999_885_952),
        ("qwen3.5-0.8b", 752_393_024),
        ("gemma-4-e4b", 7_463_013_418),
        ("qwen3-4b", 4_022_468_096),
        ("qwen3.5-4b", 4_205_751_296),
    ],
)
def test_the_shapes_have_their_models_sizes(shape, parameters):
    assert (
        sum(map(math.prod, read_graph(str(SHAPES[shape])).tensor_shapes().values())) == parameters
    )


@pytest.mark.parametrize(
    ("rates", "bits", "limits"),
    [
        (Rates(27e9, 182e9, 356e9, 712e9), 16, [275, 37, 207, 30, 129, 44]),
        (Rates(27e9, 182e9, 356e9, 712e9), 8, [515, 74, 317, 51, 242, 69]),
        (Rates(42e9, 715e9, 1572e9, 1572e9), 16, [1082, 58, 812, 47, 478, 143]),
        (Rates(42e9, 715e9, 786e9, 1572e9), 4, [2251, 227, 1329, 120, 944, 280]),
    ],
)
def test_the_limits_agree_with_figures_worked_out_separately(rates, bits, limits):
    graph = read_graph("HuggingFaceTB/SmolLM2-360M-Instruct")
    ours = [
        w.tokens(kind) / least_seconds(graph, rates, w, kind, Precision(bits))
        for w, kind in map(FIGURES.get, ON_A_CPU)
    ]
    assert ours == pytest.approx(limits, rel=0.015)


@pytest.mark.parametrize(
    ("shape", "megabytes"),
    [
        ("qwen3-30b-a3b-quarter", 311.2 + 12 * (18.9 + 0.3 + 8 * 4.72) + 12 * 4128 * 2048e-6),
        ("gemma-3-1b", 999.8 + (4 * 4128 + 22 * 512) * 1024e-6),
        ("qwen3.5-0.8b", 751.9 + 6 * 4128 * 2048e-6 + 18 * 1.05),
    ],
)
def test_a_decode_step_need_read_only_chosen_experts_windows_and_states(shape, megabytes):
    graph, (workload, kind) = read_graph(str(SHAPES[shape])), FIGURES["decode_4k"]
    seconds = least_seconds(graph, Rates(1e6, 1e18, 1e18, 1e18), workload, kind, Precision(8))
    assert seconds / workload.tokens(kind) == pytest.approx(megabytes, rel=0.002)
