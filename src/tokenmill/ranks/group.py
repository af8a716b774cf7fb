"""The engine's hold on its ranks' processes: calls to them, and the watch on their heartbeats."""

import contextlib
import io
import itertools
import logging
import os
import pickle
import select
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tokenmill.backends.interface import DeviceFault
from tokenmill.errors import SetupError
from tokenmill.ranks.channel import Channel, PeerLost
from tokenmill.ranks.heartbeats import LOOK_SECONDS, HeartbeatMonitor
from tokenmill.ranks.launcher import Launcher

logger = logging.getLogger(__name__)

Calls = bytes | Mapping[int, bytes]  # One call for every rank, or some ranks' own by number.


def encode(method: str, *arguments: Any) -> bytes:
    """A call of a method of `RankWorker`, or of its backend."""
    return pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)


def encode_model(method: str, *arguments: Any) -> bytes:
    """As `encode`, for graphs, tensors and adapters, which may hold functions and paths."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, Path):  # A Ray node has another working directory.
                return Path, (str(value.absolute()),)
            return super().reducer_override(value)

    Pickler(call := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump((method, arguments))
    return call.getvalue()


class RankGroup:
    """Running ranks, by number. Once one has died or hung, all end, and calls raise `DeviceFault`.

    Only one thread at a time may `call` or `step`. Any may `call_beside`.
    """

    def __init__(self, launcher: Launcher) -> None:
        with ExitStack() as until:
            launched = launcher.launch(until)
            self._until = until.pop_all()
        self.sites = [site for site, _ in launched]
        self.fault: str | None = None
        self._sockets = [sockets for _, sockets in launched]
        self._steps = [Channel(one.steps) for one in self._sockets]
        self._blocks = [Channel(one.blocks) for one in self._sockets]
        self._process, self._ending = os.getpid(), threading.Event()
        self._beside, self._in_step = threading.Lock(), False
        self._on_cpu = self.sites[0].device == "cpu"
        self._watch = threading.Thread(target=self._run_watch, name="tokenmill-ranks", daemon=True)
        self._watch.start()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Any error within ends the ranks. The loss of one refuses the start."""
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, DeviceFault | PeerLost):
                raise SetupError(f"the model did not load, since {self.fault}") from error
            raise

    def connect(self) -> None:
        """Connects the ranks to each other."""
        with ExitStack() as meanwhile:
            if any(site.machine for site in self.sites):
                [rendezvous] = self.call({0: encode("host_rendezvous")})
            else:
                folder = meanwhile.enter_context(tempfile.TemporaryDirectory(prefix="tokenmill-"))
                rendezvous = f"{folder}/rendezvous"
            self.call(encode("connect", rendezvous))

    def call(self, calls: Calls) -> list[Any]:
        """Each rank's result. The first error ends them all, since others may wait for that one."""
        results, errors = self._exchange(self._steps, calls, until_error=True)
        if errors:
            number, error = errors[0]
            self._fail(number, f"failed with {type(error).__name__}: {error}")
            raise error
        return results

    def step(self, calls: Calls) -> list[Any]:
        """As `call`. Over gloo, though, the ranks connect again after an error, and can go on."""
        # A GPU's ranks may rest while Triton compiles, and its backend has a patience of its own.
        self._in_step = self._on_cpu
        try:
            results, errors = self._exchange(self._steps, calls, until_error=not self._on_cpu)
            if not errors:
                return results
            number, error = min(errors, key=lambda pair: isinstance(pair[1], PeerLost))
            if self._on_cpu and not isinstance(error, PeerLost | DeviceFault):
                self.connect()
                raise error
            raise self._fail(number, f"failed with {type(error).__name__}: {error}") from error
        finally:
            self._in_step = False

    def call_beside(self, calls: Calls) -> list[Any]:
        """On the ranks' second threads, while steps go on."""
        with self._beside:
            results, errors = self._exchange(self._blocks, calls, until_error=False)
        if errors:
            raise errors[0][1]
        return results

    def close(self) -> None:
        """Returns once this machine's ranks have ended."""
        if os.getpid() != self._process:  # A forked child is on its way out.
            return
        self._end("the ranks have been shut down")
        if threading.current_thread() is not self._watch:  # The collector can run on any thread.
            self._watch.join()

    def _exchange(
        self, channels: Sequence[Channel], calls: Calls, until_error: bool
    ) -> tuple[list[Any], list[tuple[int, Exception]]]:
        """Results in order of rank, and errors in the order in which they came."""
        if self.fault:
            raise DeviceFault(self.fault)
        if isinstance(calls, bytes):
            calls = dict.fromkeys(range(len(channels)), calls)
        results: dict[int, Any] = {}
        errors: list[tuple[int, Exception]] = []
        waiting: dict[int, int] = {}  # Ranks' numbers, by descriptor.
        poll, number = select.poll(), 0
        try:
            for number, call in calls.items():
                channels[number].send(call)
                waiting[channels[number].fileno()] = number
                poll.register(channels[number], select.POLLIN)
            while waiting and not (errors and until_error):
                if not (ready := poll.poll(1000 * LOOK_SECONDS)) and self.fault:
                    raise ConnectionAbortedError  # Its descriptors may be other files' by now.
                for descriptor, _ in ready:
                    poll.unregister(descriptor)
                    number = waiting.pop(descriptor)
                    results[number], error = pickle.loads(channels[number].receive())
                    if error:
                        errors.append((number, error))
        except (OSError, ValueError):  # The second is for a socket that has been closed.
            raise self._fail(number, "has died") from None
        except BaseException as error:  # The replies that are left would answer the next call.
            self._fail(number, f"was left in a call by {type(error).__name__}")
            raise
        return [results.get(number) for number in calls], errors

    def _fail(self, number: int, what: str) -> DeviceFault:
        where = f" on {site.address}" if (site := self.sites[number]).machine else ""
        return self._end(f"rank {number}{where} {what}")

    def _end(self, why: str) -> DeviceFault:
        self.fault = self.fault or why
        self._ending.set()
        return DeviceFault(self.fault)

    def _run_watch(self) -> None:
        monitor = HeartbeatMonitor([sockets.heartbeats for sockets in self._sockets])
        while not self._ending.wait(LOOK_SECONDS):
            for number in range(len(self.sites)):
                if not self.fault and (problem := monitor.problem(number)):
                    logger.error(self._fail(number, problem))
            if not self.fault and monitor.is_stuck(self._in_step):
                logger.error(self._end("a step has hung: no rank is working on it"))
        for one in itertools.chain(*self._sockets):
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)  # This wakes any thread that waits on it.
        self._until.close()
