"""Runs the GPU's tests and benchmarks as time-boxed stages. `make test-gpu` calls this.

Each stage is a process that appends its output to the results file, so nothing is lost if it hangs.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
EAGER = "TOKENMILL_ENFORCE_EAGER"
SECONDS = 570  # For a whole run, retries included.
SHOWN_LINES = 30  # Of each stage's output, on the terminal.


class Stage(NamedTuple):
    name: str
    seconds: float  # For each attempt.
    command: list[str]


def all_stages(shape, quantization, rehearse):
    """The most important first: a run that is short of time loses the last ones."""
    bench = [sys.executable, "tests/gpu_bench.py", shape, f"--quantization={quantization}"]
    bench += ["--rehearse"] * rehearse
    pytest = [sys.executable, "-m", "pytest", *["-p", "rehearsal"] * rehearse, "--gpu", "--verbose"]
    pytest += ["--tb=short", "--no-summary", "--continue-on-collection-errors"]
    pytest += ["--numprocesses=auto", "--maxprocesses=8"]
    kernels = [f"tests/backends/test_{name}.py" for name in ("kernels", "entry_kernels", "packing")]
    return [
        Stage("ceilings", 45, [*bench, "ceilings"]),
        Stage("kernels", 150, [*pytest, *kernels]),
        *(Stage(name, 90, [*bench, name]) for name in ("decode", "prefill", "batch_128")),
        Stage("tests", 450, [*pytest, *(f"--ignore={file}" for file in kernels)]),
        Stage("tune", SECONDS, [*bench, "tune"]),
    ]


def run_stages(stages, results, seconds):
    """Runs each in turn, within `seconds` in all. Gives whether all passed without a retry."""
    deadline, summary, passed = time.monotonic() + seconds, [], True

    def attempt(name, stage, variables):
        start = time.monotonic()
        if (limit := min(stage.seconds, deadline - start)) > 0:
            note(results, f"== {name}, for up to {limit:.0f} s: {shlex.join(stage.command)}")
            outcome = run_process(stage.command, variables, results, limit)
            summary.append(f"== {name}: {outcome} after {time.monotonic() - start:.0f} s")
        else:
            outcome = "not run"
            summary.append(f"== {name}: not run, as no time was left")
        note(results, summary[-1])
        return outcome

    note(results, f"== A run on {time.ctime()}")
    for stage in stages:
        with tempfile.TemporaryDirectory() as cache:  # So a retry leaves out the tests that passed.
            options = f"{os.environ.get('PYTEST_ADDOPTS', '')} --last-failed -o cache_dir={cache}"
            variables = {"PYTEST_ADDOPTS": options}
            outcome = attempt(stage.name, stage, variables)
            passed &= outcome == "passed"
            if outcome not in ("passed", "not run") and os.environ.get(EAGER) != "1":
                attempt(f"{stage.name} (eager)", stage, variables | {EAGER: "1"})
    print("", *summary, f"The results are in {results}", sep="\n")
    return passed


def run_process(command, variables, results, seconds):
    """Gives its outcome. However it ends, its children end with it."""
    paths = [str(ROOT / "src"), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    usual = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    with results.open("a+", errors="replace") as file:
        start = file.tell()
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | usual | variables,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            process_group=0,
        )
        try:
            status = process.wait(seconds)
            outcome = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        file.seek(start)
        output = file.read()
        if output and not output.endswith("\n"):
            file.write("\n")
    print(*output.splitlines()[-SHOWN_LINES:], sep="\n")
    return outcome


def note(results, line):
    print(line, flush=True)
    with results.open("a") as file:
        print(line, file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help="run only these, in this order")
    parser.add_argument("--results", type=Path, default=ROOT / "build/gpu-results.txt")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for the whole run")
    parser.add_argument("--shape", default="llama-3.1-8b", help="the benchmarks' model")
    parser.add_argument("--quantization", default="none", help="of that model")
    parser.add_argument("--rehearse", action="store_true", help="use no GPU, and a tiny shape")
    options = parser.parse_args()
    every = all_stages(options.shape, options.quantization, options.rehearse)
    known = {stage.name: stage for stage in every}
    if unknown := [name for name in options.stages if name not in known]:
        parser.error(f"there is no stage {unknown[0]!r}; use one of {', '.join(known)}")
    # A longer run gives each stage longer too.
    stretch = max(1, options.seconds / SECONDS)
    usual = [name for name in known if name != "tune" or options.rehearse]  # It edits the source.
    stages = [known[name] for name in options.stages or usual]
    stages = [stage._replace(seconds=stage.seconds * stretch) for stage in stages]
    options.results.parent.mkdir(parents=True, exist_ok=True)
    # Either signal ends the running stage too. A background job starts with SIGINT ignored, and a
    # stage that inherited that would hang in the test of Ctrl-C.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)
    sys.exit(0 if run_stages(stages, options.results, options.seconds) else 1)


if __name__ == "__main__":
    main()
