"""lm-eval gets the same scores from the server as from transformers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import SMOL, serving


def evaluate(backend, arguments, output):
    command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments]
    command += ["--include_path=.", "--tasks=questions", "--batch_size=4", "--device=cpu"]
    command += ["--log_samples", f"--output_path={output}"]
    subprocess.run(command, cwd=Path(__file__).parent / "lm_eval", check=True)
    [summary], [samples] = output.rglob("results*.json"), output.rglob("samples*.jsonl")
    answers = [a for line in samples.open() for a in json.loads(line)["filtered_resps"]]
    scores, greedy = zip(*answers, strict=True)
    return json.loads(summary.read_text())["results"], list(map(float, scores)), greedy


@pytest.mark.slow
def test_local_completions(tmp_path):
    results, scores, greedy = evaluate("hf", f"pretrained={SMOL},dtype=float32", tmp_path / "hf")
    with serving(SMOL) as (url, _):
        arguments = f"model={SMOL},base_url={url}/v1/completions"
        ours = evaluate("local-completions", arguments, tmp_path / "ours")
    print(results, max(abs(a - b) for a, b in zip(scores, ours[1], strict=True)))
    assert ours == (results, pytest.approx(scores, abs=0.1), greedy)
