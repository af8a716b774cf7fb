"""The soak passes on a sound server, and each of its checks fails on one that is made to lie."""

import asyncio
import json
import re
import subprocess

import httpx2
import pytest
from support import COMMAND, SMOL, serving

from tokenmill.bench.isolation.scenarios import SCENARIOS
from tokenmill.bench.isolation.server import ProcessMonitor
from tokenmill.bench.soak import hostile, run, scenarios
from tokenmill.bench.soak.client import ReplyBits
from tokenmill.bench.soak.random_requests import RandomRequests
from tokenmill.bench.soak.report import Report
from tokenmill.cli.soak import show
from tokenmill.protocols.client import event_data


@pytest.fixture(autouse=True)
def no_rest(monkeypatch):
    monkeypatch.setattr(run, "REST_SECONDS", 0)


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    with serving(tiny, "--threads=1", f"--state-dir={state}") as (url, process):
        yield url, process.pid


def lying(url, tamper):
    """A client. `tamper` turns a request and a reply into another reply."""

    class Liar(httpx2.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            reply = await super().handle_async_request(request)
            text = (await reply.aread()).decode()
            status, text = await tamper(request, reply.status_code, text)
            kind = {"content-type": reply.headers.get("content-type", "")}
            return httpx2.Response(status, headers=kind, text=text)

    headers = {"content-type": "application/json"}
    return httpx2.AsyncClient(base_url=url, headers=headers, transport=Liar())


def soak_through(server, tamper, monkeypatch):
    """One small round of completions."""

    async def only_completions(http):
        async with run.http_client(url, "") as honest:
            return {"completion": (await supported_scenarios(honest))["completion"]}

    async def drive():
        async with lying(url, tamper) as http:
            await run.Soak(http, ProcessMonitor(pid), 0, report).run(0)

    (url, pid), report, supported_scenarios = server, Report(), run.supported_scenarios
    monkeypatch.setattr(run, "supported_scenarios", only_completions)
    monkeypatch.setattr(run, "CLIENTS_PER_SCENARIO", 3)
    monkeypatch.setattr(run, "BEHAVIOURS", {"polite": 1})
    asyncio.run(drive())
    return report


def only_scenarios(monkeypatch, **scenarios):
    monkeypatch.setattr(hostile, "SCENARIOS", scenarios)
    monkeypatch.setattr(hostile, "SCENARIO_SECONDS", 0.1)


def test_a_sound_server_passes(tiny, monkeypatch, capsys):
    only_scenarios(monkeypatch, many_prompts=SCENARIOS["many_prompts"])
    monkeypatch.setattr(run, "CLIENTS_PER_SCENARIO", 2)
    monkeypatch.setattr(run, "REPLAYS_PER_SCENARIO", 1)
    report = run.soak(str(tiny), ["--threads=1", "--kv-cache-tokens=1024"], 0, seed=2)
    assert not report.failures
    assert len(report.requests) == 12 and len(report.replays) >= 10 and len(report.behaviours) == 4
    assert report.metrics["num_preemptions"] and report.metrics["prefix_cache_hits"]
    assert report.metrics["blocks_in_use"] == 0
    assert report.hostile["many_prompts"] and report.bystander_clients >= 2
    show(report)
    assert "passed after" in capsys.readouterr().out


LIES = {
    "5xx": lambda status, text, _: (500, text),
    "wrong refusals": lambda status, text, _: (429, text),
    "broken replies": lambda status, text, _: (status, text[:-20]),
    "differing bits": lambda status, text, alone: (
        status,
        text.replace('"token_ids":[', '"token_ids":[1') if alone else text,
    ),
}


@pytest.mark.parametrize("check", LIES)
def test_a_wrong_reply_fails(server, check, monkeypatch):
    async def tamper(request, status, text):
        if request.method == "GET":
            return status, text
        return LIES[check](status, text, json.loads(request.content)["cache_salt"])

    assert [*soak_through(server, tamper, monkeypatch).failures] == [check]


@pytest.mark.parametrize("check", [*LIES, "starved key"])
def test_harm_to_the_well_behaved_key_fails(server, check, monkeypatch):
    async def play(sender):
        playing.set()

    async def tamper(request, status, text):
        if request.url.path != "/v1/completions" or not playing.is_set():
            return status, text
        if check == "starved key":
            await asyncio.Event().wait()
        return LIES[check](status, text, True)

    async def drive():
        async with lying(server[0], tamper) as http:
            await hostile.HostileTraffic(http, "", report).round(RandomRequests(0), lambda: None)

    report, playing = Report(), asyncio.Event()
    only_scenarios(monkeypatch, harmless=lambda target: play)
    monkeypatch.setattr(hostile, "_BYSTANDER_SCENARIOS", [scenarios.completion])
    monkeypatch.setattr(hostile, "PATIENCE_SECONDS", 0.2 if check == "starved key" else 60)
    asyncio.run(drive())
    assert [*report.failures] == [check]


def test_a_server_past_its_memory_cap_fails(tiny, monkeypatch):
    only_scenarios(monkeypatch)
    monkeypatch.setattr(run, "CLIENTS_PER_SCENARIO", 1)
    monkeypatch.setattr(run, "REPLAYS_PER_SCENARIO", 0)
    monkeypatch.setattr(run, "HEADROOM_BYTES", -(10**8))
    assert "memory cap" in run.soak(str(tiny), ["--threads=1"], 0, seed=1).failures


def test_a_hang_fails(server, monkeypatch):
    async def tamper(request, status, text):
        await asyncio.Event().wait()

    monkeypatch.setattr(run, "PATIENCE_SECONDS", 0.2)
    failures = soak_through(server, tamper, monkeypatch).failures
    assert [*failures] == ["hangs"] and len(failures["hangs"]) == 3


def test_a_block_that_stays_in_use_fails(server, monkeypatch):
    async def tamper(request, status, text):
        return status, re.sub(r"(kv_cache_usage_perc\{.*\}) 0.0", r"\1 0.5", text)

    monkeypatch.setattr(run, "_SETTLE_SECONDS", 0)
    report = soak_through(server, tamper, monkeypatch)
    assert [*report.failures] == ["leaked blocks"] and report.metrics["blocks_in_use"] > 0


@pytest.mark.parametrize(("leak", "failures"), [(0, []), (20_000, ["memory growth"])])
def test_memory_may_grow_only_in_the_warm_up(leak, failures, capsys):
    memory = [(time, 10**8 + 10**5 * min(time, 500) + leak * time) for time in range(0, 1801, 20)]
    memory[-1] = 1800, 10**9  # One high sample is no leak.
    (report := Report(seconds=1800, memory=memory)).close()
    assert [*report.failures] == failures
    show(report)
    assert ("FAILED" in capsys.readouterr().out) == bool(failures)


def test_an_event_ends_only_at_a_newline():
    async def read():
        stream = httpx2.Response(200, text=': waiting\n\ndata: "a\x85b\u2028c"\r\n\r\ndata:1\n\n')
        return [data async for data in event_data(stream)]

    assert asyncio.run(read()) == ['"a\x85b\u2028c"', "1"]


def test_bits_know_nothing_of_chunks_but_see_a_last_digit():
    def bits(*chunks):
        joined = ReplyBits()
        for index, text, scores in chunks:
            choice = {"index": index, "text": text, "logprobs": {"token_logprobs": scores}}
            joined.add({"id": text, "choices": [choice]})
        return joined

    whole = bits((0, "ab", [-0.1, -0.2]), (1, "c", [-0.3]))
    assert not whole.differences(bits((0, "a", [-0.1]), (1, "c", [-0.3]), (0, "b", [-0.2])))
    other = bits((0, "ab", [-0.1, -0.2]), (1, "c", [-0.30000000000000004]))
    assert whole.differences(other) == [".choices[1].logprobs.token_logprobs"]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama", "gpt_oss", "qwen3_next"])
def test_the_command(family, case):
    command = [*COMMAND, "soak", family(case), "--minutes=0.5", "--reasoning-parser", "think"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"preemptions +[1-9]", done.stdout)


@pytest.mark.slow
def test_the_load_benchmark():
    command = [*COMMAND, "bench", SMOL, "--workload=load", "--json"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    crowd = result["crowd"]
    assert (crowd["streams"], crowd["excess"]) == ({"200": 1000}, {"429": 100})
    assert {one["status"] for one in result["refusals"]} == {400, 413}
    assert all(one["peak_bytes"][1] < 12 * one["peak_bytes"][0] for one in result["growth"])
