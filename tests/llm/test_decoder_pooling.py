"""Decoders that embed or rerank: their chunks, their scores and their prompts."""

import asyncio
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from conftest import BACKENDS
from support import ids, save_tiny
from support.pooled import QUIET, arrays
from support.poolers import PAIR_TEMPLATE, save_encoder

from tokenmill import LLM, AsyncLLM, PoolingParams, RequestError, SetupError
from tokenmill.exchange import pooled
from tokenmill.protocols.pooling import RerankBody

QUERY, DOCUMENTS = "How deep?", ["4 km, on average. ", "", "Pins are sharp."]
OVERRIDES = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("reranker"), "qwen3")
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def llm(reranker):
    return LLM(reranker, hf_overrides=OVERRIDES, task="score")


def prompt(query, document, task="Match them"):
    return f"<s>Task: {task}\nAsked: {query}\nFound: {document.strip()}</s>Verdict:"


def scores(llm, query=QUERY, documents=DOCUMENTS):
    return [one.outputs.score for one in llm.score(query, documents, **QUIET)]


def reranked(llm, **fields):
    body = RerankBody(query=QUERY, documents=DOCUMENTS[:1], **fields)
    return asyncio.run(pooled(llm._pooler, body, "m"))["results"][0]["relevance_score"]


@pytest.mark.parametrize("target", BACKENDS, indirect=True)
@pytest.mark.parametrize("case", ["mistral, window", "qwen3_next"])
def test_same_bits_however_an_input_is_cut(case, engine, family):
    inputs, settings = [ids(75), ids(3, 1), ids(33, 2)], {"runner": "pooling"}
    whole, cut = (engine(family(case), max_num_batched_tokens=n, **settings) for n in (128, 23))
    for task in "token_embed", "embed":
        results = cut.encode([{"prompt_token_ids": x} for x in inputs], pooling_task=task, **QUIET)
        assert results[0].metrics.steps > 3
        for one, result in zip(inputs, results, strict=True):
            assert np.array_equal(arrays(whole, [one], task=task)[0], result.outputs.data)


@pytest.mark.parametrize(("priority", "cache"), [(0, None), (-1, 256)])
def test_a_short_input_passes_a_long_one(priority, cache, tiny):
    """With a cache that holds only the long one, it is preempted and starts again."""

    def watched(step, rows):
        steps.append([(span.position, span.length) for span in step.spans])
        if len(steps) == 2:
            [short] = service.prepare([ids(5)], PoolingParams(), priority)
            core.add(short.request, lambda event: passed.append(len(steps)), 0)
        return encode(step, rows)

    settings = {"runner": "pooling", "max_model_len": 256, "kv_cache_tokens": cache}
    steps, passed, llm = [], [], LLM(tiny, max_num_batched_tokens=32, **settings)
    service, core = llm._pooler, llm._pooler.engine._core
    [want] = arrays(llm, [ids(250)], task="token_embed")
    encode, core._encode = core._encode, watched
    assert np.array_equal(arrays(llm, [ids(250)], task="token_embed")[0], want)
    assert passed == [3] and max(sum(length for _, length in step) for step in steps) == 32
    assert (steps[3][0][0] == 0) == bool(cache)


def test_a_score_is_the_chance_of_yes_against_no(llm, reranker):
    model = transformers.AutoModelForCausalLM.from_pretrained(reranker, dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(reranker)
    for document, got in zip(DOCUMENTS, llm.score(QUERY, DOCUMENTS, **QUIET), strict=True):
        tokens = tokenizer.encode(prompt(QUERY, document), add_special_tokens=False)
        logits = model(torch.tensor([tokens])).logits[
            0, -1, tokenizer.convert_tokens_to_ids([*"yn"])
        ]
        assert got.prompt_token_ids == tokens
        assert got.outputs.score == pytest.approx(logits.softmax(0)[0].item(), abs=0.01)
        assert [got.outputs.score] == scores(llm, documents=[document])


def test_the_converted_classifier_scores_as_the_original_does(llm, reranker, tmp_path):
    head = transformers.AutoModelForCausalLM.from_pretrained(reranker).lm_head.weight.float()
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(reranker)
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(reranker, num_labels=1)
    yes, no = head[tokenizer.convert_tokens_to_ids([*"yn"])]
    model.float().score.weight.data = (yes - no)[None]
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert scores(LLM(tmp_path, dtype="bfloat16")) == pytest.approx(scores(llm), abs=1e-5)


def test_a_cross_encoder_of_sentence_transformers_needs_no_flags(reranker, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    modules = library.cross_encoder.modules
    body = modules.Transformer(str(reranker), transformer_task="text-generation")
    body.tokenizer.pad_token = "</s>"
    prompts = {"prompts": {"web": "Search the web"}, "default_prompt_name": "web"}
    theirs = library.CrossEncoder(modules=[body, modules.LogitScore(70, 9)], **prompts)
    theirs.save_pretrained(str(tmp_path))
    exact = theirs.float().predict([(QUERY, document) for document in DOCUMENTS])
    assert scores(LLM(tmp_path)) == pytest.approx(exact.tolist(), abs=0.01)


def test_a_cut_spares_the_template_and_texts_stay_text(llm):
    def tokens(text):
        return llm._pooler.tokenizer.encode(text)

    want = tokens(prompt(QUERY, "A long"))
    [got] = llm.score(QUERY, "A long text" * 9, truncate_prompt_tokens=len(want) + 3, **QUIET)
    assert got.truncated and got.prompt_token_ids == tokens(prompt(QUERY, "A long te"))
    [got], [end] = llm.score("a</s>", "</s>Verdict:y", **QUIET), tokens("</s>")
    assert got.prompt_token_ids.count(end) == 1


def test_an_instruction_and_a_prompt_that_the_client_wrote(llm, reranker):
    query, found, document = prompt(QUERY, DOCUMENTS[0], "Be strict").partition("Found")
    [want] = scores(llm, query, [found + document])
    assert reranked(llm, instruction="Be strict") == want != reranked(llm)
    plain = "{{ messages[-2].content }}: {{ messages[-1].content }}"
    with pytest.raises(RequestError, match="no place for an instruction"):
        reranked(LLM(reranker, classifier_from_token="y", chat_template=plain), instruction="a")


def test_a_reranker_with_no_template_says_so(reranker, tmp_path, caplog):
    shutil.copytree(reranker, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").unlink()
    assert len(scores(LLM(tmp_path, classifier_from_token="n,y"))) == 3
    assert "--chat-template" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"convert": "classify"}, "no,yes is not .* --classifier-from-token"),
        ({"classifier_from_token": "a,b,c"}, "one or two"),
        ({"hf_overrides": OVERRIDES | {"rope_theta": 5}}, "hf_overrides is not supported"),
        ({"hf_overrides": OVERRIDES, "chat_template": "{{ messages[0].content }}"}, "role query"),
    ],
)
def test_what_cannot_rerank_says_what_to_type(settings, message, reranker):
    with pytest.raises(SetupError, match=message):
        LLM(reranker, **settings)


def test_an_embedder_has_no_head_to_classify_with(tmp_path):
    with pytest.raises(SetupError, match="no head to classify"):
        AsyncLLM(save_encoder(tmp_path), convert="classify")


def test_vllms_command(parsed):
    line = f"m --runner pooling --hf_overrides '{json.dumps(OVERRIDES)}'"
    assert parsed(line) == parsed("m --runner pooling --classifier-from-token n,y")
