"""From Gymnasium's spaces to apex's."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from apex.experience.spaces import MASK, UNMASKED, Part, Spaces
from apex.store.errors import UsageError

_MAX_CLASSES = 100_000


def describe(
    name: str, observations: Space[Any], actions: Space[Any], *, frame_stack: int, masks: bool, info: dict[str, Any]
) -> Spaces:
    """`info` is that of a reset. A mask in the observation goes before one in there."""
    if not isinstance(actions, spaces.Discrete):
        raise UsageError(f"{name} has an unsupported action space, {actions}: apex takes Discrete actions")
    parts, count = list(_parts(name, observations, "")), int(actions.n)
    mask = next((part for part in parts if masks and part.name == MASK), None)
    if mask and mask.shape != (count,):
        raise UsageError(f"{name} has {count} actions, but an {MASK} of shape {mask.shape}")
    parts = [part for part in parts if part is not mask]
    if not parts:
        raise UsageError(f"{name} has nothing to observe in {observations}")
    if frame_stack > 1:
        chosen = [part for part in parts if part.is_image] or [part for part in parts if not part.classes]
        if not chosen:
            raise UsageError(f"env.frame_stack has no Box to stack in {observations}")
        parts = [replace(p, shape=(frame_stack, *p.shape), stacked=True) if p in chosen else p for p in parts]
    described = Spaces((), "", count, first_action=int(actions.start))
    if mask:
        return replace(described, parts=(*parts, Part(MASK, (count,), "bool")), mask="observation")
    if masks and MASK in info:
        parts = [replace(part, name=f"{UNMASKED}/{part.name}".rstrip("/")) for part in parts]
        return replace(described, parts=(*parts, Part(MASK, (count,), "bool")), mask="info")
    if (only := parts[0]).name:
        return replace(described, parts=tuple(parts))
    return replace(described, shape=only.shape, dtype=only.dtype, stacked=only.stacked, classes=only.classes)


def _parts(name: str, space: Space[Any], path: str) -> Iterator[Part]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            if isinstance(space, spaces.Dict) and (not isinstance(key, str) or not key or "/" in key):
                raise UsageError(f"{name} has the observation key {key!r}: keys must be strings without '/'")
            yield from _parts(name, inner, f"{path}/{key}".lstrip("/"))
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        yield Part(path, space.shape, np.dtype(space.dtype).name)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        if sum(counts) > _MAX_CLASSES:
            raise UsageError(
                f"{name} observes {space}, whose {sum(counts):,} values are above the limit of {_MAX_CLASSES:,}"
            )
        yield Part(
            path, space.shape or (), "int64", classes=tuple(zip(np.ravel(space.start).tolist(), counts, strict=True))
        )
    else:
        raise UsageError(
            f"{name} has an unsupported observation space, {space}: apex takes Box, Discrete, MultiDiscrete and "
            "MultiBinary, and Dicts and Tuples of them"
        )
