"""The contract by which an agent turns steps into items."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from apex.core.arrays import Array
from apex.core.steps import PolicyOutput, TimeStep
from apex.replay.blocks import Block, Layout

T = TypeVar("T")


@dataclass(frozen=True)
class Items:
    """The content of one block. The column of a pooled field holds indices into its pool."""

    columns: dict[str, Array]
    pools: dict[str, Array]
    priorities: Array
    intervened: Array | None = None
    """The numbers of the items that hold an action which was not the policy's, if there are any."""

    def only(self, numbers: Array, layout: Layout) -> "Items":
        """These items, with the rows of the pools that they use."""
        columns, pools = {name: column[numbers] for name, column in self.columns.items()}, {}
        for pool in layout.pools:
            names = [name for name, field in layout.fields.items() if field.pool == pool]
            used, indices = np.unique([columns[name] for name in names], return_inverse=True)
            pools[pool] = self.pools[pool][used]
            columns.update(zip(names, indices.reshape(len(names), *columns[names[0]].shape), strict=True))
        return Items(columns, pools, self.priorities[numbers])

    def pack(self, layout: Layout) -> Block:
        return Block(layout.pack(self.columns, self.pools), len(self.priorities))


class Adder(Protocol):
    """Every step that counts ends up in an item, and no item reaches across an ending.

    How items fall into blocks never changes the items themselves.
    """

    def add(self, observations: Array, decision: PolicyOutput, outcome: TimeStep) -> list[Items]:
        """Take one step of each row, and return the blocks that are now full or at an ending."""

    def close_blocks(self) -> list[Items]:
        """Return the items that are complete but still wait for their block to fill."""

    def finish(self) -> list[Items]:
        """Cut every episode where it stands, and return all that is left."""


class TrajectoryAdder(ABC, Generic[T]):
    """The base of an adder that keeps a trail of recent steps for each slot."""

    _trails: dict[int, T]

    def finish(self) -> list[Items]:
        return self._cut(list(self._trails))

    def _cut(self, slots: Sequence[int]) -> list[Items]:
        trails = {slot: self._trails[slot] for slot in slots if slot in self._trails}
        ends = (self._end(slot, last_value=self._last_value(trail), terminal=False) for slot, trail in trails.items())
        return [block for blocks in ends for block in blocks]

    @abstractmethod
    def _last_value(self, trail: T) -> float:
        """Of the observation that the policy has not yet acted on."""

    @abstractmethod
    def _end(self, slot: int, *, last_value: float, terminal: bool) -> list[Items]:
        """Remove the slot's trail, as items."""
