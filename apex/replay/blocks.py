"""The unit of storage: an immutable, self-contained block of a few items. See docs/format.md.

A block is a header, a body and a CRC-32. The body holds one record per item, then the pools. A record
has the item's plain values and, for its pooled fields, indices into a pool.
"""

import math
import struct
import zlib
from collections.abc import Mapping, Sequence

import lz4.block
import numpy as np

from apex.replay.fields import Array, Field
from apex.store.errors import FormatError, UsageError, check_format

FORMAT = 1
MAX_ITEM_BYTES = 64 << 20
MAX_POOL_ROWS = 1 << 16

_RAW, _LZ4 = 0, 1
_CRC_BYTES = 4
_CRC_RESIDUE = 0x2144DF1C  # The CRC-32 of any bytes followed by their own CRC-32.
_TARGET_BYTES = 64 << 10
_SMALL_BODY = 16 << 10


class Layout:
    """Packs items of the given fields into blocks, and picks items out of blocks."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        if not fields or not all(isinstance(field, Field) for field in fields.values()):
            raise UsageError("`fields` must map at least one name to a Field")
        self.fields = dict(sorted(fields.items()))
        self._pooled = {name: field for name, field in self.fields.items() if field.pool}
        self._pools = {str(field.pool): field for field in self._pooled.values()}
        self._pool_of = {name: list(self._pools).index(str(field.pool)) for name, field in self._pooled.items()}
        self._rows_per_item = sum(math.prod(field.index_shape) for field in self._pooled.values())
        self.item_bytes = sum(math.prod(f.index_shape) * f.row_bytes for f in self.fields.values())
        self._check_fields()
        self._row_bytes = np.array([field.row_bytes for field in self._pools.values()], np.int64)
        self._header = np.dtype(
            [("format", "u1"), ("codec", "u1"), ("items", "<u2"), ("rows", "<u4", (len(self._pools),))]
        )
        self._record = np.dtype(
            [
                (name, "<u2", field.index_shape) if field.pool else (name, field.dtype, field.shape)
                for name, field in self.fields.items()
            ]
        )

    def _check_fields(self) -> None:
        if self.item_bytes > MAX_ITEM_BYTES:
            raise UsageError(f"an item of {self.item_bytes:,} bytes is above the limit of {MAX_ITEM_BYTES:,}")
        if self._rows_per_item > MAX_POOL_ROWS:
            raise UsageError(f"an item may have {MAX_POOL_ROWS:,} pooled rows: use fewer stack_axes")
        for field in self._pooled.values():
            other = self._pools[str(field.pool)]
            if (field.row_shape, field.dtype) != (other.row_shape, other.dtype):
                raise UsageError(f"the fields of pool {field.pool!r} must have rows of one shape and dtype")

    @property
    def unsealed_item_bytes(self) -> int:
        """A generous guess at an item's share of an unsealed block, whose edges repeat pool rows."""
        return self._record.itemsize + 2 * int(self._row_bytes.sum())

    @property
    def ideal_items(self) -> int:
        """Items per block. More share frames and compress better, but a sample fetches a whole block."""
        new_bytes = self._record.itemsize + int(self._row_bytes.sum())
        by_size = 16 if new_bytes <= 128 else min(8, _TARGET_BYTES // new_bytes)
        return max(1, min(by_size, MAX_POOL_ROWS // max(1, self._rows_per_item)))

    def pack(self, columns: Mapping[str, Array], pools: Mapping[str, Array]) -> bytes:
        """An unsealed block. The column of a pooled field holds indices into its pool."""
        records = np.empty(len(next(iter(columns.values()))), self._record)
        for name in self.fields:
            records[name] = columns[name]
        rows = [np.asarray(pools[name], field.dtype) for name, field in self._pools.items()]
        header = struct.pack(f"<BBH{len(rows)}I", FORMAT, _RAW, len(records), *map(len, rows))
        return b"".join([header, records.tobytes(), *(pool.tobytes() for pool in rows)])

    def pack_values(self, columns: Mapping[str, Array]) -> bytes:
        """An unsealed block from whole values, whose repeated rows are found by their bytes."""
        seen: dict[str, dict[bytes, int]] = {name: {} for name in self._pools}
        indices = {name: np.empty((len(columns[name]), *f.index_shape), int) for name, f in self._pooled.items()}
        for name, field in self._pooled.items():
            pool = seen[str(field.pool)]
            rows = columns[name].reshape(-1, *field.row_shape)
            indices[name].flat[:] = [pool.setdefault(row.tobytes(), len(pool)) for row in rows]
        pools = {
            name: np.frombuffer(b"".join(seen[name]), field.dtype).reshape(-1, *field.row_shape)
            for name, field in self._pools.items()
        }
        return self.pack({**columns, **indices}, pools)

    def seal(self, block: bytes) -> bytes:
        """Compress an unsealed block if that saves a quarter, and append its checksum."""
        body = memoryview(block)[self._header.itemsize :]
        if len(body) > 1024:
            packed = lz4.block.compress(body, store_size=False)
            if len(packed) < 0.75 * len(body):
                block = b"".join([bytes([FORMAT, _LZ4]), block[2 : self._header.itemsize], packed])
        return block + zlib.crc32(block).to_bytes(_CRC_BYTES, "little")

    def unseal(self, blocks: Sequence[bytes]) -> list[bytes]:
        """The inverse of `seal`, but for the codec that each header names."""
        head = self._header.itemsize
        _, sizes = self._check(blocks)
        return [block[:head] + self._body(block, size) for block, size in zip(blocks, sizes.tolist(), strict=True)]

    def gather(self, blocks: Sequence[bytes], offsets: Array) -> dict[str, Array]:
        """The columns of the items at `offsets[i]` in the sealed `blocks[i]`, in arrays of their own."""
        headers, sizes = self._check(blocks)
        if sizes.max() > _SMALL_BODY:
            return self._gather_each(blocks, headers, sizes, offsets)
        lengths = np.fromiter(map(len, blocks), np.int64, len(blocks))
        if headers["codec"].any() or (lengths != self._header.itemsize + sizes + _CRC_BYTES).any():
            blocks, lengths = self.unseal(blocks), self._header.itemsize + sizes
        return self.pick(b"".join(blocks), lengths.cumsum() - lengths, offsets)

    def pick(self, data: bytes | Array, starts: Array, offsets: Array) -> dict[str, Array]:
        """Like `gather`, from unsealed blocks that begin at `starts` in `data`. It loops over fields only."""
        headers = _slices(data, starts, self._header.itemsize).view(self._header)
        bodies, width = starts + self._header.itemsize, self._record.itemsize
        records = _slices(data, bodies + offsets.astype(np.int64) * width, width).view(self._record)
        pools = bodies[:, None] + self._pool_starts(headers)
        rows = {}
        for name, field in self._pooled.items():
            indices = records[name].reshape(len(starts), -1).astype(np.int64)
            rows[name] = _slices(data, pools[:, self._pool_of[name], None] + indices * field.row_bytes, field.row_bytes)
        return self._columns(headers, offsets, records, rows)

    def _gather_each(self, blocks: Sequence[bytes], headers: Array, sizes: Array, offsets: Array) -> dict[str, Array]:
        """Large blocks: copy each item out while its block is still in the processor's cache."""
        width = self._record.itemsize
        records = np.empty(len(blocks), self._record)
        record_bytes = records.view(np.uint8).data
        pool_starts = self._pool_starts(headers)
        rows, plans = {}, []
        for name, field in self._pooled.items():
            pool = self._pool_of[name]
            rows[name] = np.empty((len(blocks), *field.index_shape, field.row_bytes), np.uint8)
            counts, starts = headers["rows"][:, pool].tolist(), pool_starts[:, pool].tolist()
            plans.append((records[name], rows[name], counts, starts, field.row_bytes))
        for i, (block, size, offset) in enumerate(zip(blocks, sizes.tolist(), offsets.tolist(), strict=True)):
            body = self._body(block, size)
            record_bytes[i * width : (i + 1) * width] = body[offset * width : (offset + 1) * width].ljust(width)
            for indices, out, counts, starts, row_bytes in plans:
                pool_rows: Array = np.ndarray((counts[i], row_bytes), np.uint8, body, starts[i])
                pool_rows.take(indices[i], 0, out[i], "clip")
        return self._columns(headers, offsets, records, rows)

    def _columns(self, headers: Array, offsets: Array, records: Array, rows: dict[str, Array]) -> dict[str, Array]:
        """The readers above clip what points outside a block. It is refused here, for the whole batch at once."""
        if (offsets >= headers["items"]).any():
            raise _damaged("it holds fewer items than the replay's table says")
        columns = {}
        for name, field in self.fields.items():
            if not field.pool:
                columns[name] = records[name].copy()
            elif (headers["rows"][:, self._pool_of[name]] > records[name].T).all():
                columns[name] = rows[name].view(field.dtype).reshape(len(records), *field.shape)
            else:
                raise _damaged("an index points outside its pool")
        return columns

    def _check(self, blocks: Sequence[bytes]) -> tuple[Array, Array]:
        """The header of each sealed block, and the size of its body once decompressed."""
        head = self._header.itemsize
        if set(map(zlib.crc32, blocks)) != {_CRC_RESIDUE} or min(map(len, blocks)) < head + _CRC_BYTES:
            raise _damaged("its checksum is wrong")
        headers = np.frombuffer(b"".join([block[:head] for block in blocks]), self._header)
        check_format("a block of the replay", int(headers["format"].max()), FORMAT)
        sizes = headers["items"].astype(np.int64) * self._record.itemsize + headers["rows"] @ self._row_bytes
        if sizes.max() > 2 * MAX_ITEM_BYTES or not headers["rows"].all():
            raise _damaged("its header gives an impossible size")
        return headers, sizes

    def _pool_starts(self, headers: Array) -> Array:
        """Where each pool begins in each body."""
        pool_bytes = headers["rows"] * self._row_bytes
        records_end = headers["items"].astype(np.int64) * self._record.itemsize
        starts: Array = records_end[:, None] + pool_bytes.cumsum(axis=1) - pool_bytes
        return starts

    def _body(self, block: bytes, size: int) -> bytes:
        body = block[self._header.itemsize : -_CRC_BYTES]
        if block[1] == _LZ4:
            try:
                body = lz4.block.decompress(body, uncompressed_size=size)
            except lz4.block.LZ4BlockError:
                raise _damaged("it does not decompress") from None
        if len(body) != size or block[1] > _LZ4:
            raise _damaged("its size disagrees with its header")
        return body


def _slices(data: bytes | Array, starts: Array, width: int) -> Array:
    """`data[start : start + width]` for each start."""
    windows: Array = np.ndarray(len(data) - width + 1, f"V{width}", data, strides=(1,))
    picked: Array = windows[np.minimum(starts, len(windows) - 1)]
    return picked


def _damaged(cause: str) -> FormatError:
    return FormatError(f"a block of the replay is damaged ({cause}): restore the server's data, or start anew")
