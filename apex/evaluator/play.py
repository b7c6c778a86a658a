"""Plays a number of a policy's episodes, without favouring short ones."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from apex.agents.policy import Policy
from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec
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
    """Play the episodes. Each of the `seeds` has a fixed share, since taking the first to end would favour short ones.

    `envs` began with the first seeds, and take the others in turn. `on_step` is told whether the first seed is still
    playing, and returns False to give up, which returns None. An episode may have `longest` steps.
    """
    width = len(envs.observations) // envs.spaces.agents
    seed_count = len(seeds) or width
    by_seed: list[list[Episode]] = []
    for first in range(0, seed_count, width):
        if first:
            envs.restart([*seeds[first:], *seeds][:width])
        # In the last round, environments that are left over have a share of 0.
        shares = [len(range(at, episodes, seed_count)) if at < seed_count else 0 for at in range(first, first + width)]
        on_step_of_round = on_step if first == 0 else lambda _: on_step(False)
        played = _play_round(envs, policy, shares, on_step_of_round, longest, record)
        if played is None:
            return None
        by_seed += played
    return [by_seed[index % seed_count][index // seed_count] for index in range(episodes)]


def _play_round(
    envs: LockstepEnvs,
    policy: Policy,
    shares: list[int],
    on_step: Callable[[bool], bool],
    longest: int | None,
    record: StepsFile | None,
) -> list[list[Episode]] | None:
    """Play until each environment has finished its share of episodes. Returns the episodes of each."""
    agents = envs.spaces.agents
    played: list[list[Episode]] = [[] for _ in shares]
    recorder = _EpisodeRecorder(record, envs.spaces) if record else None
    limit = _StepLimit(longest)

    def is_playing(env: int) -> bool:
        return len(played[env]) < shares[env]

    policy.reset()
    while any(map(is_playing, range(len(shares)))):
        if not on_step(is_playing(0)):
            return None
        observations = envs.observations
        step = envs.step(policy.act(observations).actions)
        policy.observe(step)
        limit.steps += 1
        if recorder:
            recorder.add(observations, step, [row for row in range(len(observations)) if is_playing(row // agents)])
        for row, cause in step.failures.items():
            if step.abandoned[row]:
                log.warning("environment %d failed, and its episode is played again: %s", row, cause)
        for episode in step.episodes:
            env = episode.env // agents
            if is_playing(env):
                played[env].append(episode)
                limit.restart()
        limit.check()
    return played


class _StepLimit:
    """Counts the `steps` since an episode last ended. It warns once if that is long ago, and gives up at `longest`."""

    def __init__(self, longest: int | None) -> None:
        self._longest = longest
        self._has_warned = False
        self.restart()

    def restart(self) -> None:
        self.steps = 0
        self._since = time.monotonic()

    def check(self) -> None:
        if not self._longest:
            return
        if self.steps >= self._longest:
            raise EndlessEpisodeError(f"no episode has ended in {self.steps:,} steps: {_SET_A_LIMIT}")
        if not self._has_warned and time.monotonic() - self._since > _SECONDS_TO_WARN:
            steps = f"{self.steps:,}"
            log.warning("no episode has ended in %s steps. If a good policy ends none, %s", steps, _SET_A_LIMIT)
            self._has_warned = True


class _EpisodeRecorder:
    """Writes each episode to a file when it ends. One that breaks off is dropped."""

    def __init__(self, file: StepsFile, spaces: EnvironmentSpec) -> None:
        self._file = file
        self._spaces = spaces
        self._trajectories: defaultdict[int, list[PlayedStep]] = defaultdict(list)

    def add(self, observations: Array, step: TimeStep, rows: list[int]) -> None:
        """Take these rows of a step, which was made from `observations`."""
        for row in rows:
            if not step.valid[row]:
                steps = self._trajectories.pop(row, None)
                if steps and not step.abandoned[row]:  # Only its final observation is lost, and with it the last step.
                    self._file.add_episode(steps, spaces=self._spaces)
                continue
            action = step.actions[row].tolist()
            terminated = bool(step.terminated[row])
            played = PlayedStep(observations[row], action, step.rewards[row], step.next_observation(row), terminated)
            self._trajectories[row].append(played)
            if terminated or step.truncated[row]:
                self._file.add_episode(self._trajectories.pop(row), spaces=self._spaces)
