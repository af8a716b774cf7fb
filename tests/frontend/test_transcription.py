"""Transcription in Python: features, timestamps, windows and fallbacks."""

import asyncio
import shutil
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support.speech import (
    DE,
    EN,
    END,
    PREVIOUS,
    RATE,
    START,
    TRANSCRIBE,
    TRANSLATE,
    ZERO,
    bursts,
    noise,
    save_whisper,
    spoken,
)

from tokenmill import LLM, AsyncLLM, RequestError
from tokenmill.backends.native.encoder import NativeEncoder
from tokenmill.bench.features import FeatureInputs, measure_feature
from tokenmill.frontend import transcription
from tokenmill.multimodal.audio import as_wav
from tokenmill.multimodal.whisper import Recording
from tokenmill.options import Options
from tokenmill.text.whisper import WhisperTokens

GREEDY = 1e-9  # As 0, but with no fallbacks.


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    reference = save_whisper(folder := tmp_path_factory.mktemp("whisper"))
    return SimpleNamespace(folder=folder, reference=reference, llm=LLM(folder))


def watch(llm, monkeypatch):
    """Each request that it prepares from now on."""
    replies, prepare = [], llm._service.prepare

    def keeping(*arguments, **more):
        replies.append(prepare(*arguments, **more))
        return replies[-1]

    monkeypatch.setattr(llm._service, "prepare", keeping)
    return replies


def windows(samples):
    recording = Recording(as_wav(samples, RATE), (3000, 80), 100)
    while recording.fill():
        if window := recording.window():
            yield window
            recording.advance(window.length)


@pytest.mark.parametrize("seconds", [1.2345, 30])
def test_features_match_transformers(seconds):
    [window] = windows(samples := bursts(seconds))
    theirs = transformers.WhisperFeatureExtractor()(samples, sampling_rate=RATE).input_features
    assert np.allclose(window.features, theirs[0].T, 0, 1e-3)


def test_silence_and_steady_noise_make_no_window():
    hum = np.sin(np.arange(9 * RATE) * 2 * np.pi * 50 / RATE).astype(np.float32) / 20
    rumble = np.cumsum(noise(30, 1e-4))
    for samples in noise(0, 0), noise(31, 0), noise(31, 0.02), hum, rumble, bursts(9) / 1000:
        assert not list(windows(samples))
    [window] = windows(np.concatenate([noise(40, 0.001), bursts(3)]))
    assert 3940 <= window.start <= 3950


@pytest.mark.parametrize(
    ("pause", "seconds", "places"),
    [
        (25, 4, [(0, 2750), (2750, 450)]),
        (25, 1, [(0, 2900)]),
        (9, 20, [(0, 3000), (3000, 200)]),
    ],
)
def test_speech_that_resumes_near_a_windows_end_is_left_to_the_next(pause, seconds, places):
    samples = np.concatenate([bursts(3), noise(pause, 0.001), bursts(seconds)])
    assert [(one.start, one.length) for one in windows(samples)] == places


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_timestamps_follow_transformers_rules(whisper, backend, monkeypatch):
    llm = LLM(whisper.folder, backend=backend)
    replies = watch(llm, monkeypatch)
    llm.transcribe((bursts(8), RATE), language="de", temperature=GREEDY)
    config = transformers.GenerationConfig(
        no_timestamps_token_id=ZERO - 1, eos_token_id=END, max_initial_timestamp_index=50
    )
    rules, outweighed = transformers.WhisperTimeStampLogitsProcessor(config, 3), 0
    for reply in replies:
        ids = torch.tensor([reply.request.prompt + reply._choices[0].token_ids])
        features = torch.tensor(reply.request.encoder_input.features.T[None])
        logits = whisper.reference(features, decoder_input_ids=ids).logits.detach()
        for at in range(3, ids.shape[1]):
            [scores] = rules(ids[:, :at], logits[:, at - 1])
            assert scores[ids[0, at]] > scores.max() - 0.1
            outweighed += ids[0, at - 1] < ZERO <= ids[0, at] and logits[0, at - 1].argmax() < ZERO
    assert outweighed


@pytest.mark.parametrize(
    ("reply", "segments", "frames"),
    [
        ([ZERO, 7, ZERO + 9, ZERO + 10, 8, ZERO + 20, END], [(0, 18), (20, 40)], 100),
        ([ZERO, 7, ZERO + 9, ZERO + 10, 8, ZERO + 20], [(0, 18), (20, 40)], 40),
        ([ZERO, 7, ZERO + 9, ZERO + 10, 8], [(0, 18)], 18),
        ([ZERO, 7, ZERO + 9, ZERO + 9, END], [(0, 18)], 18),
        ([ZERO + 2, 7, 8, END], [(4, 100)], 100),
        ([ZERO, 7, ZERO + 70, END], [(0, 100)], 100),
    ],
)
def test_an_unfinished_segment_is_left_to_the_next_window(whisper, reply, segments, frames):
    parts, used = WhisperTokens(whisper.llm._service.tokenizer, 544).split(reply, 100)
    assert ([part[:2] for part in parts], used) == (segments, frames)


def test_prompts_and_fallbacks(whisper, monkeypatch):
    """Random weights are never sure of their text."""
    replies = watch(whisper.llm, monkeypatch)
    prompt = "x" * 99 + "<|translate|>"
    result = whisper.llm.transcribe((bursts(1), RATE), prompt=prompt, translate=True)
    detection, *readings = (reply.request for reply in replies)
    assert (detection.prompt, detection.params.allowed_token_ids) == ([START], [EN, DE])
    assert [one.params.temperature for one in readings[:6]] == [0, 0.2, 0.4, 0.6, 0.8, 1]
    previous, *words, start, language, task = readings[0].prompt
    assert (previous, start, task) == (PREVIOUS, START, TRANSLATE)
    assert whisper.llm._service.tokenizer.decode(words) == prompt[-23:] and max(words) < END
    assert language == {"en": EN, "de": DE}[result.language]

    monkeypatch.setattr(transcription, "_LEAST_LOGPROB", -99)
    monkeypatch.setattr(transcription, "_MOST_COMPRESSION", 99)
    replies.clear()
    whisper.llm.transcribe((bursts(1), RATE), language="de-AT")
    assert {(*one.request.prompt, one.request.params.temperature) for one in replies} == {
        (START, DE, TRANSCRIBE, 0)
    }


def test_the_same_bits_from_any_source_and_under_traffic(whisper, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(as_wav(samples := bursts(7), RATE))
    alone = whisper.llm.transcribe(path)
    assert alone.duration == 7 and alone.segments[-1].seek > 0
    assert all(a.end <= b.start for a, b in zip(alone.segments, alone.segments[1:], strict=False))
    llm = AsyncLLM(whisper.folder, threads=1, max_num_batched_tokens=16)

    async def crowd():
        sources = str(path), path.read_bytes(), (samples, RATE), (bursts(3, 1), RATE)
        return await asyncio.gather(*map(llm.transcribe, sources))

    *same, other = asyncio.run(crowd())
    assert same == [alone] * 3 and other != alone


def test_memory_does_not_grow_with_the_recording(whisper):
    file = as_wav(noise(150, 0), RATE)
    tracemalloc.start()
    result = whisper.llm.transcribe(file)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (result.text, result.language, result.duration) == ("", None, 150)
    assert peak < len(file) / 2


def test_the_benchmark_encodes_afresh_in_each_round(whisper, tmp_path, monkeypatch):
    (path := tmp_path / "a.wav").write_bytes(as_wav(bursts(0.6), RATE))
    passes, encode = [], NativeEncoder.encode_in_pieces
    monkeypatch.setattr(
        NativeEncoder, "encode_in_pieces", lambda *given: passes.append(1) or encode(*given)
    )
    peers = FeatureInputs(False, None, [], str(path))
    _, [result] = measure_feature(Options(str(whisper.folder)), "speech", peers, 2)
    assert result.speed > 0 and len(passes) == 3


def test_refusals_name_their_cause(whisper, tiny_llm, monkeypatch):
    audio = bursts(1), RATE
    for why, call in {
        "cannot transcribe": lambda: tiny_llm.transcribe(audio),
        "one of de, en": lambda: whisper.llm.transcribe(audio, language="xx"),
        "temperature": lambda: whisper.llm.transcribe(audio, temperature=-1),
        "damaged": lambda: whisper.llm.transcribe(b"no sound"),
        "one row": lambda: whisper.llm.transcribe((np.zeros((2, 9)), RATE)),
    }.items():
        with pytest.raises(RequestError, match=why):
            call()
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(RequestError, match="pip install"):
        whisper.llm.transcribe(audio)


STORY = """The morning train left the station ten minutes late. Most of the people were reading the
news or looking out of the window. A young woman asked if there was a place to buy coffee. The man
next to her said that he did not know. After an hour they reached the river, and the sun came out.
The children at the back started to sing. Everyone was happy to arrive in the city before lunch.
In the evening they all went home again, and told their friends about the day. The next morning it
was raining, so they stayed in the house and played games together."""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")
@pytest.mark.parametrize("size", ["tiny", "base", "small"])
def test_real_weights_give_transformers_text(size, tmp_path):
    llm = LLM(name := f"openai/whisper-{size}")
    processor = transformers.WhisperProcessor.from_pretrained(name)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    german = spoken(
        "Guten Morgen. Ich möchte heute mit dem Zug nach Berlin fahren.", tmp_path, "de"
    )
    story = spoken(STORY, tmp_path)
    assert len(story) > 30 * RATE
    for samples, language, task in (story, "en", "transcribe"), (german, "de", "translate"):
        whole = {"truncation": False, "return_attention_mask": True, "return_tensors": "pt"}
        inputs = processor(samples, sampling_rate=RATE, **whole)
        [tokens] = model.generate(**inputs, task=task, return_timestamps=True, num_beams=1)
        ours = llm.transcribe((samples, RATE), translate=task == "translate", temperature=GREEDY)
        assert ours.text == processor.decode(tokens, skip_special_tokens=True).strip()
        assert ours.language == language
    click = np.concatenate([noise(1, 0.0005), noise(0.01, 0.3), noise(4, 0.0005)])
    assert llm.transcribe((click, RATE)).text == ""
