"""Messages between an actor and its writer. They are mostly frames, so they are copied as little as possible."""

import select
import socket
from collections.abc import Sequence
from contextlib import suppress

from apex.replay.buffers import Buffers

_HEAD = 8
_WORTH_JOINING = 128 << 10
_SOCKET_BUFFER = 4 << 20


class MessageSocket:
    """One end of a socket pair. A message is its length, and then its bytes."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._buffers = Buffers()
        with suppress(OSError):  # The system may allow less.
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)

    def send(self, parts: Sequence[bytes | memoryview]) -> None:
        size = sum(map(len, parts))
        whole = [size.to_bytes(_HEAD, "little"), *parts]
        for part in whole if size > _WORTH_JOINING and size > 4096 * len(parts) else [b"".join(whole)]:
            self._socket.sendall(part)

    def poll(self, timeout: float = 0) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(1000 * timeout))

    def receive(self) -> memoryview:
        """Raises `EOFError` once the other end is closed."""
        return self._read(int.from_bytes(self._read(_HEAD), "little"))

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> memoryview:
        message, filled = self._buffers.take(1 << size.bit_length()).data[:size], 0
        while filled < size:
            if not (count := self._socket.recv_into(message[filled:], 0, socket.MSG_WAITALL)):
                raise EOFError
            filled += count
        return message
