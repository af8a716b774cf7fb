"""A GGUF file's MTP layer has the tensors of the checkpoint's own, and drafts."""

import numpy as np
import pytest
from support import ids, run, save_tiny
from support.draft_heads import save_mtp
from support.gguf_cases import FAMILIES
from support.gguf_converter import convert, converter_folder, publish
from support.gguf_files import save_gguf

from tokenmill import LLM
from tokenmill.bench.runner import read_graph
from tokenmill.models.config import Config
from tokenmill.models.draft_heads.mtp import mtp_head
from tokenmill.weights.source import open_source
from tokenmill.weights.tensor import all_floats

pytestmark = pytest.mark.usefixtures("cheap_drafts")
CONVERTED = [
    *("qwen3_5", "qwen3_5_moe", "qwen4_moe, n-grams", "deepseek_v32", "glm4_moe, QK norms"),
    *("glm4_moe_lite", "glm_moe_dsa, a shared indexer", "glm5_next", "nemotron_h, latent experts"),
]


def with_mtp(root, name):
    return save_mtp(root / "mtp", save_tiny(root / "plain", **FAMILIES[name]), FAMILIES[name])


def head_weights(model):
    source, target = open_source(str(model)), read_graph(str(model))
    shapes = mtp_head(Config(source.config()), target).graph.owned.tensor_shapes()
    weights = {
        n: all_floats(t) for n, t in source.head_tensors("mtp", shapes, target.layers).items()
    }
    if "model.e_proj.weight" in weights:
        halves = [weights.pop(f"model.{x}_proj.weight") for x in "eh"]
        weights["model.eh_proj.weight"] = np.hstack(halves)
    return weights


def assert_same_head(file, folder):
    ours, theirs = head_weights(file), head_weights(folder)
    assert ours.keys() == theirs.keys() > {"model.enorm.weight"}
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6, err_msg=name)
    params = {"temperature": 4, "seed": 0, "max_tokens": 20, "ignore_eos": True}
    drafted, plain = (run(LLM(file, speculative=x), ids(30), **params) for x in ("auto", "off"))
    assert drafted.outputs == plain.outputs
    assert drafted.metrics.accepted_tokens > 4


def test_the_block_after_the_last_drafts(tmp_path):
    folder, file = with_mtp(tmp_path, "glm4_moe, QK norms"), tmp_path / "model.gguf"
    save_gguf(folder, file, values={"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1})
    assert_same_head(file, folder)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    converter_folder()
    folders = {name: with_mtp(tmp_path_factory.mktemp("converted"), name) for name in CONVERTED}
    copies = {name: publish(one, one.with_suffix(".copy")) for name, one in folders.items()}
    convert(copies.values(), mtp=True)
    return {name: (copies[name] / "model.gguf", folders[name]) for name in CONVERTED}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVERTED)
def test_an_mtp_layer_from_the_real_converter(name, converted):
    assert_same_head(*converted[name])
