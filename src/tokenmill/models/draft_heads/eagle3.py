"""EAGLE-3: Llama's layers on three of the target's hidden states, with a smaller vocabulary.

A config is in the speculators project's format, or is a Llama's with more fields.
"""

import functools
from dataclasses import dataclass, replace

from tokenmill.backends.graph import Graph
from tokenmill.backends.layers import Matrix, Norm
from tokenmill.backends.nodes import EmbedNode, Node
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value, join
from tokenmill.errors import SetupError, range_problem
from tokenmill.models.config import Config
from tokenmill.models.decoder import Branch, SelfAttention
from tokenmill.models.draft_heads.head import DraftHead, final_state, head_graph, require_equal
from tokenmill.models.llama import llama
from tokenmill.models.qwen import qwen3
from tokenmill.models.rows import normed

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class FusedAttention:
    """The first `Sublayer`: attention on the embedding and the hidden state, side by side.

    A row has either the target's states or the head's own, and zeros for the other.
    """

    input_norm: Norm | None  # Of the target's states together,
    state_norms: tuple[Norm, ...]  # and of each.
    projection: Matrix
    norms: tuple[Norm, Norm]  # Of the embedding and the state.
    norms_residual: bool
    attention: SelfAttention

    def forward(self, ops: Ops, stream: Value) -> Value:
        widths = self.projection.inputs, self.projection.outputs
        targets, own = ops.features(sum(widths)).split(*widths)
        if self.input_norm:
            targets = normed(targets, self.input_norm)
        if self.state_norms:
            each = targets.split(*(norm.size for norm in self.state_norms))
            targets = functools.reduce(join, map(normed, each, self.state_norms))
        state = ops.linear(targets, self.projection, residual=own)
        normed_state = ops.computed(normed(state, self.norms[1]))
        x = join(normed(stream, self.norms[0]), normed_state)
        return self.attention.forward(ops, x, normed_state if self.norms_residual else state)


def is_eagle3(config: Config) -> bool:
    """Other kinds of speculator count too, so that they are refused by name."""
    names = " ".join(map(str, config.items("architectures")))
    fields = "speculators_model_type", "draft_vocab_size"
    return "eagle3" in names.lower() or any(config.get(field) for field in fields)


def eagle3(config: Config, target: Graph) -> DraftHead:
    config.require("speculators_model_type", "eagle3")
    config = Config(config.values | config.part("eagle_config").values | _layers(config))
    config.require("use_aux_hidden_state", True)
    config.require("parallel_drafting", False)
    model = config.choice("model_type", "llama", {"llama": llama, "qwen3": qwen3})(config)
    embed, hidden, taps = target.nodes[0], model.embedding.inputs, _taps(config, target)
    assert isinstance(embed, EmbedNode)
    require_equal("vocabulary", model.embedding.outputs, target.vocab_size)
    for tap in taps:
        require_equal("hidden size", config.size("target_hidden_size", hidden), tap.width)

    first, *rest = model.sublayers
    assert isinstance(first, Branch)
    is_own = hidden != embed.width or bool(config.get("embed_requires_grad"))
    vocabulary = config.size("draft_vocab_size", target.vocab_size, most=target.vocab_size)
    model = replace(
        model,
        embedding=model.embedding if is_own else embed.table,
        sublayers=[_fused(config, first, [tap.width for tap in taps]), *rest],
        head=Matrix("lm_head", vocabulary, hidden),
    )
    graph = head_graph(model, target, embedding=not is_own, output=False)
    own = final_state(graph) if config.get("norm_output") else graph.stream_before(r"model\.norm")
    return DraftHead("eagle3", graph.tapped([own]), taps, target.vocab_size, model.context)


def _layers(config: Config) -> dict[str, object]:
    """The layers' settings, in the speculators project's format."""
    if not (layers := config.part("transformer_layer_config").values):
        return {}
    normed_residual = config.get("norm_before_residual", True)
    return {"model_type": "llama", "norm_before_residual": normed_residual} | layers


def _taps(config: Config, target: Graph) -> list[Node]:
    """The inputs of some layers. Those that `eagle_config` lists are outputs."""
    count, ids = target.layers, config.items(_LAYER_IDS)
    shift = int(_LAYER_IDS in config.part("eagle_config").values) if ids else 0
    ids = ids or [2, count // 2, count - 3]
    if any(range_problem("", one, -shift, count - shift) for one in ids):
        raise SetupError(
            f"the draft head reads the layers {ids}, but the model has {count}; "
            "use a head that was trained for this model"
        )
    return [target.layer_input(one + shift) for one in ids]


def _fused(config: Config, plain: Branch, widths: list[int]) -> FusedAttention:
    norm, attention = plain.norm, plain.body
    assert norm and isinstance(attention, SelfAttention)
    inputs = tuple(replace(matrix, inputs=2 * matrix.inputs) for matrix in attention.inputs)
    together = replace(norm, name="model.input_norm", size=sum(widths))
    each = (replace(norm, name=f"model.fc_norm.{i}", size=size) for i, size in enumerate(widths))
    return FusedAttention(
        together if config.get("norm_before_fc") else None,
        tuple(each) if config.get("fc_norm") else (),
        Matrix("model.fc", norm.size, sum(widths)),
        (norm, replace(norm, name="model.layers.0.hidden_norm")),
        bool(config.get("norm_before_residual")),
        replace(attention, inputs=inputs),
    )
