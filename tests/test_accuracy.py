"""Real weights against float32 transformers: the mean KL divergence of the next token."""

import functools
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from support import SMOL

from tokenmill.backends.contract import BLOCK_SIZE, Batch, Pick, Span
from tokenmill.backends.native.backend import NativeBackend
from tokenmill.backends.torch.backend import TorchBackend
from tokenmill.bench.runner import read_graph
from tokenmill.weights.source import open_source

ROWS = 32


@functools.lru_cache(1)
def reference(model, texts, length):
    text = "\n".join(topics[name] for name in sorted(topics))[:40_000]
    tokens = transformers.AutoTokenizer.from_pretrained(model)(text).input_ids
    tokens = torch.tensor(tokens[: texts * length]).view(texts, length)
    exact = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return [(row.tolist(), exact(row[None]).logits[0].log_softmax(-1)) for row in tokens]


def divergence(logits, exact):
    got, want = logits.double().log_softmax(-1), exact.double().log_softmax(-1)
    return (want.exp() * (want - got)).sum(-1)


@pytest.mark.parametrize(
    ("model", "texts", "length"),
    [
        (SMOL, 1, 288),
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", 4, 512, marks=pytest.mark.slow),
        pytest.param("HuggingFaceTB/SmolLM3-3B", 1, 128, marks=pytest.mark.slow),
    ],
)
def test_mean_kl(isa, model, texts, length):
    graph, source = read_graph(model), open_source(model)
    cases = reference(model, texts, length)
    blocks = list(range(length // BLOCK_SIZE))
    backend = NativeBackend(
        graph,
        source.tensors(graph.tensor_shapes()),
        blocks=len(blocks),
        max_rows=ROWS,
        usable_ids=graph.vocab_size,
        threads=2,
    )
    divergences = []
    for tokens, exact in cases:
        for at in range(0, length, ROWS):
            backend.forward(Batch(tokens[at : at + ROWS], [Span(at, ROWS, blocks)], []))
            backend.sample([Pick(row, 0, 0) for row in range(ROWS)])
            logits = torch.from_numpy(backend.logits[:ROWS])
            divergences.append(divergence(logits, exact[at : at + ROWS]))
    mean = torch.cat(divergences).mean().item()
    print(f"{model} on {isa}: mean KL {mean:.6f}")
    assert mean <= 0.0008


@pytest.mark.parametrize(
    ("model", "texts", "length", "bits", "allowed"),
    [
        (SMOL, 1, 288, 16, 0.0008),
        *(
            pytest.param(
                "HuggingFaceTB/SmolLM2-360M-Instruct", 4, 512, *case, marks=pytest.mark.slow
            )
            for case in [(16, 0.0008), (8, 0.004), (4, 0.25)]
        ),
    ],
)
def test_mean_kl_of_the_torch_backend(model, texts, length, bits, allowed):
    graph, source = read_graph(model), open_source(model)
    backend = TorchBackend(
        graph,
        source.tensors(graph.tensor_shapes()),
        device="cpu",
        bits=bits,
        context=length,
        max_rows=length,
        usable_ids=graph.vocab_size,
    )
    backend.allocate(length // BLOCK_SIZE)
    divergences = []
    for tokens, exact in reference(model, texts, length):
        backend.forward(Batch(tokens, [Span(0, length, list(range(length // BLOCK_SIZE)))], []))
        divergences.append(divergence(backend.logits(list(range(length))), exact))
    mean = torch.cat(divergences).mean().item()
    print(f"{model} on torch at {bits} bits: mean KL {mean:.6f}")
    assert mean <= allowed
