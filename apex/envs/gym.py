"""Gymnasium and PettingZoo environments in this process, stepped one after another, or one native simulator."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from apex.config.sections import EnvSettings
from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import TimeStep
from apex.envs.convert import executed_action, observe, reward_of
from apex.envs.failing import HangCount, RestartingEnv, cause_of, one_simulator
from apex.envs.goals import Hindsight, Relabeller, has_goals
from apex.envs.gym_spaces import describe
from apex.envs.isolation import Env, Generators, boundary, close_all
from apex.envs.multi_agent import MultiAgentAdapter, MultiAgentEnv
from apex.envs.native import NativeAdapter, NativeEnv
from apex.envs.steering import Steering
from apex.envs.vector import STEP_RESULTS, EpisodeStatistics, LockstepEnvs, check_no_late_mask, checked, env_action
from apex.envs.watchdog import FAILURES, Call, Hung, own_board, watchdog
from apex.errors import ApexError, UsageError


class GymEnvs(LockstepEnvs):
    """Steps its environments within `recv`. One that fails loses its episode, and is built again."""

    def __init__(
        self,
        settings: EnvSettings,
        build: Callable[[int], Env],
        *,
        seeds: list[int],
        release: Callable[[list[Env]], None] = close_all,
        is_built_in: bool = False,
        hindsight: Hindsight | None = None,
        neighbours: int = 0,
        steering: Steering | None = None,
    ) -> None:
        """`build` takes the environment's index. One that `is_built_in` is known to need no boundary and no watchdog.

        `neighbours` counts the environments that this process has besides these.
        """
        super().__init__()
        self._name = settings.id
        self._release = release
        self._generators = None if is_built_in else Generators(seeds[0])
        self._hangs = HangCount(settings.id, envs=len(seeds) + neighbours)
        self._board = own_board()
        self._envs: list[RestartingEnv] = []
        self._adapters: list[GymAdapter | MultiAgentAdapter | NativeAdapter] = []
        if not is_built_in:
            watchdog.watch(settings.id, settings.step_timeout)
        try:
            for index, seed in enumerate(seeds):
                with self._calling():
                    env = RestartingEnv(
                        settings,
                        partial(build, index),
                        seed,
                        self._hangs,
                        seeds_spaces=not is_built_in,
                        steering=steering,
                    )
                self._envs.append(env)
                if isinstance(env.env.unwrapped, NativeEnv):  # It has all the environments.
                    self._adapters.append(NativeAdapter(settings))
                    break
                if isinstance(env.env.unwrapped, MultiAgentEnv):
                    self._adapters.append(MultiAgentAdapter(settings))
                else:
                    self._adapters.append(GymAdapter(settings, hindsight, seed))
            refuse_one_object(settings.id, [each.env for each in self._envs])
            self._start_all(seeded=True)
        except BaseException:
            self.close()
            raise
        self.spaces = self._adapters[0].spaces
        self._rows_each = len(self.observations) // len(self._envs)

    def _finish_step(self, actions: Array) -> TimeStep:
        step = TimeStep.of(self.env_ids, actions, np.zeros(len(actions)), np.empty_like(self.observations))
        listed = [] if self.spaces.is_native else actions.tolist()
        with self._isolated():  # This is `_calling`, without the cost of its generator.
            try:
                for index in range(len(self._envs)):
                    self._step_one(index, listed, step)
            finally:
                self._board.enter(Call.NONE)
        self._hangs.note_step(ends_episode=bool(step.episodes))
        return step

    def _step_one(self, index: int, actions: list[Any], step: TimeStep) -> None:
        """Step one environment, reset it if its episode is over, and fill in its rows."""
        env = self._envs[index]
        adapter = self._adapters[index]
        first = index * self._rows_each
        is_over = False
        try:
            env.begin_step()
            stepped = _Truncating(env.env) if first in self._cuts else env.env
            is_over = adapter.step(stepped, first, actions, self.observations, step)
            env.end_step(ends_episode=is_over or (self.spaces.is_native and bool(step.episodes)))
            if is_over:
                step.observations[first : first + self._rows_each] = env.reset(adapter.reset)
        except FAILURES as error:
            rows = slice(first, first + self._rows_each)
            step.failures[first] = env.explain(error)
            if not is_over:
                step.drop(rows)
            step.observations[rows] = env.rebuild(adapter.reset, step.failures[first])

    def restart(self, seeds: list[int] | None = None) -> None:
        self._cuts.clear()
        if seeds:
            for env, seed in zip(self._envs, seeds, strict=not self.spaces.is_native):
                env.seed = seed
            if self._generators:
                self._generators = Generators(seeds[0])
        self._start_all(seeded=bool(seeds))

    def render(self) -> Array:
        try:
            with self._calling():
                self._board.enter(Call.RENDER)
                image: Array = np.asarray(self._envs[0].env.render())
        except Hung as hang:
            raise ApexError(f"{self._name} cannot render: {cause_of(hang)}") from None
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"{self._name} cannot render: {error}") from None
        if image.ndim != 3:
            raise UsageError(f"{self._name} does not render RGB images")
        return (255 * image).astype(np.uint8) if image.dtype.kind == "f" else image

    def close(self) -> None:
        envs = [each.env for each in self._envs]
        self._envs = []
        self._release(envs)

    def _start_all(self, *, seeded: bool) -> None:
        rows: list[Array] = []
        with self._calling():
            for env, adapter in zip(self._envs, self._adapters, strict=True):
                rows.extend(env.start(adapter.reset, seeded=seeded))
        self.observations = np.array(rows)

    def _isolated(self) -> AbstractContextManager[object]:
        """Give the user's simulators their own global state for a while."""
        return boundary.in_user_code(self._generators) if self._generators else nullcontext()

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Isolate the simulators, and stop timing their last call afterwards."""
        with self._isolated():
            try:
                yield
            finally:
                self._board.enter(Call.NONE)


class GymAdapter:
    """Turns one Gymnasium environment's resets and steps into a row of a batch, and takes nothing on trust."""

    spaces: EnvironmentSpec
    """Known after the first reset, since only that shows whether there are masks."""

    def __init__(self, settings: EnvSettings, hindsight: Hindsight | None, seed: int) -> None:
        self._settings = settings
        self._statistics = EpisodeStatistics(settings)
        self._relabeller = Relabeller(hindsight, seed) if hindsight else None

    def reset(self, env: Env, seed: int | None) -> Array:
        """Return the first observation, as a batch of one."""
        self._statistics = EpisodeStatistics(self._settings)
        raw, info = checked(env.reset(seed=seed), "reset", ("observation", "info"))
        if not hasattr(self, "spaces"):
            spaces = describe(
                self._settings.id,
                env.observation_space,
                env.action_space,
                frame_stack=self._settings.frame_stack,
                masks=self._settings.action_masks,
                info=info,
            )
            self.spaces = replace(spaces, has_goals=has_goals(env, spaces))
        observation = observe(self.spaces, raw, info, None)
        if self._relabeller:
            self._relabeller.reset(env, self.spaces)
        return observation[None].copy()

    def step(self, env: Env, row: int, actions: list[Any], observations: Array, step: TimeStep) -> bool:
        """Fill in its row of `step`, or raise and leave that as it is. Returns whether the episode is over."""
        returned = env.step(env_action(self.spaces, actions[row]))
        raw, reward, terminated, truncated, info = checked(returned, "step", STEP_RESULTS)
        check_no_late_mask(self.spaces, self._settings, info)
        is_over = bool(terminated or truncated)
        before = observations[row]
        observation = observe(self.spaces, raw, info, before, is_last=is_over)
        reward = reward_of(reward)
        executed = executed_action(self.spaces, info, before)
        if self._relabeller:
            relabelling = self._relabeller.add(raw, reward, bool(terminated), is_over, info)
            if relabelling:
                step.relabellings[row] = relabelling
        self._statistics.add(reward, info, is_intervention=executed is not None)
        step.rewards[row] = reward
        step.observations[row] = observation
        if executed is not None:
            step.intervene(row, executed)
        if is_over:
            step.episodes.append(self._statistics.episode(row, info))
            step.end(row, observation, terminated=bool(terminated))
        return is_over


class _Truncating(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Reports a step as truncated. It is put around an environment for the one step at which its episode is cut."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, _, info = checked(self.env.step(action), "step", STEP_RESULTS)
        return observation, reward, terminated, True, info


def refuse_one_object(name: str, envs: list[Env]) -> None:
    """Raise if two of `envs` are one object, whatever wrappers are around it."""
    cores = [env.unwrapped for env in envs]
    cores = [
        getattr(core.parallel, "unwrapped", core.parallel) if isinstance(core, MultiAgentEnv) else core
        for core in cores
    ]
    if len(set(map(id, cores))) < len(cores):
        raise one_simulator(name, f"two of them are the same {type(cores[0]).__name__} object")
