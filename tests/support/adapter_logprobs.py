"""A prompt's log-probabilities under an adapter."""

import torch

from support import VOCABULARY, ids
from tokenmill import SamplingParams

TOKENS = ids(70)


def logprobs(llm, lora):
    params = SamplingParams(max_tokens=0, prompt_logprobs=VOCABULARY)
    [result] = llm.generate({"prompt_token_ids": TOKENS}, params, lora_request=lora, use_tqdm=False)
    assert result.lora_request == lora
    rows = result.prompt_logprobs[1:]
    return torch.tensor([[row[token].logprob for token in range(VOCABULARY)] for row in rows])
