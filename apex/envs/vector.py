"""The one interface to environments, and what every kind of them does with a step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from apex.config.sections import SUCCESS, EnvSettings
from apex.core.arrays import Array
from apex.core.spaces import MASK, EnvironmentSpec
from apex.core.steps import INTERVENTION_SHARE, Episode, TimeStep
from apex.envs.convert import numbers_in
from apex.envs.gym_spaces import NO_MIXED_MASKS
from apex.envs.lookalikes import DiscreteAction

STEP_RESULTS = ("observation", "reward", "terminated", "truncated", "info")


class VectorEnv(ABC):
    """A batch of environments that reset by themselves, within the step that ends an episode.

    The caller asks which are `ready`, sends actions to those, and receives the steps that have been taken. A step may
    come several calls after its action. In a multi-agent environment, each agent has an id of its own.
    """

    spaces: EnvironmentSpec
    turns = 1
    """The calls of `recv` in which every environment steps once, where that is fixed."""

    @property
    def is_stepping(self) -> bool:
        """Whether a step is under way that a caller should wait for before it stops."""
        return False

    @abstractmethod
    def ready(self) -> tuple[Array, Array]:
        """Return the ids of the environments that wait for an action, and their observations, which may be kept."""

    @abstractmethod
    def send(self, env_ids: Array, actions: Array) -> None:
        """Give actions to environments that are ready, without waiting for their steps."""

    @abstractmethod
    def recv(self, timeout: float | None = None) -> TimeStep | None:
        """Return steps that have been taken, or None if there are none.

        `timeout` bounds the wait for environments that may never answer. Those that apex steps itself always answer,
        if need be with a failure, and are waited for.
        """

    @abstractmethod
    def cut(self, env_id: int) -> None:
        """Make the next action end a ready environment's episode, as a time limit would, if that can be done."""

    @abstractmethod
    def restart(self, seeds: list[int] | None = None) -> None:
        """Reset again: with new `seeds`, or for a simulator that has run on while it waited. It takes a `cut` back."""

    @abstractmethod
    def close(self) -> None: ...


class LockstepEnvs(VectorEnv):
    """Environments that are all sent their actions at once, and all answer at once."""

    observations: Array
    """What to act on, with a row for each id. Each step makes a new array."""

    def __init__(self) -> None:
        self._actions: Array | None = None
        self._cuts: set[int] = set()

    @cached_property
    def env_ids(self) -> Array:
        return np.arange(len(self.observations))

    @property
    def is_stepping(self) -> bool:
        return self._actions is not None

    def ready(self) -> tuple[Array, Array]:
        return self.env_ids, self.observations

    def send(self, env_ids: Array, actions: Array) -> None:
        self._begin_step(actions)
        self._actions = actions

    def recv(self, timeout: float | None = None) -> TimeStep | None:
        actions = self._actions
        if actions is None:
            return None
        self._actions = None
        step = self._finish_step(actions)
        self._cuts.clear()
        self.observations = step.observations
        return step

    def cut(self, env_id: int) -> None:
        self._cuts.add(env_id)

    def step(self, actions: Array) -> TimeStep:
        """Send every environment its action, and wait for the step."""
        self.send(self.env_ids, actions)
        step = self.recv()
        assert step
        return step

    def render(self) -> Array:
        """Return the first environment as an RGB image. Only for environments that were made to render."""
        raise NotImplementedError

    def _begin_step(self, actions: Array) -> None:
        """Start the step, if the environments can take it while this thread does something else."""

    @abstractmethod
    def _finish_step(self, actions: Array) -> TimeStep:
        """Return the step, with `env_ids` as its ids. The episodes of `_cuts` end in it."""


class DoubleBufferedEnvs(VectorEnv):
    """Two halves that take turns, so that one steps while the other's actions are computed, as in Sample Factory."""

    turns = 2

    def __init__(self, first: LockstepEnvs, second: LockstepEnvs) -> None:
        self.spaces = first.spaces
        self._halves = first, second
        self._offsets = 0, len(first.env_ids)
        self._env_ids = first.env_ids, second.env_ids + len(first.env_ids)
        self._turn = 0
        self._other_step: TimeStep | None = None

    @property
    def is_stepping(self) -> bool:
        return any(half.is_stepping for half in self._halves)

    def ready(self) -> tuple[Array, Array]:
        return self._env_ids[self._turn], self._halves[self._turn].observations

    def send(self, env_ids: Array, actions: Array) -> None:
        half = self._halves[self._turn]
        half.send(half.env_ids, actions)

    def step_other_half(self) -> None:
        """Finish the step of the half that is not ready, and keep it for `recv`."""
        self._other_step = self._halves[1 - self._turn].recv()

    def recv(self, timeout: float | None = None) -> TimeStep | None:
        """Give the turn to the other half, and return its step if it was sent actions."""
        self._turn = 1 - self._turn
        step = self._other_step or self._halves[self._turn].recv(timeout)
        self._other_step = None
        if step is None:
            return None
        step = step.shifted(self._offsets[self._turn])
        step.env_ids = self._env_ids[self._turn]
        return step

    def cut(self, env_id: int) -> None:
        self._halves[self._turn].cut(env_id - self._offsets[self._turn])

    def restart(self, seeds: list[int] | None = None) -> None:
        raise NotImplementedError("one half is always in the middle of a step")

    def close(self) -> None:
        for half in self._halves:
            half.close()


class EpisodeStatistics:
    """Counts one episode's rewards, steps, interventions and `info` values, wherever it is played."""

    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._score = 0.0
        self._length = 0
        self._sums: dict[str, float] = {}
        self._interventions = 0

    def add(self, reward: float, info: Mapping[str, Any], *, is_intervention: bool = False) -> None:
        self._score += reward
        self._length += 1
        self._interventions += is_intervention
        if self._settings.info_sum:
            for path, value in numbers_in(info, self._settings.info_sum).items():
                self._sums[path] = self._sums.get(path, 0) + value

    def episode(self, env_id: int, last_info: Mapping[str, Any]) -> Episode:
        paths = list(self._settings.info_last)
        if SUCCESS in last_info:
            paths.append(SUCCESS)
        values = numbers_in(last_info, paths) | self._sums
        extras = {f"info_{path}": value for path, value in values.items()}
        if self._interventions:
            extras[INTERVENTION_SHARE] = self._interventions / self._length
        return Episode(env_id, self._score, self._length, extras)


def env_action(spaces: EnvironmentSpec, action: Any) -> Any:
    """Convert a policy's action to what the environment's `step` takes."""
    action = spaces.for_env(action)
    return DiscreteAction(action) if isinstance(action, int) else action


def check_no_late_mask(spaces: EnvironmentSpec, settings: EnvSettings, info: dict[str, Any]) -> None:
    if MASK not in info or spaces.mask or not settings.action_masks:
        return
    if spaces.mixed_choices:
        raise ValueError(f"step gives an {MASK} in info, {NO_MIXED_MASKS}")
    if not spaces.bounds:
        raise ValueError(
            f"step gives an {MASK} in info, but reset did not: add it there, or set env.action_masks=false"
        )


def checked(returned: Any, call: str, names: tuple[str, ...]) -> Any:
    """Return what an environment's `call` has returned, if it has a value for each name, and the last is a dict."""
    if not (isinstance(returned, tuple | list) and len(returned) == len(names) and isinstance(returned[-1], dict)):
        raise TypeError(f"{call} must return ({', '.join(names)}), with a dict as info")
    return returned
