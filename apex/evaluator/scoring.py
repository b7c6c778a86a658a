"""Plays a policy's episodes."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from apex.agents.policy import Policy
from apex.core.arrays import Array
from apex.core.steps import Episode, TimeStep
from apex.demos.recording import PlayedStep, StepsFile
from apex.envs.vector import LockstepEnvs
from apex.errors import ApexError

log = logging.getLogger(__name__)

_SECONDS_TO_WARN = 5.0
_SET_A_LIMIT = "set env.max_episode_steps, or give `apex eval` --max-episode-steps"


class EndlessEpisodeError(ApexError):
    """An episode of an environment without a time limit has outlasted all that was allowed."""


def play(
    envs: LockstepEnvs,
    policy: Policy,
    episodes: int,
    *,
    on_step: Callable[[bool], bool],
    seeds: Sequence[int] = (),
    longest: int | None = None,
    record: StepsFile | None = None,
) -> list[Episode] | None:
    """Each of the `seeds` plays a fixed share of the episodes. Taking the first to end would favour short ones.

    `envs` began with the first seeds, and take the others in turn. `on_step` is told whether the first seed is still
    playing, and returns False to give up. An episode may have `longest` steps.
    """
    width = len(envs.observations) // envs.spaces.agents
    count, played = len(seeds) or width, []
    shares = [len(range(first, episodes, count)) for first in range(count)] + [0] * width
    for first in range(0, count, width):
        if first:
            envs.restart([*seeds[first:], *seeds][:width])
        told = on_step if first == 0 else lambda _: on_step(False)
        if (some := _play_shares(envs, policy, shares[first : first + width], told, longest, record)) is None:
            return None
        played += some
    return [played[index % count][index // count] for index in range(episodes)]


def _play_shares(
    envs: LockstepEnvs,
    policy: Policy,
    shares: list[int],
    on_step: Callable[[bool], bool],
    longest: int | None,
    record: StepsFile | None,
) -> list[list[Episode]] | None:
    played: list[list[Episode]] = [[] for _ in shares]
    agents, trails = envs.spaces.agents, defaultdict[int, list[PlayedStep]](list)
    policy.reset()
    steps, warn_at = 0, time.monotonic() + _SECONDS_TO_WARN
    while sum(map(len, played)) < sum(shares):
        if not on_step(len(played[0]) < shares[0]):
            return None
        observations = envs.observations
        step = envs.step(policy.act(observations).actions)
        steps += 1
        if record:
            rows = [row for row in range(len(observations)) if len(played[row // agents]) < shares[row // agents]]
            _record(observations, step, rows, trails, partial(record.add_episode, spaces=envs.spaces))
        policy.observe(step)
        for env, cause in step.failures.items():
            if step.abandoned[env]:
                log.warning("environment %d failed, and its episode is played again: %s", env, cause)
        for episode in step.episodes:
            if len(played[env := episode.env // agents]) < shares[env]:
                played[env].append(episode)
                steps, warn_at = 0, max(warn_at, time.monotonic() + _SECONDS_TO_WARN)
        if longest and steps >= longest:
            raise EndlessEpisodeError(f"no episode has ended in {steps:,} steps: {_SET_A_LIMIT}")
        if longest and time.monotonic() > warn_at:
            log.warning("no episode has ended in %s steps. If a good policy ends none, %s", f"{steps:,}", _SET_A_LIMIT)
            warn_at = math.inf
    return played


def _record(
    observations: Array,
    step: TimeStep,
    rows: list[int],
    trails: dict[int, list[PlayedStep]],
    keep: Callable[[list[PlayedStep]], None],
) -> None:
    for row in rows:
        if not step.valid[row]:
            trails.pop(row, None)
            continue
        action = step.actions[row].tolist()
        terminated = bool(step.terminated[row])
        trails[row].append(
            PlayedStep(observations[row], action, step.rewards[row], step.next_observation(row), terminated)
        )
        if terminated or step.truncated[row]:
            keep(trails.pop(row))
