"""How the parts of observations are named in an item, and laid out in a block's pools."""

from itertools import pairwise, takewhile

import numpy as np

from apex.core.arrays import Array
from apex.core.spaces import ArraySpec


def field_name(role: str, part: ArraySpec) -> str:
    return f"{role}/{part.name}" if part.name else role


def pool_name(part: ArraySpec) -> str:
    return part.name or "frames"


def frames(part: ArraySpec, observations: list[Array]) -> Array:
    """Of a stack, the first observation's frames, and then the newest of each other."""
    values = [observation[part.name] for observation in observations] if part.name else observations
    return np.array([*values[0][:-1], *(value[-1] for value in values)] if part.stacked else values)


def needed_frames(part: ArraySpec, rows: Array, indices: Array) -> tuple[Array, Array]:
    """`frames` and indices into them, less the unused rows and the copies that pad an episode's first stack."""
    first_stack = rows[: part.shape[0] if part.stacked else 1]
    copies = len(list(takewhile(lambda pair: pair[0].tobytes() == pair[1].tobytes(), pairwise(first_stack))))
    needed, places = np.unique(np.maximum(indices, copies), return_inverse=True)
    return rows if len(needed) == len(rows) else rows[needed], places.reshape(indices.shape)


def frame_indices(part: ArraySpec, steps: Array) -> Array:
    """Where in `frames` the observations of these steps are."""
    return steps[:, None] + np.arange(part.shape[0]) if part.stacked else steps
