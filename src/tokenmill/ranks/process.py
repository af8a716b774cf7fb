"""A rank's program. It answers the engine's calls, and ends when the engine lets go or is killed.

Its arguments are its parent's process id, and the descriptors of its `Sockets`.
"""

import os
import pickle
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from tokenmill.ranks.channel import Channel
from tokenmill.ranks.heartbeats import start_heartbeats
from tokenmill.ranks.worker import RankWorker


def main() -> NoReturn:
    parent, *descriptors = map(int, sys.argv[1:])
    steps, blocks, heartbeats = (socket.socket(fileno=number) for number in descriptors)
    for number in descriptors:  # A compiler that it starts must not keep them open.
        os.set_inheritable(number, False)
    start_heartbeats(heartbeats, parent)
    worker = RankWorker()
    threading.Thread(target=_serve, args=[worker, Channel(blocks), lambda: None]).start()
    _serve(worker, Channel(steps), worker.disconnect)


def _serve(worker: RankWorker, channel: Channel, on_error: Callable[[], None]) -> NoReturn:
    """A call is a method's name and its arguments. A reply is its result and its error."""
    try:
        while True:
            channel.send(_answer(worker, channel.receive(), on_error))
    except OSError:
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(os.EX_SOFTWARE)


def _answer(worker: RankWorker, call: bytearray, on_error: Callable[[], None]) -> bytes:
    try:
        method, arguments = pickle.loads(call)
        call.clear()  # It may hold weights.
        return pickle.dumps((worker.call(method, arguments), None), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        reply = pickle.dumps((None, _portable(error)))
    on_error()  # Only now, since the error's frames kept its connections open.
    return reply


def _portable(error: Exception) -> Exception:
    """A copy that the engine can unpickle, with this process's traceback as a note."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"In the rank's process:\n{''.join(traceback.format_exception(error))}")
    return copy


if __name__ == "__main__":
    main()
