"""Checkpoints in the forms in which they are published."""

import functools

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.gguf_files import logprobs
from tokenmill import LLM
from tokenmill.backends.torch.loading import DeviceWeights
from tokenmill.backends.torch.weights import ExpertsWeights, Weight
from tokenmill.bench.runner import read_graph
from tokenmill.options import Options
from tokenmill.startup.devices import backend_factory
from tokenmill.weights.source import open_source
from tokenmill.weights.tensor import to_floats

# Every expert's matrix is square, alone or fused, so that no shape gives a layout away.
TEXT = {
    "vocab_size": 40,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


def random_model(auto, kind, **settings):
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for weight in model.parameters():
        weight.data.normal_()
    return model.to(torch.bfloat16)


def edit_weights(folder, edit):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tensors = edit(tensors) or tensors
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")


def values(tensor):
    if len(tensor.shape) == 1:
        return tensor.floats()
    return np.vstack([to_floats(rows, tensor.dtype) for _, rows in tensor.slices()])


def shapes_of(weights):
    return {name: tuple(weight.shape) for name, weight in weights.items()}


def assert_serves(folder, expected):
    tensors = open_source(str(folder)).tensors(shapes_of(expected))
    for name, weight in expected.items():
        assert np.array_equal(values(tensors[name]), weight.float().numpy()), name
    return tensors


def one_by_one(weights, oss=False):
    """transformers' weights, with each expert's matrices as its `forward` applies them."""
    parted = {}
    for name, weight in weights.items():
        experts, _, part = name.rpartition(".")
        if not experts.endswith(".experts"):
            parted[name] = weight.flatten(1) if weight.ndim > 2 else weight
            continue
        for index, one in enumerate(weight):
            one = one.t() if oss else one
            if part.startswith("down"):
                roles = {"down": one}
            else:
                gate, up = (one[::2], one[1::2]) if oss else one.chunk(2)
                roles = {"gate": gate, "up": up}
            end = "bias" if part.endswith("bias") else "weight"
            parted |= {f"{experts}.{index}.{role}_proj.{end}": w for role, w in roles.items()}
    return parted


def assert_held_on_torch(model, plain, slack):
    """The torch backend holds what it planned, which is within `slack` of the native backend's
    bytes. Unless the inputs have an order of their own, it gives the bits of the `plain` model."""
    graph, source = read_graph(str(model)), open_source(str(model))
    tensors, codings = source.tensors(shapes := graph.tensor_shapes()), source.codings(shapes)
    weights = DeviceWeights(graph, tensors, 16, 1, torch.bfloat16, torch.device("cpu"))
    layers = [*weights.of.values()]
    layers += [w for one in layers if isinstance(one, ExpertsWeights) for w in (one.up, one.down)]
    parts = [part for one in layers if isinstance(one, Weight) for part in one.parts]
    held = {t for p in [*parts, *weights.tables.values()] for t in (p.values, p.order)} - {None}
    own, native = (
        backend_factory(Options("", backend=name), graph, codings).weight_bytes
        for name in ("torch", "native")
    )
    size = sum(tensor.untyped_storage().nbytes() for tensor in held)
    assert size == own <= slack * native, (size, own, native)
    on_torch = functools.partial(LLM, backend="torch", speculative="off")
    got, expected = (logprobs(one, on_torch, count=6) for one in (model, plain))
    if any(coding.ordered for coding in codings.values()):
        assert abs(got - expected).max() < 0.02 * expected.std()
    else:
        assert np.array_equal(got, expected)
