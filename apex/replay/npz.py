"""Exports a replay to a NumPy .npz file, and reads such files into blocks. Both go by pages, in bounded memory."""

import io
import json
import math
import sys
import tempfile
import zipfile
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from apex.core.arrays import Array
from apex.core.files import Output
from apex.errors import UsageError, check_format
from apex.replay.blocks import MAX_ITEM_BYTES, Block, Layout
from apex.replay.reader import Reader
from apex.replay.shard import Shard
from apex.replay.storage import Storage

FORMAT = 1
"""Of an export."""
_PAGE_BYTES = 16 << 20
_MAX_HEADER_BYTES = 10_000  # NumPy's own limit, which it checks only once it has read the header.
_ENCRYPTED = 1  # A bit of a member's flags.

_EXPORT_PAGE_BYTES = 32 << 20
_MARK = rb'PK\x05\x06.{18}\{"format": \d+[^\n]*\}\Z'
"""The end of a zip file with an export's comment."""

Page = tuple[dict[str, Array], Array | None]
"""The columns of some items, and their priorities if they have any."""


def export_replay(
    storage: Storage, path: Path, *, returns: Mapping[str, Any] | None = None, overwrite: bool = False
) -> int:
    """Write an array per field, and `priority`: shard by shard, oldest first. Returns the number of items.

    The replay may be in use: items that are evicted before their turn are left out.
    For a run's replay, `returns` holds the settings that its items were made with, which an import checks.
    """
    layout = storage.layout
    reader = Reader(layout)
    if "priority" in layout.fields:
        raise UsageError("a replay with a field named 'priority' cannot be exported: the file uses that name")
    page_items = min(4096, max(storage.manifest.block_items, _EXPORT_PAGE_BYTES // layout.item_bytes))
    with Output(path, _MARK, overwrite).open() as file, tempfile.TemporaryFile(dir=path.parent) as spool:
        # An .npz holds whole columns, whose length comes first. So the blocks wait on disk, still compressed.
        count = sum(_spool_shard(shard, page_items, spool) for shard in storage.shards)
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.comment = json.dumps({"format": FORMAT} | ({"returns": returns} if returns else {})).encode()
            for name, field in layout.fields.items():
                pages = (reader.gather(blocks, entries["offset"])[name] for blocks, entries in _spooled_pages(spool))
                write_column(archive, name, (count, *field.shape), field.dtype, pages)
            priorities = (entries["priority"] for _, entries in _spooled_pages(spool))
            write_column(archive, "priority", (count,), "float32", priorities)
    return count


def _spool_shard(shard: Shard, page_items: int, spool: IO[bytes]) -> int:
    """Copy a shard's live blocks and table entries into the spool. Returns the number of items."""
    state = shard.state()
    counter = state.oldest
    count = 0
    while counter < state.next:
        slot = counter % shard.capacity
        entries = shard.read_table(slot, min(shard.capacity, slot + page_items, slot + state.next - counter))
        counters = np.arange(counter, counter + max(1, len(entries)))
        counter += len(counters)
        firsts, block_of = np.unique(counters - entries["offset"], return_inverse=True)
        blocks = shard.store.ask(shard.request_blocks(state.epoch, firsts))
        # Only an item that is still live now was surely read before its slot was used again.
        live = (counters >= shard.state().oldest) & np.array([block is not None for block in blocks])[block_of]
        if live.any():
            np.save(spool, entries[live])
            np.save(spool, block_of[live])
            np.save(spool, [len(block or b"") for block in blocks])
            spool.write(b"".join(block or b"" for block in blocks))
            count += int(live.sum())
    return count


def _spooled_pages(spool: IO[bytes]) -> Iterator[tuple[list[bytes], Array]]:
    """The block and the table entry of each spooled item."""
    end = spool.seek(0, 2)
    spool.seek(0)
    while spool.tell() < end:
        entries, block_of, lengths = (np.load(spool) for _ in range(3))
        blocks = [spool.read(length) for length in lengths]
        yield [blocks[index] for index in block_of], entries


def write_column(
    archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], dtype: str, pages: Iterable[Array]
) -> None:
    """Add an array to an open .npz file. Together, the pages must fill `shape`."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        for page in pages:
            member.write(page.tobytes())


class _Column(NamedTuple):
    file: IO[bytes]
    length: int
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, rows: int) -> Array:
        return np.frombuffer(self.file.read(rows * self.row_bytes), self.dtype).reshape(rows, *self.shape)


def array_names(path: Path) -> set[str]:
    with _opened(path) as archive:
        return {name.removesuffix(".npy") for name in archive.namelist()}


def row_count(path: Path, name: str) -> int:
    """The length of one array, from its header alone."""
    with _opened(path) as archive, ExitStack() as stack:
        return _column(name, archive, stack).length


def read_comment(path: Path) -> dict[str, Any]:
    """What an export says of itself. It is empty for any other file."""
    with _opened(path) as archive:
        return _comment(archive)


def read_pages(path: Path, names: list[str]) -> Iterator[dict[str, Array]]:
    """Read the named arrays side by side, some rows at a time."""
    with _opened(path) as archive, ExitStack() as stack:
        columns = {name: _column(name, archive, stack) for name in names}
        lengths = {name: column.length for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"its arrays differ in length: {lengths}")
        rows = min(4096, max(1, _PAGE_BYTES // max(1, sum(column.row_bytes for column in columns.values()))))
        total = lengths[names[0]]
        for start in range(0, total, rows):
            yield {name: column.read(min(rows, total - start)) for name, column in columns.items()}


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            check_format(str(path), _comment(archive).get("format", FORMAT), FORMAT)
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, NotImplementedError, OSError) as error:
        raise UsageError(f"{path} cannot be read as a .npz file: {error}") from None


def _comment(archive: zipfile.ZipFile) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        comment = json.loads(archive.comment)
        if isinstance(comment, dict):
            return comment
    return {}


def _column(name: str, archive: zipfile.ZipFile, stack: ExitStack) -> _Column:
    member = archive.getinfo(f"{name}.npy")
    if member.flag_bits & _ENCRYPTED:
        raise ValueError(f"{name!r} is encrypted: unpack it, and save it with numpy.savez")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # Others unpack without any bound.
        raise ValueError(f"{name!r} is not compressed as NumPy does it: save it with numpy.savez_compressed")
    file = stack.enter_context(archive.open(member))
    shape, is_fortran, dtype = _header(name, file)
    if dtype.kind not in "biuf" or not shape:
        raise ValueError(f"{name!r} must be an array of numbers with a row per item, not {dtype} of shape {shape}")
    if is_fortran:
        raise ValueError(f"{name!r} is in Fortran order: save numpy.ascontiguousarray of it")
    column = _Column(file, shape[0], shape[1:], dtype)
    if column.row_bytes > MAX_ITEM_BYTES:
        raise ValueError(f"a row of {name!r} has {column.row_bytes:,} bytes, above the limit of {MAX_ITEM_BYTES:,}")
    if min(shape) < 0 or max(shape) > sys.maxsize or column.length * column.row_bytes > member.file_size:
        raise ValueError(f"{name!r} does not hold the array of shape {shape} that its header announces")
    return column


def _header(name: str, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    prefix = file.read(2 if is_first_version else 4)
    size = int.from_bytes(prefix, "little")
    if size > _MAX_HEADER_BYTES:
        raise ValueError(f"the header of {name!r} has {size:,} bytes, above the limit of {_MAX_HEADER_BYTES:,}")
    header = io.BytesIO(prefix + file.read(size))
    try:
        return read_header(header)
    except Exception:  # It is parsed as Python, which fails in many ways, MemoryError among them.
        raise ValueError(f"the header of {name!r} is damaged") from None


class _Item(NamedTuple):
    columns: dict[str, Array]
    priority: float | None
    frames: set[int]
    """The hashes of its rows in the widest pool."""


def pack_pages(layout: Layout, pages: Iterable[Page], block_items: int) -> Iterator[tuple[list[Block], Array | None]]:
    """Pack a long series of whole items, so that those which share frames share a block.

    Yields blocks and their priorities, in the order of the items. A page may hold fewer of a camera's items than a
    block does.
    """
    if not layout.is_camera:
        yield from ((layout.pack_all(columns, block_items), priorities) for columns, priorities in pages)
        return
    items = (item for page in pages for item in _split(layout, *page))
    waiting = deque(islice(items, block_items))
    while waiting:
        run = [waiting.popleft() for _ in range(_first_break(list(waiting)))]
        columns = {name: np.concatenate([item.columns[name] for item in run]) for name in layout.fields}
        priorities = None if run[0].priority is None else np.array([item.priority for item in run])
        yield layout.pack_all(columns, len(run)), priorities
        waiting += islice(items, len(run))


def _split(layout: Layout, columns: dict[str, Array], priorities: Array | None) -> Iterator[_Item]:
    widest = max(layout.pools.values(), key=lambda field: field.row_bytes)
    names = [name for name, field in layout.fields.items() if field.pool == widest.pool]
    for at in range(len(columns[names[0]])):
        yield _Item(
            {name: column[at : at + 1] for name, column in columns.items()},
            None if priorities is None else float(priorities[at]),
            {hash(row.tobytes()) for name in names for row in columns[name][at].reshape(-1, *widest.row_shape)},
        )


def _first_break(items: list[_Item]) -> int:
    """Count the fewest leading items that share no frame with the others."""
    last_use = {frame: at for at, item in enumerate(items) for frame in item.frames}
    reach = np.maximum.accumulate([max(last_use[frame] for frame in item.frames) for item in items])
    return int((reach == np.arange(len(items))).argmax()) + 1
