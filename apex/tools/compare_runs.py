"""`apex plot`: from runs' folders to groups, and their curves."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from apex.config.schema import Tag
from apex.config.settings import Settings, Values, tags_of
from apex.config.sources import read_file
from apex.core.arrays import Array
from apex.core.files import Output
from apex.errors import UsageError, suggest
from apex.report.comparison import FORMATS, MARK, Band, band, smoothed, write_bands
from apex.report.sources import CurveSource, SettingChange, find_source, read_changes, result_files
from apex.report.text import printable
from apex.run.events import RETURN_WINDOW
from apex.run.folder import RunFolder

log = logging.getLogger(__name__)

_NO_DIFFERENCE = ("run.seed", "run.steps", "run.updates", "run.stop_at_return", "run.time_limit", "run.tensorboard")
_ALWAYS_COMPARED = ("actor.envs",)
"""A resume may change it freely, but it decides the rates of exploration, so users sweep it."""
_NOTABLE_SHARE = 0.1
"""How much of a group's stretch may be cut off without a word. Seeds never end at quite the same step."""


@dataclass(frozen=True)
class _Run:
    path: Path
    settings: Values
    """All of them, as they were last. Empty for results from elsewhere."""
    compared: dict[str, str]
    """Those that tell groups apart, each with all the values that it has had."""
    changes: list[SettingChange]

    @property
    def name(self) -> str:
        return os.path.relpath(self.path)


class _Curve(NamedTuple):
    run: _Run
    x: Array
    y: Array
    marks: list[float]


def compare(
    paths: Sequence[Path],
    out: Path,
    *,
    labels: Sequence[str],
    x: str,
    y: str,
    smooth: int | None,
    by: Sequence[str] = (),
    overwrite: bool = False,
) -> list[str]:
    """Group runs by their settings, and write the groups' curves to `out`. Return the lines to print."""
    aliases: dict[str, str] = {}
    found = dict.fromkeys(run.resolve() for path in paths for run in _runs_in(path))
    runs = [_load(run, by, aliases) for run in found]
    known = [name for run in runs for name in run.settings]
    if unknown := [name for name in by if name not in known]:
        raise UsageError(f"no run has the setting {unknown[0]!r}: {suggest(unknown[0], known)}")
    _check_out(out, runs)
    output = Output(out, MARK, overwrite)
    output.check()
    groups: dict[str, list[_Run]] = {}
    for run in runs:
        groups.setdefault(repr(run.compared or run.path), []).append(run)
    names = _names([members[0] for members in groups.values()])
    if labels and len(labels) != len(groups):
        raise UsageError(f"there are {len(labels)} labels for {len(groups)} groups, which are: {'; '.join(names)}")
    bands = [
        each
        for label, members in zip(labels or names, groups.values(), strict=True)
        if (each := _band(label, members, x, y, smooth))
    ]
    if not bands:
        raise UsageError(f"no run has a row with {y!r} yet")
    write_bands(output, bands, x, y)
    ends = [_end_of(each, x) for each in bands]
    changes = [
        f"{run.name} changed {change.setting} from {change.before} to {change.after} at {change.env_steps:,} steps"
        for run in runs
        for change in run.changes
    ]
    if any(alias in each.label for alias in aliases.values() for each in bands):
        log.info("an environment's argument may be a secret: to show its text, add --by env.kwargs or env.wrappers")
    return [*map(printable, changes + ends), f"wrote {out}"]


def _end_of(band: Band, x: str) -> str:
    runs = "1 run" if band.runs == 1 else f"{band.runs} runs"
    return f"{band.label}: {band.middle[-1]:,.4g} at {x} {band.x[-1]:,.0f}, over {runs}"


def _check_out(out: Path, runs: list[_Run]) -> None:
    if out.suffix.lower() not in FORMATS:
        raise UsageError(f"--out must end in one of {', '.join(FORMATS)}, unlike {out}")
    target = out.resolve()
    results = result_files(target.parent)
    if target in [*(run.path for run in runs), *results] or (results and target.name == "changes.csv"):
        raise UsageError(f"{out} holds a run's results: choose another --out")


def _runs_in(path: Path) -> list[Path]:
    """A CSV file, a run's folder, or a folder of those folders."""
    if result_files(path):
        return [path]
    if runs := [inner for inner in sorted(path.iterdir()) if inner.is_dir() and result_files(inner)]:
        return runs
    raise UsageError(f"there is no episodes.csv or monitor.csv in {path}, or in a folder in it")


def _load(path: Path, by: Sequence[str], aliases: dict[str, str]) -> _Run:
    folder = RunFolder(path)
    if not folder.config.exists():
        return _Run(path, {}, {}, [])

    def shown(name: str, value: object) -> object:
        if Tag.SECRET not in tags_of(name) or name in by:
            return value
        if name == "env.wrappers" and isinstance(value, list):
            return [{"name": each["name"]} | _without_texts(_arguments(each), aliases) for each in value]
        return _without_texts(value, aliases)

    values = Settings.from_values(read_file(folder.config)).values()
    settings = {name: shown(name, value) for name, value in values.items()}
    names = [name for name in settings if name in (*by, *_ALWAYS_COMPARED) or _is_experimental(name)]
    changes = [
        change._replace(before=shown(change.setting, change.before), after=shown(change.setting, change.after))
        for change in read_changes(folder.csv("changes"))
        if change.setting in names
    ]
    return _Run(path, settings, {name: _values_of(name, settings[name], changes) for name in names}, changes)


def _arguments(wrapper: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in wrapper.items() if key != "name"}


def _without_texts(value: Any, aliases: dict[str, str]) -> Any:
    """Give each text an alias, the same in all runs. An environment's argument may be a secret, and plots travel."""
    if isinstance(value, dict):
        return {key: _without_texts(inner, aliases) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_texts(inner, aliases) for inner in value]
    if isinstance(value, str):
        return aliases.setdefault(value, f"text {len(aliases) + 1}")
    return value


def _is_experimental(name: str) -> bool:
    return name not in _NO_DIFFERENCE and Tag.OPERATING not in tags_of(name)


def _values_of(name: str, last: object, changes: list[SettingChange]) -> str:
    """Describe a setting's values over a run. Steps are rounded, so that seeds changed at nearly one step match."""
    own = [change for change in changes if change.setting == name]
    later = [f", then {change.after} from step {float(f'{change.env_steps:.2g}'):,.0f}" for change in own]
    return f"{own[0].before if own else last}{''.join(later)}"


def _names(groups: list[_Run]) -> list[str]:
    """Name each group, given as one of its runs, by the settings that tell it from the others."""
    known = [run.compared for run in groups if run.compared]
    differing = _differing(known)
    if len(differing) > 3:  # Another preset or environment brings many differences with it.
        leading = [name for name in differing if name in ("env.id", "run.preset")]
        if len({tuple(settings[name] for name in leading) for settings in known}) == len(known):
            differing = leading

    def name_of(run: _Run) -> str:
        shown = dict.fromkeys([*differing, *(change.setting for change in run.changes)])
        return (
            ", ".join(f"{name} = {run.compared[name]}" for name in shown if name in run.compared)
            or run.compared["env.id"]
        )

    return [name_of(run) if run.compared else run.name for run in groups]


def _differing(settings: Sequence[Values]) -> list[str]:
    """Return the settings that differ. An agent's own are compared only among the runs that have them."""
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if len({repr(each[name]) for each in settings if name in each}) > 1]


def _band(label: str, runs: list[_Run], x: str, y: str, smooth: int | None) -> Band | None:
    if not (curves := [curve for run in runs if (curve := _curve(run, x, y, smooth))]):
        return None
    if pooled := [name for name in _differing([run.settings for run in runs]) if name not in _NO_DIFFERENCE]:
        log.info("the runs of %r differ in %s: to draw them apart, add --by %s", label, ", ".join(pooled), pooled[0])
    result = band(label, [(curve.x, curve.y) for curve in curves])
    _name_short_runs(label, curves, x)
    return result._replace(marks=sorted({mark for curve in curves for mark in curve.marks}))


def _name_short_runs(label: str, curves: list[_Curve], x: str) -> None:
    first, last = min(curve.x[0] for curve in curves), max(curve.x[-1] for curve in curves)
    for curve in curves:
        if max(curve.x[0] - first, last - curve.x[-1]) > _NOTABLE_SHARE * (last - first):
            covered = f"covers {x} {curve.x[0]:,.0f} to {curve.x[-1]:,.0f}, of {first:,.0f} to {last:,.0f}"
            log.warning("%s %s, which cuts %r short: leave it out to see the rest", curve.run.name, covered, label)


def _curve(run: _Run, x: str, y: str, smooth: int | None) -> _Curve | None:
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
