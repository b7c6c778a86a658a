"""From Gymnasium's action spaces to apex's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from apex.core.actions import ActionPart
from apex.core.spaces import Bounds, EnvironmentSpec
from apex.errors import UsageError

MAX_CHOICES = 100_000
"""For the number of branches times the values of the largest."""
_UNBOUNDED = 1e18  # Some environments write the largest float for infinity.

Keys = tuple[str | int, ...]


def describe_actions(name: str, space: Space[Any]) -> EnvironmentSpec:
    if isinstance(space, spaces.Discrete):
        return EnvironmentSpec((), "", int(space.n), first_action=int(space.start))
    leaves = dict(_leaves(name, space, ()))
    boxes = {keys: leaf for keys, leaf in leaves.items() if is_continuous(leaf)}
    if boxes and len(boxes) < len(leaves):
        raise UsageError(
            f"{name} has both discrete and continuous actions, {space}, and an agent takes one kind. To make them all "
            """discrete, add --set 'env.wrappers=[{name = "DiscretizeBoxes", bins = 11}]'"""
        )
    return _continuous(name, boxes) if boxes else _discrete(name, leaves)


def is_continuous(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and space.low.dtype.kind == "f"


def may_be_masked(space: Space[Any]) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(may_be_masked, space.values() if isinstance(space, spaces.Dict) else space))
    return not is_continuous(space)


def _leaves(name: str, space: Space[Any], keys: Keys) -> Iterator[tuple[Keys, Any]]:
    if isinstance(space, spaces.Dict) and space.spaces and all(isinstance(key, str) for key in space.spaces):
        for key, inner in space.spaces.items():
            yield from _leaves(name, inner, (*keys, key))
    elif isinstance(space, spaces.Tuple) and space.spaces:
        for index, inner in enumerate(space.spaces):
            yield from _leaves(name, inner, (*keys, index))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary | spaces.Box) and (
        0 not in (space.shape or ())
    ):
        yield keys, space
    else:
        raise UsageError(
            f"{name} has an unsupported action space, {space}: apex takes Discrete, MultiDiscrete, MultiBinary and "
            "Box, and Tuples of them and Dicts with strings as keys. None may be empty"
        )


def _continuous(name: str, boxes: dict[Keys, spaces.Box]) -> EnvironmentSpec:
    for box in boxes.values():
        if not (np.abs(np.array([box.low, box.high], float)) < _UNBOUNDED).all():
            raise UsageError(
                f"{name} has unbounded actions, {box}, and a policy is scaled to the bounds: give the Box the range "
                "that is of use, in the environment or in a wrapper"
            )
    low, high = (np.concatenate([getattr(box, side).ravel() for box in boxes.values()]) for side in ("low", "high"))
    bounds = Bounds(boxes[()].shape if () in boxes else low.shape, low.dtype.name, (*low.tolist(),), (*high.tolist(),))
    parts = tuple(ActionPart(keys, box.shape, box.low.dtype.name) for keys, box in boxes.items() if keys)
    return EnvironmentSpec((), "", len(low), bounds=bounds, action_parts=parts)


def _discrete(name: str, leaves: dict[Keys, Any]) -> EnvironmentSpec:
    parts, choices = [], list[int]()
    for keys, space in leaves.items():
        starts, counts = _ranges(space)
        choices += counts
        parts.append(ActionPart(keys, space.shape, space.dtype.name, starts, isinstance(space, spaces.MultiBinary)))
    if len(choices) * max(choices) > MAX_CHOICES:
        raise UsageError(
            f"{name} has {len(choices):,} discrete actions at once, of up to {max(choices):,} values. The product of "
            f"the two may be at most {MAX_CHOICES:,}: make a wide range a Box of floats, or split it into digits"
        )
    return EnvironmentSpec((), "", sum(choices), choices=tuple(choices), action_parts=tuple(parts))


def _ranges(space: Any) -> tuple[tuple[int, ...], list[int]]:
    """The first value of each element, and how many it has."""
    if isinstance(space, spaces.Box):
        low, high = ([int(bound) for bound in side.flat] for side in (space.low, space.high))
        return tuple(low), [last - first + 1 for first, last in zip(low, high, strict=True)]
    if isinstance(space, spaces.MultiBinary):
        return (0,) * (size := int(np.prod(space.shape))), [2] * size
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return tuple(np.ravel(space.start).tolist()), np.ravel(counts).tolist()
