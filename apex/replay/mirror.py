"""A local copy of one shard's table, kept current from the shard's journal."""

import numpy as np

from apex.core.arrays import Array
from apex.replay.shard import Change, Look, Shard
from apex.store.connection import Request

_JOURNAL_PAGE = 256
_TABLE_PAGE = 1 << 18


class Mirror:
    """Holds `priority ** alpha` for the live slots and 0 for the others, in `masses`, an array lent to it."""

    def __init__(self, shard: Shard, masses: Array, alpha: float) -> None:
        self.shard = shard
        self.epoch: int | None = None
        self._masses = masses
        self._offsets = np.zeros(shard.capacity, np.uint8)
        self._alpha = alpha
        self._oldest = self._next = self._position = 0

    @property
    def size(self) -> int:
        return self._next - self._oldest

    def looking(self) -> Request[Look]:
        return self.shard.looking(self._position, 0 if self.epoch is None else _JOURNAL_PAGE)

    def catch_up(self, look: Look) -> Array | None:
        """Apply every change made before `look`, which answers `looking`. Returns the changed slots; None is all."""
        changed = [np.empty(0, np.int64)]
        reloaded = False
        goal = None
        while True:
            resumes_at = look.changes[0].position - len(look.changes[0].counters) if look.changes else look.position
            if look.epoch != self.epoch or resumes_at != self._position:
                self._reload()
                reloaded, goal = True, None
            else:
                for change in look.changes:
                    changed.extend(self._insert(change) if change.is_insert else self._update(change))
                    self._position = change.position
                goal = look.position if goal is None else goal
                if self._position >= goal:
                    return None if reloaded else np.concatenate(changed)
            look = self.shard.store.ask(self.looking())

    def locate(self, slots: Array) -> tuple[Array, Array]:
        """The counter of the item in each live slot, and its offset in its block."""
        return self._oldest + (slots - self._oldest) % self.shard.capacity, self._offsets[slots]

    def ages(self, counters: Array) -> Array:
        """The items that this shard has taken since each of these."""
        return self._next - 1 - counters

    def _reload(self) -> None:
        """Read the table while it changes. The journal holds absolute values, so replaying it mends that."""
        self.epoch = None  # Stays so if the connection breaks half-way.
        look = self.shard.look()
        self._masses[:] = 0
        written = min(look.next, self.shard.capacity)
        for start in range(0, written, _TABLE_PAGE):
            entries = self.shard.read_table(start, min(start + _TABLE_PAGE, written))
            self._masses[start : start + len(entries)] = self._mass(entries["priority"])
            self._offsets[start : start + len(entries)] = entries["offset"]
        evicted = np.arange(max(0, look.next - self.shard.capacity), look.oldest)
        self._masses[evicted % self.shard.capacity] = 0
        self.epoch, self._oldest, self._next, self._position = (look.epoch, look.oldest, look.next, look.position)

    def _insert(self, change: Change) -> list[Array]:
        evicted = np.arange(self._oldest, change.oldest) % self.shard.capacity
        slots = change.counters % self.shard.capacity
        self._masses[evicted] = 0
        self._masses[slots] = self._mass(change.values["priority"])
        self._offsets[slots] = change.values["offset"]
        self._oldest, self._next = change.oldest, self._next + len(slots)
        return [evicted, slots]

    def _update(self, change: Change) -> list[Array]:
        live = (change.counters >= self._oldest) & (change.counters < self._next)
        slots = change.counters[live] % self.shard.capacity
        self._masses[slots] = self._mass(change.values[live])
        return [slots]

    def _mass(self, priorities: Array) -> Array:
        return priorities.astype(np.float64) ** self._alpha
