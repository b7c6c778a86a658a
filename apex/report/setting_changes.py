"""Reads changes.csv, which has a row for each setting that was changed when a run was resumed."""

import csv
import json
from pathlib import Path
from typing import Any, NamedTuple

from apex.errors import UsageError


class Change(NamedTuple):
    env_steps: int
    learner_steps: int
    setting: str
    before: Any
    after: Any


def read_changes(path: Path) -> list[Change]:
    """Oldest first. A run that was never changed has no such file."""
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


def _change(row: dict[str, str]) -> Change:
    counts = int(row["env_steps"]), int(row["learner_steps"])
    return Change(*counts, row["setting"], json.loads(row["before"]), json.loads(row["after"]))
