"""Decoding: picks items out of fetched blocks, or out of a cache of decoded ones, into the columns of a batch."""

import math
import operator
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress, pairwise
from typing import Any, NamedTuple

import cramjam
import numpy as np

from apex.core.arrays import Array
from apex.core.host import cores, free_memory
from apex.replay.blocks import CRC_BYTES, LZ4, RAW, Layout

Columns = dict[str, Any]
"""An array, or `Stacks`, for each field."""

_PIECE_BYTES = 4 << 20  # Decoded at a time: little enough for the CPU's cache, and enough that threads seldom meet.
_BYTES_PER_THREAD = 1 << 20
_ROWS_PER_ITEM = 2.5  # In an `ItemCache`. The edges of blocks repeat rows, and evicted rows stay for a while.
_WORTH_KEEPING = 128 << 10  # The bytes from which a buffer is used again.
_MAX_SPARES = 8
_WORTH_ALIGNING = 1024  # The bytes from which a pool's rows are aligned.
_MEGABYTE = 1 << 20


class Stacks(NamedTuple):
    """A column that is not stacked yet: item i is `rows[i, indices[i]]`. The fields of a pool share `rows`."""

    rows: Array
    indices: Array


class _Copy(NamedTuple):
    """Rows of a pool that go into one array: those that a field indexes, or a window that all its fields lie in."""

    pool: int
    fields: list[str]
    is_window: bool
    out: Array
    """[items, rows, bytes]"""


class Reader:
    """Decodes items into columns.

    Without `stacks`, a frame that several stacks of an item share is copied once, and the column is a `Stacks`.
    """

    def __init__(
        self,
        layout: Layout,
        *,
        threads: int | None = None,
        stacks: bool = True,
        allocate: Callable[[int], Array] | None = None,
    ) -> None:
        self.layout = layout
        self._threads = threads or min(4, cores())
        self._executors: dict[int, ThreadPoolExecutor] = {}  # By process id, since a fork has none of the threads.
        self._buffers = Buffers(allocate)
        self._scratch = Buffers()
        self._stacks = stacks
        self._spans = [1] * len(layout.pools)  # The most rows of each pool that any item has been seen to span.
        self._fields = [
            [name for name, at in layout.pool_of.items() if at == pool] for pool in range(len(layout.pools))
        ]

    def gather(self, blocks: Sequence[bytes], offsets: Array) -> Columns:
        """Decode the item at `offsets[i]` in each sealed `blocks[i]`."""
        layout = self.layout
        count = len(blocks)
        distinct, block_of = _runs(blocks) if layout.is_camera else (blocks, np.arange(count))
        headers, sizes = layout.check(distinct)
        layout.check_offsets(headers["items"].take(block_of), offsets)
        records = np.empty(count, layout.record)
        copies = self._plan(count)
        pool_starts = layout.pool_starts(headers).take(block_of, 0)
        width = layout.record.itemsize
        record_starts = offsets.astype(np.int64) * width
        per_piece = max(1, _PIECE_BYTES // int(sizes.max()))

        def decode(start: int, stop: int) -> None:
            end = block_of[stop - 1] + 1
            for first in range(block_of[start], end, per_piece):
                own = slice(first, min(first + per_piece, end))
                piece = slice(*start + block_of[start:stop].searchsorted([own.start, own.stop]))
                data, bodies = unpack(layout, distinct[own], headers[own], sizes[own], self._scratch)
                bodies = bodies[block_of[piece] - first]
                records[piece] = _slices(data, bodies + record_starts[piece], width).view(layout.record)
                for copy in copies:
                    rows = self._rows(copy, records[piece])
                    _copy_rows(data, bodies + pool_starts[piece, copy.pool], rows, copy.out[piece])

        self._in_parallel(decode, count)
        layout.check_indices(records, headers["rows"].take(block_of, 0))
        # Only now can it be known that a window was too narrow.
        return self.gather(blocks, offsets) if self._widen(records) else self._columns(records, copies)

    def gather_rows(self, records: Array, pools: Sequence[Array], firsts: Array) -> Columns:
        """Copy items out of rings of decoded rows. The block of `records[i]` begins at row `firsts[i, pool]`."""
        self._widen(records)
        copies = self._plan(len(records))
        wanted = [(firsts[:, c.pool, None] + self._rows(c, records)) % len(pools[c.pool]) for c in copies]

        def copy(start: int, stop: int) -> None:
            for (pool, _, _, out), rows in zip(copies, wanted, strict=True):
                pools[pool].take(rows[start:stop], 0, out[start:stop], "clip")

        self._in_parallel(copy, len(records))
        return self._columns(records, copies)

    def _plan(self, count: int) -> list[_Copy]:
        """Decide which rows are copied for this many items, and take the memory for them."""
        copies = []
        for pool, (field, names) in enumerate(zip(self.layout.pools.values(), self._fields, strict=True)):
            rows = {name: math.prod(self.layout.fields[name].index_shape) for name in names}
            if not self._stacks and field.stack_axes and self._spans[pool] < sum(rows.values()):
                copies.append(_Copy(pool, names, True, self._buffers.take(count, self._spans[pool], field.row_bytes)))
            else:
                copies += [_Copy(pool, [n], False, self._buffers.take(count, rows[n], field.row_bytes)) for n in names]
        return copies

    def _widen(self, records: Array) -> bool:
        """Make the windows wide enough for these items. Returns whether any was not."""
        if self._stacks:
            return False
        spans = [int(np.ptp(_indices(records, names), axis=1).max()) + 1 for names in self._fields]
        before = self._spans
        self._spans = list(map(max, before, spans))
        return before != self._spans

    def _rows(self, copy: _Copy, records: Array) -> Array:
        """The row in each item's block, for each row of `copy.out`."""
        indices = _indices(records, copy.fields)
        if not copy.is_window:
            return indices
        window = indices.min(axis=1, keepdims=True) + np.arange(copy.out.shape[1])
        rows: Array = np.minimum(window, indices.max(axis=1, keepdims=True))
        return rows

    def _columns(self, records: Array, copies: list[_Copy]) -> Columns:
        fields = self.layout.fields
        count = len(records)
        columns: Columns = {name: None if field.pool else records[name].copy() for name, field in fields.items()}
        for _, names, is_window, out in copies:
            field = fields[names[0]]
            if is_window:
                rows = out.view(field.dtype).reshape(count, -1, *field.row_shape)
                lowest = _indices(records, names).min(axis=1)
                columns |= {name: Stacks(rows, (records[name].T - lowest).T.copy()) for name in names}
            else:
                columns[names[0]] = out.view(field.dtype).reshape(count, *field.shape)
        return columns

    def _in_parallel(self, work: Callable[[int, int], None], count: int) -> None:
        """Call `work` on ranges of the items, on several threads if there is enough to copy."""
        threads = min(self._threads, count, count * self.layout.item_bytes // _BYTES_PER_THREAD)
        if threads < 2:
            return work(0, count)
        if os.getpid() not in self._executors:
            self._executors = {os.getpid(): ThreadPoolExecutor(self._threads - 1)}
        first, *others = pairwise(count * part // threads for part in range(threads + 1))
        futures = [self._executors[os.getpid()].submit(work, *share) for share in others]
        work(*first)
        for future in futures:
            future.result()
        return None


class ItemCache:
    """Keeps fetched items in memory, decoded. Blocks never change, so a cached item is never out of date.

    Records lie in their items' slots, and each pool's rows in a ring, in the order of their first use. An item whose
    rows were overwritten is no longer held, and is fetched again.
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

    def add(self, blocks: Array, ids: Array, offsets: Array, slots: Array, shard_slots: range) -> None:
        """Decode and cache the whole blocks of some items, which all lie in one shard."""
        layout = self._layout
        first_ids, indices, block_of = np.unique(ids - offsets, return_index=True, return_inverse=True)
        sealed = blocks[indices].tolist()
        headers, sizes = layout.check(sealed)
        counts = headers["items"].astype(np.int64)
        rows = headers["rows"].astype(np.int64)
        layout.check_offsets(counts[block_of], offsets)
        bodies = [memoryview(layout.body(block, size)) for block, size in zip(sealed, sizes.tolist(), strict=True)]
        edges = np.column_stack([np.zeros_like(sizes), layout.pool_starts(headers), sizes]).T.tolist()
        records, *pools = (
            b"".join([body[start:stop] for body, start, stop in zip(bodies, starts, stops, strict=True)])
            for starts, stops in pairwise(edges)
        )
        layout.check_indices(np.frombuffer(records, layout.record), rows.repeat(counts, axis=0))

        within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        first_slots = (slots - offsets)[indices] - shard_slots.start
        item_slots = shard_slots.start + (first_slots.repeat(counts) + within) % len(shard_slots)
        self._records[item_slots] = np.frombuffer(records, self._records.dtype)
        self._tags[item_slots] = ~(first_ids.repeat(counts) + within)
        self._firsts[item_slots] = (self.written + rows.cumsum(axis=0) - rows).repeat(counts, axis=0)
        for ring, pool, written in zip(self._rings, pools, self.written.tolist(), strict=True):
            new = np.frombuffer(pool, np.uint8).reshape(-1, ring.shape[1])
            ring[(written + np.arange(len(new))) % len(ring)] = new
        self.written = self.written + rows.sum(axis=0)


def fits_in_memory(layout: Layout, capacity: int) -> bool:
    """Whether an `ItemCache` of a full replay would take at most a quarter of the free memory."""
    rings = _ring_rows(layout, capacity) * sum(field.row_bytes for field in layout.pools.values())
    return capacity * (layout.record.itemsize + 8 * (1 + len(layout.pools))) + rings <= free_memory() / 4


def _ring_rows(layout: Layout, capacity: int) -> int:
    return int(_ROWS_PER_ITEM * capacity * layout.new_rows) + 256


class Buffers:
    """Lends out memory that is used again, since faulting fresh pages in costs more than filling them.

    A buffer returns by itself once no array refers to it. `allocate` makes one, as a vector of bytes.
    """

    def __init__(self, allocate: Callable[[int], Array] | None = None) -> None:
        self._allocate = allocate or (lambda size: np.empty(size, np.uint8))
        self._spares: deque[Array] = deque(maxlen=_MAX_SPARES)

    def take(self, *shape: int) -> Array:
        """Take an uninitialised array of bytes."""
        size = math.prod(shape)
        if size < _WORTH_KEEPING:
            return np.empty(shape, np.uint8)
        buffer = self._spare(size)
        # Since this array's base is no array, every view that is ever made of it keeps it alive.
        lent = np.frombuffer(buffer.data, np.uint8)
        weakref.finalize(lent, self._spares.append, buffer)
        return lent.reshape(shape)

    def _spare(self, size: int) -> Array:
        with suppress(IndexError):  # Another thread has taken the last one.
            for _ in range(len(self._spares)):
                buffer = self._spares.pop()
                if len(buffer) == size:
                    return buffer
                self._spares.appendleft(buffer)
        return self._allocate(size)


def unpack(
    layout: Layout, blocks: Sequence[bytes], headers: Array, sizes: Array, scratch: Buffers
) -> tuple[bytes | Array, Array]:
    """Decompress checked blocks into one buffer. Returns that, and where each body begins in it.

    On Atari, reusing the buffer makes sampling about twice as fast as joining the bytes that `lz4` returns for each
    block. `cramjam` is here because `lz4` cannot write into a given buffer.
    """
    head = layout.header.itemsize
    codecs = headers["codec"]
    lengths = np.fromiter(map(len, blocks), np.int64, len(blocks))
    is_sound = ((codecs == LZ4) | ((codecs == RAW) & (lengths == head + sizes + CRC_BYTES))).all()
    if is_sound and not codecs.any():
        return b"".join(blocks), lengths.cumsum() - lengths + head
    if is_sound:
        ends = (_gaps(layout, headers, sizes) + sizes).cumsum()
        data = scratch.take(int(ends[-1] + -ends[-1] % _MEGABYTE))[: ends[-1]]
        view = data.data
        spans = zip(blocks, ends.tolist(), sizes.tolist(), strict=True)
        with suppress(cramjam.DecompressionError):
            if all(
                _unpack_into(view[end - size : end], block[head:-CRC_BYTES], block[1]) for block, end, size in spans
            ):
                return data, ends - sizes
    # A block is damaged. This slower way raises an error that says how.
    return b"".join(map(layout.body, blocks, sizes.tolist())), sizes.cumsum() - sizes


def _gaps(layout: Layout, headers: Array, sizes: Array) -> Array:
    """The padding before each body that makes its widest pool begin on a multiple of a row, for indexing by rows."""
    widths = [field.row_bytes for field in layout.pools.values()]
    widest = max(widths, default=0)
    if widest < _WORTH_ALIGNING:
        return np.zeros_like(sizes)
    before = layout.pool_starts(headers)[:, widths.index(widest)]
    gaps: Array = -np.concatenate([before[:1], (sizes - before)[:-1] + before[1:]]) % widest
    return gaps


def _unpack_into(out: memoryview, body: bytes, codec: int) -> bool:
    if codec == LZ4:
        return cramjam.lz4.decompress_block_into(body, out, len(out)) == len(out)
    out[:] = body
    return True


def _runs(blocks: Sequence[bytes]) -> tuple[Sequence[bytes], Array]:
    """Drop immediate repeats, so that a large block is decoded once. Also returns where each is among the rest."""
    is_new = list(map(operator.is_not, blocks, [None, *blocks]))
    return list(compress(blocks, is_new)), np.cumsum(is_new) - 1


def _indices(records: Array, names: list[str]) -> Array:
    """The pool indices of these fields side by side, a row per item."""
    return np.concatenate([records[name].reshape(len(records), -1) for name in names], axis=1, dtype=np.int64)


def _copy_rows(data: bytes | Array, pool_starts: Array, rows: Array, out: Array) -> None:
    """Copy pool rows into `out`. Those outside `data` are clipped here, and refused once the whole batch is read."""
    width = out.shape[2]
    if (pool_starts % width).any():
        out[:] = _slices(data, pool_starts[:, None] + rows * width, width).view(np.uint8).reshape(out.shape)
    else:
        aligned: Array = np.ndarray((len(data) // width, width), np.uint8, data)
        aligned.take(pool_starts[:, None] // width + rows, 0, out, "clip")


def _slices(data: bytes | Array, starts: Array, width: int) -> Array:
    """`data[start : start + width]` for each start."""
    windows: Array = np.ndarray(len(data) - width + 1, f"V{width}", data, strides=(1,))
    picked: Array = windows[np.minimum(starts, len(windows) - 1)]
    return picked
