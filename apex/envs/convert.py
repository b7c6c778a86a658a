"""Checks what a step of an environment returns, and converts it into apex's terms.

Acting, importing and a loaded policy all go through here, so they see an observation alike.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from apex.core.actions import flatten_mask
from apex.core.arrays import Array
from apex.core.spaces import MASK, ArraySpec, EnvironmentSpec
from apex.core.steps import check_reward

INTERVENTION = "intervene_action"
"""The key of `info` that HIL-SERL (Luo et al., 2024) uses."""

_ATARI_SCREEN = (210, 160)
_LUMINANCE = (0.2989, 0.5870, 0.1140)


class NotFiniteError(ValueError):
    """An observation holds a NaN or an infinity."""


def observe(
    spaces: EnvironmentSpec, raw: Any, info: Mapping[str, Any], previous: Array | None, *, is_last: bool = False
) -> Array:
    """Convert an observation to what an agent sees, or raise `ValueError`. The result may share memory with `raw`.

    `previous` is the last result, for stacking frames, or None at an episode's start. An episode's last observation
    needs no legal action.
    """
    if not spaces.parts:
        return _value(spaces, spaces.leaves[0], raw, previous)
    observation = spaces.empty()
    for path, part in spaces.inputs.items():
        before = None if previous is None else part.of(previous)
        observation[part.name] = _value(spaces, part, look_up(raw, spaces.keys[path]), before)
    if spaces.mask:
        holder = info if spaces.mask == "info" else raw
        observation[MASK] = checked_mask(spaces, holder.get(MASK), is_last)
    return observation


def _value(spaces: EnvironmentSpec, part: ArraySpec, raw: Any, previous: Array | None) -> Array:
    """Check one array of an observation, cast it, and put it on its stack of frames."""
    given = np.asarray(raw)
    is_atari = spaces.frames_per_step > 1
    if is_atari and given.shape[:2] == _ATARI_SCREEN:
        given = _atari_frame(given, part.frame_shape)
    if given.shape != part.frame_shape and not (is_atari and given.shape == part.shape):
        raise ValueError(f"{name_of(part)} has shape {given.shape}, not {part.frame_shape}")
    value = cast_observation(part, given)
    if part.classes and not all(0 <= v - first < n for v, (first, n) in zip(value.flat, part.classes, strict=True)):
        raise ValueError(f"{name_of(part)} is {value}, which is outside its space")
    if value.shape == part.shape:
        return value
    if previous is None:  # ALE begins its stacks with black.
        previous = np.zeros(part.shape, part.dtype) if is_atari else np.broadcast_to(value, part.shape)
    return np.concatenate([previous[1:], value[None]])


def name_of(part: ArraySpec) -> str:
    return f"the observation's {part.name!r}" if part.name else "the observation"


def cast_observation(part: ArraySpec, given: Array) -> Array:
    """Check that values are finite, and cast them to the part's dtype."""
    if given.dtype.kind == "f" and np.count_nonzero(np.isfinite(given)) < given.size:  # `all` is slower.
        remedy = "" if np.isnan(given).any() else ": the wrapper ClipObservation in env.wrappers caps such readings"
        raise NotFiniteError(f"{name_of(part)} holds a NaN or an infinity{remedy}")
    value = given.astype(part.dtype, copy=False)
    # Floats may round. Any other change, as from 0.5 to a uint8, would silently lose the observation.
    if value is not given and not (np.isfinite(value) if value.dtype.kind == "f" else value == given).all():
        raise ValueError(f"{name_of(part)} has {given.dtype} values that its space's {part.dtype} cannot hold")
    return value


def checked_mask(spaces: EnvironmentSpec, raw: Any, is_last: bool) -> Array:
    """Check a mask, and flatten it. In an episode's last one, a branch without a legal action allows all."""
    what = f"{spaces.mask}[{MASK!r}]"
    if spaces.choices and raw is not None:
        try:
            raw = flatten_mask(spaces.action_parts, raw, spaces.actions)
        except ValueError as error:
            raise ValueError(f"{what} does not fit: {error}") from None
    if is_last and (raw is None or not np.any(raw)):
        return np.ones(spaces.actions, bool)
    if np.shape(raw) != (spaces.actions,):
        found = "is missing" if raw is None else f"has shape {np.shape(raw)}"
        raise ValueError(f"{what} {found}, and there are {spaces.actions} actions")
    mask: Array = np.asarray(raw, bool)
    if not np.array_equal(raw, mask):
        raise ValueError(f"{what} must hold 1 for a legal action, and 0 for any other")
    is_stuck = ~np.logical_or.reduceat(mask, spaces.branches.offsets)
    if is_last:
        return np.where(is_stuck[spaces.branches.owners], True, mask)
    if is_stuck.any():
        where = f" in branch {is_stuck.argmax()}" if spaces.choices else ""
        raise ValueError(f"{what} allows no action{where}")
    return mask


def _atari_frame(screen: Array, shape: tuple[int, ...]) -> Array:
    """Turn the emulator's screen into a small grey frame, as ALE's own preprocessing does."""
    grey = screen @ _LUMINANCE if screen.ndim == 3 else screen
    frame: Array = _area_weights(grey.shape[0], shape[0]) @ grey @ _area_weights(grey.shape[1], shape[1]).T
    return frame.round().astype(np.uint8)


@cache
def _area_weights(before: int, after: int) -> Array:
    """How much of each old pixel lies under each new one."""
    edges = np.arange(after + 1) * before / after
    covered = np.clip(edges[:, None] - np.arange(before), 0, 1)
    weights: Array = np.diff(covered, axis=0) * after / before
    return weights


def reward_of(raw: Any) -> float:
    """Convert a reward, which may be a number, an array of one element, or a tensor."""
    return check_reward(float(raw if isinstance(raw, float) else np.asarray(raw).item()))


def executed_action(spaces: EnvironmentSpec, info: Mapping[str, Any], observation: Array) -> Array | None:
    """The action that `info` says was executed in place of the policy's, as agents number it. None if there is none."""
    action = info.get(INTERVENTION)
    if action is None:
        return None
    try:
        if isinstance(action, bool | np.bool_):
            raise TypeError(f"it must be the action that was executed, or None, and not {action}")
        return spaces.from_env(action, observation, clips=True)  # As an environment would clip it.
    except (ValueError, TypeError) as error:
        raise ValueError(f"info[{INTERVENTION!r}] does not fit: {error}") from None


def look_up(tree: Any, keys: Sequence[str]) -> Any:
    """Follow `keys` through nested dicts and tuples."""
    try:
        for key in keys:
            tree = tree[int(key)] if isinstance(tree, tuple | list) else tree[key]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"the observation has no part {'/'.join(keys)!r}") from None
    return tree


def numbers_in(info: Mapping[str, Any], paths: Sequence[str]) -> dict[str, float]:
    """The values of `info` at these paths. One that is missing, or no finite number, is left out."""
    found = {}
    for path in paths:
        with suppress(ValueError, TypeError):
            given = info[path] if path in info else look_up(info, path.split("/"))
            value = float(np.asarray(given).item())
            if math.isfinite(value):
                found[path] = value
    return found
