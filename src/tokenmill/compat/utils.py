"""The small helpers that vLLM's examples import."""

import argparse
import gc
import re
import reprlib
import sys
from collections.abc import Sequence
from typing import Any


class FlexibleArgumentParser(argparse.ArgumentParser):
    """A parser that takes underscores for the hyphens in a flag's name."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), one) for one in words]
        return super().parse_known_args(words, namespace)


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    print(f"{prefix}: {reprlib.repr(embeds)}, {len(embeds)} in all")


def cleanup_dist_env_and_memory() -> None:
    """Stops the engines that the script has dropped."""
    gc.collect()
