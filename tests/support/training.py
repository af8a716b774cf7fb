"""Stands for a trainer: it changes a checkpoint's weights, and saves them or broadcasts them."""

import ctypes
import pickle
import queue
import shutil
import socket

import torch
from safetensors.torch import load_file, save_file

UNIQUE_ID = bytes(range(128))


def trained(model, folder, only="", seed=0):
    """Saves a copy whose tensors have moved if their names hold `only`, and gives those."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tensors, generator = load_file(model / "model.safetensors"), torch.manual_seed(seed)
    moved = {
        name: (one * (1 + 0.2 * torch.randn(one.shape, generator=generator))).to(one.dtype)
        for name, one in tensors.items()
        if only in name and one.is_floating_point()
    }
    save_file(tensors | moved, folder / "model.safetensors")
    return moved


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class FakeNccl:
    """A queue in place of NCCL, for both ends. As there, they must agree on each size."""

    def __init__(self):
        self.broadcasts, self.joined = queue.Queue(), None

    def __call__(self, device):
        return self

    def host(self, port=0):
        """Offers the group's id as vLLM's rank 0 does, and gives the port."""
        listener = socket.create_server(("127.0.0.1", port))
        port = listener.getsockname()[1]
        self.store = torch.distributed.TCPStore(
            *("127.0.0.1", port, 2, True),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=False,
        )
        self.store.set("broadcast_from/0/0", pickle.dumps(UniqueId.from_buffer_copy(UNIQUE_ID)))
        return port

    def send(self, tensors, capacity=1 << 30):
        """Packed into buffers of that size. With None, one by one."""
        buffer = bytearray()
        for tensor in tensors:
            left = tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            while left and capacity:
                buffer += bytes(-len(buffer) % 16)
                room = capacity - len(buffer)
                buffer += left[:room]
                left = left[room:]
                if len(buffer) > capacity - 16:
                    self.broadcasts.put(buffer)
                    buffer = bytearray()
            if left:
                self.broadcasts.put(bytearray(left))
        if buffer:
            self.broadcasts.put(buffer)

    def join(self, *arguments):
        self.joined = arguments

    def receive(self, size, sender):
        sent = self.broadcasts.get(timeout=60)
        assert len(sent) == size
        return torch.frombuffer(sent, dtype=torch.uint8)

    def close(self):
        self.joined = None
