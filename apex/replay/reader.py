"""Picks items out of blocks, into the columns of a batch."""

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
from apex.core.host import cores
from apex.replay.blocks import CRC_BYTES, LZ4, Layout

_WORTH_KEEPING = 128 << 10
_MAX_SPARES = 8


class Buffers:
    """A buffer returns by itself once no array refers to it. `allocate` makes one, as a vector of bytes."""

    def __init__(self, allocate: Callable[[int], Array] | None = None) -> None:
        self._allocate = allocate or (lambda size: np.empty(size, np.uint8))
        self._spares: deque[Array] = deque(maxlen=_MAX_SPARES)

    def take(self, *shape: int) -> Array:
        """An array of bytes, with anything in it."""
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
                if len(buffer := self._spares.pop()) == size:
                    return buffer
                self._spares.appendleft(buffer)
        return self._allocate(size)


_WORTH_ALIGNING = 1024
_MEGABYTE = 1 << 20


def unpack(
    layout: Layout, blocks: Sequence[bytes], headers: Array, sizes: Array, scratch: Buffers
) -> tuple[bytes | Array, Array]:
    """The bodies of checked blocks in one buffer, and where each begins."""
    head, codecs = layout.header.itemsize, headers["codec"]
    lengths = np.fromiter(map(len, blocks), np.int64, len(blocks))
    is_sound = ((codecs == LZ4) | ((codecs == 0) & (lengths == head + sizes + CRC_BYTES))).all()
    if is_sound and not codecs.any():
        return b"".join(blocks), lengths.cumsum() - lengths + head
    if is_sound:
        ends = (_gaps(layout, headers, sizes) + sizes).cumsum()
        data = scratch.take(int(ends[-1] + -ends[-1] % _MEGABYTE))[: ends[-1]]
        view, spans = data.data, zip(blocks, ends.tolist(), sizes.tolist(), strict=True)
        with suppress(cramjam.DecompressionError):
            if all(
                _unpack_into(view[end - size : end], block[head:-CRC_BYTES], block[1]) for block, end, size in spans
            ):
                return data, ends - sizes
    # This way names what is wrong.
    return b"".join(map(layout.body, blocks, sizes.tolist())), sizes.cumsum() - sizes


def _gaps(layout: Layout, headers: Array, sizes: Array) -> Array:
    """Room before each body, so that its widest pool begins on a multiple of a row, and can be indexed as rows."""
    widths = [field.row_bytes for field in layout.pools.values()]
    if (widest := max(widths, default=0)) < _WORTH_ALIGNING:
        return np.zeros_like(sizes)
    before = layout.pool_starts(headers)[:, widths.index(widest)]
    gaps: Array = -np.concatenate([before[:1], (sizes - before)[:-1] + before[1:]]) % widest
    return gaps


def _unpack_into(out: memoryview, body: bytes, codec: int) -> bool:
    if codec == LZ4:
        return cramjam.lz4.decompress_block_into(body, out, len(out)) == len(out)
    out[:] = body
    return True


Columns = dict[str, Any]
"""An array, or `Stacks`, for each field."""

_PIECE_BYTES = 4 << 20  # Decoded at a time: little enough for the cache, and enough that threads seldom meet.
_BYTES_PER_THREAD = 1 << 20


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
    """Without `stacks`, a frame that several stacks of an item share is copied once, and stacking is left undone."""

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
        """The items at `offsets[i]` in the sealed `blocks[i]`."""
        layout, count = self.layout, len(blocks)
        distinct, block_of = _runs(blocks) if layout.is_camera else (blocks, np.arange(count))
        headers, sizes = layout.check(distinct)
        layout.check_offsets(headers["items"].take(block_of), offsets)
        records, copies = np.empty(count, layout.record), self._plan(count)
        pool_starts, width = layout.pool_starts(headers).take(block_of, 0), layout.record.itemsize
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

        self._share(decode, count)
        layout.check_indices(records, headers["rows"].take(block_of, 0))
        # Only now can it be known that a window was too narrow.
        return self.gather(blocks, offsets) if self._widen(records) else self._columns(records, copies)

    def gather_rows(self, records: Array, pools: Sequence[Array], firsts: Array) -> Columns:
        """From rings of decoded rows. The block of `records[i]` begins at row `firsts[i, pool]` of each."""
        self._widen(records)
        copies = self._plan(len(records))
        wanted = [(firsts[:, c.pool, None] + self._rows(c, records)) % len(pools[c.pool]) for c in copies]

        def copy(start: int, stop: int) -> None:
            for (pool, _, _, out), rows in zip(copies, wanted, strict=True):
                pools[pool].take(rows[start:stop], 0, out[start:stop], "clip")

        self._share(copy, len(records))
        return self._columns(records, copies)

    def _plan(self, count: int) -> list[_Copy]:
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
        before, self._spans = self._spans, list(map(max, self._spans, spans))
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
        fields, count = self.layout.fields, len(records)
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

    def _share(self, work: Callable[[int, int], None], count: int) -> None:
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


def _runs(blocks: Sequence[bytes]) -> tuple[Sequence[bytes], Array]:
    """The blocks without immediate repeats, so that a large one is decoded once, and where each is among those."""
    is_new = list(map(operator.is_not, blocks, [None, *blocks]))
    return list(compress(blocks, is_new)), np.cumsum(is_new) - 1


def _indices(records: Array, names: list[str]) -> Array:
    """The pool indices of these fields side by side, a row per item."""
    return np.concatenate([records[name].reshape(len(records), -1) for name in names], axis=1, dtype=np.int64)


def _copy_rows(data: bytes | Array, pool_starts: Array, rows: Array, out: Array) -> None:
    """Rows outside `data` are clipped here, and refused once the whole batch is read."""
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
