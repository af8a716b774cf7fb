"""Multi-token prediction (MTP): one more layer of the target's own kind, in its checkpoint.

So the target's architecture builds it, as a model of one layer. Where a checkpoint has several,
the first drafts every token.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.backends.graph import Graph
from tokenmill.backends.layers import Matrix, Norm
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value, join
from tokenmill.models import build_model
from tokenmill.models.config import Config
from tokenmill.models.decoder import Branch, Decoder, Streams
from tokenmill.models.draft_heads.head import DraftHead, final_state, head_graph
from tokenmill.models.hyper_connections import HyperConnection
from tokenmill.models.parts import FULL, SLIDING
from tokenmill.models.qwen4 import GatedStreams
from tokenmill.models.rows import normed

# A layer with attention, with any experts and any indexer, and with no n-grams.
_ONE_LAYER: dict[str, Any] = {
    "num_hidden_layers": 1,
    "layer_types": [FULL],
    "first_k_dense_replace": 0,
    **dict.fromkeys(("mlp_layer_types", "mlp_only_layers", "ple_layer_ids")),
    **dict.fromkeys(("indexer_types", "index_topk_pattern", "compress_ratios")),
}
# For the model types that start so.
_SETTINGS = {
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen4", "deepseek_v3"), _ONE_LAYER),
    **dict.fromkeys(("glm4_moe", "glm4v_moe", "glm_moe_dsa", "glm5_next"), _ONE_LAYER),
    "deepseek_v4": _ONE_LAYER | {"layer_types": [SLIDING], "num_hash_layers": 0},
    "nemotron_h": {"layers_block_type": [FULL, "moe"]},
}
_STREAM_MIXERS = r"model\.(hyper_connection_mixer|hc_head)"


@dataclass(frozen=True)
class Fusion:
    """A `Sublayer` that projects the embedding and each stream of the hidden state into one."""

    streams: int
    norms: tuple[Norm, Norm]  # Of the embedding and the state.
    projections: tuple[Matrix, ...]  # One for each of them, or one for both side by side.

    def forward(self, ops: Ops, stream: Value) -> Value:
        hidden, embedding = stream.width, normed(stream, self.norms[0])
        state = normed(ops.features(self.streams * hidden), self.norms[1], hidden)
        states = state.split(*[hidden] * self.streams)
        if len(self.projections) == 1:
            fused = [ops.linear(join(embedding, one), *self.projections) for one in states]
        else:
            embedding = ops.linear(embedding, self.projections[0])
            fused = [ops.linear(one, self.projections[1], residual=embedding) for one in states]
        return ops.computed(functools.reduce(join, fused))


def mtp_head(config: Config, target: Graph) -> DraftHead | None:
    """None for an architecture that has none. Only its files tell whether a checkpoint has one."""
    if not (model := _one_layer(config)):
        return None
    sublayers, streams = list(model.sublayers), 1
    if str(config.get("model_type")).startswith("glm5_next"):  # This layer has a single stream.
        sublayers = [
            Branch(*s.body) for s in sublayers if isinstance(s, HyperConnection) and s.body
        ]
    elif isinstance(sublayers[0], Streams):
        streams, sublayers = sublayers[0].count, sublayers[1:]
    is_joined = streams == 1 or bool(config.get("mtp_joined_projection"))  # As GGUF files have it.
    model = replace(model, sublayers=[_fusion(model, streams, is_joined), *sublayers])
    graph = head_graph(model, target, embedding=True, output=True)
    own, targets = (
        one.stream_before(_STREAM_MIXERS) if streams > 1 else final_state(one)
        for one in (graph, target)
    )
    return DraftHead("mtp", graph.tapped([own]), [targets], target.vocab_size, model.context)


def _one_layer(config: Config) -> Decoder | None:
    kind, text = str(config.get("model_type")), config.part("text_config").values
    if not (settings := next((s for start, s in _SETTINGS.items() if kind.startswith(start)), {})):
        return None
    changes = {"text_config": text | settings} if text else settings
    return build_model(config.with_values(**changes))


def _fusion(model: Decoder, streams: int, is_joined: bool) -> Fusion:
    """Its norms are of the same kind and size as the model's last."""
    last, hidden = model.sublayers[-1], model.embedding.inputs
    norm = last.norm if isinstance(last, GatedStreams) else model.norm
    assert isinstance(norm, Norm)
    norms = replace(norm, name="model.enorm", size=hidden), replace(norm, name="model.hnorm")
    if is_joined:
        return Fusion(streams, norms, (Matrix("model.eh_proj", hidden, 2 * hidden),))
    return Fusion(streams, norms, tuple(Matrix(f"model.{x}_proj", hidden, hidden) for x in "eh"))
