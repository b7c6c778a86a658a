"""The bounds that an environment declares for its observations. They tell whether recorded play can be its own."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from apex.core.arrays import Array

_MOST_LISTED = 256


@dataclass(frozen=True)
class ObservationBox:
    """The bounds of one part of an observation. `low` and `high` are flat, or one number for all elements."""

    name: str
    shape: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]

    @classmethod
    def of(cls, name: str, low: Array, high: Array) -> Self:
        """Of a large part only the outermost bounds are kept, since they are stored in every checkpoint."""
        shape = low.shape
        if low.size > _MOST_LISTED:
            low, high = low.min(), high.max()
        return cls(name, shape, _finite(low), _finite(high))

    def holds_any(self, values: Array) -> bool:
        """Whether at least one of these values lies within the bounds. They may have any leading axes."""
        rows = np.reshape(values, (-1, math.prod(self.shape)))
        return bool(((self.low <= rows) & (rows <= self.high)).all(axis=1).any())


class BoxCheck:
    """Refuses play of which not one observation lies within a part's bounds.

    It asks no more than that, since environments often leave their own bounds, as on a terminal step.
    """

    def __init__(self, boxes: Iterable[ObservationBox]) -> None:
        self._unmet = list(boxes)
        self._is_empty = True

    def add(self, parts: Mapping[str, Array]) -> None:
        """Take one or more observations, by the names of their parts."""
        self._unmet = [box for box in self._unmet if not box.holds_any(parts[box.name])]
        self._is_empty = False

    def finish(self) -> None:
        if self._unmet and not self._is_empty:
            name = self._unmet[0].name
            what = f"the {name!r} of every observation" if name else "every observation"
            raise ValueError(
                f"{what} lies outside the run's observation space: record the same environment, "
                "with the recorder around the same wrappers"
            )


def _finite(bounds: Array) -> tuple[float, ...]:
    """JSON has no infinity, so the largest float stands for it."""
    return tuple(np.nan_to_num(np.ravel(bounds).astype(float)).tolist())
