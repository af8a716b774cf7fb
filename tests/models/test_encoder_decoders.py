"""Whisper, T5 and BART against transformers."""

import pytest
import torch
import transformers
from conftest import BACKENDS
from support import BOS, EOS, ids
from support.encoder_decoders import CASES, decode, save_encoder_decoder, window
from transformers.models.t5.modeling_t5 import T5Attention

from tokenmill import LLM, SamplingParams
from tokenmill.models.t5 import distance_buckets

ARTICLE = (
    "The town of Marlow opened its new bridge on Tuesday, three years after a flood swept the old "
    "one away. The bridge cost 12 million pounds and carries two lanes of traffic and a cycle "
    "path. Until now, drivers had to make a detour of nine miles, and shops on the north bank "
    "lost a third of their trade. The mayor, Ann Reed, thanked residents for their patience. "
    "Engineers say that the new piers stand on bedrock, and will withstand a far larger flood."
)


@pytest.mark.parametrize("target", BACKENDS, indirect=True)
@pytest.mark.parametrize("case", CASES)
def test_log_probabilities_match(engine, target, case, tmp_path):
    model, prompt = save_encoder_decoder(tmp_path, case), [BOS, *ids(70, 1)]
    sources = [window(0), window(1)] if case == "whisper" else [ids(n, n) for n in (301, 1, 37)]
    llm = engine(tmp_path, max_model_len=330)
    outputs = decode(llm, sources, prompt, prompt_logprobs=0, max_tokens=1)
    for source, output in zip(sources, outputs, strict=True):
        given = torch.tensor(source.T if case == "whisper" else source)[None]
        with torch.no_grad():
            logits = model(given, decoder_input_ids=torch.tensor([prompt])).logits[0]
        expected = logits.log_softmax(1)[range(70), prompt[1:]].tolist()
        found = [
            one[id].logprob for id, one in zip(prompt[1:], output.prompt_logprobs[1:], strict=True)
        ]
        assert found == pytest.approx(expected, abs=0.1 if target in ("torch", "cuda") else 0.05)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("count", "reach"), [(32, 128), (32, 50), (64, 256)])
def test_distances_fall_in_the_same_buckets(count, reach, causal):
    distances = torch.arange(-reach, reach + 1)
    expected = T5Attention._relative_position_bucket(distances, not causal, count, reach)
    assert list(distance_buckets(count, reach, causal)) == expected.tolist()


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("early_stopping", [False, True])
def test_the_generation_config_gives_the_same_tokens(tmp_path, beams, early_stopping):
    rules = {"forced_bos_token_id": 7, "forced_eos_token_id": EOS, "no_repeat_ngram_size": 2}
    rules |= {"min_length": 6, "max_length": 14, "num_beams": 3, "length_penalty": 2.0}
    rules |= {"suppress_tokens": list(range(12, 257)) + list(range(258, 301))}
    model = save_encoder_decoder(tmp_path, "bart", early_stopping=early_stopping, **rules)
    llm = LLM(tmp_path)
    params = vars(llm.get_default_sampling_params()) | {"n": beams, "use_beam_search": beams > 1}
    sources = [ids(9, seed) for seed in range(4)]
    for source, output in zip(sources, decode(llm, sources, **params), strict=True):
        [expected] = model.generate(torch.tensor([source]), num_beams=beams).tolist()
        assert output.prompt_token_ids + output.outputs[0].token_ids == expected
        assert output.outputs[0].finish_reason == ("length" if len(expected) == 14 else "stop")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prompt", "beams"),
    [
        ("google/flan-t5-small", f"summarize: {ARTICLE}", 1),
        ("facebook/bart-large-cnn", ARTICLE, 4),
    ],
    ids=["flan-t5", "bart"],
)
def test_real_weights_give_the_same_tokens(name, prompt, beams):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    source = tokenizer(prompt, return_tensors="pt").input_ids
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    [expected] = model.generate(source, max_new_tokens=70).tolist()
    del model
    llm = LLM(name)
    changes = {"n": beams, "use_beam_search": beams > 1, "max_tokens": 70}
    [output] = llm.generate(
        prompt, SamplingParams(**vars(llm.get_default_sampling_params()) | changes)
    )
    assert output.encoder_prompt_token_ids == source[0].tolist()
    assert output.prompt_token_ids + output.outputs[0].token_ids == expected
    assert output.outputs[0].text == tokenizer.decode(expected, skip_special_tokens=True)
