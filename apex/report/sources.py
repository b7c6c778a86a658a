"""Where a curve's numbers come from: a run's folder, Stable-Baselines3's monitor files, or any CSV file."""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from apex.core.arrays import Array
from apex.errors import UsageError, suggest
from apex.report.tables import Table
from apex.run.events import Stream
from apex.run.folder import RunFolder

_MONITOR_NAMES = {"return": "r", "length": "l", "time": "t", "env_steps": "l"}


def result_files(run: Path) -> list[Path]:
    if run.is_file():
        return [run]
    ours = [path for stream in get_args(Stream) if (path := RunFolder(run).csv(stream)).is_file()]
    return ours or sorted(run.glob("*monitor.csv"))


def find_source(run: Path, x: str, y: str) -> "CurveSource":
    """The first of a run's files that has both columns."""
    paths = result_files(run)
    if y == "score":  # metrics.csv repeats the newest score in each row, at later steps than it was reached at.
        paths.sort(key=lambda path: path.name != "evaluations.csv")
    tables = [Table(path, (x, y, *_MONITOR_NAMES.values())) for path in paths]
    is_monitor = all(table.find(name) for table in tables for name in _MONITOR_NAMES.values())
    sources = [_Monitors(tables)] if is_monitor else list(map(CurveSource, tables))
    for source in sources:
        if source.has(x) and source.has(y):
            return source
    known = {name for table in tables for name in table.names}
    if not known:
        raise UsageError(f"{run} is empty: it needs a line of column names, and rows of numbers")
    missing = next((name for name in (y, x) if not any(source.has(name) for source in sources)), None)
    problem = f"no column {missing!r}" if missing else f"no file with both {x!r} and {y!r}"
    raise UsageError(f"{run} has {problem}" + (f": {suggest(missing, known)}" if missing else ""))


class CurveSource:
    def __init__(self, table: Table) -> None:
        self._table = table

    def has(self, name: str) -> bool:
        return self._table.find(name) is not None

    def read(self, names: Sequence[str]) -> list[Array]:
        return _read(self._table, names)


class _Monitors(CurveSource):
    """Reads Stable-Baselines3's monitor files, of which there is one for each environment, as one run."""

    def __init__(self, tables: list[Table]) -> None:
        super().__init__(tables[0])
        self._tables = tables

    def has(self, name: str) -> bool:
        return name in _MONITOR_NAMES or all(table.find(name) for table in self._tables)

    def read(self, names: Sequence[str]) -> list[Array]:
        own = [name if self._table.find(name) else _MONITOR_NAMES[name] for name in names]
        columns = self._merged(own) if len(self._tables) > 1 else _read(self._table, own)
        return [
            np.nancumsum(column) if (name, stored) == ("env_steps", "l") else column
            for name, stored, column in zip(names, own, columns, strict=True)
        ]

    def _merged(self, names: list[str]) -> list[Array]:
        starts = list(map(_start_time, self._tables))
        parts = []
        for table, start in zip(self._tables, starts, strict=True):
            part = _read(table, ["t", *names])
            part[0] += start - min(starts)
            parts.append(part)
        times, *columns = map(np.concatenate, zip(*parts, strict=True))
        order = times.argsort(kind="stable")
        return [column[order] for column in columns]


def _read(table: Table, names: Sequence[str]) -> list[Array]:
    """Read columns in the order of `names`, which may repeat."""
    found = [table.find(name) or name for name in names]
    columns = table.read(found)
    return [columns[name] for name in found]


def _start_time(table: Table) -> float:
    found = re.search(r't_start"*: *(\d+\.?\d*)', "".join(table.title))
    return float(found[1]) if found else 0.0


class SettingChange(NamedTuple):
    env_steps: int
    learner_steps: int
    setting: str
    before: Any
    after: Any


def read_changes(path: Path) -> list[SettingChange]:
    """Read changes.csv, which has a row for each setting that a resume changed, oldest first. It may be missing."""
    if not path.is_file():
        return []
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        reader = csv.DictReader(file, restval="")
        try:
            return [_change(row) for row in reader if any(row.values())]
        except (csv.Error, KeyError, ValueError, RecursionError):
            raise UsageError(
                f"{path}, line {reader.line_num}, is not as apex wrote it: restore the file, or move it away"
            ) from None


def _change(row: dict[str, str]) -> SettingChange:
    counts = int(row["env_steps"]), int(row["learner_steps"])
    return SettingChange(*counts, row["setting"], json.loads(row["before"]), json.loads(row["after"]))
