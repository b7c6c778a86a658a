"""What an item consists of, and the unit in which items are stored: an immutable, self-contained block of a few.

A block is a header, a body and a CRC-32. The body holds one record per item, then the pools. A record has the item's
plain values and, for its pooled fields, indices into a pool. See docs/format.md.
"""

import math
import operator
import pickle
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import lz4.block
import numpy as np

from apex.core.arrays import Array
from apex.errors import FormatError, UsageError, check_format

FORMAT = 1
MAX_ITEM_BYTES = 64 << 20
MAX_BODY_BYTES = 2 * MAX_ITEM_BYTES
MAX_POOL_ROWS = 1 << 16

RAW, LZ4 = 0, 1
CRC_BYTES = 4
LZ4_SHARE = 0.75
"""A body is stored compressed if it shrinks below this share."""
_CRC_RESIDUE = 0x2144DF1C  # The CRC-32 of any bytes followed by their own CRC-32.
_TARGET_BYTES = 64 << 10
_SMALL_FRAME_BYTES = 8 << 10  # Up to this, as for Atari, a block's edges cost little, and a quick fetch comes first.
MAX_ITEMS = 255
_USUAL_N = 3
_OVERHEAD_BYTES = 64  # A block's header and checksum, and the server's own header.
_FRAMES_PER_ITEM = 1.45  # What a camera's full block may cost. The ends of episodes add a little.


@dataclass(frozen=True)
class Field:
    """The shape and dtype of one value of an item, without the batch axis.

    Fields that name the same `pool` store a value that repeats among neighbouring items only once.
    With `stack_axes=1`, the unit of sharing is each slice along the first axis, such as a stack's frames.
    """

    shape: tuple[int, ...]
    dtype: str
    _: KW_ONLY
    pool: str | None = None
    stack_axes: int = 0

    def __post_init__(self) -> None:
        try:
            shape = tuple(operator.index(size) for size in self.shape)
            dtype = np.dtype(self.dtype)
        except TypeError as error:
            raise UsageError(f"a Field takes a tuple of sizes and a dtype, as in ((8,), 'float32'): {error}") from None
        if any(size < 1 for size in shape):
            raise UsageError(f"every size in a Field's shape must be at least 1, not {shape}")
        if dtype.kind not in "biuf" or dtype.itemsize > 8:
            raise UsageError(f"a Field holds booleans, integers or floats of up to 64 bits, not {dtype}")
        if not 0 <= self.stack_axes <= (len(shape) if self.pool else 0):
            raise UsageError(f"stack_axes={self.stack_axes} needs a pool, and as many axes in the shape")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", dtype.name)

    @property
    def index_shape(self) -> tuple[int, ...]:
        """The shape of an item's indices into the pool."""
        return self.shape[: self.stack_axes]

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row of the pool."""
        return self.shape[self.stack_axes :]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * np.dtype(self.dtype).itemsize


class Block(NamedTuple):
    data: bytes | memoryview
    """Unsealed, as `Layout.pack` returns it."""
    items: int


class JoinedBlocks(NamedTuple):
    """The content of several blocks, end to end. An actor hands this over, so that cutting it is the writer's work."""

    counts: list[list[int]]
    """The items of each block, and then its rows of each pool."""
    buffers: list[bytes | memoryview]
    """The records, and then each pool."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Let the channel to an actor's writer send the buffers without copying them into the pickle."""
        return JoinedBlocks, (self.counts, list(map(pickle.PickleBuffer, self.buffers)))


class Layout:
    """Packs items of the given fields into blocks, and checks and opens blocks."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        if not fields or not all(isinstance(field, Field) for field in fields.values()):
            raise UsageError("`fields` must map at least one name to a Field")
        self.fields = dict(sorted(fields.items()))
        self._pooled = {name: field for name, field in self.fields.items() if field.pool}
        self.pools = {str(field.pool): field for field in self._pooled.values()}
        self.pool_of = {name: list(self.pools).index(str(field.pool)) for name, field in self._pooled.items()}
        self._rows_per_item = sum(math.prod(field.index_shape) for field in self._pooled.values())
        self.item_bytes = sum(math.prod(f.index_shape) * f.row_bytes for f in self.fields.values())
        self._check_fields()
        self._row_bytes = np.array([field.row_bytes for field in self.pools.values()], np.int64)
        self.header = np.dtype(
            [("format", "u1"), ("codec", "u1"), ("items", "<u2"), ("rows", "<u4", (len(self.pools),))]
        )
        self._pack_header = partial(struct.pack, f"<BBH{len(self.pools)}I", FORMAT, RAW)
        self.record = np.dtype(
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
            other = self.pools[str(field.pool)]
            if (field.row_shape, field.dtype) != (other.row_shape, other.dtype):
                raise UsageError(f"the fields of pool {field.pool!r} must have rows of one shape and dtype")

    @property
    def new_rows(self) -> int:
        """The rows that an item adds to a pool, if it follows the item before: one, or one per step of a sequence."""
        return max((math.prod(field.index_shape[:-1]) for field in self._pooled.values()), default=1)

    @cached_property
    def is_camera(self) -> bool:
        """Whether neighbouring items share frames that are large, or stacked and in colour."""
        has_colour_stack = any(field.stack_axes and len(field.row_shape) > 2 for field in self.pools.values())
        return bool(self.pools) and self.new_rows == 1 and (self._new_bytes > _SMALL_FRAME_BYTES or has_colour_stack)

    @property
    def ideal_items(self) -> int:
        """Items per block. More share frames and compress better, but a sample fetches a whole block."""
        items = 16 if self._new_bytes <= 128 else max(1, min(8, _TARGET_BYTES // self._new_bytes))
        if self.is_camera:
            items = next(filter(self._shares_enough, range(items, MAX_ITEMS)), MAX_ITEMS)
        return min(items, self.most_items())

    def most_items(self, n: int = _USUAL_N) -> int:
        """The most consecutive items that a block has room for."""
        by_size = (MAX_BODY_BYTES - self.body_bytes(0, n)) // self._new_bytes
        return max(1, min(by_size, MAX_POOL_ROWS // max(1, self._rows_per_item)))

    def body_bytes(self, items: int, n: int = _USUAL_N) -> int:
        """The size of a block of consecutive items, if the fields that share a pool lie `n` steps apart."""
        stacks = [field.index_shape[-1] if field.stack_axes else 1 for field in self.pools.values()]
        is_shared = np.bincount(np.array(list(self.pool_of.values()), int)) > 1
        return items * self._new_bytes + int((np.array(stacks) - 1 + n * is_shared) @ self._row_bytes)

    @property
    def _new_bytes(self) -> int:
        """What an item adds to a block, if it follows the item before."""
        return self.record.itemsize + self.new_rows * int(self._row_bytes.sum())

    def _shares_enough(self, items: int) -> bool:
        stored = allocated_bytes(self.body_bytes(items) + _OVERHEAD_BYTES)
        return stored <= _FRAMES_PER_ITEM * items * self._new_bytes

    def pack(self, columns: Mapping[str, Array], pools: Mapping[str, Array]) -> bytes:
        """Pack items into an unsealed block. The column of a pooled field holds indices into its pool."""
        sizes = np.array([len(next(iter(columns.values())))])
        pool_sizes = {name: np.array([len(pools[name])]) for name in self.pools}
        (block,) = self.split(self.join(columns, pools, sizes, pool_sizes))
        return bytes(block.data)

    def join(
        self, columns: Mapping[str, Array], pools: Mapping[str, Array], sizes: Array, pool_sizes: Mapping[str, Array]
    ) -> JoinedBlocks:
        """Pack the content of blocks that have `sizes` items and `pool_sizes` rows. The pools are not copied."""
        records = np.empty(len(next(iter(columns.values()))), self.record)
        for name in self.fields:
            records[name] = columns[name]
        joined = JoinedBlocks([sizes.tolist()], [records.tobytes()])
        for name, field in self.pools.items():
            joined.counts.append(pool_sizes[name].tolist())
            joined.buffers.append(np.ascontiguousarray(pools[name], field.dtype).data.cast("B").toreadonly())
        return joined

    def split(self, joined: JoinedBlocks) -> list[Block]:
        """Cut what `join` has returned into unsealed blocks."""
        headers = map(self._pack_header, *joined.counts)
        pieces = map(_pieces, joined.buffers, joined.counts)
        return list(map(Block, map(b"".join, zip(headers, *pieces, strict=True)), joined.counts[0]))

    def pack_values(self, columns: Mapping[str, Array]) -> bytes:
        """Pack whole values into an unsealed block. Repeated rows are found by their bytes."""
        seen: dict[str, dict[bytes, int]] = {name: {} for name in self.pools}
        indices = {name: np.empty((len(columns[name]), *f.index_shape), int) for name, f in self._pooled.items()}
        for name, field in self._pooled.items():
            pool = seen[str(field.pool)]
            rows = columns[name].reshape(-1, *field.row_shape)
            indices[name].flat[:] = [pool.setdefault(row.tobytes(), len(pool)) for row in rows]
        pools = {
            name: np.frombuffer(b"".join(seen[name]), field.dtype).reshape(-1, *field.row_shape)
            for name, field in self.pools.items()
        }
        return self.pack({**columns, **indices}, pools)

    def pack_all(self, columns: Mapping[str, Array], block_items: int) -> list[Block]:
        """Pack any number of whole values into unsealed blocks of at most `block_items`."""
        count = len(next(iter(columns.values())))
        blocks = []
        for start in range(0, count, block_items):
            piece = {name: column[start : start + block_items] for name, column in columns.items()}
            block = Block(self.pack_values(piece), min(block_items, count - start))
            fits = len(block.data) - self.header.itemsize <= MAX_BODY_BYTES  # Large items may share too little.
            blocks += [block] if fits else self.pack_all(piece, (block.items + 1) // 2)
        return blocks

    def seal(self, block: bytes | memoryview) -> bytes:
        """Compress an unsealed block if that saves a quarter, and append its checksum."""
        body = memoryview(block)[self.header.itemsize :]
        if len(body) > 1024:
            packed = lz4.block.compress(body, store_size=False)
            if len(packed) < LZ4_SHARE * len(body):
                block = b"".join([bytes([FORMAT, LZ4]), block[2 : self.header.itemsize], packed])
        return b"".join([block, zlib.crc32(block).to_bytes(CRC_BYTES, "little")])

    def check(self, blocks: Sequence[bytes]) -> tuple[Array, Array]:
        """Verify sealed blocks. Returns the header of each, and the size of its body once decompressed."""
        head = self.header.itemsize
        if set(map(zlib.crc32, blocks)) != {_CRC_RESIDUE} or min(map(len, blocks)) < head + CRC_BYTES:
            raise damaged("its checksum is wrong")
        headers = np.frombuffer(b"".join([block[:head] for block in blocks]), self.header)
        check_format("a block of the replay", int(headers["format"].max()), FORMAT)
        sizes = headers["items"].astype(np.int64) * self.record.itemsize + headers["rows"] @ self._row_bytes
        if sizes.max() > MAX_BODY_BYTES or not headers["rows"].all():
            raise damaged("its header gives an impossible size")
        return headers, sizes

    def check_offsets(self, items: Array, offsets: Array) -> None:
        if (offsets >= items).any():
            raise damaged("it holds fewer items than the replay's table says")

    def check_indices(self, records: Array, rows: Array) -> None:
        """Verify records' pool indices. `rows[i]` is the length of each pool in the block of `records[i]`."""
        for name, pool in self.pool_of.items():
            if (rows[:, pool] <= records[name].T).any():
                raise damaged("an index points outside its pool")

    def pool_starts(self, headers: Array) -> Array:
        """Where each pool begins in each body."""
        pool_bytes = headers["rows"] * self._row_bytes
        records_end = headers["items"].astype(np.int64) * self.record.itemsize
        starts: Array = records_end[:, None] + pool_bytes.cumsum(axis=1) - pool_bytes
        return starts

    def body(self, block: bytes, size: int) -> bytes:
        """Decompress a block that has passed `check`, which gave its size."""
        body = block[self.header.itemsize : -CRC_BYTES]
        if block[1] == LZ4:
            try:
                body = lz4.block.decompress(body, uncompressed_size=size)
            except lz4.block.LZ4BlockError:
                raise damaged("it does not decompress") from None
        if len(body) != size or block[1] > LZ4:
            raise damaged("its size disagrees with its header")
        return body


def _pieces(rows: bytes | memoryview, counts: list[int]) -> list[memoryview]:
    """Cut the bytes of rows into pieces of so many rows."""
    data = memoryview(rows)
    width = len(data) // max(1, sum(counts))
    return [data[start * width : stop * width] for start, stop in pairwise(accumulate(counts, initial=0))]


def flatten(tree: Mapping[str, Any], parent: str = "") -> dict[str, Any]:
    """Turn `{"obs": {"camera": x}}` into `{"obs/camera": x}`."""
    if not isinstance(tree, Mapping):
        raise UsageError(f"expected a dict with an entry per field, not a {type(tree).__name__}")
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if not isinstance(name, str) or not name or "/" in name:
            raise UsageError(f"{name!r} is not a valid field name: use a string without '/'")
        flat |= flatten(value, f"{parent}{name}/") if isinstance(value, Mapping) else {parent + name: value}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for path, value in flat.items():
        *parents, name = path.split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    return tree


def conform(fields: Mapping[str, Field], data: Mapping[str, Any]) -> dict[str, Array]:
    """Check a batch against the fields, and return its columns in the declared dtypes."""
    columns = flatten(data)
    if columns.keys() != fields.keys():
        raise UsageError(f"the data has the fields {sorted(columns)}, but the replay has {sorted(fields)}")
    arrays = {name: _conform_column(name, field, columns[name]) for name, field in fields.items()}
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise UsageError(f"the fields hold different numbers of items: {lengths}")
    return arrays


def _conform_column(name: str, field: Field, values: Any) -> Array:
    array = np.asarray(values)
    if array.ndim == 0 or array.shape[1:] != field.shape:
        raise UsageError(f"field {name!r} has shape {array.shape}: expected a batch axis, then {field.shape}")
    if array.dtype == field.dtype:
        return array
    if array.dtype.kind in "biuf":
        with np.errstate(invalid="ignore", over="ignore"):
            cast = array.astype(field.dtype)
        # Floats may round. Any other change would make the stored item differ from the one that was added.
        intact = np.isinf(cast) == np.isinf(array) if cast.dtype.kind == "f" else cast == array
        if intact.all():
            return cast
    raise UsageError(f"field {name!r} has {array.dtype} values that {field.dtype} cannot hold")


def allocated_bytes(size: int) -> int:
    """What a value takes of a server's memory. Its allocator has four sizes per doubling."""
    step = 1 << max(4, (size - 1).bit_length() - 3)
    return size + -size % step


def damaged(cause: str) -> FormatError:
    return FormatError(f"a block of the replay is damaged ({cause}): restore the server's data, or start anew")
