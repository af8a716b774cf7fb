"""The standard workloads, which `tokenmill info` estimates and `tokenmill bench` measures."""

from dataclasses import dataclass
from typing import Literal

# Prompt tokens up to the first token; output tokens after it; or output tokens over the whole run.
Measure = Literal["prefill", "decode", "whole"]


@dataclass(frozen=True)
class Workload:
    """In each turn, each stream adds `new` tokens to its history and asks for `output` more."""

    new: int
    output: int
    streams: int = 1
    turns: int = 1
    prefix: int = 0  # Shared by the streams, and cold at the start.

    def tokens(self, measure: Measure) -> int:
        whole = self.streams * self.turns * self.output
        return {"prefill": self.new, "decode": self.output - 1, "whole": whole}[measure]


FIGURES: dict[str, tuple[Workload, Measure]] = {
    "prefill": (Workload(512, 1), "prefill"),
    "decode": (Workload(32, 128), "decode"),
    "prefill_4k": (Workload(4096, 64), "prefill"),
    "decode_4k": (Workload(4096, 64), "decode"),
    "decode_16k": (Workload(16_000, 64), "decode"),
    "batch": (Workload(128, 128, streams=32), "whole"),
    "batch_128": (Workload(128, 128, streams=128), "whole"),
    "agents": (Workload(96, 48, streams=8, turns=3, prefix=2048), "whole"),
}


def default_names(device: str) -> list[str]:
    """The workloads that run when none is named. The others take too long."""
    slow = {"decode_16k", "batch_128"} if device == "cpu" else {"decode_16k"}
    return [name for name in FIGURES if name not in slow]
