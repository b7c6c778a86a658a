"""From what an environment returns to what an agent sees. Acting, importing and a loaded policy all go through it."""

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
    """Raises `ValueError` for what does not fit. The result may share its memory with `raw`.

    `previous` is None at an episode's start. An episode's last observation needs no legal action.
    """
    if not spaces.parts:
        return _value(spaces, spaces.leaves[0], raw, previous)
    observation = spaces.empty()
    for path, part in spaces.inputs.items():
        observation[part.name] = _value(
            spaces, part, look_up(raw, spaces.keys[path]), None if previous is None else part.of(previous)
        )
    if spaces.mask:
        observation[MASK] = _mask(spaces, (info if spaces.mask == "info" else raw).get(MASK), is_last)
    return observation


def reward_of(raw: Any) -> float:
    """Environments give numbers, arrays of one element, and tensors."""
    return check_reward(float(raw if isinstance(raw, float) else np.asarray(raw).item()))


def executed_action(spaces: EnvironmentSpec, info: Mapping[str, Any], observation: Array) -> Array | None:
    """As agents number it, if `info` says that another action was taken at `observation` than the one given."""
    if (action := info.get(INTERVENTION)) is None:
        return None
    try:
        if isinstance(action, bool | np.bool_):
            raise TypeError(f"it must be the action that was executed, or None, and not {action}")
        if spaces.bounds:  # As an environment would clip it.
            action = spaces.for_env(spaces.flattened(action))
        return spaces.from_env(action, observation)
    except (ValueError, TypeError) as error:
        raise ValueError(f"info[{INTERVENTION!r}] does not fit: {error}") from None


def look_up(tree: Any, keys: Sequence[str]) -> Any:
    try:
        for key in keys:
            tree = tree[int(key)] if isinstance(tree, tuple | list) else tree[key]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"the observation has no part {'/'.join(keys)!r}") from None
    return tree


def numbers_in(info: Mapping[str, Any], paths: Sequence[str]) -> dict[str, float]:
    """What is missing, or no finite number, is left out."""
    found = {}
    for path in paths:
        with suppress(ValueError, TypeError):
            given = info[path] if path in info else look_up(info, path.split("/"))
            if math.isfinite(value := float(np.asarray(given).item())):
                found[path] = value
    return found


def _value(spaces: EnvironmentSpec, part: ArraySpec, raw: Any, previous: Array | None) -> Array:
    given, is_atari = np.asarray(raw), spaces.frames_per_step > 1
    what = f"the observation's {part.name!r}" if part.name else "the observation"
    if is_atari and given.shape[:2] == _ATARI_SCREEN:
        given = _atari_frame(given, part.frame_shape)
    if given.shape != part.frame_shape and not (is_atari and given.shape == part.shape):
        raise ValueError(f"{what} has shape {given.shape}, not {part.frame_shape}")
    if given.dtype.kind == "f" and not np.isfinite(given).all():
        remedy = "" if np.isnan(given).any() else ": the wrapper ClipObservation in env.wrappers caps such readings"
        raise NotFiniteError(f"{what} holds a NaN or an infinity{remedy}")
    value = given.astype(part.dtype, copy=False)
    # Floats may round. Any other change, as from 0.5 to a uint8, would silently lose the observation.
    if value is not given and not (np.isfinite(value) if value.dtype.kind == "f" else value == given).all():
        raise ValueError(f"{what} has {given.dtype} values that its space's {part.dtype} cannot hold")
    if part.classes and not all(0 <= v - first < n for v, (first, n) in zip(value.flat, part.classes, strict=True)):
        raise ValueError(f"{what} is {value}, which is outside its space")
    if value.shape == part.shape:
        return value
    if previous is None:  # ALE begins its stacks with black.
        previous = np.zeros(part.shape, part.dtype) if is_atari else np.broadcast_to(value, part.shape)
    return np.concatenate([previous[1:], value[None]])


def _mask(spaces: EnvironmentSpec, raw: Any, is_last: bool) -> Array:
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
    if not np.array_equal(raw, mask := np.asarray(raw, bool)):
        raise ValueError(f"{what} must hold 1 for a legal action, and 0 for any other")
    is_stuck = ~np.logical_or.reduceat(mask, spaces.branches.offsets)
    if is_stuck.any() and not is_last:
        raise ValueError(f"{what} allows no action" + f" in branch {is_stuck.argmax()}" * bool(spaces.choices))
    return mask | is_stuck[spaces.branches.owners] if is_last else mask


def _atari_frame(screen: Array, shape: tuple[int, ...]) -> Array:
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
