"""Loads a model's towers, and the settings of its media processor."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import BLOCK_SIZE, EncoderBatch, Rows, Span
from tokenmill.engine.batching import EncoderCache
from tokenmill.errors import SetupError
from tokenmill.host import ceil_div
from tokenmill.models.config import Config
from tokenmill.models.tower import Encoding, Tower
from tokenmill.multimodal import DECODED_CACHE_BYTES, ProcessorSpec, processor_class
from tokenmill.multimodal.processor import ProcessorConfigs
from tokenmill.options import Options
from tokenmill.startup.placement import EncoderPlacement
from tokenmill.text.content_parts import MediaKind
from tokenmill.weights.edits import HeldTensor
from tokenmill.weights.source import ModelSource
from tokenmill.weights.tensor import Tensors, all_floats

_ENCODED_CACHE_BYTES = 64 << 20
# The cache also holds so many of the largest pieces, or prompts that take turns in chunks would
# have theirs encoded again for each chunk.
_PIECES_IN_USE = 2


class TowerPlan:
    """Plans a tower for pieces of up to `most_tokens`."""

    def __init__(self, options: Options, tower: Tower, most_tokens: int) -> None:
        self._tower, self._places, self.shapes = tower, {}, dict(tower.tables)
        self.piece_bytes = 4 * most_tokens * tower.width
        self.bytes = 4 * sum(map(math.prod, tower.tables.values()))
        self._derived = {k: v for stage in tower.stages.values() for k, v in stage.derived.items()}
        for name, stage in tower.stages.items():
            rows = most_tokens * stage.rows_per_token
            self._places[name] = place = EncoderPlacement(options, Graph(stage.model), rows, rows)
            self.shapes |= place.graph.tensor_shapes()
            self.bytes += place.bytes
        for name, derived in self._derived.items():
            del self.shapes[name]
            self.shapes[derived.source] = derived.shape

    def open(self, tensors: Tensors) -> Callable[[Rows], Encoding]:
        tensors = dict(tensors)
        for name, (source, _, compute) in self._derived.items():
            values = compute(all_floats(tensors[source]))
            tensors[name] = HeldTensor(np.ascontiguousarray(values, np.float32))
        encoders = {name: place.open(tensors) for name, place in self._places.items()}
        tables = {name: all_floats(tensors[name]) for name in self._tower.tables}

        def run(
            stage: str, features: Rows, coordinates: Sequence[tuple[int, int, int]] = ()
        ) -> Encoding:
            blocks = list(range(ceil_div(len(features), BLOCK_SIZE)))
            span = Span(0, len(features), blocks, coordinates=coordinates)
            batch = EncoderBatch([span], features=features)
            return (yield from encoders[stage].encode_in_pieces(batch)).copy()

        return lambda inputs: self._tower.encode(inputs, run, tables)


class MediaPlan:
    """Plans a model's towers from its config. No weights are read until `open`.

    It raises `SetupError` if the model can read no media at all.
    """

    def __init__(
        self, options: Options, source: ModelSource, towers: Mapping[MediaKind, Tower]
    ) -> None:
        family = source.config()["model_type"]
        bounds = options.media_bounds()
        if not (towers := {kind: one for kind, one in towers.items() if bounds.get(kind) != 0}):
            raise SetupError("--max-image-tokens and --max-video-tokens leave it no media")
        configs = _read_configs(source, bounds)
        self._processor = processor = processor_class(family).from_configs(configs)
        self._plans: dict[TowerPlan, list[MediaKind]] = {}
        self.unread: list[str] = []  # Why it lacks a tower that its config has.
        for tower in dict.fromkeys(towers.values()):
            if not (kinds := [kind for kind in processor.modalities if towers.get(kind) is tower]):
                continue
            try:
                most_tokens = max(processor.modalities[kind].most_tokens for kind in kinds)
                plan = TowerPlan(options, tower, most_tokens)
                if options.load_format != "dummy":
                    source.check_part(plan.shapes)
                self._plans[plan] = kinds
            except SetupError as error:
                self.unread.append(f"no {' or '.join(kinds)}: {error}")
        if not (plans := self._plans):
            raise SetupError("; ".join(self.unread) or "its config has no encoder")
        readable = tuple(kind for kinds in plans.values() for kind in kinds)
        self.processor_spec = ProcessorSpec(family, vars(processor), readable)
        modalities = [processor.modalities[kind] for kind in readable]
        self.longest_run = max((one.most_tokens for one in modalities if one.both_ways), default=0)
        self.shapes = {name: shape for plan in plans for name, shape in plan.shapes.items()}
        largest_piece = max(plan.piece_bytes for plan in plans)
        self._cache_bytes = _ENCODED_CACHE_BYTES + _PIECES_IN_USE * largest_piece
        self.bytes = sum(plan.bytes for plan in plans) + self._cache_bytes + DECODED_CACHE_BYTES

    def open(self, tensors: Tensors) -> EncoderCache:
        encoders, processor = dict[MediaKind, Callable[[Rows], Encoding]](), self._processor
        for plan, kinds in self._plans.items():
            encoders |= dict.fromkeys(kinds, plan.open(tensors))

        def encode(kind: MediaKind, inputs: NDArray[Any]) -> Encoding:
            return encoders[kind](processor.normalise(kind, inputs))

        return EncoderCache(encode, self._cache_bytes)


def _read_configs(source: ModelSource, most_tokens: Mapping[str, int]) -> ProcessorConfigs:
    """Since version 5, transformers saves them all in processor_config.json."""

    def read(name: str) -> Config:
        return Config.of(name, source.settings(name))

    whole, shared = read("processor_config.json"), read("preprocessor_config.json")
    own_files = {
        "image_processor": shared.values,
        "video_processor": read("video_preprocessor_config.json").values or shared.values,
        "feature_extractor": shared.values,
    }
    parts = [Config(whole.part(name).values or own) for name, own in own_files.items()]
    if not any(part.values for part in parts):
        raise SetupError("it has no preprocessor_config.json, nor those settings elsewhere")
    image, video, audio = parts
    return ProcessorConfigs(Config(source.config()), whole, image, video, audio, most_tokens)
