"""Inserting: seals blocks and sends them to the shards, evenly and each exactly once. lua/insert.lua stores them."""

import os
import secrets
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from apex.core.arrays import Array
from apex.replay.blocks import Block
from apex.replay.shard import ENTRY, MAX_CALL_ITEMS, check_priorities, check_stored, make_ids
from apex.replay.storage import Storage

_MAX_CALL_BYTES = 8 << 20
_MAX_JITTER = 64


class Inserter:
    """Numbers its inserts, so that a shard recognises a resend. Thread-safe.

    It has one in flight at a time, so the shard needs to remember only the latest.
    """

    def __init__(self, storage: Storage, *, imports: bool = False) -> None:
        self._imports = imports
        self._storage = storage
        self._lock = threading.Lock()
        self._secret = secrets.token_hex(8)
        self._sequence = 0
        # Sending at most a sixteenth of a shard at a time keeps the shards level within one large insert.
        self._call_items = min(MAX_CALL_ITEMS, min(shard.capacity for shard in storage.shards) // 16)
        # With jitter, so that writers that start together do not all begin with the same shard.
        jitter = 1 + min(_MAX_JITTER, self._call_items)
        self._inserted = [count + secrets.randbelow(jitter) for count in storage.stats().shard_inserted]

    def insert(self, blocks: Sequence[Block], priorities: Array | None) -> Array:
        """Store the blocks and return their items' ids. Without priorities, items get the highest seen so far."""
        if not blocks:
            return np.empty(0, np.int64)
        lengths = np.array([block.items for block in blocks], np.int64)
        entries = np.empty(lengths.sum(), ENTRY)
        entries["items"] = lengths.repeat(lengths)
        entries["offset"] = np.arange(len(entries)) - (lengths.cumsum() - lengths).repeat(lengths)
        if priorities is None:
            entries["priority"] = self._storage.stats().top_priority or 1.0
            check_stored(entries["priority"], "state")
        else:
            entries["priority"] = check_priorities(priorities, len(entries))
        ids = np.empty(len(entries), np.int64)
        for sealed, items in self._batch_calls(blocks):
            ids[items] = self._send(sealed, entries[items])
        return ids

    def _batch_calls(self, blocks: Sequence[Block]) -> Iterator[tuple[list[bytes], slice]]:
        """Seal the blocks and group them into calls of bounded size."""
        sealed: list[bytes] = []
        start = stop = size = 0
        for block in blocks:
            if sealed and (stop + block.items - start > self._call_items or size > _MAX_CALL_BYTES):
                yield sealed, slice(start, stop)
                sealed = []
                start = stop
                size = 0
            sealed.append(self._storage.layout.seal(block.data))
            stop += block.items
            size += len(sealed[-1])
        if sealed:
            yield sealed, slice(start, stop)

    def _send(self, blocks: list[bytes], entries: Array) -> Array:
        """Insert into the shard that has taken least for its capacity, and return the items' ids."""
        with self._lock:
            shard = min(self._storage.shards, key=lambda shard: (self._inserted[shard.index] + 1) / shard.capacity)
            self._sequence += 1
            # With the process id in the token, a forked copy's inserts are not taken for resends.
            writer = (*self._storage.fence, f"{self._secret}.{os.getpid()}", self._sequence)
            top_priority = float(entries["priority"].max())
            command = shard.script("insert", *writer, top_priority, entries.tobytes(), int(self._imports), *blocks)
            ((epoch, first, shard_next),) = shard.store.pipeline([command])
            self._inserted[shard.index] = shard_next
        return make_ids(epoch, shard.index, np.arange(first, first + len(entries)))
