"""Hindsight's side of a goal environment (Andrychowicz et al., 2017): what its steps would pay for other goals."""

from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from apex.envs.closing import Env
from apex.envs.observer import reward_of
from apex.envs.tally import SUCCESS
from apex.errors import UsageError
from apex.experience.spaces import ACHIEVED_GOAL, DESIRED_GOAL, Spaces
from apex.experience.steps import Relabelling
from apex.replay.fields import Array

_LONGEST = 1000
"""The steps of an episode that are held, and among which a goal is looked for."""


class Hindsight(NamedTuple):
    goals: int
    """For each step."""
    n: int


def has_goals(env: Env, spaces: Spaces) -> bool:
    """A stack of goals could not be replaced by one."""
    achieved, desired = spaces.inputs.get(ACHIEVED_GOAL), spaces.inputs.get(DESIRED_GOAL)
    if not (achieved and desired) or desired.stacked or achieved.frame_shape != desired.shape:
        return False
    return env.has_wrapper_attr("compute_reward")


class _Step(NamedTuple):
    achieved: Array
    info: dict[str, Any]
    surplus: float
    """What the step paid beyond `compute_reward`, such as a penalty for a crash. It is paid for any goal."""


class Relabeller:
    """The `future` strategy: each step gets goals that were achieved by it, or by a later step of its episode."""

    def __init__(self, settings: Hindsight, seed: int) -> None:
        self._settings = settings
        self._rng = np.random.default_rng(seed)
        self._steps: list[_Step] = []

    def reset(self, env: Env, spaces: Spaces) -> None:
        if not spaces.has_goals:
            raise UsageError("replay.hindsight needs an environment with compute_reward, and it has none here")
        self._steps, self._env = [], env
        self._reward = env.get_wrapper_attr("compute_reward")

    def add(self, raw: Any, reward: float, terminated: bool, is_over: bool, info: dict[str, Any]) -> Relabelling | None:
        """At an episode's end, it relabels all the steps that are held. Of a long episode, it relabels some earlier."""
        achieved, desired = np.array(raw[ACHIEVED_GOAL]), np.array(raw[DESIRED_GOAL])
        step = _Step(achieved, _copied(info), 0.0)
        self._steps.append(step := step._replace(surplus=reward - self._pay(step, desired)))
        if is_over:
            return self._relabel(len(self._steps), desired if terminated else None)
        return self._relabel(_LONGEST // 2, None) if len(self._steps) >= _LONGEST + self._settings.n else None

    def _relabel(self, count: int, ended_at: Array | None) -> Relabelling:
        """`ended_at` is the played goal, if the episode has terminated."""
        (copies, n), steps = self._settings, self._steps
        sources = self._rng.integers(np.arange(count)[:, None], len(steps), (count, copies))
        rewards, lengths = np.zeros((count, copies, n)), np.zeros((count, copies), int)
        terminal, known = np.zeros((count, copies), bool), dict[tuple[int, int], tuple[float, bool]]()
        for first, copy in np.ndindex(count, copies):
            source = int(sources[first, copy])
            for at in range(first, min(first + n, len(steps))):
                if (at, source) not in known:
                    goal, last = steps[source].achieved, ended_at if at + 1 == len(steps) else None
                    known[at, source] = self._pay(steps[at], goal), self._ends(steps[at], goal, last)
                rewards[first, copy, at - first], terminal[first, copy] = known[at, source]
                lengths[first, copy] += 1
                if terminal[first, copy]:
                    break
        self._steps = steps[count:]
        return Relabelling(np.array([step.achieved for step in steps])[sources], rewards, lengths, terminal)

    def _pay(self, step: _Step, goal: Array) -> float:
        return reward_of(reward_of(self._reward(step.achieved.copy(), goal.copy(), step.info)) + step.surplus)

    def _ends(self, step: _Step, goal: Array, ended_at: Array | None) -> bool:
        """An end that the played goal caused holds only for that goal. Any other, such as a crash, holds for all."""
        if (ends := self._computed_end(step, goal)) is not None:
            return ends or (ended_at is not None and not self._computed_end(step, ended_at))
        return ended_at is not None and (not step.info.get(SUCCESS) or np.array_equal(goal, step.achieved))

    def _computed_end(self, step: _Step, goal: Array) -> bool | None:
        if not self._env.has_wrapper_attr("compute_terminated"):
            return None
        try:
            return bool(self._env.get_wrapper_attr("compute_terminated")(step.achieved.copy(), goal.copy(), step.info))
        except NotImplementedError:  # Gymnasium-Robotics' base class has it so.
            return None


def _copied(info: dict[str, Any]) -> dict[str, Any]:
    """An environment may reuse its dict and its arrays. Other objects may be large, and are left shared."""
    return {
        key: deepcopy(value) if isinstance(value, np.ndarray | dict | list) else value for key, value in info.items()
    }
