"""Gemma 4's assistant: a narrow Gemma 4 that has no KV of its own, and attends to the target's.

The smaller ones come with clusters of tokens, by which to skip most logits. We compute them all.
"""

from dataclasses import dataclass, replace

from tokenmill.backends.graph import Graph
from tokenmill.backends.layers import Matrix, Norm
from tokenmill.backends.nodes import EmbedNode, MixerNode
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value, join
from tokenmill.errors import SetupError
from tokenmill.models.config import Config
from tokenmill.models.decoder import Branch, SelfAttention, Sublayer
from tokenmill.models.draft_heads.head import DraftHead, final_state, head_graph, require_equal
from tokenmill.models.gemma4 import NormedAttention, gemma4, gemma4_unified
from tokenmill.models.rows import Rotation, normed

ASSISTANTS = {"gemma4_assistant": gemma4, "gemma4_unified_assistant": gemma4_unified}


@dataclass(frozen=True)
class PreProjection:
    matrix: Matrix

    def forward(self, ops: Ops, stream: Value) -> Value:
        return ops.linear(join(stream, ops.features(stream.width)), self.matrix)


@dataclass(frozen=True)
class PostProjection:
    """A `Sublayer` that works out the next row's hidden state, and leaves the stream as it is."""

    norm: Norm
    matrix: Matrix

    def forward(self, ops: Ops, stream: Value) -> Value:
        ops.linear(ops.norm(stream, self.norm), self.matrix)
        return stream


@dataclass(frozen=True)
class CrossAttention:
    """Its row stands at the last cached position, and its query has the position after that."""

    plain: SelfAttention
    source: MixerNode

    def forward(self, ops: Ops, x: Value, residual: Value | None) -> Value:
        op = self.plain.op
        assert op.rotary and op.query_norm
        query = normed(ops.linear(x, self.plain.inputs[0]), op.query_norm)
        query = Rotation(op.rotary, op.head_dim, lag=-1)(ops, query)
        op = replace(op, rotary=None, query_norm=None, key_norm=None)
        x = ops.shared_attention(op, query, self.source)
        return ops.linear(x, self.plain.output, residual=residual)


def gemma4_assistant(config: Config, target: Graph) -> DraftHead:
    text = config.part("text_config").with_defaults(hidden_size_per_layer_input=0)
    text.require("hidden_size_per_layer_input", 0)
    text.require("use_double_wide_mlp", False)
    architecture = config.choice("model_type", "", ASSISTANTS)
    model = architecture(text.with_values(num_kv_shared_layers=0))
    embed, (vocabulary, hidden) = target.nodes[0], (model.embedding.outputs, model.embedding.inputs)
    assert isinstance(embed, EmbedNode) and isinstance(model.norm, Norm)
    require_equal("hidden size", config.size("backbone_hidden_size", 1536), embed.width)
    require_equal("vocabulary", vocabulary, target.vocab_size)
    post = Matrix("post_projection", embed.width, hidden)
    sublayers = [
        PreProjection(Matrix("pre_projection", hidden, 2 * embed.width)),
        *(_crossed(sublayer, target) for sublayer in model.sublayers),
        PostProjection(model.norm, post),
    ]
    model = replace(
        model,
        embedding=embed.table,
        embedding_scale=embed.scale,
        sublayers=sublayers,
        head=Matrix("lm_head", vocabulary, hidden),
        logit_cap=None,
    )
    graph = head_graph(model, target, embedding=True, output=False)
    graph = graph.tapped(graph.readers(post.shapes()))
    return DraftHead("assistant", graph, [final_state(target)], target.vocab_size, model.context)


def _crossed(sublayer: Sublayer, target: Graph) -> Sublayer:
    """Attention reads the target's last cache of the same shape."""
    if not (isinstance(sublayer, Branch) and isinstance(sublayer.body, NormedAttention)):
        return sublayer
    plain = sublayer.body.plain
    if not (sources := [node for node in target.mixers if node.op.cache == plain.op.cache]):
        raise SetupError(
            f"the assistant reads {plain.op.kv_heads} KV heads of {plain.op.head_dim} with a "
            f"window of {plain.op.window}, which the model lacks; use this model's own assistant"
        )
    return replace(sublayer, body=CrossAttention(plain, sources[-1]))
