"""Continues several prompts at once, and shows that a batch changes no bit of a result.

python examples/offline.py HuggingFaceTB/SmolLM2-360M-Instruct
"""

import sys

from tokenmill import LLM, SamplingParams

PROMPTS = ["The capital of France is", "To boil an egg,", "def fibonacci(n):"]

llm = LLM(sys.argv[1])
params = SamplingParams(temperature=0.7, seed=1, max_tokens=16, logprobs=1)
results = llm.generate(PROMPTS, params)
for result in results:
    print(repr(result.prompt + result.outputs[0].text))

[alone] = llm.generate(PROMPTS[0], params)
print("The same alone:", alone.outputs == results[0].outputs)
