"""Blocks that are kept for another worker to pull."""

import secrets
import time
from dataclasses import dataclass

from tokenmill.kv_cache.pool import BlockPool
from tokenmill.kv_cache.recent import Entries

LEASE_SECONDS = 30.0  # From its start, and from each read.


@dataclass(eq=False)
class Lease:
    id: str
    keys: list[bytes]
    blocks: list[int]
    recent: Entries
    track: int  # Its request's, in the trace.
    deadline: float
    released: bool = False  # Any thread may set it.

    def renew(self) -> None:
        self.deadline = time.monotonic() + LEASE_SECONDS


class Leases:
    """Any thread may look in `open`. A lease leaves it before its blocks can change."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self.open: dict[str, Lease] = {}

    def grant(self, keys: list[bytes], track: int) -> Lease:
        """Of as many of the first blocks as are cached."""
        blocks, recent = self._pool.find(keys)
        self._pool.hold_all(blocks, recent)
        lease = Lease(secrets.token_hex(16), keys[: len(blocks)], blocks, recent, track, 0)
        lease.renew()
        self.open[lease.id] = lease
        return lease

    def sweep(self) -> list[Lease]:
        """Ends those that are released or overdue."""
        now = time.monotonic()
        ended = [one for one in self.open.values() if one.released or one.deadline < now]
        for lease in ended:
            del self.open[lease.id]
            self._pool.release_all(lease.blocks, lease.recent)
        return ended
