"""Embeddings and rerank, as OpenAI's and Cohere's clients ask for them."""

import base64
import json
import shutil
from types import SimpleNamespace

import httpx2
import numpy as np
import pytest
import transformers
from support import SMOL, serving
from support.poolers import save_encoder, save_recipe

from tokenmill.weights.source import open_source

CONTEXT = 40
LONG = "abcdefghijklmnopqrstuvwxyz " * 20
SEA = "The sea is wide, and it is about 4 km deep."
SEA_IN_CL100K = [791, 9581, 374, 7029, 11, 323, 433, 374, 922, 220, 19, 13437, 5655, 13]


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    new, mean = tmp_path_factory.mktemp, {"pooling_mode_mean_tokens": True}
    prompts = {"query": "Q: ", "document": "Text: "}
    folders = {
        "embedder": save_recipe(save_encoder(new("embedder")), mean, prompts=prompts),
        "ranker": save_encoder(new("ranker"), head="ForSequenceClassification", num_labels=1),
        "frameless": save_encoder(new("frameless"), vocab_size=49152),
    }
    shutil.copy(open_source(SMOL).folder / "tokenizer.json", folders["frameless"])
    names = [f"--served-model-name={name}" for name in folders]
    with serving(*map(str, folders.values()), *names, "--threads=1") as (address, _):
        yield SimpleNamespace(folders=folders, http=httpx2.Client(base_url=address, timeout=60))


def post(app, path, status=200, model="embedder", **body):
    content, kind = json.dumps(body | {"model": model}), {"content-type": "application/json"}
    reply = app.http.post(path, content=content, headers=kind)
    assert reply.status_code == status, reply.text
    return reply.json()


def vector(app, input, **fields):
    return post(app, "/v1/embeddings", input=input, **fields)["data"][0]["embedding"]


def scores(app, query, documents, model="ranker", **fields):
    reply = post(app, "/v2/rerank", model=model, query=query, documents=documents, **fields)
    return [one["relevance_score"] for one in sorted(reply["results"], key=lambda x: x["index"])]


def tokens(app, model, *texts, **cut):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(app.folders[model])
    return tokenizer(*texts, **cut).input_ids


@pytest.mark.parametrize(
    ("model", "ids"),
    [
        ("embedder", [5, 6, 7]),
        ("embedder", [2, 6, 7]),
        ("embedder", [[2, 5, 3], SEA_IN_CL100K * 9]),  # Beyond the vocabulary and the context too.
        ("frameless", SEA_IN_CL100K),
        ("frameless", [99_999]),
    ],
)
def test_another_tokenizers_ids_are_refused_with_the_remedy(app, model, ids):
    error = post(app, "/v1/embeddings", 400, model, input=ids)["error"]
    assert "check_embedding_ctx_length=False" in error["message"]


@pytest.mark.parametrize("model", ["embedder", "frameless"])
def test_a_models_own_ids_are_embedded(app, model):
    assert vector(app, tokens(app, model, SEA), model=model) == vector(app, SEA, model=model)
    bare = {"model": model, "add_special_tokens": False}
    ids = tokens(app, model, "abc", add_special_tokens=False)
    assert vector(app, ids, **bare) == vector(app, "abc", **bare)


@pytest.mark.parametrize(
    ("fields", "side"),
    [
        ({"truncate": True}, "right"),
        ({"truncate": "END"}, "right"),
        ({"truncation": True}, "right"),
        ({"truncate": "START"}, "left"),
        ({"truncate": True, "truncation_direction": "Left"}, "left"),
        ({"truncate_prompt_tokens": -1, "truncation_side": "left"}, "left"),
    ],
)
def test_embeddings_honour_truncate(app, fields, side):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(app.folders["embedder"])
    tokenizer.truncation_side = side
    want = vector(app, tokenizer(LONG, truncation=True, max_length=CONTEXT).input_ids)
    reply = post(app, "/v1/embeddings", input=["a", LONG, tokenizer(LONG).input_ids], **fields)
    assert [one["embedding"] for one in reply["data"][1:]] == [want, want]
    assert reply["meta"]["truncated"] == [1, 2]


def test_a_cut_of_the_start_keeps_the_prompt(app):
    cut = vector(app, "a " * 9999 + "b " * 36, truncate="START", prompt_name="query")
    assert cut == vector(app, "Q: " + "b " * 36)


@pytest.mark.parametrize("fields", [{}, {"truncate": False}, {"truncate": "NONE"}])
def test_embeddings_cut_nothing_unasked(app, fields):
    error = post(app, "/v1/embeddings", 400, input=LONG, **fields)["error"]
    assert "--truncate-inputs" in error["message"]


def test_rerank_cuts_as_a_cross_encoder_does_and_says_so(app):
    library = pytest.importorskip("sentence_transformers")
    documents = ["short", LONG, LONG[3:] * 999]
    theirs = library.CrossEncoder(str(app.folders["ranker"]), max_length=322).float()
    for query in "which?", LONG:
        want = theirs.predict([(query, one[:2000]) for one in documents]).tolist()
        assert scores(app, query, documents) == pytest.approx(want, abs=0.01)
    asked = {"model": "ranker", "query": "which?", "documents": documents}
    reply = post(app, "/v1/rerank", **asked)
    assert {one["index"] for one in reply["results"] if one.get("truncated")} == {1, 2}
    assert reply["meta"]["warnings"] == ["2 of 3 inputs were truncated"]
    post(app, "/v1/rerank", 400, **asked, truncate="NONE")


@pytest.mark.parametrize("model", ["ranker", "embedder"])
def test_max_tokens_of_a_document_and_a_query(app, model):
    got = scores(app, "which?", [LONG, "ab"], model, max_tokens_per_doc=5, max_tokens_per_query=3)
    assert got == scores(app, "whi", ["abcde", "ab"], model)
    assert scores(app, "a", [LONG], model, max_tokens_per_doc=4096) == scores(
        app, "a", [LONG], model
    )


def test_rank_fields_choose_a_documents_text(app):
    documents = [{"title": "One", "body": "Two", "text": "Unread"}, {"body": "Three"}]
    got = scores(app, "a", documents, rank_fields=["title", "body"])
    assert got == scores(app, "a", ["One\nTwo", "Three"])


def test_coheres_embed(app):
    query, document = vector(app, "Q: sea"), vector(app, "Text: " + LONG, truncate=True)
    assert vector(app, "sea", input_type="query") == query
    plain = post(app, "/v1/embed", texts=["sea"], input_type="search_query")
    assert (plain["response_type"], plain["embeddings"]) == ("embeddings_floats", [query])
    asked = {"texts": [LONG], "input_type": "search_document"}
    assert post(app, "/v2/embed", **asked)["embeddings"] == {"float": [document]}
    parts = [{"content": [{"type": "text", "text": LONG}]}]
    cut = post(app, "/v2/embed", inputs=parts, input_type="search_document")
    assert cut["embeddings"] == {"float": [document]}
    assert cut["meta"]["billed_units"] == {"input_tokens": CONTEXT}
    [packed] = post(app, "/v1/embed", **asked, embedding_types=["base64"])["embeddings"]["base64"]
    assert np.frombuffer(base64.b64decode(packed), "<f4").tolist() == document
    for name, value in ("embedding_types", ["int8"]), ("images", ["a"]), ("truncate", "NONE"):
        assert name in post(app, "/v2/embed", 400, **asked, **{name: value})["error"]["message"]


def test_half_a_surrogate_pair_is_the_replacement_character(app):
    assert vector(app, "a\ud83d", model="frameless") == vector(app, "a\ufffd", model="frameless")
    reply = post(app, "/v1/rerank", query="\udc00", documents=["a\ud83d"])
    assert reply["results"][0]["document"] == {"text": "a\ufffd"}
