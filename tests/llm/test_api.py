"""LLM and AsyncLLM."""

import asyncio
import functools
import gc
import pkgutil
import shutil
import signal
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from conftest import INSTRUCTION_SETS
from safetensors.torch import load_file, save_file
from support import EOS, SMOL, edit_json, ids, run

from tokenmill import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    RequestError,
    RequestOutputKind,
    SamplingParams,
    SetupError,
    TokensPrompt,
)
from tokenmill.backends.interface import DeviceFault

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True, n=8)


@pytest.fixture
def backend_class(target):
    name = (
        "torch.backend.TorchBackend"
        if target in ("torch", "cuda")
        else "native.backend.NativeBackend"
    )
    return pkgutil.resolve_name(f"tokenmill.backends.{name}")


def test_a_greedy_chat_is_transformers(smol):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    [result] = smol.chat(messages, SamplingParams(temperature=0, max_tokens=10))
    tokenizer = smol.get_tokenizer()
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = model.generate(**prompt, do_sample=False, max_new_tokens=10)[0].tolist()
    assert result.prompt_token_ids + result.outputs[0].token_ids == expected
    assert "Paris" in result.outputs[0].text


def test_outputs_come_in_order_with_their_fields(engine, tiny, capsys):
    llm = engine(tiny, speculative="off")  # A right guess would spare a step.
    prompts = ["A longer prompt", TokensPrompt(prompt_token_ids=np.array([1, 2])), {"prompt": "c"}]
    params = [SamplingParams(max_tokens=n, n=2, ignore_eos=True) for n in (9, 2, 5)]
    results = llm.generate(prompts, params)
    assert "3/3" in capsys.readouterr().err
    assert [result.prompt for result in results] == ["A longer prompt", None, "c"]
    assert len({result.request_id for result in results}) == 3
    for result, length in zip(results, (9, 2, 5), strict=True):
        assert result.finished
        assert result.metrics.steps == length
        assert 0 <= result.metrics.queue_wait <= result.metrics.time_to_first_token
        assert [
            (c.index, c.forked_from, len(c.token_ids), c.finished()) for c in result.outputs
        ] == [
            (0, None, length, True),
            (1, 0, length, True),
        ]


def test_chat_takes_one_conversation_or_several(tiny_llm):
    first, second = ([{"role": "user", "content": text}] for text in "ab")
    assert [result.prompt for result in tiny_llm.chat([first, second], use_tqdm=False)] == [
        f"<s>user: {text}</s>assistant: " for text in "ab"
    ]


def test_which_limit_ended_it(engine, tiny):
    llm = engine(tiny, max_model_len=40, max_output_tokens=10)
    for prompt, asked, made, detail in (
        (5, 3, 3, "output"),
        (5, None, 10, "output"),
        (35, 64_000, 5, "context"),
        (40, 0, 0, "output"),
    ):
        [choice] = run(llm, ids(prompt), max_tokens=asked, ignore_eos=True).outputs
        assert (len(choice.token_ids), choice.finish_reason) == (made, "length")
        assert choice.finish_detail == detail
    with pytest.raises(RequestError, match="40 tokens"):
        run(llm, ids(40), max_tokens=1)


def test_defaults_and_end_tokens_come_from_generation_config(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", top_k=1, max_new_tokens=7, eos_token_id=[EOS, 9])
    llm = LLM(folder)
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=7)
    greedy = run(llm, "Hi", temperature=0, max_tokens=7)
    assert llm.generate("Hi", use_tqdm=False)[0].outputs == greedy.outputs
    assert run(llm, "Hi", logit_bias={9: 100}).outputs[0].token_ids == [9]


def test_random_weights_need_only_a_config(engine, tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    first, second = (engine(tmp_path, load_format="dummy") for _ in range(2))
    [choice] = run(first, [300, 1], seed=0, ignore_eos=True, logprobs=1).outputs
    assert (choice.text, choice.finish_reason) == ("", "length")
    assert len(set(choice.token_ids)) > 8
    assert run(second, [300, 1], seed=0, ignore_eos=True, logprobs=1).outputs == [choice]
    with pytest.raises(RequestError, match="no tokenizer"):
        run(first, "Hi")
    assert run(engine(tiny, load_format="dummy"), "Hi", seed=0).outputs[0].text


def test_vllms_arguments(tiny):
    def unseeded(seed):
        llm = LLM(model=tiny, seed=seed, dtype="auto", enforce_eager=True, tensor_parallel_size=1)
        return run(llm, "Hi").outputs

    assert unseeded(1) == unseeded(1) != unseeded(2)
    for name, value in ("data_parallel_size", 2), ("quantization", "fp4"), ("threads", 0):
        with pytest.raises(SetupError, match=name):
            LLM(tiny, **{name: value})


@pytest.mark.parametrize(
    ("prompt", "arguments", "named"),
    [
        ({"prompt_token_ids": "12"}, {}, "prompt_token_ids"),
        ({"prompt_token_ids": [1.0]}, {}, "token id"),
        ({"prompt": "Hi", "multi_modal_data": {"audio": b""}}, {}, "cannot read audio$"),
        ("Hi", {"sampling_params": []}, "0 entries for 1 prompts"),
        ("Hi", {"lora_request": "mine"}, "lora_request"),
    ],
)
def test_bad_calls(tiny_llm, prompt, arguments, named):
    with pytest.raises(RequestError, match=named):
        tiny_llm.generate(prompt, **arguments)


def test_a_field_that_was_edited_later_is_checked_too(tiny_llm):
    params = SamplingParams()
    params.top_p = 7
    with pytest.raises(RequestError, match="top_p"):
        tiny_llm.generate("Hi", params)


@pytest.mark.parametrize("precision", ["none", "int8"])
def test_logits_that_are_not_finite_fail_one_request_alone(
    engine, target, tiny, tmp_path, precision
):
    cache = "int8" if precision == "int8" and target in INSTRUCTION_SETS else "auto"
    engine = functools.partial(engine, quantization=precision, kv_cache_dtype=cache)
    folder = shutil.copytree(tiny, tmp_path / "model")
    tensors = load_file(tiny / "model.safetensors")
    tensors["model.embed_tokens.weight"][200] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    llm, params = engine(folder), SamplingParams(seed=0, allowed_token_ids=list(range(100)))
    good, bad = ({"prompt_token_ids": [*range(32), *end]} for end in ([1], [200] * 12))
    expected = engine(tiny).generate(good, params, use_tqdm=False)[0].outputs
    failed, fine = llm.generate([bad, good], params, use_tqdm=False)
    assert failed.outputs[0].finish_reason == "error"
    assert "not finite" in failed.outputs[0].finish_detail
    assert fine.outputs == expected
    llm.generate(bad, params, use_tqdm=False)  # The next request inherits this one's blocks.
    assert llm.generate(good, params, use_tqdm=False)[0].outputs == expected


@pytest.mark.parametrize("call", ["forward", "sample"])
def test_the_engine_outlives_a_failed_step(llm, backend_class, monkeypatch, call):
    params = {"seed": 0, "ignore_eos": True}
    expected, working, calls = run(llm, "Hi", **params).outputs, getattr(backend_class, call), []

    def failing(*arguments):
        calls.append(call)
        return 1 / 0 if len(calls) == 3 else working(*arguments)

    monkeypatch.setattr(backend_class, call, failing)
    [choice] = run(llm, "Hi", **params).outputs
    assert choice.finish_reason == "error"
    assert "ZeroDivisionError" in choice.finish_detail
    assert run(llm, "Hi", **params).outputs == expected


def test_a_device_fault_fails_the_open_requests_and_all_later_ones(llm, backend_class, monkeypatch):
    def fault(*_):
        raise DeviceFault("it fell off the bus")

    with monkeypatch.context() as patch:
        patch.setattr(backend_class, "sample", fault)
        results = llm.generate(["a", "b"], ENDLESS, use_tqdm=False)
    for result in *results, run(llm, "Hi"):
        assert all("fell off the bus" in choice.finish_detail for choice in result.outputs)


def test_ctrl_c_aborts_the_batch_and_leaves_the_model_usable(llm, backend_class, monkeypatch):
    forward, steps = backend_class.forward, []

    def interrupting(backend, batch):
        steps.append(batch)
        if len(steps) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        forward(backend, batch)

    monkeypatch.setattr(backend_class, "forward", interrupting)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", "b"] * 20, ENDLESS)
    assert run(llm, "Hi").metrics.batch_size == 1


def test_dropping_a_model_stops_its_thread(tiny):
    before = set(threading.enumerate())
    llm = LLM(tiny)
    [thread] = set(threading.enumerate()) - before
    del llm
    gc.collect()
    assert not thread.is_alive()


def test_the_three_kinds_of_stream_agree(engine, tiny):
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny, **engine.keywords))
    params = SamplingParams(n=2, seed=3, max_tokens=20, logprobs=1, ignore_eos=True)

    async def collect(kind):
        return [
            out async for out in llm.generate("Hi", replace(params, output_kind=kind), kind.name)
        ]

    async def main():
        return await asyncio.gather(*map(collect, RequestOutputKind))

    cumulative, deltas, [final] = asyncio.run(main())
    assert final.request_id == "FINAL_ONLY"
    assert cumulative[-1].outputs == final.outputs
    assert [sum(len(c.token_ids) for c in out.outputs) for out in cumulative] == list(range(1, 41))
    assert [out.finished for out in deltas] == [False] * 39 + [True]
    for choice in final.outputs:
        own = [c for out in deltas for c in out.outputs if c.index == choice.index]
        assert "".join(c.text for c in own) == choice.text
        assert [scores for c in own for scores in c.logprobs] == choice.logprobs


def test_abort_and_a_repeated_id(engine, tiny):
    llm = AsyncLLM(tiny, **engine.keywords)

    async def main():
        stream = llm.generate("Hi", ENDLESS, "mine")
        await anext(stream)
        with pytest.raises(RequestError, match="already running"):
            await anext(llm.generate("Hi", ENDLESS, "mine"))
        await llm.abort("mine")
        while not (last := await anext(stream)).finished:
            pass
        await anext(llm.generate("Hi", request_id="mine"))
        return last

    assert {choice.finish_reason for choice in asyncio.run(main()).outputs} == {"abort"}
    llm.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        asyncio.run(main())


def test_an_abort_while_a_grammar_compiles(tiny):
    llm = AsyncLLM(tiny)
    params = SamplingParams(n=2, max_tokens=50, structured_outputs={"regex": "a{40}"})

    async def main():
        async def last():
            return [output async for output in llm.generate("Hi", params, "mine")][-1]

        running = asyncio.create_task(last())
        await asyncio.sleep(0)  # It has started to prepare, on another thread.
        await llm.abort("mine")
        return await running

    result = asyncio.run(main())
    assert result.request_id == "mine" and result.finished
    assert [(c.finish_reason, c.token_ids) for c in result.outputs] == [("abort", [])] * 2
