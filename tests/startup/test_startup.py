"""What cannot start says why, in one line."""

import codecs
import http.server
import json
import os
import shutil
import socket
import subprocess
import threading

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import COMMAND, SMOL, edit_json, refusal, run

from tokenmill import LLM, SetupError, host


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def hub(tmp_path):
    """Settings for a stand-in hub, which has no models and an empty cache."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403 if "gated" in self.path else 404)
            self.send_header(
                "X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound"
            )
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        server.shutdown()


def test_a_missing_or_gated_model(hub):
    assert "check the spelling" in refusal("nobody/nothing", **hub)
    assert "accept its terms" in refusal("somebody/gated", **hub)
    assert "neither a folder" in refusal("./no/such/folder", **hub)
    assert "not cached" in refusal("nobody/nothing", **hub, HF_HUB_OFFLINE="1")


def test_a_cached_model_needs_no_hub(hub, smol):
    environment = os.environ | {"HF_ENDPOINT": hub["HF_ENDPOINT"]}
    command = [*COMMAND, "generate", SMOL, "1, 2, 3,", "--temperature=0", "--max-tokens=2"]
    assert subprocess.check_output(command, env=environment, text=True) == " 4\n"


def test_a_port_in_use(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in refusal(tiny, f"--port={taken.getsockname()[1]}")


def test_too_little_memory(tiny):
    assert "raise --memory" in refusal(tiny, "--memory=100kB")
    assert "lower --kv-cache-tokens" in refusal(tiny, "--kv-cache-tokens=2000000000")


def test_an_instruction_set_that_cannot_run(tiny):
    assert "use one of portable" in refusal(tiny, TOKENMILL_ISA="vliw")


def test_an_unsupported_model(folder):
    edit_json(folder / "config.json", model_type="mamba")
    assert "'mamba' is not supported; use one of llama" in refusal(folder)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_cut_off_weight_file(folder, keep):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    assert "model.safetensors is cut off" in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["LlamaForTokenClassification"]}, "TokenClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_scaling": {"type": "axial"}}, "axial"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({"hidden_size": -1}, "hidden_size"),
        ({"num_key_value_heads": 4}, "KV heads"),
        ({"head_dim": 1024}, "head_dim"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "no use for the tensor model.layers.1"),
        ({"intermediate_size": 171}, "gate_proj.weight has the shape"),
    ],
)
def test_a_config_that_cannot_be_honoured(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(SetupError, match=named):
        LLM(folder)


def test_a_window_is_harmless_within_a_context_that_fits_it(folder, tiny_llm):
    edit_json(folder / "config.json", sliding_window=64)
    assert (
        run(LLM(folder, max_model_len=64), "Hi", seed=0).outputs
        == run(tiny_llm, "Hi", seed=0).outputs
    )


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("content", [None, b"{]", b"[]"])
def test_a_missing_or_broken_file(folder, name, content):
    (folder / name).unlink()
    if content:
        (folder / name).write_bytes(content)
    with pytest.raises(SetupError, match=name):
        LLM(folder)


def test_weights_in_another_type(folder, tiny):
    tensors = {name: t.to(torch.int8) for name, t in load_file(tiny / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(SetupError, match="stored as I8"):
        LLM(folder)


def test_a_shard_outside_the_folder(folder):
    index = {"weight_map": {"x": "../other.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(SetupError, match="beside it"):
        LLM(folder)


def test_files_with_a_bom_and_crlf(folder, tiny_llm):
    for file in folder.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    assert run(LLM(folder), "Hi", seed=0).outputs == run(tiny_llm, "Hi", seed=0).outputs


def test_the_cache_follows_the_budget_and_takes_memory_only_as_it_fills(tiny, monkeypatch):
    def cache_bytes(llm):
        return llm._service.engine.stats().blocks * 16 * 512  # 512 bytes for each token.

    monkeypatch.setattr(host, "free_memory", lambda: 8 << 30)
    before = psutil.Process().memory_info().rss
    llm = LLM(tiny)
    assert cache_bytes(llm) == 2 << 30
    run(llm, "Hi")
    assert psutil.Process().memory_info().rss - before < 100 << 20
    assert 9_000_000 < cache_bytes(LLM(tiny, memory="10MB")) < 9_700_000


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/box",
            {
                "pod/box/memory.max": "max",
                "pod/box/memory.current": "1",
                "pod/box/cpu.max": "max 100000",
                "pod/memory.max": "9000",
                "pod/memory.current": "4000",
                "pod/memory.stat": "anon 3000\ninactive_file 1000",
                "pod/cpu.max": "50000 100000",
            },
        ),
        (
            "4:memory:/box\n3:cpu,cpuacct:/box",
            {
                "memory/memory.limit_in_bytes": "9000",
                "memory/memory.usage_in_bytes": "4000",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 1000",
                "cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_cgroup_limits(tmp_path, monkeypatch, membership, files):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    assert (host.free_memory(), host.usable_cores()) == (6000, 1)
