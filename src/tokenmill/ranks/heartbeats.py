"""How the engine tells a rank that has died or hung from one in a long step or load."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Sequence

LOOK_SECONDS = 0.25
_BEAT_SECONDS = 0.5
_START_SECONDS = 60  # For the first heartbeat, which Python's own start comes before.
_SILENT_SECONDS = 5
_STUCK_SECONDS = 10  # Longer, since ranks also rest while a slow network carries their rows.
# Whether the thread that runs steps has had any CPU time since the last of these.
_WORKED, _RESTED = b"w", b"r"


def start_heartbeats(connection: socket.socket, parent: int) -> None:
    """In a rank, on the thread that runs steps. The process then ends when the engine lets go.

    Python's own signal handler writes the heartbeats, so no call that keeps the GIL can hold them
    up. Only the new thread takes the signal.
    """
    has_clocks = hasattr(time, "pthread_getcpuclockid")  # On macOS it never seems to rest.
    clock = time.pthread_getcpuclockid(threading.get_ident()) if has_clocks else time.CLOCK_REALTIME

    def report() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        used = 0
        try:
            while os.getppid() == parent and not _is_closed(connection):
                before, used = used, time.clock_gettime_ns(clock)
                with contextlib.suppress(BlockingIOError):  # The engine has long been stopped.
                    os.write(connection.fileno(), _RESTED if used == before else _WORKED)
        finally:
            os._exit(0)

    connection.settimeout(_BEAT_SECONDS)
    connection.send(_WORKED)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.set_wakeup_fd(connection.fileno(), warn_on_full_buffer=False)
    signal.setitimer(signal.ITIMER_REAL, _BEAT_SECONDS, _BEAT_SECONDS)
    threading.Thread(target=report, name="tokenmill-heartbeats").start()


def _is_closed(connection: socket.socket) -> bool:
    try:
        return not connection.recv(1)
    except TimeoutError:
        return False


class HeartbeatMonitor:
    """In the engine. It counts its own looks and not the time, in case it has been stopped too."""

    def __init__(self, connections: Sequence[socket.socket]) -> None:
        self._connections = connections
        self._patience = [float(_START_SECONDS)] * len(connections)
        self._rested = [0.0] * len(connections)

    def problem(self, number: int) -> str | None:
        """Of one rank. To be called for each, every `LOOK_SECONDS`."""
        try:
            beats = self._connections[number].recv(1 << 16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            self._patience[number] -= LOOK_SECONDS
            return "has hung: its heartbeats have stopped" if self._patience[number] <= 0 else None
        except OSError:
            beats = b""
        self._patience[number] = _SILENT_SECONDS
        if _WORKED in beats:
            self._rested[number] = 0
        elif _RESTED in beats:
            self._rested[number] += _BEAT_SECONDS
        return None if beats else "has died"

    def is_stuck(self, in_step: bool) -> bool:
        """Whether all ranks have long rested within a step. Then each waits for something."""
        if not in_step:
            self._rested = [0.0] * len(self._rested)
        return min(self._rested) >= _STUCK_SECONDS
