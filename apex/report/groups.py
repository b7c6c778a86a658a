"""Finds runs in folders, and groups the seeds of each experiment under a name that tells it from the others."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from apex.config.schema import Tag
from apex.config.settings import Settings, Values, tags_of
from apex.config.sources import read_file
from apex.errors import UsageError, suggest
from apex.report.sources import SettingChange, read_changes, result_files
from apex.run.demo_buffers import demo_files
from apex.run.folder import RunFolder
from apex.run.steering import SteeringFile

log = logging.getLogger(__name__)

LIMITS = ("run.steps", "run.updates", "run.stop_at_return", "run.time_limit")
_NO_DIFFERENCE = ("run.seed", *LIMITS, "run.tensorboard", "run.track")
_ALWAYS_COMPARED = ("actor.envs",)
"""A resume may change it freely, but it decides the rates of exploration, so users sweep it."""
_DEEPEST = 3


@dataclass(frozen=True)
class FoundRun:
    path: Path
    settings: Values
    """All of them, as they were last, without the texts that may be secret. Empty for results from elsewhere."""
    compared: dict[str, str]
    """Those that tell groups apart, each with all the values that it has had."""
    changes: list[SettingChange]

    @property
    def name(self) -> str:
        return os.path.relpath(self.path)


class Group(NamedTuple):
    label: str
    runs: list[FoundRun]

    def note_differences(self) -> None:
        """Say if its runs were operated differently."""
        if pooled := [name for name in differing([run.settings for run in self.runs]) if name not in _NO_DIFFERENCE]:
            log.info("the runs of %r differ in %s: to part them, add --by %s", self.label, ", ".join(pooled), pooled[0])


def runs_in(path: Path, depth: int = _DEEPEST) -> list[Path]:
    """Find the runs in a CSV file, a run's folder, or a folder of those folders."""
    if result_files(path) or RunFolder(path).label():
        return [path]
    inner = sorted(path.iterdir()) if depth and path.is_dir() else []
    return [run for each in inner if each.is_dir() for run in runs_in(each, depth - 1)]


def find_groups(paths: Sequence[Path], by: Sequence[str] = ()) -> list[Group]:
    """Group the runs in these paths. The settings in `by` part groups too."""
    found: list[Path] = []
    for path in paths:
        if not (inside := runs_in(path)):
            raise UsageError(f"there is no episodes.csv or monitor.csv in {path}, or in a folder in it")
        found += [run.resolve() for run in inside]
    aliases: dict[str, str] = {}
    runs = [_load(run, by, aliases) for run in dict.fromkeys(found)]
    known = [name for run in runs for name in run.settings]
    if unknown := [name for name in by if name not in known]:
        raise UsageError(f"no run has the setting {unknown[0]!r}: {suggest(unknown[0], known)}")
    members: dict[str, list[FoundRun]] = {}
    for run in runs:
        members.setdefault(repr(run.compared or run.path), []).append(run)
    return list(map(Group, _names([each[0] for each in members.values()]), members.values()))


def _load(path: Path, by: Sequence[str], aliases: dict[str, str]) -> FoundRun:
    folder = RunFolder(path)
    if not folder.config.exists():
        return FoundRun(path, {}, {}, [])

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
    compared = {name: _values_of(name, settings[name], changes) for name in names}
    return FoundRun(path, settings, compared | _other_inputs(folder), changes)


def _other_inputs(folder: RunFolder) -> dict[str, str]:
    """What makes another experiment, though it is no setting. The values of a curriculum differ from seed to seed."""
    steered = sorted({command.name for command in SteeringFile(folder.steering).read()})
    demos = sorted(file.path.stem for file in demo_files(folder.demos))
    return {"steered": " and ".join(steered) or "nothing", "demos": " and ".join(demos) or "none"}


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


def _names(groups: list[FoundRun]) -> list[str]:
    """Name each group, given as one of its runs, by the settings that tell it from the others."""
    known = [run.compared for run in groups if run.compared]
    names = differing(known)
    if len(names) > 3:  # Another preset or environment brings many differences with it.
        leading = [name for name in names if name in ("env.id", "run.preset")]
        if len({tuple(settings[name] for name in leading) for settings in known}) == len(known):
            names = leading

    def name_of(run: FoundRun) -> str:
        shown = dict.fromkeys([*names, *(change.setting for change in run.changes)])
        return (
            ", ".join(f"{name} = {run.compared[name]}" for name in shown if name in run.compared)
            or run.compared["env.id"]
        )

    return [name_of(run) if run.compared else run.name for run in groups]


def differing(settings: Sequence[Values]) -> list[str]:
    """Return the settings that differ. An agent's own are compared only among the runs that have them."""
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if len({repr(each[name]) for each in settings if name in each}) > 1]
