"""Checked access to a model's config, under the names that config.json uses."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tokenmill.errors import SetupError, range_problem

T = TypeVar("T")


@dataclass(frozen=True)
class Config:
    """A model's config.json, or a part of it.

    `get` takes a null as missing, but `with_defaults` keeps it: there it turns a feature off.
    """

    values: dict[str, Any]

    @classmethod
    def of(cls, name: str, values: object) -> "Config":
        """From what a file or a setting of that name holds. If that is nothing, it is empty."""
        if not isinstance(values, dict | None):
            raise _mend(f"{name} must be an object")
        return cls(values or {})

    def with_values(self, /, **values: Any) -> "Config":
        return Config(self.values | values)

    def with_defaults(self, **defaults: Any) -> "Config":
        return Config(defaults | self.values)

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def size(
        self, name: str, default: int | None = None, *, least: int = 1, most: int = 2**24
    ) -> int:
        return int(in_range(name, self.get(name, default), least, most))

    def number(self, name: str, default: float | None = None) -> float:
        return float(in_range(name, self.get(name, default), 1e-30, 1e30))

    def optional(self, name: str) -> float | None:
        return None if self.get(name) is None else self.number(name)

    def items(self, name: str) -> list[Any]:
        value = self.get(name, [])
        return value if isinstance(value, list) else [value]

    def part(self, name: str) -> "Config":
        return Config.of(name, self.get(name))

    def choice(self, name: str, default: str, meanings: Mapping[str, T]) -> T:
        if (value := str(self.get(name, default))) not in meanings:
            raise unsupported(f"{name}={reprlib.repr(value)}", meanings)
        return meanings[value]

    def require(self, name: str, supported: object) -> None:
        """Refuses a feature that is not implemented."""
        if (value := self.get(name, supported)) != supported:
            raise unsupported(f"{name}={reprlib.repr(value)}")


def in_range(name: str, value: Any, low: float, high: float) -> Any:
    """A setting's value, if it is a number within the bounds: a whole one, if `low` is an int."""
    if problem := range_problem(name, value, low, high):
        raise _mend(problem)
    return value


def _mend(problem: str) -> SetupError:
    return SetupError(f"in the model's config, {problem}; mend or download it")


def unsupported(feature: str, supported: Iterable[str] = ()) -> SetupError:
    listed = ", ".join(supported)
    remedy = f"use a model with one of {listed}" if listed else "use another model"
    return SetupError(f"the config asks for {feature}, which is not supported; {remedy}")
