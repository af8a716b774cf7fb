"""Transcriptions and translations, through OpenAI's SDK, the command and a router."""

import json
import re
import socket
import subprocess

import httpx2
import openai
import pytest
from openai.types.audio import Transcription, TranscriptionVerbose, TranslationVerbose
from support import COMMAND, routing, serving, wait_for
from support.app_fixture import check, metric, serve_registry
from support.clips import recording
from support.speech import RATE, bursts, noise, save_whisper

from tokenmill import TranscriptionSegment
from tokenmill.multimodal.audio import as_wav
from tokenmill.options import Options
from tokenmill.protocols.transcription import text_pieces
from tokenmill.server.model_registry import list_models
from tokenmill.server.settings import Settings

PATH = "/v1/audio/transcriptions"
WAV = "a.wav", as_wav(bursts(7), RATE)
QUICK = {"model": "whisper-1", "temperature": 0.5}  # It has no fallbacks.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_whisper(folder := tmp_path_factory.mktemp("whisper"))
    return folder


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    limits = {"max_body_bytes": 1000, "max_audio_bytes": 3_000_000, "max_audio_seconds": 3000}
    settings = Settings(state_dir=str(tmp_path_factory.mktemp("state")), **limits)
    with serve_registry(list_models(Options(""), {"w": str(folder)}, {}), settings) as served:
        yield served


def test_every_format_has_the_same_text(server):
    def ask(**more):
        return server.openai.audio.transcriptions.create(file=WAV, **QUICK, **more)

    plain = check(Transcription, ask())
    verbose = ask(response_format="verbose_json", timestamp_granularities=["segment"])
    check(TranscriptionVerbose, verbose)
    assert plain.text and (plain.usage.seconds, verbose.duration) == (7, 7)
    assert verbose.text == plain.text == "".join(one.text for one in verbose.segments).strip()
    assert ask(response_format="text") == plain.text + "\n"
    *deltas, done = ask(stream=True)
    assert len(deltas) > 1 and "".join(one.delta for one in deltas) == done.text == plain.text
    for format, point in ("srt", ","), ("vtt", "."):
        starts = re.findall(
            rf"^00:00:(\d\d[{point}]\d{{3}}) --> ", ask(response_format=format), re.M
        )
        assert [float(one.replace(",", ".")) for one in starts] == [
            one.start for one in verbose.segments
        ]
    other = server.openai.audio.translations.create(
        file=WAV, response_format="verbose_json", **QUICK
    )
    assert check(TranslationVerbose, other).segments != verbose.segments


def test_text_cannot_break_a_cue():
    segment = TranscriptionSegment(0, 3599.5, 3661.02, " <b>\n\n--> & ", [], 0, 0, 0, 0)
    srt, vtt = ("".join(text_pieces([segment], format)) for format in ("srt", "vtt"))
    assert srt == "1\n00:59:59,500 --> 01:01:01,020\n<b> → &\n\n"
    assert vtt == "WEBVTT\n\n00:59:59.500 --> 01:01:01.020\n&lt;b&gt; --&gt; &amp;\n\n"


@pytest.mark.parametrize(
    ("format", "codec", "rate"),
    [
        ("ipod", "aac", 44_100),
        ("webm", "libopus", 48_000),
        ("mp3", "libmp3lame", 22_050),
        ("ogg", "libopus", 24_000),
        ("wav", "pcm_s16le", 8000),
    ],
)
def test_what_phones_and_browsers_record(server, format, codec, rate):
    def ask(samples):
        file = "blob", recording(samples, rate, format, codec, live=format == "webm")
        create = server.openai.audio.transcriptions.create
        return create(file=file, response_format="verbose_json", **QUICK)

    heard = ask(bursts(2 * rate / RATE))
    assert heard.segments and heard.duration == pytest.approx(2, abs=0.1)
    assert ask(noise(3 * rate / RATE, 0.003)).text == ""


@pytest.mark.parametrize(
    ("fields", "file", "status", "why"),
    [
        ({"timestamp_granularities[]": "word"}, WAV, 400, "timestamp_granularities 'word'"),
        ({"include[]": "logprobs"}, WAV, 400, "include 'logprobs'"),
        ({"chunking_strategy[type]": "server_vad"}, WAV, 400, "chunking_strategy"),
        ({"response_format": "diarized_json"}, WAV, 400, "response_format"),
        ({"response_format": "srt", "stream": "true"}, WAV, 400, "stream needs"),
        ({"temperature": "nan"}, WAV, 400, "temperature"),
        ({"language": "Klingon"}, WAV, 400, "language"),
        ({"model": "other"}, WAV, 404, "does not exist"),
        ({"prompt": "x" * 70_000}, WAV, 400, "the form"),
        ({}, (None, b"words"), 400, "file is missing"),
        ({"stream": "true"}, ("memo.m4a", b"\0" * 999), 400, "'memo.m4a': it is damaged"),
        ({}, ("big.wav", bytes(3_000_000)), 413, "--max-audio-size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(server, fields, file, status, why):
    reply = server.http.post(PATH, data=fields, files={"file": file})
    assert reply.status_code == status and why in reply.json()["error"]["message"]


def test_the_task_is_listed_and_kept_to(server):
    assert [one.task for one in server.openai.models.list()] == ["transcribe"]
    assert "multipart/form-data" in server.http.post(PATH, json={}).text
    with pytest.raises(openai.BadRequestError, match="its task is transcribe"):
        server.openai.completions.create(model="w", prompt="Hi")


def test_a_stream_ends_with_a_fault_that_comes_to_light_late(server, monkeypatch):
    def damaged(*arguments):
        yield bursts(6)
        raise ValueError("it is damaged")

    monkeypatch.setattr("tokenmill.multimodal.whisper.decode_audio", damaged)
    events = server.openai.audio.transcriptions.create(file=WAV, stream=True, **QUICK)
    assert next(events).delta
    with pytest.raises(openai.APIError, match=r"'a\.wav': it is damaged"):
        list(events)


def test_a_hang_up_stops_the_work(server):
    file = "long.wav", as_wav(bursts(40), 1000)  # So it lasts for 640 s.
    request = server.http.build_request("POST", PATH, files={"file": file})
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    url, slots = str(server.http.base_url), server.app.state.serving.slots
    before = metric(url, "vllm:request_success_total")
    with socket.create_connection(server.address) as client:
        client.sendall(f"POST {PATH} HTTP/1.1\r\n{head}\r\n".encode() + request.read())
        wait_for(lambda: metric(url, "vllm:request_success_total") > before)
    wait_for(lambda: not slots.taken)
    assert metric(url, "vllm:request_success_total") < before + 640 / 5.5


@pytest.mark.slow
def test_the_command_prints_what_the_server_sends(server, folder, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(WAV[1])
    command = [*COMMAND, "transcribe", path, "--format=srt", "--temperature=0.5", "--translate"]
    places = f"--model={folder}", f"--url={server.http.base_url}"
    local, remote = (subprocess.check_output([*command, place]) for place in places)
    assert local == remote and local.startswith(b"1\n00:00:0")


def test_a_router_goes_on_with_another_worker(folder):
    def events(url, disturb=None):
        form = {"data": QUICK | {"stream": "true"}, "files": {"file": as_wav(bursts(60), RATE)}}
        with httpx2.stream("POST", url + PATH, headers=key, timeout=60, **form) as reply:
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line[6:])
                    if disturb:
                        disturb()

    flags, key = ["--served-model-name=m", "--threads=1"], {"authorization": "Bearer k"}
    with (
        serving(folder, *flags, "--max-audio-seconds=61") as (first, victim),
        serving(folder, *flags, "--max-audio-seconds=61") as (second, _),
        routing([first, second], "--api-key=k") as (url, _),
    ):
        wait_for(lambda: metric(url, "tokenmill:worker_up", key) == 2)
        moved = list(events(url, victim.kill))
        assert moved == list(events(second)) and moved[-1]["type"] == "transcript.text.done"
        assert httpx2.post(url + PATH, files={"file": WAV}).status_code == 401
        reply = httpx2.post(second + PATH, files={"file": as_wav(bursts(5), 1000)})
        assert reply.status_code == 400 and "longer than 61 seconds" in reply.text
