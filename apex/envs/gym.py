"""Gymnasium environments, stepped one after another, with nothing that they return taken on trust."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np

from apex.experience.steps import Ending, Episode, Outcome, Spaces
from apex.replay.fields import Array
from apex.store.errors import ApexError, UsageError

log = logging.getLogger(__name__)

_MAX_FAILURES_IN_A_ROW = 5
_MAX_REWARD = 1e30  # Sums of rewards must still fit float32.


class GymEnvs:
    """An environment that raises, or returns something unusable, loses its episode and is built again."""

    def __init__(self, name: str, build: Callable[[], gymnasium.Env[Any, Any]], *, seeds: list[int]) -> None:
        self.step_began = 0.0
        self._name = name
        self._build = build
        self._envs = [build() for _ in seeds]
        self.spaces, self._first_action = _describe(name, self._envs[0])
        self._seeds = list(seeds)
        self._scores = [0.0] * len(seeds)
        self._lengths = [0] * len(seeds)
        self._failures_in_a_row = [0] * len(seeds)
        self.observations = np.empty((len(seeds), *self.spaces.shape), self.spaces.dtype)
        for index, seed in enumerate(seeds):
            try:
                self.observations[index] = self._reset(index, seed)
            except Exception as error:
                log.warning("the first reset of %s failed, so it is built again: %r", name, error)
                self.observations[index] = self._rebuild(index, error)

    def step(self, actions: Array) -> Outcome:
        outcome = Outcome(np.empty_like(self.observations), np.zeros(len(self._envs)), {}, [])
        for index, action in enumerate(actions.tolist()):
            self.step_began = time.monotonic()
            try:
                self._step_one(index, action, outcome)
            except Exception as error:
                failures = outcome.reset_failures if index in outcome.endings else outcome.failures
                failures[index] = f"{type(error).__name__}: {error}"
                outcome.observations[index] = self._rebuild(index, error)
        self.observations = outcome.observations
        return outcome

    def render(self) -> Array:
        try:
            image: Array = np.asarray(self._envs[0].render())
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"{self._name} cannot render: {error}") from None
        if image.ndim != 3:
            raise UsageError(f"{self._name} does not render RGB images")
        return (255 * image).astype(np.uint8) if image.dtype.kind == "f" else image

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _step_one(self, index: int, action: int, outcome: Outcome) -> None:
        raw, reward, terminated, truncated, _ = self._envs[index].step(action + self._first_action)
        observation, reward = self._checked(raw), float(np.asarray(reward).item())
        if not abs(reward) <= _MAX_REWARD:
            raise ValueError(f"the reward is {reward}")
        self._failures_in_a_row[index] = 0
        self._scores[index] += reward
        self._lengths[index] += 1
        outcome.rewards[index] = reward
        if terminated or truncated:
            outcome.endings[index] = Ending(observation.copy(), terminal=bool(terminated))
            outcome.episodes.append(Episode(index, self._scores[index], self._lengths[index]))
            observation = self._reset(index)
        outcome.observations[index] = observation

    def _reset(self, index: int, seed: int | None = None) -> Array:
        self._scores[index], self._lengths[index] = 0.0, 0
        return self._checked(self._envs[index].reset(seed=seed)[0])

    def _rebuild(self, index: int, cause: Exception) -> Array:
        while (failures := self._failures_in_a_row[index] + 1) < _MAX_FAILURES_IN_A_ROW:
            self._failures_in_a_row[index] = failures
            with suppress(Exception):
                self._envs[index].close()
            # A new seed, or a deterministic environment would run into the same failure.
            self._seeds[index] = int(np.random.default_rng(self._seeds[index]).integers(2**31))
            try:
                self._envs[index] = self._build()
                return self._reset(index, self._seeds[index])
            except Exception as error:
                cause = error
        raise ApexError(
            f"{self._name} failed {_MAX_FAILURES_IN_A_ROW} times in a row: {type(cause).__name__}: {cause}"
        ) from cause

    def _checked(self, raw: Any) -> Array:
        observation = np.asarray(raw)
        if observation.shape != self.spaces.shape:
            raise ValueError(f"the observation has shape {observation.shape}, not {self.spaces.shape}")
        cast = observation.astype(self.spaces.dtype, copy=False)
        floats = cast if cast.dtype.kind == "f" else observation
        if floats.dtype.kind == "f" and not np.isfinite(floats).all():
            raise ValueError("the observation holds a NaN or an infinity")
        return cast


def _describe(name: str, env: gymnasium.Env[Any, Any]) -> tuple[Spaces, int]:
    """The environment's spaces, and the number of its first action."""
    observations, actions = env.observation_space, env.action_space
    if not isinstance(actions, gymnasium.spaces.Discrete):
        raise UsageError(f"{name} has an unsupported action space, {actions}: apex takes Discrete actions")
    if not isinstance(observations, gymnasium.spaces.Box):
        raise UsageError(
            f"{name} has an unsupported observation space, {observations}: apex takes Box observations, "
            "which gymnasium.wrappers.FlattenObservation makes of most others"
        )
    return Spaces(observations.shape, np.dtype(observations.dtype).name, int(actions.n)), int(actions.start)
