"""Natively vectorised simulators: a Gymnasium `VectorEnv`, such as EnvPool, which steps a whole batch in one call."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from apex.config.sections import SUCCESS, EnvSettings
from apex.core.arrays import Array
from apex.core.spaces import MASK, EnvironmentSpec
from apex.core.steps import INTERVENTION_SHARE, Episode, TimeStep, check_reward
from apex.envs.batches import (
    column,
    converter_to,
    env_actions,
    has_entry,
    numbers_at,
    observe_batch,
    rows_of,
    stacked,
    to_numpy,
)
from apex.envs.convert import INTERVENTION, executed_action
from apex.envs.gym_spaces import describe
from apex.envs.isolation import Env
from apex.envs.layers import refuse_vector_statistics
from apex.envs.pools import check_pool, is_pool, reseeded
from apex.envs.vector import STEP_RESULTS, check_no_late_mask, checked
from apex.errors import UsageError

log = logging.getLogger(__name__)

Info = Mapping[str, Any]

_FINAL_KEYS = ("final_obs", "final_observation")
"""Gymnasium's key of `info`, and its earlier one, which ManiSkill uses."""


class NativeEnv(gymnasium.Env[Any, Any]):
    """Carries a `VectorEnv` through all that builds, restarts and closes an environment.

    Its spaces are those of one environment. Its observations, actions and results are whole batches.
    """

    is_resizable = False
    """Whether it was built with as many environments as were wanted."""
    max_episode_steps: int | None = None

    def __init__(self, simulator: VectorEnv[Any, Any, Any]) -> None:
        self.simulator: Any = simulator
        self.count: int = simulator.num_envs
        self.mode = _autoreset_mode(simulator)
        if is_pool(simulator.unwrapped):
            check_pool(simulator.unwrapped)
        refuse_vector_statistics(simulator)
        self.observation_space = simulator.single_observation_space
        self.action_space = simulator.single_action_space
        self.render_mode = simulator.render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None and is_pool(self.simulator.unwrapped):
            self._replace_core(reseeded(self.simulator.unwrapped, seed))
            seed = None
        arguments = {"options": options} if options else {"seed": seed}
        return checked(self.simulator.reset(**arguments), "reset", ("observation", "info"))

    def step(self, action: Any) -> Any:
        return checked(self.simulator.step(action), "step", STEP_RESULTS)

    def render(self) -> Any:
        """Return the first environment's image."""
        images = self.simulator.render()
        return None if images is None else to_numpy(images if getattr(images, "ndim", 0) == 3 else images[0])

    def close(self) -> None:
        self.simulator.close()

    def _replace_core(self, core: Any) -> None:
        holder, name = self, "simulator"
        while isinstance(getattr(holder, name), VectorWrapper):
            holder, name = getattr(holder, name), "env"
        setattr(holder, name, core)


def _autoreset_mode(simulator: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """Go by the attribute if there is one, since instances with different modes may share one `metadata`."""
    name = type(simulator.unwrapped).__name__
    mode = getattr(simulator.unwrapped, "autoreset_mode", None) or simulator.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise UsageError(
            f"{name} does not say when it resets, and a wrong guess would join two episodes: set its "
            'metadata["autoreset_mode"] to gymnasium.vector.AutoresetMode.NEXT_STEP, SAME_STEP or DISABLED'
        ) from None


class NativeAdapter:
    """Does for a `NativeEnv` what `GymAdapter` does for one environment, with a row for each of the simulator's.

    A row *waits*, and is not valid, from the end of one episode until the simulator has begun the next. In the
    next-step mode, that takes one step. A simulator that resets by itself cannot be made to reset one environment. So
    once an episode outlasts a time limit of apex's, each row waits as its episode ends, and then all are reset. For
    the same reason, it does not `cut` episodes.
    """

    spaces: EnvironmentSpec
    """Known after the first reset, since only that shows whether there are masks."""

    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._has_warned = False

    def reset(self, env: Env, seed: int | None) -> Array:
        """Begin an episode in every environment, and return the first observations."""
        native = _native(env)
        raw, info = native.reset(seed=seed)
        if not hasattr(self, "spaces"):
            self.spaces = self._describe(native, info)
        self._to_simulator = converter_to(raw)
        self._statistics = BatchStatistics(self._settings, native.count)
        self._waiting = np.zeros(native.count, bool)
        self._awaits_full_reset = False
        return self._first_observations(raw, info, native.count)

    def step(self, env: Env, row: int, actions: object, observations: Array, step: TimeStep) -> bool:
        """Fill in all of `step`, or raise and leave it as it is. Returns whether all are to be reset."""
        native = _native(env)
        raw, *results, info = native.step(env_actions(self.spaces, step.actions, self._to_simulator))
        check_no_late_mask(self.spaces, self._settings, info)
        valid = ~self._waiting
        rewards, terminated, is_over = _outcomes(results, valid)
        ended = is_over
        if native.max_episode_steps:
            ended = is_over | (valid & (self._statistics.lengths + 1 >= native.max_episode_steps))
        rows = ended.nonzero()[0]

        resets_now = native.mode is AutoresetMode.SAME_STEP
        begins = is_over if resets_now else self._waiting
        is_last = ended & ~begins
        if self._awaits_full_reset:
            is_last |= self._waiting
        following = observe_batch(self.spaces, raw, info, observations, begins=begins, is_last=is_last)
        finals = None
        if len(rows):
            finals = np.zeros(following.shape, following.dtype)
            finals[rows] = following.take(rows, 0)
        step_info = StepInfo(info, is_over if resets_now else None, native.count)
        executed = step_info.executed_actions(self.spaces, observations, valid)
        if resets_now and finals is not None:
            is_lost = self._recover_finals(finals, is_over, info, observations)
            valid = valid & ~(is_lost & ~terminated)
        if native.mode is AutoresetMode.DISABLED and len(rows):
            following[rows] = self._reset_rows(native, ended)

        self._statistics.add(rewards, ~self._waiting, step_info, list(executed))
        for each, action in executed.items():
            step.intervene(each, action)
        step.rewards = rewards
        step.observations = following
        step.valid = valid
        step.steps = int(np.count_nonzero(valid))
        if len(rows):
            step.terminated = terminated
            step.truncated = ended & valid & ~terminated
            step.final_observations = finals
            step.episodes = self._statistics.take(rows, step_info)
        return self._note_who_waits(native.mode, ended, is_over)

    def _describe(self, native: NativeEnv, info: dict[str, Any]) -> EnvironmentSpec:
        settings = self._settings
        spaces = describe(
            settings.id,
            native.observation_space,
            native.action_space,
            frame_stack=settings.frame_stack,
            masks=settings.action_masks,
            info=info,
        )
        return replace(spaces, is_native=True, native_envs=0 if native.is_resizable else native.count)

    def _first_observations(self, raw: Any, info: Info, count: int) -> Array:
        every = np.ones(count, bool)
        return observe_batch(self.spaces, raw, info, self.spaces.empty(count), begins=every, is_last=~every)

    def _reset_rows(self, native: NativeEnv, ended: Array) -> Array:
        """Reset these environments of a simulator that never does so itself, and return their first observations."""
        raw, info = native.reset(options={"reset_mask": ended.copy()})
        rows = ended.nonzero()[0]
        return self._first_observations(rows_of(raw, rows), _masks_in(info, rows), len(rows))

    def _recover_finals(self, finals: Array, is_over: Array, info: Info, before: Array) -> Array:
        """Fill in where the steps led that the simulator has followed with a reset. Returns where it does not tell.

        There, the observation before the step stands in. That does for a termination, whose discount is 0.
        """
        key = next((key for key in _FINAL_KEYS if key in info), _FINAL_KEYS[0])
        is_known = is_over & has_entry(info, key, len(is_over))
        rows = is_known.nonzero()[0]
        if len(rows):
            given = info[key]
            is_listed = isinstance(given, list) or (isinstance(given, np.ndarray) and given.dtype == object)
            raw = stacked([given[row] for row in rows]) if is_listed else rows_of(given, rows)
            every = np.ones(len(rows), bool)
            masks = _masks_in(_final_info(info) or {}, rows)
            finals[rows] = observe_batch(self.spaces, raw, masks, before[rows], begins=~every, is_last=every)
        is_lost: Array = is_over & ~is_known
        if is_lost.any():
            finals[is_lost] = _repeated(self.spaces, before[is_lost])
            if not self._has_warned:
                log.info("%s gives no info['final_obs'], so a step that is truncated is left out", self._settings.id)
                self._has_warned = True
        return is_lost

    def _note_who_waits(self, mode: AutoresetMode, ended: Array, is_over: Array) -> bool:
        """Returns whether every row waits for the reset of all."""
        if mode is AutoresetMode.DISABLED:
            return False
        if self._awaits_full_reset or np.count_nonzero(ended & ~is_over):
            self._waiting = self._waiting | ended if self._awaits_full_reset else ended
            self._awaits_full_reset = True
            return bool(self._waiting.all())
        if mode is AutoresetMode.NEXT_STEP:
            self._waiting = ended
        return False


def _native(env: Env) -> NativeEnv:
    native = env.unwrapped
    assert isinstance(native, NativeEnv)
    return native


def _outcomes(results: list[Any], valid: Array) -> tuple[Array, Array, Array]:
    """Return the `valid` rows' rewards, whether they terminated, and whether their episodes are over in any way."""
    rewards, terminated, truncated = (
        column(values, len(valid), name) for values, name in zip(results, STEP_RESULTS[1:4], strict=True)
    )
    rewards = rewards.astype(float)
    rewards[~valid] = 0
    check_reward(float(rewards[np.abs(rewards).argmax()]))
    terminated = np.logical_and(terminated, valid)
    return rewards, terminated, terminated | np.logical_and(truncated, valid)


def _final_info(info: Info) -> Info | None:
    final_info = info.get("final_info")
    return final_info if isinstance(final_info, Mapping) else None


def _masks_in(info: Info, rows: Array) -> Info:
    return {key: rows_of(info[key], rows) for key in (MASK, f"_{MASK}") if key in info}


def _repeated(spaces: EnvironmentSpec, observations: Array) -> Array:
    """Return what would follow these observations if nothing changed: in a stack, the newest frame comes again."""
    for part in spaces.leaves:
        if part.stacked:
            part.of(observations)[:, :-1] = part.of(observations)[:, 1:]
    return observations


class StepInfo:
    """The `info` of a step. Where the simulator has already reset, the step's own is under `final_info`, if at all."""

    def __init__(self, info: Info, was_reset: Array | None, count: int) -> None:
        final_info = _final_info(info)
        self._count = count
        self._sources: list[tuple[Info, Array | bool]] = [(info, True)]
        """Each `info`, and the rows for which it counts."""
        if was_reset is not None and final_info is not None:
            self._sources = [(info, ~was_reset), (final_info, was_reset)]

    def __contains__(self, key: str) -> bool:
        return any(key in info for info, _ in self._sources)

    def numbers(self, path: str) -> Array:
        """Return each row's value at this path, or NaN."""
        numbers = np.full(self._count, np.nan)
        for info, counts in self._sources:
            np.copyto(numbers, numbers_at(info, path, self._count), where=counts)
        return numbers

    def executed_actions(self, spaces: EnvironmentSpec, observations: Array, valid: Array) -> dict[int, Array]:
        """Return the actions that were executed in place of the policy's, by row."""
        executed = {}
        for info, counts in self._sources:
            if INTERVENTION not in info:
                continue
            for row in np.flatnonzero(has_entry(info, INTERVENTION, self._count) & counts & valid).tolist():
                action = executed_action(spaces, {INTERVENTION: rows_of(info[INTERVENTION], row)}, observations[row])
                if action is not None:
                    executed[row] = action
        return executed


class BatchStatistics:
    """Counts for every environment of a batch at once what `EpisodeStatistics` counts for one."""

    def __init__(self, settings: EnvSettings, count: int) -> None:
        self.lengths = np.zeros(count, int)
        self._settings = settings
        self._scores = np.zeros(count)
        self._interventions = np.zeros(count, int)
        self._sums = {path: np.full(count, np.nan) for path in settings.info_sum}
        """NaN until the episode has given a number."""

    def add(self, rewards: Array, stepped: Array, info: StepInfo, intervened: list[int]) -> None:
        self._scores += rewards
        self.lengths += stepped
        if intervened:
            self._interventions[intervened] += 1
        for path, sums in self._sums.items():
            numbers = info.numbers(path)
            counts = stepped & ~np.isnan(numbers)
            sums[counts] = np.nan_to_num(sums[counts]) + numbers[counts]

    def take(self, rows: Array, last_info: StepInfo) -> list[Episode]:
        """Return the episodes of these rows, and begin to count their next."""
        episodes = list(map(Episode, rows.tolist(), self._scores[rows].tolist(), self.lengths[rows].tolist()))
        paths = [*self._settings.info_last, *([SUCCESS] if SUCCESS in last_info else [])]
        columns = {f"info_{path}": last_info.numbers(path)[rows] for path in paths}
        columns |= {f"info_{path}": sums[rows] for path, sums in self._sums.items()}
        if np.count_nonzero(interventions := self._interventions[rows]):
            columns[INTERVENTION_SHARE] = np.where(interventions, interventions / self.lengths[rows], np.nan)
        for name, values in columns.items():
            for at in np.flatnonzero(~np.isnan(values)).tolist():
                episodes[at].extras[name] = float(values[at])
        self._scores[rows] = 0
        self.lengths[rows] = 0
        self._interventions[rows] = 0
        for sums in self._sums.values():
            sums[rows] = np.nan
        return episodes
