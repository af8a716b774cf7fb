"""Ways to run the same requests, which must all give the same bits."""

from support import ids, run
from tokenmill import SamplingParams

SHARED = ids(270, seed=100)
REQUESTS = [
    (ids(5, 1), {"temperature": 0}),
    (ids(16, 2), {"n": 2}),
    (ids(245, 3), {"top_p": 0.8, "top_k": 40, "min_p": 0.01, "n": 3}),  # Crosses a segment's end.
    (ids(530, 4), {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.2}),
    (ids(150, 5), {"prompt_logprobs": 2, "n": 2}),
    (SHARED + ids(3, 6), {"logit_bias": {7: 3.0}, "min_tokens": 20, "stop_token_ids": [7]}),
    (SHARED + ids(40, 7), {"allowed_token_ids": list(range(64, 90)), "stop": ["b", "c"]}),
    (SHARED, {"prompt_logprobs": 0}),
    (SHARED + ids(235, 8), {"n": 13}),  # Choices that read whole segments together.
]
PROMPTS = [{"prompt_token_ids": prompt} for prompt, _ in REQUESTS]
PARAMS = [
    SamplingParams(max_tokens=30, logprobs=3, seed=seed, ignore_eos=True, **params)
    for seed, (_, params) in enumerate(REQUESTS)
]


def bits(results):
    return [(result.prompt_logprobs, result.outputs) for result in results]


def together(llm, **more):
    return llm.generate(PROMPTS, PARAMS, use_tqdm=False, **more)


def one_by_one(engine, model, **arguments):
    """The plain path: one request at a time, one thread, whole prompts, no cache or drafts."""
    plain = {"threads": 1, "max_num_batched_tokens": 1024, "enable_prefix_caching": False}
    llm = engine(model, speculative="off", **plain | arguments)
    return bits(
        llm.generate(*each, use_tqdm=False)[0] for each in zip(PROMPTS, PARAMS, strict=True)
    )


def scoring_equals_generating(llm, prompt, tokens):
    made = run(llm, prompt, max_tokens=tokens, logprobs=4, seed=0, ignore_eos=True)
    [choice] = made.outputs
    scored = run(llm, made.prompt_token_ids + choice.token_ids, max_tokens=0, prompt_logprobs=4)
    assert len(choice.logprobs) == tokens
    assert scored.prompt_logprobs[-tokens:] == choice.logprobs
