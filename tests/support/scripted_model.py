"""A made-up model that tries to say a given text, behind the real engine and a real vocabulary."""

import functools
import json
import threading
from pathlib import Path

import torch
import transformers

from support import SHAPE, SMOL
from tokenmill import LLM, SamplingParams
from tokenmill.backends.interface import BLOCK_SIZE, SampledToken
from tokenmill.backends.torch import reference
from tokenmill.weights.source import open_source

ASSISTANT = "<|im_start|>assistant\n"
FINISHING = ['"', "}", "]", ")", "\n", '{"', "{", "[", "tool", "min", "1"]  # By preference.
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}" + ASSISTANT + "{{ lead }}{% endif %}"
)


def save_model(folder, markers=(), context=4096):
    """SmolLM2's vocabulary, in which a marker takes several tokens unless it is listed here."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(open_source(SMOL).folder)
    tokenizer.add_tokens(list(markers), special_tokens=True)
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folder)
    config = SHAPE | {"vocab_size": len(tokenizer), "eos_token_id": 2, "bos_token_id": 1}
    config |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    Path(folder, "config.json").write_text(
        json.dumps(config | {"max_position_embeddings": context})
    )
    return folder


class ScriptedModel:
    """It reads its history back from its cache. Once off its script, it tries to finish."""

    def __init__(self, folder, runs_ahead=False, **options):
        self.llm = LLM(folder, load_format="dummy", **options)
        self.llm._service.engine._core._backend = self
        self.script, self.prompt, self.go = "", "", threading.Event()
        self.cue = ASSISTANT  # The text that a reply follows.
        self.go.set()  # Steps wait while it is clear.
        self.runs_ahead, self._tokenizer = runs_ahead, self.llm._service.tokenizer
        self._slots, self._drawn = {}, []
        self._encode = functools.cache(self._tokenizer.encode)

    def chat(self, script, params=None, messages=None, **arguments):
        """`script` is a text, or a function from the reply so far to the text to come."""
        self.script = script
        messages = messages or [{"role": "user", "content": "Hi"}]
        params = SamplingParams(**{"temperature": 0, "max_tokens": 400} | (params or {}))
        [self.result] = self.llm.chat(messages, params, use_tqdm=False, **arguments)
        return self.result.outputs[0]

    def touch_blocks(self, first):
        return iter(())

    def forward(self, batch):
        assert self.go.wait(60)
        for _, source, target in batch.copies:
            self._slots[target] = self._slots[source].copy()
        tokens, self._histories = iter(batch.tokens), []
        for position, length, blocks, *_ in batch.spans:
            for at in range(position, position + length):
                token = next(tokens)
                page = self._slots.setdefault(blocks[at // BLOCK_SIZE], [0] * BLOCK_SIZE)
                page[at % BLOCK_SIZE] = token if token >= 0 else self._drawn[~token]
            whole = [token for block in blocks for token in self._slots.get(block, ())]
            self._histories += [(whole, at + 1) for at in range(position, position + length)]

    def sample(self, requests):
        results = []
        for request in requests:
            whole, length = self._histories[request.row]
            logits = self._logits(whole[:length])
            [[token, logprob, rank, _]] = reference.sample(
                logits[None], len(logits), [0], [request]
            )
            results.append(SampledToken(int(token), float(logprob), int(rank), []))
        self._drawn = [sampled.token for sampled in results]
        return lambda: results

    def _logits(self, history):
        self.prompt, _, said = self._tokenizer.decode(history).rpartition(self.cue)
        if callable(self.script):
            rest = self.script(said)
        else:
            rest = self.script[len(said) :] if self.script.startswith(said) else ""
        for tag in "parameter", "|DSML|parameter", "arg_value":
            if not rest and said.count(f"<{tag}") > said.count(f"</{tag}>"):
                rest = f"</{tag}>".removeprefix(said[said.rfind("<") :])
        wanted = self._encode(rest[:40])[:1] + self._encode(rest[:1])
        finishing = [id for text in FINISHING for id in self._encode(text)]
        logits = torch.zeros(self._tokenizer.size)
        for rank, token in reversed(list(enumerate([*wanted, 2, *finishing]))):
            logits[token] = 30.0 - rank
        return logits
