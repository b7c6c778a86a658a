"""Actions that have several parts. Agents see them flat: as one Box, or as one choice in each of several branches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import numpy as np

from apex.core.arrays import Array

Keys = tuple[str | int, ...]


@dataclass(frozen=True)
class ActionPart:
    """One array of the environment's own action."""

    keys: Keys
    """The way to it: a string for each Dict, and a number for each Tuple."""
    shape: tuple[int, ...]
    dtype: str
    starts: tuple[int, ...] = ()
    """The first value of each element, unless they are floats."""
    is_binary: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        """Its name in files of recorded steps, and among the outputs of an ONNX file."""
        words = ("".join(quote(char, safe="") if char in "%/\0" else char for char in str(key)) for key in self.keys)
        return "/".join(["action", *words])

    def of(self, action: Any) -> Any:
        """Pick this part out of the environment's own action."""
        try:
            for key in self.keys:
                action = action[key]
        except (LookupError, TypeError):
            raise ValueError(f"there is nothing for {self.name}") from None
        return action


def nested(parts: Sequence[ActionPart], values: Sequence[Any], depth: int = 0) -> Any:
    """Put a value for each part into the dicts and tuples that the environment takes."""
    if len(parts[0].keys) == depth:
        return values[0]
    members: dict[str | int, list[int]] = {}
    for index, part in enumerate(parts):
        members.setdefault(part.keys[depth], []).append(index)
    inner = {
        key: nested([parts[index] for index in indices], [values[index] for index in indices], depth + 1)
        for key, indices in members.items()
    }
    return inner if isinstance(parts[0].keys[depth], str) else tuple(inner.values())


def unflatten(parts: Sequence[ActionPart], flat: Array) -> Any:
    """Turn an action as agents number it into the environment's own."""
    values = []
    for part in parts:
        piece, flat = flat[: part.size], flat[part.size :]
        if part.starts:
            piece = piece + part.starts
        values.append(piece.astype(part.dtype).reshape(part.shape)[()])  # `[()]` makes a scalar of an empty shape.
    return nested(parts, values)


def flatten(parts: Sequence[ActionPart], action: Any) -> Array:
    """The inverse of `unflatten`. It checks the sizes, and not the values."""
    pieces = []
    for part in parts:
        given = part.of(action)
        piece = np.ravel(given)
        if piece.size != part.size:
            raise ValueError(f"the {part.name} has shape {np.shape(given)}, not {part.shape}")
        pieces.append(piece - part.starts if part.starts else piece)
    return np.concatenate(pieces)


def flatten_mask(parts: Sequence[ActionPart], mask: Any, size: int) -> Array:
    """Turn a mask into one number for each choice. It may be flat already, or nested as `Space.sample` takes it."""
    if isinstance(mask, np.ndarray | list | tuple) and len(mask) == size and all(map(np.isscalar, mask)):
        return np.asarray(mask)
    pieces = []
    for part in parts:
        piece = _numbers(part.of(mask))
        if part.is_binary and len(piece) == part.size:  # 0 and 1 fix the element, and 2 leaves it free.
            piece = np.stack([np.isin(piece, (0, 2)), np.isin(piece, (1, 2))], 1).ravel()
        pieces.append(piece)
    return np.concatenate(pieces)


def _numbers(mask: Any) -> Array:
    if isinstance(mask, dict):
        raise ValueError("it is nested otherwise than the actions")
    if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        return np.concatenate([_numbers(inner) for inner in mask])
    return np.ravel(mask)


class Branches:
    """Where each branch's choices lie in a mask, and among a network's outputs: side by side, as columns."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.counts = np.array(counts)
        self.offsets: Array = np.cumsum(counts) - counts
        self.owners = np.repeat(np.arange(len(counts)), counts)
        """The branch of each column."""
        self.table: Array = self.offsets[:, None] + np.minimum(np.arange(max(counts)), self.counts[:, None] - 1)
        """The columns of each branch. A short row repeats its last, which an argmax never takes twice."""

    def best(self, scores: Array) -> Array:
        """The best choice in each branch: from scores of shape [batch, columns] to [batch, branches]."""
        choices: Array = scores[:, self.table].argmax(axis=2)
        return choices
