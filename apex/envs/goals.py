"""Hindsight's side of a goal environment (Andrychowicz et al., 2017): what its steps would pay for other goals.

`compute_reward` is not taken on trust. Each played step is checked against it, and a step is relabelled only as far as
play has borne it out. Any other copy repeats the played step, so that the replay's sizes and ratio keep their meaning.
"""

import logging
import math
import time
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from apex.config.sections import SUCCESS
from apex.core.arrays import Array
from apex.core.spaces import ACHIEVED_GOAL, DESIRED_GOAL, EnvironmentSpec
from apex.core.steps import Relabelling
from apex.envs.convert import reward_of
from apex.envs.isolation import Env
from apex.envs.layers import StepSpy, has_plain_step, layers_of, owner_of
from apex.envs.vector import LockstepEnvs
from apex.errors import UsageError

log = logging.getLogger(__name__)

_LONGEST = 1000
"""The steps of an episode that are held, and among which a goal is looked for."""
_ROUNDING = 1e-4
"""Two rewards count as equal within this share of the largest one."""
_PROBE_STEPS = 8
_PROBE_SECONDS = 1.0
_GOALS = (ACHIEVED_GOAL, DESIRED_GOAL)


@dataclass
class Evidence:
    """What the played steps have shown about a goal environment."""

    is_refuted: bool = False
    lowest: float = math.inf
    highest: float = -math.inf
    """The range of the rewards that were paid as `compute_reward` gives them."""
    widest_end: float = -math.inf
    """The largest shortfall with which reaching the goal ended an episode, though no `compute_terminated` said so."""
    narrowest_miss: float = math.inf
    """The smallest shortfall with which an episode went on."""
    has_told_of_wait: bool = False

    def is_same(self, reward: float, other: float) -> bool:
        largest = max(abs(reward), abs(other), -self.lowest, self.highest)
        return abs(reward - other) <= _ROUNDING * largest

    def covers(self, reward: float) -> bool:
        return self.lowest <= reward <= self.highest

    @property
    def ends_at_goal(self) -> bool:
        return 0 <= self.widest_end < self.narrowest_miss


@dataclass(frozen=True)
class Hindsight:
    """Tells environments to relabel their steps."""

    goals: int
    """For each step."""
    n: int
    """The steps in a transition."""
    evidence: Evidence = field(default_factory=Evidence)
    """The environments of one process share it."""
    is_probe: bool = False
    """Whether this only finds out if a new run's environment can have hindsight. It then need not have goals."""

    @classmethod
    def probe(cls) -> "Hindsight":
        return cls(goals=0, n=1, is_probe=True)

    def is_borne_out(self, envs: LockstepEnvs) -> bool:
        """Take a few random steps, which show most faults of `compute_reward` before a run is planned around it."""
        deadline = time.monotonic() + _PROBE_SECONDS
        rng = np.random.default_rng(0)
        for _ in range(_PROBE_STEPS):
            envs.step(envs.spaces.random_actions(envs.observations, rng))
            if self.evidence.is_refuted or time.monotonic() > deadline:
                break
        return not self.evidence.is_refuted


def has_goals(env: Env, spaces: EnvironmentSpec) -> bool:
    """Whether it has Gymnasium's goal interface. A stack of goals does not count, since one could not replace it."""
    achieved = spaces.inputs.get(ACHIEVED_GOAL)
    desired = spaces.inputs.get(DESIRED_GOAL)
    if not (achieved and desired) or desired.stacked or achieved.frame_shape != desired.shape:
        return False
    return env.has_wrapper_attr("compute_reward")


class _Step(NamedTuple):
    achieved: Array
    info: dict[str, Any]
    has_crashed: bool = False
    """Whether the episode ended here for a reason other than its goal. It then ends here under any goal."""
    penalty: float = 0.0
    """What a crash paid beyond `compute_reward`."""
    is_unclear: bool = False
    """Whether the episode ended here, and play cannot tell if its goal was the reason."""


class _RefutedError(Exception):
    """A played step shows that other goals cannot be worked out. The text completes "hindsight is off, since"."""


class Relabeller:
    """The `future` strategy: each step gets goals that were achieved by it, or by a later step of its episode."""

    def __init__(self, settings: Hindsight, seed: int) -> None:
        self._settings = settings
        self._evidence = settings.evidence
        self._rng = np.random.default_rng(seed)
        self._steps: list[_Step] = []

    def reset(self, env: Env, spaces: EnvironmentSpec) -> None:
        self._is_idle = self._settings.is_probe and not spaces.has_goals
        if self._is_idle:
            return
        if not spaces.has_goals:
            raise UsageError("replay.hindsight needs an environment with compute_reward, and it has none here")
        self._steps = []
        self._env = env
        self._reward = env.get_wrapper_attr("compute_reward")
        owner = owner_of(env, "compute_reward")
        layers = layers_of(env)
        self._spy = StepSpy.on(owner, _GOALS)
        self._suspects = [type(layer).__name__ for layer in layers[: layers.index(owner)] if _may_pay(layer)]

    def add(self, raw: Any, reward: float, terminated: bool, is_over: bool, info: dict[str, Any]) -> Relabelling | None:
        """Hold a step. Returns other goals for all held steps at an episode's end, and for some of a long one."""
        if self._is_idle:
            return None
        step = _Step(np.array(raw[ACHIEVED_GOAL]), _copied(info))
        if not self._evidence.is_refuted:
            try:
                self._check_wrappers(raw, reward)
                step = self._checked(step, np.array(raw[DESIRED_GOAL]), reward, terminated)
            except _RefutedError as cause:
                self._evidence.is_refuted = True
                log.warning("hindsight is off, since %s. Steps are stored as they were played", cause)
        self._steps.append(step)
        if is_over:
            return self._relabel(len(self._steps))
        return self._relabel(_LONGEST // 2) if len(self._steps) >= _LONGEST + self._settings.n else None

    def _check_wrappers(self, raw: Any, reward: float) -> None:
        """Check that the wrappers around the layer with `compute_reward` pass its goals and rewards on as they are."""
        spy = self._spy
        remedy = "give that wrapper a compute_reward of its own"
        calls = spy.calls
        spy.calls = 0
        if calls != 1:
            raise _RefutedError(f"a wrapper takes {calls} steps of the environment for one of its own")
        for key, inner in spy.parts.items():
            if np.shape(inner) != np.shape(raw[key]) or not np.allclose(inner, raw[key], rtol=1e-6, atol=0):
                raise _RefutedError(f"a wrapper changes the {key} from what compute_reward expects: {remedy}")
        paid = reward_of(spy.reward)
        if not self._evidence.is_same(paid, reward):
            raise _RefutedError(f"a wrapper changed a reward from {paid:g} to {reward:g}: {remedy}")

    def _checked(self, step: _Step, goal: Array, reward: float, terminated: bool) -> _Step:
        """Compare a step with what is computed for its own goal, and note what it shows."""
        evidence = self._evidence
        computed = self._pay(step, goal)
        shortfall = self._shortfall(step, computed)
        should_end = self._computed_end(step, goal)
        if should_end and not terminated:
            raise _RefutedError("compute_terminated gives True for a step after which the episode went on")
        if not terminated:
            evidence.narrowest_miss = min(evidence.narrowest_miss, shortfall)
        elif not should_end and (step.info.get(SUCCESS) or shortfall == 0):
            evidence.widest_end = max(evidence.widest_end, shortfall)
            step = step._replace(is_unclear=not evidence.ends_at_goal)
        elif not should_end:
            if not self._spy.terminated:
                raise _RefutedError("a wrapper ended an episode: give it compute_reward and compute_terminated")
            return step._replace(has_crashed=True, penalty=reward - computed)

        if not evidence.is_same(computed, reward):
            raise _RefutedError(
                f"a step paid {reward:g}, and compute_reward gives {computed:g} for it: make that return the whole "
                "reward, and pass it any costs in info"
            )
        evidence.lowest = min(evidence.lowest, computed)
        evidence.highest = max(evidence.highest, computed)
        return step

    def _relabel(self, count: int) -> Relabelling:
        """Draw goals for the oldest `count` steps, work out their windows, and let those steps go."""
        steps = self._steps
        copies = self._settings.goals
        n = self._settings.n
        sources = self._rng.integers(np.arange(count)[:, None], len(steps), (count, copies))
        rewards = np.zeros((count, copies, n))
        lengths = np.zeros((count, copies), int)
        terminal = np.zeros((count, copies), bool)
        known: dict[tuple[int, int], tuple[float, bool] | None] = {}
        for first, copy in np.ndindex(count, copies):
            source = int(sources[first, copy])
            for at in range(first, min(first + n, len(steps))):
                if (at, source) not in known:
                    known[at, source] = self._outcome(steps[at], steps[source].achieved)
                outcome = known[at, source]
                if outcome is None:
                    lengths[first, copy] = 0
                    break
                rewards[first, copy, at - first], terminal[first, copy] = outcome
                lengths[first, copy] += 1
                if terminal[first, copy]:
                    break
        self._steps = steps[count:]
        return Relabelling(np.array([step.achieved for step in steps])[sources], rewards, lengths, terminal)

    def _outcome(self, step: _Step, goal: Array) -> tuple[float, bool] | None:
        """Return a step's reward under this goal, and whether it ends the episode. None if they cannot be known."""
        evidence = self._evidence
        if evidence.is_refuted or step.is_unclear:
            return None
        reward = self._pay(step, goal)
        if self._suspects and not evidence.covers(reward):
            if not evidence.has_told_of_wait:
                evidence.has_told_of_wait = True
                log.warning(
                    "hindsight uses a reward only once a played step has been paid it, since %s could change it. "
                    "For it to start at once, give that wrapper a compute_reward of its own",
                    self._suspects[0],
                )
            return None
        ends = step.has_crashed or self._computed_end(step, goal)
        if not ends and evidence.ends_at_goal:
            shortfall = self._shortfall(step, reward)
            if evidence.widest_end < shortfall < evidence.narrowest_miss:
                return None
            ends = shortfall <= evidence.widest_end
        return reward_of(reward + step.penalty), ends

    def _pay(self, step: _Step, goal: Array) -> float:
        return reward_of(self._reward(step.achieved.copy(), goal.copy(), step.info))

    def _shortfall(self, step: _Step, reward: float) -> float:
        """How far a reward is from what the step would be paid right on the goal. It stands for the distance."""
        shortfall = abs(self._pay(step, step.achieved) - reward)
        return float(f"{shortfall:.5g}")  # A cost that is in both rewards must not leave its rounding behind.

    def _computed_end(self, step: _Step, goal: Array) -> bool:
        if not self._env.has_wrapper_attr("compute_terminated"):
            return False
        try:
            return bool(self._env.get_wrapper_attr("compute_terminated")(step.achieved.copy(), goal.copy(), step.info))
        except NotImplementedError:  # Gymnasium-Robotics' base class has it so.
            return False


def _may_pay(wrapper: Env) -> bool:
    """Whether it could change a reward that play has not shown yet, such as the one at the goal."""
    return not (has_plain_step(wrapper) or type(wrapper).step is gymnasium.ObservationWrapper.step)


def _copied(info: dict[str, Any]) -> dict[str, Any]:
    """Copy what an environment may reuse: the dict and its arrays. Other objects may be large, and stay shared."""
    return {
        key: deepcopy(value) if isinstance(value, np.ndarray | dict | list) else value for key, value in info.items()
    }
