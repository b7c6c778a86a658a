"""Reads the numbers of a CSV file, also after a spreadsheet has saved it again."""

import csv
import io
import math
import re
from pathlib import Path

import numpy as np

from apex.replay.fields import Array
from apex.store.errors import UsageError
from apex.store.files import encoding_of

_TEXT_COLUMNS = ("event",)


def read_table(path: Path, columns: list[str] | None = None) -> dict[str, Array]:
    """Those of `columns` that it has, or all that hold numbers. An empty cell is NaN."""
    text, delimiter = _text(path)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    try:
        rows = [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}") from None
    if not rows:
        return {}
    header = [name.strip() for name in rows.pop(0)[1]]
    if rows and len(rows[-1][1]) < len(header) and not text.endswith(("\n", "\r")):
        rows.pop()  # A run is writing this line.
    for line, row in rows:
        if any(cell.strip() for cell in row[len(header) :]):
            raise UsageError(f"{path}, line {line}: it has {len(row)} cells under {len(header)} columns")
    table, mark = {}, _decimal_mark([cell for _, row in rows for cell in row], delimiter)
    for index, name in enumerate(header):
        if name in columns if columns else name and name not in _TEXT_COLUMNS:
            if name in table:
                raise UsageError(f"{path} has two columns named {name!r}")
            cells = [(line, row[index].strip() if index < len(row) else "") for line, row in rows]
            table[name] = _numbers(cells, f"{path}, column {name!r}", mark)
    return table


def column_names(path: Path) -> list[str]:
    text, delimiter = _text(path)
    first = next(csv.reader(text.splitlines()[:1], delimiter=delimiter), [])
    return [name.strip() for name in first if name.strip() and name not in _TEXT_COLUMNS]


def _text(path: Path) -> tuple[str, str]:
    content = path.read_bytes()
    text = content.decode(encoding_of(content), errors="replace").lstrip("\r\n")
    if content.startswith(b"PK\x03\x04") or "\0" in text:
        raise UsageError(f"{path} is not text: save it as CSV")
    if hint := re.match(r'"?sep=(.)"?[\r\n]+', text):
        return text[hint.end() :], hint[1]
    return text, max(",;\t", key=re.split(r"[\r\n]", text, maxsplit=1)[0].count)


def _decimal_mark(cells: list[str], delimiter: str) -> str:
    """The mark of a number that cannot be read as thousands. If there is none, the one that suits the delimiter."""
    numbers = (match for cell in cells if (match := re.fullmatch(r"\s*-?(\d*)([.,])(\d+)([eE][-+]?\d+)?\s*", cell)))
    for whole, mark, fraction, exponent in map(re.Match.groups, numbers):
        if len(fraction) != 3 or exponent or not 1 <= len(whole) <= 3 or whole.startswith("0"):
            return str(mark)
    return "," if delimiter == ";" else "."


def _numbers(cells: list[tuple[int, str]], where: str, mark: str) -> Array:
    values, other_mark = np.empty(len(cells)), "," if mark == "." else "."
    for index, (line, cell) in enumerate(cells):
        if other_mark in cell and re.fullmatch(r"[-\d.,]+", cell):
            raise UsageError(f"{where}, line {line}: {cell!r} seems to have a thousands separator; save without those")
        try:
            values[index] = float(cell.replace(mark, ".")) if cell else math.nan
        except ValueError:
            raise UsageError(f"{where}, line {line}: {cell!r} is not a number") from None
    return values
