"""Summaries of episodes' returns."""

import statistics
from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np

from apex.core.arrays import Array
from apex.core.steps import INTERVENTION_SHARE, Episode


def summarise(episodes: list[Episode]) -> dict[str, Any]:
    """The mean return with its 95% confidence interval, and the mean of whatever else the episodes carry."""
    returns = [episode.score for episode in episodes]
    mean, low, high = with_interval(returns)
    extras = defaultdict(list)
    for episode in episodes:
        for name, value in episode.extras.items():
            extras[name].append(value)
    if INTERVENTION_SHARE in extras:
        extras[INTERVENTION_SHARE] = [episode.extras.get(INTERVENTION_SHARE, 0) for episode in episodes]
    return {
        "mean": mean,
        "ci_low": low if len(returns) > 1 else None,
        "ci_high": high if len(returns) > 1 else None,
        "returns": returns,
        "lengths": [episode.length for episode in episodes],
        "extras": {name: float(statistics.mean(values)) for name, values in extras.items()},
    }


def metric_values(episodes: list[Episode], metric: str) -> list[float]:
    """Each episode's value of `metric`, which is a column of episodes.csv. An episode that lacks it counts as 0."""
    return [episode.score if metric == "return" else episode.extras.get(metric, 0.0) for episode in episodes]


def with_interval(values: list[float]) -> tuple[float, float, float]:
    """The mean, and the ends of its 95% interval. A single value is all three."""
    mean = float(statistics.mean(values))
    count = len(values)
    margin = student_t_975(count - 1) * statistics.stdev(values) / count**0.5 if count > 1 else 0.0
    return mean, mean - margin, mean + margin


@cache
def student_t_975(freedom: int) -> float:
    """The 97.5% point of Student's t. With t = sqrt(freedom) tan(a), the density of a is cos(a)^(freedom - 1)."""
    edges = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return float(freedom**0.5 * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))


def evaluation_row(episodes: list[Episode]) -> dict[str, Any]:
    """The columns of evaluations.csv that describe these episodes."""
    mean, low, high = with_interval([episode.score for episode in episodes])
    row = {"mean_return": mean, "ci_low": low, "ci_high": high, "episodes": len(episodes)}
    return {**row, **summarise(episodes)["extras"]}


def margin_over_seeds(values: Array, baseline: Array | None = None) -> float | None:
    """Half of the 95% interval of the mean of `values`, or of its difference from the mean of a `baseline`.

    Both are [seeds, episodes], of the same episodes. Other seeds would give another mean, and so would other episodes.
    The two variances are added, with Welch's degrees of freedom. None if there is only one value.
    """
    groups = [values] if baseline is None else [values, baseline]
    by_episode = values.mean(axis=0) - (0 if baseline is None else baseline.mean(axis=0))
    samples = [each for each in (by_episode, *(group.mean(axis=1) for group in groups)) if len(each) > 1]
    if not samples:
        return None
    variances = np.array([each.var(ddof=1) / len(each) for each in samples])
    if not variances.any():
        return 0.0
    shares = variances / variances.sum()
    freedom = 1 / (shares**2 / [len(each) - 1 for each in samples]).sum()
    return float(student_t_975(max(1, int(freedom + 1e-9))) * variances.sum() ** 0.5)
