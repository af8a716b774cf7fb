"""The workers, and their models as the server's routes use them."""

import asyncio
import collections
import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import httpx2
import msgspec

from tokenmill.cluster.wire import ModelOffer, sum_gauges
from tokenmill.engine.interface import Stats
from tokenmill.errors import RequestError
from tokenmill.frontend.model_info import ModelInfo
from tokenmill.frontend.service import Service, WeightsIdentity
from tokenmill.params import LoRARequest
from tokenmill.router.attempts import Attempts
from tokenmill.router.metrics import FleetMetrics
from tokenmill.router.picker import Picker
from tokenmill.router.remote import RemoteEngine
from tokenmill.router.response_affinity import ResponseAffinity
from tokenmill.router.settings import RouterSettings
from tokenmill.router.worker import FleetHandle, Worker, WorkerLost
from tokenmill.server.admission import IsBelowShare
from tokenmill.server.model_registry import AnyService, ModelEntry, ModelRegistry

logger = logging.getLogger(__name__)

_FIRST_CHECK_SECONDS = 5  # A worker that is still loading does not hold up the start for longer.
_Offers = dict[Worker, ModelOffer]


class _Replicas(NamedTuple):
    """The workers that offer one model alike, as a service and its engine."""

    service: Service
    engine: RemoteEngine


class Fleet:
    """A router's workers, and the `ModelProvider` over the models that they offer."""

    def __init__(self, routing: RouterSettings) -> None:
        self.routing, self.picker = routing, Picker()
        tls = httpx2.create_ssl_context()
        self._handle = FleetHandle(routing, self.picker, tls, self._add_models, self._update_offers)
        self.workers = [Worker(url, self._handle) for url in routing.urls]
        self.affinity = ResponseAffinity(self.workers)
        self.metrics = FleetMetrics(self.workers)
        self.registry = ModelRegistry[ModelEntry]([])
        self.healthy: list[Worker] = []
        # The healthy workers' offers, by a model's or an adapter's name. None has them all.
        self.offers: dict[str | None, list[tuple[Worker, ModelOffer]]] = {}
        self._replicas: dict[ModelOffer, _Replicas] = {}  # By kind.
        self._chosen: dict[str, _Replicas] = {}
        self._watches: dict[Worker, asyncio.Task[None]] = {}
        self._adding, self._stopped = asyncio.Lock(), False
        # Reading a tokenizer leaves a thread's heap in shreds, and it then tokenises slowly.
        self._reader = ThreadPoolExecutor(1, "tokenmill-model-info")

    async def start(self) -> None:
        for worker in self.workers:
            if worker not in self._watches:
                self._watches[worker] = asyncio.create_task(worker.watch())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_CHECK_SECONDS):
                for worker in list(self.workers):
                    await worker.checked.wait()

    async def change(
        self, urls: Collection[str], kind: Callable[[str, FleetHandle], Worker] = Worker
    ) -> None:
        """From now on, these are the workers."""
        for worker in [one for one in self.workers if one.url not in urls]:
            self.workers.remove(worker)
            self._watches.pop(worker).cancel()
            self.metrics.forget(worker)
            worker.fail(WorkerLost("it has left the fleet"))
            self._update_offers()
            await worker.http.aclose()
        for url in sorted(set(urls) - {worker.url for worker in self.workers}):
            worker = kind(url, self._handle)
            self.workers.append(worker)
            self.metrics.follow(worker)
            self._watches[worker] = asyncio.create_task(worker.watch())

    def new_attempts(self) -> Attempts:
        return Attempts(self.picker, self.metrics, self.routing.max_retries)

    def generates(self, model: str | None) -> bool:
        """Whether a healthy worker of ours has a generator of that name."""
        return any(offer.model_info for _, offer in self.offers.get(model or None, ()))

    def able_workers(self, model: str | None, tasks: Sequence[str]) -> list[Worker]:
        """The healthy workers to which a request for one of these tasks can be passed."""
        offers = self.offers.get(model or None, ())
        able = [worker for worker, offer in offers if offer.task in (None, *tasks)]
        if able or self.registry.lists(model):
            return list(dict.fromkeys(able))
        return [worker for worker in self.healthy if not worker.ours]  # Some take any name.

    def loaded(self) -> dict[ModelEntry, AnyService]:
        chosen = ((model, self._chosen.get(model.name)) for model in self.registry.models)
        return {model: one.service for model, one in chosen if one}

    def stats(self, model: ModelEntry) -> Stats:
        each = [one for worker in self.workers if (one := worker.models.get(model.name))]
        return replace(self.metrics.totals[model.name], **sum_gauges(each))

    def problem(self) -> str | None:
        if self._stopped:
            return "the router is stopping"
        return None if self.healthy else "no worker is healthy"

    def hold(self, model: ModelEntry, until: contextlib.ExitStack) -> asyncio.Future[AnyService]:
        if self._stopped or not (replicas := self._chosen.get(model.name)):
            why = self.problem() or f"no healthy worker has {model.name}"
            raise RequestError(why, code="unavailable")
        ready = asyncio.Future[AnyService]()
        ready.set_result(replicas.service)
        return ready

    async def refresh(self, name: str | None = None) -> None:
        """Workers tell of their changes unasked."""

    def admit(
        self, service: Service, until: contextlib.ExitStack, is_below_share: IsBelowShare
    ) -> None:
        assert isinstance(service.engine, RemoteEngine)
        service.engine.admit(until, is_below_share)

    def stop(self) -> None:
        self._stopped = True
        for replicas in self._replicas.values():
            replicas.engine.abort()

    async def _add_models(self, worker: Worker, offers: list[ModelOffer]) -> None:
        async with self._adding:
            for offer in offers:
                if offer.model_info and _kind(offer) not in self._replicas:
                    self._replicas[_kind(offer)] = await self._open(worker, offer.name)

    async def _open(self, worker: Worker, model: str) -> _Replicas:
        model_info = msgspec.json.decode(await worker.model_info(model), type=ModelInfo)
        engine = RemoteEngine(model, model_info.limits, self._handle, self.metrics)
        opening = self._reader.submit(model_info.open, engine, self.routing.allowed_media_hosts)
        service = await asyncio.wrap_future(opening)
        if model in self._chosen:
            logger.warning(
                f"{worker.url} differs from other workers in the tokenizer, template or limits "
                f"of {model}; requests go to the kind that most workers have"
            )
        return _Replicas(service, engine)

    def _update_offers(self) -> None:
        """After any change in a worker's health or models."""
        self.healthy = [worker for worker in self.workers if worker.healthy]
        # A worker that is down still lists its models, so that they give 503 and not 404.
        kinds: dict[ModelOffer, _Offers] = {}
        self.offers = {}
        for worker in self.workers:
            for offer in worker.offers:
                kinds.setdefault(_kind(offer), {})[worker] = offer
                if worker.healthy:
                    for name in None, offer.name, *offer.aliases, *dict(offer.adapters):
                        self.offers.setdefault(name, []).append((worker, offer))

        for kind, (service, engine) in list(self._replicas.items()):
            engine.set_workers(list(kinds.get(kind, ())))
            service.weights = WeightsIdentity(engine.digest())
            # A worker's offers count only once all are open, so none is dropped until then.
            if kind not in kinds and not engine.admitted and not self._adding.locked():
                del self._replicas[kind]
        chosen = _one_for_each_name(kinds)
        self.registry = ModelRegistry([_entry(kind, kinds[kind]) for kind in chosen])
        generators = {one.name: self._replicas[one] for one in chosen if one.model_info}
        self._chosen = {name: one for name, one in generators.items() if one.engine.workers}


def _kind(offer: ModelOffer) -> ModelOffer:
    """What replicas have in common. Adapters come and go while requests run."""
    return msgspec.structs.replace(offer, adapters=())


def _one_for_each_name(kinds: dict[ModelOffer, _Offers]) -> list[ModelOffer]:
    """One that is healthy, then one of our own workers', then the one that most of them have."""

    def rank(kind: ModelOffer) -> tuple[bool, bool, int]:
        healthy = sum(worker.healthy for worker in kinds[kind])
        return not healthy, not kind.task, -healthy

    best: dict[str, ModelOffer] = {}
    for kind in sorted(kinds, key=rank):
        best.setdefault(kind.name, kind)
    return [kind for kind in kinds if best[kind.name] == kind]


def _entry(kind: ModelOffer, offers: _Offers) -> ModelEntry:
    """It has every replica's adapters, each with the weights that most healthy ones give it."""
    votes = collections.Counter[tuple[str, str]]()
    for worker, offer in offers.items():
        votes.update(dict.fromkeys(offer.adapters, int(worker.healthy)))
    adapters: dict[str, LoRARequest] = {}
    for (name, digest), _ in votes.most_common():
        adapters.setdefault(name, LoRARequest(name, len(adapters) + 1, digest))
    return ModelEntry(kind.name, kind.task or "generate", kind.context, adapters, kind.aliases)
