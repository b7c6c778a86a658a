"""Draws items locally from mirrored priorities, and fetches their blocks."""

import logging
import math
import threading
import time
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from apex.replay.draws import Draws
from apex.replay.fields import Array, nest
from apex.replay.ids import make_ids
from apex.replay.mirror import Mirror
from apex.replay.resident import ResidentBlocks, fits_in_memory
from apex.replay.storage import Storage
from apex.replay.sumtree import SumTree
from apex.store.errors import FormatError, UsageError

log = logging.getLogger(__name__)

MAX_BATCH = 1 << 20
_MAX_FRUITLESS_DRAWS = 1000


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


def importance_weights(probabilities: Array, beta: float) -> Array:
    """`(N * p) ** -beta` over its maximum, in which N cancels (Schaul et al., 2016)."""
    weights: Array = (probabilities.min() / probabilities) ** beta
    return weights.astype(np.float32)


class Sampler:
    """One sum tree spans all shards, so a draw is exact over the whole replay. Thread-safe.

    A `resident` sampler keeps the blocks that it has fetched. By default it does if they fit in memory.
    """

    def __init__(self, storage: Storage, *, seed: int | None = None, resident: bool | None = None) -> None:
        capacity = storage.manifest.capacity
        self._storage = storage
        self._rng = np.random.default_rng(seed)
        self._lock = threading.Lock()
        self._tree = SumTree(capacity)
        self._tree_is_current = True
        self._starts = np.cumsum([0, *storage.manifest.shard_capacities])
        self._mirrors = [
            Mirror(shard, self._tree.leaves[start : start + shard.capacity], storage.manifest.alpha)
            for shard, start in zip(storage.shards, self._starts, strict=False)
        ]
        if resident is None:
            resident = fits_in_memory(storage.layout, capacity)
        self._resident = ResidentBlocks(storage.layout, capacity) if resident else None

    def sample(self, size: int, *, beta: float, timeout: float | None = None) -> Batch:
        if not isinstance(size, Integral) or not 1 <= size <= MAX_BATCH:
            raise UsageError(f"a batch has from 1 to {MAX_BATCH:,} items, not {size!r}")
        if not 0 <= beta < math.inf:
            raise UsageError(f"beta must be finite and not negative, not {beta!r}")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        draws = Draws(size)
        with self._lock:
            self._fill(draws, deadline)
            if self._resident:
                columns = self._resident.gather(draws)
            else:
                columns = self._storage.layout.gather(draws.blocks.tolist(), draws.offsets)
        return Batch(nest(columns), draws.ids, draws.probabilities, importance_weights(draws.probabilities, beta))

    def _fill(self, draws: Draws, deadline: float) -> None:
        """A block that is evicted between the look and the fetch leaves a place to draw again."""
        places = np.arange(len(draws.ids))
        fruitless = 0
        while len(places):
            self._wait_for_items(deadline)
            wanted, places = len(places), self._draw(draws, places)
            fruitless = fruitless + 1 if len(places) == wanted else 0
            if fruitless == _MAX_FRUITLESS_DRAWS:
                raise FormatError("the replay's blocks are missing, or evicted faster than they can be fetched")

    def _wait_for_items(self, deadline: float) -> None:
        self._look()
        if self._tree.total == 0 and time.monotonic() < deadline:
            log.info("waiting for the first item of replay %r", self._storage.name)
        while self._tree.total == 0:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"replay {self._storage.name!r} is still empty: add items, or wait longer")
            time.sleep(0.01)
            self._look()

    def _look(self) -> None:
        # If a look fails half-way, some leaves have changed without their parents.
        was_current, self._tree_is_current = self._tree_is_current, False
        changes = [mirror.catch_up() for mirror in self._mirrors]
        slots = [part + start for part, start in zip(changes, self._starts, strict=False) if part is not None]
        self._tree.refresh(np.concatenate(slots) if was_current and len(slots) == len(changes) else None)
        self._tree_is_current = True

    def _draw(self, draws: Draws, places: Array) -> Array:
        """Draw an item for each of `places`. Returns those whose block is gone."""
        total = self._tree.total
        slots = self._tree.find(self._rng.random(len(places)) * total)
        draws.probabilities[places] = self._tree.leaves[slots] / total
        shard_of = self._starts.searchsorted(slots, side="right") - 1
        gone = [places[:0]]
        for index, (mirror, start) in enumerate(zip(self._mirrors, self._starts, strict=False)):
            assert mirror.epoch is not None
            here = places[shard_of == index]
            counters, offsets = mirror.locate(slots[shard_of == index] - start)
            firsts = counters - offsets
            draws.ids[here] = make_ids(mirror.epoch, index, counters)
            draws.offsets[here] = offsets
            draws.block_slots[here] = start + firsts % mirror.shard.capacity
            if self._resident:
                absent = ~self._resident.holds(draws, here)
                here, firsts = here[absent], firsts[absent]
            if len(here):
                draws.blocks[here] = mirror.shard.fetch(mirror.epoch, firsts)
                gone.append(here[~draws.blocks[here].astype(bool)])
        return np.concatenate(gone)
