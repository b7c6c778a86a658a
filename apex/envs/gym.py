"""Gymnasium environments, stepped one after another, with nothing that they return taken on trust."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import gymnasium
import numpy as np

from apex.envs.boundary import Generators, boundary
from apex.envs.closing import Env, close_all
from apex.envs.describing import describe
from apex.envs.failing import FAILURES, FailureCount, cause_of, old_api, refuse_if_lasting
from apex.envs.observer import NotFiniteError, numbers_in, observe, reward_of
from apex.envs.settings import EnvSettings
from apex.envs.values import DiscreteAction
from apex.errors import UsageError
from apex.experience.spaces import MASK, Spaces
from apex.experience.steps import Ending, Episode, Outcome
from apex.replay.fields import Array

log = logging.getLogger(__name__)

_STEP = ("observation", "reward", "terminated", "truncated", "info")
_OLD_API = ("must return (", "values to unpack (expected 5, got 4)")
_SEED_HINT = "; if its seed is the cause, set env.seed_limit"


class GymEnvs:
    """An environment that raises, or returns something unusable, loses its episode and is built again."""

    spaces: Spaces
    observations: Array

    def __init__(
        self,
        settings: EnvSettings,
        build: Callable[[int], Env],
        *,
        seeds: list[int],
        release: Callable[[list[Env]], None] = close_all,
        is_built_in: bool = False,
    ) -> None:
        """`build` takes the environment's index. One that `is_built_in` is known to need no boundary."""
        self.before_each_step: Callable[[], None] = lambda: None
        self._name = settings.id
        self._settings = settings
        self._build = build
        self._release = release
        self._seeds = list(seeds)
        self._generators = None if is_built_in else Generators(seeds[0])
        self._scores = [0.0] * len(seeds)
        self._lengths = [0] * len(seeds)
        self._sums: list[dict[str, float]] = [{} for _ in seeds]
        self._failures = [FailureCount(settings.id) for _ in seeds]
        self._has_stepped = False
        self._envs: list[Env] = []
        try:
            for index in range(len(seeds)):
                with self._crossing():
                    self._envs.append(build(index))
            self._start_all(seeded=True)
        except BaseException:
            release(self._envs)
            raise

    def step(self, actions: Array) -> Outcome:
        outcome = Outcome(np.empty_like(self.observations), np.zeros(len(self._envs)), {}, [])
        with self._crossing():
            for index, action in enumerate(actions.tolist()):
                self.before_each_step()
                try:
                    self._step_one(index, action, outcome)
                except FAILURES as error:
                    failures = outcome.reset_failures if index in outcome.endings else outcome.failures
                    failures[index] = cause = self._cause(error)
                    outcome.observations[index] = self._rebuild(index, cause)
        self.observations = outcome.observations
        return outcome

    def restart(self, seeds: list[int] | None = None) -> None:
        if seeds:
            self._seeds, self._generators = list(seeds), self._generators and Generators(seeds[0])
        self._start_all(seeded=bool(seeds))

    def render(self) -> Array:
        try:
            with self._crossing():
                image: Array = np.asarray(self._envs[0].render())
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"{self._name} cannot render: {error}") from None
        if image.ndim != 3:
            raise UsageError(f"{self._name} does not render RGB images")
        return (255 * image).astype(np.uint8) if image.dtype.kind == "f" else image

    def close(self) -> None:
        envs, self._envs = self._envs, []
        self._release(envs)

    def _crossing(self) -> AbstractContextManager[None]:
        return boundary.crossed(self._generators) if self._generators else nullcontext()

    def _step_one(self, index: int, action: Any, outcome: Outcome) -> None:
        action = self.spaces.for_env(action)
        returned = self._envs[index].step(DiscreteAction(action) if isinstance(action, int) else action)
        raw, reward, terminated, truncated, info = _checked(returned, "step", _STEP)
        self._has_stepped = True
        if MASK in info and not (self.spaces.mask or self.spaces.bounds) and self._settings.action_masks:
            raise ValueError(
                f"step gives an {MASK} in info, but reset did not: add it there, or set env.action_masks=false"
            )
        observation = observe(self.spaces, raw, info, self.observations[index], is_last=terminated or truncated)
        reward = reward_of(reward)
        self._failures[index].steps += 1
        self._scores[index] += reward
        self._lengths[index] += 1
        outcome.rewards[index] = reward
        for path, value in numbers_in(info, self._settings.info_sum).items():
            self._sums[index][path] = self._sums[index].get(path, 0) + value
        if terminated or truncated:
            outcome.endings[index] = Ending(observation.copy(), terminal=bool(terminated))
            outcome.episodes.append(
                Episode(index, self._scores[index], self._lengths[index], self._extras(index, info))
            )
            self._failures[index].note_episode()
            observation = self._reset(index)
        outcome.observations[index] = observation

    def _start_all(self, *, seeded: bool) -> None:
        with self._crossing():
            self.observations = np.array([self._start(index, seeded) for index in range(len(self._envs))])

    def _start(self, index: int, seeded: bool) -> Array:
        try:
            return self._reset(index, self._seeds[index] if seeded else None).copy()
        except FAILURES as error:
            cause = self._cause(error)
            log.warning("a reset of %s failed, so it is built again: %s", self._name, cause)
            return self._rebuild(index, cause).copy()

    def _reset(self, index: int, seed: int | None = None) -> Array:
        self._scores[index], self._lengths[index], self._sums[index] = 0.0, 0, {}
        env, limit = self._envs[index], self._settings.seed_limit
        if seed is not None and self._generators:  # Some environments sample from their spaces.
            for offset, name in enumerate(("observation_space", "action_space"), 1):
                getattr(env.unwrapped, name, getattr(env, name)).seed(seed + offset)
        if seed is not None and limit is not None:
            seed = seed % limit if limit else None
        raw, info = _checked(env.reset(seed=seed), "reset", ("observation", "info"))
        if not hasattr(self, "spaces"):  # Only a reset shows whether there are masks.
            stack, masks = self._settings.frame_stack, self._settings.action_masks
            self.spaces = describe(
                self._name, env.observation_space, env.action_space, frame_stack=stack, masks=masks, info=info
            )
        return observe(self.spaces, raw, info, None)

    def _cause(self, error: BaseException) -> str:
        refuse_if_lasting(self._name, error)
        cause = cause_of(error)
        if not self._has_stepped and any(words in cause for words in _OLD_API):
            raise old_api(self._name) from error
        return cause

    def _rebuild(self, index: int, cause: str) -> Array:
        is_open = True
        while True:
            self._failures[index].note_failure(cause)
            if is_open:
                close_all([self._envs[index]])
            # A new seed, or a deterministic environment would run into the same failure.
            self._seeds[index], is_open = int(np.random.default_rng(self._seeds[index]).integers(2**31)), False
            try:
                self._envs[index], is_open = self._build(index), True
                return self._reset(index, self._seeds[index])
            except FAILURES as error:
                may_be_seed = is_open and self._settings.seed_limit is None and not isinstance(error, NotFiniteError)
                cause = self._cause(error) + _SEED_HINT * may_be_seed

    def _extras(self, index: int, info: dict[str, Any]) -> dict[str, float]:
        values = numbers_in(info, self._settings.info_last) | self._sums[index]
        return {f"info_{path}": value for path, value in values.items()}


def _checked(returned: Any, call: str, names: tuple[str, ...]) -> Any:
    if not (isinstance(returned, tuple | list) and len(returned) == len(names) and isinstance(returned[-1], dict)):
        raise TypeError(f"{call} must return ({', '.join(names)}), with a dict as info")
    return returned
