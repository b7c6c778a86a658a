"""Writes a replay to a NumPy .npz file, in bounded memory."""

import json
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from apex.core.arrays import Array
from apex.core.files import Output
from apex.errors import UsageError
from apex.replay.npz import FORMAT, write_column
from apex.replay.reader import Reader
from apex.replay.shard import Shard
from apex.replay.storage import Storage

_PAGE_BYTES = 32 << 20
_MARK = rb'PK\x05\x06.{18}\{"format": \d+[^\n]*\}\Z'
"""The end of a zip file with an export's comment."""


def export_replay(
    storage: Storage, path: Path, *, returns: Mapping[str, Any] | None = None, overwrite: bool = False
) -> int:
    """Write an array per field, and `priority`: shard by shard, oldest first. Returns the number of items.

    The replay may be in use: items that are evicted before their turn are left out.
    For a run's replay, `returns` holds the settings that its items were made with, which an import checks.
    """
    layout, reader = storage.layout, Reader(storage.layout)
    if "priority" in layout.fields:
        raise UsageError("a replay with a field named 'priority' cannot be exported: the file uses that name")
    page_items = min(4096, max(storage.manifest.block_items, _PAGE_BYTES // layout.item_bytes))
    with Output(path, _MARK, overwrite).open() as file, tempfile.TemporaryFile(dir=path.parent) as spool:
        # An .npz holds whole columns, whose length comes first. So the blocks wait on disk, still compressed.
        count = sum(_spool_shard(shard, page_items, spool) for shard in storage.shards)
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.comment = json.dumps({"format": FORMAT} | ({"returns": returns} if returns else {})).encode()
            for name, field in layout.fields.items():
                pages = (reader.gather(blocks, entries["offset"])[name] for blocks, entries in _pages(spool))
                write_column(archive, name, (count, *field.shape), field.dtype, pages)
            priorities = (entries["priority"] for _, entries in _pages(spool))
            write_column(archive, "priority", (count,), "float32", priorities)
    return count


def _spool_shard(shard: Shard, page_items: int, spool: IO[bytes]) -> int:
    look = shard.look()
    counter, count = look.oldest, 0
    while counter < look.next:
        slot = counter % shard.capacity
        entries = shard.read_table(slot, min(shard.capacity, slot + page_items, slot + look.next - counter))
        counters = np.arange(counter, counter + max(1, len(entries)))
        counter += len(counters)
        firsts, block_of = np.unique(counters - entries["offset"], return_inverse=True)
        blocks = shard.store.ask(shard.fetching(look.epoch, firsts))
        # Only an item that is still live now was surely read before its slot was used again.
        live = (counters >= shard.look().oldest) & np.array([block is not None for block in blocks])[block_of]
        if live.any():
            np.save(spool, entries[live])
            np.save(spool, block_of[live])
            np.save(spool, [len(block or b"") for block in blocks])
            spool.write(b"".join(block or b"" for block in blocks))
            count += int(live.sum())
    return count


def _pages(spool: IO[bytes]) -> Iterator[tuple[list[bytes], Array]]:
    """The block and the table entry of each spooled item."""
    end = spool.seek(0, 2)
    spool.seek(0)
    while spool.tell() < end:
        entries, block_of, lengths = (np.load(spool) for _ in range(3))
        blocks = [spool.read(length) for length in lengths]
        yield [blocks[index] for index in block_of], entries
