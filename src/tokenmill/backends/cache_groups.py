"""What each layer keeps of a sequence, and which layers keep it together.

A cache is made of blocks of 16 positions. Layers that need the same blocks of a sequence form a
group, with one pool of blocks, and one block table for each sequence. A model may have any mix:

- Group 0 keeps every block. It has the layers of full attention, and exists even without any.
- Each length of window has a group, which keeps the blocks that the window still reaches.
- Layers with a state have a group. A block holds its tokens' updates and, once it is full, the
  state at its end. A span starts from the block before its first, and replays its own block's
  earlier updates, so a rejected draft token leaves nothing to undo. Blocks that it only passes
  through may be absent.
- Cross-attention has the last group. Its blocks are those of a span's source, which an encoder
  writes and the decoder only reads.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Literal, NamedTuple

from tokenmill.backends.interface import BLOCK_SIZE, Span
from tokenmill.host import ceil_div


class CacheGroup(NamedTuple):
    """Which of a sequence's blocks some layers need. By default, all."""

    window: int | None = None
    is_state: bool = False
    is_source: bool = False

    @property
    def lookback(self) -> int | None:
        """How many tokens before its first a span reads. None for all."""
        if self.is_state:
            return BLOCK_SIZE
        return self.window - 1 if self.window else None

    def required(self, span: Span) -> range:
        """The places in its block table that a span must have a block for."""
        start = 0 if self.lookback is None else max(0, span.position - self.lookback)
        end = span.position if self.is_state else span.position + span.length
        return range(start // BLOCK_SIZE, ceil_div(end, BLOCK_SIZE))


class CacheSpec(NamedTuple):
    """One layer's cache. A backend keeps the layers with equal specs in one array."""

    kind: Literal["kv", "entries", "convolution", "recurrence"]
    shape: tuple[int, ...]
    group: CacheGroup


class CacheLayout:
    """Gives each layer its place. `sources` has, for one that shares another's cache, that layer.

    With `scratch`, sequences are whole, so layers that share nothing take turns in one place. A
    layer whose cache other ops read is its own source. A pipeline's stage has all the `groups` of
    its model, even those in which it has no layer.
    """

    def __init__(
        self,
        specs: Mapping[Hashable, CacheSpec],
        sources: Mapping[Hashable, Hashable],
        scratch: bool = False,
        groups: Iterable[CacheGroup] = (),
    ) -> None:
        own = (spec.group for spec in specs.values())
        self.groups = list(dict.fromkeys([CacheGroup(), *groups, *own]))
        self.index: dict[Hashable, int] = {}  # Of each layer, in its spec's array.
        owners: dict[CacheSpec, dict[Hashable, int]] = {spec: {} for spec in specs.values()}
        for layer, spec in specs.items():
            owner = sources.get(layer, layer)
            if scratch and owner not in sources.values() and not spec.group.is_source:
                owner = None
            self.index[layer] = owners[spec].setdefault(owner, len(owners[spec]))
        self.layers = {spec: len(own) for spec, own in owners.items()}

    def number(self, spec: CacheSpec) -> int:
        """Of its group."""
        return self.groups.index(spec.group)

    def specs(self, group: int) -> list[CacheSpec]:
        return [spec for spec in self.layers if spec.group == self.groups[group]]

    def scratch_counts(self, blocks: int) -> list[int]:
        """Each group's blocks. A whole sequence starts from no state, and need not keep one.

        A source's KV goes into the decoder's blocks.
        """
        return [0 if group.is_state or group.is_source else blocks for group in self.groups]

    def scratch_span(self, length: int, blocks: list[int]) -> Span:
        """A whole sequence, on blocks of the same numbers in each group that has any."""
        table = dict(enumerate(blocks))
        return Span(0, length, blocks, [{} if one.is_state else table for one in self.groups[1:]])

    def encoder_spans(self, spans: list[Span]) -> list[Span]:
        """With their tables. Those of sources come with theirs, in the decoder's cache."""
        if self.groups[-1].is_source:
            return spans
        return [
            self.scratch_span(span.length, span.blocks)._replace(coordinates=span.coordinates)
            for span in spans
        ]
