"""Tiny random checkpoints, and servers in processes of their own."""

import contextlib
import json
import os
import random
import re
import subprocess
import sys
import threading
import time

import tokenizers
import torch
import transformers

from tokenmill import SamplingParams

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = [sys.executable, "-m", "tokenmill"]

# The tiny tokenizer has the 256 bytes and two control tokens. The model has more ids than that.
BOS, EOS, VOCABULARY = 256, 257, 258
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# Sizes that are no multiple of a vector, a panel or a tile.
SHAPE = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 170,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}


def save_tokenizer(folder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "</s>"])
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def auto_class(config):
    """Some models come only with their image encoder."""
    is_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (
        transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    )


def save_tiny(folder, kind="llama", dtype=torch.bfloat16, shard="1GB", auto=None, **settings):
    """Its weights are large enough that every part of the model moves the logits."""
    torch.manual_seed(0)
    if "text_config" in settings:
        settings["text_config"] = SHAPE | settings["text_config"]
    else:
        settings = SHAPE | settings
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = (auto or auto_class(config)).from_config(config)
    for name, weight in model.named_parameters():
        if kind.startswith("gemma4") and "k_norm" in name:  # Nothing else scales its scores down.
            weight.data.uniform_(0.1, 0.3)
        elif name.endswith(("_hc.base", "position_bias")):  # Far from an even mix.
            weight.data.normal_(0, 3)
        elif name.endswith("compressor.kv_norm.weight"):  # Its few entries must stand out.
            weight.data.uniform_(1.5, 2.5)
        elif name.endswith("forget_gate.A_log"):
            weight.data.uniform_(-0.5, 0.5)
        elif name.endswith("forget_gate.dt_bias"):  # In KDA, this is what makes a state last.
            weight.data.uniform_(-8, -1)
        elif "norm" in name or re.search(r"ln_.\.weight", name):
            weight.data.uniform_(0.5, 1.5)
        elif name.endswith("A_log"):  # States that last from a few tokens to hundreds.
            weight.data.uniform_(-5, 0)
        elif name.endswith(("sinks", "gate_up_proj_bias")):  # Past where gpt-oss clamps.
            weight.data.normal_(0, 4)
        else:
            weight.data.normal_(0, 1.2 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.5)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(0, 0.1)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
        elif name.endswith("tid2eid"):
            buffer[:] = torch.rand(len(buffer), config.n_routed_experts).topk(buffer.shape[1])[1]
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def ids(count, seed=0):
    return random.Random(seed).choices(range(256), k=count)


def run(llm, prompt, **params):
    """One request, given as text or token ids."""
    prompt = {"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt
    return llm.generate(prompt, SamplingParams(**params), use_tqdm=False)[0]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def serving(model, *flags):
    return started([*COMMAND, "serve", str(model), "--port=0", *flags])


def routing(workers, *flags):
    return started([*COMMAND, "route", "--port=0", *(f"--worker={url}" for url in workers), *flags])


@contextlib.contextmanager
def started(command):
    """Gives the URL and the process."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (url := re.search(r"https?://127\.0\.0\.1:\d+", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            process.early_log = log
            process.log = []  # Unread, it would fill the pipe.
            threading.Thread(target=process.log.extend, args=[process.stderr], daemon=True).start()
            yield url[0], process
        finally:
            process.kill()


def refusal(*arguments, command="serve", **environment):
    """The one line with which the server does not start."""
    done = subprocess.run(
        [*COMMAND, command, "--port=0", *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=120,
    )
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1, done.stderr
    return done.stderr.removesuffix("\n")
