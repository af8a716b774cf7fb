"""Workers that die, stall and drain, as real processes on loopback."""

import contextlib
import json
import shutil
import signal
import sys
import time
from dataclasses import replace

import httpx2
import pytest
import safetensors.torch
from support import SMOL, ids, routing, serving, started
from support.app_fixture import metric, wait_for
from support.fleets import DUMMY, LONGER, UNLIKE, fleet, requests, run_all

from tokenmill import RequestOutputKind, SamplingParams
from tokenmill.sampling.sampling_state import Progress
from tokenmill.text.prompt import Prompt

OPEN = "tokenmill:worker_open_requests"


def check_a_kill(model, flags, asked):
    with fleet(model, flags, flags, isas=UNLIKE) as (url, _, workers):
        undisturbed = run_all(workers[1][0], asked)
        assert run_all(url, asked, workers[0][1].kill) == undisturbed
        moved = metric(url, "tokenmill:failovers_total", numerics="same")
        print(f"{moved:.0f} requests moved")
        assert moved >= 8
        assert metric(url, "tokenmill:failovers_total", numerics="different") == 0
        assert metric(url, "tokenmill:worker_open_requests") == 0
        assert sum("resumed" in line for line in workers[1][1].log) >= 8


def test_a_kill_under_32_streams_changes_no_event_on_another_processor(scripted_folder):
    check_a_kill(scripted_folder, DUMMY, list(requests(32)))


@pytest.mark.slow
def test_a_kill_under_32_streams_of_a_real_model():
    check_a_kill(SMOL, ["--threads=1"], list(requests(32, thinking={})))


SLOWED = """
import sys, time
from tokenmill.cli.main import main
from tokenmill.engine.core import Core
step, seconds = Core.step, float(sys.argv.pop(1))
Core.step = lambda core: time.sleep(seconds) or step(core)
main()
"""


def slowed(model, *flags, seconds=0.05):
    """A worker that is still writing when a blow comes, however late a busy machine makes that."""
    command = sys.executable, "-c", SLOWED, str(seconds), "serve", str(model), "--port=0"
    return started([*command, *flags])


@pytest.mark.parametrize(
    "how", ["stall", "drain", pytest.param("drain in vain", marks=pytest.mark.slow)]
)
def test_a_worker_that_stalls_or_stops(tiny, how):
    flags = "--served-model-name=m", "--threads=1", f"--drain-timeout={0 if 'vain' in how else 60}"
    # A planned stop takes none of a request's retries.
    patience = ["--stall-timeout=3"] if how == "stall" else ["--max-retries=0"]
    with (
        slowed(tiny, *flags, seconds=0.001 if how == "drain" else 0.05) as (address, victim),
        serving(tiny, *flags) as (other, _),
        routing([address, other], *patience) as (url, _),
    ):
        undisturbed = run_all(other, LONGER)
        wait_for(lambda: metric(url, "tokenmill:worker_up") == 2)
        blow = signal.SIGSTOP if how == "stall" else signal.SIGTERM
        assert run_all(url, LONGER, lambda: victim.send_signal(blow)) == undisturbed
        assert bool(metric(url, "tokenmill:failovers_total")) == (how != "drain")
        if how == "stall":
            victim.send_signal(signal.SIGCONT)
            wait_for(lambda: metric(url, "tokenmill:worker_up") == 2)
            wait_for(lambda: metric(address, "vllm:num_requests_running") == 0)
        else:
            assert victim.wait(60) == 0
            assert not any("Traceback" in line for line in victim.log)


@pytest.mark.slow
def test_a_request_with_no_seed_goes_on_as_one_with_some_seed_would(tiny):
    fixed = "import secrets; secrets.randbits = lambda _: 7; import tokenmill.__main__"
    flags, [(path, body), *_] = ["--served-model-name=m", "--threads=1"], LONGER
    with slowed(tiny, *flags) as first, serving(tiny, *flags) as second:
        command = [sys.executable, "-c", fixed, "route", "--port=0"]
        with started([*command, f"--worker={first[0]}", f"--worker={second[0]}"]) as (url, _):
            wait_for(lambda: metric(url, "tokenmill:worker_up") == 2)
            moved = run_all(url, [(path, body | {"seed": None})], first[1].kill)
            assert metric(url, "tokenmill:failovers_total") == 1
            assert moved == run_all(second[0], [(path, body | {"seed": 7, "cache_salt": "new"})])


@pytest.mark.slow
def test_other_numerics_go_on_validly_and_are_counted(scripted_folder):
    asked = [one for one in requests(32) if "response_format" in one[1]]
    with fleet(scripted_folder, DUMMY, [*DUMMY, "--quantization=int8"]) as (url, _, workers):
        for choices in run_all(url, asked, workers[0][1].kill):
            text = "".join(one["choices"][0]["delta"].get("content", "") for one in choices[0])
            assert len(json.loads(text)["words"]) == 24
        assert metric(url, "tokenmill:failovers_total", numerics="different") > 0


def test_a_merged_adapter_has_other_numerics_than_its_base(tiny, tmp_path):
    merged = shutil.copytree(tiny, tmp_path / "merged")
    tensors = safetensors.torch.load_file(merged / "model.safetensors")
    tensors["model.layers.1.self_attn.v_proj.weight"][-1, -1] += 1
    safetensors.torch.save_file(tensors, merged / "model.safetensors")
    flags = "--served-model-name=m", "--threads=1"
    with (
        serving(tiny, *flags) as first,
        serving(merged, *flags) as second,
        routing([first[0], second[0]]) as (url, _),
    ):

        def kill():
            [busy] = (one for at, one in (first, second) if metric(url, OPEN, worker=at))
            busy.kill()

        wait_for(lambda: metric(url, "tokenmill:worker_up") == 2)
        body = {"prompt": "Hi", "stream": True, "logit_bias": {65: 99}, "max_tokens": 1000, "n": 8}
        [choices] = run_all(url, [("/v1/completions", body)], kill)
        before, *_, after = (event["system_fingerprint"] for event in choices[0])
        assert before.startswith("fp_") and after == "mixed"
        assert metric(url, "tokenmill:failovers_total", numerics="different") == 1


def test_a_lone_worker_restarts_under_its_streams_and_then_is_gone(tiny):
    flags = "--served-model-name=m", "--threads=1"
    with contextlib.ExitStack() as stack:
        url, _, [(address, worker)] = stack.enter_context(
            fleet(tiny, flags, flags=["--stall-timeout=100"])
        )
        undisturbed, again = run_all(url, LONGER), []

        def restart():
            worker.kill(), worker.wait()
            again.extend(
                stack.enter_context(serving(tiny, *flags, f"--port={address.split(':')[2]}"))
            )

        assert run_all(url, LONGER, restart) == undisturbed
        again[1].kill()
        wait_for(lambda: httpx2.get(f"{url}/health").status_code == 503)
        assert metric(url, "tokenmill:worker_cached_blocks") == 0
        for path in "/v1/completions", "/v1/messages", "/v1/embeddings", "/unclaimed":
            reply = httpx2.post(url + path, json={"prompt": "Hi", "stream": True})
            assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")


FRAGILE = """
import os
from tokenmill.cli.main import main
from tokenmill.engine.core import Core
add = Core.add
Core.add = lambda core, request, *rest: (
    os._exit(1) if request.prompt == [6, 6, 6] else add(core, request, *rest)
)
main()
"""


def test_a_request_that_kills_workers_is_given_up(tiny):
    command = [sys.executable, "-c", FRAGILE, "serve", str(tiny), "--port=0", "--threads=1"]
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(started(command)) for _ in range(3)]
        url, _ = stack.enter_context(routing([url for url, _ in workers], "--max-retries=1"))
        wait_for(lambda: metric(url, "tokenmill:worker_up") == 3)
        reply = httpx2.post(f"{url}/v1/completions", json={"prompt": [6, 6, 6]}, timeout=60)
        assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
        assert "2 of the workers failed" in reply.json()["error"]["message"]
        assert (
            metric(url, "tokenmill:worker_up")
            == metric(url, "tokenmill:requests_given_up_total")
            == 1
        )
        assert httpx2.post(f"{url}/v1/completions", json={"prompt": "Hi"}, timeout=60).is_success


def test_a_request_that_loses_the_last_worker_gets_503(tiny):
    command = [sys.executable, "-c", FRAGILE, "serve", str(tiny), "--port=0", "--threads=1"]
    with started(command) as (worker, _), routing([worker], "--stall-timeout=2") as (url, _):
        wait_for(lambda: metric(url, "tokenmill:worker_up"))
        reply = httpx2.post(f"{url}/v1/completions", json={"prompt": [6, 6, 6]}, timeout=60)
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        assert "was lost" in reply.text


@pytest.mark.slow
def test_replicas_keep_to_the_smallest_context(tiny):
    flags = ["--served-model-name=m", "--threads=1"]
    with fleet(tiny, flags, [*flags, "--kv-cache-tokens=512"]) as (url, _, workers):
        small = run_all(workers[1][0], LONGER)
        assert run_all(url, LONGER) == small
        assert metric(url, "tokenmill:worker_requests_total", worker=workers[0][0]) > 0


@pytest.mark.slow
def test_a_pause_of_the_router_is_no_workers_fault(tiny):
    with fleet(tiny, ["--threads=1"], flags=["--stall-timeout=3"]) as (url, router, _):

        def pause():
            router.send_signal(signal.SIGSTOP)
            time.sleep(3.5)
            router.send_signal(signal.SIGCONT)

        assert run_all(url, LONGER, pause) == run_all(url, LONGER)
        assert "is down" not in "".join(router.log).partition("is up")[2]


def test_a_router_that_stops_finishes_its_streams(tiny):
    with fleet(tiny, ["--threads=1"]) as (url, router, _):
        undisturbed = run_all(url, LONGER)
        assert run_all(url, LONGER, router.terminate) == undisturbed
        assert router.wait(60) == 0
        assert not any("Traceback" in line for line in router.log)


def test_a_choice_resumes_at_any_token_with_its_guards_retries(tiny_llm):
    """A bias on one letter makes loops, so that tokens are taken back and banned."""
    service = tiny_llm._service
    [letter] = service.tokenizer.encode("A")
    params = SamplingParams(
        loop_guard="retry", logit_bias={letter: 11}, max_tokens=420, seed=0, n=2
    )
    params.output_kind = RequestOutputKind.DELTA

    def events(resume_from):
        reply, seen = service.prepare(Prompt(ids(30)), params), []
        reply.request, take = replace(reply.request, resume_from=resume_from), reply.take
        reply.take = lambda one: seen.append(one) or take(one)
        assert reply._unfinished == 2
        reply._unfinished = len(resume_from) or 2
        list(service.stream([reply]))
        return [(one.sampled, one.finish, one.retries) for one in seen if one.choice == 1]

    whole = events({})
    changes = [at for at in range(1, len(whole)) if whole[at][2] != whole[at - 1][2]]
    assert len(changes) > 1
    for cut in {1, len(whole) - 1, *changes, *(at + 1 for at in changes[:-1])}:
        tokens = [sampled.token for sampled, _, _ in whole[:cut]]
        assert events({1: Progress(tokens, whole[cut - 1][2])}) == whole[cut:]
