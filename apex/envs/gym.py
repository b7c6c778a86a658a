"""Gymnasium environments, stepped one after another, with nothing that they return taken on trust."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np

from apex.envs.describing import describe
from apex.envs.observer import look_up, observe
from apex.envs.settings import EnvSettings
from apex.experience.spaces import Spaces
from apex.experience.steps import MAX_REWARD, Ending, Episode, Outcome
from apex.replay.fields import Array
from apex.store.errors import ApexError, UsageError

log = logging.getLogger(__name__)

_MAX_FAILURES_IN_A_ROW = 5


class GymEnvs:
    """An environment that raises, or returns something unusable, loses its episode and is built again."""

    spaces: Spaces

    def __init__(
        self, settings: EnvSettings, build: Callable[[int], gymnasium.Env[Any, Any]], *, seeds: list[int]
    ) -> None:
        """`build` takes the environment's index."""
        self.step_began = 0.0
        self._name = settings.id
        self._settings = settings
        self._build = build
        self._seeds = list(seeds)
        self._scores = [0.0] * len(seeds)
        self._lengths = [0] * len(seeds)
        self._sums: list[dict[str, float]] = [{} for _ in seeds]
        self._failures_in_a_row = [0] * len(seeds)
        self._envs: list[gymnasium.Env[Any, Any]] = []
        try:
            for index in range(len(seeds)):
                self._envs.append(build(index))
            self.observations = np.array([self._start(index) for index in range(len(seeds))])
        except BaseException:
            with suppress(Exception):
                self.close()
            raise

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

    def restart(self) -> None:
        self.observations = np.array([self._start(index, is_first=False) for index in range(len(self._envs))])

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
        raw, reward, terminated, truncated, info = self._envs[index].step(action + self.spaces.first_action)
        observation = observe(self.spaces, raw, info, self.observations[index], is_last=terminated or truncated)
        reward = float(np.asarray(reward).item())
        if not abs(reward) <= MAX_REWARD:
            raise ValueError(f"the reward is {reward}")
        self._failures_in_a_row[index] = 0
        self._scores[index] += reward
        self._lengths[index] += 1
        outcome.rewards[index] = reward
        for column, value in _numbers(info, self._settings.info_sum).items():
            self._sums[index][column] = self._sums[index].get(column, 0) + value
        if terminated or truncated:
            outcome.endings[index] = Ending(observation.copy(), terminal=bool(terminated))
            outcome.episodes.append(
                Episode(index, self._scores[index], self._lengths[index], self._extras(index, info))
            )
            observation = self._reset(index)
        outcome.observations[index] = observation

    def _start(self, index: int, *, is_first: bool = True) -> Array:
        try:
            return self._reset(index, self._seeds[index] if is_first else None).copy()
        except UsageError:
            raise
        except Exception as error:
            log.warning("a reset of %s failed, so it is built again: %r", self._name, error)
            return self._rebuild(index, error).copy()

    def _reset(self, index: int, seed: int | None = None) -> Array:
        self._scores[index], self._lengths[index], self._sums[index] = 0.0, 0, {}
        env = self._envs[index]
        raw, info = env.reset(seed=seed)
        if not hasattr(self, "spaces"):  # Only a reset shows whether there are masks.
            stack, masks = self._settings.frame_stack, self._settings.action_masks
            self.spaces = describe(
                self._name, env.observation_space, env.action_space, frame_stack=stack, masks=masks, info=info
            )
        return observe(self.spaces, raw, info, None)

    def _rebuild(self, index: int, cause: Exception) -> Array:
        while (failures := self._failures_in_a_row[index] + 1) < _MAX_FAILURES_IN_A_ROW:
            self._failures_in_a_row[index] = failures
            with suppress(Exception):
                self._envs[index].close()
            # A new seed, or a deterministic environment would run into the same failure.
            self._seeds[index] = int(np.random.default_rng(self._seeds[index]).integers(2**31))
            try:
                self._envs[index] = self._build(index)
                return self._reset(index, self._seeds[index])
            except UsageError:
                raise
            except Exception as error:
                cause = error
        raise ApexError(
            f"{self._name} failed {_MAX_FAILURES_IN_A_ROW} times in a row: {type(cause).__name__}: {cause}"
        ) from cause

    def _extras(self, index: int, info: dict[str, Any]) -> dict[str, float]:
        return _numbers(info, self._settings.info_last) | self._sums[index]


def _numbers(info: dict[str, Any], paths: Sequence[str]) -> dict[str, float]:
    """By their columns. What is missing, or no finite number, is left out."""
    found = {}
    for path in paths:
        with suppress(ValueError, TypeError):
            if math.isfinite(value := float(np.asarray(info[path] if path in info else look_up(info, path)).item())):
                found[f"info_{path}"] = value
    return found
