"""What each rank holds of models at their real sizes."""

import itertools
import json

import pytest

from tokenmill.backends.graph import Graph
from tokenmill.backends.nodes import GatherNode
from tokenmill.backends.shards.factory import rank_graph
from tokenmill.backends.shards.ranks import Rank
from tokenmill.bench.runner import SHAPES
from tokenmill.errors import SetupError
from tokenmill.models import build_model
from tokenmill.models.config import Config
from tokenmill.options import Options
from tokenmill.startup.devices import backend_factory

# DeepSeek-V2-Lite's widths, with V3's routing.
LATENT = {
    "model_type": "deepseek_v3",
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "first_k_dense_replace": 1,
    "q_lora_rank": None,
}


def graph_of(shape, **changes):
    values = (
        LATENT if shape == "latent" else json.loads((SHAPES[shape] / "config.json").read_text())
    )
    return Graph(build_model(Config(values | changes)))


@pytest.mark.parametrize("shape", ["llama-3.1-8b", "qwen3-30b-a3b-quarter", "latent", "qwen3.5-4b"])
@pytest.mark.parametrize(("shards", "stages"), [(2, 1), (3, 1), (4, 1), (1, 2)])
def test_each_rank_has_about_its_share(shape, shards, stages):
    graph, ranks = graph_of(shape), shards * stages
    places = itertools.product(range(shards), [shards], range(stages), [stages])
    parts = [rank_graph(graph, Rank(*place), None) for place in places]
    most_weights = 1.16 if stages > 1 else 1.04  # Both ends hold a tied embedding.
    most_cache = 1.5 if shards == 3 else 1.04  # Three shards cannot share four KV heads evenly.
    if shape == "latent" and shards > 1:
        most_cache = shards  # All heads read the same latent.
    for backend in "native", "torch":
        options = Options(model="", backend=backend, device="cpu")
        whole, *each = (backend_factory(options, one, {}) for one in (graph, *parts))
        assert max(one.weight_bytes for one in each) <= most_weights * whole.weight_bytes / ranks
        cache = max(sum(one.block_bytes) for one in each)
        assert cache <= most_cache * sum(whole.block_bytes) / ranks


def test_a_dense_layer_takes_four_gathers():
    """After attention, its projection, the MLP's first half and its second. Then the logits."""
    nodes = rank_graph(graph_of("llama-3.1-8b"), Rank(1, 4), None).nodes
    assert sum(isinstance(node, GatherNode) for node in nodes) == 4 * 32 + 1


def test_more_stages_than_layers_are_refused():
    with pytest.raises(SetupError, match="at most 2 stages"):
        rank_graph(graph_of("llama-3.1-8b", num_hidden_layers=2), Rank(stages=3), None)
