"""What is parsed here either reads or is refused, however it is spoiled."""

import contextlib
import io
import json
import random
import shutil

import numpy as np
import pytest
import safetensors
from support.call_templates import FORMATS
from support.fuzzing import quick_and_long, spoiled_bytes, spoiled_json
from support.gguf_files import save_gguf
from support.tool_samples import SAMPLES, TOOLS

from tokenmill import LLM, SetupError
from tokenmill.cluster.transfer import Peer, frames
from tokenmill.engine.interface import PullFailed
from tokenmill.text.formats import REASONING_FORMATS
from tokenmill.text.splitter import ReplyFormat, Splitter
from tokenmill.text.tools import Toolbox
from tokenmill.weights.gguf.header import read_header
from tokenmill.weights.safetensors import read_tensors


def split(turn, chunks):
    splitter = Splitter(turn)
    answer = "".join(map(splitter.feed, chunks)) + splitter.feed("", last=True)
    calls = [(call.name, call.arguments) for call in splitter.calls.pieces]
    return splitter.reasoning, answer, calls, splitter.stopped_by


@quick_and_long(30, 1500)
@pytest.mark.parametrize("name", FORMATS)
def test_a_spoiled_reply_reads_the_same_in_any_chunks(name, rounds):
    tools = Toolbox.read(TOOLS, None, True).callable
    for rng in map(random.Random, range(rounds)):
        marks = rng.choice([*REASONING_FORMATS.values()])
        thinking, constrained = rng.random() < 0.3, rng.random() < 0.2
        turn = ReplyFormat(marks, thinking, FORMATS[name], tools, ("<stop>",), constrained)
        text = f"{marks.open}Hm `x`.{marks.close}" + rng.choice(["", "So.\n", "```\n<stop>"])
        text = spoiled_bytes((text + SAMPLES[name]).encode(), rng).decode(errors="replace")
        cuts = sorted(rng.choices(range(len(text) + 1), k=20))
        chunks = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert split(turn, chunks) == split(turn, text) == split(turn, [text]), text


@quick_and_long(500, 50_000)
def test_spoiled_frames_never_give_a_wrong_block(rounds, monkeypatch):
    keys, sizes = [bytes([n]) * 32 for n in range(7)], [8] * 5 + [24] * 2
    blocks = [random.Random(n).randbytes(size) for n, size in enumerate(sizes)]
    runs = [
        (keys[run], np.array([[*block] for block in blocks[run]], np.uint8))
        for run in (slice(0, 3), slice(3, 5), slice(5, 7))
    ]
    whole, codes = b"".join(frames("same", runs)), set()
    monkeypatch.setattr(Peer, "_ask", lambda *_: io.BytesIO(sent))
    for rng in map(random.Random, range(rounds)):
        sent, got = spoiled_bytes(whole, rng), []
        try:
            for pages in Peer("peer", "lease", 7, "secret").read("same", keys, 0, sizes):
                got += map(bytes, pages)
            assert got == blocks and sent.startswith(whole)
        except PullFailed as error:
            assert got == blocks[: len(got)]
            codes.add(error.code)
    assert codes == {"damaged", "lease_gone"}


def spoiled_safetensors(whole, rng):
    end = 8 + int.from_bytes(whole[:8], "little")
    if rng.random() < 0.3:
        return spoiled_bytes(whole, rng, end)
    words = ["dtype", "shape", "data_offsets", "__metadata__", "F32", "F16", "U8", "F4"]
    header = json.dumps(spoiled_json(json.loads(whole[8:end]), rng, words)).encode()
    return len(header).to_bytes(8, "little") + header + whole[end:]


@quick_and_long(300, 20_000)
def test_a_spoiled_safetensors_header(tmp_path, rounds):
    """Whatever the reference takes too must have the same contents."""
    from safetensors.numpy import save

    shapes = {"matrix": (3, 4), "empty": (0, 5), "scalar": (), "row": (6,)}
    whole = save({k: np.random.default_rng(0).random(s, np.float32) for k, s in shapes.items()})
    file, compared = tmp_path / "model.safetensors", 0
    for rng in map(random.Random, range(rounds)):
        file.write_bytes(content := spoiled_safetensors(whole, rng))
        with contextlib.suppress(SetupError, safetensors.SafetensorError):
            ours = {name: tensor.read().tobytes() for name, tensor in read_tensors(file).items()}
            assert ours == {name: one["data"] for name, one in safetensors.deserialize(content)}
            compared += 1
    assert 0 < compared < rounds / 2


def test_an_empty_tensor_of_a_vast_shape(tmp_path):
    header = json.dumps({"a": {"dtype": "F32", "shape": [0, 2**62], "data_offsets": [0, 0]}})
    (file := tmp_path / "a").write_bytes(len(header).to_bytes(8, "little") + header.encode())
    with pytest.raises(SetupError, match="shape of a"):
        read_tensors(file)


@quick_and_long(15, 1000)
@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_a_model_with_a_spoiled_header_loads_or_is_refused(tiny, tmp_path, kind, rounds):
    model = shutil.copytree(tiny, tmp_path / "model")
    file, refusals = model / f"model.{kind}", 0
    if kind == "gguf":
        save_gguf(tiny, model := file)
        end = min(tensor.offset for tensor in read_header(file).tensors.values())
    whole = file.read_bytes()
    for rng in map(random.Random, range(rounds)):
        spoiled = spoiled_bytes(whole, rng, end) if kind == "gguf" else None
        file.write_bytes(spoiled_safetensors(whole, rng) if spoiled is None else spoiled)
        try:
            LLM(model, kv_cache_tokens=64, threads=1)._service.engine.close()
        except SetupError as error:
            assert "\n" not in str(error)
            refusals += 1
    assert refusals > rounds / 2
