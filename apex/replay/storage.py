"""A replay as it lies in Redis: its manifest and its shards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from apex.errors import NotFoundError, UsageError
from apex.replay.blocks import Layout
from apex.replay.ids import split_ids
from apex.replay.manifest import Manifest
from apex.replay.priorities import check_priorities
from apex.replay.shard import MAX_CALL_ITEMS, Fence, Shard
from apex.store.connection import Store
from apex.store.keys import key
from apex.store.node import Command


@dataclass(frozen=True)
class Stats:
    size: int
    inserted: int
    imported: int
    """Those of the inserted that came from an import."""
    dropped: int
    """Priority updates that came too late."""
    top_priority: float
    shard_inserted: tuple[int, ...]
    epochs: tuple[int, ...]
    is_full: bool = False
    """It may never hold more, since whole blocks are evicted."""

    @property
    def received(self) -> int:
        """The items from writers."""
        return self.inserted - self.imported


class Storage:
    """What inserters and samplers share. Safe to use from several threads."""

    def __init__(self, store: Store, name: str, manifest: Manifest) -> None:
        self.store = store
        self.name = name
        self.manifest = manifest
        self.layout = Layout(manifest.fields)
        self.fence = Fence()
        self.shards = [
            Shard(store, name, uid=manifest.uid, index=index, tag=manifest.tags[index], capacity=capacity)
            for index, capacity in enumerate(manifest.shard_capacities)
        ]

    @classmethod
    def create(cls, store: Store, name: str, wanted: Manifest, *, home: str = "replay") -> "Storage":
        """Create the replay, or attach to an equal one. A creation that was cut short is completed.

        One name may have several replays, each with another `home`, which is the key of its manifest, and other tags.
        """
        store.check_server()
        home, wanted = key(name, home), wanted.spread(name, store.topology)
        _, stored = store.pipeline([("HSETNX", home, "manifest", wanted.to_json()), ("HGET", home, "manifest")])
        storage = cls(store, name, Manifest.from_json(stored))
        if differences := storage.manifest.differences(wanted):
            raise UsageError(f"replay {name!r} already exists with {'; '.join(differences)}: use another name")
        storage.complete()
        store.call("HSET", home, "ready", 1)
        return storage

    @classmethod
    def open(cls, store: Store, name: str, *, home: str = "replay") -> "Storage":
        stored, ready = store.call("HMGET", key(name, home), "manifest", "ready")
        if not ready:
            raise NotFoundError(f"there is no replay named {name!r} at {store.address}: create it first")
        store.check_server()
        return cls(store, name, Manifest.from_json(stored))

    def complete(self) -> None:
        """Make the shards that do not exist: at first, or after a primary of a cluster has lost its data."""
        counters = self.store.pipeline([("HGET", shard.state_key, "next") for shard in self.shards])
        # Writers favour the shard that has counted least, so one that is made again starts level with the others.
        start = max(int(counter or 0) for counter in counters)
        self.store.pipeline([command for shard in self.shards for command in shard.setup_commands(start)])
        self.store.start([shard.looking() for shard in self.shards])()  # Starts their first epochs.

    def raise_fence(self) -> None:
        """Shut out the earlier generations of the holder that this storage writes as."""
        for shard in self.shards:
            shard.raise_fence(self.fence)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """Returns how many updates were dropped. Nothing is sent before everything is checked."""
        return sum(self.start_update(ids, priorities)())

    def start_update(self, ids: ArrayLike, priorities: ArrayLike) -> Callable[[], list[int]]:
        """Like `update_priorities`, but the caller may work while the servers do, and then waits with the result."""
        ids = np.asarray(ids)
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise UsageError(f"ids must be a vector of integers, not {ids.dtype} of shape {ids.shape}")
        checked = check_priorities(priorities, len(ids))
        groups = list(split_ids(ids.astype(np.int64)))
        if any(epoch < 0 or shard >= len(self.shards) for epoch, shard, _, _ in groups):
            raise UsageError(f"these ids do not come from replay {self.name!r}")
        requests = []
        for epoch, shard, positions, counters in groups:
            for start in range(0, len(counters), MAX_CALL_ITEMS):
                piece = slice(start, start + MAX_CALL_ITEMS)
                values = checked[positions[piece]]
                requests.append(self.shards[shard].updating(epoch, counters[piece], values, self.fence))
        return self.store.start(requests)

    def stats(self) -> Stats:
        return self.parse_stats(self.store.pipeline(self.stats_commands()))

    def stats_commands(self) -> list[Command]:
        """For a caller that reads the stats in a round trip of its own."""
        wanted = ("uid", "oldest", "next", "dropped", "top", "epoch", "imported")
        return [("HMGET", shard.state_key, *wanted) for shard in self.shards]

    def parse_stats(self, replies: Sequence[Sequence[bytes]]) -> Stats:
        uids, oldest, nexts, dropped, tops, epochs, imported = zip(*replies, strict=True)
        if set(uids) != {self.manifest.uid.encode()}:
            raise NotFoundError(f"replay {self.name!r} is gone: it was deleted, or the server restarted without it")
        inserted = tuple(map(int, nexts))
        size = sum(inserted) - sum(map(int, oldest))
        return Stats(
            size=size,
            inserted=sum(inserted),
            imported=sum(int(count or 0) for count in imported),
            dropped=sum(map(int, dropped)),
            top_priority=max(map(float, tops)),
            shard_inserted=inserted,
            epochs=tuple(map(int, epochs)),
            is_full=size >= self.manifest.assured_size,
        )
