"""The servers behind a URL: connections to each, and which of them holds which key if they are a cluster."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from random import SystemRandom
from typing import Any

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.retry import Retry

from apex.client import with_owner_login
from apex.store.address import ROOT

Argument = bytes | str | int | float
Command = Sequence[Argument]

_pack: Callable[[Any], bytes] = hiredis.pack_command
_ONE_PER_THREAD = 2**31  # As many connections as are asked for. redis-py 8 would stop at 100.
_PIECE_BYTES = 128 << 10
# A proxy or a tunnel may take in this much at once, and pass it on at this rate, while nothing comes back.
_HIDDEN_BYTES = 8 << 20
_HIDDEN_BYTES_PER_SECOND = 400_000

_slot = lru_cache(4096)(lambda key: key_slot(key.encode()))


class Node:
    """Connections to one server.

    It goes below redis-py's client, which spends longer on a batch's arguments than the server does.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = with_owner_login(options)
        self._pools: dict[int, redis.ConnectionPool] = {}  # By process id, since a fork may copy a pool's lock held.
        self.host: str = options.get("host", "127.0.0.1")

    def send(self, commands: Sequence[Command]) -> Callable[[], list[Any]]:
        """Send commands, and return a function that waits for the replies. That raises, also if the sending failed."""
        packed = b"".join(map(_pack, map(tuple, commands)))
        pool = self._pool()
        size = len(packed)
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
        pid = os.getpid()
        if pid not in self._pools:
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


class Topology:
    """Routes keys to nodes. Until `discover` is called, the URL's server gets them all. Thread-safe."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._seed = Node(options)
        self._options = dict(options)
        if self._options.pop("path", None):  # The other nodes of a cluster are reached by TCP.
            del self._options["connection_class"]
        self._nodes: dict[tuple[str, int], Node] = {}
        self._owners: list[Node] = []
        self.primaries = [self._seed]

    @property
    def is_cluster(self) -> bool:
        return bool(self._owners)

    @property
    def addresses(self) -> list[tuple[str, int]]:
        """The nodes of the cluster, replicas included."""
        return list(self._nodes)

    def join(self, addresses: Sequence[tuple[str, int]]) -> None:
        """Start from another process's `addresses`, since the node that the URL names may be gone by now."""
        for address in addresses:
            self._node(*address)
        if addresses:
            self.discover()

    def owner(self, key: str) -> Node:
        return self._owners[_slot(key)] if self._owners else self._seed

    def route(self, commands: Sequence[Command]) -> dict[Node, list[int]]:
        """Group commands' indices by node. One without a key, such as TIME, goes where the one before does."""
        if not self._owners:
            return {self._seed: list(range(len(commands)))}
        routes: dict[Node, list[int]] = {}
        node = self.primaries[0]
        for index, command in enumerate(commands):
            key = next((word for word in command[1:4] if isinstance(word, str) and word.startswith(ROOT)), None)
            node = self.owner(key) if key else node
            routes.setdefault(node, []).append(index)
        return routes

    def discover(self, *, avoid: Node | None = None) -> None:
        """Read the cluster's slots from any node that answers. If none does, the old map stays."""
        others = [node for node in list(self._nodes.values()) if node is not avoid]
        for node in [*SystemRandom().sample(others, min(3, len(others))), self._seed]:
            with suppress(redis.ConnectionError, redis.TimeoutError):
                (ranges,) = node.send([("CLUSTER", "SLOTS")])()
                if ranges:
                    return self._adopt(ranges, node)
        return None

    def close(self) -> None:
        for node in [self._seed, *self._nodes.values()]:
            node.close()

    def _adopt(self, ranges: list[Any], source: Node) -> None:
        owners = [source] * REDIS_CLUSTER_HASH_SLOTS
        primaries = []
        for first, last, *servers in sorted(ranges, key=lambda entry: entry[0]):
            primary, *_ = [self._node(host.decode() if host else source.host, port) for host, port, *_ in servers]
            owners[first : last + 1] = [primary] * (last + 1 - first)
            primaries.append(primary)
        self._owners = owners
        self.primaries = list(dict.fromkeys(primaries))

    def _node(self, host: str, port: int) -> Node:
        if (host, port) not in self._nodes:
            self._nodes[host, port] = Node(self._options | {"host": host, "port": port})
        return self._nodes[host, port]
