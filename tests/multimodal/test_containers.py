"""Decoding video and audio, against what went into each file."""

import os
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from support.clips import clip, recording, tone
from support.pictures import picture

from tokenmill.multimodal import video
from tokenmill.multimodal.audio import as_wav, decode_audio
from tokenmill.multimodal.video import video_frames, video_header

GREYS = [Image.new("RGB", (48, 32), (20 * n,) * 3) for n in range(12)]


def shown(data, wanted):
    """The number of the grey in each of these frames."""
    frames = video_frames(data, video_header(data, 60), wanted)
    return [round(frame.mean() / 20) for frame in frames]


@pytest.mark.parametrize(
    ("format", "codec", "live"),
    [("mp4", "libx264", False), ("mov", "libx264", False), ("webm", "libvpx", True)],
)
def test_frames_are_found_by_number(format, codec, live):
    data = clip(GREYS, 30, format, codec, live=live)
    assert video_header(data, 60)[:4] == ("video", (48, 32), 12, 30)
    assert shown(data, [0, 1, 2, 7, 7, 11]) == [0, 1, 2, 7, 7, 11]


def test_a_variable_frame_rate_gives_what_shows_at_each_time():
    data = clip(GREYS[:6], 10, "webm", "libvpx", [0, 100, 200, 300, 4000, 5900], live=True)
    assert video_header(data, 60).seconds == pytest.approx(6)
    assert shown(data, range(6)) == [3, 3, 3, 3, 4, 4]


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_turned_video_is_upright(degrees):
    data = clip([picture().rotate(-degrees, expand=True)] * 2, rotation=degrees)
    [frame] = video_frames(data, video_header(data, 60), [0])
    assert abs(frame - np.asarray(picture(), float)).mean() < 6


@pytest.mark.parametrize("live", [False, True])
def test_a_video_past_a_limit_is_refused_undecoded(live, monkeypatch):
    data = clip(GREYS, 1, "webm", "libvpx", live=live)
    monkeypatch.setattr(video, "_frames", None)
    with pytest.raises(ValueError, match="longer than 10 seconds"):
        video_header(data, 10)
    for limit, cause in ("MAX_FRAMES", "11 frames"), ("MAX_FRAME_PIXELS", "11 pixels"):
        monkeypatch.setattr(video, limit, 11)
        with pytest.raises(ValueError, match=f"more than {cause}"):
            video_header(data, 60)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (other := tmp_path / "a.mp4").write_bytes(clip(GREYS))
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{other}\n#EXT-X-ENDLIST\n"
    for text in "ffconcat version 1.0\nfile a.mp4\n", hls:
        with pytest.raises(ValueError, match="damaged, or none of MP4"):
            video_header(text.encode(), 60)
    with pytest.raises(ValueError, match="a file's bytes"):
        video_header(os.fspath(other), 60)


@pytest.mark.parametrize(
    ("format", "codec", "rate", "live"),
    [
        ("wav", "pcm_s16le", 8000, False),
        ("flac", "flac", 96_000, False),
        ("ipod", "aac", 44_100, False),
        ("mp3", "libmp3lame", 22_050, False),
        ("ogg", "libopus", 48_000, False),
        ("webm", "libopus", 48_000, True),
    ],
)
def test_a_recording_becomes_mono_at_the_rate_asked_for(format, codec, rate, live):
    data = recording(tone(1.5, rate), rate, format, codec, live)
    got = np.concatenate(list(decode_audio(data, 16_000)))
    assert got.dtype == np.float32
    assert 0 <= len(got) - 24_000 < 500
    assert abs(got[:24_000] - tone(1.5, 16_000)).mean() < 0.02
    with pytest.raises(ValueError, match="longer than 1 seconds"):
        list(decode_audio(data, 16_000, 1))


def test_a_long_recording_is_decoded_in_constant_memory(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(as_wav(tone(120, 8000), 8000))
    list(decode_audio(as_wav(tone(1, 8000), 8000), 16_000))  # For its imports.
    tracemalloc.start()
    with path.open("rb") as file:
        count = sum(map(len, decode_audio(file, 16_000)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 120 * 16_000
    assert peak < 1_000_000


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "damaged"), (b"x" * 999, "damaged"), (clip(GREYS), "no audio track")],
    ids=range(3),
)
def test_a_bad_recording_has_its_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        list(decode_audio(data, 16_000))


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("flac", "flac"),
        ("webm", "libopus"),
        ("mp3", "libmp3lame"),
        ("ogg", "libopus"),
    ],
)
def test_a_recording_that_is_cut_short_is_refused(format, codec):
    data = recording(tone(10, 48_000), 48_000, format, codec)
    assert sum(map(len, decode_audio(data, 16_000))) >= 159_000
    with pytest.raises(ValueError, match="damaged: it ends after"):
        list(decode_audio(data[: len(data) // 2], 16_000))


def test_an_ogg_that_stops_between_pages_is_a_live_recording():
    data = recording(tone(10, 48_000), 48_000, "ogg", "libopus")
    assert sum(map(len, decode_audio(data[: data.rfind(b"OggS")], 16_000))) >= 128_000


@pytest.mark.parametrize("stated", [0, 0x7FFFF024, 0xFFFFFFFF])
def test_a_wav_that_was_written_to_a_pipe_is_whole(stated):
    data = as_wav(tone(1, 16_000), 16_000)
    piped = data[:4] + stated.to_bytes(4, "little") + data[8:]
    assert sum(map(len, decode_audio(piped, 16_000))) == 16_000
