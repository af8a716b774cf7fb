"""The protocol of a model's encoder of images, video or audio."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.ops import Model
from tokenmill.weights.tensor import Shapes

Floats = NDArray[np.float32]
RunStage = Callable[[str, Floats], Floats]  # From a stage's name and features to its last states.


class Stage(NamedTuple):
    """A part of a tower that the backend runs. Its rows are one sequence, with no causal mask."""

    model: Model  # It reads `ops.features`, where the host may put columns beside the patches.
    rows_per_token: int  # At most. With the processor's `most_tokens`, this sizes its buffers.


class Tower(Protocol):
    """Encodes one piece of media, in stages with the host's work between them."""

    @property
    def stages(self) -> Mapping[str, Stage]: ...

    @property
    def tables(self) -> Shapes:
        """The tensors that the host reads, such as position embeddings to interpolate."""

    @property
    def width(self) -> int:
        """Of its results: the decoder's embedding, and then any columns for deeper layers."""

    def encode(self, inputs: Floats, run: RunStage, tables: Mapping[str, Floats]) -> Floats:
        """From the processor's normalised inputs to a row for each of the piece's tokens."""
