"""A GGUF file's metadata and table of tensors, checked against the file's size.

The `gguf` package takes seconds over a vocabulary, hence this reader.
"""

import os
import re
import reprlib
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from tokenmill.errors import SetupError
from tokenmill.weights.files import reading
from tokenmill.weights.gguf.blocks import QUANTISED
from tokenmill.weights.gguf.tensor import INTEGERS, GgufTensor
from tokenmill.weights.tensor import ITEM_BYTES

SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")

# By number. The gaps are types that the format has dropped.
_TENSOR_TYPES = """
    F32 F16 Q4_0 Q4_1 4 5 Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS
    IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 31 32 33 TQ1_0 TQ2_0 36 37 38
    MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3
""".split()  # noqa: SIM905
_VALUE_TYPES = dict(enumerate("BbHhIif?sAQqd"))  # As `struct` spells them; A is an array.
# Far above any real file's, and low enough that a damaged count allocates little.
_MAX_ITEMS, _MAX_TEXT_BYTES = 1 << 22, 1 << 26
T = TypeVar("T")


@dataclass(frozen=True)
class GgufHeader:
    """A file's metadata, with typed access to it, and its table of tensors."""

    file: Path
    values: dict[str, Any]
    tensors: dict[str, GgufTensor]

    def get(self, key: str, kind: type[T]) -> T | None:
        return self.need(key, kind) if key in self.values else None

    def need(self, key: str, kind: type[T]) -> T:
        if key not in self.values:
            raise self.damaged(f"it lacks {key}")
        if not isinstance(value := self.values[key], kind):
            raise self.damaged(f"{key} is {reprlib.repr(value)}, which is no {kind.__name__}")
        return value

    def items(self, key: str, kind: type[T], count: int | None = None) -> list[T]:
        items = self.need(key, list)
        if items and not isinstance(items[0], kind):
            raise self.damaged(f"{key} holds {reprlib.repr(items[0])}, which is no {kind.__name__}")
        if count not in (None, len(items)):
            raise self.damaged(f"{key} has {len(items):,} entries, not {count:,}")
        return items

    def damaged(self, how: str) -> SetupError:
        return SetupError(f"{self.file} is cut off or damaged ({how}); get it again")

    def unsupported(self, feature: str, remedy: str = "use another file") -> SetupError:
        return SetupError(f"{self.file} has {feature}, which is not supported; {remedy}")


def split_names(name: str) -> list[str]:
    """All the files of the model that has a file of this name."""
    count = int(split[1]) if (split := SPLIT.search(name)) else 0
    return [SPLIT.sub(f"-{part + 1:05}-of-{count:05}", name) for part in range(count)] or [name]


def read_header(file: Path) -> GgufHeader:
    """Any part of a split model gives the first part's metadata, and the tensors of all."""
    parts = [_read_part(file.with_name(name)) for name in split_names(file.name)]
    for index, part in enumerate(parts):
        number, count = part.get("split.no", int) or 0, part.get("split.count", int) or 1
        if (number, count) != (index, len(parts)):
            raise SetupError(
                f"{part.file} is part {number + 1} of {count}; "
                f"its name must end in -{number + 1:05}-of-{count:05}.gguf"
            )
    first, tensors = parts[0], {name: t for part in parts for name, t in part.tensors.items()}
    if (count := first.values.get("split.tensors.count") or len(tensors)) != len(tensors):
        raise first.damaged(f"its parts have {len(tensors)} tensors, not {reprlib.repr(count)}")
    return replace(first, tensors=tensors)


def _read_part(file: Path) -> GgufHeader:
    remedy = "put all the parts in one folder" if SPLIT.search(file.name) else "check the path"
    with reading(file, remedy), file.open("rb") as stream:
        return _Parser(file, stream).header()


class _Parser:
    def __init__(self, file: Path, stream: BinaryIO) -> None:
        self._header = GgufHeader(file, {}, {})
        self._stream, self._size = stream, stream.seek(0, os.SEEK_END)
        stream.seek(0)
        self._subject = "its header"  # What is being read.

    def header(self) -> GgufHeader:
        header = self._header
        if not b"GGUF".startswith(self._stream.read(4)):
            raise SetupError(
                f"{header.file} is not a GGUF file; give one, or the folder that holds config.json"
            )
        if (version := self._number("I")) not in (2, 3):
            raise header.unsupported(
                f"GGUF version {version}" if version < 1 << 24 else "big-endian numbers"
            )
        tensor_count, value_count = self._count(), self._count()
        for _ in range(value_count):
            key = self._name(header.values)
            header.values[key] = self._value()
        for _ in range(tensor_count):
            name = self._name(header.tensors)
            header.tensors[name] = self._tensor(header)
        return replace(header, tensors=self._placed(header))

    def _tensor(self, header: GgufHeader) -> GgufTensor:
        if not 1 <= (rank := self._number("I")) <= 4:
            raise self._damaged(f"has {rank:,} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(rank)]))
        number = self._number("I")
        kind = _TENSOR_TYPES[number] if number < len(_TENSOR_TYPES) else str(number)
        lists_experts = self._subject.endswith("tid2eid.weight")
        if not (kind == INTEGERS if lists_experts else kind in ITEM_BYTES or kind in QUANTISED):
            raise header.unsupported(f"{self._subject} of type {kind}")
        if 0 in shape or (kind in QUANTISED and shape[-1] % QUANTISED[kind].weights):
            raise self._damaged(f"has the shape {shape}, which {kind} cannot hold")
        return GgufTensor(header.file, self._number("Q"), kind, shape)

    def _placed(self, header: GgufHeader) -> dict[str, GgufTensor]:
        """The tensors, with offsets from the file's start. Only padding may lie between them."""
        alignment = header.get("general.alignment", int) or 32
        if alignment.bit_count() != 1 or alignment < 0:
            raise header.damaged(f"general.alignment is {alignment}")
        end, before, placed = self._stream.tell(), "its header", {}
        base = end + -end % alignment
        for name, tensor in sorted(header.tensors.items(), key=lambda item: item[1].offset):
            start = base + tensor.offset
            if start != end + -end % alignment:
                raise header.damaged(f"the size of {before} disagrees with the offset of {name}")
            if (end := start + tensor.size) > self._size:
                raise header.damaged(f"{name} ends at byte {end:,} of {self._size:,}")
            placed[name], before = replace(tensor, offset=start), name
        return placed

    def _name(self, taken: dict[str, Any]) -> str:
        self._subject = f"the entry after {self._subject}"
        if not (name := self._text()).isprintable() or not 0 < len(name) <= 256:
            raise self._damaged("has no readable name")
        self._subject = name
        if name in taken:
            raise self._damaged("comes twice")
        return name

    def _value(self) -> Any:
        if (kind := self._value_type()) != "A":
            return self._text() if kind == "s" else self._number(kind)
        kind, count = self._value_type(), self._count()
        if kind == "A":
            raise self._damaged("is an array of arrays")
        if kind == "s":
            return [self._text() for _ in range(count)]
        return np.frombuffer(self._bytes(count * struct.calcsize(kind)), f"<{kind}").tolist()

    def _value_type(self) -> str:
        if (number := self._number("I")) not in _VALUE_TYPES:
            raise self._damaged(f"has the unknown type {number}")
        return _VALUE_TYPES[number]

    def _count(self) -> int:
        if (count := int(self._number("Q"))) > min(_MAX_ITEMS, self._size):
            raise self._damaged(f"claims {count:,} entries")
        return count

    def _number(self, kind: str) -> Any:
        [value] = struct.unpack(f"<{kind}", self._bytes(struct.calcsize(kind)))
        # The shortest decimal is what the model's config had: 0.7, and not 0.699999988.
        return float(str(np.float32(value))) if kind == "f" else value

    def _text(self) -> str:
        if (length := int.from_bytes(self._bytes(8), "little")) > _MAX_TEXT_BYTES:
            raise self._damaged(f"claims {length:,} bytes")
        return self._bytes(length).decode(errors="replace")

    def _bytes(self, count: int) -> bytes:
        if count > self._size or len(content := self._stream.read(count)) < count:
            raise self._damaged("runs past the end")
        return content

    def _damaged(self, how: str) -> SetupError:
        return self._header.damaged(f"{self._subject} {how}")
