"""`apex plot`: from runs' folders to groups, and their curves."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from apex.config.settings import Settings, Values
from apex.config.sources import read_file
from apex.replay.fields import Array
from apex.report.comparison import FORMATS, band, smoothed, write_bands
from apex.report.status_text import printable
from apex.report.tables import column_names, read_table
from apex.run.events import RETURN_WINDOW
from apex.run.folder import RunFolder
from apex.store.errors import UsageError, suggest

log = logging.getLogger(__name__)

_NO_DIFFERENCE = ("run.seed", "run.steps", "run.updates", "run.stop_at_return", "run.time_limit", "run.tensorboard")
_STREAMS = ("episodes", "evaluations", "metrics")


def compare(
    paths: Sequence[Path], out: Path, *, labels: Sequence[str], x: str, y: str, smooth: int | None
) -> list[str]:
    """Returns what there is to say."""
    if out.suffix.lower() not in FORMATS:
        raise UsageError(f"--out must end in one of {', '.join(FORMATS)}, unlike {out}")
    runs = list(dict.fromkeys(run.resolve() for path in paths for run in _runs_in(path)))
    target = out.resolve()
    if target in runs or target in _files(target.parent):
        raise UsageError(f"{out} holds a run's results: choose another --out")
    groups: dict[str, tuple[Values, list[Path]]] = {}
    for run in runs:
        settings = _settings(run)
        groups.setdefault(repr(settings or run), (settings, []))[1].append(run)
    names = _names(list(groups.values()))
    if labels and len(labels) != len(groups):
        raise UsageError(f"there are {len(labels)} labels for {len(groups)} groups, which are: {'; '.join(names)}")
    bands = [
        band(label, curves)
        for label, (_, members) in zip(labels or names, groups.values(), strict=True)
        if (curves := [curve for run in members if (curve := _curve(run, x, y, smooth))])
    ]
    if not bands:
        raise UsageError(f"no run has a row with {y!r} yet")
    write_bands(out, bands, x, y)
    ends = [
        f"{each.label}: {each.middle[-1]:,.4g} at {x} {each.x[-1]:,.0f}, over {each.runs} run{'s' * (each.runs > 1)}"
        for each in bands
    ]
    return [*map(printable, ends), f"wrote {out}"]


def _files(run: Path) -> list[Path]:
    return [run] if run.is_file() else [path for stream in _STREAMS if (path := RunFolder(run).csv(stream)).exists()]


def _runs_in(path: Path) -> list[Path]:
    """A CSV file, a run's folder, or a folder of those folders."""
    runs = [path] if _files(path) else [inner for inner in sorted(path.iterdir()) if inner.is_dir() and _files(inner)]
    if not runs:
        raise UsageError(f"there is no episodes.csv in {path}, or in a folder in it")
    return runs


def _settings(run: Path) -> Values:
    if not (config := RunFolder(run).config).exists():
        return {}
    return {
        name: value
        for name, value in Settings.from_values(read_file(config)).values().items()
        if name not in _NO_DIFFERENCE
    }


def _names(groups: list[tuple[Values, list[Path]]]) -> list[str]:
    known = [settings for settings, _ in groups if settings]
    differing = [name for name in (known[0] if known else ()) if any(other[name] != known[0][name] for other in known)]
    if len(differing) > 3:  # Another preset or environment brings many differences with it.
        leading = [name for name in differing if name in ("env.id", "run.preset")]
        if len({tuple(settings[name] for name in leading) for settings in known}) == len(known):
            differing = leading
    return [
        ", ".join(f"{name} = {settings[name]}" for name in differing) or settings["env.id"]
        if settings
        else os.path.relpath(runs[0])
        for settings, runs in groups
    ]


def _curve(run: Path, x: str, y: str, smooth: int | None) -> tuple[Array, Array] | None:
    columns = {path: column_names(path) for path in _files(run)}
    path = next((path for path, names in columns.items() if x in names and y in names), None)
    if path is None:
        known = {name for names in columns.values() for name in names}
        missing = next((name for name in (y, x) if name not in known), None)
        problem = f"no column {missing!r}" if missing else f"no file with both {x!r} and {y!r}"
        raise UsageError(f"{run} has {problem}" + (f": {suggest(missing, known)}" if missing and known else ""))
    table = read_table(path, [x, y])
    rows = np.flatnonzero(np.isfinite(table[x]) & np.isfinite(table[y]))
    if not len(rows):
        log.warning("%s has no row with %r yet, and is left out", path, y)
        return None
    rows = rows[table[x][rows].argsort(kind="stable")]
    return table[x][rows], smoothed(table[y][rows], smooth or (RETURN_WINDOW if "length" in columns[path] else 1))
