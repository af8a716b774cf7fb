"""Something that open requests hold, such as slots or bytes, shared fairly among keys."""

import collections
import contextlib
from collections.abc import Callable

from tokenmill.errors import RequestError

IsBelowShare = Callable[[int], bool]  # `AdmissionLimiter.is_below_share`, for one tenant.


class AdmissionLimiter:
    """A limit on what open requests hold in all, with an equal share for each key.

    A key alone may fill it. Once it is full, each key may still take up to its share. Nothing is
    taken back from a key that came first, so the total can exceed `size` until its requests end.
    """

    def __init__(self, size: int, refusal: str = "") -> None:
        self.size, self._refusal = size, refusal
        self.taken, self.held = 0, collections.Counter[str]()

    def is_below_share(self, tenant: str, size: int, counted: int = 0) -> bool:
        """Whether other tenants are here, and this one has less than its share of `size`.

        `counted` is what the request that asks has taken already.
        """
        others = len(self.held) - (tenant in self.held)
        return others > 0 and self.held[tenant] - counted < max(size // (others + 1), 1)

    def check(self, tenant: str, needs: int = 1) -> None:
        share = max(self.size // (len(self.held) + (tenant not in self.held)), 1)
        if max(self.size - self.taken, share - self.held[tenant]) < needs:
            raise RequestError(self._refusal, code="queue_full")

    def take(
        self, tenant: str, amount: int, until: contextlib.ExitStack, *, needs: int | None = 1
    ) -> None:
        """It may overdraw, as long as the tenant has room for `needs`. None is never refused."""
        if needs is not None:
            self.check(tenant, needs)
        self._add(tenant, amount)
        until.callback(self._add, tenant, -amount)

    def _add(self, tenant: str, amount: int) -> None:
        self.taken += amount
        self.held[tenant] += amount
        if not self.held[tenant]:
            del self.held[tenant]
