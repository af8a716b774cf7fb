"""A model's log-probabilities, and their error against transformers."""

import functools
import re

import torch
import transformers

from support import VOCABULARY, auto_class, ids, run
from support.families import CASES
from tokenmill import LLM

TOKENS = ids(300)  # More than one segment of attention.


def theirs(folder, dtype):
    model = auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0, :-1].float().log_softmax(-1)[:, :VOCABULARY]


def ours(folder, engine=LLM):
    llm = engine(folder, max_logprobs=VOCABULARY)
    rows = run(llm, TOKENS, max_tokens=0, prompt_logprobs=VOCABULARY).prompt_logprobs[1:]
    return torch.tensor([[row[token].logprob for token in range(VOCABULARY)] for row in rows])


@functools.cache
def reference(folder, error):
    """The float32 result, and twice the error that transformers makes in bf16."""
    exact = theirs(folder, torch.float32)
    return exact, 2 * error(theirs(folder, torch.bfloat16), exact)


def error(got, exact):
    return (got - exact).square().mean().sqrt().item()


def error_but_ties(got, exact):
    """Without the worst tenth of the tokens, where rounding may have made another choice."""
    squares = (got - exact).square().mean(1).sort().values
    return squares[: len(squares) * 9 // 10].mean().sqrt().item()


def excess(case, original, folder, engine=LLM):
    """Our error on `folder`, as a share of what is allowed on the original."""
    measure = error_but_ties if re.search("expert|index", repr(CASES[case])) else error
    exact, allowed = reference(original, measure)
    return measure(ours(folder, engine), exact) / allowed
