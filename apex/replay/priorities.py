"""The checks that every priority passes before it is stored."""

import numpy as np
from numpy.typing import ArrayLike

from apex.core.arrays import Array
from apex.errors import FormatError, UsageError

FLOOR = 1e-8
"""Keeps an item of priority 0 drawable, and the total above 0."""
_CEILING = float(np.finfo(np.float32).max)


def check_priorities(priorities: ArrayLike, count: int) -> Array:
    """Priorities as they are stored: float32, and at least `FLOOR`."""
    values = np.asarray(priorities)
    if values.shape != (count,) or values.dtype.kind not in "biuf":
        raise UsageError(f"expected {count} numbers as priorities, not {values.dtype} of shape {values.shape}")
    values = values.astype(np.float64)
    valid = (values >= 0) & (values <= _CEILING)
    if not valid.all():
        at = int(valid.argmin())
        raise UsageError(f"priority {at} is {values[at]}: priorities must be finite in float32, and not negative")
    floored: Array = np.maximum(values, FLOOR)
    return floored.astype("<f4")


def check_stored(priorities: Array, part: str) -> None:
    """Refuse what no writer stores. A slot that was never written has 0."""
    if not (priorities.min(initial=0) >= 0 and priorities.max(initial=0) <= _CEILING):
        raise FormatError(
            f"the replay's {part} is damaged (a priority is negative or not finite): "
            "restore the server's data, or start anew"
        )
