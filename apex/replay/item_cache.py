"""Keeps fetched items in memory, decoded. Blocks never change, so a kept item is never out of date."""

from itertools import pairwise

import numpy as np

from apex.core.arrays import Array
from apex.core.host import free_memory
from apex.replay.blocks import Layout
from apex.replay.reader import Columns, Reader

_ROWS_PER_ITEM = 2.5  # The edges of blocks repeat rows, and evicted rows stay until the ring comes round.


class ItemCache:
    """Records lie in their items' slots, and each pool's rows in a ring, in the order of their first use.

    An item whose rows were overwritten is no longer held, and is fetched again.
    """

    def __init__(self, reader: Reader, capacity: int) -> None:
        layout = reader.layout
        self._reader = reader
        self._layout = layout
        self._ring_rows = _ring_rows(layout, capacity)
        self._rings = [np.empty((self._ring_rows, field.row_bytes), np.uint8) for field in layout.pools.values()]
        self._records = np.empty(capacity, f"V{layout.record.itemsize}")
        self._tags = np.zeros(capacity, np.int64)  # The complement of each item's id, so that 0 is nobody's.
        self._firsts = np.zeros((capacity, len(self._rings)), np.int64)
        self.written = np.zeros(len(self._rings), np.int64)
        """The rows ever written to each ring. An item's first rows are counted likewise."""

    def holds(self, slots: Array, ids: Array) -> Array:
        intact = (self._firsts.take(slots, 0) >= self.written - self._ring_rows).all(axis=1)
        held: Array = (self._tags[slots] == ~ids) & intact
        return held

    def has_lapped(self, written: Array) -> bool:
        """Whether a ring has overwritten rows that it took after it had `written`."""
        return bool((self.written - written > self._ring_rows).any())

    def gather(self, slots: Array) -> Columns:
        records = self._records.take(slots).view(self._layout.record)
        return self._reader.gather_rows(records, self._rings, self._firsts.take(slots, 0))

    def keep(self, blocks: Array, ids: Array, offsets: Array, slots: Array, shard_slots: range) -> None:
        """Take in the whole blocks of some items of one shard."""
        layout = self._layout
        first_ids, places, block_of = np.unique(ids - offsets, return_index=True, return_inverse=True)
        headers, sizes = layout.check(sealed := blocks[places].tolist())
        counts, rows = headers["items"].astype(np.int64), headers["rows"].astype(np.int64)
        layout.check_offsets(counts[block_of], offsets)
        bodies = [memoryview(layout.body(block, size)) for block, size in zip(sealed, sizes.tolist(), strict=True)]
        edges = np.column_stack([np.zeros_like(sizes), layout.pool_starts(headers), sizes]).T.tolist()
        records, *pools = (
            b"".join([body[start:stop] for body, start, stop in zip(bodies, starts, stops, strict=True)])
            for starts, stops in pairwise(edges)
        )
        layout.check_indices(np.frombuffer(records, layout.record), rows.repeat(counts, axis=0))

        within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        first_slots = (slots - offsets)[places] - shard_slots.start
        kept = shard_slots.start + (first_slots.repeat(counts) + within) % len(shard_slots)
        self._records[kept] = np.frombuffer(records, self._records.dtype)
        self._tags[kept] = ~(first_ids.repeat(counts) + within)
        self._firsts[kept] = (self.written + rows.cumsum(axis=0) - rows).repeat(counts, axis=0)
        for ring, pool, written in zip(self._rings, pools, self.written.tolist(), strict=True):
            new = np.frombuffer(pool, np.uint8).reshape(-1, ring.shape[1])
            ring[(written + np.arange(len(new))) % len(ring)] = new
        self.written = self.written + rows.sum(axis=0)


def fits_in_memory(layout: Layout, capacity: int) -> bool:
    rings = _ring_rows(layout, capacity) * sum(field.row_bytes for field in layout.pools.values())
    return capacity * (layout.record.itemsize + 8 * (1 + len(layout.pools))) + rings <= free_memory() / 4


def _ring_rows(layout: Layout, capacity: int) -> int:
    return int(_ROWS_PER_ITEM * capacity * layout.new_rows) + 256
