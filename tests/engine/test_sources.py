"""An encoder-decoder's sources in the engine: the same bits, and no needless or stalling pass."""

import threading

import httpx2
import numpy as np
import pytest
import tokenizers
from support import BOS, ids, routing, serving, wait_for
from support.app_fixture import metric, serve_registry
from support.encoder_decoders import FRAMES, decode, save_encoder_decoder, window
from support.fleets import fleet, run_all

from tokenmill import LLM, LoRARequest, SamplingParams
from tokenmill.backends.native.encoder import NativeEncoder
from tokenmill.cluster import wire
from tokenmill.engine.interface import EncoderInput
from tokenmill.errors import PromptTooLong, RequestError, SetupError
from tokenmill.kv_cache.sources import SourceKey, SourcePool
from tokenmill.options import Options
from tokenmill.protocols.completions import CompletionBody, CompletionWriter
from tokenmill.server.model_registry import list_models
from tokenmill.server.settings import Settings
from tokenmill.text.prompt import Prompt

LONG = {"max_tokens": 40, "ignore_eos": True, "logprobs": 2, "seed": 1}


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    rules = {"forced_bos_token_id": 7, "no_repeat_ngram_size": 3}
    save_encoder_decoder(folder := tmp_path_factory.mktemp("bart"), "bart", **rules)
    return folder


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    save_encoder_decoder(folder := tmp_path_factory.mktemp("whisper"), "whisper")
    return folder


@pytest.fixture
def encoded(monkeypatch):
    """The length of each source that is encoded."""
    lengths, encode = [], NativeEncoder.encode_in_pieces

    def record(encoder, step):
        lengths.extend(span.length for span in step.spans)
        return encode(encoder, step)

    monkeypatch.setattr(NativeEncoder, "encode_in_pieces", record)
    return lengths


def choices(outputs):
    return [output.outputs for output in outputs]


@pytest.mark.parametrize(("case", "quantization"), [("bart", "none"), ("whisper", "int8")])
def test_traffic_caches_and_preemption_change_no_bit(request, case, quantization, monkeypatch):
    folder, prompt = request.getfixturevalue(case), ids(20)
    sources = [window(n) if case == "whisper" else ids(n, n) for n in (300, 5, 33, 5, 280, 17)]
    kinds = [
        LONG | {"n": 3},
        LONG | {"n": 3, "use_beam_search": True, "max_tokens": 16},
        LONG | {"structured_outputs": {"regex": "[a-f]{9}, and then [0-9]{9}"}},
    ]
    plain = LLM(folder, quantization=quantization, enable_prefix_caching=False, speculative="off")
    alone = [[decode(plain, [one], prompt, **kind)[0] for one in sources] for kind in kinds]

    monkeypatch.setattr("tokenmill.engine.sources.TURN_SECONDS", 0)
    cramped = {"kv_cache_tokens": 128, "max_num_batched_tokens": 16, "threads": 1}
    for options in {}, cramped:
        llm = LLM(folder, quantization=quantization, **options)
        for kind, expected in zip(kinds, alone, strict=True):
            assert choices(decode(llm, sources, prompt, **kind)) == choices(expected)
    assert llm._service.engine.stats().preemptions
    pool = llm._service.engine._core._scheduler.cache.sources
    assert pool.free == 4 * 128 // 16


def test_a_decoders_blocks_serve_only_the_same_source(bart):
    llm, prompt = LLM(bart), ids(40)
    runs = [decode(llm, [ids(9, seed)], prompt, max_tokens=1)[0] for seed in (1, 2, 1)]
    assert [run.num_cached_tokens for run in runs] == [0, 0, 32]


def test_a_source_is_encoded_once_while_it_is_cached(whisper, encoded):
    llm = LLM(whisper)
    decode(llm, [window(), window()], n=2, max_tokens=2)
    decode(llm, [window()], ids(5), max_tokens=2)
    assert encoded == [FRAMES // 2]
    salted = Prompt([], cache_salt="other", encoder_input=window())
    llm._run([salted], SamplingParams(), None, None, False)
    llm.reset_prefix_cache()
    decode(llm, [window()], max_tokens=1)
    assert len(encoded) == 3


def test_a_long_recording_takes_constant_memory(whisper):
    llm, used = LLM(whisper), []
    cache = llm._service.engine._core._scheduler.cache
    for seed in range(10):
        decode(llm, [window(seed)], ids(40), max_tokens=1)
        used.append((cache.full.first_unused, cache.sources._blocks.first_unused))
    assert used[-1] == used[5]


def test_idle_sources_give_way_and_held_ones_stay():
    pool, (a, b, c) = SourcePool(6, 6), (SourceKey(bytes([n]), 48) for n in range(3))
    first, second = pool.take(a), pool.take(b)
    first.is_encoded = second.is_encoded = True
    assert pool.fits(a)
    assert not pool.fits(c)
    pool.release(first)
    third = pool.take(c)
    assert (third.table, third.is_encoded) == (first.table, False)
    assert not pool.fits(a)
    assert pool.take(b) is second


def test_streams_go_on_during_a_pass_and_an_abort_ends_it(bart, monkeypatch):
    """The encoder never finishes with the longer source."""
    llm, encode, begun = LLM(bart), NativeEncoder.encode_in_pieces, threading.Event()
    expected = choices(decode(llm, [ids(5)], **LONG))

    def endless(encoder, step):
        while step.spans[0].length == 100:
            yield begun.set()
        yield from encode(encoder, step)

    monkeypatch.setattr(NativeEncoder, "encode_in_pieces", endless)
    monkeypatch.setattr("tokenmill.engine.sources.TURN_SECONDS", 0)
    engine, stuck = llm._service.engine, llm._service.prepare(Prompt(ids(100)), SamplingParams())
    engine.submit([stuck.request], lambda event: None)
    assert begun.wait(60)
    assert choices(decode(llm, [ids(5)], **LONG)) == expected
    engine.abort([stuck.request.id])
    assert decode(llm, [ids(6)], **LONG)[0].finished


def test_prompts_take_vllms_forms(bart):
    llm, params = LLM(bart), SamplingParams(temperature=0, max_tokens=3)
    source = llm.generate("Hello", params)[0].encoder_prompt_token_ids
    prompts = [
        "Hello",
        {"prompt_token_ids": source},
        {"encoder_prompt": {"prompt": "Hello"}, "decoder_prompt": None},
        {"encoder_prompt": "Hello", "decoder_prompt": {"prompt_token_ids": [BOS, 1]}},
        {"encoder_prompt": "Hello", "decoder_prompt": '"'},
    ]
    outputs = llm.generate(prompts, params)
    assert len(source) == 6
    assert [one.encoder_prompt for one in outputs] == ["Hello", None, "Hello", "Hello", "Hello"]
    assert [one.encoder_prompt_token_ids for one in outputs] == [source] * 5
    assert [one.prompt_token_ids for one in outputs] == [[BOS]] * 3 + [[BOS, 1]] * 2
    assert [one.prompt for one in outputs] == [None] * 4 + ['"']


def test_a_sentencepiece_output_has_no_leading_space(tmp_path):
    save_encoder_decoder(tmp_path, "t5")
    pieces = [("<unk>", 0), *((f"▁w{n}", -1) for n in range(1, 256))]
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.decoder = tokenizers.decoders.Metaspace()
    inner.add_special_tokens(["<s>", "</s>"])
    inner.save(str(tmp_path / "tokenizer.json"))
    llm, only = LLM(tmp_path), {"allowed_token_ids": [5], "max_tokens": 2}
    assert decode(llm, [[1]], **only)[0].outputs[0].text == "w5 w5"
    assert decode(llm, [[1]], [9], **only)[0].outputs[0].text == " w5 w5"
    [chosen] = decode(llm, [[1]], structured_outputs={"choice": ["w7"]})[0].outputs
    assert (chosen.text, chosen.token_ids[0]) == ("w7", 7)

    body = CompletionBody(prompt="w1", logprobs=0)
    [output] = decode(llm, [[1]], logprobs=0, **only)
    writer = CompletionWriter(body, "m", llm._service.tokenizer)
    [fields] = writer.choices(0, output, output.outputs[0], first=True)
    assert fields["logprobs"]["text_offset"] == [0, 2]


def test_what_cannot_work_is_refused_by_name(bart, whisper, tiny_llm):
    text, audio = LLM(bart), LLM(whisper)
    with pytest.raises(PromptTooLong):
        text.generate({"prompt_token_ids": ids(331)})
    for why, call in {
        "must not be empty": lambda: text.generate({"prompt_token_ids": []}),
        "each token id": lambda: text.generate({"prompt_token_ids": [999]}),
        "no adapter": lambda: text.generate("Hi", lora_request=LoRARequest("a", 1, str(bart))),
        "reads text": lambda: decode(text, [window()]),
        "reads audio": lambda: audio.generate("Hi"),
        "of shape": lambda: decode(audio, [window()[1:]]),
        "finite": lambda: decode(audio, [window() * np.nan]),
        "needs an encoder-decoder": lambda: tiny_llm.generate({"encoder_prompt": "Hi"}),
    }.items():
        with pytest.raises(RequestError, match=why):
            call()
    with pytest.raises(SetupError, match="only by n-grams"):
        LLM(bart, speculative="self")


def test_the_log_counts_the_source_as_usage_does(bart, tmp_path, caplog):
    caplog.set_level("INFO", "tokenmill.server.middleware")
    models = list_models(Options(""), {"m": str(bart)}, {})
    with serve_registry(models, Settings(state_dir=str(tmp_path))) as server:
        server.http.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 1})
        wait_for(lambda: "POST /v1/completions" in caplog.text)
    assert ", 7 in, " in caplog.text


def test_features_cross_the_link_whole():
    source = wire.SourceInfo.of(EncoderInput(FRAMES // 2, features=window()))
    sent = wire.GenerateRequest(0, "m", [BOS], "", 0, 448, source=source)
    [received] = wire.decode_to_worker(wire.encode([sent]))
    assert np.array_equal(received.source.read(), window())


def test_a_router_moves_a_stream_to_another_worker(bart):
    body = LONG | {"prompt": ["Hello", "Bye"], "n": 2, "max_tokens": 300, "stream": True}
    flags, asked = ["--served-model-name=m", "--threads=1"], [("/v1/completions", body)]
    with (
        serving(bart, *flags) as (first, victim),
        serving(bart, *flags) as (second, _),
        routing([first, second]) as (url, _),
    ):
        wait_for(lambda: metric(url, "tokenmill:worker_up") == 2)
        assert run_all(url, asked, victim.kill) == run_all(second, asked)
        assert metric(url, "tokenmill:failovers_total")
        reply = httpx2.post(f"{url}/v1/completions", json={"prompt": "Hello"}).json()
        assert reply["usage"]["prompt_tokens"] == 6 + 1


@pytest.mark.slow
def test_a_split_changes_no_event(bart):
    secret, body = "--cluster-secret=" + "s" * 32, LONG | {"prompt": "Hello", "stream": True}
    each = ([secret, "--threads=1", f"--role={role}"] for role in ("prefill", "decode"))
    with fleet(bart, *each, flags=[secret, "--split-tokens=1"]) as (url, _, [(first, _), _]):
        asked = [("/v1/completions", body)]
        assert run_all(url, asked) == run_all(first, asked)
        assert metric(first, "tokenmill:kv_transfers_total", state="published") == 1
