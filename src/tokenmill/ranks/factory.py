"""Opens a model on several ranks."""

import functools
import logging
from collections.abc import Callable

from xxhash import xxh3_128_hexdigest

from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import Backend, BackendFactory, Encoder
from tokenmill.backends.shards.factory import RankFactory
from tokenmill.backends.shards.ranks import Rank
from tokenmill.errors import SetupError
from tokenmill.options import ONE_RANK, Options
from tokenmill.ranks.backend import ShardedBackend
from tokenmill.ranks.group import RankGroup, encode, encode_model
from tokenmill.ranks.launcher import Launcher
from tokenmill.weights.draft_heads import TokenIds
from tokenmill.weights.identity import VERSION, WeightsHash
from tokenmill.weights.tensor import Tensors

logger = logging.getLogger(__name__)


class ShardedFactory(BackendFactory):
    """The `BackendFactory` of tensor shards and pipeline stages. Each `open` starts new ranks.

    `factory_for` makes one device's factory. The ranks call it too, so it must be picklable.
    """

    def __init__(
        self,
        options: Options,
        graph: Graph,
        factory_for: Callable[[Options, Graph], BackendFactory],
        launcher: Launcher,
    ) -> None:
        if graph.longest_source:
            raise SetupError(f"an encoder-decoder runs on one rank; {ONE_RANK}")
        self._model, self.launcher = (options, graph, factory_for), launcher
        self._shards = shards = options.tensor_parallel_size
        stages, own = options.pipeline_parallel_size, functools.partial(factory_for, options)
        self._ranks = [Rank(s, shards, at, stages) for at in range(stages) for s in range(shards)]
        self.parts = [RankFactory(graph, rank, own) for rank in self._ranks]  # They only plan.
        self._whole = whole = own(graph)
        self.kernels, self.cache_bits = whole.kernels, whole.cache_bits
        self.max_rows = whole.max_rows
        self.weight_bytes = sum(part.weight_bytes for part in self.parts)
        self.block_bytes = list(map(sum, zip(*(p.block_bytes for p in self.parts), strict=True)))
        counts = {"tensor shards": shards, "stages": stages}
        self.name = " in each of ".join(f"{n} {what}" for what, n in counts.items() if n > 1)

    def hint(self) -> str | None:
        return self._whole.hint()

    def open(
        self, tensors: Tensors, context: int, usable_ids: int, calibration: list[int]
    ) -> ShardedBackend:
        group = RankGroup(self.launcher)
        with group.starting():
            self._join(group)
            self._plan(group, tensors)
            opened = group.call(encode("open", context, usable_ids, calibration))
        ahead, digests = zip(*opened, strict=True)
        digest = xxh3_128_hexdigest(repr(digests).encode()) if any(digests) else None
        sizes = [part.block_bytes for part in self.parts]
        return ShardedBackend(group, self._shards, sizes, all(ahead), digest)

    def open_head(
        self, tensors: Tensors, context: int, usable_ids: int, target: Backend, ids: TokenIds | None
    ) -> Backend:
        raise NotImplementedError("a draft head runs on one rank")

    def open_encoder(
        self, tensors: Tensors, context: int, blocks: int, decoder: Backend | None = None
    ) -> Encoder:
        raise NotImplementedError("an encoder runs on one rank")

    def _join(self, group: RankGroup) -> None:
        """Connects the ranks, and measures each GPU, now that NCCL has its buffers there."""
        sites, calls = dict(zip(self._ranks, group.sites, strict=True)), {}
        for number, (rank, site) in enumerate(sites.items()):
            neighbours = [other for other in sites if sites[other].machine == site.machine]
            calls[number] = encode("join", rank, site, neighbours, logger.getEffectiveLevel())
        _check_alike(group, group.call(calls), VERSION, "version of tokenmill")
        group.connect()
        gpus = [number for number, site in enumerate(group.sites) if site.device != "cpu"]
        measured = group.call(dict.fromkeys(gpus, encode("measure")))
        for number, (free, total) in zip(gpus, measured, strict=True):
            group.sites[number] = group.sites[number]._replace(free=free, total=total)

    def _plan(self, group: RankGroup, tensors: Tensors) -> None:
        """The fingerprint names the engine's device and files, so every rank must have the same."""
        kernels = group.call(encode_model("plan", *self._model, tensors))
        _check_alike(group, kernels, self.kernels, "device")
        by_machine = {site.machine: n for n, site in enumerate(group.sites) if site.machine}
        elsewhere = by_machine.values()  # One rank on each other machine.
        if not elsewhere:
            return
        own = WeightsHash(tensors)
        hashes = group.call(dict.fromkeys(elsewhere, encode("hash_files")))
        for number, theirs in zip(elsewhere, hashes, strict=True):
            if theirs != own.result():
                raise SetupError(
                    f"the model's files on the node {group.sites[number].address} differ from "
                    "those here; give each node the same ones at the same path"
                )


def _check_alike(group: RankGroup, found: list[str], own: str, what: str) -> None:
    for number, (site, theirs) in enumerate(zip(group.sites, found, strict=True)):
        if theirs != own:
            raise SetupError(
                f"the {what} of rank {number} at {site.address} is {theirs}, but the engine's is "
                f"{own}; all must be alike"
            )
