"""The receiving end of vLLM's NCCL transfer of weights, as its 0.35 and 0.36 send them."""

import bisect
import math
import pickletools
from collections.abc import Iterator
from datetime import timedelta

import torch
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from tokenmill.cluster import nccl
from tokenmill.errors import SetupError
from tokenmill.host import ceil_div
from tokenmill.protocols.training import InitInfo, UpdateInfo

_ID_KEY = "broadcast_from/0/0"  # In the trainer's store: the first object that rank 0 sent.
_ALIGNMENT = 16


class WeightReceiver:
    """The one rank by which a server is in a trainer's group. Making one waits for the others."""

    def __init__(self, info: InitInfo, device: str) -> None:
        self._info, self._group = info, nccl.Communicator(device)
        self._last: dict[int, UpdateInfo] = {}  # By sender.
        self._group.join(info.unique_id or _fetch_id(info), info.rank_offset, info.world_size)

    def receive(self, update: UpdateInfo) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors that it announces. With no names, they are its sender's last ones again."""
        if update.src >= self._info.rank_offset:
            raise SetupError(f"src must be a trainer's rank, below {self._info.rank_offset}")
        if update.names:
            self._last[update.src] = update
        if not (known := self._last.get(update.src)):
            raise SetupError("the first update needs names, dtype_names and shapes")
        dtypes = list(map(_dtype, known.names, known.dtype_names))
        each = list(zip(known.names, dtypes, known.shapes, strict=True))
        sizes = [math.prod(shape) * dtype.itemsize for _, dtype, shape in each]
        if self._info.packed:
            contents = self._unpack(sizes, update.src)
        else:
            contents = (self._group.receive(size, update.src) for size in sizes)
        return (
            (name, content.view(dtype).view(shape))
            for (name, dtype, shape), content in zip(each, contents, strict=True)
        )

    def close(self) -> None:
        self._group.close()

    def _unpack(self, sizes: list[int], sender: int) -> Iterator[torch.Tensor]:
        """The tensors lie in one stream of bytes, each aligned, and that is cut into buffers.

        A buffer's last padding is not sent.
        """
        capacity = self._info.packed_buffer_size_bytes // _ALIGNMENT * _ALIGNMENT
        starts, ends = list[int](), [0]
        for size in sizes:
            starts.append(ceil_div(ends[-1], _ALIGNMENT) * _ALIGNMENT)
            ends.append(starts[-1] + size)
        first, buffer = -capacity, torch.empty(0)
        for at, end in zip(starts, ends[1:], strict=True):
            parts = []
            while at < end:
                if at >= first + capacity:
                    first += capacity
                    last_end = ends[bisect.bisect_left(starts, first + capacity)]
                    buffer = self._group.receive(min(capacity, last_end - first), sender)
                parts.append(buffer[at - first : end - first])
                at += len(parts[-1])
            yield torch.cat(parts)


def _dtype(tensor: str, name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise SetupError(f"{tensor} has the unknown type {name}")
    return dtype


def _fetch_id(info: InitInfo) -> bytes:
    """The trainer has pickled the group's id. Its bytes are picked out, and nothing is run."""
    assert info.master_address and info.master_port
    where, patience = (info.master_address, info.master_port), nccl.PATIENCE_SECONDS
    try:
        store = TCPStore(
            *where, info.world_size, timeout=timedelta(seconds=patience), use_libuv=False
        )
        values = [value for _, value, _ in pickletools.genops(store.get(_ID_KEY))]
        [found] = (one for one in values if type(one) is bytes and len(one) == nccl.UNIQUE_ID_BYTES)
    except (RuntimeError, ValueError) as error:
        raise SetupError("no NCCL id came from the trainer at {}:{}".format(*where)) from error
    return found
