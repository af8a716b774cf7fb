"""The tuner of `make test-gpu`, with made-up times."""

import json

import pytest
import torch

pytest.importorskip("triton")
from gpu_tuner import Tuner
from triton.runtime.errors import OutOfResources

from tokenmill.backends.torch import kernels
from tokenmill.backends.torch.kernels import tuning
from tokenmill.backends.torch.weights import Part, Weight

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "TABLE", tmp_path / "tuned.json")
    tuning.TABLE.write_text("{}")
    yield tuning.TABLE
    tuning._tuned.cache_clear()


def tune(kernel, seconds, *layers):
    """`seconds` gives the time of the call that has just run. Then a new process starts."""
    tuner = Tuner(CPU, lambda work: work() and seconds())
    for arguments in layers:
        tuner.watch(kernel, *arguments)
    tuner.tune()
    tuning._tuned.cache_clear()


class Negation:
    """A kernel whose quickest variants are wrong."""

    def __init__(self, **seconds):
        self.seconds = {"default": 9, "from zero": 1, "huge": 2, "quick": 5, "slow": 12} | seconds

    def __call__(self, x):
        self.variant = tuning.choose_variant("negation", list(self.seconds), CPU)
        if self.variant == "huge":
            raise OutOfResources(2, 1, "shared memory")
        return 0 - x if self.variant == "from zero" else -x

    def tuned(self, *values):
        tune(self, lambda: self.seconds[self.variant], *([torch.tensor([x])] for x in values))
        self(torch.ones(1))
        return self.variant


def test_a_variant_with_other_bits_is_rejected_and_the_fastest_of_the_rest_is_used(capsys):
    assert Negation().tuned(1.0, 2.0) == "from zero"
    assert Negation().tuned(1.0, 0.0) == "quick"  # Only a zero's sign differs, in one layer.
    assert "rejected, as its bits differ: from zero" in capsys.readouterr().out


def test_a_gain_within_the_noise_removes_the_entry_and_other_platforms_keep_theirs(table):
    other = {"another GPU": {"negation": "'slow'"}}
    table.write_text(json.dumps(other))
    assert Negation().tuned(0.0) == "quick"
    assert Negation(quick=8.9).tuned(0.0) == "default"
    assert json.loads(table.read_text()) == other | {tuning.platform(CPU): {}}


def test_an_entry_for_a_variant_that_is_gone_is_ignored(table):
    table.write_text(json.dumps({tuning.platform(CPU): {"negation": "'gone'"}}))
    tuning._tuned.cache_clear()
    assert tuning.choose_variant("negation", ["default", "quick"], CPU) == "default"


def test_a_default_that_varies_stops_the_tuner():
    def noisy():
        tuning.choose_variant("noise", ["default"], CPU)
        return torch.rand(4)

    with pytest.raises(AssertionError, match="the default of noise varies"):
        tune(noisy, lambda: 1, [])


def test_a_matmul_takes_its_tile_from_the_table(monkeypatch):
    def launch(*arguments, real=kernels.launch.launch, **constants):
        widths.append(constants["COLUMNS"])
        real(*arguments, **constants)

    widths, values = [], (torch.arange(48 * 16) % 7).half().view(48, 16)  # Their sums are exact.
    monkeypatch.setitem(kernels.matmul.__globals__, "launch", launch)
    arguments = values[:1], Weight((Part(values),)), torch.float32
    tune(kernels.matmul, lambda: abs(widths[-1] - 32) + 1, arguments)
    assert kernels.matmul(*arguments).equal(values[:1].float() @ values.float().T)
    assert (widths[0], widths[-1]) == (16, 32)
