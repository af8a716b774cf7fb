"""The workers, and their models as the server's routes use them."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import httpx2
import msgspec

from tokenmill.cluster.wire import Offer
from tokenmill.engine.interface import Stats
from tokenmill.errors import RequestError
from tokenmill.frontend.model_info import ModelInfo
from tokenmill.frontend.service import Service, WeightsIdentity
from tokenmill.params import LoRARequest
from tokenmill.router.metrics import FleetMetrics
from tokenmill.router.picker import Picker
from tokenmill.router.remote import RemoteEngine
from tokenmill.router.settings import Routing
from tokenmill.router.worker import Lost, Owner, Worker
from tokenmill.server.admission import IsOwed
from tokenmill.server.model_registry import Listed, Loaded, ModelRegistry

logger = logging.getLogger(__name__)

_FIRST_CHECK_SECONDS = 5  # A worker that is still loading does not hold up the start for longer.


class _Replicas(NamedTuple):
    """The workers that have one card."""

    service: Service
    engine: RemoteEngine


class Fleet:
    def __init__(self, routing: Routing) -> None:
        self.routing, self.picker = routing, Picker()
        tls = httpx2.create_ssl_context()
        self._owner = Owner(routing, self.picker, tls, self._learn, self._survey)
        self.workers = [Worker(url, self._owner) for url in routing.urls]
        self.metrics = FleetMetrics(self.workers)
        self.catalogue = ModelRegistry[Listed]([])
        self.healthy: list[Worker] = []
        # The healthy workers' offers, by a model's or an adapter's name. None has them all.
        self.offers: dict[str | None, list[tuple[Worker, Offer]]] = {}
        self._replicas: dict[Offer, _Replicas] = {}
        self._chosen: dict[str, _Replicas] = {}
        self._watches: dict[Worker, asyncio.Task[None]] = {}
        self._learning, self._stopped = asyncio.Lock(), False
        # Reading a tokenizer leaves a thread's heap in shreds, and it then tokenises slowly.
        self._reader = ThreadPoolExecutor(1, "tokenmill-cards")

    async def start(self) -> None:
        for worker in self.workers:
            if worker not in self._watches:
                self._watches[worker] = asyncio.create_task(worker.watch())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_CHECK_SECONDS):
                for worker in list(self.workers):
                    await worker.checked.wait()

    async def change(
        self, urls: Collection[str], kind: Callable[[str, Owner], Worker] = Worker
    ) -> None:
        """From now on, these are the workers."""
        for worker in [one for one in self.workers if one.url not in urls]:
            self.workers.remove(worker)
            self._watches.pop(worker).cancel()
            self.metrics.forget(worker)
            worker.fail(Lost("it has left the fleet"))
            self._survey()
            await worker.http.aclose()
        for url in sorted(set(urls) - {worker.url for worker in self.workers}):
            self.workers.append(worker := kind(url, self._owner))
            self.metrics.follow(worker)
            self._watches[worker] = asyncio.create_task(worker.watch())

    def generates(self, model: str | None) -> bool:
        """Whether a healthy worker of ours has a generator of that name."""
        return any(offer.card for _, offer in self.offers.get(model or None, ()))

    def lists(self, model: str | None) -> bool:
        return any(model in (one.name, *one.adapters) for one in self.catalogue.models)

    def takers(self, model: str | None, tasks: Sequence[str]) -> list[Worker]:
        """The healthy workers to which a request for one of these tasks can be passed."""
        offers = self.offers.get(model or None, ())
        takers = [worker for worker, offer in offers if offer.task in (None, *tasks)]
        if takers or self.lists(model):
            return list(dict.fromkeys(takers))
        return [worker for worker in self.healthy if not worker.ours]  # Some take any name.

    def loaded(self) -> dict[Listed, Loaded]:
        chosen = ((model, self._chosen.get(model.name)) for model in self.catalogue.models)
        return {model: one.service for model, one in chosen if one}

    def stats(self, model: Listed) -> Stats:
        each = [one for worker in self.workers if (one := worker.residents.get(model.name))]
        gauges = "blocks", "used_blocks", "running", "waiting"
        sums: dict[str, Any] = {name: sum(getattr(one, name) for one in each) for name in gauges}
        return replace(self.metrics.totals[model.name], **sums)

    def problem(self) -> str | None:
        if self._stopped:
            return "the router is stopping"
        return None if self.healthy else "no worker is healthy"

    def hold(self, model: Listed, until: contextlib.ExitStack) -> asyncio.Future[Loaded]:
        if self._stopped or not (replicas := self._chosen.get(model.name)):
            why = self.problem() or f"no healthy worker has {model.name}"
            raise RequestError(why, code="unavailable")
        (ready := asyncio.Future[Loaded]()).set_result(replicas.service)
        return ready

    def admit(self, service: Service, until: contextlib.ExitStack, is_owed: IsOwed) -> None:
        assert isinstance(service.engine, RemoteEngine)
        service.engine.admit(until, is_owed)

    def stop(self) -> None:
        self._stopped = True
        for replicas in self._replicas.values():
            replicas.engine.abort()

    async def _learn(self, worker: Worker, offer: Offer) -> None:
        async with self._learning:
            if offer in self._replicas:
                return
            card = msgspec.json.decode(await worker.card(offer.name), type=ModelInfo)
            engine = RemoteEngine(offer.name, card.limits, self._owner, self.metrics)
            opening = self._reader.submit(card.open, engine, self.routing.allowed_media_hosts)
            service = await asyncio.wrap_future(opening)
            if offer.name in self._chosen:
                logger.warning(
                    f"{worker.url} differs from other workers in the tokenizer, template, limits "
                    f"or adapters of {offer.name}; requests go to the kind that most workers have"
                )
            self._replicas[offer] = _Replicas(service, engine)

    def _survey(self) -> None:
        """After any change in a worker's health or models."""
        self.healthy = [worker for worker in self.workers if worker.healthy]
        # A worker that is down still lists its models, so that they give 503 and not 404.
        having = {offer: list[Worker]() for worker in self.workers for offer in worker.offers}
        self.offers = {}
        for worker in self.healthy:
            for offer in worker.offers:
                having[offer].append(worker)
                for name in None, offer.name, *offer.adapters:
                    self.offers.setdefault(name, []).append((worker, offer))

        for offer, (service, engine) in list(self._replicas.items()):
            engine.employ(having.get(offer, []))
            service.weights = WeightsIdentity(engine.digest())
            if offer not in having and not engine.admitted:
                del self._replicas[offer]
        offers = _one_for_each_name(having)
        self.catalogue = ModelRegistry(list(map(_listed, offers)))
        self._chosen = {one.name: self._replicas[one] for one in offers if one.card and having[one]}


def _one_for_each_name(having: dict[Offer, list[Worker]]) -> list[Offer]:
    """One that is healthy, then one of our own workers', then the one that most of them have."""
    best: dict[str, Offer] = {}
    for offer in sorted(having, key=lambda one: (not having[one], not one.task, -len(having[one]))):
        best.setdefault(offer.name, offer)
    return [offer for offer in having if best[offer.name] == offer]


def _listed(offer: Offer) -> Listed:
    adapters = {name: LoRARequest(name, id, "") for id, name in enumerate(offer.adapters, 1)}
    return Listed(offer.name, offer.task or "generate", offer.context, adapters)
