"""Memory for batches that is used again, since faulting fresh pages in costs more than filling them."""

import math
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from apex.core.arrays import Array

_WORTH_KEEPING = 128 << 10
_MAX_SPARES = 8


class Buffers:
    """A buffer returns by itself once no array refers to it. `allocate` makes one, as a vector of bytes."""

    def __init__(self, allocate: Callable[[int], Array] | None = None) -> None:
        self._allocate = allocate or (lambda size: np.empty(size, np.uint8))
        self._spares: deque[Array] = deque(maxlen=_MAX_SPARES)

    def take(self, *shape: int) -> Array:
        """An array of bytes, with anything in it."""
        size = math.prod(shape)
        if size < _WORTH_KEEPING:
            return np.empty(shape, np.uint8)
        buffer = self._spare(size)
        # Since this array's base is no array, every view that is ever made of it keeps it alive.
        lent = np.frombuffer(buffer.data, np.uint8)
        weakref.finalize(lent, self._spares.append, buffer)
        return lent.reshape(shape)

    def _spare(self, size: int) -> Array:
        with suppress(IndexError):  # Another thread has taken the last one.
            for _ in range(len(self._spares)):
                if len(buffer := self._spares.pop()) == size:
                    return buffer
                self._spares.appendleft(buffer)
        return self._allocate(size)
