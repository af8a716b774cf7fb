"""What a soak found."""

import itertools
import logging
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field

logger = logging.getLogger(__name__)

CHECKS = (
    *("5xx", "hangs", "differing bits", "wrong refusals", "broken replies"),
    *("starved key", "tracebacks", "leaked blocks", "memory cap", "memory growth"),
)
WARM_UP_SECONDS = 300  # So long does the server keep a background response's events.
MOST_GROWTH = 16_000_000


@dataclass
class Report:
    seconds: float = 0
    requests: Counter[str] = field(default_factory=Counter)  # By scenario.
    behaviours: Counter[str] = field(default_factory=Counter)
    replays: Counter[str] = field(default_factory=Counter)  # By scenario.
    # The hostile key's statuses, by scenario.
    hostile: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    bystander_clients: int = 0
    peak_bytes: int = 0
    metrics: dict[str, float] = field(default_factory=dict)  # The server's, after the last round.
    memory: list[tuple[float, int]] = field(default_factory=list)  # Seconds and resident bytes.
    failures: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # By check.

    def fail(self, check: str, detail: str) -> None:
        logger.error(f"{check}: {detail}")
        self.failures[check].append(detail)

    def warm_memory(self) -> list[tuple[float, int]]:
        warm = max(WARM_UP_SECONDS, self.seconds / 3)
        return [sample for sample in self.memory if sample[0] >= warm]

    def growth(self) -> float | None:
        """Bytes gained after the warm-up, along a fitted line. None if the run was too short.

        The slope is the median over all pairs of samples (Theil-Sen), since a round of hostile
        traffic can leave one sample far above its neighbours.
        """
        if len(samples := self.warm_memory()) < 3:
            return None
        pairs = itertools.combinations(samples, 2)
        slope = statistics.median((b[1] - a[1]) / (b[0] - a[0]) for a, b in pairs)
        return slope * (samples[-1][0] - samples[0][0])

    def close(self) -> None:
        if (growth := self.growth() or 0) > MOST_GROWTH:
            self.failures["memory growth"].append(f"{growth / 1e6:.1f} MB after the warm-up")
