"""The wrappers that settings can name. Settings may come from Redis, so a name is looked up and never imported."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, MultiDiscrete, Tuple

from apex.core.actions import flatten_mask
from apex.core.spaces import MASK, EnvironmentSpec
from apex.envs.convert import INTERVENTION, numbers_in, reward_of
from apex.envs.gym_spaces import describe_actions, has_discrete_part, is_continuous, map_floats, may_be_masked
from apex.envs.isolation import Env
from apex.errors import UsageError, unknown

log = logging.getLogger(__name__)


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
        total = 0.0
        sums = Counter[str]()
        intervention = {}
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
        is_observed = isinstance(observation, dict) and MASK in observation
        mask = observation[MASK] if is_observed else info.get(MASK)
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
        return map_floats(self._values, action, self.env.action_space)

    def revert_action(self, action: Any) -> Any:
        return map_floats(self._nearest_bins, action, self.env.action_space)

    def _values(self, bins: Any, box: Box) -> Any:
        share = np.reshape(bins, box.shape) / (self._bins - 1)
        values = (1 - share) * box.low + share * box.high
        return np.asarray(values.clip(box.low, box.high), box.dtype)

    def _nearest_bins(self, values: Any, box: Box) -> Any:
        width = np.where(box.high > box.low, box.high - box.low, 1)
        share = (np.reshape(values, box.shape) - box.low) / width
        return np.ravel(share.clip(0, 1) * (self._bins - 1)).round().astype(int)

    def _offered(self, space: Any) -> Any:
        if isinstance(space, Dict):
            return Dict([(key, self._offered(inner)) for key, inner in space.items()])
        if isinstance(space, Tuple):
            return Tuple(map(self._offered, space))
        if not is_continuous(space):
            return deepcopy(space)
        describe_actions("the environment", space)  # It refuses one that is unbounded.
        return MultiDiscrete(np.full(space.low.size, self._bins))


class ClipObservation(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Caps every float of the observation, such as a range sensor's infinity. `keys` chooses among those of a Dict."""

    def __init__(self, env: Env, low: float = -np.inf, high: float = np.inf, keys: Sequence[str] = ()) -> None:
        if not low < high or (np.isinf(low) and np.isinf(high)):
            raise TypeError("the arguments must give low, high or both, with low below high")
        parts: Any = getattr(env.observation_space, "spaces", ())
        if missing := set(keys) - set(parts):
            raise TypeError(f"the argument keys names {missing.pop()!r}, which the observation does not have")
        super().__init__(env)
        self._limits = low, high
        self._clipped = Dict({key: parts[key] for key in keys}) if keys else env.observation_space

    def observation(self, observation: Any) -> Any:
        return map_floats(lambda values, _: np.clip(values, *self._limits), observation, self._clipped)


class MaskFromMethod(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Puts what `action_masks()` returns into info. That method is how sb3-contrib's environments give a mask."""

    masks_in_info = True

    @classmethod
    def if_needed(cls, env: Env) -> Env:
        """Wrap `env` if it has that method, and has no such wrapper yet."""
        if not has_discrete_part(env.action_space) or env.has_wrapper_attr("masks_in_info"):
            return env
        has_method = env.has_wrapper_attr("action_masks") and callable(env.get_wrapper_attr("action_masks"))
        return cls(env) if has_method else env

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info if terminated else self._with_mask(info)

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        return info if MASK in info else info | {MASK: self.env.get_wrapper_attr("action_masks")()}


class _RevertsInterventions(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Goes around a wrapper that changes actions. `revert` tells which of its own an executed action stands for."""

    def __init__(self, env: Env, revert: Callable[[Any], Any]) -> None:
        super().__init__(env)
        self._revert = revert

    def step(self, action: Any) -> Any:
        *results, info = self.env.step(action)
        if info.get(INTERVENTION) is not None:
            info = info | {INTERVENTION: self._revert(info[INTERVENTION])}
        return *results, info


def _discretize_boxes(env: Env, bins: int) -> Env:
    inner = DiscretizeBoxes(env, bins)
    return _RevertsInterventions(inner, inner.revert_action)


def _discretize_action(env: Env, **arguments: Any) -> Env:
    inner: Any = gymnasium.wrappers.DiscretizeAction(env, **arguments)
    return _RevertsInterventions(inner, lambda action: inner.revert_action(np.ravel(action)))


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
    """Gymnasium's wrapper, but it sums the values of `env.info_sum` over the skipped steps, whose info that drops."""

    def __init__(self, env: Env, summed: Sequence[str] = (), **arguments: Any) -> None:
        inner = _SummedInfo(env, summed)
        super().__init__(inner, **arguments)
        self._sums = inner.sums

    def step(self, action: Any) -> Any:
        self._sums.clear()
        return super().step(action)


# Those of Gymnasium that take plain data, write no files, and keep no statistics that actors would not share.
_GYMNASIUM = (
    *("ClipReward", "DelayObservation", "FilterObservation", "FlattenObservation"),
    *("GrayscaleObservation", "RescaleObservation", "ReshapeObservation"),
    *("ResizeObservation", "StickyAction", "TimeAwareObservation", "TimeLimit"),
)
_BUILT_IN: dict[str, Callable[..., Env]] = {
    **{name: getattr(gymnasium.wrappers, name) for name in _GYMNASIUM},
    "ActionRepeat": ActionRepeat,
    "ClipObservation": ClipObservation,
    "DiscretizeBoxes": _discretize_boxes,
    "MaxAndSkipObservation": _MaxAndSkip,
}
if hasattr(gymnasium.wrappers, "DiscretizeAction"):  # Older versions of Gymnasium lack it.
    _BUILT_IN["DiscretizeAction"] = _discretize_action
_WRAPPERS = dict(_BUILT_IN)


def register_wrapper(name: str, wrapper: Callable[..., Env]) -> None:
    """Let `env.wrappers` name a function or class that takes an environment and keyword arguments.

    It may take the place of a built-in one, so that a version of apex that adds a wrapper breaks no program.
    """
    if name in _BUILT_IN:
        log.warning("your wrapper takes the place of the built-in wrapper %r", name)
    _WRAPPERS[name] = wrapper


def is_built_in_wrapper(entry: dict[str, Any]) -> bool:
    """Whether an entry of `env.wrappers` names one of apex's or Gymnasium's, and not the user's code."""
    name = str(entry.get("name"))
    return name in _BUILT_IN and _WRAPPERS[name] is _BUILT_IN[name]


def find_wrapper(entry: dict[str, Any], summed: Sequence[str]) -> tuple[Callable[..., Env], dict[str, Any]]:
    """The wrapper that an entry of `env.wrappers` names, and its arguments. TOML's arrays become tuples."""
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()}
    name = arguments.pop("name", None)
    if not isinstance(name, str):
        raise UsageError(
            f'each of env.wrappers needs a name, as in {{name = "ActionRepeat", times = 4}}, unlike {entry}'
        )
    if name not in _WRAPPERS:
        raise unknown("wrapper", name, _WRAPPERS)
    if _WRAPPERS[name] in (ActionRepeat, _MaxAndSkip):
        arguments["summed"] = summed
    return _WRAPPERS[name], arguments
