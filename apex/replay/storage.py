"""A replay as it lies in Redis: its manifest, which is fixed when it is created, and its shards."""

import json
import secrets
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import count
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from apex.errors import FormatError, NotFoundError, UsageError, check_format
from apex.replay.blocks import MAX_ITEMS, Field, Layout
from apex.replay.shard import MAX_CALL_ITEMS, MAX_SHARDS, Fence, Shard, check_priorities, split_ids
from apex.store.address import key
from apex.store.connection import Store
from apex.store.topology import Command, Topology

FORMAT = 1
MAX_SHARD_CAPACITY = 80_000_000  # A shard's table is one Redis string, and those end at 512 MB.


@dataclass(frozen=True)
class Manifest:
    fields: dict[str, Field]
    capacity: int
    alpha: float
    tags: tuple[str, ...]
    """The hash tag of each shard, which decides its place in a cluster."""
    uid: str = field(default_factory=lambda: secrets.token_hex(8))
    """Tells this replay from an earlier one of the same name."""

    @classmethod
    def new(cls, name: str, fields: dict[str, Field], *, capacity: int, alpha: float, shards: int) -> "Manifest":
        _check_sizes(capacity, alpha, shards)
        tags = tuple(f"{name}.{index}" for index in range(shards))
        return cls(Layout(fields).fields, int(capacity), float(alpha), tags)

    def spread(self, name: str, topology: Topology) -> "Manifest":
        """Choose tags that put the shards on a cluster's primaries in turn.

        They hold the uid, so that the shards of a replay whose manifest was lost are not taken for these.
        """
        if not topology.is_cluster:
            return self
        primaries = topology.primaries
        tags = []
        for index, plain in enumerate(self.tags):
            candidates = (f"{plain}.{self.uid[:6]}.{attempt}" for attempt in count())
            wanted = primaries[index % len(primaries)]
            tags.append(next(tag for tag in candidates if topology.owner(key(name, "state", tag)) is wanted))
        return replace(self, tags=tuple(tags))

    @property
    def shard_capacities(self) -> list[int]:
        share, extra = divmod(self.capacity, len(self.tags))
        return [share + (index < extra) for index in range(len(self.tags))]

    @cached_property
    def block_items(self) -> int:
        """The most items in a block. A small replay gets small blocks, since eviction takes whole ones."""
        return max(1, min(Layout(self.fields).ideal_items, min(self.shard_capacities) // 16))

    def played_items(self, copies: int) -> int:
        """The most played items in a block that also holds so many hindsight copies of each."""
        room = min(MAX_ITEMS, min(self.shard_capacities) // 16)
        return max(1, min(self.block_items, room // (1 + copies)))

    @property
    def assured_size(self) -> int:
        """The fewest items that a full replay holds."""
        return self.capacity - len(self.tags) * (self.block_items - 1)

    def differences(self, other: "Manifest") -> list[str]:
        pairs = {
            "fields": (self.fields, other.fields),
            "capacity": (self.capacity, other.capacity),
            "alpha": (self.alpha, other.alpha),
            "shards": (len(self.tags), len(other.tags)),
        }
        return [f"{name} {ours}, not {theirs}" for name, (ours, theirs) in pairs.items() if ours != theirs]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    @classmethod
    def from_json(cls, text: bytes) -> "Manifest":
        try:
            stored = json.loads(text)
            check_format("the replay", stored["format"], FORMAT)
            _check_sizes(stored["capacity"], stored["alpha"], len(stored["tags"]))
            fields = {name: Field(**described) for name, described in stored["fields"].items()}
            return cls(fields, stored["capacity"], stored["alpha"], tuple(stored["tags"]), stored["uid"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise FormatError(f"the replay's manifest is damaged: {error!r}") from None


def _check_sizes(capacity: object, alpha: object, shards: object) -> None:
    if not isinstance(shards, Integral) or not 1 <= int(shards) <= MAX_SHARDS:
        raise UsageError(f"shards must be a whole number from 1 to {MAX_SHARDS}, not {shards!r}")
    if not isinstance(capacity, Integral) or not 1 <= int(capacity) / int(shards) <= MAX_SHARD_CAPACITY:
        raise UsageError(
            f"capacity must be a whole number, from 1 to {MAX_SHARD_CAPACITY:,} per shard, not {capacity!r}"
        )
    if not isinstance(alpha, Real) or not 0 <= float(alpha) <= 4:
        raise UsageError(f"alpha must be a number from 0 to 4, not {alpha!r}")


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
    """Whether it may never hold more. That is short of the capacity, since whole blocks are evicted."""

    @property
    def received(self) -> int:
        """The items that were inserted by writers, and not imported."""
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
        home_key = key(name, home)
        wanted = wanted.spread(name, store.topology)
        _, stored = store.pipeline([("HSETNX", home_key, "manifest", wanted.to_json()), ("HGET", home_key, "manifest")])
        storage = cls(store, name, Manifest.from_json(stored))
        if differences := storage.manifest.differences(wanted):
            raise UsageError(f"replay {name!r} already exists with {'; '.join(differences)}: use another name")
        storage.complete()
        store.call("HSET", home_key, "ready", 1)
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
        self.store.start([shard.request_state() for shard in self.shards])()  # Starts their first epochs.

    def raise_fence(self) -> None:
        """Shut out the earlier generations of the holder that this storage writes as."""
        for shard in self.shards:
            shard.raise_fence(self.fence)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """Set priorities, and return how many were dropped. Nothing is sent before everything is checked."""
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
        for epoch, shard, indices, counters in groups:
            for start in range(0, len(counters), MAX_CALL_ITEMS):
                piece = slice(start, start + MAX_CALL_ITEMS)
                values = checked[indices[piece]]
                requests.append(self.shards[shard].request_update(epoch, counters[piece], values, self.fence))
        return self.store.start(requests)

    def stats(self) -> Stats:
        return self.parse_stats(self.store.pipeline(self.stats_commands()))

    def stats_commands(self) -> list[Command]:
        """The commands whose replies `parse_stats` reads, for a caller that adds them to a round trip of its own."""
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
