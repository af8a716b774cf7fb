"""How far a model's next-token distributions are from those of its 16-bit form."""

import argparse
import inspect
import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE, Backend, Batch
from tokenmill.engine.sequence import QueueOrder, Sequence
from tokenmill.errors import SetupError
from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.models import build_model
from tokenmill.models.config import Config
from tokenmill.options import Options
from tokenmill.startup.loader import find_model
from tokenmill.startup.placement import Placement
from tokenmill.text.calibration import calibration_tokens
from tokenmill.text.chat_format import ChatFormat
from tokenmill.text.template import Chat, ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.files import read_text

logger = logging.getLogger(__name__)

# How many sequences each text gives, and their most tokens. Calibration sees none of them.
TEXTS = {"prose": (4, 512), "code": (2, 512), "chat": (1, 1024), "long": (1, 4096)}
_ROWS = 60
_Rows = NDArray[np.float32]


@dataclass(frozen=True)
class Accuracy:
    name: str
    tokens: int
    kl: float
    same_top_token: float


def sequences(name: str, tokenizer: Tokenizer, template: ChatTemplate | None) -> list[list[int]]:
    if name == "chat":
        turns = read_text(Path(__file__).with_name("chat.txt")).strip().split("\n---\n")
        roles = itertools.cycle(["user", "assistant"])
        chat = Chat([{"role": next(roles), "content": turn} for turn in turns], False)
        text = ChatFormat(tokenizer, template).render(chat) if template else "\n\n".join(turns)
    elif name == "code":
        text = inspect.getsource(argparse.HelpFormatter)
    else:
        text = "\n".join(topics[topic] for topic in sorted(topics))[:40_000]
    ids, (count, length) = tokenizer.encode(text), TEXTS[name]
    return [ids[at : at + length] for at in range(0, len(ids), length)[:count]]


def open_backend(
    options: Options, context: int, *, decoded: bool = False
) -> tuple[Backend, KVCacheManager]:
    """With room for one sequence. `decoded` holds a file's quantised tensors in 16 bits."""
    source = find_model(options)
    graph = Graph(build_model(Config(source.config())))
    shapes, usable = graph.tensor_shapes(), graph.vocab_size
    options = replace(options, kv_cache_tokens=context + BLOCK_SIZE, max_num_batched_tokens=_ROWS)
    place = Placement(options, graph, {} if decoded else source.codings(shapes))
    calibration = calibration_tokens(Tokenizer(source), usable)
    backend = place.open(source.tensors(shapes), context, usable, calibration)
    return backend, place.cache.manager(place.blocks)


def logprobs(opened: tuple[Backend, KVCacheManager], texts: list[list[int]]) -> Iterator[_Rows]:
    """After each token, a few rows at a time."""
    backend, cache = opened
    for tokens in texts:
        sequence = Sequence(QueueOrder(0, 0), tokens, None)
        sequence.resume(*cache.find([]), cache)
        sequence.reserve(0, cache)
        for at in range(0, len(tokens), _ROWS):
            some = tokens[at : at + _ROWS]
            sequence.reserve_sliding(at, at + len(some), cache)
            backend.forward(Batch(some, [sequence.span(at, len(some))], []))
            sequence.advance(len(some), cache)
            logits = backend.logits(list(range(len(some))))
            logits = logits - logits.max(1, keepdims=True)
            yield logits - np.log(np.exp(logits).sum(1, keepdims=True))
        sequence.release(cache)


def compare(name: str, exact: Iterable[_Rows], got: Iterable[_Rows]) -> Accuracy:
    tokens, kl, same = 0, 0.0, 0
    for p, q in zip(exact, got, strict=True):
        tokens += len(p)
        kl += float((np.exp(p) * (p - q)).sum(dtype=np.float64))
        same += int((p.argmax(1) == q.argmax(1)).sum())
    return Accuracy(name, tokens, kl / tokens, same / tokens)


def measure_accuracy(options: Options, names: list[str]) -> list[Accuracy]:
    """A GGUF file's 16-bit form is its own weights, decoded."""
    if unknown := [name for name in names if name not in TEXTS]:
        raise SetupError(f"there is no text {unknown[0]!r}; use one of {', '.join(TEXTS)}")
    if options.load_format == "dummy":
        raise SetupError("--accuracy needs real weights; name a model that has them")
    source = find_model(options)
    model, tokenizer = build_model(Config(source.config())), Tokenizer(source)
    template = ChatTemplate.find(source, tokenizer, None)
    context = min(TEXTS["long"][1], model.context)
    tested = open_backend(options, context)
    plain = replace(options, quantization="none", kv_cache_dtype="bfloat16")
    exact, results = open_backend(plain, context, decoded=True), []
    for name in names or TEXTS:
        logger.info(f"{name}: comparing")
        texts = [ids[:context] for ids in sequences(name, tokenizer, template)]
        results.append(compare(name, logprobs(exact, texts), logprobs(tested, texts)))
    return results
