"""From a model's image encoder and its preprocessor's settings to what reads a request's images."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import EncoderBatch, Rows, Span
from tokenmill.engine.batching import TILE_CACHE_BYTES, EncoderCache
from tokenmill.errors import SetupError
from tokenmill.models.config import Config, unsupported
from tokenmill.models.vision import Vision
from tokenmill.multimodal.idefics3 import MAX_GRID, Tiling
from tokenmill.options import Options
from tokenmill.startup.encoders import EncoderPlace
from tokenmill.weights.source import Source
from tokenmill.weights.tensor import Tensors

_SETTINGS = "preprocessor_config.json"


class VisionEncoder:
    """Making one needs no weights."""

    def __init__(self, options: Options, source: Source, vision: Vision) -> None:
        self._vision, self._tiling = vision, _read_tiling(source, vision)
        self.sight = {"token": vision.token, "tile_tokens": vision.tile_tokens} | vars(self._tiling)
        parts = (vision.tower, vision.tile_side**2), (vision.connector, vision.tile_tokens)
        self._places = [EncoderPlace(options, Graph(part), rows, rows) for part, rows in parts]
        self.bytes = sum(place.bytes for place in self._places) + TILE_CACHE_BYTES
        self.shapes = {k: v for p in self._places for k, v in p.graph.tensor_shapes().items()}

    def open(self, tensors: Tensors) -> EncoderCache:
        vision, tiling = self._vision, self._tiling
        tower, connector = (place.open(tensors) for place in self._places)
        patches, tokens = ([Span(0, p.rows, list(range(p.blocks)))] for p in self._places)

        def encode(tile: NDArray[np.uint8]) -> Rows:
            states = tower.encode(
                EncoderBatch(patches, features=vision.tower_input(tiling.values(tile)))
            )
            return connector.encode(
                EncoderBatch(tokens, features=vision.connector_input(states))
            ).copy()

        return EncoderCache(encode, vision.tile_tokens)


def _read_tiling(source: Source, vision: Vision) -> Tiling:
    if (values := source.settings(_SETTINGS)) is None:
        raise SetupError(f"the model reads images, but has no {_SETTINGS}; get it")
    settings, side = (
        Config({_SETTINGS: values}).part(_SETTINGS),
        vision.tile_side * vision.patch_side,
    )
    for step in "do_resize", "do_rescale", "do_normalize":
        settings.require(step, True)
    settings.part("max_image_size").require("longest_edge", side)
    try:
        mean, deviation = (
            np.broadcast_to(np.array(settings.get(name, 0.5), float), 3)
            for name in ("image_mean", "image_std")
        )
    except (TypeError, ValueError) as error:
        raise unsupported("an image_mean or image_std that is not three numbers") from error
    return Tiling(
        side=side,
        longest=settings.part("size").size("longest_edge", 4 * side, most=MAX_GRID * side),
        splits=bool(settings.get("do_image_splitting", True)),
        resample=settings.size("resample", 1, least=0, most=5),
        gain=tuple(map(float, settings.number("rescale_factor", 1 / 255) / deviation)),
        shift=tuple(map(float, -mean / deviation)),
    )
