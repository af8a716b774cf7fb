"""Embedders and classifiers, against transformers and sentence-transformers."""

import asyncio
import random
import time

import numpy as np
import pytest
import torch
import transformers
from conftest import BACKENDS
from support import edit_json, ids, run, save_tiny
from support.pooled import QUIET, arrays
from support.poolers import E5, MARCO, MINILM, save_encoder, save_recipe

from tokenmill import LLM, AsyncLLM, PoolingParams, RequestError, SetupError
from tokenmill.bench.features import passages

each_backend = pytest.mark.parametrize("target", BACKENDS, indirect=True)
TOKENS = [4 + token for token in ids(300)]  # More than one segment, and no padding token.
TEXTS = ["A short one.", "", "Ünïcode, 漢字 and\nmore words than the first has", "long " * 600]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def library():
    return pytest.importorskip("sentence_transformers")


def error(got, exact):
    return np.sqrt(np.square(got - exact).mean())


@pytest.mark.parametrize(
    ("kind", "head", "settings"),
    [
        ("bert", "", {}),
        ("bert", "ForMaskedLM", {"hidden_act": "gelu_new"}),
        ("roberta", "", {"type_vocab_size": 1}),
        ("xlm-roberta", "ForMaskedLM", {"layer_norm_eps": 0.1}),
        ("qwen3", "", {}),
    ],
)
def test_states_err_at_most_twice_what_transformers_does(kind, head, settings, engine, tmp_path):
    def theirs(dtype):
        model = transformers.AutoModel.from_pretrained(tmp_path, dtype=dtype)
        return model(torch.tensor([TOKENS])).last_hidden_state[0].detach().float().numpy()

    if kind == "qwen3":  # As embedders are published: with no head, and no prefix.
        transformers.AutoModel.from_pretrained(save_tiny(tmp_path, kind)).save_pretrained(tmp_path)
    else:
        save_encoder(tmp_path, kind, head, **settings)
    [got] = arrays(engine(tmp_path), [TOKENS], task="token_embed", normalize=False)
    exact = theirs(torch.float32)
    assert error(got, exact) <= 2 * error(theirs(torch.bfloat16), exact)


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_same_bits_alone_and_in_any_batch(engine, bert, quantization):
    inputs = [TOKENS[:count] for count in (300, 1, 31, 257, 2, 16, 61)]
    llm = engine(bert, quantization=quantization, threads=1)
    alone = {len(one): arrays(llm, [one])[0].tobytes() for one in inputs}
    llm = engine(bert, quantization=quantization, threads=3, max_num_batched_tokens=800)
    random.Random(0).shuffle(inputs := inputs * 2)
    results = llm.encode([{"prompt_token_ids": one} for one in inputs], **QUIET)
    assert [one.outputs.data.tobytes() for one in results] == [alone[len(x)] for x in inputs]
    assert max(one.metrics.batch_size for one in results) > 3


def test_inputs_are_packed_whole_and_callers_take_turns(bert):
    async def main():
        corpus = llm._pooler.prepare([TOKENS[:100]] * 200, PoolingParams())
        async for _ in llm._pooler.stream_async(corpus):
            if not queries:
                queries.append(asyncio.create_task(anext(llm.encode("query"))))
        return await queries[0]

    def watched(step, rows):
        steps.append([span.length for span in step.spans])
        assert len(step.tokens) == sum(steps[-1])
        while len(steps) == 2 and 7 not in steps[1] and llm._pooler.engine._inbox.empty():
            time.sleep(0.001)
        return encode(step, rows)

    steps, queries, llm = [], [], AsyncLLM(bert)
    core = llm._pooler.engine._core
    encode, core._encode = core._encode, watched
    assert len(asyncio.run(main()).prompt_token_ids) == 7
    assert steps[0] == [100] * 4
    assert any(7 in step for step in steps[:3])


def test_a_long_context_does_not_make_steps_long(bert):
    prompts = [{"prompt_token_ids": TOKENS[:count]} for count in (30, 30, 30, 300, 30)]
    results = LLM(bert, max_num_batched_tokens=64).embed(prompts, **QUIET)
    assert [one.metrics.batch_size for one in results] == [2, 2, 1, 1, 1]


@pytest.mark.parametrize(
    ("pooling", "modules"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, ()),
        ({"pooling_mode_mean_tokens": True, "include_prompt": False}, ("Normalize",)),
        ({"pooling_mode": ["weightedmean", "mean_sqrt_len_tokens", "lasttoken"]}, ()),
    ],
)
def test_the_recipe_is_that_of_sentence_transformers(pooling, modules, library, tmp_path):
    prompts = {"prompts": {"query": "Q: ", "document": "Text: "}, "default_prompt_name": "document"}
    save_recipe(save_encoder(tmp_path), pooling, ("Transformer", "Pooling", *modules), **prompts)
    theirs = library.SentenceTransformer(str(tmp_path), model_kwargs={"dtype": torch.float32})
    llm = LLM(tmp_path)
    for name in None, "query":
        got = arrays(llm, TEXTS, prompt_name=name, truncate_prompt_tokens=-1)
        exact = theirs.encode(TEXTS, prompt_name=name)
        assert error(np.array(got), exact) < 0.01 * exact.std()
    cosines = theirs.similarity(theirs.encode_query(TEXTS[:1]), theirs.encode_document(TEXTS[:3]))
    scores = [one.outputs.score for one in llm.score(TEXTS[0], TEXTS[:3], **QUIET)]
    assert scores == pytest.approx(cosines[0].tolist(), abs=0.003)


def test_token_ids_get_no_prompt_so_pooling_skips_none(tmp_path):
    pooling = {"pooling_mode_mean_tokens": True, "include_prompt": False}
    llm = LLM(save_recipe(save_encoder(tmp_path), pooling, prompts={"query": "Question: "}))
    [states] = arrays(llm, [TOKENS[:20]], task="token_embed")
    [got, text] = arrays(llm, [TOKENS[:20], "Why?"], prompt_name="query")
    assert got == pytest.approx(states.mean(0), abs=1e-6)
    assert text.tolist() == arrays(llm, ["Why?"], prompt_name="query")[0].tolist()


def test_truncate_inputs_makes_cutting_the_default(bert):
    got = LLM(bert, truncate_inputs=True).embed(TEXTS, **QUIET)
    want = LLM(bert).embed(TEXTS, truncate_prompt_tokens=-1, **QUIET)
    assert [one.outputs for one in got] == [one.outputs for one in want]
    assert [one.truncated for one in got] == [False, False, False, True]


def test_half_a_surrogate_pair_is_the_replacement_character(bert):
    cut, mended = LLM(bert).embed(["a \ud83d", "a \ufffd"], **QUIET)
    assert cut.outputs == mended.outputs


@each_backend
def test_a_chat_model_embeds_by_its_last_token_on_request(engine, tiny):
    [got] = arrays(engine(tiny, runner="pooling"), [ids(20)])
    model = transformers.AutoModel.from_pretrained(tiny, dtype=torch.float32)
    exact = model(torch.tensor([ids(20)])).last_hidden_state[0, -1].detach().numpy()
    assert got @ exact / np.linalg.norm(exact) == pytest.approx(1, abs=0.001)


@each_backend
@pytest.mark.parametrize(("kind", "labels"), [("bert", 1), ("bert", 3), ("xlm-roberta", 1)])
def test_classes_and_scores_are_those_of_transformers(kind, labels, engine, tmp_path):
    def theirs(*texts, **cut):
        return model(**tokenizer(*texts, return_tensors="pt", **cut)).logits[0].detach()

    save_encoder(tmp_path, kind, "ForSequenceClassification", num_labels=labels)
    llm, tokenizer = (
        engine(tmp_path),
        transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path),
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path).float()
    [got], logits = llm.classify(TEXTS[0], **QUIET), theirs(TEXTS[0])
    exact = logits.sigmoid() if labels == 1 else logits.softmax(0)
    assert got.outputs.probs == pytest.approx(exact.tolist(), abs=0.01)
    if labels > 1:
        with pytest.raises(RequestError, match="one label"):
            llm.score("a", "b")
        return
    for pair in ("abc", "de " * 30), ("de " * 30, "abc"), ("de " * 30, "fg " * 30), ("ab", "c"):
        [got] = llm.score(*pair, truncate_prompt_tokens=24, **QUIET)
        cut = {"truncation": True, "max_length": 24}
        assert got.prompt_token_ids == tokenizer(*pair, **cut).input_ids
        assert got.outputs.score == pytest.approx(theirs(*pair, **cut).sigmoid().item(), abs=0.01)


@pytest.mark.parametrize("model", [MINILM, pytest.param(E5, marks=pytest.mark.slow)])
def test_real_embedders(model, library):
    texts = [*passages(24), *TEXTS]
    exact = library.SentenceTransformer(model).encode(texts)
    for quantization, least in ("none", 0.9995), ("int8", 0.995):
        llm = LLM(model, quantization=quantization)
        got = [
            one.outputs.embedding for one in llm.embed(texts, truncate_prompt_tokens=-1, **QUIET)
        ]
        assert (got * exact).sum(1).min() >= least


def test_a_real_reranker(library):
    query, texts = "How is an exception raised?", [*passages(12), *TEXTS]
    exact = library.CrossEncoder(MARCO).predict([(query, text) for text in texts])
    got = LLM(MARCO).score(query, texts, truncate_prompt_tokens=-1, **QUIET)
    assert [one.outputs.score for one in got] == pytest.approx(exact.tolist(), abs=0.05)
    assert np.ptp(exact) > 5


@pytest.mark.parametrize(
    ("inputs", "params", "message"),
    [
        (["word " * 100], {}, "322 tokens, but an input has 402 tokens"),
        (["x" * 10**7], {}, "more than 32,200 characters"),
        ([[]], {}, "must not be empty"),
        ([[301]], {}, "each token id"),
        (["a"], {"dimensions": 73}, "dimensions must be an integer from 1 to 72"),
        (["a"], {"truncate_prompt_tokens": 323}, "truncate_prompt_tokens"),
        (["a"], {"truncate_prompt_tokens": 2}, "no room for text"),
        (["a"], {"prompt_name": "query"}, "prompt_name"),
        (["a"], {"task": "classify"}, "cannot classify"),
    ],
)
def test_a_bad_input(bert, inputs, params, message):
    with pytest.raises(RequestError, match=message):
        arrays(LLM(bert), ["fine", *inputs], **params)


def test_the_wrong_task(bert, tiny_llm):
    with pytest.raises(RequestError, match="cannot generate"):
        run(LLM(bert), "Hi")
    with pytest.raises(RequestError, match="this model generates"):
        tiny_llm.embed("Hi")


def test_what_cannot_be_honoured_is_refused_at_the_start(tmp_path):
    save_recipe(save_encoder(tmp_path), {}, ("Transformer", "Pooling", "LSTM"))
    with pytest.raises(SetupError, match="LSTM in modules"):
        LLM(tmp_path)
    edit_json(tmp_path / "config.json", position_embedding_type="relative_key")
    with pytest.raises(SetupError, match="relative_key"):
        LLM(tmp_path)
