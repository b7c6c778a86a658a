"""Which server holds which key: the one that the URL names, or the primaries of its cluster."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from random import SystemRandom
from typing import Any

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from apex.store.keys import ROOT
from apex.store.node import Command, Node

_slot = lru_cache(4096)(lambda key: key_slot(key.encode()))


class Topology:
    """It takes the server for a single one until `discover` is called. Thread-safe."""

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
        if [self._node(*address) for address in addresses]:
            self.discover()

    def owner(self, key: str) -> Node:
        return self._owners[_slot(key)] if self._owners else self._seed

    def route(self, commands: Sequence[Command]) -> dict[Node, list[int]]:
        """The positions of each node's commands. One without a key, such as TIME, goes where the one before does."""
        if not self._owners:
            return {self._seed: list(range(len(commands)))}
        routes: dict[Node, list[int]] = {}
        node = self.primaries[0]
        for position, command in enumerate(commands):
            key = next((word for word in command[1:4] if isinstance(word, str) and word.startswith(ROOT)), None)
            node = self.owner(key) if key else node
            routes.setdefault(node, []).append(position)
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
        owners, primaries = [source] * REDIS_CLUSTER_HASH_SLOTS, []
        for first, last, *members in sorted(ranges, key=lambda entry: entry[0]):
            primary, *_ = [self._node(host.decode() if host else source.host, port) for host, port, *_ in members]
            owners[first : last + 1] = [primary] * (last + 1 - first)
            primaries.append(primary)
        self._owners, self.primaries = owners, list(dict.fromkeys(primaries))

    def _node(self, host: str, port: int) -> Node:
        if (host, port) not in self._nodes:
            self._nodes[host, port] = Node(self._options | {"host": host, "port": port})
        return self._nodes[host, port]
