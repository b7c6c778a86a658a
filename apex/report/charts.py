"""The page's charts as plain data, which page.js hands to Plotly."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from apex.core.arrays import Array
from apex.report.comparison import interquartile_mean
from apex.report.history import Curve, drawable
from apex.report.run_view import RunView

Chart = dict[str, Any]
Trace = dict[str, Any]

_MOST_SCORES = 1000
_POINTS_OF_A_GROUP = 100
_FAMILIES = {
    r"(value|obtained_return)": "predicted and obtained return",
    r"(produced|received|consumed)_per_second": "rates",
    r"action_([-\d_]+)": "shares of actions",
    r"action_mean_(\d+)": "mean action",
    r"action_std_(\d+)": "deviation of actions",
    r"time_learner_(\w+)": "the learner's time",
    r"time_actor_(\w+)": "the actors' time",
}
"""The metrics that share a chart in the page of a single run, each named by the part in brackets."""
_SECTIONS = _SCORES, _EPISODES, _METRICS = "Evaluations", "Training episodes", "The learner's metrics"


class _Points(NamedTuple):
    steps: Array
    time: Array
    y: Array
    low: Array | None = None
    high: Array | None = None

    def trace(self, name: str, colour: int, role: str) -> Trace:
        columns = {key: values for key, values in self._asdict().items() if values is not None}
        return {"name": name, "colour": colour, "role": role} | {key: _plain(each) for key, each in columns.items()}


def charts_of(groups: Mapping[str, Sequence[RunView]]) -> list[Chart]:
    """One run gets its curves with their spread. Several get each group's mean, with its seeds behind it."""
    views = [view for members in groups.values() for view in members]
    traces: dict[tuple[str, str], list[Trace]] = defaultdict(list)
    for colour, (label, members) in enumerate(groups.items()):
        curves = [dict(_curves(view, is_alone=len(views) == 1)) for view in members]
        for section, name in dict.fromkeys(key for each in curves for key in each):
            own = [
                (view, each[section, name])
                for view, each in zip(members, curves, strict=True)
                if (section, name) in each
            ]
            if len(views) == 1:
                title, series = _family(name) if section == _METRICS else (name, name)
                chart = traces[section, title]
                chart.append(own[0][1].trace(series, len(chart), "score" if section == _SCORES else "line"))
            else:
                traces[section, name] += _group_traces(label, colour, own)
        for view in members:
            traces[_SCORES, "score"] += _marks(view, colour)
    in_order = sorted(traces, key=lambda key: (_SECTIONS.index(key[0]), key[1] not in ("score", "return")))
    return [{"section": key[0], "title": key[1], "traces": traces[key]} for key in in_order if traces[key]]


def _curves(view: RunView, *, is_alone: bool) -> Iterator[tuple[tuple[str, str], _Points]]:
    history = view.history
    evaluations = sorted(history.evaluations, key=lambda point: point.env_steps)
    evaluations = evaluations[:: -max(1, math.ceil(len(evaluations) / _MOST_SCORES))][::-1]
    if scored := [
        (e.env_steps, e.time, e.score, e.score_low, e.score_high) for e in evaluations if math.isfinite(e.score)
    ]:
        yield (_SCORES, "score"), _Points(*np.array(scored).T)
    if any(each.score != each.mean for each in evaluations):
        returns = [(each.env_steps, each.time, each.mean, each.low, each.high) for each in evaluations]
        yield (_SCORES, "greedy return"), _Points(*np.array(returns).T)
    sections = {_SCORES: history.greedy, _EPISODES: history.episodes, _METRICS: history.metrics}
    for section, curves in sections.items():
        for name, curve in curves.items():
            if points := _binned(curve, has_spread=section == _EPISODES, is_alone=is_alone):
                yield (section, name), points


def _binned(curve: Curve, *, has_spread: bool, is_alone: bool) -> _Points | None:
    """With a spread, `low` and `high` lie a standard deviation from the mean, within the range of the values."""
    bins = curve.drawable_bins(least=4 if has_spread else 1, most=None if is_alone else _POINTS_OF_A_GROUP)
    if not bins:
        return None
    columns = np.array([(b.steps, b.seconds, b.mean, b.deviation, b.low, b.high) for b in bins]).T
    steps, time, mean, deviation, low, high = columns
    if not (has_spread and is_alone):
        return _Points(steps, time, mean)
    return _Points(steps, time, mean, np.maximum(low, mean - deviation), np.minimum(high, mean + deviation))


def _family(name: str) -> tuple[str, str]:
    for pattern, title in _FAMILIES.items():
        if match := re.fullmatch(pattern, name):
            return title, match[1]
    return name, name


def _group_traces(label: str, colour: int, runs: list[tuple[RunView, _Points]]) -> list[Trace]:
    """The group's curve is the interquartile mean over the steps that all its runs cover, as in `apex plot`."""
    if len(runs) == 1:
        return [runs[0][1].trace(label, colour, "line")]
    traces = [points._replace(low=None, high=None).trace(view.name, colour, "seed") for view, points in runs]
    first, last = max(points.steps[0] for _, points in runs), min(points.steps[-1] for _, points in runs)
    if first <= last:
        steps = np.linspace(first, last, _POINTS_OF_A_GROUP)
        time = np.mean([np.interp(steps, points.steps, points.time) for _, points in runs], axis=0)
        values = np.array([np.interp(steps, points.steps, drawable(points.y)) for _, points in runs])
        together = _Points(steps, time, interquartile_mean(values), values.min(axis=0), values.max(axis=0))
        traces.append(together.trace(label, colour, "line"))
    return traces


def _marks(view: RunView, colour: int) -> Iterator[Trace]:
    """Mark the policy that the run delivers, and the first score after each change of its environments."""
    evaluations = [each for each in view.history.evaluations if math.isfinite(each.score)]
    if best := view.delivered:
        times = [each.time for each in evaluations if each.env_steps == best["env_steps"]]
        point = np.array([[best["env_steps"]], times[-1:] or [math.nan], [best["mean"]]])
        yield _Points(*point).trace("delivered policy", colour, "delivered")
    firsts = {each.steered: (each.env_steps, each.time, each.score) for each in evaluations[::-1] if each.steered > 0}
    if firsts:
        yield _Points(*np.array(list(firsts.values())).T).trace("first score after steering", colour, "steered")


def _plain(values: Array) -> list[float | None]:
    return [None if math.isnan(value) else value for value in drawable(values).tolist()]
