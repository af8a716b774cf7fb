"""Blocks that are kept for another worker to pull."""

import secrets
import time
from dataclasses import dataclass

from tokenmill.kv_cache.manager import KVCacheManager
from tokenmill.kv_cache.sliding import SlidingTable

LEASE_SECONDS = 30.0  # From its start, and from each read.


@dataclass(eq=False)
class Lease:
    """A hold on a prompt's cached blocks, until it is released or its deadline passes."""

    id: str
    keys: list[bytes]
    blocks: list[int]
    sliding: list[SlidingTable]
    track: int  # Its request's, in the trace.
    deadline: float
    released: bool = False  # Any thread may set it.

    def renew(self) -> None:
        self.deadline = time.monotonic() + LEASE_SECONDS


class Leases:
    """The open leases. Any thread may look at them: one ends before its blocks can change."""

    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache
        self.open: dict[str, Lease] = {}

    def grant(self, keys: list[bytes], track: int) -> Lease:
        """Of as many of the first blocks as are cached."""
        blocks, sliding = self._cache.find(keys)
        self._cache.hold(blocks, sliding)
        lease = Lease(secrets.token_hex(16), keys[: len(blocks)], blocks, sliding, track, 0)
        lease.renew()
        self.open[lease.id] = lease
        return lease

    def sweep(self) -> list[Lease]:
        """Ends those that are released or overdue."""
        now = time.monotonic()
        ended = [one for one in self.open.values() if one.released or one.deadline < now]
        for lease in ended:
            del self.open[lease.id]
            self._cache.release(lease.blocks, lease.sliding)
        return ended
