"""A CSV file that grows row by row, and can be continued after any crash."""

import csv
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from apex.store.errors import FormatError
from apex.store.files import replacing

Row = Mapping[str, object]

_LONGEST_LINE = 1 << 16


def read_rows(path: Path, required: Sequence[str] = ()) -> Iterator[dict[str, str]]:
    """The whole rows of a file, which may be missing. A last line that a crash cut short is left out."""
    if not path.exists():
        return
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        reader = csv.DictReader(line for line in file if line.endswith(("\n", "\r")))
        try:
            if reader.fieldnames and (missing := [name for name in required if name not in reader.fieldnames]):
                raise _not_ours(path, f"its first line lacks the column {missing[0]!r}")
            for row in reader:
                if None in row or None in row.values():
                    raise _not_ours(path, f"line {reader.line_num} does not have one value per column")
                if any(row.values()):
                    yield row
        except csv.Error as error:
            raise _not_ours(path, str(error)) from None


class CsvLog:
    """The file starts with `columns`. A row with a new name adds a column, which earlier rows leave empty."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._path = path
        header: list[str] = []
        if path.exists():
            _drop_torn_line(path)
            with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
                header = next(csv.reader(file), [])
        self._columns = header
        self._widen(columns)

    def append(self, rows: Sequence[Row]) -> None:
        self._widen(name for row in rows for name in row)
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns, lineterminator="\n").writerows(rows)

    def _widen(self, names: Iterable[str]) -> None:
        columns = list(dict.fromkeys([*self._columns, *names]))
        if len(columns) > len(set(self._columns)):
            with replacing(self._path) as file:
                text = io.TextIOWrapper(file, encoding="utf-8", newline="")
                writer = csv.DictWriter(text, columns, lineterminator="\n")
                writer.writeheader()
                writer.writerows(read_rows(self._path))
                text.detach()
            self._columns = columns


def _drop_torn_line(path: Path) -> None:
    with path.open("rb+") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_LINE))
        file.truncate(start + file.read().replace(b"\r", b"\n").rfind(b"\n") + 1)


def _not_ours(path: Path, cause: str) -> FormatError:
    return FormatError(f"{path} is not as apex wrote it ({cause}): restore it, or move it away to start it anew")
