"""The layers after pooling. They see one vector for each input, so they run in numpy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tokenmill import numerics
from tokenmill.backends.interface import Rows
from tokenmill.backends.layers import Matrix, Norm
from tokenmill.weights.tensor import Shapes, Tensors, all_floats, to_floats

Function = Callable[[Rows], Rows]

ACTIVATIONS: Mapping[str, Callable[[Rows], Rows | numerics.Doubles]] = {
    "identity": lambda x: x,
    "gelu": numerics.gelu,
    "relu": lambda x: x.clip(0),
    "sigmoid": numerics.sigmoid,
    "silu": lambda x: x * numerics.sigmoid(x),
    "tanh": numerics.tanh,
}


@dataclass(frozen=True)
class Dense:
    """A matrix, an activation, and then perhaps a layer norm."""

    matrix: Matrix
    activation: str = "identity"
    norm: Norm | None = None
    first: Matrix | None = None  # One with no bias before it. The two are loaded as their product.

    @property
    def outputs(self) -> int:
        return self.matrix.outputs

    def shapes(self) -> Shapes:
        parts = [part for part in (self.first, self.matrix, self.norm) if part]
        return {name: shape for part in parts for name, shape in part.shapes().items()}

    def load(self, tensors: Tensors) -> Function:
        own = {name: all_floats(tensors[name]) for name in self.shapes()}
        weight = own.pop(f"{self.matrix.name}.weight")
        if self.first:
            first = own.pop(f"{self.first.name}.weight")
            weight = numerics.matmul(weight, first).astype(np.float32)
        columns = weight.T.copy()  # Their sum is faster this way.

        def apply(x: Rows) -> Rows:
            sums = numerics.total(columns * x[:, None], 0) + own.get(f"{self.matrix.name}.bias", 0)
            y = ACTIVATIONS[self.activation](sums.astype(np.float32))
            if norm := self.norm:
                y = y - numerics.mean(y)
                y = y / np.sqrt(numerics.mean(y * y) + norm.epsilon)
                y = y * own[f"{norm.name}.weight"] + own.get(f"{norm.name}.bias", 0)
            return y.astype(np.float32)

        return apply


@dataclass(frozen=True)
class TokenScore:
    """One token's logit under a language model's head, less another's if there are two `ids`."""

    head: Matrix
    ids: tuple[int, ...]
    scale: float = 1.0
    cap: float | None = None
    outputs = 1

    def shapes(self) -> Shapes:
        return self.head.shapes()

    def load(self, tensors: Tensors) -> Function:
        tensor = tensors[f"{self.head.name}.weight"]
        found = {
            id: to_floats(rows[id - first], tensor.dtype)
            for first, rows in tensor.slices()
            for id in self.ids
            if first <= id < first + len(rows)
        }
        weights = np.array([found[id] for id in self.ids])

        def apply(x: Rows) -> Rows:
            logits = numerics.total(weights * x) * self.scale
            if self.cap:
                logits = self.cap * numerics.tanh(logits / self.cap)
            return (logits[:1] - numerics.total(logits[1:])).astype(np.float32)

        return apply


def load_layers(layers: Sequence[Dense | TokenScore], tensors: Tensors) -> Function:
    """A function that applies them in turn."""
    functions = [layer.load(tensors) for layer in layers]

    def apply(x: Rows) -> Rows:
        for function in functions:
            x = function(x)
        return x

    return apply
