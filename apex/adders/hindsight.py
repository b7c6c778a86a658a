"""Steps to transitions, each also under goals that its episode went on to achieve (Andrychowicz et al., 2017)."""

import sys
from typing import Any

import numpy as np

from apex.adders.adder import Items
from apex.adders.frames import field_name, pool_name
from apex.adders.nstep import NStepAdder, Trajectory
from apex.core.arrays import Array
from apex.core.spaces import DESIRED_GOAL, EnvironmentSpec
from apex.core.steps import PolicyOutput, Relabelling, TimeStep


class HindsightAdder(NStepAdder):
    """It holds steps back until their environment has relabelled them. Those of an episode that breaks stay as played.

    A step's copies lie in its block, and refer to its observations there. Each adds only a record and a goal.
    A copy whose window has the length 0 could not be relabelled, and repeats the played item.
    """

    def __init__(self, spaces: EnvironmentSpec, **options: Any) -> None:
        """`block_items` counts the played ones."""
        super().__init__(spaces, **options)
        self._spaces = spaces
        self._goal = spaces.inputs[DESIRED_GOAL]
        self._hold = sys.maxsize
        self._relabellings: dict[int, Relabelling] = {}
        """By the identity of the trail whose first steps they are for."""

    def add(self, observations: Array, decision: PolicyOutput, outcome: TimeStep) -> list[Items]:
        for row, relabelling in outcome.relabellings.items():
            trail = self._trails.setdefault(outcome.row_slots[row], Trajectory([observations[row]]))
            self._relabellings[id(trail)] = relabelling
        blocks = super().add(observations, decision, outcome)
        for trail in self._trails.values() if self._relabellings else ():
            while waiting := self._relabellings.get(id(trail)):
                blocks.append(self._take(trail, min(len(waiting.goals), self._block_items)))
        return blocks

    def close_blocks(self) -> list[Items]:
        return []

    def _items(self, trail: Trajectory, count: int, *, terminal: bool) -> Items:
        played = super()._items(trail, count, terminal=terminal)
        if (waiting := self._relabellings.pop(id(trail), None)) is None:
            return played
        if count < len(waiting.goals):
            self._relabellings[id(trail)] = Relabelling(*(array[count:] for array in waiting))
        goals, rewards, lengths, ends = (np.concatenate(array[:count]) for array in waiting)
        starts, rows = np.arange(count).repeat(waiting.goals.shape[1]), played.pools[pool_name(self._goal)]
        columns = {
            **self._indices(starts, starts + lengths),
            **{field_name(role, self._goal): len(rows) + np.arange(len(goals)) for role in ("obs", "next_obs")},
            "action": played.columns["action"][starts],
            "n_step_return": self._shape_rewards(rewards) @ self._powers[:-1],
            "discount": np.where(ends, 0, self._powers[lengths]),
        }
        errors = self._errors(trail, columns, goals, np.concatenate([starts, starts + lengths]))
        items = np.arange(count + len(starts))
        items[count:] = np.where(lengths == 0, starts, items[count:])
        return Items(
            {name: np.concatenate([played.columns[name], column])[items] for name, column in columns.items()},
            played.pools | {pool_name(self._goal): np.concatenate([rows, goals])},
            np.concatenate([played.priorities, errors])[items],
            played.intervened,
        )

    def _errors(self, trail: Trajectory, columns: dict[str, Array], goals: Array, steps: Array) -> Array:
        """The actor has valued no action under these goals, so the value of the state stands for it."""
        observations = self._spaces.empty(len(steps))
        observations[:] = [trail.observations[step] for step in steps]
        observations[self._goal.name] = np.concatenate([goals, goals])
        before, after = self._evaluate(observations).reshape(2, -1)
        targets = self._normalize(columns["n_step_return"]) + columns["discount"] * after
        errors: Array = np.abs(self._squash(targets) - self._squash(before))
        return errors
