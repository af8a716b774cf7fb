"""`bench --workload draft-head`."""

import json
import math

import pytest
from support.draft_heads import save_assistant
from typer.testing import CliRunner

from tokenmill import SetupError
from tokenmill.bench.draft_heads import HeadCost
from tokenmill.bench.runner import SHAPES, read_graph
from tokenmill.cli.main import app
from tokenmill.models.config import Config
from tokenmill.startup.head_files import separate_head


def bench(model, *flags):
    arguments = ["bench", str(model), "--workload=draft-head", "--load-format=dummy", *flags]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_the_estimate_takes_the_best_length():
    cost = HeadCost(0, [10, 11, 12, 30], 1, 0, 0)
    assert cost.estimate(0.5) == (pytest.approx(1.75 * 10 / 14), 2)
    assert cost.estimate(0.1) == (1, 0)


def test_it_times_a_head_with_a_cache_and_one_without(family, tmp_path):
    assert json.loads(bench(family("qwen4"), "--json"))["head_prefill_ms"] > 0
    head = save_assistant(tmp_path, case := "gemma4, shared KV")
    assert "reading a prompt: 0.0%" in bench(family(case), f"--speculative={head}")
    with pytest.raises(SetupError, match="needs a draft head"):
        bench(family(case), "--speculative=ngram")


def test_the_shape_of_an_assistant_has_its_78_million_weights():
    shape = SHAPES["gemma-4-e4b"]
    config = Config(json.loads((shape / "assistant/config.json").read_text()))
    shapes = separate_head(config, read_graph(str(shape))).graph.owned.tensor_shapes()
    assert round(sum(map(math.prod, shapes.values())) / 1e6) == 78
