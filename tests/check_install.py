"""Runs an installed wheel on a tiny random model. It needs no other package, and no network."""

import json
import subprocess
import tempfile
from pathlib import Path

from tokenmill import LLM, SamplingParams

CONFIG = {
    "model_type": "llama",
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 170,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}

subprocess.run(["tokenmill", "info"], check=True)
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "config.json").write_text(json.dumps(CONFIG))
    prompts = [{"prompt_token_ids": list(range(length, 2 * length))} for length in (3, 40, 17)]
    params = SamplingParams(seed=1, logprobs=2)
    for quantization in "none", "int8", "int4":
        llm = LLM(folder, load_format="dummy", quantization=quantization)
        together = [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]
        alone = [llm.generate(one, params, use_tqdm=False)[0].outputs[0] for one in prompts]
        assert together == alone
        assert all(len(output.token_ids) == 16 for output in alone)
        llm.shutdown()
