"""A wide sum tree over NumPy arrays, updated and searched a batch at a time."""

import numpy as np

from apex.core.arrays import Array

_FAN_OUT = 16
_MAX_ROOT_FAN_OUT = 8192  # Summing this many afresh costs less than taking a batch down one more level.


class SumTree:
    """Write masses into `leaves`, then call `refresh` with the slots that changed.

    A parent is always recomputed from its children, never adjusted, so no error builds up.
    """

    def __init__(self, size: int) -> None:
        self._levels: list[Array] = []  # From the leaves up. The last one holds the root's children.
        while size > _MAX_ROOT_FAN_OUT:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.zeros(size * _FAN_OUT))
        self._levels.append(np.zeros(size))
        self._root_edges = np.zeros(size + 1)
        self.leaves = self._levels[0]

    @property
    def total(self) -> float:
        return float(self._root_edges[-1])

    def refresh(self, slots: Array | None = None) -> None:
        """Recompute the ancestors of `slots`, or of every slot."""
        for level, parents in zip(self._levels, self._levels[1:], strict=False):
            families = level.reshape(-1, _FAN_OUT)
            if slots is not None and len(slots) < len(families):
                slots = slots // _FAN_OUT
                parents[slots] = np.einsum("ij->i", families.take(slots, axis=0))
            else:
                slots = None
                parents[: len(families)] = np.einsum("ij->i", families)
        self._levels[-1].cumsum(out=self._root_edges[1:])

    def find(self, targets: Array) -> Array:
        """The slot at each cumulative mass in [0, total]. It never is an empty one, whatever the rounding."""
        targets = np.minimum(targets, np.nextafter(self.total, 0))
        nodes = self._root_edges.searchsorted(targets, side="right") - 1
        targets = targets - self._root_edges[nodes]
        rows = np.arange(len(targets))
        for level in reversed(self._levels[:-1]):
            ends = level.reshape(-1, _FAN_OUT).take(nodes, axis=0).cumsum(axis=1)
            targets = np.minimum(targets, np.nextafter(ends[:, -1], 0))
            child = (ends > targets[:, None]).argmax(axis=1)
            targets = targets - np.where(child > 0, ends[rows, child - 1], 0)
            nodes = nodes * _FAN_OUT + child
        return nodes
