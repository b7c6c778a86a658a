"""From Gymnasium's spaces to apex's."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import numpy as np
from gymnasium import Space, spaces

from apex.core.boxes import ObservationBox
from apex.core.spaces import MASK, UNMASKED, ArraySpec, EnvironmentSpec
from apex.envs.action_spaces import describe_actions
from apex.errors import UsageError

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
