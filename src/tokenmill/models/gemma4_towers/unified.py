"""The unified Gemma 4 has no encoders. It embeds squares of pixels, and runs of samples."""

from dataclasses import dataclass

import numpy as np

from tokenmill.backends.layers import Matrix, Norm
from tokenmill.backends.ops import Ops
from tokenmill.backends.row_ops import Value
from tokenmill.models.config import Config
from tokenmill.models.gemma4_towers.layers import Embedder, sides
from tokenmill.models.patches import patches, positions
from tokenmill.models.tower import Encoding, Floats, RunStage, Tables, Tower, TowerStage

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


def samples_per_token(config: Config) -> int:
    return config.size("audio_embed_dim", 640)


def pixel_tower(config: Config, width: int) -> Tower:
    patch_side, token_side = sides(config)
    side, hidden = patch_side * token_side, config.size("mm_embed_dim", 3840)
    dense = Matrix(f"{_TOWER}.patch_dense", hidden, 3 * side**2, bias=True)
    stage = TowerStage(PixelEmbedder(dense, Embedder.of(config, "vision", width, hidden)), 1)

    def encode(inputs: Floats, run: RunStage, tables: Tables) -> Encoding:
        rows, columns = (pixels // side for pixels in inputs.shape[:2])
        by_column, by_row = np.hsplit(tables[_POSITIONS], 2)
        pixels = patches(inputs, side, channels_first=False)
        return run("embedder", np.hstack([pixels, positions(by_row[:rows], by_column[:columns])]))

    tables = {_POSITIONS: (config.size("mm_posemb_size", 1120), 2 * hidden)}
    return Tower({"embedder": stage}, width, encode, tables)


def waveform_tower(config: Config, width: int) -> Tower:
    """Its inputs have a row of samples for each token."""
    stage = TowerStage(Embedder.of(config, "audio", width, samples_per_token(config)), 1)
    return Tower({"embedder": stage}, width, lambda inputs, run, _: run("embedder", inputs))
