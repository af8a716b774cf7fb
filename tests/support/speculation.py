"""Makes an engine draft, and runs requests with each feature on it."""

from support import ids
from tokenmill import SamplingParams

RECORD = {"properties": {"fixed key": {"type": "boolean"}, "text": {"type": "string"}}}
FEATURES = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "prompt_logprobs": 1},
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.2},
    "greedy penalties": {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    "stop token": {"logit_bias": {7: 4.0}, "min_tokens": 20, "stop_token_ids": [7]},
    "stop text": {"allowed_token_ids": list(range(64, 90)), "stop": ["b", "c"], "min_tokens": 15},
    "schema": {"structured_outputs": {"json": RECORD}, "max_tokens": 50},
    "greedy regex": {"temperature": 0, "structured_outputs": {"regex": "([a-z]{5} and ){3}end"}},
    "choices": {"n": 3},
}
PROMPTS = [{"prompt_token_ids": ids(16) + ids(7 * at, at)} for at in range(len(FEATURES))]


def core(llm):
    return llm._service.engine._core


def each_feature(llm, names=FEATURES):
    usual = {"max_tokens": 32, "logprobs": 2, "seed": 5, "ignore_eos": True}
    params = [SamplingParams(**usual | FEATURES[name]) for name in names]
    return llm.generate(PROMPTS, params, use_tqdm=False)
