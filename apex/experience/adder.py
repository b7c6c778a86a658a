"""The contract by which an agent turns steps into items."""

from dataclasses import dataclass
from typing import Protocol

from apex.experience.steps import Decision, Outcome
from apex.replay.blocks import Block, Layout
from apex.replay.fields import Array


@dataclass(frozen=True)
class Items:
    """The content of one block. The column of a pooled field holds indices into its pool."""

    columns: dict[str, Array]
    pools: dict[str, Array]
    priorities: Array

    def pack(self, layout: Layout) -> Block:
        return Block(layout.pack(self.columns, self.pools), len(self.priorities))


class Adder(Protocol):
    """Every step that counts ends up in an item, and no item reaches across an ending.

    How items fall into blocks never changes the items themselves.
    """

    def add(self, observations: Array, decision: Decision, outcome: Outcome) -> list[Items]:
        """Take one step of every environment, and return the blocks that are now full or at an ending."""

    def close_blocks(self) -> list[Items]:
        """Return the items that are complete but still wait for their block to fill."""

    def finish(self) -> list[Items]:
        """Cut every episode where it stands, and return all that is left."""
