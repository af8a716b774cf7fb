"""The routes for trainers. A queue stands in for NCCL."""

import base64
import contextlib
import importlib.util
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest
import torch
from support import SMOL, ids, routing, run, serving, wait_for
from support.app_fixture import metric, serve_registry
from support.kv_transfer import PARAMS
from support.training import UNIQUE_ID, FakeNccl, trained

from tokenmill import LLM
from tokenmill.cluster import nccl
from tokenmill.options import Options
from tokenmill.server.model_registry import list_models
from tokenmill.server.settings import Settings
from tokenmill.weights.source import open_source

pytestmark = pytest.mark.usefixtures("no_collections")

GROUP = {"rank_offset": 1, "world_size": 2}
BY_ID = GROUP | {"nccl_unique_id_b64": base64.b64encode(UNIQUE_ID).decode()}
NORM = "model.norm.weight"


@contextlib.contextmanager
def trainable(model, **fields):
    registry = list_models(Options(""), {"m": str(model)}, {})
    with serve_registry(registry, Settings(allow_weight_updates=True, **fields)) as served:
        yield served.http


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setattr(nccl, "Communicator", group := FakeNccl())
    return group


def post(http, path, **body):
    reply = http.post(path, json=body or None)
    assert reply.status_code == 200, reply.text
    return reply.json()


def refused(http, path, **body):
    reply = http.post(path, json=body or None)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


def complete(http):
    reply = post(http, "/v1/completions", prompt=ids(40), return_weight_versions=True, **PARAMS)
    [choice] = reply["choices"]
    return choice["logprobs"]["token_logprobs"], choice["weight_versions"]


def fresh(model, version):
    [choice] = run(LLM(model), ids(40), **PARAMS).outputs
    scores = [row[id].logprob for id, row in zip(choice.token_ids, choice.logprobs, strict=True)]
    return scores, [{"version": version, "start": 0, "end": 12}]


def announce(tensors):
    return {
        "names": list(tensors),
        "dtype_names": [str(one.dtype).removeprefix("torch.") for one in tensors.values()],
        "shapes": [list(one.shape) for one in tensors.values()],
    }


@pytest.mark.parametrize("capacity", [None, 32, 24480])
def test_an_update_by_broadcasts(tiny, tmp_path, group, capacity):
    info = GROUP | {"master_address": "127.0.0.1", "master_port": group.host()}
    info |= {"packed": True, "packed_buffer_size_bytes": capacity + 5} if capacity else {}
    with trainable(tiny) as http:
        post(http, "/init_weight_transfer_engine", init_info=info)
        assert group.joined == (UNIQUE_ID, 1, 2)
        for seed in 0, 1:
            # This one is passed over. It leaves the stream unaligned.
            tensors = {"v_head.bias": torch.ones(9)} | trained(tiny, tmp_path, "layers.0", seed)
            post(http, "/start_weight_update")
            group.send(tensors.values(), capacity)
            post(http, "/update_weights", update_info={} if seed else announce(tensors))
            assert http.get("/weight_info").json() == {"weight_version": ["default", "1"][seed]}
            post(http, "/finish_weight_update")
            assert complete(http) == fresh(tmp_path, str(seed + 1))
        post(http, "/shutdown_weight_transfer_engine")
        assert not group.joined


def test_no_part_of_a_bad_update_is_used(tiny, group):
    def send(tensors):
        group.send(tensors.values(), None)
        return http.post("/update_weights", json={"update_info": announce(tensors)})

    good = {NORM: torch.ones(72)}
    with trainable(tiny) as http:
        assert "/init_weight" in refused(http, "/update_weights", update_info=announce(good))
        post(http, "/init_weight_transfer_engine", init_info=BY_ID)
        assert "/start_weight_update" in send(good).text
        post(http, "/start_weight_update")
        assert send(good).is_success and send({"model.nrom.weight": torch.ones(72)}).is_success
        assert "model.nrom.weight" in refused(http, "/finish_weight_update")

        post(http, "/start_weight_update")
        assert send(good).is_success
        assert "mask has the type bool" in send({"mask": torch.ones(3).bool()} | good).text
        assert group.broadcasts.empty()
        assert "a part failed" in refused(http, "/finish_weight_update")

        for change, message in [
            ({"dtype_names": ["load"]}, "unknown type load"),
            ({"shapes": []}, "differ in length"),
            ({"shapes": [[-1]]}, f"{NORM} has a shape"),
            ({"shapes": [[2**30, 2**30]]}, f"{NORM} has a shape"),
            ({"src": 1}, "src must be"),
            ({"packed": True}, "needs 0.35"),
        ]:
            assert message in refused(http, "/update_weights", update_info=announce(good) | change)
        assert "baseline" in refused(http, "/finish_weight_update", baseline={})
        assert "checkpoint" in refused(http, "/start_weight_update", is_checkpoint_format=False)
        assert "is not a folder" in refused(http, "/update_weights_from_disk", model_path="/a/b")
        assert "either" in refused(http, "/init_weight_transfer_engine", init_info=GROUP)
        assert complete(http) == fresh(tiny, "default")


def test_what_the_trainers_store_holds_is_not_unpickled(tiny, tmp_path, group):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    info = GROUP | {"master_address": "127.0.0.1", "master_port": group.host()}
    group.store.set("broadcast_from/0/0", pickle.dumps(MakesFolder()))
    with trainable(tiny) as http:
        assert "no NCCL id" in refused(http, "/init_weight_transfer_engine", init_info=info)
    assert not (tmp_path / "made").exists()


def test_a_full_server_pauses_updates_from_disk_and_sleeps(tiny, tmp_path):
    trained(tiny, tmp_path)
    with trainable(tiny, max_open_requests=1) as http, ThreadPoolExecutor() as threads:
        assert "needs a GPU" in refused(http, "/init_weight_transfer_engine", init_info=BY_ID)
        assert "in the query, not a body" in refused(http, "/pause", mode="keep")
        assert "level and mode in the query, not mod" in refused(http, "/sleep?mod=keep")
        post(http, "/pause?mode=keep&clear_cache=false")
        waiting = threads.submit(complete, http)
        wait_for(lambda: metric(http.base_url, "vllm:num_requests_waiting"))
        post(http, "/update_weights_from_disk", model_path=str(tmp_path), weight_version="a")
        assert http.get("/is_paused").json() == {"is_paused": True}
        post(http, "/resume")
        assert waiting.result() == fresh(tmp_path, "a")

        post(http, "/api/generate", model="m", keep_alive=0)  # It must not leave.
        post(http, "/sleep")
        assert http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503
        assert post(http, "/wake_up?tags=weights")["status"] == "sleeping"
        assert post(http, "/wake_up?tags=kv_cache")["status"] == "awake"
        post(http, "/update_weight_version", new_version="b")
        assert complete(http) == fresh(tmp_path, "b")


def test_the_routes_need_the_flag_and_with_several_keys_the_secret(tiny, scripted_app):
    with trainable(tiny, api_keys=["a", "b"], cluster_secret="secret") as http:
        listed = http.get("/openapi.json", headers={"x-api-key": "a"}).json()["paths"]
        own = listed.keys() - scripted_app.http.get("/openapi.json").json()["paths"]
        assert len(own) == 17
        for path, method in [(one, method) for one in own for method in listed[one]]:
            reply = scripted_app.http.request(method, path)
            assert reply.status_code == 404 or "needs `tokenmill serve --allow-weight" in reply.text
            assert http.request(method, path).status_code == 401
            assert http.request(method, path, headers={"x-api-key": "a"}).status_code == 403
        assert http.post("/pause", headers={"x-api-key": "secret"}).is_success


def test_a_router_passes_versions_on_and_a_stopped_server_leaves_no_files(
    tiny, tmp_path, monkeypatch
):
    trained(tiny, new := tmp_path / "new")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    flag = "--weight-transfer-config", '{"backend": "nccl"}'
    with serving(tiny, *flag) as (url, process), routing([url]) as (front, _):
        worker, router = (httpx2.Client(base_url=one, timeout=60) for one in (url, front))
        post(worker, "/update_weights_from_disk", model_path=str(new))
        wait_for(lambda: router.get("/health").is_success)
        assert complete(router) == fresh(new, "1")
        paths = worker.get("/openapi.json").json()["paths"]
        own = paths.keys() - router.get("/openapi.json").json()["paths"]
        posts = {path for path in own if "post" in paths[path]} - {"/reset_encoder_cache"}
        assert {router.post(path).status_code for path in posts} == {403}
        assert router.get("/server_info").status_code == 403
        assert list(tmp_path.glob("tokenmill-updates-*"))
        process.terminate()
        process.wait()
    assert not list(tmp_path.glob("tokenmill-updates-*"))


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="TRL is not installed")
def test_trls_own_clients(tmp_path):
    """In a network namespace that has only loopback."""
    LLM(SMOL).shutdown()  # It downloads the model.
    tests, folder = Path(__file__).parents[1], open_source(SMOL).folder
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = sys.executable, tests / "server/trl_clients.py", folder, tmp_path
    script = 'ip link set lo up && exec "$@"'
    subprocess.run(
        ["unshare", "-rn", "sh", "-c", script, "-", *command], env=environment, check=True
    )
