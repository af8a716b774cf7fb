"""A decoder's parts, under the names and settings that Llama and its relatives share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from tokenmill.backends.layers import Attention, Expert, Experts, Gate, Matrix, Norm
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Branch, Decoder, Layer, Mlp, SelfAttention, Sublayer
from tokenmill.models.rope import ORIGINAL, read_rope, with_axes

T = TypeVar("T")
FULL, SLIDING = "full_attention", "sliding_attention"
LINEAR, INDEXED = "linear_attention", "indexed_attention"
PARTIAL = "partial_rotary_factor"
EXPERT_SIZE = "moe_intermediate_size"  # In a config that has one apart from the dense MLPs'.
NUMBERED = "w1", "w3", "w2"  # Mixtral's names for an expert's gate, up and down.
_GATES: Mapping[str, Gate] = {
    **dict.fromkeys(("silu", "swish"), "swiglu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "geglu"),
}
# Found in the configs of relatives that keep one of our model types. Each is off if it is null, or
# has the value given here.
_OTHER_FEATURES = {
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": 0,
    "clip_qkv": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": 0,
    "logits_scaling": 1,
    "residual_multiplier": 1,
}


@dataclass
class Parts:
    """Builds a decoder's layers from its config, and refuses the features that it would ignore."""

    config: Config
    prefix: str = "model"
    norm_offset: float = 0.0
    honours: Collection[str] = ()  # Of the other features, and a partial rotary.

    def __post_init__(self) -> None:
        config = self.config
        self.hidden, self.heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.layers = range(config.size("num_hidden_layers", most=1024))
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        self.head_dim = config.size("head_dim", self.hidden // self.heads, most=4096)
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise unsupported(
                f"{self.heads} heads on {self.kv_heads} KV heads with a head_dim of {self.head_dim}"
            )
        config.require("is_causal", True)
        config.require("use_bidirectional_attention", False)
        for name, off in _OTHER_FEATURES.items():
            if name not in self.honours:
                config.require(name, off)
        self.rotary, self.context = read_rope(config, self.head_dim)
        if config.get("rotary_sections"):  # No file has it. An architecture with images sets it.
            self.rotary = with_axes(self.rotary, config.items("rotary_sections"))
        if (chunks := config.part("dual_chunk_attention_config")).values:
            # Within its first chunk, dual chunk attention is plain attention.
            size = chunks.size("chunk_size")
            first = size - chunks.size("local_size", 0, least=0, most=size - 1)
            self.context = min(self.context, first, chunks.size(ORIGINAL, first))
        if 2 * len(self.rotary.frequencies) < self.head_dim and PARTIAL not in self.honours:
            raise unsupported(f"a {PARTIAL}")
        self.gate = config.choice("hidden_act", "silu", _GATES)
        self.limit: float | None = None

    def limit_gates(self, limit: float) -> None:
        """In the MLPs and experts that it builds from now on."""
        self.config.choice("hidden_act", "silu", dict.fromkeys(("silu", "swish")))
        self.gate, self.limit = "limited_swiglu", limit

    def name(self, layer: int, part: str) -> str:
        return f"{self.prefix}.layers.{layer}.{part}"

    def norm(self, name: str, size: int | None = None) -> Norm:
        epsilon = self.config.number("rms_norm_eps", 1e-6)
        return Norm(name, size or self.hidden, epsilon, offset=self.norm_offset)

    def norm_in(self, layer: int, part: str, size: int | None = None) -> Norm:
        return self.norm(self.name(layer, part), size)

    def kind(self, layer: int, name: str, meanings: Mapping[Any, T], otherwise: T) -> T:
        """What the layer's entry means in the config's list or string of that name, if any."""
        given = self.config.get(name)
        if not (kinds := list(given) if isinstance(given, str) else self.config.items(name)):
            return otherwise
        if len(kinds) <= layer:
            raise unsupported(f"{name} with fewer entries than layers")
        if kinds[layer] not in list(meanings):
            raise unsupported(f"{name} of {kinds[layer]!r}", map(str, meanings))
        return meanings[kinds[layer]]

    def is_of_kind(self, layer: int, kind: str, otherwise: bool) -> bool:
        """As `layer_types` says, if it is there. The other layers must have full attention."""
        return self.kind(layer, "layer_types", {FULL: False, kind: True}, otherwise)

    def window(self, layer: int, slides: bool = True) -> int | None:
        """One that holds the whole context is none."""
        if not self.is_of_kind(layer, SLIDING, slides):
            return None
        window = self.config.size("sliding_window", self.context)
        return window if window < self.context else None

    def attention(self, layer: int, **settings: Any) -> SelfAttention:
        return self.named_attention(self.name(layer, "self_attn"), **settings)

    def named_attention(
        self,
        name: str,
        *,
        bias: bool | None = None,
        output_bias: bool | None = None,
        qk_norm: bool = False,
        rotates: bool = True,
        window: int | None = None,
    ) -> SelfAttention:
        """By default it has biases if the config's `attention_bias` says so."""
        hidden, dim = self.hidden, self.head_dim
        bias = bool(self.config.get("attention_bias")) if bias is None else bias
        attention = Attention(
            self.heads,
            self.kv_heads,
            dim,
            self.rotary if rotates else None,
            self.norm(f"{name}.q_norm", dim) if qk_norm else None,
            self.norm(f"{name}.k_norm", dim) if qk_norm else None,
            window=window,
        )
        heads = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        inputs = tuple(Matrix(f"{name}.{x}_proj", n * dim, hidden, bias) for x, n in heads.items())
        bias = bias if output_bias is None else output_bias
        output = Matrix(f"{name}.o_proj", hidden, self.heads * dim, bias)
        return SelfAttention(inputs, attention, output)

    def mlp(self, layer: int, bias: bool = False) -> Mlp:
        return self.named_mlp(self.name(layer, "mlp"), bias=bias)

    def named_mlp(self, name: str, **settings: Any) -> Mlp:
        """The settings are those of `expert`."""
        inputs, down = self.expert(name, **settings)
        return Mlp(inputs, self.gate, down, limit=self.limit)

    def expert(
        self,
        name: str,
        *,
        size: str | int = "intermediate_size",
        bias: bool = False,
        names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
        width: int | None = None,
    ) -> Expert:
        """The matrices of an MLP, on rows of the hidden size unless they have another `width`."""
        inner = self.config.size(size) if isinstance(size, str) else size
        width = width or self.hidden
        inputs = tuple(Matrix(f"{name}.{part}", inner, width, bias) for part in names[:-1])
        return Expert(inputs, Matrix(f"{name}.{names[-1]}", width, inner, bias))

    def routed(
        self,
        name: str,
        router: str = "gate",
        weighting: Literal["all", "chosen", "given"] = "chosen",
        **settings: Any,
    ) -> tuple[Matrix, Experts]:
        """The router and the `experts` within a module. The settings are those of `expert`."""
        spelt = self.config.get("num_experts", self.config.get("n_routed_experts"))
        count = self.config.size("num_local_experts", spelt, most=1024)
        chosen = self.config.size("num_experts_per_tok", most=min(count, 32))
        each = tuple(self.expert(f"{name}.experts.{index}", **settings) for index in range(count))
        experts = Experts(each, chosen, weighting, self.gate, self.limit)
        return Matrix(f"{name}.{router}", count, self.hidden), experts

    def decoder(self, mixer: Callable[[int], Layer], mlp: Callable[[int], Layer]) -> Decoder:
        branches = [
            Branch(self.norm_in(layer, norm), body(layer))
            for layer in self.layers
            for norm, body in (("input_layernorm", mixer), ("post_attention_layernorm", mlp))
        ]
        return self.around(branches)

    def around(self, sublayers: Sequence[Sublayer]) -> Decoder:
        """The embedding before the sublayers, and the norm and the head after them."""
        table = Matrix(f"{self.prefix}.embed_tokens", self.config.size("vocab_size"), self.hidden)
        tied = self.config.get("tie_word_embeddings")
        head = table if tied else Matrix("lm_head", table.outputs, self.hidden)
        return Decoder(table, sublayers, self.norm(f"{self.prefix}.norm"), head, self.context)
