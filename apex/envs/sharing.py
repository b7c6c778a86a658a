"""Finds out by experiment whether two environments share one simulator, in one process or from two.

In each round, one environment plays the same seed and actions twice, with a gap at the same step. In one of the two
gaps, chosen by a coin, the other environment is reset and played. In the other gap, as much time passes idly.
If they are in two processes, the other also steps during the first few steps after its gap, as it would in a run.

If the two are separate, it is a toss-up in which play any measurement after the gap comes out higher. That holds
however random they are, whether they obey seeds or not, and in real time. So we bet on each measurement always
leaning the same way. By Ville's inequality, fair bets multiply a stake by `_PROOF` with a chance of 1 in `_PROOF`.
"""

import logging
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from apex.config.sections import EnvSettings
from apex.core.arrays import Array
from apex.core.steps import TimeStep
from apex.envs.failing import ONE_PER_PROCESS, one_simulator
from apex.envs.gym import GymEnvs, refuse_one_object
from apex.envs.isolation import Env
from apex.envs.parallel import ParallelEnvs
from apex.envs.vector import LockstepEnvs
from apex.envs.watchdog import Hung, interrupted_after
from apex.errors import ApexError, UsageError

log = logging.getLogger(__name__)

SECONDS_AFTER_GAP = 2.0
"""The least that the step after a gap may take."""

_PROOF = 1e6
_BET = 0.8
_MOST_ROUNDS = 300
_FAILURES_AS_PROOF = 4
_MOST_STEPS_BEFORE_GAP = 3
_STEPS_IN_GAP = 7
_STEPS_TOGETHER = 6
"""On a busy host, two steps that are meant to overlap often do not."""
_STAGGER = 1 / 3
"""The share of its step that the subject has behind it when the other begins one."""
_SLACK = 0.002
"""Seconds that are added to a stretched part, since a sleep ends that unevenly."""
_POOLS = 16
_SLOW_STEP = 0.001
_SLOW_RESET = 0.05
_SECONDS_TO_MENTION = 5.0


@dataclass(frozen=True)
class _Effort:
    """How many steps the experiment spends."""

    steps_alone: int
    """The steps at the start, which show the transitions that are possible."""
    steps_after_gap: int
    least_steps: int
    least_growth: float
    """After its least steps, the experiment goes on while the best stake has grown by this factor with each bet."""


_FOR_CHEAP = _Effort(steps_alone=400, steps_after_gap=100, least_steps=1000, least_growth=1.05)
_FOR_SLOW = _Effort(steps_alone=0, steps_after_gap=16, least_steps=80, least_growth=1.3)


class NoSecondError(ApexError):
    """One environment could be built, but no second beside it."""


class SharedSimulatorError(UsageError):
    """Environments reach one simulator even from processes of their own."""


def refuse_shared_simulator(settings: EnvSettings, build: Callable[[int], Env]) -> None:
    """Build environments 0 and 1 for the experiment alone, and close them. Raises if one disturbs the other."""
    clock = _StepClock()
    built: dict[int, Env] = {}

    def build_one(index: int) -> Env:
        built[index] = build(index)
        refuse_one_object(settings.id, list(built.values()))
        return _Limited(built[index], clock)

    def open_one(index: int) -> GymEnvs:
        return GymEnvs(settings, lambda _: build_one(index), seeds=[index], neighbours=1)

    try:
        evidence = _evidence(settings.id, open_one, clock)
    except NoSecondError as error:
        raise ApexError(
            f"{error}. A first one was built, so if a process can have only one, {ONE_PER_PROCESS}"
        ) from error
    if evidence:
        raise one_simulator(settings.id, evidence)


def refuse_shared_between_processes(name: str, open_one: Callable[[int], LockstepEnvs]) -> None:
    """The same for environments that `open_one` builds by their index, each in a process of its own."""
    if evidence := _evidence(name, open_one, _StepClock()):
        raise SharedSimulatorError(
            f"the environments of {name} share one simulator, even from processes of their own, so their episodes "
            f'would run into each other: {evidence}. Give each its own, as with "$env" in env.kwargs, '
            "or if there is only one, set actor.envs to 1"
        )


def _evidence(name: str, open_one: Callable[[int], LockstepEnvs], clock: "_StepClock") -> str | None:
    with ExitStack() as stack:
        subject = stack.enter_context(closing(open_one(0)))
        try:
            other = stack.enter_context(closing(open_one(1)))
        except UsageError:
            raise
        except ApexError as error:
            raise NoSecondError(str(error)) from error
        try:
            return _Experiment(name, subject, other, clock).run()
        except UsageError:
            raise
        except ApexError:  # It keeps failing in any case. Those that are built next will report that.
            return None


class _PlayedStep(NamedTuple):
    before: Array
    after: Array
    """The pooled observations before and after the step. No reset lies between them."""
    transition: int
    """A hash of the two and the action."""
    time_step: TimeStep


class _Play(NamedTuple):
    measurements: Array
    failure: str | None
    """Why the step after the gap failed, if it did."""
    transitions: set[int]


class _Pace:
    """Stretches the parts of a round's two plays, so that a real-time environment cannot tell which is disturbed.

    Each part gets more time than it usually needs. On a busy host the disturbed play overruns even that. So the second
    play always outlasts the first, and which of them is second is a coin's choice.
    """

    def __init__(self) -> None:
        self._seconds_in_first: dict[Hashable, float] = {}

    @contextmanager
    def stretched(self, part: Hashable, usual_seconds: float) -> Iterator[None]:
        began = time.monotonic()
        yield
        first = self._seconds_in_first.get(part)
        seconds = 1.4 * usual_seconds if first is None else 1.1 * first
        time.sleep(max(0, began + seconds + _SLACK - time.monotonic()))
        self._seconds_in_first[part] = time.monotonic() - began


class _Experiment:
    """Plays environment 0, the subject, and disturbs it with environment 1."""

    def __init__(self, name: str, subject: LockstepEnvs, other: LockstepEnvs, clock: "_StepClock") -> None:
        self._name = name
        self._subject = subject
        self._other = other
        self._rng = np.random.default_rng(0)
        self._clock = clock
        self._gaps: list[float] = []
        """The seconds that the other environment has taken in each of its turns."""
        self._known: set[int] = set()
        """The transitions that the subject has made while it was not disturbed."""

    def run(self) -> str | None:
        """Return the evidence that they share a simulator, or None if there is none."""
        mention_at = time.monotonic() + _SECONDS_TO_MENTION
        self._play_other(seed=1)
        began = time.monotonic()
        self._subject.restart([0])
        is_slow = time.monotonic() - began > _SLOW_RESET or median(self._clock.durations) > _SLOW_STEP
        effort = _FOR_SLOW if is_slow else _FOR_CHEAP
        self._known = {self._step(self._subject, self._rng).transition for _ in range(effort.steps_alone)}
        stakes = np.ones((2, 1))  # On each measurement being higher when disturbed, and on it being lower.
        plan = failures = bets = 0
        for _ in range(_MOST_ROUNDS):
            seed = int(self._rng.integers(2**31))
            pace = _Pace()
            plays = {
                is_disturbed: self._play(plan, seed, effort, pace, is_disturbed=is_disturbed)
                for is_disturbed in self._rng.permutation([False, True]).tolist()
            }
            self._known |= plays[False].transitions
            failures = failures + 1 if plays[True].failure and not plays[False].failure else 0
            if failures == _FAILURES_AS_PROOF:
                return f"whenever another has played, the next step of one fails with {plays[True].failure}"
            leaning = np.sign(plays[True].measurements - plays[False].measurements)
            stakes = stakes * (1 + _BET * np.array([leaning, -leaning]))
            bets += int(leaning.any())
            if stakes.mean() >= _PROOF:
                return "playing one changes how the episode of another goes on"
            is_promising = failures or stakes.max() > effort.least_growth**bets
            if len(self._clock.durations) >= effort.least_steps and not is_promising:
                break
            if (stakes == 1).all():  # Nothing has differed yet, and other actions may show more.
                plan += 1
            if time.monotonic() > mention_at:
                log.info("trying whether the environments of %s disturb each other", self._name)
                mention_at = float("inf")
        return None

    def _play(self, plan: int, seed: int, effort: _Effort, pace: _Pace, *, is_disturbed: bool) -> _Play:
        """Play the subject through a gap, and measure what follows. `plan` fixes its actions, and the gap's place."""
        envs = self._subject
        actions = np.random.default_rng(plan)
        steps_before_gap = _MOST_STEPS_BEFORE_GAP - plan % (_MOST_STEPS_BEFORE_GAP + 1)
        envs.restart([seed])
        early = [self._step(envs, actions) for _ in range(steps_before_gap)]

        other_seed = int(self._rng.integers(2**31))
        with pace.stretched("gap", median(self._gaps)):
            if is_disturbed:
                self._play_other(other_seed)

        self._clock.limits_next_step = True
        together = _STEPS_TOGETHER if isinstance(envs, ParallelEnvs) else 0
        late: list[_PlayedStep] = []
        while len(late) < effort.steps_after_gap:
            is_together = len(late) < together
            with pace.stretched(len(late), median(self._clock.durations)) if is_together else nullcontext():
                late.append(self._step(envs, actions, beside_other=is_together and is_disturbed))
            if late[-1].time_step.episodes or late[-1].time_step.failures:
                break

        first = late[0]
        rewards = [step.time_step.rewards.sum() for step in late]
        measurements = [
            first.after,
            np.abs(first.after - first.before),
            rewards[0] * first.before,
            late[:together][-1].after if together else [],
            [rewards[0], sum(rewards), len(late), first.transition in self._known],
        ]
        failure = first.time_step.failures[0] if first.time_step.abandoned[0] else None
        return _Play(np.concatenate(measurements), failure, {step.transition for step in early + late})

    def _play_other(self, seed: int) -> None:
        began = time.monotonic()
        actions = np.random.default_rng(_MOST_ROUNDS)  # No plan has this number.
        self._other.restart([seed])
        for _ in range(_STEPS_IN_GAP):
            self._step(self._other, actions)
        self._gaps.append(time.monotonic() - began)

    def _step(self, envs: LockstepEnvs, rng: np.random.Generator, *, beside_other: bool = False) -> _PlayedStep:
        before = _pooled(envs.observations)
        actions = envs.spaces.random_actions(envs.observations, rng)
        began = time.monotonic()
        envs.send(envs.env_ids, actions)
        if beside_other:
            time.sleep(_STAGGER * median(self._clock.durations))
            self._other.step(envs.spaces.random_actions(self._other.observations, np.random.default_rng(0)))
        step = envs.recv()
        assert step
        self._clock.durations.append(0 if step.abandoned[0] else time.monotonic() - began)
        after = _pooled(np.array([step.next_observation(row) for row in range(len(actions))]))
        return _PlayedStep(before, after, hash((before.tobytes(), actions.tobytes(), after.tobytes())), step)


@dataclass
class _StepClock:
    durations: list[float] = field(default_factory=list)
    limits_next_step: bool = False


class _Limited(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Limits a step when the clock asks. One that finds its simulator in another's state may never return."""

    def __init__(self, env: Env, clock: _StepClock) -> None:
        super().__init__(env)
        self._clock = clock

    def step(self, action: Any) -> Any:
        clock = self._clock
        limit = max(SECONDS_AFTER_GAP, 20 * max(clock.durations, default=0)) if clock.limits_next_step else None
        clock.limits_next_step = False
        try:
            with interrupted_after(limit) if limit else nullcontext():
                return self.env.step(action)
        except Hung:
            if not limit:
                raise
            raise TimeoutError(f"it did not return within {round(limit, 1):g} s") from None


def _pooled(observations: Array) -> Array:
    """Weighted sums over a few stretches of all their values. The weights differ, so that a one-hot vector shows."""
    parts = [observations[name] for name in observations.dtype.names] if observations.dtype.names else [observations]
    values = np.concatenate([part.ravel() for part in parts], dtype=float)
    count = len(values)
    places = np.arange(count)
    return np.bincount(places * min(_POOLS, count) // count, weights=values * (1 + places / count))
