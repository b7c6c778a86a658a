"""Connections to one server."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from apex.client import with_owner_login

Argument = bytes | str | int | float
Command = Sequence[Argument]

_pack: Callable[[Any], bytes] = hiredis.pack_command
_ONE_PER_THREAD = 2**31  # As many connections as are asked for. redis-py 8 would stop at 100.
_PIECE_BYTES = 128 << 10
# A proxy or a tunnel may take in this much at once, and pass it on at this rate, while nothing comes back.
_HIDDEN_BYTES, _HIDDEN_BYTES_PER_SECOND = 8 << 20, 400_000


class Node:
    """Goes below redis-py's client, which spends longer on a batch's arguments than the server does."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = with_owner_login(options)
        self._pools: dict[int, redis.ConnectionPool] = {}  # By process id, since a fork may copy a pool's lock held.
        self.host: str = options.get("host", "127.0.0.1")

    def send(self, commands: Sequence[Command]) -> Callable[[], list[Any]]:
        """Returns the function that waits for the replies. It is the one to raise, also if the sending failed."""
        packed = b"".join(map(_pack, map(tuple, commands)))
        pool, size = self._pool(), len(packed)
        connection: Any = None
        failure: redis.RedisError | None = None
        try:
            connection = pool.get_connection()
            _transmit(connection, packed)
        except redis.RedisError as error:
            failure = error

        def receive() -> list[Any]:
            try:
                if failure:
                    raise failure
                if size > _PIECE_BYTES:
                    connection.can_read(min(size, _HIDDEN_BYTES) / _HIDDEN_BYTES_PER_SECOND)
                return [connection.read_response() for _ in commands]
            except BaseException:
                if connection:
                    connection.disconnect()  # Replies may be left unread.
                raise
            finally:
                if connection:
                    pool.release(connection)

        return receive

    def drop_idle_connections(self) -> None:
        self._pool().disconnect(inuse_connections=False)

    def close(self) -> None:
        self._pool().disconnect()

    def _pool(self) -> redis.ConnectionPool:
        if (pid := os.getpid()) not in self._pools:
            # redis-py would otherwise resend on its own, and RESP3 would change the shape of replies.
            pool = redis.ConnectionPool(
                **self._options, protocol=2, retry=Retry(NoBackoff(), 0), max_connections=_ONE_PER_THREAD
            )
            self._pools.setdefault(pid, pool)
        return self._pools[pid]


def _transmit(connection: Any, packed: bytes) -> None:
    """Send in pieces, since each piece gets a timeout of its own."""
    if len(packed) > _PIECE_BYTES:
        # The kernel would otherwise take megabytes at once, and their slow way out would look like silence.
        with suppress(OSError, AttributeError):  # A Unix socket has no such option, and needs none.
            connection._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _PIECE_BYTES)
    view = memoryview(packed)
    connection.send_packed_command([view[at : at + _PIECE_BYTES] for at in range(0, len(view), _PIECE_BYTES)])
