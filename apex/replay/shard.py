"""One shard's keys, and a method for each operation on them. Those that shards do side by side return requests."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from apex.core.arrays import Array
from apex.errors import FormatError, UsageError
from apex.store.address import key
from apex.store.connection import Request, Script, Store
from apex.store.topology import Command

FLOOR = 1e-8
"""Keeps an item of priority 0 drawable, and the total above 0."""
_CEILING = float(np.finfo(np.float32).max)


def check_priorities(priorities: ArrayLike, count: int) -> Array:
    """Priorities as they are stored: float32, and at least `FLOOR`."""
    values = np.asarray(priorities)
    if values.shape != (count,) or values.dtype.kind not in "biuf":
        raise UsageError(f"expected {count} numbers as priorities, not {values.dtype} of shape {values.shape}")
    values = values.astype(np.float64)
    valid = (values >= 0) & (values <= _CEILING)
    if not valid.all():
        at = int(valid.argmin())
        raise UsageError(f"priority {at} is {values[at]}: priorities must be finite in float32, and not negative")
    floored: Array = np.maximum(values, FLOOR)
    return floored.astype("<f4")


def check_stored(priorities: Array, part: str) -> None:
    """Refuse what no writer stores. A slot that was never written has 0."""
    if not (priorities.min(initial=0) >= 0 and priorities.max(initial=0) <= _CEILING):
        raise FormatError(
            f"the replay's {part} is damaged (a priority is negative or not finite): "
            "restore the server's data, or start anew"
        )


ENTRY = np.dtype([("priority", "<f4"), ("offset", "u1"), ("items", "u1")])
"""An item's row in the table: its priority, its place in its block, and that block's length."""

MAX_CALL_ITEMS = 4096
"""The most items in one command, so that none holds up the server for long."""

_PARTS = ("state", "blocks", "table", "journal", "receipts", "writers", "fences")
_INSERT, _UPDATE, _CHANGES, _FENCE, _CLEAR = (
    Script("apex.replay", name, prelude="shard") for name in ("insert", "update", "changes", "fence", "clear")
)


class Fence(NamedTuple):
    """Who writes. A shard refuses a holder whose generation is below the highest that it was told of."""

    holder: str = ""
    generation: int = 0


class Receipt(NamedTuple):
    epoch: int
    first: int
    next: int


class Change(NamedTuple):
    """One journal entry, which brings a mirror from `position - len(counters)` to `position`."""

    position: int
    is_insert: bool
    oldest: int
    counters: Array
    values: Array
    """Table entries for an insert, priorities for an update."""


class Look(NamedTuple):
    epoch: int
    oldest: int
    next: int
    position: int
    changes: list[Change]


class Shard:
    def __init__(self, store: Store, name: str, *, uid: str, index: int, tag: str, capacity: int) -> None:
        self.index = index
        self.capacity = capacity
        self.keys = [key(name, part, tag) for part in _PARTS]
        self.state_key, self._blocks_key, self._table_key = self.keys[:3]
        self.store = store
        self._uid = uid

    def setup_commands(self, counter: int) -> list[Command]:
        """Commands that make the shard exist, and change nothing if it does."""
        state: dict[str, int | str] = dict.fromkeys(("epoch", "position", "dropped", "top"), 0)
        state |= {"oldest": counter, "next": counter}
        state |= {"capacity": self.capacity, "uid": self._uid}  # The scripts refuse to run until `uid` is set.
        return [("HSETNX", self.state_key, name, value) for name, value in state.items()]

    def raise_fence(self, fence: Fence) -> None:
        self.store.run(_FENCE, self.keys, self._uid, *fence)

    def insert(
        self,
        blocks: Sequence[bytes],
        entries: Array,
        *,
        token: str,
        sequence: int,
        fence: Fence,
        imported: bool = False,
    ) -> Receipt:
        top = float(entries["priority"].max())
        arguments: Command = (*fence, token, sequence, top, entries.tobytes(), int(imported), *blocks)
        return Receipt(*self.store.run(_INSERT, self.keys, self._uid, *arguments))

    def updating(self, epoch: int, counters: Array, priorities: Array, fence: Fence) -> Request[int]:
        """The answer is how many updates were dropped."""
        packed = counters.astype("<f8").tobytes(), priorities.tobytes()
        return Request([_UPDATE.command(self.keys, self._uid, *fence, epoch, float(priorities.max()), *packed)], sum)

    def clear(self) -> None:
        self.store.run(_CLEAR, self.keys, self._uid)
        self.look()  # Starts the new epoch.

    def look(self) -> Look:
        return self.store.ask(self.looking())

    def looking(self, position: int = 0, limit: int = 0) -> Request[Look]:
        """The shard's counters, and up to `limit` journal entries after `position`."""
        return Request([_CHANGES.command(self.keys, self._uid, position, limit)], _parse_look)

    def read_table(self, start: int, stop: int) -> Array:
        """The entries of the slots from `start` to `stop`. Slots never written are left out."""
        raw = self.store.call("GETRANGE", self._table_key, start * ENTRY.itemsize, stop * ENTRY.itemsize - 1)
        entries = np.frombuffer(raw, ENTRY)
        check_stored(entries["priority"], "table")
        return entries

    def fetching(self, epoch: int, firsts: Array) -> Request[Array]:
        """Blocks by their first counter. None stands for one that was evicted, or lost with its epoch."""
        commands: list[Command] = [
            ("HMGET", self._blocks_key, *firsts[start : start + MAX_CALL_ITEMS].tolist())
            for start in range(0, len(firsts), MAX_CALL_ITEMS)
        ]

        def parse(replies: list[Any]) -> Array:
            *pieces, (uid, current) = replies
            blocks = np.empty(len(firsts), object)  # An array of strings would drop their trailing zero bytes.
            if uid == self._uid.encode() and int(current) == epoch:
                blocks[:] = list(chain.from_iterable(pieces))
            return blocks

        return Request([*commands, ("HMGET", self.state_key, "uid", "epoch")], parse)


def _parse_look(replies: list[Any]) -> Look:
    ((epoch, oldest, next_counter, end, entries),) = replies
    return Look(epoch, oldest, next_counter, end, [_parse_change(*entry) for entry in entries])


def _parse_change(entry_id: bytes, fields: list[bytes]) -> Change:
    kind, oldest, counters, values = fields[1::2]
    position = int(entry_id.partition(b"-")[0])
    if kind == b"insert":
        entries = np.frombuffer(values, ENTRY)
        check_stored(entries["priority"], "journal")
        return Change(position, True, int(oldest), np.arange(int(counters), int(counters) + len(entries)), entries)
    updated, priorities = np.frombuffer(counters, "<f8").astype(np.int64), np.frombuffer(values, "<f4")
    check_stored(priorities, "journal")
    return Change(position, False, int(oldest), updated, priorities)


_COUNTER_BITS = 40
MAX_SHARDS = 256


def make_ids(epoch: int, shard: int, counters: Array) -> Array:
    return counters + ((epoch * MAX_SHARDS + shard) << _COUNTER_BITS)


def split_ids(ids: Array) -> Iterator[tuple[int, int, Array, Array]]:
    """For each epoch and shard among `ids`: those two, the positions of its ids, and their counters."""
    origins = ids >> _COUNTER_BITS
    distinct = origins[:1] if (origins == origins[:1]).all() else np.unique(origins)
    for origin in distinct.tolist():
        positions = np.flatnonzero(origins == origin)
        epoch, shard = divmod(origin, MAX_SHARDS)
        yield epoch, shard, positions, ids[positions] & ((1 << _COUNTER_BITS) - 1)
