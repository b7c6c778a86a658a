"""Draws items locally from mirrored priorities, and fetches their blocks."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from numbers import Integral
from typing import Any

import numpy as np

from apex.core.arrays import Array
from apex.errors import FormatError, UsageError
from apex.replay.item_cache import ItemCache, fits_in_memory
from apex.replay.reader import Columns, Reader
from apex.replay.shard import Change, Look, Shard, make_ids, split_ids
from apex.replay.storage import Storage
from apex.replay.sumtree import SumTree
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


class Draws:
    def __init__(self, size: int) -> None:
        self.ids = np.empty(size, np.int64)
        self.probabilities = np.empty(size)
        self.offsets = np.empty(size, np.int64)
        """Each item's place in its block. So `ids - offsets` names the blocks."""
        self.slots = np.empty(size, np.int64)
        """Counted over all shards."""
        self.blocks = np.empty(size, object)
        """The sealed block of each place that was fetched, or None if it was gone."""


log = logging.getLogger(__name__)

MAX_BATCH = 1 << 20
_MAX_FRUITLESS_DRAWS = 1000
_MAX_REPEATED_BYTES = 8 << 10
_MAX_FETCH_BYTES = 256 << 20  # Before compression. A server copies all that one round trip fetches.


@dataclass(frozen=True)
class Batch:
    """Items drawn independently and with replacement. Every array has the batch as its first axis."""

    data: dict[str, Any]
    """An array per field, nested as the fields are."""
    ids: Array
    """What `update_priorities` takes."""
    probabilities: Array
    """The chance that each item had in one draw."""
    weights: Array
    """Importance weights, divided by the batch's largest."""


def importance_weights(probabilities: Array, beta: float, least: float | None = None) -> Array:
    """`(N * p) ** -beta` over that of the `least` probable item, in which N cancels (Schaul et al., 2016)."""
    weights: Array = ((least or probabilities.min()) / probabilities) ** beta
    return weights.astype(np.float32)


class Sampler:
    """One sum tree spans all shards, so a draw is exact over the whole replay. Thread-safe.

    A `resident` sampler keeps the items that it has fetched. By default it does if they fit in memory.
    """

    def __init__(
        self,
        storage: Storage,
        *,
        seed: int | np.random.SeedSequence | None = None,
        resident: bool | None = None,
        reader: Reader | None = None,
    ) -> None:
        capacity = storage.manifest.capacity
        self._storage = storage
        self._rng = np.random.default_rng(seed)
        self._lock = threading.Lock()
        self._block_bytes = storage.layout.body_bytes(storage.manifest.block_items)
        self._tree = SumTree(capacity)
        self._tree_is_current = True
        self._ages = self._draws = 0
        self._starts = np.cumsum([0, *storage.manifest.shard_capacities])
        self._mirrors = [
            Mirror(shard, self._tree.leaves[start : start + shard.capacity], storage.manifest.alpha)
            for shard, start in zip(storage.shards, self._starts, strict=False)
        ]
        if resident is None:
            resident = fits_in_memory(storage.layout, capacity)
        self._reader = reader or Reader(storage.layout)
        self._resident = ItemCache(self._reader, capacity) if resident else None

    @property
    def size(self) -> int:
        """The replay's items at the last look."""
        return sum(mirror.size for mirror in self._mirrors)

    def take_mean_age(self) -> float | None:
        """Over the draws since the last call, the items that had been inserted after the drawn one."""
        ages, draws, self._ages, self._draws = self._ages, self._draws, 0, 0
        return ages / draws if draws else None

    def effective_share(self) -> float | None:
        """Kish's effective sample size of the masses, over the size. It takes no lock, so it never waits for a draw."""
        masses = self._tree.leaves
        squares = self.size * float(np.einsum("i,i", masses, masses))
        return min(1.0, float(masses.sum()) ** 2 / squares) if squares else None

    def sample(
        self, size: int, *, beta: float, timeout: float | None = None, after_look: Callable[[], None] = lambda: None
    ) -> Batch:
        """Its data is flat, by the fields' paths. What `after_look` sends, the server works on while this draws."""
        if not isinstance(size, Integral) or not 1 <= size <= MAX_BATCH:
            raise UsageError(f"a batch has from 1 to {MAX_BATCH:,} items, not {size!r}")
        if not 0 <= beta < math.inf:
            raise UsageError(f"beta must be finite and not negative, not {beta!r}")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        draws = Draws(size)
        for attempt in count():
            with self._lock:  # Not held during the wait, so that each thread keeps its own deadline.
                if self._fill(draws, after_look):
                    weights = importance_weights(draws.probabilities, beta)
                    return Batch(self._gather(draws), draws.ids, draws.probabilities, weights)
            if time.monotonic() >= deadline:
                break
            if not attempt:
                log.info("waiting for the first item of replay %r", self._storage.name)
            time.sleep(0.01)
        raise TimeoutError(f"replay {self._storage.name!r} is still empty: add items, or wait longer")

    def _fill(self, draws: Draws, after_look: Callable[[], None]) -> bool:
        """False if the replay is empty. A block evicted between the look and the fetch leaves a place to draw again."""
        places = np.arange(len(draws.ids))
        fruitless = 0
        while len(places):
            self._look(after_look)
            if self._tree.total == 0:
                return False
            self._draw(draws, places)
            wanted, places = len(places), self._make_resident(draws) if self._resident else self._fetch(draws, places)
            fruitless = fruitless + 1 if len(places) >= wanted else 0
            if fruitless == _MAX_FRUITLESS_DRAWS:
                raise FormatError("the replay's blocks are missing, or evicted faster than they can be fetched")
        return True

    def _gather(self, draws: Draws) -> Columns:
        if self._resident:
            return self._resident.gather(draws.slots)
        return self._reader.gather(draws.blocks.tolist(), draws.offsets)

    def _look(self, after_look: Callable[[], None]) -> None:
        looks = self._storage.store.start([mirror.looking() for mirror in self._mirrors])()
        after_look()
        # If catching up fails half-way, some leaves have changed without their parents.
        was_current, self._tree_is_current = self._tree_is_current, False
        changes = [mirror.catch_up(look) for mirror, look in zip(self._mirrors, looks, strict=True)]
        slots = [part + start for part, start in zip(changes, self._starts, strict=False) if part is not None]
        self._tree.refresh(np.concatenate(slots) if was_current and len(slots) == len(changes) else None)
        self._tree_is_current = True

    def _draw(self, draws: Draws, places: Array) -> None:
        total = self._tree.total
        draws.slots[places] = slots = self._tree.find(self._rng.random(len(places)) * total)
        draws.probabilities[places] = self._tree.leaves[slots] / total
        shard_of = self._starts.searchsorted(slots, side="right") - 1
        for index, (mirror, start) in enumerate(zip(self._mirrors, self._starts, strict=False)):
            assert mirror.epoch is not None
            here = places[shard_of == index]
            counters, draws.offsets[here] = mirror.locate(draws.slots[here] - start)
            draws.ids[here] = make_ids(mirror.epoch, index, counters)
            self._ages += int(mirror.ages(counters).sum()) * len(self._mirrors)  # Shards take turns.
        self._draws += len(places)

    def _fetch(self, draws: Draws, places: Array) -> Array:
        """Fetch the blocks of `places`. Returns the places whose block is gone."""
        first_ids = draws.ids[places] - draws.offsets[places]
        if self._is_worth_merging(first_ids):
            distinct, block_of = np.unique(first_ids, return_inverse=True)
            blocks = self._blocks(distinct)[block_of]
        else:
            blocks = self._blocks(first_ids)
        draws.blocks[places] = blocks
        gone: Array = places[~blocks.astype(bool)]
        return gone

    def _is_worth_merging(self, first_ids: Array) -> bool:
        """Fetching a few small blocks twice costs less than finding their places."""
        ordered = np.sort(first_ids)
        return bool(np.count_nonzero(ordered[1:] == ordered[:-1]) * self._block_bytes > _MAX_REPEATED_BYTES)

    def _blocks(self, first_ids: Array) -> Array:
        """From all shards at once, in as few round trips as their size allows."""
        shards, blocks = self._storage.shards, np.empty(len(first_ids), object)
        per_request = max(1, _MAX_FETCH_BYTES // self._block_bytes)
        for start in range(0, len(first_ids), per_request):
            groups = list(split_ids(first_ids[start : start + per_request]))
            requests = [shards[shard].fetching(epoch, firsts) for epoch, shard, _, firsts in groups]
            for (_, _, positions, _), found in zip(groups, self._storage.store.start(requests)(), strict=True):
                blocks[start + positions] = found
        return blocks

    def _make_resident(self, draws: Draws) -> Array:
        """Like `_fetch`, for the items that are not held. Keeping one can push another out, hence the loop."""
        assert self._resident
        written = self._resident.written
        for attempt in count():
            if not len(absent := np.flatnonzero(~self._resident.holds(draws.slots, draws.ids))):
                break
            if attempt > 2 and self._resident.has_lapped(written):
                log.info("the items of replay %r share too little to stay resident: fetching", self._storage.name)
                self._resident = None
                return self._fetch(draws, np.arange(len(draws.ids)))
            if len(gone := self._fetch(draws, absent)):
                return gone
            for _, shard, positions, _ in split_ids(draws.ids[absent]):
                at, slots = absent[positions], range(*self._starts[shard : shard + 2])
                self._resident.keep(draws.blocks[at], draws.ids[at], draws.offsets[at], draws.slots[at], slots)
        return absent
