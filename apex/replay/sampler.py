"""Prioritized sampling: mirrors the shards' priorities in a local sum tree, draws from it, and fetches the items."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from apex.core.arrays import Array
from apex.errors import FormatError, UsageError
from apex.replay.reader import Columns, ItemCache, Reader, fits_in_memory
from apex.replay.shard import ENTRY, Shard, ShardState, check_stored, make_ids, split_ids
from apex.replay.storage import Storage
from apex.replay.sumtree import SumTree
from apex.store.connection import Request

log = logging.getLogger(__name__)

MAX_BATCH = 1 << 20
_MAX_FRUITLESS_DRAWS = 1000
_MAX_REPEATED_BYTES = 8 << 10
_MAX_FETCH_BYTES = 256 << 20  # Before compression. A server copies all that one round trip fetches.
_JOURNAL_PAGE = 256
_TABLE_PAGE = 1 << 18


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


def importance_weights(probabilities: Array, beta: float | Array, least: Array | None = None) -> Array:
    """`(N * p) ** -beta` over that of the `least` probable item, in which N cancels (Schaul et al., 2016)."""
    weights: Array = ((probabilities.min() if least is None else least) / probabilities) ** beta
    return weights.astype(np.float32)


class _JournalEntry(NamedTuple):
    """A change to a shard's table. It brings a mirror from `position - len(counters)` to `position`."""

    position: int
    is_insert: bool
    oldest: int
    counters: Array
    values: Array
    """Table entries for an insert, priorities for an update."""

    @classmethod
    def parse(cls, entry_id: bytes, fields: list[bytes]) -> "_JournalEntry":
        kind, oldest, counters, values = fields[1::2]
        position = int(entry_id.partition(b"-")[0])
        if kind == b"insert":
            entries = np.frombuffer(values, ENTRY)
            check_stored(entries["priority"], "journal")
            return cls(position, True, int(oldest), np.arange(int(counters), int(counters) + len(entries)), entries)
        priorities = np.frombuffer(values, "<f4")
        check_stored(priorities, "journal")
        return cls(position, False, int(oldest), np.frombuffer(counters, "<f8").astype(np.int64), priorities)


_Changes = tuple[ShardState, list[_JournalEntry]]
"""A shard's state, and the start of what a mirror had missed at that instant."""


class Mirror:
    """A local copy of one shard's priorities, kept current from the shard's journal.

    It writes `priority ** alpha` for the live slots and 0 for the others into `masses`, its part of the tree's leaves.
    """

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

    def request_changes(self) -> Request[_Changes]:
        def parse(replies: list[Any]) -> _Changes:
            *state, entries = replies[0]
            return ShardState(*state), [_JournalEntry.parse(*entry) for entry in entries]

        limit = 0 if self.epoch is None else _JOURNAL_PAGE
        return Request([self.shard.script("changes", self._position, limit)], parse)

    def sync(self, state: ShardState, entries: list[_JournalEntry]) -> Array | None:
        """Apply the answer to `request_changes`, and any further pages. Returns the changed slots, or None for all."""
        changed = [np.empty(0, np.int64)]
        has_reloaded = False
        goal = None
        while True:
            resumes_at = entries[0].position - len(entries[0].counters) if entries else state.position
            if state.epoch != self.epoch or resumes_at != self._position:
                self._reload()
                has_reloaded = True
                goal = None
            else:
                for entry in entries:
                    changed.extend(self._insert(entry) if entry.is_insert else self._update(entry))
                    self._position = entry.position
                if goal is None:
                    goal = state.position
                if self._position >= goal:
                    return None if has_reloaded else np.concatenate(changed)
            state, entries = self.shard.store.ask(self.request_changes())

    def locate(self, slots: Array) -> tuple[Array, Array]:
        """Find the counter of the item in each live slot, and its offset in its block."""
        return self._oldest + (slots - self._oldest) % self.shard.capacity, self._offsets[slots]

    def ages(self, counters: Array) -> Array:
        """Count the items that this shard has taken since each of these."""
        return self._next - 1 - counters

    def _reload(self) -> None:
        """Read the whole table while it changes. The journal holds absolute values, so replaying it mends that."""
        self.epoch = None  # Stays so if the connection breaks half-way.
        state = self.shard.state()
        self._masses[:] = 0
        written = min(state.next, self.shard.capacity)
        for start in range(0, written, _TABLE_PAGE):
            entries = self.shard.read_table(start, min(start + _TABLE_PAGE, written))
            self._masses[start : start + len(entries)] = self._mass(entries["priority"])
            self._offsets[start : start + len(entries)] = entries["offset"]
        evicted = np.arange(max(0, state.next - self.shard.capacity), state.oldest)
        self._masses[evicted % self.shard.capacity] = 0
        self.epoch, self._oldest, self._next, self._position = state

    def _insert(self, entry: _JournalEntry) -> list[Array]:
        evicted = np.arange(self._oldest, entry.oldest) % self.shard.capacity
        slots = entry.counters % self.shard.capacity
        self._masses[evicted] = 0
        self._masses[slots] = self._mass(entry.values["priority"])
        self._offsets[slots] = entry.values["offset"]
        self._oldest = entry.oldest
        self._next += len(slots)
        return [evicted, slots]

    def _update(self, entry: _JournalEntry) -> list[Array]:
        live = (entry.counters >= self._oldest) & (entry.counters < self._next)
        slots = entry.counters[live] % self.shard.capacity
        self._masses[slots] = self._mass(entry.values[live])
        return [slots]

    def _mass(self, priorities: Array) -> Array:
        return priorities.astype(np.float64) ** self._alpha


class _Sample:
    """The items of a batch, between being drawn and being decoded."""

    def __init__(self, size: int) -> None:
        self.ids = np.empty(size, np.int64)
        self.probabilities = np.empty(size)
        self.offsets = np.empty(size, np.int64)
        """Each item's place in its block. So `ids - offsets` names the blocks."""
        self.slots = np.empty(size, np.int64)
        """Counted over all shards."""
        self.blocks = np.empty(size, object)
        """The sealed block of each item that was fetched, or None if it was gone."""


class Sampler:
    """Draws batches. One sum tree spans all shards, so a draw is exact over the whole replay. Thread-safe.

    A `resident` sampler caches the items that it has fetched. By default it does if they fit in memory.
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
        self._age_sum = self._draw_count = 0
        self._starts = np.cumsum([0, *storage.manifest.shard_capacities])
        self._mirrors = [
            Mirror(shard, self._tree.leaves[start : start + shard.capacity], storage.manifest.alpha)
            for shard, start in zip(storage.shards, self._starts, strict=False)
        ]
        if resident is None:
            resident = fits_in_memory(storage.layout, capacity)
        self._reader = reader or Reader(storage.layout)
        self._cache = ItemCache(self._reader, capacity) if resident else None

    @property
    def size(self) -> int:
        """The replay's items at the last sync."""
        return sum(mirror.size for mirror in self._mirrors)

    def take_mean_age(self) -> float | None:
        """The mean, over the draws since the last call, of the items that had been inserted after the drawn one."""
        age_sum, draw_count = self._age_sum, self._draw_count
        self._age_sum = self._draw_count = 0
        return age_sum / draw_count if draw_count else None

    def effective_share(self) -> float | None:
        """Kish's effective sample size of the masses, over the size. It takes no lock, so it never waits for a draw."""
        masses = self._tree.leaves
        squares = self.size * float(np.einsum("i,i", masses, masses))
        return min(1.0, float(masses.sum()) ** 2 / squares) if squares else None

    def sample(self, size: int, *, beta: float, timeout: float | None = None) -> Batch:
        """Draw a batch, and give it importance weights."""
        if not 0 <= beta < math.inf:
            raise UsageError(f"beta must be finite and not negative, not {beta!r}")
        data, ids, probabilities = self.draw(size, timeout=timeout)
        return Batch(data, ids, probabilities, importance_weights(probabilities, beta))

    def draw(
        self, size: int, *, timeout: float | None = None, after_sync: Callable[[], None] = lambda: None
    ) -> tuple[Columns, Array, Array]:
        """Return the columns, ids and probabilities of `size` items. An empty replay is waited for.

        `after_sync` is called once priorities are synced. Start priority writes there, so that they overlap with
        sampling.
        """
        if not isinstance(size, Integral) or not 1 <= size <= MAX_BATCH:
            raise UsageError(f"a batch has from 1 to {MAX_BATCH:,} items, not {size!r}")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        sample = _Sample(size)
        for attempt in count():
            with self._lock:  # Not held during the wait, so that each thread keeps its own deadline.
                if self._fill(sample, after_sync):
                    return self._decode(sample), sample.ids, sample.probabilities
            if time.monotonic() >= deadline:
                break
            if not attempt:
                log.info("waiting for the first item of replay %r", self._storage.name)
            time.sleep(0.01)
        raise TimeoutError(f"replay {self._storage.name!r} is still empty: add items, or wait longer")

    def _fill(self, sample: _Sample, after_sync: Callable[[], None]) -> bool:
        """Draw and fetch every item, again for any that is evicted in between. False if the replay is empty."""
        indices = np.arange(len(sample.ids))
        fruitless = 0
        while len(indices):
            self._sync(after_sync)
            if self._tree.total == 0:
                return False
            self._draw(sample, indices)
            gone = self._fetch_uncached(sample) if self._cache else self._fetch(sample, indices)
            fruitless = fruitless + 1 if len(gone) >= len(indices) else 0
            if fruitless == _MAX_FRUITLESS_DRAWS:
                raise FormatError("the replay's blocks are missing, or evicted faster than they can be fetched")
            indices = gone
        return True

    def _sync(self, after_sync: Callable[[], None]) -> None:
        """Bring the mirrors, and then the tree, up to date."""
        answers = self._storage.store.start([mirror.request_changes() for mirror in self._mirrors])()
        after_sync()
        was_current = self._tree_is_current
        self._tree_is_current = False  # If a mirror fails half-way, some leaves have changed without their parents.
        changed = [mirror.sync(*answer) for mirror, answer in zip(self._mirrors, answers, strict=True)]
        slots = [part + start for part, start in zip(changed, self._starts, strict=False) if part is not None]
        self._tree.refresh(np.concatenate(slots) if was_current and len(slots) == len(changed) else None)
        self._tree_is_current = True

    def _draw(self, sample: _Sample, indices: Array) -> None:
        """Draw the items at these indices of the batch, each in proportion to its mass."""
        total = self._tree.total
        slots = self._tree.find(self._rng.random(len(indices)) * total)
        sample.slots[indices] = slots
        sample.probabilities[indices] = self._tree.leaves[slots] / total
        shard_of = self._starts.searchsorted(slots, side="right") - 1
        for shard, (mirror, start) in enumerate(zip(self._mirrors, self._starts, strict=False)):
            assert mirror.epoch is not None
            here = indices[shard_of == shard]
            counters, sample.offsets[here] = mirror.locate(sample.slots[here] - start)
            sample.ids[here] = make_ids(mirror.epoch, shard, counters)
            self._age_sum += int(mirror.ages(counters).sum()) * len(self._mirrors)  # Shards take turns.
        self._draw_count += len(indices)

    def _fetch(self, sample: _Sample, indices: Array) -> Array:
        """Fetch the blocks of the items at these indices. Returns the indices whose block is gone."""
        block_ids = sample.ids[indices] - sample.offsets[indices]
        if self._is_worth_merging(block_ids):
            distinct, block_of = np.unique(block_ids, return_inverse=True)
            blocks = self._fetch_blocks(distinct)[block_of]
        else:
            blocks = self._fetch_blocks(block_ids)
        sample.blocks[indices] = blocks
        gone: Array = indices[~blocks.astype(bool)]
        return gone

    def _is_worth_merging(self, block_ids: Array) -> bool:
        """Whether to fetch each block only once. Fetching a few small ones twice costs less than finding them."""
        ordered = np.sort(block_ids)
        return bool(np.count_nonzero(ordered[1:] == ordered[:-1]) * self._block_bytes > _MAX_REPEATED_BYTES)

    def _fetch_blocks(self, block_ids: Array) -> Array:
        """Fetch from all shards at once, in as few round trips as the blocks' size allows."""
        shards = self._storage.shards
        blocks = np.empty(len(block_ids), object)
        per_request = max(1, _MAX_FETCH_BYTES // self._block_bytes)
        for start in range(0, len(block_ids), per_request):
            groups = list(split_ids(block_ids[start : start + per_request]))
            requests = [shards[shard].request_blocks(epoch, firsts) for epoch, shard, _, firsts in groups]
            for (_, _, indices, _), found in zip(groups, self._storage.store.start(requests)(), strict=True):
                blocks[start + indices] = found
        return blocks

    def _fetch_uncached(self, sample: _Sample) -> Array:
        """Like `_fetch`, for the items that the cache lacks. Caching one can push another out, hence the loop."""
        assert self._cache
        written = self._cache.written
        for attempt in count():
            absent = np.flatnonzero(~self._cache.holds(sample.slots, sample.ids))
            if not len(absent):
                break
            if attempt > 2 and self._cache.has_lapped(written):
                log.info("the items of replay %r share too little to stay resident: fetching", self._storage.name)
                self._cache = None
                return self._fetch(sample, np.arange(len(sample.ids)))
            gone = self._fetch(sample, absent)
            if len(gone):
                return gone
            for _, shard, indices, _ in split_ids(sample.ids[absent]):
                at = absent[indices]
                shard_slots = range(*self._starts[shard : shard + 2])
                self._cache.add(sample.blocks[at], sample.ids[at], sample.offsets[at], sample.slots[at], shard_slots)
        return absent

    def _decode(self, sample: _Sample) -> Columns:
        if self._cache:
            return self._cache.gather(sample.slots)
        return self._reader.gather(sample.blocks.tolist(), sample.offsets)
