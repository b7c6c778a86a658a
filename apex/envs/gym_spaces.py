"""Converts Gymnasium's spaces into the `EnvironmentSpec` that the rest of apex works with."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from apex.core.actions import ActionPart, Keys
from apex.core.spaces import MASK, UNMASKED, ArraySpec, Bounds, EnvironmentSpec, ObservationBox
from apex.errors import UsageError

MAX_CHOICES = 100_000
"""For the number of branches times the values of the largest."""

NO_MIXED_MASKS = (
    "which apex cannot obey in an action that is part continuous: "
    "set env.action_masks=false if the environment takes any action"
)

_MAX_CLASSES = 100_000
_UNBOUNDED = 1e18  # Some environments write the largest float for infinity.


def describe(
    name: str, observations: Space[Any], actions: Space[Any], *, frame_stack: int, masks: bool, info: dict[str, Any]
) -> EnvironmentSpec:
    """Convert Gymnasium's spaces. `info` is that of a reset. A mask in the observation goes before one in there."""
    spec = describe_actions(name, actions)
    leaves = dict(_observation_leaves(name, observations, "", ()))
    left_out = tuple(part.name for part in leaves if 0 in part.shape)
    parts = [part for part in leaves if 0 not in part.shape]

    if masks and spec.mixed_choices and (MASK in info or any(part.name.split("/")[0] == MASK for part in parts)):
        raise UsageError(f"{name} gives an {MASK}, {NO_MIXED_MASKS}")
    may_mask = masks and not spec.bounds
    mask_parts = _mask_parts(name, spec, parts) if may_mask else []
    parts = [part for part in parts if part not in mask_parts]
    if not parts:
        raise UsageError(f"{name} has nothing to observe in {observations}: a network takes numbers")
    if frame_stack > 1:
        parts = _stacked(parts, frame_stack, observations)

    mask = ArraySpec(MASK, (spec.actions,), "bool")
    if mask_parts:
        spec = replace(spec, parts=(*parts, mask), mask="observation")
    elif may_mask and MASK in info:
        parts = [replace(part, name=f"{UNMASKED}/{part.name}".rstrip("/")) for part in parts]
        spec = replace(spec, parts=(*parts, mask), mask="info")
    elif parts[0].name:
        spec = replace(spec, parts=tuple(parts))
    else:
        (whole,) = parts
        spec = replace(spec, shape=whole.shape, dtype=whole.dtype, stacked=whole.stacked, classes=whole.classes)

    bounded = {part.name: space for part, space in leaves.items() if _has_a_bound(space)}
    boxes = [ObservationBox.of(part.name, bounded[path]) for path, part in spec.inputs.items() if path in bounded]
    return replace(spec, left_out=left_out, boxes=tuple(boxes))


def _observation_leaves(
    name: str, space: Space[Any], path: str, keys: tuple[str, ...]
) -> Iterator[tuple[ArraySpec, Any]]:
    """Yield each array of an observation, with its space. Text counts as an empty array."""
    own_keys = () if keys == tuple(path.split("/")) else keys
    if isinstance(space, Dict | Tuple):
        inner = space.spaces if isinstance(space, Dict) else {str(index): each for index, each in enumerate(space)}
        for key, word in _path_words(name, list(inner)).items():
            yield from _observation_leaves(name, inner[key], f"{path}/{word}".lstrip("/"), (*keys, key))
    elif isinstance(space, Box | MultiBinary):
        yield ArraySpec(path, space.shape, np.dtype(space.dtype).name, keys=own_keys), space
    elif isinstance(space, Discrete | MultiDiscrete):
        starts, counts = _ranges(space)
        if sum(counts) > _MAX_CLASSES:
            raise UsageError(
                f"{name} observes {space}, whose {sum(counts):,} values are above the limit of {_MAX_CLASSES:,}"
            )
        classes = tuple(zip(starts, counts, strict=True))
        yield ArraySpec(path, space.shape or (), "int64", classes=classes, keys=own_keys), space
    elif space.dtype is not None and space.dtype.kind in "US":  # Text, or such a space as MiniGrid's mission.
        yield ArraySpec(path, (0,), ""), space
    else:
        remedy = f". The wrapper FilterObservation can leave {keys[0]!r} out" if keys else ""
        raise UsageError(
            f"{name} has an unsupported observation space, {space}: apex takes Box, Discrete, MultiDiscrete and "
            f"MultiBinary, and Dicts and Tuples of them{remedy}"
        )


def _path_words(name: str, keys: list[Any]) -> dict[str, str]:
    """What stands for each key in a path: the key, or if that is empty or holds a '/' or a NUL, an escaped form."""
    words: dict[str, str] = {}
    for key in keys:
        if not isinstance(key, str):
            raise UsageError(f"{name} has the observation key {key!r}: keys must be strings")
        word = "".join(quote(char, safe="") if char in "/\0" else char for char in key) or "%"
        while word != key and (word in keys or word in words.values()):
            word += "_"
        words[key] = word
    return words


def _mask_parts(name: str, spec: EnvironmentSpec, parts: list[ArraySpec]) -> list[ArraySpec]:
    """Find the action mask among the parts of an observation."""
    if spec.choices:  # With several branches, a mask may have parts itself. Its size is checked when it is read.
        return [part for part in parts if part.name.partition("/")[0] == MASK]
    found = [part for part in parts if part.name == MASK]
    if found and found[0].shape != (spec.actions,):
        raise UsageError(f"{name} has {spec.actions} actions, but an {MASK} of shape {found[0].shape}")
    return found


def _stacked(parts: list[ArraySpec], frames: int, observations: Space[Any]) -> list[ArraySpec]:
    """Stack the images, or if there are none, the other Boxes."""
    chosen = [part for part in parts if part.is_image] or [part for part in parts if not part.classes]
    if not chosen:
        raise UsageError(f"env.frame_stack has no Box to stack in {observations}")
    return [replace(part, shape=(frames, *part.shape), stacked=True) if part in chosen else part for part in parts]


def _has_a_bound(space: Space[Any]) -> bool:
    return isinstance(space, Box) and bool(space.bounded_below.any() or space.bounded_above.any())


def describe_actions(name: str, space: Space[Any]) -> EnvironmentSpec:
    """Convert an action space. The result has no observation yet."""
    if isinstance(space, Discrete):
        return EnvironmentSpec((), "", int(space.n), first_action=int(space.start))
    leaves = dict(_action_leaves(name, space, ()))
    if all(map(is_continuous, leaves.values())):
        return _continuous_actions(name, leaves)
    if any(map(is_continuous, leaves.values())):
        return _mixed_actions(name, leaves)
    return _discrete_actions(name, leaves)


def _action_leaves(name: str, space: Space[Any], keys: Keys) -> Iterator[tuple[Keys, Any]]:
    if isinstance(space, Dict) and space.spaces and all(isinstance(key, str) for key in space.spaces):
        for key, inner in space.spaces.items():
            yield from _action_leaves(name, inner, (*keys, key))
    elif isinstance(space, Tuple) and space.spaces:
        for index, inner in enumerate(space.spaces):
            yield from _action_leaves(name, inner, (*keys, index))
    elif isinstance(space, Discrete | MultiDiscrete | MultiBinary | Box) and 0 not in (space.shape or ()):
        yield keys, space
    else:
        raise UsageError(
            f"{name} has an unsupported action space, {space}: apex takes Discrete, MultiDiscrete, MultiBinary and "
            "Box, and Tuples of them and Dicts with strings as keys. None may be empty"
        )


def _continuous_actions(name: str, boxes: dict[Keys, Box]) -> EnvironmentSpec:
    for box in boxes.values():
        if not (np.abs(np.array([box.low, box.high], float)) < _UNBOUNDED).all():
            raise UsageError(
                f"{name} has unbounded actions, {box}, and a policy is scaled to the bounds: give the Box the range "
                "that is of use, in the environment or in a wrapper"
            )
    low = np.concatenate([box.low.ravel() for box in boxes.values()])
    high = np.concatenate([box.high.ravel() for box in boxes.values()])
    shape = boxes[()].shape if () in boxes else low.shape
    bounds = Bounds(shape, low.dtype.name, tuple(low.tolist()), tuple(high.tolist()))
    parts = tuple(ActionPart(keys, box.shape, box.low.dtype.name) for keys, box in boxes.items() if keys)
    return EnvironmentSpec((), "", len(low), bounds=bounds, action_parts=parts)


def _discrete_actions(name: str, leaves: dict[Keys, Any]) -> EnvironmentSpec:
    parts = []
    choices: list[int] = []
    for keys, space in leaves.items():
        starts, counts = _ranges(space)
        choices += counts
        parts.append(ActionPart(keys, space.shape, space.dtype.name, starts, isinstance(space, MultiBinary)))
    if len(choices) * max(choices) > MAX_CHOICES:
        raise UsageError(
            f"{name} has {len(choices):,} discrete actions at once, of up to {max(choices):,} values. The product of "
            f"the two may be at most {MAX_CHOICES:,}: make a wide range a Box of floats, or split it into digits"
        )
    return EnvironmentSpec((), "", sum(choices), choices=tuple(choices), action_parts=tuple(parts))


def _mixed_actions(name: str, leaves: dict[Keys, Any]) -> EnvironmentSpec:
    """One vector of floats, in which a discrete element is the number of its choice."""
    _discrete_actions(name, {keys: each for keys, each in leaves.items() if not is_continuous(each)})  # Their limit.
    parts: list[ActionPart] = []
    low: list[float] = []
    high: list[float] = []
    for keys, space in leaves.items():
        alone = (_continuous_actions if is_continuous(space) else _discrete_actions)(name, {keys: space})
        parts += alone.action_parts
        low += alone.bounds.low if alone.bounds else [0.0] * len(alone.choices)
        high += alone.bounds.high if alone.bounds else [count - 1.0 for count in alone.choices]
    bounds = Bounds((len(low),), "float64", tuple(low), tuple(high))
    return EnvironmentSpec((), "", len(low), bounds=bounds, action_parts=tuple(parts))


def _ranges(space: Any) -> tuple[tuple[int, ...], list[int]]:
    """The first value of each element of a space of integers, and how many values it has."""
    if isinstance(space, Box):
        starts = tuple(map(int, space.low.flat))
        return starts, [int(last) - first + 1 for first, last in zip(starts, space.high.flat, strict=True)]
    if isinstance(space, MultiBinary):
        size = math.prod(space.shape)
        return (0,) * size, [2] * size
    counts = space.n if isinstance(space, Discrete) else space.nvec
    return tuple(np.ravel(space.start).tolist()), np.ravel(counts).tolist()


def is_continuous(space: Space[Any]) -> bool:
    return isinstance(space, Box) and space.low.dtype.kind == "f"


def may_be_masked(space: Space[Any]) -> bool:
    """Whether all parts of an action space are discrete."""
    return not any(map(is_continuous, _innermost(space)))


def has_discrete_part(space: Space[Any]) -> bool:
    return not all(map(is_continuous, _innermost(space)))


def _innermost(space: Space[Any]) -> list[Space[Any]]:
    """The spaces within any Dicts and Tuples. Unlike `_action_leaves`, it refuses none."""
    if isinstance(space, Dict | Tuple):
        return [leaf for inner in (space.values() if isinstance(space, Dict) else space) for leaf in _innermost(inner)]
    return [space]


def map_floats(function: Callable[[Any, Box], Any], value: Any, space: Any) -> Any:
    """Replace each part of `value` whose space is a Box of floats by `function(part, box)`."""
    if isinstance(space, Dict):
        return {key: map_floats(function, inner, space.spaces.get(key)) for key, inner in value.items()}
    if isinstance(space, Tuple):
        return tuple(map_floats(function, inner, own) for inner, own in zip(value, space, strict=False))
    return function(value, space) if is_continuous(space) else value
