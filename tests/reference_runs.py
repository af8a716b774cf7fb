"""Runs whose results must have the digests in reference_digests.json, on every CPU.

As a script it checks the instruction set that the engine chooses, and needs no package beyond
tokenmill's own. After a deliberate change of arithmetic, `--write` replaces the digests.
"""

import argparse
import contextlib
import functools
import hashlib
import io
import json
import os
import platform
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from reference_models import random_bytes, save_adapter, save_gguf, save_model

from tokenmill import LLM, BeamSearchParams, LoRARequest, SamplingParams, numerics
from tokenmill.backends.graph import Graph
from tokenmill.backends.native._kernels import instruction_sets
from tokenmill.backends.native.layout import plan_weights
from tokenmill.backends.native.machine import instruction_set, open_machine
from tokenmill.backends.native.packing import PackedWeights
from tokenmill.backends.native.quantising import quantise
from tokenmill.models import build_model
from tokenmill.models.config import Config
from tokenmill.multimodal.decode import open_image, upright_rgb
from tokenmill.multimodal.mel import MelSpectrogram
from tokenmill.multimodal.resize import resize
from tokenmill.weights.source import open_source

DIGESTS = Path(__file__).with_name("reference_digests.json")
PRECISIONS = {
    "bf16": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "int8 KV": {"kv_cache_dtype": "int8"},
    "int4, bf16 KV": {"quantization": "int4", "kv_cache_dtype": "bfloat16"},
}
TEXTS = ["The mill turns all day. " * 11, "Rye?"]  # The first crosses a segment's end.
GREEDY = {"temperature": 0}
FILTERED = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "n": 2}
PENALISED = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {7: 1.5}}


def tokens(count):
    return random_bytes("prompt", count).tolist()


@contextlib.contextmanager
def running(model, **options):
    # qemu is slow to map the default cache, which may have gigabytes.
    options = {"dtype": "bfloat16"} | options  # The models are saved in float32.
    llm = LLM(model, threads=1, speculative="off", kv_cache_tokens=1024, **options)
    try:
        yield llm
    finally:
        llm.shutdown()


def replies(llm, requests, **arguments):
    """The tokens and log-probabilities for pairs of a prompt and its settings."""
    common = {"max_tokens": 8, "logprobs": 3, "seed": 1, "ignore_eos": True}
    params = [SamplingParams(**common | own) for _, own in requests]
    results = llm.generate([prompt for prompt, _ in requests], params, use_tqdm=False, **arguments)
    numbers = []
    for result in results:
        rows = [*filter(None, result.prompt_logprobs or ())]
        for choice in result.outputs:
            assert choice.finish_reason == "length"
            numbers += [*choice.token_ids, choice.cumulative_logprob]
            rows += choice.logprobs
        numbers += [x for row in rows for token in sorted(row) for x in (token, row[token].logprob)]
    return numbers


def generated(model, lora_request=None, **options):
    requests = [(270, GREEDY), (21, FILTERED | {"prompt_logprobs": 1}), (3, PENALISED)]
    requests = [({"prompt_token_ids": tokens(count)}, own) for count, own in requests]
    with running(model, **options) as llm:
        return replies(llm, requests, lora_request=lora_request)


def generate(folder, name, **options):
    return generated(save_model(folder, name), **options)


def generate_from_gguf(folder, types):
    return generated(save_gguf(folder / "model.gguf", *types))


def generate_adapted(folder, **options):
    base = save_model(folder / "base", "dense")
    return generated(base, LoRARequest("a", 1, str(save_adapter(folder / "a", base))), **options)


def search(folder):
    params = BeamSearchParams(beam_width=3, max_tokens=6, length_penalty=0.7)
    with running(save_model(folder, "dense")) as llm:
        [result] = llm.beam_search([{"prompt_token_ids": tokens(9)}], params)
    return [x for beam in result.sequences for x in (*beam.tokens, beam.cum_logprob)]


def describe_image(folder, name="image", **options):
    Image.fromarray(random_bytes("image", 83, 141, 3)).save(file := io.BytesIO(), "PNG")
    marker = "<|vision_start|><|image_pad|><|vision_end|>" if name == "axes" else "<image>"
    prompt = {"prompt": f"{marker}What is it?", "multi_modal_data": {"image": file.getvalue()}}
    with running(save_model(folder, name), **options) as llm:
        return replies(llm, [(prompt, GREEDY), (prompt, FILTERED)])


def pool(folder, name, scores=True, **options):
    with running(save_model(folder, name), **options) as llm:
        numbers = [x for one in llm.encode(TEXTS, use_tqdm=False) for x in one.outputs.data]
        results = llm.score("Wheat", "Rye", use_tqdm=False) if scores else []
        return numbers + [one.outputs.score for one in results]


def calibrate(folder, name):
    """The bytes of its int4 weights."""
    source = open_source(str(save_model(folder, name)))
    graph = Graph(build_model(Config(source.config())))
    weights = PackedWeights(plan_weights(graph, 4), source.tensors(graph.tensor_shapes()))
    quantise(graph, weights, open_machine(1), tokens(100))
    return weights.words


def resize_by_each_filter(_):
    pixels = random_bytes("image", 60, 90, 3)
    sizes = (37, 131), (120, 25)
    return np.concatenate([resize(pixels, s, kind) for s in sizes for kind in range(6)], None)


def filter_sound(_):
    frames = (random_bytes("sound", 5, 400).astype(np.float32) - 127) / 128
    return MelSpectrogram(16_000, 400, 80, "slaney", squared=True).energies(frames)


def decode_avif(_):
    """Noise that is grey, of limited range and premultiplied."""
    return np.array(upright_rgb(open_image(Path(__file__).with_name("grey.avif").read_bytes())))


def evaluate_functions(_):
    x = (random_bytes("x", 40, 25) - 127.3) / 7
    functions = numerics.exp, numerics.sin_pi, numerics.sigmoid, numerics.tanh, numerics.total
    results = [numerics.log(abs(x)), numerics.matmul(x, x.T), *(one(x) for one in functions)]
    return np.concatenate([*results, [numerics.power(5000, one) for one in x[0]]], None)


def _runs():
    run = functools.partial
    for precision, options in PRECISIONS.items():
        for name in "dense", "windowed", "experts", "hybrid":
            yield f"{name}, {precision}", run(generate, name=name, **options)
    for precision in "bf16", "int8":  # An encoder has no int4.
        yield f"embedder, {precision}", run(pool, name="embedder", **PRECISIONS[precision])
    for precision in "bf16", "int8", "int4":
        yield f"image, {precision}", run(describe_image, **PRECISIONS[precision])
    yield "sparse, int4", run(generate, name="sparse", quantization="int4")
    yield "latent, int8", run(generate, name="latent", quantization="int8")
    for name in "sinks", "convolution", "centred", "compressed":
        yield f"{name}, bf16", run(generate, name=name)
    for name in "dense", "experts", "hybrid":
        yield f"{name}, calibrated weights", run(calibrate, name=name)
    for types in [
        ("Q4_0", "Q8_0"),
        ("Q6_K", "Q4_K"),
        ("IQ3_S", "IQ2_XS"),
        ("IQ1_S", "IQ4_XS"),
        ("F8_E4M3", "Q5_0"),
    ]:
        yield f"GGUF, {' and '.join(types)}", run(generate_from_gguf, types=types)
    yield "dense, float16", run(generate, name="dense", dtype="float16")
    yield "adapter, bf16", generate_adapted
    yield "adapter, int8", run(generate_adapted, quantization="int8")
    yield "axes, bf16", run(describe_image, name="axes")
    yield "source, int8", run(generate, name="source", quantization="int8")
    yield "two-way windows", run(pool, name="two-way windows", scores=False)
    yield "mel", filter_sound
    yield "AVIF", decode_avif
    yield "beams", search
    yield "classifier", run(pool, name="classifier", scores=False)
    yield "reranker", run(pool, name="reranker")
    yield "resize", resize_by_each_filter
    yield "functions", evaluate_functions


RUNS = dict(sorted(_runs()))


def digest(name):
    with tempfile.TemporaryDirectory() as folder:
        numbers = np.array(RUNS[name](Path(folder)), "<f8")
    assert len(numbers) and np.isfinite(numbers).all()
    return hashlib.sha256(numbers).hexdigest()[:12]


def differences():
    """The names of the runs that do not give their digests."""
    wanted = os.environ.get("TOKENMILL_ISA") or instruction_sets()[-1]
    assert instruction_set() == wanted, f"{wanted} failed its check at start-up"
    expected = json.loads(DIGESTS.read_text())
    return [name for name in RUNS if digest(name) != expected.get(name)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="replace the digests")
    write = parser.parse_args().write
    with tempfile.TemporaryDirectory() as os.environ["TOKENMILL_CACHE"]:
        if write:
            DIGESTS.write_text(json.dumps({name: digest(name) for name in RUNS}, indent=2) + "\n")
            return
        where = f"{instruction_set()} on {platform.machine()}"
        if names := differences():
            sys.exit("\n  ".join([f"{where}: {len(names)} of {len(RUNS)} digests differ", *names]))
        print(f"{where}: all {len(RUNS)} digests match")


if __name__ == "__main__":
    main()
