"""From Gymnasium's spaces to apex's."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import numpy as np
from gymnasium import Space, spaces

from apex.errors import UsageError
from apex.experience.spaces import MASK, UNMASKED, Bounds, Part, Spaces

_MAX_CLASSES = 100_000
_UNBOUNDED = 1e18  # Some environments write the largest float for infinity.


def describe(
    name: str, observations: Space[Any], actions: Space[Any], *, frame_stack: int, masks: bool, info: dict[str, Any]
) -> Spaces:
    """`info` is that of a reset. A mask in the observation goes before one in there."""
    described, parts = _actions(name, actions), list(_parts(name, observations, "", ()))
    described = replace(described, left_out=tuple(part.name for part in parts if 0 in part.shape))
    parts = [part for part in parts if 0 not in part.shape]
    count, masks = described.actions, masks and not described.bounds
    mask = next((part for part in parts if masks and part.name == MASK), None)
    if mask and mask.shape != (count,):
        raise UsageError(f"{name} has {count} actions, but an {MASK} of shape {mask.shape}")
    parts = [part for part in parts if part is not mask]
    if not parts:
        raise UsageError(f"{name} has nothing to observe in {observations}: a network takes numbers")
    if frame_stack > 1:
        chosen = [part for part in parts if part.is_image] or [part for part in parts if not part.classes]
        if not chosen:
            raise UsageError(f"env.frame_stack has no Box to stack in {observations}")
        parts = [replace(p, shape=(frame_stack, *p.shape), stacked=True) if p in chosen else p for p in parts]
    if mask:
        return replace(described, parts=(*parts, Part(MASK, (count,), "bool")), mask="observation")
    if masks and MASK in info:
        parts = [replace(part, name=f"{UNMASKED}/{part.name}".rstrip("/")) for part in parts]
        return replace(described, parts=(*parts, Part(MASK, (count,), "bool")), mask="info")
    if (only := parts[0]).name:
        return replace(described, parts=tuple(parts))
    return replace(described, shape=only.shape, dtype=only.dtype, stacked=only.stacked, classes=only.classes)


def _actions(name: str, space: Space[Any]) -> Spaces:
    if isinstance(space, spaces.Discrete):
        return Spaces((), "", int(space.n), first_action=int(space.start))
    if not isinstance(space, spaces.Box) or space.low.dtype.kind != "f" or not space.low.size:
        raise UsageError(f"{name} has an unsupported action space, {space}: apex takes Discrete, or a Box of floats")
    low, high = (tuple(side.ravel().tolist()) for side in (space.low, space.high))
    if not all(abs(bound) < _UNBOUNDED for bound in low + high):
        raise UsageError(
            f"{name} has unbounded actions, {space}, and a policy is scaled to the bounds: give the Box the range "
            "that is of use, in the environment or in a wrapper"
        )
    return Spaces((), "", len(low), bounds=Bounds(space.shape, space.low.dtype.name, low, high))


def _parts(name: str, space: Space[Any], path: str, keys: tuple[str, ...]) -> Iterator[Part]:
    """Text counts as an empty part."""
    own_keys = () if keys == tuple(path.split("/")) else keys
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.spaces if isinstance(space, spaces.Dict) else {str(at): each for at, each in enumerate(space)}
        for key, word in _path_words(name, list(inner)).items():
            yield from _parts(name, inner[key], f"{path}/{word}".lstrip("/"), (*keys, key))
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        yield Part(path, space.shape, np.dtype(space.dtype).name, keys=own_keys)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        if sum(counts) > _MAX_CLASSES:
            raise UsageError(
                f"{name} observes {space}, whose {sum(counts):,} values are above the limit of {_MAX_CLASSES:,}"
            )
        classes = tuple(zip(np.ravel(space.start).tolist(), counts, strict=True))
        yield Part(path, space.shape or (), "int64", classes=classes, keys=own_keys)
    elif space.dtype is not None and space.dtype.kind in "US":  # Text, or such a space as MiniGrid's mission.
        yield Part(path, (0,), "")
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
