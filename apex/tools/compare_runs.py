"""`apex plot`: from runs' folders to groups, and their curves."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from apex.core.arrays import Array
from apex.core.files import Output
from apex.errors import UsageError
from apex.report.comparison import CREATOR, FORMATS, MARK, Band, band, smoothed, write_bands
from apex.report.groups import FoundRun, Group, find_groups
from apex.report.page import render_report
from apex.report.run_view import RunView, view_of_folder
from apex.report.sources import CurveSource, SettingChange, find_source, result_files
from apex.report.streams import read_history
from apex.report.tables import Table
from apex.report.text import printable
from apex.run.events import RETURN_WINDOW
from apex.run.folder import RunFolder

log = logging.getLogger(__name__)

_NOTABLE_SHARE = 0.1
"""How much of a group's stretch may be cut off without a word. Seeds never end at quite the same step."""


class _Curve(NamedTuple):
    run: FoundRun
    x: Array
    y: Array
    marks: list[float]


def compare(
    paths: Sequence[Path],
    out: Path,
    *,
    labels: Sequence[str],
    x: str,
    y: str | None,
    smooth: int | None,
    by: Sequence[str] = (),
    overwrite: bool = False,
) -> list[str]:
    """Group runs by their settings, and write the groups' curves to `out`. Return the lines to print."""
    groups = find_groups(paths, by)
    runs = [run for group in groups for run in group.runs]
    _check_out(out, runs)
    output = Output(out, MARK, overwrite)
    output.check()
    if labels and len(labels) != len(groups):
        names = "; ".join(group.label for group in groups)
        raise UsageError(f"there are {len(labels)} labels for {len(groups)} groups, which are: {names}")
    if labels:
        groups = [group._replace(label=label) for group, label in zip(groups, labels, strict=True)]
    if out.suffix.lower() == ".html":
        _write_page(output, groups)
        return [f"wrote {out}"]
    y = y or ("score" if all(map(_has_scores, runs)) else "return")
    bands = [each for group in groups if (each := _band(group, x, y, smooth))]
    if not bands:
        raise UsageError(f"no run has a row with {y!r} yet")
    write_bands(output, bands, x, y)
    ends = [_end_of(each, x) for each in bands]
    changes = [
        f"{run.name} changed {change.setting} from {change.before} to {change.after} at {change.env_steps:,} steps"
        for run in runs
        for change in run.changes
    ]
    if any("'text " in each.label for each in bands):
        log.info("an environment's argument may be a secret: to show its text, add --by env.kwargs or env.wrappers")
    return [*map(printable, changes + ends), f"wrote {out}"]


def _write_page(output: Output, groups: list[Group]) -> None:
    views: dict[str, list[RunView]] = {}
    for group in groups:
        for run in group.runs:
            folder = RunFolder(run.path)
            folder.require_label()
            views.setdefault(group.label, []).append(
                replace(view_of_folder(folder, read_history(folder)), name=run.name)
            )
    with output.open() as file:
        file.write(render_report(views, creator=CREATOR))


def _has_scores(run: FoundRun) -> bool:
    """A run that is yet to record anything does not decide what is drawn."""
    evaluations = RunFolder(run.path).csv("evaluations")
    return bool(Table(evaluations).find("score")) if evaluations.is_file() else not result_files(run.path)


def _end_of(band: Band, x: str) -> str:
    runs = "1 run" if band.runs == 1 else f"{band.runs} runs"
    return f"{band.label}: {band.middle[-1]:,.4g} at {x} {band.x[-1]:,.0f}, over {runs}"


def _check_out(out: Path, runs: list[FoundRun]) -> None:
    if out.suffix.lower() not in FORMATS:
        raise UsageError(f"--out must end in one of {', '.join(FORMATS)}, unlike {out}")
    target = out.resolve()
    results = result_files(target.parent)
    if target in [*(run.path for run in runs), *results] or (results and target.name == "changes.csv"):
        raise UsageError(f"{out} holds a run's results: choose another --out")


def _band(group: Group, x: str, y: str, smooth: int | None) -> Band | None:
    if not (curves := [curve for run in group.runs if (curve := _curve(run, x, y, smooth))]):
        return None
    group.note_differences()
    result = band(group.label, [(curve.x, curve.y) for curve in curves])
    _name_short_runs(group.label, curves, x)
    return result._replace(marks=sorted({mark for curve in curves for mark in curve.marks}))


def _name_short_runs(label: str, curves: list[_Curve], x: str) -> None:
    first, last = min(curve.x[0] for curve in curves), max(curve.x[-1] for curve in curves)
    for curve in curves:
        if max(curve.x[0] - first, last - curve.x[-1]) > _NOTABLE_SHARE * (last - first):
            covered = f"covers {x} {curve.x[0]:,.0f} to {curve.x[-1]:,.0f}, of {first:,.0f} to {last:,.0f}"
            log.warning("%s %s, which cuts %r short: leave it out to see the rest", curve.run.name, covered, label)


def _curve(run: FoundRun, x: str, y: str, smooth: int | None) -> _Curve | None:
    if not result_files(run.path):
        log.warning("%s has recorded nothing yet, and is left out", run.name)
        return None
    source = find_source(run.path, x, y)
    places, values = source.read([x, y])
    usable = np.isfinite(places) & np.isfinite(values)
    if not usable.any():
        log.warning("%s has no row with %r yet, and is left out", run.name, y)
        return None
    if not usable.all():
        places, values = places[usable], values[usable]
    if (places[1:] < places[:-1]).any():
        order = places.argsort(kind="stable")
        places, values = places[order], values[order]
    values = smoothed(values, smooth or (RETURN_WINDOW if source.has("length") else 1))
    return _Curve(run, places, values, _marks(run.changes, source, x))


def _marks(changes: list[SettingChange], source: CurveSource, x: str) -> list[float]:
    """Where the changes lie along `x`: for a column that they do not have, at the first row after each."""
    if x in ("env_steps", "learner_steps") or not changes:
        return [getattr(change, x) for change in changes]
    steps, places = source.read(["env_steps", x])
    return [float(place) for change in changes for place in places[steps > change.env_steps][:1]]
