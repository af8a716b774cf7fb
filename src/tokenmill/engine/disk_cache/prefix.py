"""A running sequence, as the disk cache knows it."""

import time
from dataclasses import dataclass, field

from tokenmill.backends.interface import BLOCK_SIZE
from tokenmill.engine.sequence import Sequence
from tokenmill.kv_cache.keys import extend_keys


@dataclass(eq=False)
class Prefix:
    """Two keys for each of a sequence's full blocks. Other threads read them, as they grow.

    `keys` find blocks in memory. They are no secret, since routers get them, and they depend on
    the model's served name. So files have `secrets`, the same chain of hashes from another root.
    """

    root: bytes
    keys: list[bytes]
    secrets: list[bytes] = field(default_factory=list)
    used_ns: int = field(default_factory=time.time_ns)
    computed: int = -1  # Its full blocks when it was last looked at, after a step.
    offered: int = 0  # So many blocks have been given to the writer.
    has_gap: bool = False  # A run could not be saved, so later ones would never be found.

    def extend(self, sequence: Sequence, blocks: int) -> None:
        media = sequence.extra_keys.media
        extend_keys(self.secrets, self.root, sequence.tokens, blocks * BLOCK_SIZE, media)
