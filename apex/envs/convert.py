"""Converts between an environment's own terms and apex's: first its spaces, and then what each step returns.

Acting, importing and a loaded policy all go through here, so they see an observation alike.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache
from typing import Any
from urllib.parse import quote

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from apex.core.actions import ActionPart, Keys, flatten_mask
from apex.core.arrays import Array
from apex.core.spaces import MASK, UNMASKED, ArraySpec, Bounds, EnvironmentSpec, ObservationBox
from apex.core.steps import check_reward
from apex.errors import UsageError

INTERVENTION = "intervene_action"
"""The key of `info` that HIL-SERL (Luo et al., 2024) uses."""
MAX_CHOICES = 100_000
"""For the number of branches times the values of the largest."""

NO_MIXED_MASKS = (
    "which apex cannot obey in an action that is part continuous: "
    "set env.action_masks=false if the environment takes any action"
)

_MAX_CLASSES = 100_000
_UNBOUNDED = 1e18  # Some environments write the largest float for infinity.
_ATARI_SCREEN = (210, 160)
_LUMINANCE = (0.2989, 0.5870, 0.1140)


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
