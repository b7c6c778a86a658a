"""From Gymnasium's spaces to apex's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache
from typing import Any
from urllib.parse import quote

import numpy as np
from gymnasium import Space, spaces

from apex.core.actions import ActionPart, flatten_mask
from apex.core.arrays import Array
from apex.core.spaces import MASK, UNMASKED, ArraySpec, Bounds, EnvironmentSpec, ObservationBox
from apex.core.steps import check_reward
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


_MAX_CLASSES = 100_000


def describe(
    name: str, observations: Space[Any], actions: Space[Any], *, frame_stack: int, masks: bool, info: dict[str, Any]
) -> EnvironmentSpec:
    """`info` is that of a reset. A mask in the observation goes before one in there."""
    described = _describe(name, observations, actions, frame_stack=frame_stack, masks=masks, info=info)
    return replace(described, boxes=tuple(_boxes(described, observations)))


def _boxes(described: EnvironmentSpec, observations: Space[Any]) -> Iterator[ObservationBox]:
    for path, part in described.inputs.items():
        space: Any = observations
        for key in described.keys[path]:
            space = space[int(key)] if isinstance(space, spaces.Tuple) else space[key]
        if isinstance(space, spaces.Box) and (space.bounded_below.any() or space.bounded_above.any()):
            yield ObservationBox.of(part.name, space.low, space.high)


def _describe(
    name: str, observations: Space[Any], actions: Space[Any], *, frame_stack: int, masks: bool, info: dict[str, Any]
) -> EnvironmentSpec:
    described, parts = describe_actions(name, actions), list(_parts(name, observations, "", ()))
    described = replace(described, left_out=tuple(part.name for part in parts if 0 in part.shape))
    parts = [part for part in parts if 0 not in part.shape]
    count, masks = described.actions, masks and not described.bounds
    # With several branches, a mask may have parts itself. Its size is then checked when it is read.
    mask = [p for p in parts if masks and (p.name.partition("/")[0] if described.choices else p.name) == MASK]
    if mask and not described.choices and mask[0].shape != (count,):
        raise UsageError(f"{name} has {count} actions, but an {MASK} of shape {mask[0].shape}")
    parts = [part for part in parts if part not in mask]
    if not parts:
        raise UsageError(f"{name} has nothing to observe in {observations}: a network takes numbers")
    if frame_stack > 1:
        chosen = [part for part in parts if part.is_image] or [part for part in parts if not part.classes]
        if not chosen:
            raise UsageError(f"env.frame_stack has no Box to stack in {observations}")
        parts = [replace(p, shape=(frame_stack, *p.shape), stacked=True) if p in chosen else p for p in parts]
    if mask:
        return replace(described, parts=(*parts, ArraySpec(MASK, (count,), "bool")), mask="observation")
    if masks and MASK in info:
        parts = [replace(part, name=f"{UNMASKED}/{part.name}".rstrip("/")) for part in parts]
        return replace(described, parts=(*parts, ArraySpec(MASK, (count,), "bool")), mask="info")
    if (only := parts[0]).name:
        return replace(described, parts=tuple(parts))
    return replace(described, shape=only.shape, dtype=only.dtype, stacked=only.stacked, classes=only.classes)


def _parts(name: str, space: Space[Any], path: str, keys: tuple[str, ...]) -> Iterator[ArraySpec]:
    """Text counts as an empty part."""
    own_keys = () if keys == tuple(path.split("/")) else keys
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.spaces if isinstance(space, spaces.Dict) else {str(at): each for at, each in enumerate(space)}
        for key, word in _path_words(name, list(inner)).items():
            yield from _parts(name, inner[key], f"{path}/{word}".lstrip("/"), (*keys, key))
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        yield ArraySpec(path, space.shape, np.dtype(space.dtype).name, keys=own_keys)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        if sum(counts) > _MAX_CLASSES:
            raise UsageError(
                f"{name} observes {space}, whose {sum(counts):,} values are above the limit of {_MAX_CLASSES:,}"
            )
        classes = tuple(zip(np.ravel(space.start).tolist(), counts, strict=True))
        yield ArraySpec(path, space.shape or (), "int64", classes=classes, keys=own_keys)
    elif space.dtype is not None and space.dtype.kind in "US":  # Text, or such a space as MiniGrid's mission.
        yield ArraySpec(path, (0,), "")
    else:
        remedy = f". The wrapper FilterObservation can leave {keys[0]!r} out" if keys else ""
        raise UsageError(
            f"{name} has an unsupported observation space, {space}: apex takes Box, Discrete, MultiDiscrete and "
            f"MultiBinary, and Dicts and Tuples of them{remedy}"
        )


def _path_words(name: str, keys: list[Any]) -> dict[str, str]:
    """What stands for each key in a path: the key, or if that is empty or holds a '/' or a NUL, an escaped form."""
    words = {}
    for key in keys:
        if not isinstance(key, str):
            raise UsageError(f"{name} has the observation key {key!r}: keys must be strings")
        words[key] = word = "".join(quote(char, safe="") if char in "/\0" else char for char in key) or "%"
        while word != key and (word in keys or list(words.values()).count(word) > 1):
            words[key] = word = f"{word}_"
    return words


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


class DiscreteAction(int):
    """An int, with the attributes of the NumPy integer that `Discrete.sample` gives, such as `item` and `shape`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.int64(self), name)

    def __copy__(self) -> "DiscreteAction":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)  # It may be sent to a process that has no apex.


class ListOrTuple(list[Any]):
    """An array of the settings. TOML has no tuples, and many environments want one, such as for a shape."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` goes by this as well as by the real type."""
        return tuple

    def __add__(self, other: Any) -> Any:
        if isinstance(other, list):
            return ListOrTuple([*self, *other])
        return (*self, *other) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return (*other, *self) if type(other) is tuple else NotImplemented

    def __eq__(self, other: object) -> Any:
        return list(self) == list(other) if isinstance(other, list | tuple) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return list(self) != list(other) if isinstance(other, list | tuple) else NotImplemented

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "ListOrTuple":
        return ListOrTuple(deepcopy(list(self), memo))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)
