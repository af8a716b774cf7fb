"""A classifier's head. It is tiny, so it runs in numpy, a sequence at a time."""

import numpy as np

from tokenmill import numerics
from tokenmill.backends.interface import Rows
from tokenmill.backends.layers import Matrix
from tokenmill.models.config import Config, unsupported
from tokenmill.weights.tensor import Tensors, all_floats


class Classifier:
    def __init__(self, matrices: tuple[Matrix, ...], tensors: Tensors) -> None:
        def read(matrix: Matrix) -> tuple[Rows, Rows]:
            weight, bias = tensors[f"{matrix.name}.weight"], tensors[f"{matrix.name}.bias"]
            return all_floats(weight), bias.floats()

        self._hidden, self._last = map(read, matrices)

    def logits(self, states: Rows) -> Rows:
        hidden = numerics.tanh(_affine(states[0], *self._hidden)).astype(np.float32)
        return _affine(hidden, *self._last)


def _affine(x: Rows, weight: Rows, bias: Rows) -> Rows:
    return (numerics.total(weight * x) + bias).astype(np.float32)


def read_labels(config: Config, count: int) -> list[str]:
    names = config.part("id2label")
    return [str(names.get(str(index), f"LABEL_{index}")) for index in range(count)]


def read_activation(config: Config, count: int, stated: object) -> str:
    """identity, sigmoid or softmax. A cross-encoder may state one, in any of three places."""
    stated = stated or config.part("sentence_transformers").get("activation_fn")
    if stated := stated or config.get("sbert_ce_default_activation_function"):
        name = str(stated).rpartition(".")[2].lower()
        if name not in ("identity", "sigmoid", "softmax"):
            raise unsupported(f"the activation {stated}")
        return name
    independent = count == 1 or config.get("problem_type") == "multi_label_classification"
    return "sigmoid" if independent else "softmax"
