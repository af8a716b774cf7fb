"""A rank's connections to the others, on torch.distributed: gloo on the CPU, and NCCL on GPUs."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]

from tokenmill.backends.shards.ranks import Array, Rank
from tokenmill.ranks.channel import PeerLost, listen
from tokenmill.ranks.launcher import LOOPBACK, Rendezvous

# A rank waits for the longest step or load of another. The engine finds out if one has hung.
_FOR_EVER = timedelta(days=7)
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # Renamed in 2.13.


@contextlib.contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads that start meanwhile will not displace a running one when they wake.

    Gloo's would, and then spin for a millisecond on a lock that the displaced thread holds.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has this policy.
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            undo.callback(os.sched_setscheduler, 0, *before)
        yield


class TorchPeers:
    """The `Peers` of a rank in its own process. It listens on the interface that has `address`."""

    def __init__(self, rank: Rank, address: str, device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._rank, self._number = rank, rank.stage * rank.shards + rank.shard
        self._address, self._device = address, torch.device(device)
        self._server: TCPStore | None = None
        self._stage: dist.ProcessGroup | None = None
        for name, own in psutil.net_if_addrs().items():
            if any(one.address == address for one in own):
                ours = {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
                # Across machines, the operator may have named a faster network.
                os.environ.update(ours if address == LOOPBACK else ours | os.environ)
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"  # It would poll a rendezvous that is gone.
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device.index or 0)

    def host_rendezvous(self) -> Rendezvous:
        listener = listen(self._address)
        host, port = listener.getsockname()[:2]
        self._server = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    @_starting_patient_threads()
    def connect(self, rendezvous: Rendezvous) -> None:
        """All ranks call it at once."""
        self.disconnect()
        shard, shards, stage, stages = self._rank
        dist.init_process_group(
            "gloo" if self._device.type == "cpu" else "cpu:gloo,cuda:nccl",
            store=(
                FileStore(rendezvous, -1) if isinstance(rendezvous, str) else TCPStore(*rendezvous)
            ),
            rank=self._number,
            world_size=shards * stages,
            timeout=_FOR_EVER,
        )
        each_stage = [list(range(at * shards, (at + 1) * shards)) for at in range(stages)]
        self._stage = [dist.new_group(ranks, _FOR_EVER) for ranks in each_stage][stage]
        # NCCL connects on first use, which must not come within a graph's capture.
        every = torch.zeros(shards, 1, device=self._device)
        self.gather(every[shard].clone(), every)
        if stage:
            self.receive(every)
        if not self._rank.is_last:
            self.send(every)

    def disconnect(self) -> None:
        """Over gloo, the ranks that wait for this one then raise `PeerLost`."""
        self._stage = None
        if dist.is_initialized():
            dist.destroy_process_group()

    def gather(self, own: Array, every: Array) -> None:
        try:
            if self._device.type == "cpu":
                self._trade(_bytes(own), _bytes(every).view(self._rank.shards, -1))
            else:
                _all_gather(_bytes(every), _bytes(own), self._stage)
        except RuntimeError as error:
            raise PeerLost(error) from None

    def send(self, values: Array) -> None:
        try:
            dist.send(_bytes(values), self._number + self._rank.shards)
        except RuntimeError as error:
            raise PeerLost(error) from None

    def receive(self, values: Array) -> None:
        try:
            dist.recv(_bytes(values), self._number - self._rank.shards)
        except RuntimeError as error:
            raise PeerLost(error) from None

    def _trade(self, own: torch.Tensor, every: torch.Tensor) -> None:
        """With each other shard. Gloo's own gather would wake another thread, and take longer."""
        assert self._stage
        others = [shard for shard in range(self._rank.shards) if shard != self._rank.shard]
        works = [self._stage.recv([every[shard]], shard, 0) for shard in others]
        works += [self._stage.send([own], shard, 0) for shard in others]
        every[self._rank.shard] = own
        for work in works:
            work.wait()


def _bytes(values: Array) -> torch.Tensor:
    """A view, and never a copy."""
    if isinstance(values, torch.Tensor):
        return values.view(-1).view(torch.uint8)
    assert values.flags.c_contiguous
    return torch.from_numpy(values.reshape(-1).view("u1"))
