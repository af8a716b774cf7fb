"""What generation_config.json bars from a reply, and what start-up says of the rest."""

import inspect
import logging
import re
import shutil

import httpx2
import pytest
import torch
import transformers
from support import EOS, edit_json, ids, run
from support.fleets import fleet
from support.gguf_files import save_gguf

from tokenmill import LLM, SetupError
from tokenmill.models.config import Config
from tokenmill.startup.generation_config import not_honoured

PROMPT = ids(12)
GREEDY = {"temperature": 0, "max_tokens": 8}


def with_settings(tiny, folder, **settings):
    edit_json(shutil.copytree(tiny, folder) / "generation_config.json", **settings)
    return folder


def tokens(llm, **params):
    return run(llm, PROMPT, **GREEDY | params).outputs[0].token_ids


def theirs(folder, **settings):
    """The tiny model has ids past its tokenizer's, which transformers would draw."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    past = transformers.SuppressTokensLogitsProcessor(range(EOS + 1, model.config.vocab_size))
    processors = [lambda tokens, scores: past(tokens, scores)]
    output = model.generate(
        torch.tensor([PROMPT]), max_new_tokens=8, logits_processor=processors, **settings
    )
    return output[0, len(PROMPT) :].tolist()


@pytest.fixture(scope="module")
def barred(tiny, tiny_llm, tmp_path_factory):
    """A model that may not say what it would, nor begin as it then would."""
    always = sorted(set(tokens(tiny_llm)))
    first = tokens(tiny_llm, logit_bias=dict.fromkeys(always, -100))[:1]
    settings = {"suppress_tokens": [*always, 10**6], "begin_suppress_tokens": first}
    folder = with_settings(tiny, tmp_path_factory.mktemp("barred") / "model", **settings)
    return folder, LLM(folder), always


@pytest.mark.parametrize("name", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"])
def test_barred_tokens_are_those_of_transformers(name, tiny, tiny_llm, tmp_path):
    free = tokens(tiny_llm)
    listed = [[id] for id in free] if name == "bad_words_ids" else free
    folder = with_settings(tiny, tmp_path / "model", **{name: listed})
    assert tokens(LLM(folder)) == theirs(folder) != free


def test_a_beam_search_bars_them_too(barred):
    folder, llm, _ = barred
    assert tokens(llm, use_beam_search=True, n=3) == theirs(folder, num_beams=3)


def test_a_bias_does_not_lift_the_bar_but_a_grammar_with_no_other_way_does(barred, tiny, tmp_path):
    _, llm, always = barred
    assert tokens(llm, logit_bias=dict.fromkeys(always, 100)) == tokens(llm)
    letters = llm._service.tokenizer.encode("ab")
    llm = LLM(with_settings(tiny, tmp_path / "model", suppress_tokens=letters))
    for regex, text in ("[abc]{6}", "cccccc"), ("[ab]{3}", "aaa"):
        assert (
            run(llm, "Hi", **GREEDY, structured_outputs={"regex": regex}).outputs[0].text == text
        )


def test_drafts_and_a_router_keep_the_bits(barred, tiny, cheap_drafts):
    folder, llm, always = barred
    params = {"temperature": 1, "top_k": 3, "seed": 1, "max_tokens": 40, "ignore_eos": True}
    expected = tokens(llm, **params)
    assert not set(expected) & set(always)
    drafted = run(LLM(folder, speculative=str(tiny)), PROMPT, **params)
    assert drafted.outputs[0].token_ids == expected
    assert drafted.metrics.accepted_tokens
    with fleet(folder, ["--threads=1"]) as (url, _, _):
        body = params | {"prompt": PROMPT, "return_token_ids": True}
        [choice] = httpx2.post(f"{url}/v1/completions", json=body, timeout=60).json()["choices"]
    assert choice["token_ids"] == expected


def test_a_gguf_file_lists_them(tiny, tmp_path, caplog):
    save_gguf(tiny, free := tmp_path / "free.gguf")
    always = tokens(llm := LLM(free))
    values = {"tokenizer.ggml.suppress_tokens": always, "general.sampling.mirostat": 2}
    save_gguf(tiny, file := tmp_path / "barred.gguf", values=values)
    assert tokens(LLM(file)) == tokens(llm, logit_bias=dict.fromkeys(always, -100))
    assert "sets mirostat, which" in caplog.text


def test_they_change_the_fingerprint(tiny, tiny_llm, barred):
    assert run(barred[1], "Hi").system_fingerprint != run(tiny_llm, "Hi").system_fingerprint


@pytest.mark.parametrize("settings", [{"suppress_tokens": ["a"]}, {"bad_words_ids": [1, 2]}])
def test_a_bad_list_is_named(settings, tiny, tmp_path):
    with pytest.raises(SetupError, match=f"{min(settings)} has .* no list of token ids"):
        LLM(with_settings(tiny, tmp_path / "model", **settings))


def test_start_up_names_what_it_ignores(tiny, tmp_path, caplog):
    settings = {"no_repeat_ngram_size": 3, "typical_p": 1.0, "max_length": 20}
    with caplog.at_level(logging.WARNING):
        LLM(with_settings(tiny, tmp_path / "model", **settings, bad_words_ids=[[1], [2, 3]]))
    assert "sets no_repeat_ngram_size, max_length, bad_words_ids of several tokens, " in caplog.text


def test_each_setting_of_transformers_samplers_is_honoured_or_named():
    source = inspect.getsource(transformers.GenerationMixin._get_logits_processor)
    settings = set(re.findall(r"generation_config\.([a-z]\w+)", source))
    honoured = {"do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"}
    honoured |= {"suppress_tokens", "begin_suppress_tokens", "bad_words_ids"}
    harmless = {"use_cache", "remove_invalid_values", "renormalize_logits"}
    others = settings - honoured - harmless
    assert len(others) > 10
    assert set(not_honoured(Config(dict.fromkeys(others, 7)), 100)) == others
    off = transformers.GenerationConfig._get_default_generation_params()
    assert not_honoured(Config(off), off["max_length"]) == []
