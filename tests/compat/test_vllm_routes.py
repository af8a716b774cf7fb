"""/tokenizer_info, and the ways to empty the prefix cache."""

import asyncio
import json

import httpx2
from support import ids, routing, run, serving, wait_for
from support.app_fixture import serve_scripted
from transformers import AutoTokenizer

from tokenmill import LLM, AsyncLLM, SamplingParams


def test_a_reset_costs_the_cached_tokens_and_changes_no_bits(tiny):
    llm = LLM(tiny)
    cold, warm = (run(llm, ids(70), seed=1, logprobs=1) for _ in range(2))
    assert llm.reset_prefix_cache() is True
    again = run(llm, ids(70), seed=1, logprobs=1)
    assert [one.num_cached_tokens for one in (cold, warm, again)] == [0, 64, 0]
    assert cold.outputs == warm.outputs == again.outputs


def test_a_stream_goes_on_through_resets(tiny, tiny_llm):
    llm, fields = AsyncLLM(tiny), {"seed": 1, "max_tokens": 40, "ignore_eos": True}

    async def last():
        async for output in llm.generate({"prompt_token_ids": ids(70)}, SamplingParams(**fields)):
            assert await llm.reset_prefix_cache()
            result = output
        return result

    assert asyncio.run(last()).outputs == run(tiny_llm, ids(70), **fields).outputs


def test_with_several_keys_only_the_operator_may_reset(scripted_folder, tmp_path):
    settings = {"api_keys": ["a", "b"], "cluster_secret": "s", "state_dir": str(tmp_path)}
    with serve_scripted(scripted_folder, **settings) as app:

        def post(path, key, **more):
            return app.http.post(path, headers={"authorization": f"Bearer {key}"}, **more)

        def cached():
            reply = post("/v1/completions", "a", json={"prompt": ids(70), "max_tokens": 0})
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert cached() == 0
        assert [post("/reset_prefix_cache", key).status_code for key in "bx"] == [403, 401]
        assert post("/reset_prefix_cache?model=other", "s").status_code == 404
        assert cached() == 64
        assert post("/reset_prefix_cache", "s").json() == {"success": True, "models": ["m"]}
        assert cached() == 0


def test_a_worker_and_its_router(tiny):
    theirs = AutoTokenizer.from_pretrained(tiny)
    names = "bos_token", "eos_token", "pad_token", "unk_token", "chat_template"
    context = json.loads((tiny / "config.json").read_text())["max_position_embeddings"]
    expected = {name: getattr(theirs, name) for name in names} | {"model_max_length": context}
    with serving(tiny, "--served-model-name", "a", "b") as (worker, _), routing([worker]) as router:
        wait_for(lambda: httpx2.get(f"{router[0]}/health").is_success)
        for url in worker, router[0]:
            assert httpx2.get(f"{url}/tokenizer_info").json() == expected
            assert httpx2.get(f"{url}/tokenizer_info?model=c").status_code == 404
        assert httpx2.post(f"{worker}/reset_prefix_cache?model=b").json()["models"] == ["a"]
        assert "to each worker" in httpx2.post(f"{router[0]}/reset_prefix_cache").text
