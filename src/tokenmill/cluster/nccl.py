"""Receives broadcasts in another program's NCCL group, which torch.distributed cannot join."""

import ctypes
import time
from ctypes import byref, c_int, c_size_t, c_void_p

import torch

from tokenmill.errors import SetupError

UNIQUE_ID_BYTES = 128
PATIENCE_SECONDS = 300
_UINT8, _FLOAT32, _SUM, _IN_PROGRESS = 1, 7, 0, 7  # From nccl.h.
_POLL_SECONDS = 0.001


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * UNIQUE_ID_BYTES),)


class Communicator:
    """One rank of a group, on a GPU. Making one checks only that it could join."""

    def __init__(self, device: str) -> None:
        if not torch.cuda.is_available():
            raise SetupError("NCCL needs a GPU on the server; use /update_weights_from_disk")
        try:
            self._nccl = ctypes.CDLL("libnccl.so.2")  # The one that torch has loaded.
        except OSError as error:
            raise SetupError(f"NCCL cannot be loaded: {error}") from error
        self._nccl.ncclGetErrorString.restype = ctypes.c_char_p
        self._stream, self._handle = torch.cuda.Stream(device), c_void_p()

    def join(self, unique_id: bytes, rank: int, world_size: int) -> None:
        """vLLM's ranks begin with a sum of one float, and wait for all to take part."""
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            own = _UniqueId.from_buffer_copy(unique_id)
            self._check(self._nccl.ncclCommInitRank(byref(self._handle), world_size, own, rank))
            self._run("ncclAllReduce", torch.zeros(1, device=self._stream.device), _FLOAT32, _SUM)

    def receive(self, size: int, sender: int) -> torch.Tensor:
        """The bytes of one broadcast, in the host's memory."""
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            buffer = torch.empty(size, dtype=torch.uint8, device=self._stream.device)
            self._run("ncclBroadcast", buffer, _UINT8, sender)
            return buffer.cpu()

    def close(self) -> None:
        handle, self._handle = self._handle, c_void_p()
        if handle:
            self._nccl.ncclCommAbort(handle)

    def _run(self, collective: str, buffer: torch.Tensor, dtype: int, op_or_root: int) -> None:
        """In place. It polls, since NCCL would wait for ever for a trainer that has died."""
        if not self._handle:
            raise SetupError("the NCCL group has been left; call /init_weight_transfer_engine")
        data, stream = c_void_p(buffer.data_ptr()), c_void_p(self._stream.cuda_stream)
        arguments = data, data, c_size_t(buffer.numel()), dtype, op_or_root, self._handle, stream
        self._check(getattr(self._nccl, collective)(*arguments))
        deadline, state = time.monotonic() + PATIENCE_SECONDS, c_int()
        while not self._stream.query():
            self._check(self._nccl.ncclCommGetAsyncError(self._handle, byref(state)) or state.value)
            if time.monotonic() > deadline:
                self.close()
                raise SetupError(f"the trainer has sent nothing for {PATIENCE_SECONDS} s")
            time.sleep(_POLL_SECONDS)

    def _check(self, result: int) -> None:
        if result not in (0, _IN_PROGRESS):
            self.close()
            raise SetupError(f"NCCL has failed: {self._nccl.ncclGetErrorString(result).decode()}")
