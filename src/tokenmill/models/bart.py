"""BART: learned positions, and a layer norm after each addition to the residual stream."""

import math

from tokenmill.backends.layers import Matrix, Norm
from tokenmill.models.config import Config
from tokenmill.models.decoder import Branch, Layer, Sublayer
from tokenmill.models.encoder_decoder import (
    EncoderDecoder,
    Half,
    Normalise,
    Positions,
    SourceEncoder,
    readers,
)

_FIRST_POSITION = 2


def bart(config: Config) -> EncoderDecoder:
    config.require("tie_word_embeddings", True)
    encoder, decoder = Half(config, "encoder"), Half(config, "decoder")
    context = config.size("max_position_embeddings", 1024, most=2**15)
    table = Matrix("model.shared", config.size("vocab_size"), decoder.hidden)
    scale = math.sqrt(decoder.hidden) if config.get("scale_embedding") else 1.0

    def sublayers(half: Half, layers: list[tuple[Norm, Layer]]) -> list[Sublayer]:
        positions = half.table("embed_positions", _FIRST_POSITION + context)
        found: list[Sublayer] = [Positions(positions, _FIRST_POSITION)]
        found.append(Normalise(half.norm("layernorm_embedding")))
        for norm, layer in layers:
            found += Branch(None, layer), Normalise(norm)
        return found

    layers = decoder.layers(context)
    source = SourceEncoder(table, sublayers(encoder, encoder.layers()), readers(layers), scale)
    return EncoderDecoder(
        table,
        sublayers(decoder, layers),
        None,
        table,
        context,
        embedding_scale=scale,
        encoder=source,
    )
