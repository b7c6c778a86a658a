"""Converts a native simulator's batches, which are NumPy, torch or JAX arrays, as convert.py does a single value."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from apex.core.actions import nested
from apex.core.arrays import Array
from apex.core.spaces import MASK, ArraySpec, EnvironmentSpec
from apex.envs.convert import cast_observation, checked_mask, look_up, name_of


def to_numpy(values: Any) -> Array:
    """Bring an array of any library and device here. The result may share its memory."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
    return np.asarray(values)


def first_part(observation: Any) -> Any:
    """Return the first array of an observation, which may be nested in dicts and tuples."""
    while isinstance(observation, Mapping | tuple):
        observation = next(iter(observation.values() if isinstance(observation, Mapping) else observation))
    return observation


def converter_to(example: Any) -> Callable[[Array], Any]:
    """Return a function that moves a NumPy array into the library, and onto the device, of an observation."""
    example = first_part(example)
    if hasattr(example, "detach"):
        torch, place = sys.modules["torch"], example.device
        return lambda values: torch.from_numpy(values).to(place)
    if hasattr(example, "__array_namespace__") and not isinstance(example, np.ndarray):
        namespace, device = example.__array_namespace__(), example.device
        return lambda values: namespace.asarray(values, device=device)
    return np.asarray


def env_actions(spaces: EnvironmentSpec, actions: Array, convert: Callable[[Array], Any]) -> Any:
    """Convert a policy's actions to what the simulator's `step` takes. They are a copy, which it may change."""
    if spaces.bounds:
        actions = actions.astype(spaces.bounds.dtype).clip(*spaces.bounds.limits)
    if not spaces.action_parts:
        return convert(actions if spaces.bounds else actions + spaces.first_action)
    borders = np.cumsum([part.size for part in spaces.action_parts])
    values = []
    for part, piece in zip(spaces.action_parts, np.split(actions, borders[:-1], axis=1), strict=True):
        values.append(convert((piece + (part.starts or 0)).astype(part.dtype).reshape(-1, *part.shape)))
    return nested(spaces.action_parts, values)


def column(values: Any, count: int, what: str) -> Array:
    """Check that there is one value for each environment."""
    array = to_numpy(values)
    if array.size != count:
        raise ValueError(f"{what} has shape {array.shape}, but there are {count:,} environments")
    return array.reshape(count)


def rows_of(batch: Any, rows: Array | int) -> Any:
    """Pick rows out of a batch, which may be nested in dicts and tuples."""
    if isinstance(batch, Mapping):
        return {key: rows_of(inner, rows) for key, inner in batch.items()}
    if isinstance(batch, tuple):
        return tuple(rows_of(inner, rows) for inner in batch)
    return to_numpy(batch)[rows]


def stacked(values: list[Any]) -> Any:
    """Make a batch of single values, which may be nested in dicts and tuples."""
    if isinstance(values[0], Mapping):
        return {key: stacked([value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(stacked(list(inner)) for inner in zip(*values, strict=True))
    return np.array([to_numpy(value) for value in values])


def has_entry(info: Mapping[str, Any], key: str, count: int) -> Array:
    """Tell which environments have given this key of `info`. Gymnasium notes that under the key with an underscore."""
    if info.get(key) is None:
        return np.zeros(count, bool)
    return column(info[f"_{key}"], count, f"info['_{key}']") != 0 if f"_{key}" in info else np.ones(count, bool)


def numbers_at(info: Mapping[str, Any], path: str, count: int) -> Array:
    """Return each environment's value at a path of `info`, or NaN if it has no finite number there."""
    *parents, key = [path] if path in info else path.split("/")
    try:
        holder = look_up(info, parents)
        numbers = column(holder[key], count, path).astype(float)
    except (ValueError, TypeError, LookupError):
        return np.full(count, np.nan)
    return np.where(has_entry(holder, key, count) & np.isfinite(numbers), numbers, np.nan)


def observe_batch(
    spaces: EnvironmentSpec, raw: Any, info: Mapping[str, Any], previous: Array, *, begins: Array, is_last: Array
) -> Array:
    """Convert observations to what an agent sees, or raise `ValueError`. The result shares no memory with `raw`.

    Frames are stacked on the `previous` observations, except in the rows where an episode `begins`. An episode's last
    observation needs no legal action.
    """
    observations = spaces.empty(len(previous))
    for path, part in spaces.inputs.items():
        frames = _frames(part, look_up(raw, spaces.keys[path]), len(previous))
        values = part.of(observations)
        if part.stacked:
            values[:, :-1] = part.of(previous)[:, 1:]
            values[begins] = frames[begins, None]
            values[:, -1] = frames
        else:
            values[:] = frames
    if spaces.mask:
        observations[MASK] = _masks(spaces, info if spaces.mask == "info" else raw, is_last)
    return observations


def _frames(part: ArraySpec, raw: Any, count: int) -> Array:
    given = to_numpy(raw)
    if given.shape != (count, *part.frame_shape):
        raise ValueError(f"{name_of(part)} has shape {given.shape}, not {(count, *part.frame_shape)}")
    frames = cast_observation(part, given)
    if part.classes:
        firsts, counts = np.transpose(part.classes)
        offsets = frames.reshape(count, -1) - firsts
        if (is_outside := ((offsets < 0) | (offsets >= counts)).any(1)).any():
            raise ValueError(f"{name_of(part)} is {frames[is_outside][0]}, which is outside its space")
    return frames


def _masks(spaces: EnvironmentSpec, holder: Mapping[str, Any], is_last: Array) -> Array:
    """Check masks. Only those that are not plainly right are looked at one by one."""
    count = len(is_last)
    is_given = has_entry(holder, MASK, count)
    raw = holder.get(MASK)
    masks = np.zeros((count, spaces.actions), bool)
    is_right = np.zeros(count, bool)
    if getattr(raw, "shape", None) == masks.shape:
        raw = to_numpy(raw)
        masks = raw != 0
        has_choice = np.logical_or.reduceat(masks, spaces.branches.offsets, axis=1)
        is_right = is_given & (raw == masks).all(1) & has_choice.all(1)
    for row in np.flatnonzero(~is_right).tolist():
        masks[row] = checked_mask(spaces, rows_of(raw, row) if is_given[row] else None, is_last[row])
    return masks
