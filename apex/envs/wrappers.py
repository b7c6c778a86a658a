"""The wrappers that settings can name. Settings may come from Redis, so a name is looked up and never imported."""

from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from apex.core.actions import flatten_mask
from apex.core.spaces import MASK, EnvironmentSpec
from apex.envs.convert import INTERVENTION, describe_actions, is_continuous, may_be_masked, numbers_in, reward_of
from apex.errors import UsageError, unknown

Env = gymnasium.Env[Any, Any]


class ActionRepeat(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Takes each action `times` times, or until the episode ends or a mask forbids it.

    The rewards are summed, and so are the values of info that `summed` names. The last intervention stands for all.
    """

    def __init__(self, env: Env, times: int, summed: Sequence[str] = ()) -> None:
        if not isinstance(times, int) or times < 1:
            raise TypeError(f"the argument times must be a whole number of at least 1, not {times!r}")
        super().__init__(env)
        self._times = times
        self._summed = summed

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total, sums, intervention = 0.0, Counter[str](), {}
        for _ in range(self._times):
            observation, reward, terminated, truncated, info = self.env.step(deepcopy(action))
            total += reward_of(reward)
            sums.update(numbers_in(info, self._summed))
            if info.get(INTERVENTION) is not None:
                intervention = {INTERVENTION: deepcopy(info[INTERVENTION])}
            if terminated or truncated or self._is_forbidden(action, observation, info):
                break
        return observation, total, terminated, truncated, info | sums | intervention

    def _is_forbidden(self, action: Any, observation: Any, info: dict[str, Any]) -> bool:
        mask = (observation if isinstance(observation, dict) and MASK in observation else info).get(MASK)
        if mask is None or not may_be_masked(self.action_space):
            return False
        spaces = self._actions
        flat = flatten_mask(spaces.action_parts, mask, spaces.actions) if spaces.choices else np.asarray(mask)
        return not flat[spaces.flattened(action) + spaces.branches.offsets].all()

    @cached_property
    def _actions(self) -> EnvironmentSpec:
        return describe_actions("the environment", self.action_space)


class DiscretizeBoxes(gymnasium.ActionWrapper[Any, Any, Any]):
    """Offers `bins` evenly spaced values, bounds included, for each element of each Box of floats in the action."""

    def __init__(self, env: Env, bins: int) -> None:
        if not isinstance(bins, int) or bins < 2:
            raise TypeError(f"the argument bins must be a whole number of at least 2, not {bins!r}")
        super().__init__(env)
        self._bins = bins
        self.action_space = self._offered(env.action_space)

    def action(self, action: Any) -> Any:
        return self._meant(action, self.env.action_space)

    def step(self, action: Any) -> Any:
        *results, info = super().step(action)
        if info.get(INTERVENTION) is not None:
            info = info | {INTERVENTION: self._nearest(info[INTERVENTION], self.env.action_space)}
        return *results, info

    def _nearest(self, action: Any, space: Any) -> Any:
        if isinstance(space, gymnasium.spaces.Dict):
            return {key: self._nearest(action[key], inner) for key, inner in space.items()}
        if isinstance(space, gymnasium.spaces.Tuple):
            return tuple(map(self._nearest, action, space))
        if not is_continuous(space):
            return action
        share = (np.reshape(action, space.shape) - space.low) / np.where(
            space.high > space.low, space.high - space.low, 1
        )
        return np.ravel(share.clip(0, 1) * (self._bins - 1)).round().astype(int)

    def _offered(self, space: Any) -> gymnasium.Space[Any]:
        if isinstance(space, gymnasium.spaces.Dict):
            return gymnasium.spaces.Dict([(key, self._offered(inner)) for key, inner in space.items()])
        if isinstance(space, gymnasium.spaces.Tuple):
            return gymnasium.spaces.Tuple(map(self._offered, space))
        if not is_continuous(space):
            return deepcopy(space)  # type: ignore[no-any-return]
        describe_actions("the environment", space)  # It refuses one that is unbounded.
        return gymnasium.spaces.MultiDiscrete(np.full(space.low.size, self._bins))

    def _meant(self, action: Any, space: Any) -> Any:
        if isinstance(space, gymnasium.spaces.Dict):
            return {key: self._meant(action[key], inner) for key, inner in space.items()}
        if isinstance(space, gymnasium.spaces.Tuple):
            return tuple(map(self._meant, action, space))
        if not is_continuous(space):
            return action
        share = np.reshape(action, space.shape) / (self._bins - 1)
        return np.asarray(((1 - share) * space.low + share * space.high).clip(space.low, space.high), space.dtype)


class ClipObservation(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Caps every float of the observation, such as a range sensor's infinity. `keys` chooses among those of a Dict."""

    def __init__(self, env: Env, low: float = -np.inf, high: float = np.inf, keys: Sequence[str] = ()) -> None:
        if not low < high or (np.isinf(low) and np.isinf(high)):
            raise TypeError("the arguments must give low, high or both, with low below high")
        if missing := set(keys) - set(getattr(env.observation_space, "spaces", ())):
            raise TypeError(f"the argument keys names {missing.pop()!r}, which the observation does not have")
        super().__init__(env)
        self._limits = low, high
        self._keys = keys

    def observation(self, observation: Any) -> Any:
        space: Any = self.observation_space
        if self._keys:
            return observation | {key: self._clipped(observation[key], space[key]) for key in self._keys}
        return self._clipped(observation, space)

    def _clipped(self, value: Any, space: gymnasium.Space[Any]) -> Any:
        if isinstance(space, gymnasium.spaces.Dict):
            return {
                key: self._clipped(inner, space[key]) if key in space.spaces else inner for key, inner in value.items()
            }
        if isinstance(space, gymnasium.spaces.Tuple):
            return tuple(map(self._clipped, value, space))
        return np.clip(value, *self._limits) if space.dtype is not None and space.dtype.kind == "f" else value


class MaskFromMethod(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Puts what `action_masks()` returns into info. That method is how sb3-contrib's environments give a mask."""

    @classmethod
    def if_needed(cls, env: Env) -> Env:
        has_method = may_be_masked(env.action_space) and env.has_wrapper_attr("action_masks")
        is_needed = has_method and callable(env.get_wrapper_attr("action_masks"))
        return cls(env) if is_needed and not env.has_wrapper_attr("masks_in_info") else env

    masks_in_info = True

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info if terminated else self._with_mask(info)

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        return info if MASK in info else info | {MASK: self.env.get_wrapper_attr("action_masks")()}


class _RevertedInterventions(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Around a wrapper that changes the actions, and can tell which of its own an executed one stands for."""

    def step(self, action: Any) -> Any:
        *results, info = self.env.step(action)
        if info.get(INTERVENTION) is not None:
            info = info | {INTERVENTION: self.env.get_wrapper_attr("revert_action")(np.ravel(info[INTERVENTION]))}
        return *results, info


def _discretize_action(env: Env, **arguments: Any) -> Env:
    return _RevertedInterventions(gymnasium.wrappers.DiscretizeAction(env, **arguments))


class _SummedInfo(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives the values of info that `summed` names as their sums since `sums` was last cleared."""

    def __init__(self, env: Env, summed: Sequence[str]) -> None:
        super().__init__(env)
        self.sums = Counter[str]()
        self._summed = summed

    def step(self, action: Any) -> Any:
        *results, info = self.env.step(action)
        self.sums.update(numbers_in(info, self._summed))
        return *results, info | self.sums


class _MaxAndSkip(gymnasium.wrappers.MaxAndSkipObservation):
    """Gymnasium's own keeps only the last info, so `env.info_sum` would miss the skipped steps."""

    def __init__(self, env: Env, summed: Sequence[str] = (), **arguments: Any) -> None:
        super().__init__(inner := _SummedInfo(env, summed), **arguments)
        self._sums = inner.sums

    def step(self, action: Any) -> Any:
        self._sums.clear()
        return super().step(action)


# Those of Gymnasium that take plain data, write no files, and keep no statistics that actors would not share.
_GYMNASIUM = (
    *("ClipReward", "DelayObservation", "DiscretizeAction", "FilterObservation", "FlattenObservation"),
    *("GrayscaleObservation", "RescaleObservation", "ReshapeObservation"),
    *("ResizeObservation", "StickyAction", "TimeAwareObservation", "TimeLimit"),
)
_WRAPPERS: dict[str, Callable[..., Env]] = {
    "ActionRepeat": ActionRepeat,
    "ClipObservation": ClipObservation,
    "DiscretizeBoxes": DiscretizeBoxes,
    "MaxAndSkipObservation": _MaxAndSkip,
    **{name: getattr(gymnasium.wrappers, name) for name in _GYMNASIUM if hasattr(gymnasium.wrappers, name)},
}
if "DiscretizeAction" in _WRAPPERS:
    _WRAPPERS["DiscretizeAction"] = _discretize_action
_BUILT_IN = dict(_WRAPPERS)
_ADDED_LATER = ("ClipObservation", "DiscretizeBoxes")
"""Programs have registered their own under these names."""


def is_built_in_wrapper(entry: dict[str, Any]) -> bool:
    return (name := str(entry.get("name"))) in _BUILT_IN and _WRAPPERS[name] is _BUILT_IN[name]


def register_wrapper(name: str, wrapper: Callable[..., Env]) -> None:
    """Let `env.wrappers` name a function or class that takes an environment and keyword arguments."""
    if name in _BUILT_IN and name not in _ADDED_LATER:
        raise UsageError(f"apex has a wrapper named {name!r} itself: choose another name")
    _WRAPPERS[name] = wrapper


def find_wrapper(entry: dict[str, Any], summed: Sequence[str]) -> tuple[Callable[..., Env], dict[str, Any]]:
    """The wrapper that an entry of `env.wrappers` names, and its arguments. TOML's arrays become tuples."""
    if not isinstance(name := entry.get("name"), str):
        raise UsageError(
            f'each of env.wrappers needs a name, as in {{name = "ActionRepeat", times = 4}}, unlike {entry}'
        )
    if name not in _WRAPPERS:
        raise unknown("wrapper", name, _WRAPPERS)
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()}
    del arguments["name"]
    return _WRAPPERS[name], arguments | (
        {"summed": summed} if name in ("ActionRepeat", "MaxAndSkipObservation") else {}
    )
