"""Plays a policy's episodes, and summarises their returns."""

import logging
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from apex.agents.policy import Policy
from apex.envs.vector import Envs
from apex.errors import ApexError
from apex.experience.steps import Episode

log = logging.getLogger(__name__)

_SECONDS_TO_WARN = 5.0
_SET_A_LIMIT = "set env.max_episode_steps, or give `apex eval` --max-episode-steps"


class EndlessEpisodeError(ApexError):
    """An episode of an environment without a time limit has outlasted all that was allowed."""


def play(
    envs: Envs,
    policy: Policy,
    episodes: int,
    *,
    on_step: Callable[[bool], bool],
    seeds: Sequence[int] = (),
    longest: int | None = None,
) -> list[Episode] | None:
    """Each of the `seeds` plays a fixed share of the episodes. Taking the first to end would favour short ones.

    `envs` began with the first seeds, and take the others in turn. `on_step` is told whether the first seed is still
    playing, and returns False to give up. An episode may have `longest` steps.
    """
    width = len(envs.observations)
    count, played = len(seeds) or width, []
    shares = [len(range(first, episodes, count)) for first in range(count)] + [0] * width
    for first in range(0, count, width):
        if first:
            envs.restart([*seeds[first:], *seeds][:width])
        told = on_step if first == 0 else lambda _: on_step(False)
        if (some := _play_shares(envs, policy, shares[first : first + width], told, longest)) is None:
            return None
        played += some
    return [played[index % count][index // count] for index in range(episodes)]


def _play_shares(
    envs: Envs, policy: Policy, shares: list[int], on_step: Callable[[bool], bool], longest: int | None
) -> list[list[Episode]] | None:
    played: list[list[Episode]] = [[] for _ in shares]
    policy.reset()
    steps, warn_at = 0, time.monotonic() + _SECONDS_TO_WARN
    while sum(map(len, played)) < sum(shares):
        if not on_step(len(played[0]) < shares[0]):
            return None
        outcome, steps = envs.step(policy.act(envs.observations).actions), steps + 1
        policy.observe(outcome)
        for env, cause in outcome.failures.items():
            log.warning("environment %d failed, and its episode is played again: %s", env, cause)
        for episode in outcome.episodes:
            if len(played[episode.env]) < shares[episode.env]:
                played[episode.env].append(episode)
                steps, warn_at = 0, max(warn_at, time.monotonic() + _SECONDS_TO_WARN)
        if longest and steps >= longest:
            raise EndlessEpisodeError(f"no episode has ended in {steps:,} steps: {_SET_A_LIMIT}")
        if longest and time.monotonic() > warn_at:
            log.warning("no episode has ended in %s steps. If a good policy ends none, %s", f"{steps:,}", _SET_A_LIMIT)
            warn_at = math.inf
    return played


def summarise(episodes: list[Episode]) -> dict[str, Any]:
    """The mean return with its 95% confidence interval, and the mean of whatever else the episodes carry."""
    returns = [episode.score for episode in episodes]
    mean, count = float(statistics.mean(returns)), len(returns)
    margin = student_t_975(count - 1) * statistics.stdev(returns) / count**0.5 if count > 1 else None
    extras = defaultdict(list)
    for episode in episodes:
        for name, value in episode.extras.items():
            extras[name].append(value)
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
