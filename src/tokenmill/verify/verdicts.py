"""What a verification can find."""

from dataclasses import dataclass

NOTHING = "nothing more"  # Where one side has ended.


class Unverifiable(Exception):
    """The reply can be called neither true nor false. The message says why."""


@dataclass(frozen=True)
class Verified:
    tokens: int
    choices: int
    fields: list[str]  # Those that the reply has, and that were compared.


@dataclass(frozen=True)
class Difference:
    """The first place where a reply is not the model's."""

    field: str
    found: str
    expected: str
    choice: int | None = None
    position: int | None = None  # Among the choice's tokens, from 0.

    def __str__(self) -> str:
        place = "" if self.choice is None else f"choice {self.choice}, "
        place += "" if self.position is None else f"token {self.position}, "
        return f"{place}{self.field}: the reply has {self.found}, the model gives {self.expected}"
