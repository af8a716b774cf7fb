"""One worker as its router knows it: its health, its models, and the link if it is one of ours."""

import asyncio
import contextlib
import itertools
import logging
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import urlencode

import httpx2
import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tokenmill.cluster import auth, wire
from tokenmill.errors import RequestError
from tokenmill.router.picker import Picker, RoutingRequest
from tokenmill.router.settings import RouterSettings
from tokenmill.server.logs import one_line
from tokenmill.server.settings import is_loopback

logger = logging.getLogger(__name__)

Tokens = AsyncGenerator[wire.Token]

CHECK_SECONDS = 1.0
_IDLE_SECONDS = 2  # Some servers close an idle connection after 5.


class WorkerLost(Exception):
    """A worker is gone, or unfit."""


class _ConnectHere(connect):
    """Follows no redirect, which would take the key to another address."""

    def process_redirect(self, exc: Exception) -> Exception:
        return exc


class _Name(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Listing(msgspec.Struct):
    data: list[_Name]


@dataclass(frozen=True)
class FleetHandle:
    """What the fleet gives each worker."""

    routing: RouterSettings
    picker: Picker
    tls: ssl.SSLContext
    # Called with a worker's offers, before any of them is used.
    add_models: Callable[["Worker", list[wire.ModelOffer]], Awaitable[None]]
    changed: Callable[[], None]


class Worker:
    """A router's client for one worker, which checks its health and carries its requests."""

    has_replicas = False  # If it has, a request that it lost is worth sending to it again.

    def __init__(self, url: str, fleet: FleetHandle) -> None:
        self.url, self.load, self._fleet = url, fleet.picker.new_load(), fleet
        self.offers: list[wire.ModelOffer] = []  # The last that were known.
        self.models: dict[str, wire.ModelStatus] = {}
        self.healthy = self.draining = False
        self.role, self.transfers = "both", False
        self.checked = asyncio.Event()
        # Where requests go, and their key. Each check sets them by what the worker has proved.
        self.address, self.credentials = url, _bearer(fleet.routing.worker_key)
        self.proven = False
        # No client on top: that would keep cookies, follow redirects and add headers.
        limits = httpx2.Limits(max_connections=None, keepalive_expiry=_IDLE_SECONDS)
        self.http: httpx2.AsyncBaseTransport = httpx2.AsyncHTTPTransport(
            verify=fleet.tls, limits=limits
        )
        self._stall_seconds, self._state = fleet.routing.stall_seconds, ""
        self._ids = itertools.count()
        self._queues: dict[int, asyncio.Queue[wire.Token | Exception]] = {}
        self._outbox, self._shared_params = asyncio.Queue[bytes](), ("", "")
        self._deadlines: set[asyncio.Timeout] = set()

    @property
    def ours(self) -> bool:
        return self.load.reports

    def has_adapter(self, model: str, name: str, digest: str) -> bool:
        return any(one.name == model and (name, digest) in one.adapters for one in self.offers)

    async def watch(self) -> None:
        while True:
            try:
                await self._check()
            except Exception as error:  # Whatever answers at that address, the router goes on.
                self.fail(error)
            await asyncio.sleep(CHECK_SECONDS)

    def fail(self, error: Exception) -> None:
        """Marks it as down. Proxied replies end only if it is silent: it may be draining."""
        why = str(error) or type(error).__name__
        if isinstance(error, TimeoutError):
            why = f"it was silent for {self._stall_seconds} s"
            for deadline in self._deadlines:
                if not deadline.expired():
                    deadline.reschedule(0)
        self._fleet.picker.cleared(self.load)
        self.models = {}
        self._set_state(f"down: {why}")
        for queue in self._queues.values():
            queue.put_nowait(WorkerLost(why))
        self._queues.clear()

    @contextlib.asynccontextmanager
    async def unless_stalled(self) -> AsyncIterator[None]:
        async with asyncio.timeout(None) as deadline:
            self._deadlines.add(deadline)
            try:
                yield
            finally:
                self._deadlines.remove(deadline)

    async def tokens(self, message: wire.GenerateRequest, request: RoutingRequest) -> Tokens:
        """Yields until all choices have ended, or raises a refusal. Closing it aborts the rest."""
        id, choices = next(self._ids), request.choices
        shared = message.model, message.shared_params
        message = msgspec.structs.replace(message, id=id)
        if shared == self._shared_params:  # The worker has them from the last request.
            message.shared_params = ""
        self._outbox.put_nowait(wire.encode([message]))
        self._shared_params = shared
        self._queues[id] = queue = asyncio.Queue[wire.Token | Exception]()
        try:
            while choices:
                if isinstance(token := await queue.get(), Exception):
                    raise token
                choices -= bool(token.finish)
                yield token
        finally:
            if self._queues.pop(id, None) and choices:
                self._outbox.put_nowait(wire.encode([wire.Abort(id)]))

    async def model_info(self, model: str) -> bytes:
        return (await self._get(f"{wire.MODEL_INFO}?{urlencode({'model': model})}")).content

    async def _get(self, path: str) -> httpx2.Response:
        reply, _ = await self._fetch(self.address + path, self.credentials)
        if not reply.is_success:
            raise self._refused(path, reply.status_code)
        return reply

    async def _fetch(
        self, url: str, headers: dict[str, str]
    ) -> tuple[httpx2.Response, tuple[str, int]]:
        """The whole reply, and the socket address that it came from."""
        async with asyncio.timeout(self._stall_seconds):
            request = httpx2.Request("GET", url, headers=headers)
            async with contextlib.aclosing(await self.http.handle_async_request(request)) as reply:
                peer = reply.extensions["network_stream"].get_extra_info("server_addr")
                await reply.aread()
        return reply, peer[:2]

    def _refused(self, what: str, status: int) -> WorkerLost:
        hint = (
            "; check --cluster-secret and its release, or for another kind of server --worker-key"
        )
        return WorkerLost(f"{what} gave {status}{hint if status == 401 else ''}")

    async def _authenticate(self) -> tuple[str, int]:
        """Asks for its health and for a proof of the secret. Gives the address that answered."""
        routing = self._fleet.routing
        challenge = auth.Challenge(routing.secret) if routing.secret else None
        headers = _bearer(routing.worker_key)
        if challenge:
            headers[auth.CHALLENGE] = challenge.nonce
        reply, peer = await self._fetch(f"{self.url}/health", headers)
        if reply.is_server_error:
            raise self._refused("/health", reply.status_code)
        self.address, self.credentials, self.proven = self.url, _bearer(routing.worker_key), False
        if not (challenge and (proof := reply.headers.get(auth.PROOF))):
            return peer
        # The key then goes to the URL that was proved, and not to a name's other addresses.
        urls = [self.url, auth.socket_url(*peer)] if self.url.startswith("http:") else [self.url]
        for url in urls:
            if key := challenge.key(proof, url):
                self.address, self.credentials, self.proven = url, _bearer(key), True
                return peer
        raise WorkerLost(
            "its proof of the secret is wrong; check --cluster-secret, and behind a proxy, a "
            f"mapped port or an HTTPS name give it --advertised-url {self.url}"
        )

    async def _check(self) -> None:
        host, _ = await self._authenticate()
        reply = await self._get("/v1/models")
        self.load.reports = reply.headers.get(wire.HEADER) == wire.LINK
        if self.ours:
            if problem := wire.mismatch(wire.VERSION, reply.headers.get(wire.VERSION_HEADER, "1")):
                raise WorkerLost(problem)
            # One of ours that has no secret takes a router only on loopback.
            if self._fleet.routing.secret and not self.proven and not is_loopback(host):
                raise WorkerLost("it gave no proof of the secret; check its --cluster-secret")
            return await self._run_link()
        listing = msgspec.json.decode(reply.content, type=_Listing)
        offers = [wire.ModelOffer(one.id, context=one.max_model_len) for one in listing.data]
        if offers != self.offers:
            self.offers = offers
            self._fleet.changed()
        self._set_state("up, behind the proxy", healthy=True)

    async def _run_link(self) -> None:
        """Ends only by raising."""
        try:
            socket = await _ConnectHere(
                "ws" + self.address.removeprefix("http") + wire.LINK,
                additional_headers=self.credentials | {wire.VERSION_HEADER: wire.VERSION},
                compression=None,
                proxy=None,
                open_timeout=self._stall_seconds,
                ping_interval=None,
                max_size=wire.MAX_FRAME_BYTES,
                ssl=self._fleet.tls if self.url.startswith("https") else None,
            )
        except InvalidStatus as error:
            raise self._refused("its link", error.response.status_code) from error
        self._outbox, self._shared_params = asyncio.Queue(), ("", "")
        self.draining = False
        writer = asyncio.create_task(self._write(socket))
        try:
            while True:
                for message in wire.decode_to_router(await self._read(socket)):
                    if isinstance(message, wire.Hello):
                        await self._on_hello(message)
                    else:
                        self._on_message(message)
        except ConnectionClosed as error:
            raise WorkerLost("it has stopped" if self.draining else "its link broke") from error
        finally:
            writer.cancel()
            socket.transport.abort()

    async def _read(self, socket: ClientConnection) -> bytes:
        """It waits in two halves, so that a pause of the router's own is not a worker's silence."""
        for _ in range(2):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._stall_seconds / 2):
                    return await socket.recv(decode=False)
        raise TimeoutError

    async def _write(self, socket: ClientConnection) -> None:
        with contextlib.suppress(ConnectionClosed):
            while True:
                await socket.send(await self._outbox.get())

    async def _on_hello(self, hello: wire.Hello) -> None:
        await self._fleet.add_models(self, hello.offers)
        self.offers, self.role = hello.offers, hello.role
        self.transfers = hello.transfers and self.proven  # Others put its blocks in their caches.
        self._fleet.changed()  # It greets again whenever its models or adapters have changed.

    def _on_message(
        self, message: wire.Token | wire.RequestFailed | wire.Blocks | wire.Status
    ) -> None:
        match message:
            case wire.Token() if message.id in self._queues:
                self._queues[message.id].put_nowait(message)
            case wire.RequestFailed() if message.id in self._queues:
                refusal = RequestError(message.why, message.param, message.code)
                self._queues[message.id].put_nowait(refusal)
            case wire.Blocks():
                self._fleet.picker.apply(self.load, message)
            case wire.Status():
                self._on_status(message)

    def _on_status(self, status: wire.Status) -> None:
        if status.problem:
            raise WorkerLost(status.problem)
        load = self.load
        # The worker counts our proxied requests among the others, since they bypass the link.
        proxied = min(load.requests - len(self._queues), status.others)
        load.capacity, load.others = status.capacity + proxied, status.others - proxied
        load.set_cache(status.models.values())
        loaded = status.models.keys() != self.models.keys()
        self.models, self.draining = status.models, status.draining
        self._set_state("draining" if status.draining else "up", healthy=not status.draining)
        if loaded:
            self._fleet.changed()

    def _set_state(self, state: str, *, healthy: bool = False) -> None:
        if state != self._state:
            log = logger.info if healthy else logger.warning
            log(f"{self.url} is {one_line(state)}")
        self._state = state
        if healthy != self.healthy:
            self.healthy = healthy
            self._fleet.changed()
        self.checked.set()


def _bearer(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}
