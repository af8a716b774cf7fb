"""The metadata of a file's architecture, under keys that leave out the architecture's name."""

import math
import reprlib
from dataclasses import replace
from typing import Any, TypeVar

from tokenmill.errors import SetupError
from tokenmill.weights.gguf.header import GgufHeader

T = TypeVar("T")
Settings = dict[str, Any]  # Under the names that config.json uses.

# What converters have dropped: an architecture, what tells a model apart, and that model's values.
_DROPPED: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
    (  # Mistral 7B v0.1 and its descendants.
        "llama",
        {
            "block_count": 32,
            "context_length": 32_768,
            "feed_forward_length": 14_336,
            "rope.freq_base": 1e4,
        },
        {"attention.sliding_window": 4096},
    ),
    ("gemma2", {}, {"attention.sliding_window": 4096}),
    ("gpt-oss", {}, {"rope.scaling.yarn_truncate": False}),
    (  # DeepSeek V3 and R1.
        "deepseek2",
        {"embedding_length": 7168, "expert_count": 256},
        {"expert_group_count": 8, "expert_group_used_count": 4},
    ),
    (  # Kimi K2.
        "deepseek2",
        {"embedding_length": 7168, "expert_count": 384},
        {"rope.scaling.yarn_beta_fast": 1.0},
    ),
]


class Metadata:
    """A file's settings. It notes each key that is read, so that the others can be refused."""

    def __init__(self, header: GgufHeader) -> None:
        self.header, self.kind = header, header.need("general.architecture", str)
        self.honoured: set[str] = set()
        for kind, signs, values in _DROPPED:
            if kind == self.kind and all(self.peek(key) == one for key, one in signs.items()):
                dropped = {f"{kind}.{key}": value for key, value in values.items()}
                self.header = replace(header, values=dropped | header.values)

        self.blocks = header.need(self._key("block_count"), int)
        # Those at the end that predict further tokens are not used.
        self.layers = self.blocks - (self.get("nextn_predict_layers", int) or 0)
        if not 0 < self.layers <= self.blocks <= len(header.tensors):
            raise header.damaged(f"{self.kind}.block_count is {self.blocks:,}")
        self.heads, self.hidden = map(self.size, ("attention.head_count", "embedding_length"))
        self.head_dim = self.size("attention.key_length", self.hidden // self.heads)

    def peek(self, key: str) -> Any:
        """A value that is not thereby honoured."""
        return self.header.values.get(f"{self.kind}.{key}")

    def get(self, key: str, kind: type[T]) -> T | None:
        return self.header.get(self._key(key), kind)

    def need(self, key: str, kind: type[T]) -> T:
        return self.header.need(self._key(key), kind)

    def items(self, key: str, kind: type[T], count: int | None = None) -> list[T]:
        return self.header.items(self._key(key), kind, count)

    def each(self, key: str, kind: type[T]) -> list[T]:
        """For each layer. A file gives one value for all, or a list that may go on past them."""
        if not isinstance(self.peek(key), list):
            return [self.need(key, kind)] * self.layers
        count = max(self.layers, len(self.peek(key)))
        return self.items(key, kind, count)[: self.layers]

    def uniform(self, key: str, kind: type[T]) -> T:
        """What all layers have, but for those that have a 0 since they are of another type."""
        values = self.each(key, kind)
        if len(distinct := set(filter(None, values))) > 1:
            raise self.header.unsupported(f"layers that differ in {self.kind}.{key}")
        return distinct.pop() if distinct else values[0]

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        if default is not None and self.peek(key) is None:
            return default
        if (size := self.uniform(key, int)) < least:
            raise self.header.damaged(f"{self.kind}.{key} is {size}")
        return size

    def renamed(self, names: dict[str, str], prefix: str = "") -> Settings:
        """Those that the file has, unchecked."""
        values = {name: self.get(prefix + key, object) for key, name in names.items()}
        return {name: value for name, value in values.items() if value is not None}

    def pattern(self, flags: str, period: str, usual: int) -> list[int]:
        """For each layer, whether it is other than full attention: by `flags`, or by a `period`."""
        if isinstance(self.peek(flags), list):
            return self.each(flags, int)
        every = self.size(period, usual, least=0)
        return [not every or (layer + 1) % every > 0 for layer in range(self.layers)]

    def has_tensor(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.header.tensors)

    def vector(self, name: str, size: int) -> list[float]:
        """A tensor that stands for a setting."""
        if not (tensor := self.header.tensors.get(name)):
            raise self.header.damaged(f"it lacks the tensor {name}")
        if tensor.shape != (size,):
            raise self.header.damaged(f"{name} has the shape {tensor.shape}")
        return list(map(float, tensor.floats()))

    def require(self, key: str, supported: object) -> None:
        if self.get(key, object) not in (None, supported):
            raise self.unsupported(key)

    def unsupported(self, key: str) -> SetupError:
        return self.header.unsupported(f"{self.kind}.{key}={reprlib.repr(self.peek(key))}")

    def _key(self, key: str) -> str:
        self.honoured.add(key)
        return f"{self.kind}.{key}"


def share(part: int, whole: int) -> float:
    """A fraction that gives `part` back when it is multiplied by `whole` and rounded down."""
    return part / whole if int(part / whole * whole) == part else math.nextafter(part / whole, 2)
