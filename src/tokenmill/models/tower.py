"""A model's encoder of images, video or audio."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokenmill.backends.ops import Model
from tokenmill.weights.tensor import Shapes

Floats = NDArray[np.float32]
Tables = Mapping[str, Floats]  # The values of a tower's `tables`.
Encoding = Generator[None, None, Floats]  # It yields at pauses, and returns its rows.


class RunStage(Protocol):
    def __call__(
        self, stage: str, features: Floats, coordinates: Sequence[tuple[int, int, int]] = ()
    ) -> Encoding:
        """A stage's last states. `coordinates` are for a `Rotary` with axes."""


class Derived(NamedTuple):
    """A tensor that is computed at the start, from one that the checkpoint has."""

    source: str
    shape: tuple[int, ...]  # Of the source.
    compute: Callable[[Floats], ArrayLike]


class TowerStage(NamedTuple):
    """A part of a tower that the backend runs. Its rows are one sequence, with no causal mask."""

    model: Model  # It reads `ops.features`, where the host may put columns beside the patches.
    rows_per_token: int  # At most. With the processor's `most_tokens`, this sizes its buffers.
    derived: Mapping[str, Derived] = {}  # By the names that the model asks for.


@dataclass(frozen=True, eq=False)
class Tower:
    """Encodes one piece of media, in stages with the host's work between them."""

    stages: Mapping[str, TowerStage]
    width: int  # Of its results: the decoder's embedding, and then any columns for deeper layers.
    # From the processor's normalised inputs to a row for each of the piece's tokens.
    encode: Callable[[Floats, RunStage, Tables], Encoding]
    # The tensors that the host reads, such as position embeddings to interpolate.
    tables: Shapes = field(default_factory=dict)
