"""How much of the engine's time each tenant has had. A tenant is an API key."""

import math
from collections.abc import Collection, Iterable

_HEAD_START = 1e-6  # Seconds. A newcomer goes before the tenant that it has drawn level with.
_MEMORY = 30.0  # For so many seconds of steps after a tenant's last, it is expected back.


class FairShare:
    """Each tenant's seconds of steps. Only time had while others wanted it counts."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._last_leader: str | None = None
        self._alone = math.inf  # The seconds for which that tenant has led every step.

    def join(self, tenant: str, active: Collection[str]) -> None:
        """An idle tenant starts level with the active one that has had the least."""
        if tenant not in active:
            level = min(map(self.of, active), default=max(self._seconds.values(), default=0))
            self._seconds[tenant] = max(self._seconds.get(tenant, -1), level - _HEAD_START)

    def of(self, tenant: str) -> float:
        return self._seconds[tenant]

    @property
    def contended(self) -> bool:
        """Whether more than one tenant has led a step lately."""
        return self._alone < _MEMORY

    def charge(self, tenant: str, seconds: float, running: Iterable[str]) -> None:
        """For a step that `tenant` led. One that was running and had nothing to do keeps up."""
        for other in running:
            self._seconds[other] = max(self.of(other), self.of(tenant))
        self._seconds[tenant] += seconds
        self._alone = self._alone + seconds if self._last_leader in (None, tenant) else 0
        self._last_leader = tenant
