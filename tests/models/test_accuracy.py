"""Real weights against float32 transformers: the mean KL divergence of the next token."""

import functools
import os
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from support import SMOL

from tokenmill.bench.accuracy import compare, logprobs, open_backend, sequences
from tokenmill.options import Options
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.source import open_source

MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B"))
LARGER = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"
GPT2 = "openai-community/gpt2"
# A text's name, and how many of its sequences and of their tokens to take.
SHORT, PROSE, CODE, CHAT = ("prose", 1, 288), ("prose", 4, 512), ("code", 2, 512), ("chat", 1, 1024)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def tokens(model, text):
    source, (name, count, length) = open_source(model), text
    tokenizer = Tokenizer(source)
    texts = sequences(name, tokenizer, ChatTemplate.find(source, tokenizer, None))
    return [ids[:length] for ids in texts[:count]]


def float32(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


@torch.no_grad()
def outputs(network, texts):
    rows = (network(torch.tensor([ids])).logits[0].log_softmax(-1) for ids in texts)
    return [some.numpy() for each in rows for some in each.split(60)]


@functools.lru_cache(2)
def exact(model, text):
    return outputs(float32(model), tokens(model, text))


def divergence(model, text, expected=None, file=None, **options):
    backend = open_backend(Options(file or model, **options), text[2])
    result = compare(
        text[0], expected or exact(model, text), logprobs(backend, tokens(model, text))
    )
    print(f"{file or model} {options} {result}")
    return result.kl


def rounded(values, kind):
    kind = gguf.GGMLQuantizationType[kind]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), kind), kind))


@functools.cache
def divergence_of_llama_cpps(kind, model, text):
    """Its rounding of weights and activations, in float32. The embedding and head get Q8_0."""
    expected, network = exact(model, text), float32(model)
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = rounded(module.weight.data, "Q8_0" if name == "lm_head" else kind)
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], "Q8_0"))
    result = compare(text[0], expected, outputs(network, tokens(model, text)))
    print(f"{model} {kind} {result}")
    return result.kl


@pytest.mark.parametrize(
    ("model", "text"),
    [(SMOL, SHORT), slow(MEDIUM, PROSE), *(slow(model, ("prose", 1, 128)) for model in LARGER)],
)
def test_16_bits(isa, model, text):
    assert divergence(model, text) <= 0.0008


def test_gpt2s_float32_weights_lose_no_more_than_float16():
    assert divergence(GPT2, ("prose", 1, 128)) <= 0.0008


@pytest.mark.parametrize(
    ("model", "text", "quantization", "allowed"),
    [
        (SMOL, SHORT, "none", 0.0008),
        slow(MEDIUM, ("prose", 1, 512), "none", 0.0008),
        slow(MEDIUM, ("prose", 1, 512), "int8", 0.004),
        slow(MEDIUM, ("prose", 1, 512), "int4", 0.25),
    ],
)
def test_the_torch_backend(model, text, quantization, allowed):
    assert divergence(model, text, backend="torch", quantization=quantization) <= allowed


@pytest.mark.parametrize(
    ("model", "text"),
    [(SMOL, SHORT), *(slow(MEDIUM, text) for text in (PROSE, CODE, CHAT)), slow(LARGE, PROSE)],
)
def test_quantised_weights_beat_llama_cpps(model, text):
    ratios = [
        divergence(model, text, quantization=ours) / divergence_of_llama_cpps(kind, model, text)
        for ours, kind in (("int8", "Q8_0"), ("int4", "Q4_0"))
    ]
    assert ratios[0] <= 1
    assert ratios[1] <= 0.7


@pytest.mark.parametrize(("model", "text"), [(SMOL, SHORT), slow(MEDIUM, ("long", 1, 4096))])
def test_an_int8_cache(model, text):
    assert divergence(model, text, kv_cache_dtype="int8") <= 0.005


@pytest.mark.slow
@pytest.mark.parametrize("name", ["360M-Q8_0", "360M-Q4_0", "360M-Q4_K_M", "1.7B-Q4_K_M"])
def test_a_real_gguf_against_its_own_decoded_weights(name):
    if not (folder := os.environ.get("TOKENMILL_TEST_GGUFS")):
        pytest.skip("TOKENMILL_TEST_GGUFS names no folder")
    file, model = Path(folder, f"{name}.gguf"), LARGE if name.startswith("1.7B") else MEDIUM
    allowed, network = divergence_of_llama_cpps("Q8_0", model, PROSE), float32(model)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, network.config.num_hidden_layers)
    for key, weight in network.named_parameters():
        tensor = stored[names.get_name(key, (".weight",))]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in key or "k_proj" in key:  # The file interleaves each head's two halves.
            values = values.unflatten(0, (-1, 32, 2)).transpose(1, 2).flatten(0, 2)
        weight.data = values
    assert divergence(model, PROSE, outputs(network, tokens(model, PROSE)), str(file)) <= allowed
