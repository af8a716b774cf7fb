"""Prefill and decode on different workers, as real processes behind a router."""

import contextlib
import itertools
import json
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import httpx2
import pytest
import safetensors.torch
from support import COMMAND, SMOL, ids, refusal, routing, save_tiny, serving, started
from support.adapters import save_adapter
from support.app_fixture import metric, wait_for
from support.fleets import DUMMY, UNLIKE, fleet, requests, run_all
from support.pictures import asking, picture, save_vlm

SECRET = "--cluster-secret=secret"
COMMON = SECRET, "--served-model-name=m", "--threads=1"
PREFILL, DECODE = (*COMMON, "--role=prefill"), (*COMMON, "--role=decode")


def transfers(url, state, **labels):
    return metric(url, "tokenmill:kv_transfers_total", state=state, **labels)


def settles(url):
    wait_for(lambda: metric(url, "vllm:kv_cache_usage_perc") == 0)


def complete(url, prompt, **more):
    body = {"prompt": prompt, "seed": 1, "logprobs": 1, "max_tokens": 20, "ignore_eos": True}
    return httpx2.post(f"{url}/v1/completions", json=body | more, timeout=60).json()["choices"]


def check_every_dialect(model, flags, asked):
    each = (*flags, SECRET, "--role=prefill"), (*flags, SECRET, "--role=decode")
    routed = [SECRET, "--split-tokens=1"]
    with fleet(model, *each, flags=routed, isas=UNLIKE) as (url, _, [(p, _), (d, _)]):
        split = run_all(url, asked)
        settles(p), settles(d)
        assert transfers(p, "published") == transfers(d, "pulled") >= len(asked) - 2
        assert transfers(p, "released", code="") == transfers(p, "published")
        assert transfers(d, "recomputed") == metric(url, "tokenmill:failovers_total") == 0
        assert split == run_all(p, asked)


def test_a_split_between_processors_changes_no_event(scripted_folder):
    check_every_dialect(scripted_folder, DUMMY, list(requests(16)))


@pytest.mark.slow
def test_a_split_changes_no_event_of_a_real_model():
    check_every_dialect(SMOL, ["--threads=1"], list(requests(16, thinking={})))


def test_quantised_weights_and_kv_move_between_processors(tiny):
    precision = "--quantization=int4", "--kv-cache-dtype=int8"
    each = (*PREFILL, *precision), (*DECODE, *precision)
    with fleet(tiny, *each, flags=[SECRET], isas=UNLIKE[::-1]) as (url, _, [(p, _), (d, _)]):
        assert complete(url, ids(300)) == complete(p, ids(300), cache_salt="apart")
        assert transfers(d, "pulled") == 1


@pytest.fixture(scope="module")
def pair(tiny):
    with fleet(tiny, PREFILL, COMMON, flags=[SECRET]) as (url, _, [(p, _), (d, _)]):
        yield SimpleNamespace(url=url, prefill=p, decode=d)


def test_a_decoder_without_prefix_caching_gives_the_same_reply(tiny):
    plain = *COMMON, "--no-enable-prefix-caching"
    with fleet(tiny, PREFILL, plain, flags=[SECRET]) as (url, _, [(p, _), (d, _)]):
        assert complete(url, ids(300)) == complete(d, ids(300))
        settles(p), settles(d)


def test_only_a_long_uncached_prompt_is_split(pair):
    def is_split(prompt):
        before = transfers(pair.prefill, "prefilled")
        assert complete(pair.url, prompt) == complete(pair.prefill, prompt, cache_salt="apart")
        return transfers(pair.prefill, "prefilled") > before

    assert not is_split(ids(255))
    assert is_split(long := ids(256, 1))
    assert not is_split(long + ids(200, 2))  # Its decoder has most of it.
    grown = ids(700, 3)
    for end in 250, 450, 650:
        assert not is_split(grown[:end])
    assert not is_split(grown + ids(220, 4))  # A prefiller would have to compute it all.


def test_a_stored_conversation_goes_on_after_a_split(pair):
    http = httpx2.Client(base_url=pair.url, timeout=60)
    body, before = (
        {"input": "word " * 60, "max_output_tokens": 16},
        transfers(pair.decode, "pulled"),
    )
    first = http.post("/v1/responses", json=body | {"ignore_eos": True}).json()
    assert transfers(pair.decode, "pulled") == before + 1
    assert http.get(f"/v1/responses/{first['id']}").json()["output"] == first["output"]
    second = http.post("/v1/responses", json=body | {"previous_response_id": first["id"]}).json()
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= 288


def test_clients_reach_no_lease_and_name_no_host(pair):
    with socket.create_server(("127.0.0.1", 0)) as trap:
        host, port = trap.getsockname()
        params = {"do_remote_prefill": True, "remote_host": host, "remote_port": port}
        paths = "v1/completions v1/chat/completions v1/messages v1/responses inference/v1/generate"
        with httpx2.Client() as http:
            for url, path in itertools.product(vars(pair).values(), paths.split()):
                reply = http.post(f"{url}/{path}", json={"kv_transfer_params": params})
                assert reply.status_code == 400 and "kv_transfer_params is not" in reply.text
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()
    lease = f"{pair.prefill}/cluster/v1/leases/x?identity=x&first=0"
    for method in "GET", "DELETE":
        for secret, status in ("wrong", 401), ("secret", 404):
            headers = {"authorization": f"Bearer {secret}"}
            assert httpx2.request(method, lease, headers=headers).status_code == status


def test_images_and_adapters_split_on_a_decoder_that_has_yet_to_load_them(tiny, tmp_path_factory):
    new, text = tmp_path_factory.mktemp, "word " * 60
    flags = str(save_vlm(new("eye"))), "--served-model-name=eye"
    flags += (f"--lora=tuned={save_adapter(tiny, new('tuned'))}",)
    asked = {"tuned": [{"role": "user", "content": text}], "eye": asking(text, picture())}

    def chat(url, model, **more):
        body = {"model": model, "messages": asked[model], "seed": 1, "logprobs": True}
        body |= {"max_tokens": 12, "ignore_eos": True} | more
        return httpx2.post(f"{url}/v1/chat/completions", json=body, timeout=60).json()["choices"]

    each = (*PREFILL, *flags), (*DECODE, *flags)
    with fleet(tiny, *each, flags=[SECRET]) as (url, _, [(p, _), (d, _)]):
        whole = [chat(p, model, cache_salt="apart") for model in asked]
        unknown = {"name": "vllm:cache_config_info", "num_gpu_blocks": "0"}
        wait_for(lambda: not metric(url, **unknown))  # The prefiller has reported both.
        assert [chat(url, model) for model in asked] == whole
        assert (transfers(d, "pulled"), transfers(d, "recomputed")) == (2, 0)


@pytest.mark.slow
def test_a_decoders_draft_model_changes_nothing(tiny):
    with fleet(tiny, PREFILL, (*DECODE, "--speculative=self"), flags=[SECRET]) as (url, _, workers):
        (p, _), (d, _) = workers
        assert complete(url, ids(300), max_tokens=400) == complete(p, ids(300), max_tokens=400)
        assert transfers(d, "pulled") == 1 and metric(d, "vllm:spec_decode_num_drafts_total") > 0


@pytest.mark.slow
def test_the_benchmark_runs(tmp_path):
    model = save_tiny(tmp_path, max_position_embeddings=8192, vocab_size=258)
    command = *COMMAND, "bench", model, "--workload=split", "--json"
    results = json.loads(subprocess.check_output(command))["results"]
    assert [one["name"] for one in results] == ["split", "unsplit"]
    assert all(0 < one["gap_ms"]["p99"] <= one["gap_ms"]["p100"] for one in results)


def test_a_role_needs_a_secret(tiny):
    assert "--cluster-secret" in refusal(tiny, "--role=prefill")
    assert "prefill, decode, both" in refusal(tiny, "--role=encode", SECRET)


def test_blocks_of_other_weights_are_not_used(tiny, tmp_path):
    """As after merging an adapter, only a matrix differs."""
    other = shutil.copytree(tiny, tmp_path / "other")
    tensors = safetensors.torch.load_file(other / "model.safetensors")
    tensors["model.layers.0.self_attn.k_proj.weight"][-1, -1] += 1
    safetensors.torch.save_file(tensors, other / "model.safetensors")
    with (
        serving(other, *PREFILL) as (prefill, _),
        serving(tiny, str(tiny), *DECODE, "--served-model-name=spare") as (decode, _),
        routing([prefill, decode], SECRET) as (url, _),
    ):
        wait_for(lambda: metric(url, "tokenmill:worker_up") == 2)
        # The router tries it, since the decoder has yet to load its model.
        assert complete(url, ids(300, 5), model="m")[0]["finish_reason"] == "length"
        assert transfers(decode, "pull_failed", code="mismatch") == 1
        assert transfers(decode, "recomputed") == transfers(prefill, "prefilled") == 1
        settles(prefill)


# A worker that kills itself at the start of one function's nth call.
DOOMED = """
import functools, itertools, os, pkgutil, sys
from tokenmill.cli.main import main
from tokenmill.engine import kv_transfer
kv_transfer._RUN_BYTES = 20_000
where, name, nth = sys.argv.pop(1).split()
owner, calls = pkgutil.resolve_name("tokenmill." + where), itertools.count(1)
real = getattr(owner, name)
def doomed(*arguments, **named):
    if next(calls) == int(nth):
        os.kill(os.getpid(), 9)
    return real(*arguments, **named)
setattr(owner, name, doomed)
main()
"""
BACKEND, TRANSFERS = "backends.native.backend:NativeBackend", "engine.kv_transfer:KVTransfers"
# The victim's role, where it dies, and what the other side then counts.
STAGES = {
    "prefill, in the prompt": ("prefill", f"{BACKEND} forward 2", None),
    "prefill, as it publishes": ("prefill", f"{TRANSFERS} publish 1", None),
    "prefill, before the pull": ("prefill", f"{TRANSFERS} read 1", "recomputed"),
    "prefill, in the pull": ("prefill", f"{BACKEND} read_blocks 3", "recomputed"),
    "prefill, at the release": ("prefill", "engine.stats:StatsCollector transfer 3", "pulled"),
    "decode, as the request comes": ("decode", f"{TRANSFERS} pull 1", "released"),
    "decode, in the pull": ("decode", f"{BACKEND} write_blocks 1", "released"),
    "decode, before the release": ("decode", "cluster.transfer:Peer release 1", "released"),
    "decode, in the reply": ("decode", f"{BACKEND} forward 5", "released"),
}


@pytest.fixture(scope="module")
def halves(pair):
    """For each role, a router over a free port and a worker of the other role."""
    with contextlib.ExitStack() as stack:
        found = {}
        for role, other in ("prefill", pair.decode), ("decode", pair.prefill):
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            url, _ = stack.enter_context(routing([f"http://127.0.0.1:{port}", other], SECRET))
            found[role] = url, port, other
        yield found


@pytest.mark.parametrize("stage", STAGES)
def test_a_kill_at_any_stage_loses_no_request_and_no_block(halves, tiny, stage):
    role, where, state = STAGES[stage]
    (url, port, other), prompt = halves[role], ids(300, stage)
    command = sys.executable, "-c", DOOMED, where, "serve", str(tiny), f"--port={port}"
    with started([*command, *COMMON, f"--role={role}"]) as (_, victim):
        wait_for(lambda: metric(url, "tokenmill:worker_up") == 2)
        before = state and transfers(other, state)
        assert complete(url, prompt, n=2) == complete(other, prompt, n=2, cache_salt="apart")
        assert victim.wait(60) == -9
    settles(other)
    wait_for(lambda: not state or transfers(other, state) == before + 1)
    assert transfers(other, "released", code="expired") == 0
    assert metric(url, "tokenmill:worker_open_requests") == 0
    wait_for(lambda: metric(url, "tokenmill:worker_up") == 1)
