"""Idefics3, the architecture of SmolVLM: a Llama that reads images."""

from dataclasses import dataclass, replace

from tokenmill.backends.layers import Matrix, Norm
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.block import encoder_layers, layer_norm
from tokenmill.models.config import Config, unsupported
from tokenmill.models.decoder import Decoder, Layer
from tokenmill.models.llama import llama
from tokenmill.models.vision import Vision

_TOWER = "model.vision_model"
_PARTS = (
    *("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj"),
    *("layer_norm1", "mlp.fc1", "mlp.fc2", "layer_norm2"),
)
_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


@dataclass(frozen=True)
class Tower:
    """SigLIP: from a square tile's patches, row by row, to their states."""

    patches: Matrix
    positions: Matrix
    layers: list[tuple[Layer, Norm]]
    norm: Norm

    def forward(self, ops: Ops) -> Value:
        x = ops.linear(ops.features(self.patches.inputs), self.patches)
        x = ops.embed(self.positions, "position", residual=x)
        for layer, norm in self.layers:
            x = layer.forward(ops, ops.norm(x, norm), x)
        return ops.norm(x, self.norm)


@dataclass(frozen=True)
class Connector:
    projection: Matrix

    def forward(self, ops: Ops) -> Value:
        return ops.linear(ops.features(self.projection.inputs), self.projection)


def idefics3(config: Config) -> Decoder:
    text = config.part("text_config").with_defaults(num_attention_heads=32)
    text.require("model_type", "llama")
    text = Config(text.values | {"tie_word_embeddings": config.get("tie_word_embeddings")})
    model = llama(text, "model.text_model")

    eye = config.part("vision_config").with_defaults(**_VISION_DEFAULTS)
    eye.require("num_channels", 3)
    hidden, patch = eye.size("hidden_size"), eye.size("patch_size")
    pixels, token_side = eye.size("image_size", most=2048), config.size("scale_factor", 2)
    if pixels % (patch * token_side):
        raise unsupported(f"an image_size of {pixels} in {token_side} patches of {patch}")
    tower = Tower(
        patches=Matrix(f"{_TOWER}.embeddings.patch_embedding", hidden, 3 * patch**2, bias=True),
        positions=Matrix(f"{_TOWER}.embeddings.position_embedding", (pixels // patch) ** 2, hidden),
        layers=encoder_layers(eye, f"{_TOWER}.encoder.layers", _PARTS),
        norm=layer_norm(eye, f"{_TOWER}.post_layernorm"),
    )
    sizes = model.embedding.inputs, hidden * token_side**2
    connector = Connector(Matrix("model.connector.modality_projection.proj", *sizes))
    token = config.size("image_token_id", 128_257, most=model.embedding.outputs - 1)
    vision = Vision(tower, connector, patch, pixels // patch, token_side, token)
    return replace(model, vision=vision)
