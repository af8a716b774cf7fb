"""The KV cache on disk. An engine that follows another on the same folder stands for a restart."""

import errno
import os
import shutil
import signal
import threading
from pathlib import Path

import httpx2
import pytest
from conftest import BACKENDS
from support import edit_json, ids, mixed_model, pictures, run, save_tiny, serving, wait_for
from support.adapters import save_adapter
from support.families import CASES
from support.kv_transfer import stats
from support.same_bits import bits, one_by_one, together
from support.speculation import core

from tokenmill import LLM, LoRARequest, SamplingParams, SetupError
from tokenmill.engine.disk_cache import reader, writer
from tokenmill.kv_cache import files
from tokenmill.kv_cache.files import BlockFiles
from tokenmill.kv_cache.pool import BlockPool
from tokenmill.models import ARCHITECTURES
from tokenmill.text.prompt import Prompt

PARAMS = {"seed": 1, "max_tokens": 8, "ignore_eos": True, "logprobs": 2}
PROMPT = ids(600)  # Two whole runs, and 5 blocks.
CACHED = 37 * 16


@pytest.fixture(autouse=True)
def folder(monkeypatch, fresh_cache):
    """The cache is on as by default, and no deadline depends on this machine's speed."""
    monkeypatch.delenv("TOKENMILL_DISK_CACHE")
    monkeypatch.setitem(ARCHITECTURES, "mixed", mixed_model.mixed)
    for name in "LOOKUP_SECONDS", "GRACE_SECONDS", "STALL_SECONDS":
        monkeypatch.setattr(reader, name, 60)
    monkeypatch.setattr(writer, "CLOSE_SECONDS", 60)
    monkeypatch.setattr(files, "_FRAME_BYTES", 5000)
    return Path(os.environ["TOKENMILL_CACHE"], "kv")


def saved(folder):
    """The oldest first."""
    return sorted(folder.glob("*/*.kv"), key=lambda path: path.stat().st_mtime_ns)


def once(llm, prompt=PROMPT, **params):
    """The engine's one request. It must leave no block held."""
    result = run(llm, prompt, **PARAMS | params)
    llm.shutdown()
    assert all(pool.free == pool.size for pool in core(llm)._scheduler.cache.pools)
    return result


def again(first, llm, prompt=PROMPT):
    """How many tokens were cached. The output must be that of the first time."""
    result = once(llm, prompt)
    assert result.outputs == first.outputs
    return result.num_cached_tokens


@pytest.mark.parametrize("target", BACKENDS, indirect=True)
@pytest.mark.parametrize("case", ["llama", "mixed"])
def test_a_prompt_outlives_its_engine(engine, family, case):
    first = once(engine(family(case)))
    assert first.num_cached_tokens == 0
    assert again(first, second := engine(family(case))) == stats(second).disk_tokens == CACHED


OTHERS = "deepseek_v4", "glm5_next", "gemma4, shared KV", "nemotron_h", "lfm2", "llama4"


@pytest.mark.parametrize("case", OTHERS)
def test_so_it_does_with_each_kind_of_cache(family, case):
    assert again(once(LLM(family(case))), LLM(family(case))) == CACHED


@pytest.mark.parametrize("case", ["llama", "mixed"])
def test_a_crowd_in_a_small_cache_has_the_same_bits(family, case):
    """With forks, preemptions and scored prompts, while blocks are saved and loaded."""
    plain = one_by_one(LLM, family(case))
    for tokens in 1024, 8192, 1024:  # A small cache may evict blocks before they are saved.
        llm = LLM(family(case), kv_cache_tokens=tokens, max_num_batched_tokens=100)
        assert bits(together(llm)) == plain
        llm.shutdown()
    assert stats(llm).preemptions and stats(llm).disk_tokens


@pytest.mark.parametrize(("case", "parted"), [("llama", 1280), ("mixed", 1024)])
def test_a_next_turn_goes_on_from_the_reply_and_another_chat_from_a_run(tmp_path, case, parted):
    long = {"max_position_embeddings": 2048}
    model = save_tiny(tmp_path, **long) if case == "llama" else mixed_model.save_mixed(tmp_path)
    edit_json(model / "config.json", **long)
    reply = once(LLM(model), prompt := ids(1400), max_tokens=100).outputs[0].token_ids
    for later, cached in (prompt + reply + ids(30), 93 * 16), (prompt[:1300] + ids(50), parted):
        assert again(once(LLM(model, disk_cache="off"), later), LLM(model), later) == cached


def test_a_prompt_outlives_its_eviction_from_memory(tiny, folder):
    llm = LLM(tiny, kv_cache_tokens=640)
    first = run(llm, PROMPT, **PARAMS)
    wait_for(lambda: len(saved(folder)) == 3)
    run(llm, ids(600, 1), **PARAMS)
    assert again(first, llm) == CACHED and stats(llm).disk_tokens >= CACHED - 2 * 16


def test_a_prompt_outlives_a_kill_and_servers_share_it_whatever_their_names(tiny, folder):
    def ask(url, key):
        body = {"prompt": PROMPT, **PARAMS}
        reply = httpx2.post(f"{url}/v1/completions", json=body, headers={"x-api-key": key}).json()
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    keys = "--api-key=a", "--api-key=b"
    with serving(tiny, *keys) as (url, process):
        choices, _ = ask(url, "a")
        wait_for(lambda: len(saved(folder)) == 3)
        process.send_signal(signal.SIGKILL)
    with serving(tiny, *keys, "--served-model-name=other") as (url, _):
        assert ask(url, "b") == (choices, 0)
        again, cached = ask(url, "a")  # On a busy machine, it may compute a step meanwhile.
        assert again == choices and cached


def test_only_the_same_salt_adapter_weights_and_precision_hit(tiny, tmp_path):
    def cached(model=tiny, salt=None, lora=None, **options):
        llm, prompt = LLM(model, **options), {"prompt_token_ids": PROMPT, "cache_salt": salt}
        [result] = llm.generate(prompt, SamplingParams(**PARAMS), lora_request=lora, use_tqdm=False)
        llm.shutdown()
        return result.num_cached_tokens

    lora = LoRARequest("one", 1, str(save_adapter(tiny, tmp_path / "lora")))
    tuned = shutil.copytree(tiny, tmp_path / "tuned") / "model.safetensors"
    tuned.write_bytes(tuned.read_bytes()[:-2] + b"\0\0")
    cases = [{}, {"salt": "x"}, {"lora": lora}, {"model": tuned.parent}]
    cases += [{"kv_cache_dtype": "int8"}, {"quantization": "int8"}]
    assert [cached(**case) for case in cases * 2] == [0] * 6 + [CACHED] * 6
    assert cached(shutil.copytree(tiny, tmp_path / "copy"), threads=1, max_model_len=700) == CACHED


def test_another_image_is_a_miss(tmp_path):
    def look(seed):
        llm, chat = LLM(model), pictures.asking("x" * 400, pictures.picture(seed=seed))
        [result] = llm.chat(chat, SamplingParams(**PARAMS), use_tqdm=False)
        llm.shutdown()
        return result

    model = pictures.save_vlm(tmp_path)
    first, other, second = look(0), look(1), look(0)
    assert other.num_cached_tokens == 0 and second.num_cached_tokens > 400
    assert second.outputs == first.outputs


def test_long_ropes_two_kinds_of_kv_stay_apart(tmp_path):
    phi = save_tiny(tmp_path, **CASES["phi4, longrope"] | {"original_max_position_embeddings": 400})
    short = once(LLM(phi), PROMPT[:300])
    long = once(LLM(phi))
    assert long.num_cached_tokens == 0
    assert (again(long, LLM(phi)), again(short, LLM(phi), PROMPT[:300])) == (CACHED, 288)


def test_a_reply_that_outgrows_the_short_context_counts_its_prompt_once(tmp_path):
    phi = save_tiny(tmp_path, **CASES["phi4, longrope"] | {"original_max_position_embeddings": 400})
    first, second = (once(LLM(phi), PROMPT[:390], max_tokens=20) for _ in range(2))
    assert second.outputs == first.outputs and second.num_cached_tokens == 384


def test_a_scored_prompt_is_computed(tiny):
    first = once(LLM(tiny), prompt_logprobs=1)
    assert once(LLM(tiny), prompt_logprobs=1).prompt_logprobs == first.prompt_logprobs


def test_files_are_private_and_show_neither_tokens_nor_kv_nor_keys(tiny, folder):
    llm = LLM(tiny)
    run(llm, [65] * 600, **PARAMS)
    index = dict(core(llm)._scheduler.cache.full._block_of)
    pages = core(llm)._backend.read_blocks(0, list(index.values()))
    llm.shutdown()
    paths = saved(folder)
    assert len(paths) == 3
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o600}
    assert paths[0].parent.stat().st_mode & 0o777 == 0o700
    data, names = b"".join(map(Path.read_bytes, paths)), " ".join(map(str, paths))
    assert not any(page[:16].tobytes() in data for page in pages)
    assert not any(key[-8:] in data or key[-8:].hex() in names for key in index)
    assert max(data.count(byte) for byte in range(256)) < 1.2 * len(data) / 256


def flip(path, _):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a flipped bit": flip,
    "a cut": lambda path, _: os.truncate(path, 1000),
    "zeros": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "another run's file": lambda path, other: path.write_bytes(other.read_bytes()),
    "a pipe": lambda path, _: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_and_is_written_again(tiny, folder, damage):
    first = once(LLM(tiny))
    _, second_run, first_run = saved(folder)
    DAMAGE[damage](second_run, first_run)
    assert 256 <= again(first, LLM(tiny)) < 512
    assert again(first, LLM(tiny)) == CACHED


def test_no_damaged_file_of_any_group_changes_the_output(family, folder):
    first = once(LLM(family("mixed")))
    paths = saved(folder)
    for path in paths:
        flip(path, None)
        again(first, LLM(family("mixed")))
    assert len(paths) == 10 and again(first, LLM(family("mixed"))) == CACHED


def test_an_older_versions_files_are_a_miss(tiny, monkeypatch):
    first = once(LLM(tiny))
    monkeypatch.setattr(files, "VERSION", files.VERSION + 1)
    assert again(first, LLM(tiny)) == 0


def test_the_least_recently_used_leave_first_and_other_files_stay(tiny, folder):
    def cached(seed):
        result = once(LLM(tiny, disk_cache=limit), ids(600, seed))
        assert sum(path.stat().st_size for path in saved(folder)) <= limit
        return result.num_cached_tokens

    once(LLM(tiny), ids(600, 1))
    limit = sum(path.stat().st_size for path in saved(folder)) * 21 // 10
    (own := saved(folder)[0].with_name("notes.kv.txt")).write_text("mine")
    os.utime(own, (0, 0))
    assert [cached(seed) for seed in (2, 1, 3, 1, 3, 2)] == [0, CACHED, 0, CACHED, CACHED, 0]
    assert own.exists()


def test_by_default_it_takes_a_tenth_of_the_free_disk_and_keeps_a_prompts_start(
    tiny, folder, monkeypatch
):
    def usage(_):
        return type("Usage", (), {"free": 2_000_000 - sum(p.stat().st_size for p in saved(folder))})

    monkeypatch.setattr(shutil, "disk_usage", usage)
    assert again(once(LLM(tiny)), LLM(tiny)) == 256
    assert 100_000 < sum(path.stat().st_size for path in saved(folder)) <= 200_000


@pytest.mark.parametrize("off", [{"disk_cache": "off"}, {"enable_prefix_caching": False}])
def test_it_can_be_off(tiny, folder, off):
    first = once(LLM(tiny, **off))
    assert not folder.exists()
    once(LLM(tiny))
    assert again(first, LLM(tiny, **off)) == 0


def test_its_options(tiny, tmp_path):
    once(LLM(tiny, disk_cache_dir=str(tmp_path / "a b")))
    assert len(saved(tmp_path / "a b")) == 3
    with pytest.raises(SetupError, match="disk_cache must be a size"):
        LLM(tiny, disk_cache="large")


def test_a_full_disk_is_logged_once_and_leaves_no_file(tiny, tiny_llm, folder, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "replace", full)
    llm = LLM(tiny)
    run(llm, ids(600, 1), **PARAMS)
    assert again(run(tiny_llm, PROMPT, **PARAMS), llm) == 0
    assert caplog.text.count("No space left") == 1 and not list(folder.glob("*/*"))


def test_a_folder_that_is_a_file_or_goes_away(tiny, folder):
    folder.write_text("")
    first = once(LLM(tiny))
    folder.unlink()
    llm = LLM(tiny)
    run(llm, ids(600, 1), **PARAMS)
    wait_for(lambda: len(saved(folder)) == 3)
    shutil.rmtree(folder)
    assert (again(first, llm), again(first, LLM(tiny))) == (0, CACHED)


@pytest.fixture
def hang(monkeypatch):
    """Makes a method of the files wait, from its nth call on, until `go` is set."""

    def patch(name, nth=0):
        def waiting(*arguments):
            calls.append(1)
            if len(calls) > nth:
                patch.reached.set()
                assert patch.go.wait(60)
            return method(*arguments)

        method, calls = getattr(BlockFiles, name), []
        monkeypatch.setattr(BlockFiles, name, waiting)

    patch.reached, patch.go = threading.Event(), threading.Event()
    yield patch
    patch.go.set()


@pytest.mark.parametrize("case", ["llama", "mixed"])
@pytest.mark.parametrize("stuck", ["exists", "read", "write"])
def test_a_disk_that_hangs_holds_up_no_request(family, monkeypatch, hang, case, stuck):
    prompts = PROMPT, ids(600, 1), PROMPT
    plain = [once(LLM(family(case), disk_cache="off"), prompt).outputs for prompt in prompts]
    once(LLM(family(case)))
    for name in ["LOOKUP_SECONDS"] if stuck == "exists" else ["GRACE_SECONDS", "STALL_SECONDS"]:
        monkeypatch.setattr(reader, name, 0.01)
    hang(stuck, nth=stuck == "read")
    llm = LLM(family(case), kv_cache_tokens=1000)
    assert [run(llm, prompt, **PARAMS).outputs for prompt in prompts] == plain
    assert hang.reached.wait(60) and stats(llm).used_blocks == 0
    hang.go.set()


@pytest.mark.parametrize("case", ["llama", "mixed"])
def test_a_late_lookup_lets_a_prompt_skip_what_it_has_yet_to_compute(
    family, hang, monkeypatch, case
):
    def forward(batch):
        hang.go.set()
        wait_for(lambda: all(one.work.done() for one in core(llm)._disk._reader._open.values()))
        original(batch)

    first, llm = once(LLM(family(case))), LLM(family(case), max_num_batched_tokens=70)
    monkeypatch.setattr(reader, "LOOKUP_SECONDS", 0.01)
    hang("exists")
    original, core(llm)._backend.forward = core(llm)._backend.forward, forward
    assert again(first, llm) == CACHED - 70


def test_others_run_during_a_load_and_an_aborted_one_writes_no_more(tiny, tiny_llm, hang):
    once(LLM(tiny))
    hang("read", nth=1)
    llm, events = LLM(tiny, kv_cache_tokens=640), []
    request = llm._service.prepare(Prompt(PROMPT), SamplingParams(**PARAMS)).request
    llm._service.engine.submit([request], events.append)
    assert hang.reached.wait(60)
    [load] = [one.work for one in core(llm)._disk._reader._open.values()]
    assert run(llm, "Hi", **PARAMS).outputs == run(tiny_llm, "Hi", **PARAMS).outputs
    assert not events
    llm._service.engine.abort([request.id])
    other = run(llm, ids(600, 1), **PARAMS)  # It takes the load's blocks.
    hang.go.set()
    assert load.result(60) == 0
    assert again(other, llm, ids(600, 1)) == CACHED


def test_a_block_that_is_evicted_while_it_is_copied_is_not_saved():
    def publish(key):
        pool.release([pool.publish(pool.allocate(), key)])

    pool = BlockPool(1)
    publish(b"a")
    assert pool.copy(b"a", lambda block: "pages") == "pages"
    assert pool.copy(b"a", lambda block: [publish(b"b"), publish(b"a")]) is None


def test_nothing_is_saved_where_computing_is_quicker(tiny, folder, monkeypatch):
    monkeypatch.setattr("tokenmill.engine.disk_cache.cache._BEST_READ_RATE", 1)
    llm = LLM(tiny)
    run(llm, ids(100, 1), **PARAMS)
    once(llm)
    assert not saved(folder)


@pytest.mark.parametrize("case", ["llama", "mixed"])
def test_a_reset_empties_memory_and_disk(family, folder, case):
    first, llm = once(LLM(family(case))), LLM(family(case))
    assert run(llm, PROMPT, **PARAMS).num_cached_tokens == CACHED
    llm._service.engine.reset_prefix_cache().result(60)
    assert not saved(folder)
    assert again(first, llm) == 0
    assert again(first, LLM(family(case))) == CACHED
