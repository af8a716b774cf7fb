"""The isolation benchmark's hostile client, its cap on memory, and its verdicts."""

import asyncio
import json
import math
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from support import COMMAND, wait_for

from tokenmill.bench.isolation import measure
from tokenmill.bench.isolation.measure import Cost, FirstToken, Harm, IsolationResult
from tokenmill.bench.isolation.scenarios import SCENARIOS, playing
from tokenmill.bench.isolation.sender import Sender
from tokenmill.bench.isolation.server import ProcessMonitor
from tokenmill.cli.bench_fleet import report_isolation
from tokenmill.errors import SetupError
from tokenmill.options import Options


def test_a_flood_is_measured_on_a_server_of_its_own(tiny, monkeypatch, capsys):
    monkeypatch.setattr(measure, "WINDOW_SECONDS", 0.3)
    monkeypatch.setattr(measure, "_SAMPLES", 1)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    report_isolation(Options(str(tiny), threads=1), ["long_prompts"], as_json=True)
    report = json.loads(capsys.readouterr().out)
    [result] = report["scenarios"]
    assert result["lived"] and 0 < result["peak_bytes"] < 10**9 < report["cap_bytes"] < 1.1e9
    assert sum(result["cost"]["statuses"].values()) == 64 and not result["cost"]["errors"]
    assert result["harm"]["chat_seconds"] and not result["harm"]["stream_failed"]
    assert [one["prompt_tokens"] for one in result["first_tokens"] if one["seconds"]] == [8, 256]


def test_the_cap_kills_a_process_for_its_childs_memory():
    child = "import time; held = b'x' * 10**8; time.sleep(60)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    with (
        subprocess.Popen([sys.executable, "-c", parent]) as process,
        ProcessMonitor(process.pid, cap=9 * 10**7) as monitor,
    ):
        assert process.wait(60) == -signal.SIGKILL
        assert monitor.over_cap and not monitor.alive() and monitor.peak > 9 * 10**7
        wait_for(lambda: not monitor.resident())


def test_the_sender_counts_each_kind_of_end_and_hangs_up():
    replies = {
        b"/fine": b"HTTP/1.1 200 OK\r\n\r\n{}",
        b"/early": b"HTTP/1.1 413 Too Large\r\n\r\ntoo large",
        b"/fails": b'HTTP/1.1 200 OK\r\n\r\ndata: {"type":"server_error"}',
        b"/closes": b"",
    }

    async def serve(reader, writer):
        path = (await reader.readuntil(b"\r\n\r\n")).split()[1]
        if path in replies:
            writer.write(replies[path])
        else:
            started = await reader.readexactly(3)
            stalled.set()
            received.set_result(started + await reader.read())
        writer.close()

    async def drive():
        nonlocal received
        received = asyncio.Future()
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            sender = Sender(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", "key")
            for path in replies:
                await sender.post(path.decode(), b"x" * 10**7 * (path == b"/early"))
            async with playing(lambda sender: sender.post("/stalls", b"abcd", withheld=1), sender):
                await stalled.wait()
            assert await received == b"abc"
        return sender

    stalled, received = asyncio.Event(), None
    sender = asyncio.run(drive())
    assert sender.statuses == {"200": 1, "413": 1, "500": 1, "closed": 1, "open": 1}
    assert sender.errors == {"413": "too large", "500": 'data: {"type":"server_error"}'}


COST, HARM = Cost({"400": 1}, {}, 3 * 10**7, 0.9, 3 * 10**8, 0), Harm(1, 34, 100, False, {"400": 9})
SOUND = IsolationResult("", True, 0, COST, HARM, [FirstToken(8, 3, 1)])


@pytest.mark.parametrize(
    ("target", "change"),
    [
        ("lived", {"lived": False}),
        ("5xx", {"harm": replace(HARM, statuses={"500": 1})}),
        ("answered", {"harm": replace(HARM, chat_seconds=math.inf)}),
        ("speed", {"harm": replace(HARM, tokens_per_second=33)}),
        ("speed", {"harm": replace(HARM, stream_failed=True)}),
        ("refusal", {"cost": replace(COST, cpu_seconds=1)}),
        ("memory", {"cost": replace(COST, memory_bytes=3 * 10**8 + 1)}),
        ("first token", {"first_tokens": [FirstToken(8, 3.1, 1)]}),
        ("first token", {"first_tokens": [FirstToken(8, 1, math.inf)]}),
    ],
)
def test_each_target_can_be_missed(target, change):
    assert not SOUND.misses()
    assert replace(SOUND, **change).misses() == [target]


def test_an_unknown_scenario_is_refused_with_the_list(tiny):
    with pytest.raises(SetupError, match=r"no scenario 'flood'.*many_prompts"):
        report_isolation(Options(str(tiny)), ["flood"], as_json=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_the_server_outlives_each_scenario_and_answers_another_key(tiny, name):
    command = [*COMMAND, "bench", tiny, "--workload=isolation", f"--scenario={name}", "--json"]
    done = subprocess.run([*command, "--threads=1"], stdout=subprocess.PIPE, check=True)
    [result] = json.loads(done.stdout)["scenarios"]
    assert not {"lived", "5xx", "answered", "memory"} & {*result["misses"]}, result
