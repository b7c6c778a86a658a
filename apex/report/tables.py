"""Reads the numbers of a CSV file page by page, also after a spreadsheet has saved it again."""

import csv
import json
import math
import re
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from apex.core.arrays import Array
from apex.errors import UsageError
from apex.run.events import TEXT_COLUMNS

MAX_LINE, MAX_COLUMNS, MAX_TITLE_LINES = 1_000_000, 10_000, 100

_PAGE_CHARACTERS = 1 << 18
_WORDS = {
    **dict.fromkeys(("", "-", "na", "n/a", "#n/a", "<na>", "null", "none"), math.nan),
    **dict.fromkeys(("true", "yes"), 1.0),
    **dict.fromkeys(("false", "no"), 0.0),
}
"""What programs write in place of a number, in lower case."""
_SWAPPED_MARKS = str.maketrans(",.", ".,")


def read_table(path: Path) -> dict[str, Array]:
    """The columns of one of a run's CSV files that hold numbers. An empty cell is NaN."""
    table = Table(path)
    return table.read([name for name in table.names if name not in TEXT_COLUMNS])


class Table:
    """Reads a CSV file. The header is the line near the top with most of the `expected` names, or else the first."""

    def __init__(self, path: Path, expected: Collection[str] = ()) -> None:
        self.path = path
        with path.open("rb") as file:
            start = file.read(4)
        self._encoding = json.detect_encoding(start)
        top = list(islice(chain.from_iterable(self._pages_of_lines()), MAX_TITLE_LINES + 1))
        if start == b"PK\x03\x04" or any("\0" in line for line in top[:1]):
            raise UsageError(f"{path} is not text: save it as CSV")
        index, self._delimiter, self._header = _find_header(top, expected)
        if len(self._header) > MAX_COLUMNS:
            raise UsageError(f"{path} has more than {MAX_COLUMNS:,} columns: save a copy with only those to plot")
        self.title = top[:index]
        """The lines above the header."""
        self.names = [name for name in self._header if name]

    def find(self, name: str) -> str | None:
        """The column of this name, or else one that is spelled another way."""
        found = [name] if name in self.names else [other for other in self.names if _plain(other) == _plain(name)]
        if len(found) > 1:
            raise UsageError(f"{self.path} has both {found[0]!r} and {found[1]!r}: name one of them exactly")
        return found[0] if found else None

    def read(self, names: Sequence[str]) -> dict[str, Array]:
        columns = {name: array("d") for name in names}  # These grow in place, where NumPy's would be copied.
        for page in self.pages(names):
            for name, column in columns.items():
                column.frombytes(page[name].tobytes())
        return {name: np.frombuffer(column) for name, column in columns.items()}

    def pages(self, names: Sequence[str], skip: Callable[[str], None] | None = None) -> Iterator[dict[str, Array]]:
        """Yield the columns page by page. A bad row is an error, unless `skip` is given, which is told the reason."""
        if twice := [name for name in names if self._header.count(name) > 1]:
            raise UsageError(f"{self.path} has two columns named {twice[0]!r}: rename one")
        places = {name: self._header.index(name) for name in names}
        done = 0
        mark = ""
        for page in self._pages_of_lines():
            lines = page[max(0, len(self.title) + 1 - done) :]
            done += len(page)
            if any(map(str.strip, lines)):
                mark = mark or _decimal_mark(lines, self._delimiter)
                try:
                    yield self._read_at_once(lines, places, mark)
                except ValueError:
                    yield self._read_by_row(lines, done - len(lines), places, mark, skip)

    def _pages_of_lines(self) -> Iterator[list[str]]:
        """Yield lists of lines. A carriage return marks a last line without an end, which a run may be writing."""
        with self.path.open(encoding=self._encoding, errors="replace") as file:
            while text := file.read(_PAGE_CHARACTERS) + file.readline(MAX_LINE + 1):
                quotes = text.count('"')
                more: list[str] = []
                while quotes % 2 and len(more) < 100 and (line := file.readline(MAX_LINE + 1)):  # A cell of many lines.
                    quotes += line.count('"')
                    more.append(line)
                text += "".join(more)
                lines = (text[:-1] if text.endswith("\n") else text + "\r").split("\n")
                if len(text) > MAX_LINE and max(map(len, lines)) > MAX_LINE:
                    raise UsageError(f"{self.path} has a line of more than {MAX_LINE:,} characters: save it as CSV")
                yield lines

    def _read_at_once(self, lines: list[str], places: dict[str, int], mark: str) -> dict[str, Array]:
        """Read with NumPy, which is much faster than `_read_by_row`, but raises ValueError for anything unusual."""
        delimiter = self._delimiter
        wanted = set(places.values())
        if mark == ",":
            lines = "\n".join(lines).translate(_SWAPPED_MARKS).split("\n")
            delimiter = delimiter.translate(_SWAPPED_MARKS)
        kinds = np.dtype([(str(place), "f8" if place in wanted else "U1") for place in range(len(self._header))])
        load = partial(np.loadtxt, dtype=kinds, comments=None, delimiter=delimiter, quotechar='"', ndmin=1)
        try:
            rows: Array = load(lines)
        except ValueError:
            rows = load(_filled(lines, delimiter))
        return {name: rows[str(place)] for name, place in places.items()}

    def _read_by_row(
        self, lines: list[str], before: int, places: dict[str, int], mark: str, skip: Callable[[str], None] | None
    ) -> dict[str, Array]:
        reader = csv.reader(lines, delimiter=self._delimiter)
        rows = []
        while reader.line_num < len(lines):
            try:
                cells = [cell.strip() for cell in next(reader)]
                is_being_written = len(cells) < len(self._header) and lines[reader.line_num - 1].endswith("\r")
                if any(cells) and not is_being_written:
                    rows.append(self._numbers(cells, places, mark))
            except (csv.Error, _BadRowError) as error:
                column = f", column {error.args[1]!r}" if error.args[1:] else ""
                reason = f"{self.path}{column}, line {before + reader.line_num}: {error.args[0]}"
                if skip is None:
                    raise UsageError(reason) from None
                skip(reason)
        return dict(zip(places, np.array(rows).reshape(len(rows), len(places)).T, strict=True))

    def _numbers(self, cells: list[str], places: dict[str, int], mark: str) -> list[float]:
        if any(cells[len(self._header) :]):
            raise _BadRowError(f"it has {len(cells)} cells under {len(self._header)} columns")
        return [_number(cells[place] if place < len(cells) else "", name, mark) for name, place in places.items()]


class _BadRowError(Exception):
    """A row cannot be read. The arguments are the cause, and perhaps the column."""


def _filled(lines: list[str], delimiter: str) -> list[str]:
    """Put "nan" in each empty cell. An empty first cell is refused, since its whole row may be empty."""
    text = "\n".join([*lines, ""])
    for empty in (delimiter * 2, delimiter * 2, f"{delimiter}\n"):  # Twice, since neighbours share a delimiter.
        text = text.replace(empty, f"{delimiter}nan{empty[1]}")
    if f"\n{delimiter}" in f"\n{text}":
        raise ValueError("a row starts with an empty cell")
    return text.split("\n")


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.lstrip("# ").casefold())


def _find_header(top: list[str], expected: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the header's index, delimiter and names. If no line has an expected name, take that with most words."""
    rows = []
    hinted = ""
    wanted = set(map(_plain, expected))
    for index, line in enumerate(top):
        if hint := re.fullmatch(r'"?sep=(.)"?', line):
            hinted = hint[1]
            continue
        delimiter = hinted or max(",;\t", key=line.count)
        with suppress(csv.Error):
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter))]
            if any(names):
                rows.append((index, delimiter, names))

    def likeness(row: tuple[int, str, list[str]]) -> tuple[int, int]:
        return len(wanted.intersection(map(_plain, row[2]))), sum(name[:1].isalpha() for name in row[2])

    return max(rows if wanted else rows[:1], key=likeness, default=(0, ",", []))


def _decimal_mark(lines: list[str], delimiter: str) -> str:
    """Find the decimal mark, from a number in which it cannot separate thousands, or else from the delimiter."""
    with suppress(csv.Error):
        for cell in chain.from_iterable(csv.reader(lines, delimiter=delimiter)):
            if number := re.fullmatch(r"\s*[-+\N{MINUS SIGN}]?(\d*)([.,])(\d+)([eE][-+]?\d+)?\s*", cell):
                whole, mark, fraction, exponent = number.groups()
                if len(fraction) != 3 or exponent or not 1 <= len(whole) <= 3 or whole.startswith("0"):
                    return mark
    return "," if delimiter == ";" else "."


def _number(cell: str, column: str, mark: str) -> float:
    if re.search(rf"[^{mark}\d-]", cell) and re.fullmatch(r"[-\d.,\s]+", cell):
        raise _BadRowError(f"{cell[:40]!r} seems to have a thousands separator; save without those", column)
    if cell.lower() in _WORDS:
        return _WORDS[cell.lower()]
    try:
        return float(cell.replace(mark, ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise _BadRowError(f"{cell[:40]!r} is not a number", column) from None
