"""Messages between the engine and one rank."""

import socket
import struct

_LENGTH = struct.Struct("<Q")


class PeerLost(Exception):
    """A rank could not reach another, most likely because that one has failed."""


class Channel:
    """Whole messages on a stream socket. Once either end has closed, calls raise `OSError`."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: bytes) -> None:
        head = _LENGTH.pack(len(message))
        sent = self._socket.sendmsg([head, message])  # One call, so that the reader wakes once.
        if sent < len(head) + len(message):
            self._socket.sendall(head[sent:])
            self._socket.sendall(memoryview(message)[max(0, sent - len(head)) :])

    def receive(self) -> bytearray:
        return self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))

    def _read(self, size: int) -> bytearray:
        rest = memoryview(message := bytearray(size))
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise ConnectionResetError("the other end has closed")
            rest = rest[count:]
        return message


def listen(address: str) -> socket.socket:
    """On a free port, at that address alone."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family)
