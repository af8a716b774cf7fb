"""The driver of `make test-gpu`, on made-up stages."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest
from gpu_driver import EAGER, ROOT, Stage, run_process, run_stages
from support import wait_for


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.delenv(EAGER, raising=False)
    return tmp_path / "results.txt"


def shell(name, script, seconds=60):
    return Stage(name, seconds, ["sh", "-c", script])


def lines(results):
    """The stages' output and outcomes, without times."""
    every = results.read_text().splitlines()
    return [
        one.split(" after ")[0] for one in every if "for up to" not in one and "A run" not in one
    ]


def test_a_failed_stage_is_retried_in_eager_mode_and_the_rest_still_run(results):
    stages = [
        shell("graphs", f'echo "eager=${EAGER}"; test "${EAGER}" = 1'),
        shell("broken", "printf unfinished >&2; exit 3"),
        shell("sound", f'echo "eager=${EAGER}"'),
    ]
    assert not run_stages(stages, results, 60)
    assert lines(results) == [
        *("eager=", "== graphs: failed with status 1", "eager=1", "== graphs (eager): passed"),
        *("unfinished", "== broken: failed with status 3"),
        *("unfinished", "== broken (eager): failed with status 3"),
        *("eager=", "== sound: passed"),
    ]


def test_results_are_appended_as_they_come(results):
    results.write_text("earlier\n")
    assert run_stages([shell("one", f"echo 42; grep -qx 42 {results}")], results, 60)
    assert lines(results) == ["earlier", "42", "== one: passed"]


def test_a_stage_that_hangs_is_stopped_and_the_next_runs(results):
    assert not run_stages([shell("hangs", "sleep 600", 0.05), shell("next", "true")], results, 60)
    assert lines(results) == [
        "== hangs: timed out",
        "== hangs (eager): timed out",
        "== next: passed",
    ]


def test_the_whole_run_has_a_limit_too(results):
    assert not run_stages([shell("hangs", "sleep 600", 600), shell("late", "true")], results, 0.5)
    assert lines(results)[-1] == "== late: not run, as no time was left"


def test_a_stages_children_are_killed_with_it(results, monkeypatch):
    def expire(process, timeout=None, wait=subprocess.Popen.wait):
        wait_for(results.read_text)  # However slow the machine, the child has then started.
        return wait(process, timeout)

    def is_gone():
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(int(results.read_text())).status() == psutil.STATUS_ZOMBIE
        return True

    monkeypatch.setattr(subprocess.Popen, "wait", expire)
    command = ["sh", "-c", "trap '' TERM; sleep 600 & echo $!; wait"]
    assert run_process(command, {}, results, 0.01) == "timed out"
    wait_for(is_gone)


def test_with_no_gpu_a_chosen_stage_fails_and_says_why(results):
    command = [sys.executable, ROOT / "tests/gpu_driver.py", "--results", results]
    done = subprocess.run([*command, "decode"], env=os.environ | {EAGER: "1"}, capture_output=True)
    assert done.returncode == 1
    assert "no NVIDIA GPU is visible" in results.read_text()
    assert [line for line in lines(results) if "==" in line] == ["== decode: failed with status 1"]
    assert b"use one of ceilings," in subprocess.run([*command, "x"], capture_output=True).stderr
