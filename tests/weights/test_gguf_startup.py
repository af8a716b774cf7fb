"""Finding a GGUF model on the hub, and refusing a bad one in one line."""

import hashlib
import http.server
import json
import os
import random
import struct
import subprocess
import threading
import tracemalloc
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from support import COMMAND, refusal, run
from support.gguf_files import save_gguf

from tokenmill import LLM, SetupError
from tokenmill.bench.runner import read_graph
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.gguf.download import fetch_gguf
from tokenmill.weights.source import open_source

COMMIT = "c" * 40


@pytest.fixture
def file(tiny, tmp_path):
    save_gguf(tiny, tmp_path / "model.gguf")
    return tmp_path / "model.gguf"


def refused(model):
    """The message, which must come before any large allocation."""
    tracemalloc.start()
    try:
        with pytest.raises(SetupError) as caught:
            LLM(model)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
    [line] = str(caught.value).splitlines()
    return line


@pytest.mark.parametrize("keep", [0, 3, 10, 100, 2000, 100_000, -40])
def test_a_cut_off_file(file, keep):
    file.write_bytes(file.read_bytes()[:keep])
    assert "model.gguf is cut off" in refused(file)


def test_the_command_prints_one_line(file):
    file.write_bytes(file.read_bytes()[:100_000])
    assert "ends at byte" in refusal(file)


def test_what_is_no_gguf_file(tiny, tmp_path):
    assert "is not a GGUF file" in refused(tiny / "model.safetensors")
    assert "absent.gguf: No such file" in refused(tmp_path / "absent.gguf")
    assert "for a GGUF model give the file" in refused(tmp_path)


UP = b"blk.0.ffn_up.weight"  # Its rank, two sizes, type and offset follow.


@pytest.mark.parametrize(
    ("after", "skip", "layout", "value", "named"),
    [
        (b"GGUF", 0, "<I", 1, "GGUF version 1"),
        (b"GGUF", 0, ">I", 3, "big-endian"),
        (b"GGUF", 4, "<Q", 2**40, "claims 1,099,511,627,776 entries"),
        (b"GGUF", 12, "<Q", 2**40, "claims 1,099,511,627,776 entries"),
        (b"general.architecture", 0, "<I", 13, "general.architecture has the unknown type 13"),
        (b"general.architecture", 4, "<Q", 2**40, "general.architecture claims"),
        (b"general.architecture", 4, "<Q", 2**25, "general.architecture runs past the end"),
        (b"ggml.tokens", 8, "<Q", 2**40, "tokenizer.ggml.tokens claims"),
        (b"ggml.tokens", 4, "<I", 9, "array of arrays"),
        (UP, 0, "<I", 2**31, "ffn_up.weight has 2,147,483,648 dimensions"),
        (UP, 4, "<Q", 2**60, "ffn_up.weight ends at byte"),
        (UP, 4, "<Q", 64, "the size of blk.0.ffn_up.weight disagrees"),
        (UP, 4, "<Q", 0, "ffn_up.weight has the shape"),
        (UP, 20, "<I", 1, "the size of blk.0.ffn_up.weight disagrees"),
        (UP, 20, "<I", 12, "which Q4_K cannot hold"),
        (UP, 20, "<I", 15, "ffn_up.weight of type Q8_K"),
        (UP, 20, "<I", 26, "ffn_up.weight of type I32"),
        (UP, 20, "<I", 999, "ffn_up.weight of type 999"),
        (UP, 24, "<Q", 0, "disagrees with the offset"),
        (b"blk.1.ffn_up", -8, "c", b"0", "blk.0.ffn_up.weight comes twice"),
    ],
)
def test_a_damaged_header(file, after, skip, layout, value, named):
    content = bytearray(file.read_bytes())
    struct.pack_into(layout, content, content.index(after) + len(after) + skip, value)
    file.write_bytes(content)
    assert named in refused(file)


def test_any_damaged_byte_loads_or_is_refused(file):
    whole, generator, refusals = file.read_bytes(), random.Random(0), 0
    for at in generator.sample(range(whole.index(b"output_norm")), 300):
        file.write_bytes(whole[:at] + generator.randbytes(1) + whole[at + 1 :])
        try:
            Tokenizer(source := open_source(str(file)))
            source.tensors(read_graph(str(file)).tensor_shapes())
        except SetupError as error:
            assert "\n" not in str(error)
            refusals += 1
    assert refusals > 100


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba', which is not supported; use"),
        ({"general.alignment": 48}, "general.alignment is 48"),
        ({"llama.block_count": None}, "lacks llama.block_count"),
        ({"llama.block_count": "2"}, "llama.block_count is '2'"),
        ({"llama.block_count": 3}, "lack the tensor blk.2"),
        ({"llama.block_count": 1}, "no use for the tensor blk.1"),
        ({"llama.block_count": 2**30}, "llama.block_count is 1,073,741,824"),
        ({"llama.feed_forward_length": 2**24}, "ffn_gate.weight has the shape"),
        ({"llama.attention.head_count": 0}, "head_count is 0"),
        ({"llama.attention.key_length": 2**24}, "head_dim"),
        ({"llama.attention.head_count_kv": [2, 1]}, "layers that differ in llama.attention.head"),
        ({"llama.attention.sliding_window_pattern": [True]}, "has 1 entries, not 2"),
        ({"llama.attention.scale": 0.1}, "attention.scale=0.1"),
        ({"prism.hadamard.version": 1}, "prism.hadamard"),
        ({"llama.attention.rope_pattern": [True, False]}, "rope_pattern"),
        ({"llama.expert_count": 8}, "lacks llama.expert_used_count"),
        ({"llama.rope.dimension_count": 12}, "dimension_count=12"),
        ({"llama.rope.scaling.type": "longrope"}, "lacks the tensor rope_factors_long"),
        ({"general.sampling.temp": -1.0}, "temperature"),
        ({"tokenizer.ggml.model": "rwkv"}, "tokenizer 'rwkv'"),
        ({"tokenizer.ggml.pre": "viking"}, "pre-tokenizer 'viking'"),
        ({"tokenizer.ggml.pre": None}, "pre-tokenizer 'default'"),
        ({"tokenizer.ggml.tokens": ["a", "b"]}, "tokens has 2 entries, not 301"),
        ({"tokenizer.ggml.tokens": [1] * 301}, "tokens holds 1"),
        ({"tokenizer.ggml.tokens": ["a"] * 301}, "'a' comes twice"),
        ({"tokenizer.ggml.token_type": [1] * 301}, "lacks tokenizer.ggml.merges"),
        ({"tokenizer.ggml.token_type": [1] * 301, "tokenizer.ggml.merges": ["a b"]}, "'a b'"),
    ],
)
def test_metadata_that_cannot_be_honoured(tiny, tmp_path, values, named):
    save_gguf(tiny, tmp_path / "model.gguf", values=values)
    assert named in refused(tmp_path / "model.gguf")


@pytest.mark.parametrize("divisors", [np.ones(5, np.float32), np.zeros(12, np.float32)])
def test_bad_rope_divisors(tiny, tmp_path, divisors):
    save_gguf(tiny, tmp_path / "model.gguf", extra={"rope_freqs.weight": divisors})
    assert "rope" in refused(tmp_path / "model.gguf").replace(str(tmp_path), "")


def test_parts_that_are_missing_renamed_or_of_another_split(tiny, tmp_path):
    save_gguf(tiny, tmp_path / "other.gguf", tensors_a_part=10)
    save_gguf(tiny, tmp_path / "model.gguf", tensors_a_part=8)
    first, _, last = sorted(tmp_path.glob("model-*"))
    last.unlink()
    assert "model-00003-of-00003.gguf: No such file" in refused(first)
    (tmp_path / "other-00003-of-00003.gguf").rename(last)
    assert "its parts have 17 tensors, not 21" in refused(first)
    assert "must end in -00001-of-00003.gguf" in refused(first.rename(tmp_path / "model.gguf"))


class Listing:
    """A repository with nothing cached."""

    name = "some/model"

    def cached(self, names):
        return None

    def files(self):
        return [
            *(f"m-{tag}.gguf" for tag in ("BF16", "f16", "Q4_K", "Q4_K_M", "Q4_0", "Q4_0_4_4")),
            *(f"Q8_0/m-0000{part}-of-00002.gguf" for part in (2, 1)),
            *(f"m-Q4_0-0000{part}-of-00002.gguf" for part in (1, 2)),
            *("mmproj-F16.gguf", "a.Q6_K.gguf", "b.Q6_K.gguf", "Q2_K.md"),
        ]

    def download(self, names):
        self.downloaded = names
        return Path()


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("F16", ["m-f16.gguf"]),
        ("Q4_K", ["m-Q4_K.gguf"]),
        ("Q4_0", ["m-Q4_0.gguf"]),
        ("q8_0", ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"]),
        ("b.Q6_K.gguf", ["b.Q6_K.gguf"]),
    ],
)
def test_a_tag_picks_one_model(tag, files):
    assert fetch_gguf(listing := Listing(), tag) == Path(files[0])
    assert listing.downloaded == files


@pytest.mark.parametrize(
    ("model", "others"),
    [
        ("m-Q8_0.gguf", ["mtp-m-Q8_0.gguf", "mmproj-m-Q8_0.gguf", "m.mmproj-Q8_0.gguf"]),
        ("m-Q8_0.gguf", ["MTP/m-Q8_0.gguf", "m-Q8_0-MTP.gguf", "m-draft-Q8_0.gguf"]),
        ("m-Q8_0.gguf", ["eagle3-m-Q8_0.gguf", "dflash-m-Q8_0.gguf", "m-Q8_0.imatrix.gguf"]),
        ("m-Q8_0.gguf", ["imatrix-Q8_0.gguf", "m-Q8_0-imatrix.gguf", "m-UD-Q8_0.gguf"]),
        ("m-MTP-Q8_0.gguf", ["mtp-m-MTP-Q8_0.gguf", "m-MTP-Q4_0.gguf"]),
        ("m-Q8_0-imatrix.gguf", ["imatrix_Q8_0.gguf", "m-Q4_0.gguf"]),
    ],
)
def test_a_tag_passes_over_the_files_that_accompany_a_model(model, others):
    (listing := Listing()).files = lambda: [*others, model]
    assert fetch_gguf(listing, "Q8_0") == Path(model)
    assert fetch_gguf(listing, others[0]) == Path(others[0])


def test_a_drafter_never_stands_in_for_a_missing_model():
    (listing := Listing()).files = lambda: ["m-Q4_0.gguf", "mtp-m-Q8_0.gguf", "m-draft-Q8_0.gguf"]
    with pytest.raises(SetupError, match=r"no GGUF files for 'Q8_0'.* one of m-Q4_0\.gguf$"):
        fetch_gguf(listing, "Q8_0")


def test_a_tag_that_picks_none_or_several():
    with pytest.raises(SetupError, match=r"no GGUF files for 'Q2_K'.* m-Q4_K_M\.gguf"):
        fetch_gguf(Listing(), "Q2_K")
    with pytest.raises(SetupError, match=r"2 GGUF files .* a\.Q6_K\.gguf, b\.Q6_K\.gguf$"):
        fetch_gguf(Listing(), "Q6_K")


@pytest.fixture
def hub(tiny, tmp_path):
    """Settings for a stand-in hub with one split model, and the paths that it is asked for."""
    save_gguf(tiny, tmp_path / "tiny-F32.gguf", tensors_a_part=11)
    files = {file.name: file.read_bytes() for file in tmp_path.glob("*.gguf")}
    files["tiny-Q8_0.gguf"], asked = b"unwanted", []
    facts = {"id": "some/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(path := urlsplit(self.path).path)
            body = files.get(path.rpartition("/")[2]) or json.dumps(facts).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        endpoint, home = f"http://127.0.0.1:{server.server_port}", str(tmp_path / "home")
        yield {"HF_ENDPOINT": endpoint, "HF_HOME": home}, asked
        server.shutdown()


def test_a_tagged_model_downloads_once(hub, tiny_llm, tmp_path):
    def generate():
        asked.clear()
        command = [
            *COMMAND,
            "generate",
            "some/model:F32",
            "Hi",
            "--temperature=0",
            "--max-tokens=4",
        ]
        assert subprocess.check_output(command, env=os.environ | settings).decode() == f"{text}\n"
        return {path.rpartition("/")[2] for path in asked if path.endswith(".gguf")}

    settings, asked = hub
    text = run(tiny_llm, "Hi", temperature=0, max_tokens=4).outputs[0].text
    assert generate() == {"tiny-F32-00001-of-00002.gguf", "tiny-F32-00002-of-00002.gguf"}
    generate()
    assert not asked

    [last] = (tmp_path / "home").rglob("*-00002-of-00002.gguf")
    last.resolve().unlink()
    last.unlink()
    assert "not cached" in refusal("some/model:F32", **settings, HF_HUB_OFFLINE="1")
    assert generate() == {last.name}
