"""A CSV file that grows row by row, and can be continued after any crash."""

import csv
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TextIO

from apex.core.files import replacing
from apex.errors import FormatError

Row = Mapping[str, object]

_LONGEST_LINE = 1 << 16


def read_rows(path: Path, required: Sequence[str] = ()) -> Iterator[dict[str, str]]:
    """The rows that are whole, and have a value in every `required` column. The file may be missing."""
    with suppress(FileNotFoundError), _open(path) as file:
        for row in csv.DictReader(line for line in _lines(file) if line.endswith("\n")):
            if None not in row and None not in row.values() and all(map(row.get, required)):
                yield row


def last_row(path: Path) -> dict[str, str] | None:
    """The last whole row, from the file's tail alone. None if there is none, or the file is missing or unusable."""
    try:
        return _last_row(path, _header(path))
    except (OSError, FormatError):
        return None


def not_ours(path: Path, cause: str) -> FormatError:
    return FormatError(f"{path} is not as apex wrote it ({cause}): restore it, or move it away to start it anew")


class CsvLog:
    """Appends rows to a file that starts with `columns`. A new name adds a column, which earlier rows leave empty.

    A file that someone else wrote raises FormatError, and is left alone. After any error, open the file anew.
    """

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._path = path
        self._columns: list[str] = []
        self.last_row: dict[str, str] | None = None
        """The file's last row when it was opened."""
        if not _is_unwritten(path, columns):
            header = _header(path)
            if missing := [name for name in columns if name not in header]:
                raise not_ours(path, f"its first line lacks the column {missing[0]!r}")
            self.last_row = _last_row(path, header)
            self._columns = header if _drop_torn_line(path) else []
        self._widen(columns)

    def append(self, rows: Sequence[Row]) -> None:
        self._widen(name for row in rows for name in row)
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns, lineterminator="\n").writerows(rows)

    def _widen(self, names: Iterable[str]) -> None:
        if added := [name for name in dict.fromkeys(names) if name not in self._columns]:
            header = io.StringIO()
            csv.writer(header, lineterminator="\n").writerow([*self._columns, *added])
            with replacing(self._path) as file:
                file.write(header.getvalue().encode())
                if self._columns:
                    file.writelines(_padded_rows(self._path, len(added)))
            self._columns += added


def _open(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", errors="replace")


def _lines(file: TextIO) -> Iterator[str]:
    return iter(partial(file.readline, _LONGEST_LINE), "")


def _is_unwritten(path: Path, columns: Sequence[str]) -> bool:
    """Whether the file is missing, or holds only a part of its header."""
    with suppress(FileNotFoundError), _open(path) as file:
        return ",".join(columns).startswith(file.read(len(",".join(columns)) + 1))
    return True


def _header(path: Path) -> list[str]:
    with _open(path) as file:
        try:
            return next(csv.reader(_lines(file)), [])
        except csv.Error as error:
            raise not_ours(path, str(error)) from None


def _tail(path: Path) -> tuple[int, bytes]:
    """The last whole lines, and where they start. The first of them may lack its beginning."""
    with path.open("rb") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - 2 * _LONGEST_LINE))
        tail = file.read(2 * _LONGEST_LINE).replace(b"\r", b"\n")
    return start, tail[: tail.rfind(b"\n") + 1]


def _last_row(path: Path, header: list[str]) -> dict[str, str] | None:
    start, tail = _tail(path)
    lines = [line for line in tail.split(b"\n")[1:] if line.strip(b", ")]
    if not lines and not start:
        return None
    cells = next(csv.reader([lines[-1].decode(errors="replace")])) if lines else []
    if len(cells) != len(header):
        raise not_ours(path, "its last line does not have one value per column")
    return dict(zip(header, cells, strict=True))


def _drop_torn_line(path: Path) -> int:
    """Cut off a last line that a crash left unfinished. Return the size that is left."""
    start, tail = _tail(path)
    size = start + len(tail)
    if size < path.stat().st_size:
        os.truncate(path, size)
    return size


def _padded_rows(path: Path, cells: int) -> Iterator[bytes]:
    """Yield the rows with empty cells added. No cell holds a line break, so no line needs parsing."""
    with _open(path) as file:
        next(csv.reader(_lines(file)))
        while text := file.read(_LONGEST_LINE):
            yield text.encode().replace(b"\n", b"," * cells + b"\n")
