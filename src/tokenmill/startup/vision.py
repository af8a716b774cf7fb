"""Loads a model's image encoder, and the settings of its media processor."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import EncoderBatch, Rows, Span
from tokenmill.engine.batching import TILE_CACHE_BYTES, EncoderCache
from tokenmill.errors import SetupError
from tokenmill.models.config import Config
from tokenmill.models.vision import Vision
from tokenmill.multimodal import PROCESSORS, ProcessorSpec
from tokenmill.options import Options
from tokenmill.startup.placement import EncoderPlacement
from tokenmill.weights.source import Source
from tokenmill.weights.tensor import Tensors

_SETTINGS = "preprocessor_config.json"


class VisionEncoder:
    """Plans a model's image encoder from its config. No weights are read until `open`."""

    def __init__(self, options: Options, source: Source, vision: Vision) -> None:
        if (values := source.settings(_SETTINGS)) is None:
            raise SetupError(f"the model reads images, but has no {_SETTINGS}; get it")
        family, config = source.config()["model_type"], Config({_SETTINGS: values}).part(_SETTINGS)
        self._vision, self._processor = vision, PROCESSORS[family].from_config(config, vision)
        self.processor_spec = ProcessorSpec(family, vars(self._processor))
        parts = (vision.tower, vision.tile_side**2), (vision.connector, vision.tile_tokens)
        self._places = [EncoderPlacement(options, Graph(part), rows, rows) for part, rows in parts]
        self.bytes = sum(place.bytes for place in self._places) + TILE_CACHE_BYTES
        self.shapes = {k: v for p in self._places for k, v in p.graph.tensor_shapes().items()}

    def open(self, tensors: Tensors) -> EncoderCache:
        vision, processor = self._vision, self._processor
        tower, connector = (place.open(tensors) for place in self._places)
        patches, tokens = ([Span(0, p.rows, list(range(p.blocks)))] for p in self._places)

        def encode(tile: NDArray[np.uint8]) -> Rows:
            features = vision.tower_input(processor.normalise(tile))
            states = tower.encode(EncoderBatch(patches, features=features))
            features = vision.connector_input(states)
            return connector.encode(EncoderBatch(tokens, features=features)).copy()

        return EncoderCache(encode, vision.tile_tokens)
