"""Seeded pydantic models over ordinary types, as clients send them for replies and tools."""

import datetime
import decimal
import enum
import ipaddress
import pathlib
import random
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import BaseModel, Field
from typing_extensions import TypedDict


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Span(BaseModel):
    end: int | None = None
    start: int | None = None


class Cat(BaseModel):
    lives: int = 9
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"]
    good: bool


class Tree(BaseModel):
    label: Annotated[str, Field(max_length=8)]
    kids: Annotated[list["Tree"], Field(max_length=2)] = []


class Open(BaseModel, extra="allow"):
    id: int


class Shut(BaseModel, extra="forbid"):
    id: int = 0


class Pair(NamedTuple):
    left: bool
    right: Colour


class Options(TypedDict, total=False):
    deep: bool
    colour: Colour


Code = Annotated[str, Field(pattern=r"^[A-Z]{2}-\d{3}$")]
TYPES = [
    *(str, int, float, bool, bytes, Any, Colour, Level, Code, Literal["a", 1, None], int | str),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, uuid.UUID, pathlib.Path),
    *(decimal.Decimal, pydantic.condecimal(max_digits=5, decimal_places=2), ipaddress.IPv4Address),
    *(pydantic.HttpUrl, pydantic.PositiveInt, pydantic.SecretStr, pydantic.JsonValue),
    *(pydantic.confloat(ge=0, le=1), pydantic.conint(gt=0, lt=99, multiple_of=5)),
    *(pydantic.constr(min_length=2, max_length=9), pydantic.conlist(Span, min_length=1)),
    *(list[str], list[list[int]], tuple[int, str], tuple[bool, ...], Pair),
    *(set[Colour], frozenset[Level], set[bool], set[int], pydantic.conset(Colour, min_length=2)),
    *(dict, dict[str, int], dict[int, str], dict[Colour, int], dict[Literal["x", "y"], Span]),
    *(dict[Code, bool], dict[uuid.UUID, int], Annotated[dict[str, bool], Field(max_length=2)]),
    *(
        Span,
        Tree,
        Open,
        Shut,
        Options,
        Cat | Dog,
        Annotated[Cat | Dog, Field(discriminator="kind")],
    ),
]
NAMES = ["name", "start", "end", "id", "tags", "owner", "size", "notes", "link", "when", "score"]


def model(seed):
    """The first `len(TYPES)` seeds each require another of the types."""
    rng = random.Random(seed)
    first, *rest = rng.sample(NAMES, rng.randint(2, 4))
    fields = {first: (TYPES[seed % len(TYPES)], ...)}
    for name in rest:
        type = rng.choice(TYPES)
        fields[name] = rng.choice([(type, ...), (type | None, ...), (type | None, None)])
    return pydantic.create_model(f"Model{seed}", **fields)
