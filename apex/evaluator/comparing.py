"""Plays several runs' policies on the same episodes, and tells which differences between groups are more than noise."""

import json
import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from apex.config.schema import Tag
from apex.config.settings import tags_of
from apex.core.arrays import Array
from apex.core.scores import margin_over_seeds
from apex.errors import ApexError, FormatError, StoppedError, UsageError
from apex.evaluator.evaluate import EvalOptions, evaluate_checkpoint, horizon_of, settings_for
from apex.report.groups import LIMITS, FoundRun, Group, differing, find_groups
from apex.run.folder import RunFolder

log = logging.getLogger(__name__)

Row = dict[str, Any]

_LEAST_EPISODES = 30
_OF_THE_POLICY = ("env.frame_stack", "env.action_masks", "env.info_last", "env.info_sum", "eval.horizon")
"""They change a score, but not what it means."""


class _Entry(NamedTuple):
    """A run that has a policy to play."""

    run: FoundRun
    task: str
    """Equal for the runs whose scores can be compared."""
    horizon: int | None
    episodes: int


class _Played(NamedTuple):
    group: Group
    runs: list[FoundRun]
    task: str
    metric: str
    values: Array
    """[runs, episodes]"""


def compare_policies(
    paths: Sequence[Path], checkpoint: str | None, options: EvalOptions, stop: threading.Event, by: Sequence[str] = ()
) -> list[Row]:
    """Return a row for each group of seeds, the best first. Runs with different limits are in different groups."""
    groups = find_groups(paths, by)
    if limits := [name for name in LIMITS if any(name in differing([r.settings for r in g.runs]) for g in groups)]:
        groups = find_groups(paths, [*by, *limits])
    entries = [[entry for run in group.runs if (entry := _entry(run, checkpoint, options))] for group in groups]
    everyone = [entry for members in entries for entry in members]
    if not everyone:
        raise UsageError("none of these runs has a policy to play")
    episodes = options.episodes or options.settings.get("eval.episodes")
    episodes = episodes or max(_LEAST_EPISODES, *(entry.episodes for entry in everyone))
    played = []
    for group, members in zip(groups, entries, strict=True):
        if len({entry.task for entry in members}) > 1:
            raise UsageError(f"the runs of {group.label!r} are scored by different rules: give them one with --set")
        if members:
            group.note_differences()
            horizon = max(entry.horizon or 0 for entry in everyone if entry.task == members[0].task)
            alike = replace(options, episodes=episodes, horizon=horizon or None, is_compared=True)
            played.append(_play(group, members, checkpoint, alike, stop))
    tasks = [each.task for each in played]
    played.sort(key=lambda each: (tasks.index(each.task), -each.values.mean()))
    names = differing([group.runs[0].compared for group in groups])
    return [_row(each, [other for other in played if other.task == each.task], names) for each in played]


def _entry(run: FoundRun, name: str | None, options: EvalOptions) -> _Entry | None:
    folder = RunFolder(run.path)
    try:
        checkpoint = folder.checkpoints.load(name)
    except (UsageError, FormatError) as error:
        log.warning("%s is left out: %s", run.name, error)
        return None
    settings = settings_for(checkpoint.manifest, options)
    rules = {key: value for key, value in settings.values().items() if Tag.SCORING in tags_of(key)}
    if options.env:  # The digest is of the function that it was trained on, and not of this one.
        del rules["env.fingerprint"]
    task = json.dumps({key: value for key, value in rules.items() if key not in _OF_THE_POLICY}, sort_keys=True)
    return _Entry(run, task, horizon_of(folder, checkpoint, options), settings.eval.episodes)


def _play(
    group: Group, members: list[_Entry], name: str | None, options: EvalOptions, stop: threading.Event
) -> _Played:
    scores = []
    for entry in members:
        try:
            result = evaluate_checkpoint(RunFolder(entry.run.path), name, options, stop)
        except ApexError as error:
            raise type(error)(f"{entry.run.name}: {error}") from None
        if result is None:
            raise StoppedError("the comparison was stopped")
        scores.append(result["score"])
    values = np.array([score["values"] for score in scores])
    return _Played(group, [entry.run for entry in members], members[0].task, scores[0]["metric"], values)


def _row(played: _Played, rivals: list[_Played], differing_names: list[str]) -> Row:
    """`rivals` are the groups that have the same task, itself included, the best first."""
    means = played.values.mean(axis=1)
    score = float(means.mean())
    margin = margin_over_seeds(played.values)
    compared = played.runs[0].compared
    return {
        "group": played.group.label,
        "settings": {name: compared[name] for name in differing_names if name in compared},
        "seeds": len(played.runs),
        "unscored": len(played.group.runs) - len(played.runs),
        "episodes": played.values.shape[1],
        "metric": played.metric,
        "score": score,
        "ci_low": None if margin is None else score - margin,
        "ci_high": None if margin is None else score + margin,
        "worst": float(means.min()),
        "worst_seed": played.runs[int(means.argmin())].settings.get("run.seed"),
        "verdict": _verdict(played, rivals),
        "runs": {run.name: mean for run, mean in zip(played.runs, means.tolist(), strict=True)},
    }


def _verdict(played: _Played, rivals: list[_Played]) -> str:
    highest = rivals[0]
    if len(rivals) == 1:
        return "alone on its task"
    if played is highest:
        return "highest"
    margin = margin_over_seeds(highest.values, played.values)
    if margin is None or min(len(highest.runs), len(played.runs)) < 2:
        return "too few seeds to tell"
    return "lower" if highest.values.mean() - played.values.mean() > margin else "within the noise"
