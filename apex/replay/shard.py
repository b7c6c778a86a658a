"""One shard's keys, and a method for each operation on them. Those that shards do side by side return requests."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from apex.core.arrays import Array
from apex.replay.priorities import check_stored
from apex.store.connection import Request, Store
from apex.store.keys import key
from apex.store.lua import Script
from apex.store.node import Command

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
