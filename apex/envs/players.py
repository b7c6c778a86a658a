"""Turns one Gymnasium environment's resets and steps into a row of a batch, with nothing taken on trust."""

from dataclasses import replace
from typing import Any, Protocol

import gymnasium

from apex.core.arrays import Array
from apex.core.spaces import MASK, EnvironmentSpec
from apex.core.steps import Ending, TimeStep
from apex.envs.convert import DiscreteAction, describe, executed_action, observe, reward_of
from apex.envs.goals import Hindsight, Relabeller, has_goals
from apex.envs.isolation import Env
from apex.envs.settings import EnvSettings
from apex.envs.tally import EpisodeStatistics

_STEP = ("observation", "reward", "terminated", "truncated", "info")


class EnvAdapter(Protocol):
    """Plays one environment, which has `spaces.agents` rows of a batch from `row` on."""

    spaces: EnvironmentSpec
    """Known after the first reset, since only that shows whether there are masks."""

    def reset(self, env: Env, seed: int | None) -> Array:
        """Returns the observation of each of its rows."""

    def step(self, env: Env, row: int, actions: list[Any], observations: Array, outcome: TimeStep) -> bool:
        """Fill in its rows of `outcome`, or raise and leave them. Returns whether the environment needs a reset."""


class SinglePlayer:
    spaces: EnvironmentSpec

    def __init__(self, settings: EnvSettings, hindsight: Hindsight | None, seed: int) -> None:
        self._settings = settings
        self._tally = EpisodeStatistics(settings)
        self._relabeller = hindsight and Relabeller(hindsight, seed)

    def reset(self, env: Env, seed: int | None) -> Array:
        self._tally = EpisodeStatistics(self._settings)
        raw, info = checked(env.reset(seed=seed), "reset", ("observation", "info"))
        if not hasattr(self, "spaces"):
            name, stack, masks = self._settings.id, self._settings.frame_stack, self._settings.action_masks
            found = describe(name, env.observation_space, env.action_space, frame_stack=stack, masks=masks, info=info)
            self.spaces = replace(found, has_goals=has_goals(env, found))
        observation = observe(self.spaces, raw, info, None)
        if self._relabeller:
            self._relabeller.reset(env, self.spaces)
        return observation[None].copy()

    def step(self, env: Env, row: int, actions: list[Any], observations: Array, outcome: TimeStep) -> bool:
        spaces, before = self.spaces, observations[row]
        raw, reward, terminated, truncated, info = checked(env.step(own_action(spaces, actions[row])), "step", _STEP)
        check_no_late_mask(spaces, self._settings, info)
        is_over = bool(terminated or truncated)
        observation, reward = observe(spaces, raw, info, before, is_last=is_over), reward_of(reward)
        executed = executed_action(spaces, info, before)
        if self._relabeller and (goals := self._relabeller.add(raw, reward, bool(terminated), is_over, info)):
            outcome.relabellings[row] = goals
        if executed is not None:
            outcome.interventions[row] = executed
        self._tally.add(reward, info, is_intervention=executed is not None)
        outcome.rewards[row], outcome.observations[row] = reward, observation
        if is_over:
            outcome.endings[row] = Ending(observation.copy(), terminal=bool(terminated))
            outcome.episodes.append(self._tally.episode(row, info))
        return is_over


class Truncating(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Reports a step as truncated. It is put around an environment for the one step at which its episode is cut."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, _, info = checked(self.env.step(action), "step", _STEP)
        return observation, reward, terminated, True, info


def own_action(spaces: EnvironmentSpec, action: Any) -> Any:
    action = spaces.for_env(action)
    return DiscreteAction(action) if isinstance(action, int) else action


def check_no_late_mask(spaces: EnvironmentSpec, settings: EnvSettings, info: dict[str, Any]) -> None:
    if MASK in info and not (spaces.mask or spaces.bounds) and settings.action_masks:
        raise ValueError(
            f"step gives an {MASK} in info, but reset did not: add it there, or set env.action_masks=false"
        )


def checked(returned: Any, call: str, names: tuple[str, ...]) -> Any:
    if not (isinstance(returned, tuple | list) and len(returned) == len(names) and isinstance(returned[-1], dict)):
        raise TypeError(f"{call} must return ({', '.join(names)}), with a dict as info")
    return returned
