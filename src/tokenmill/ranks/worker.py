"""What a rank's process does for the engine."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tokenmill import host
from tokenmill.backends.graph import Graph
from tokenmill.backends.interface import (
    Backend,
    BackendFactory,
    Batch,
    Results,
    Rows,
    SampledToken,
    SampleRequest,
)
from tokenmill.backends.shards.factory import RankFactory
from tokenmill.backends.shards.ranks import Rank
from tokenmill.errors import SetupError
from tokenmill.options import Options, format_size
from tokenmill.ranks.cores import take_cores
from tokenmill.ranks.launcher import Rendezvous, Site, measure
from tokenmill.ranks.tables import SentSpan, TableReceiver
from tokenmill.weights.adapter import LoRAAdapter
from tokenmill.weights.identity import VERSION, WeightsHash
from tokenmill.weights.tensor import Tensors

if TYPE_CHECKING:
    from tokenmill.ranks.peers import TorchPeers


class RankWorker:
    """One rank's backend. The engine calls its methods by name, from `join` on in this order."""

    _backend: Backend
    _results: Results
    _touching: Iterator[None]

    def __init__(self) -> None:
        self._peers: TorchPeers | None = None
        self._adapters: dict[int, LoRAAdapter] = {}
        self._tables = TableReceiver()

    def call(self, method: str, arguments: Sequence[object]) -> object:
        """A method that it lacks, such as `read_blocks`, is its backend's."""
        target = self if hasattr(self, method) else self._backend
        return getattr(target, method)(*arguments)

    def join(self, rank: Rank, site: Site, neighbours: Sequence[Rank], log_level: int) -> str:
        """Takes its place, and gives its version of tokenmill."""
        handler, logger = logging.StreamHandler(), logging.getLogger("tokenmill")
        name = f"rank {rank.stage * rank.shards + rank.shard}"
        handler.setFormatter(logging.Formatter(f"{name}: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(log_level)
        self._rank, self._site = rank, site
        cores = take_cores(rank, neighbours) if site.device == "cpu" else 1
        self._threads = site.threads or cores
        with host.no_collections():
            from tokenmill.ranks.peers import TorchPeers  # It takes seconds to import torch.

        self._peers = TorchPeers(rank, site.address, site.device, self._threads)
        return VERSION

    def host_rendezvous(self) -> Rendezvous:
        assert self._peers
        return self._peers.host_rendezvous()

    def connect(self, rendezvous: Rendezvous) -> None:
        assert self._peers
        self._peers.connect(rendezvous)

    def disconnect(self) -> None:
        """After an error, so that no other rank waits for this one. NCCL itself might wait."""
        if self._peers and self._site.device == "cpu":
            self._peers.disconnect()

    def measure(self) -> tuple[int, int]:
        return measure(self._site.device)

    def plan(
        self,
        options: Options,
        graph: Graph,
        factory_for: Callable[[Options, Graph], BackendFactory],
        tensors: Tensors,
    ) -> str:
        """Gives what about its device bears on the bits."""
        options = replace(options, device=self._site.device, threads=self._threads)
        own = functools.partial(factory_for, options)
        self._factory, self._tensors = RankFactory(graph, self._rank, own, self._peers), tensors
        return str(self._factory.kernels)

    def hash_files(self) -> list[str]:
        try:
            return WeightsHash(self._tensors).result()
        except OSError as error:
            raise SetupError(
                f"the node {self._site.address} cannot read {error.filename} ({error.strerror}); "
                "each node needs the model's files at the same path"
            ) from None

    def open(
        self, context: int, usable_ids: int, calibration: list[int]
    ) -> tuple[bool, str | None]:
        """Gives the backend's `runs_ahead` and `digest`."""
        self._backend = self._factory.open(self._tensors, context, usable_ids, calibration)
        del self._tensors
        logging.getLogger(__name__).info(
            f"{format_size(self._factory.weight_bytes)} of weights, {self._factory.name}"
        )
        host.freeze_objects()  # All ranks would wait for one's pass over torch.
        return self._backend.runs_ahead, self._backend.digest

    def start_touching(self, first: int) -> None:
        self._touching = self._backend.touch_blocks(first)

    def touch(self) -> bool:
        """Does one piece, or says that none is left."""
        return any(True for _ in self._touching)

    def update_adapters(self, new: dict[int, LoRAAdapter], dropped: list[int]) -> None:
        for number in dropped:
            self._adapters.pop(number, None)
        self._adapters |= new

    def forward(
        self, batch: Batch, spans: list[SentSpan], adapted: list[tuple[range, int]]
    ) -> None:
        batch.spans = self._tables.unpack(spans)
        batch.adapted = [(rows, self._adapters[number]) for rows, number in adapted]
        self._backend.forward(batch)

    def sample(self, requests: list[SampleRequest], waits: bool) -> list[SampledToken | None]:
        self._results = self._backend.sample(requests)
        return self.results() if waits else []

    def results(self) -> list[SampledToken | None]:
        """Every shard has them, and the first answers."""
        results = self._results()
        return [] if self._rank.shard else results

    def logits(self, rows: list[int]) -> Rows | None:
        logits = self._backend.logits(rows)
        return None if self._rank.shard else logits
