"""Reads and writes a NumPy .npz file some rows at a time, so that it may be larger than memory."""

import io
import json
import math
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from apex.core.arrays import Array
from apex.errors import UsageError, check_format
from apex.replay.blocks import MAX_ITEM_BYTES

FORMAT = 1
"""Of an export."""
_PAGE_BYTES = 16 << 20
_MAX_HEADER_BYTES = 10_000  # NumPy's own limit, which it checks only once it has read the header.
_ENCRYPTED = 1  # A bit of a member's flags.


class _Column(NamedTuple):
    file: IO[bytes]
    length: int
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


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
    with _opened(path) as archive, ExitStack() as stack:
        columns = {name: _column(name, archive, stack) for name in names}
        lengths = {name: column.length for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"its arrays differ in length: {lengths}")
        rows = min(4096, max(1, _PAGE_BYTES // max(1, sum(column.row_bytes for column in columns.values()))))
        for start in range(0, total := lengths[names[0]], rows):
            count = min(rows, total - start)
            yield {
                name: np.frombuffer(column.file.read(count * column.row_bytes), column.dtype).reshape(
                    count, *column.shape
                )
                for name, column in columns.items()
            }


def write_column(
    archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], dtype: str, pages: Iterable[Array]
) -> None:
    """Add an array to an open .npz file. Together, the pages must fill `shape`."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        for page in pages:
            member.write(page.tobytes())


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
        if isinstance(comment := json.loads(archive.comment), dict):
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
    if (column := _Column(file, shape[0], shape[1:], dtype)).row_bytes > MAX_ITEM_BYTES:
        raise ValueError(f"a row of {name!r} has {column.row_bytes:,} bytes, above the limit of {MAX_ITEM_BYTES:,}")
    if min(shape) < 0 or max(shape) > sys.maxsize or column.length * column.row_bytes > member.file_size:
        raise ValueError(f"{name!r} does not hold the array of shape {shape} that its header announces")
    return column


def _header(name: str, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    prefix = file.read(2 if is_first_version else 4)
    if (size := int.from_bytes(prefix, "little")) > _MAX_HEADER_BYTES:
        raise ValueError(f"the header of {name!r} has {size:,} bytes, above the limit of {_MAX_HEADER_BYTES:,}")
    header = io.BytesIO(prefix + file.read(size))
    try:
        return read_header(header)
    except Exception:  # It is parsed as Python, which fails in many ways, MemoryError among them.
        raise ValueError(f"the header of {name!r} is damaged") from None
