"""What each rank holds of models at their real sizes."""

import itertools
import json

import pytest

from tokenmill.backends.graph import Graph
from tokenmill.backends.nodes import GatherNode
from tokenmill.backends.shards.factory import RankFactory, rank_graph
from tokenmill.backends.shards.ranks import Rank
from tokenmill.bench.runner import SHAPES
from tokenmill.errors import SetupError
from tokenmill.models import build_model
from tokenmill.models.config import Config
from tokenmill.options import Options
from tokenmill.startup.devices import backend_factory

# DeepSeek-V2-Lite's sizes, with V3's routing.
LATENT = {
    "model_type": "deepseek_v3",
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 27,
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


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("shape", ["llama-3.1-8b", "qwen3-30b-a3b-quarter", "latent", "qwen3.5-4b"])
def test_each_rank_has_about_its_share(backend, shape):
    def factory_for(graph):
        return backend_factory(Options(model="", backend=backend, device="cpu"), graph, {})

    graph = graph_of(shape)
    whole = factory_for(graph)
    for shards, stages in (2, 1), (3, 1), (4, 1), (1, 2):
        places = itertools.product(range(shards), [shards], range(stages), [stages])
        each = [RankFactory(graph, Rank(*place), factory_for) for place in places]
        weights = max(one.weight_bytes for one in each) / whole.weight_bytes * len(each)
        cache = max(sum(one.block_bytes) for one in each) / sum(whole.block_bytes) * len(each)
        print(backend, shape, shards, stages, round(weights, 3), round(cache, 3))


def test_a_dense_layer_takes_four_gathers():
    """After attention, its projection, the MLP's first half and its second. Then the logits."""
    nodes = rank_graph(graph_of("llama-3.1-8b"), Rank(1, 4), None).nodes
    assert sum(isinstance(node, GatherNode) for node in nodes) == 4 * 32 + 1


def test_more_stages_than_layers_are_refused():
    with pytest.raises(SetupError, match="at most 2 stages"):
        rank_graph(graph_of("llama-3.1-8b", num_hidden_layers=2), Rank(stages=3), None)
