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

    def with_defaults(self, **defaults: Any) -> "Config":
        return Config(defaults | self.values)

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def size(
        self, name: str, default: int | None = None, *, least: int = 1, most: int = 2**24
    ) -> int:
        return int(self._within(name, default, least, most))

    def number(self, name: str, default: float | None = None) -> float:
        return float(self._within(name, default, 1e-30, 1e30))

    def optional(self, name: str) -> float | None:
        return None if self.get(name) is None else self.number(name)

    def items(self, name: str) -> list[Any]:
        value = self.get(name, [])
        return value if isinstance(value, list) else [value]

    def part(self, name: str) -> "Config":
        if not isinstance(values := self.get(name, {}), dict):
            raise SetupError(
                f"in the model's config, {name} must be an object; mend or download it"
            )
        return Config(values)

    def choice(self, name: str, default: str, meanings: Mapping[str, T]) -> T:
        if (value := str(self.get(name, default))) not in meanings:
            raise unsupported(f"{name}={reprlib.repr(value)}", meanings)
        return meanings[value]

    def require(self, name: str, supported: object) -> None:
        """Refuses a feature that is not implemented."""
        if (value := self.get(name, supported)) != supported:
            raise unsupported(f"{name}={reprlib.repr(value)}")

    def _within(self, name: str, default: float | None, low: float, high: float) -> Any:
        value = self.get(name, default)
        if problem := range_problem(name, value, low, high):
            raise SetupError(f"in the model's config, {problem}; mend or download it")
        return value


def unsupported(feature: str, supported: Iterable[str] = ()) -> SetupError:
    listed = ", ".join(supported)
    remedy = f"use a model with one of {listed}" if listed else "use another model"
    return SetupError(f"the config asks for {feature}, which is not supported; {remedy}")
