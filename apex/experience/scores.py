"""Summaries of episodes' returns."""

import statistics
from collections import defaultdict
from typing import Any

import numpy as np

from apex.experience.steps import INTERVENTION_SHARE, Episode


def summarise(episodes: list[Episode]) -> dict[str, Any]:
    """The mean return with its 95% confidence interval, and the mean of whatever else the episodes carry."""
    returns = [episode.score for episode in episodes]
    mean, count = float(statistics.mean(returns)), len(returns)
    margin = student_t_975(count - 1) * statistics.stdev(returns) / count**0.5 if count > 1 else None
    extras = defaultdict(list)
    for episode in episodes:
        for name, value in episode.extras.items():
            extras[name].append(value)
    if INTERVENTION_SHARE in extras:
        extras[INTERVENTION_SHARE] = [episode.extras.get(INTERVENTION_SHARE, 0) for episode in episodes]
    return {
        "mean": mean,
        "ci_low": None if margin is None else mean - margin,
        "ci_high": None if margin is None else mean + margin,
        "returns": returns,
        "lengths": [episode.length for episode in episodes],
        "extras": {name: float(statistics.mean(values)) for name, values in extras.items()},
    }


def student_t_975(freedom: int) -> float:
    """The 97.5% point of Student's t. With t = sqrt(freedom) tan(a), the density of a is cos(a)^(freedom - 1)."""
    edges = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return float(freedom**0.5 * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))


def evaluation_row(episodes: list[Episode]) -> dict[str, Any]:
    """For evaluations.csv."""
    summary = summarise(episodes)
    mean = summary["mean"]
    interval = {name: mean if summary[name] is None else summary[name] for name in ("ci_low", "ci_high")}
    return {"mean_return": mean, **interval, "episodes": len(episodes), **summary["extras"]}
