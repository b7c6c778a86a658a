"""Keeps fetched blocks in memory, decompressed. Blocks never change, so a kept one is never out of date."""

from pathlib import Path

import numpy as np
import psutil

from apex.replay.blocks import Layout
from apex.replay.draws import Draws
from apex.replay.fields import Array

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


class ResidentBlocks:
    """A ring of unsealed blocks, in the order of their first use. One that is overwritten is fetched again."""

    def __init__(self, layout: Layout, capacity: int) -> None:
        self._layout = layout
        self._ring = np.empty(_ring_bytes(layout, capacity), np.uint8)
        self._written = len(self._ring) + 1  # Addresses count all bytes ever written. 0 is overwritten already.
        self._block_ids = np.zeros(capacity, np.int64)
        self._addresses = np.zeros(capacity, np.int64)

    def holds(self, draws: Draws, places: Array) -> Array:
        slots = draws.block_slots[places]
        same_block = self._block_ids[slots] == draws.ids[places] - draws.offsets[places]
        held: Array = same_block & (self._addresses[slots] >= self._written - len(self._ring))
        return held

    def gather(self, draws: Draws) -> dict[str, Array]:
        """The columns of a batch whose blocks are each either held or fetched. The fetched ones are kept."""
        is_fetched = draws.blocks.astype(bool)
        fetched = np.flatnonzero(is_fetched)
        if is_fetched.all():
            columns = self._layout.gather(draws.blocks.tolist(), draws.offsets)
        else:
            # A held item stands in for the fetched ones, which saves copying the whole batch to merge the two.
            places = np.where(is_fetched, is_fetched.argmin(), np.arange(len(is_fetched)))
            starts = self._addresses[draws.block_slots[places]] % len(self._ring)
            columns = self._layout.pick(self._ring, starts, draws.offsets[places])
            if len(fetched):
                for name, values in self._layout.gather(draws.blocks[fetched].tolist(), draws.offsets[fetched]).items():
                    columns[name][fetched] = values
        if len(fetched):
            self._keep(draws, fetched)
        return columns

    def _keep(self, draws: Draws, places: Array) -> None:
        block_ids, firsts = np.unique(draws.ids[places] - draws.offsets[places], return_index=True)
        places = places[firsts]
        blocks = self._layout.unseal(draws.blocks[places].tolist())
        for block, block_id, slot in zip(blocks, block_ids.tolist(), draws.block_slots[places].tolist(), strict=True):
            if len(block) > len(self._ring):
                continue
            room = len(self._ring) - self._written % len(self._ring)
            self._written += room if len(block) > room else 0
            start = self._written % len(self._ring)
            self._ring.data[start : start + len(block)] = block
            self._block_ids[slot], self._addresses[slot] = block_id, self._written
            self._written += len(block)


def fits_in_memory(layout: Layout, capacity: int) -> bool:
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    free = min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])
    return _ring_bytes(layout, capacity) <= free / 4


def _ring_bytes(layout: Layout, capacity: int) -> int:
    """Leaves room for evicted blocks, which stay until the ring comes round to them."""
    return int(1.25 * capacity * layout.unsealed_item_bytes) + 1024
