"""The unified Gemma 4 has no encoders. It embeds squares of pixels, and runs of samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tokenmill.backends.layers import Matrix, Norm
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.config import Config
from tokenmill.models.gemma4_towers.layers import Embedder, sides
from tokenmill.models.patches import patches, positions
from tokenmill.models.tower import Encoding, Floats, RunStage, Stage, Tower
from tokenmill.weights.tensor import Shapes

_TOWER = "model.vision_embedder"
_POSITIONS = f"{_TOWER}.pos_embedding"


@dataclass(frozen=True)
class PixelEmbedder:
    """From squares of pixels, with their position embeddings beside them."""

    dense: Matrix
    embedder: Embedder

    def forward(self, ops: Ops) -> Value:
        def norm(x: Value, name: str) -> Value:
            return ops.norm(x, Norm(f"{_TOWER}.{name}", x.width, 1e-5, centred=True))

        widths = self.dense.inputs, self.dense.outputs
        pixels, positions = ops.features(sum(widths)).split(*widths)
        x = norm(ops.linear(norm(pixels, "patch_ln1"), self.dense), "patch_ln2")
        return self.embedder(ops, norm(x + positions, "pos_norm"))


@dataclass(frozen=True)
class PixelTower:
    side: int  # Of a token, in pixels.
    stages: Mapping[str, Stage]
    tables: Shapes
    width: int

    def encode(self, inputs: Floats, run: RunStage, tables: Mapping[str, Floats]) -> Encoding:
        rows, columns = (pixels // self.side for pixels in inputs.shape[:2])
        by_column, by_row = np.hsplit(tables[_POSITIONS], 2)
        pixels = patches(inputs, self.side, channels_first=False)
        features = np.hstack([pixels, positions(by_row[:rows], by_column[:columns])])
        return (yield from run("embedder", features))


@dataclass(frozen=True)
class WaveformTower:
    """Its inputs have a row of samples for each token."""

    stages: Mapping[str, Stage]
    width: int
    tables: Shapes = field(default_factory=dict)

    def encode(self, inputs: Floats, run: RunStage, tables: Mapping[str, Floats]) -> Encoding:
        return (yield from run("embedder", inputs))


def samples_per_token(config: Config) -> int:
    return config.size("audio_embed_dim", 640)


def pixel_tower(config: Config, width: int) -> Tower:
    patch_side, token_side = sides(config)
    side, hidden = patch_side * token_side, config.size("mm_embed_dim", 3840)
    dense = Matrix(f"{_TOWER}.patch_dense", hidden, 3 * side**2, bias=True)
    stage = Stage(PixelEmbedder(dense, Embedder.of(config, "vision", width, hidden)), 1)
    tables = {_POSITIONS: (config.size("mm_posemb_size", 1120), 2 * hidden)}
    return PixelTower(side, {"embedder": stage}, tables, width)


def waveform_tower(config: Config, width: int) -> Tower:
    embedder = Embedder.of(config, "audio", width, samples_per_token(config))
    return WaveformTower({"embedder": Stage(embedder, 1)}, width)
