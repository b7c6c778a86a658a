"""What is fixed when a replay is created, and how it is stored."""

import json
import secrets
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import count
from numbers import Integral, Real

from apex.errors import FormatError, UsageError, check_format
from apex.replay.blocks import MAX_ITEMS, Layout
from apex.replay.fields import Field
from apex.replay.ids import MAX_SHARDS
from apex.store.keys import key
from apex.store.topology import Topology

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
        """With tags that put the shards on a cluster's primaries in turn.

        They hold the uid, so that the shards of a replay whose manifest was lost are not taken for these.
        """
        if not topology.is_cluster:
            return self
        primaries, tags = topology.primaries, []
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
        """The most for a block that also holds so many copies of each."""
        return max(1, min(self.block_items, min(MAX_ITEMS, min(self.shard_capacities) // 16) // (1 + copies)))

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
