"""Finds the tensors in a file that torch.save wrote, such as pytorch_model.bin.

Such a file is a pickle: a program, which `pickle` would run. This reader only follows the
instructions that build data. It imports and calls nothing, and keeps a call as a record of one.
"""

import math
import mmap
import pickletools
import reprlib
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.errors import SetupError
from tokenmill.weights.files import check_not_pointer, damaged
from tokenmill.weights.safetensors import STORED_BYTES, Header, PlainTensor

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_INSTRUCTIONS = 10_000_000  # A tensor takes about 35.
_TYPES = {
    "torch FloatStorage": "F32",
    "torch HalfStorage": "F16",
    "torch BFloat16Storage": "BF16",
    "torch DoubleStorage": "F64",
    "torch LongStorage": "I64",
    "torch IntStorage": "I32",
    "torch ShortStorage": "I16",
    "torch CharStorage": "I8",
    "torch ByteStorage": "U8",
    "torch BoolStorage": "BOOL",
    "torch.storage UntypedStorage": "U8",  # Its tensors have one of the types below.
    "torch float8_e4m3fn": "F8_E4M3",
    "torch float8_e5m2": "F8_E5M2",
}
_DICT = "collections OrderedDict"
_TENSORS = [f"torch._utils _rebuild_tensor{version}" for version in ("", "_v2", "_v3")]
_PARAMETERS = [f"torch._utils _rebuild_parameter{form}" for form in ("", "_with_state")]
_KNOWN = {*_TYPES, _DICT, *_TENSORS, *_PARAMETERS}

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"}
_LITERALS |= {"BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"}


class _Call(NamedTuple):
    function: str
    arguments: Any


class _Storage(NamedTuple):
    """Bytes that the file keeps outside the pickle. Several tensors may be views of them."""

    key: str
    dtype: str
    bytes: int


def read_pytorch(file: Path) -> Header:
    check_not_pointer(file)
    try:
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as data:
            storages: dict[str, _Storage] = {}
            state, extents = (_zipped if data[:2] == b"PK" else _legacy)(file, data, storages)
            if max((extent.stop for extent in extents.values()), default=0) > len(data):
                raise ValueError("its last tensor ends after the file")
            return dict(_tensors(file, state, extents, len(data)))
    except SetupError:
        raise
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}; check the path") from error
    except (ValueError, zipfile.BadZipFile, NotImplementedError) as error:
        raise damaged(file, str(error)) from error
    except (LookupError, TypeError, AttributeError, OverflowError, struct.error) as error:
        raise damaged(file, "its list of tensors cannot be read") from error


def _zipped(
    file: Path, data: mmap.mmap, storages: dict[str, _Storage]
) -> tuple[Any, dict[str, range]]:
    """The form since torch 1.6: an uncompressed zip, with the pickle and an entry a storage."""
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def extent(name: str) -> range:
        if (entry := entries[name]).compress_type != zipfile.ZIP_STORED:
            raise _unsupported(file, "compressed entries")
        lengths = struct.unpack_from("<HH", data, entry.header_offset + 26)  # Of name and extras.
        start = entry.header_offset + 30 + sum(lengths)
        return range(start, start + entry.file_size)

    if "byteorder" in entries and data[extent("byteorder").start] != ord("l"):
        raise _unsupported(file, "big-endian numbers")
    data.seek(extent("data.pkl").start)
    return _unpickle(file, data, storages), {key: extent(f"data/{key}") for key in storages}


def _legacy(
    file: Path, data: mmap.mmap, storages: dict[str, _Storage]
) -> tuple[Any, dict[str, range]]:
    """The older form: five pickles, and then each storage after its count of items."""
    if data[:1] != b"\x80" or _unpickle(file, data, storages) != _LEGACY_MAGIC:
        raise ValueError("torch.save did not write it")
    _version, _machine, state, keys = (_unpickle(file, data, storages) for _ in range(4))
    extents, end = {}, data.tell()
    for key in map(_text, keys):
        [count] = struct.unpack_from("<Q", data, end)
        start, end = end + 8, end + 8 + count * STORED_BYTES[storages[key].dtype]
        extents[key] = range(start, end)
    return state, extents


def _unpickle(file: Path, data: mmap.mmap, storages: dict[str, _Storage]) -> Any:
    """The value of the pickle that `data` is at. Each storage that it names joins `storages`."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def take(start: int) -> list[Any]:
        items, stack[start:] = stack[start:], []
        return items

    def known(name: str) -> str:
        if name not in _KNOWN:
            raise _unsupported(file, f"more than tensors: a use of {reprlib.repr(name)}")
        return name

    instructions: Iterator[tuple[Any, Any, Any]] = pickletools.genops(data)  # type: ignore[arg-type]
    for count, (opcode, argument, _) in enumerate(instructions):
        if count > _MAX_INSTRUCTIONS:
            raise ValueError("its list of tensors has no end")
        match name := opcode.name:
            case _ if name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "MARK":
                marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(take(marks.pop() if name == "TUPLE" else -int(name[-1]))))
            case "APPEND" | "APPENDS":
                items = take(-1 if name == "APPEND" else marks.pop())
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = take(-2 if name == "SETITEM" else marks.pop())
                stack[-1].update(zip(map(_text, items[::2]), items[1::2], strict=True))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(known(argument or " ".join(take(-2))))
            case "REDUCE":
                call = _Call(*take(-2))
                stack.append({} if call == (_DICT, ()) else call)
            case "BUILD":  # An object's attributes, such as the versions of a model's modules.
                stack.pop()
            case "BINPERSID":
                _, kind, key, _device, length, *view = stack.pop()
                if any(view):
                    raise _unsupported(file, "a view of a storage")
                dtype = _TYPES[_text(kind)]
                storage = _Storage(_text(key), dtype, _whole(length) * STORED_BYTES[dtype])
                stack.append(storages.setdefault(key, storage))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise _unsupported(file, f"more than tensors: the pickle instruction {name}")
    return stack.pop()


def _tensors(
    file: Path, state: Any, extents: dict[str, range], file_bytes: int
) -> Iterator[tuple[str, PlainTensor]]:
    for name, call in state.items():
        if isinstance(call, _Call) and call.function in _PARAMETERS:
            call = call.arguments[0]
        if not (isinstance(call, _Call) and call.function in _TENSORS):
            raise _unsupported(file, f"more than tensors: the entry {reprlib.repr(name)}")
        storage, first, shape, strides, *rest = call.arguments
        dtype = _TYPES[_text(rest[2])] if call.function.endswith("v3") else storage.dtype
        if len(shape) > 64:  # numpy's limit.
            raise ValueError(f"no array can have the shape of {name}")
        item, extent = STORED_BYTES[dtype], extents[storage.key]
        shape, strides = tuple(map(_whole, shape)), tuple(item * _whole(one) for one in strides)
        start = item * _whole(first)
        end = start + item + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        if storage.bytes != extent.stop - extent.start or (all(shape) and end > storage.bytes):
            raise ValueError(f"the shape of {name} disagrees with its size")
        if item * math.prod(filter(None, shape)) > file_bytes:  # Strides of 0 repeat an item.
            raise ValueError(f"{name} is larger than the file")
        yield name, PlainTensor(file, extent.start + start, dtype, shape, strides)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _whole(value: Any) -> int:
    if not (isinstance(value, int) and 0 <= value < 1 << 60):
        raise TypeError
    return value


def _unsupported(file: Path, what: str) -> SetupError:
    return SetupError(f"{file} has {what}, which is not supported; save it as safetensors")
