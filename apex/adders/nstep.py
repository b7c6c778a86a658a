"""Turns steps into n-step transitions, with or without hindsight."""

import sys
from functools import lru_cache
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

from apex.adders.adder import Adder, Items, TdErrors, Unvalued, field_name, frame_indices, frames, pool_name
from apex.core.arrays import Array
from apex.core.spaces import DESIRED_GOAL, EnvironmentSpec
from apex.core.steps import PolicyOutput, Relabelling, TimeStep
from apex.replay.blocks import Field, Layout

_ROLES = "obs", "next_obs"


def transition_fields(spaces: EnvironmentSpec) -> dict[str, Field]:
    """Describe a transition. Its target is `n_step_return + discount * value(next_obs)`, so it needs no done flag."""
    action = Field(spaces.action_shape, "float32" if spaces.bounds else "int64")
    fields = {"action": action, "n_step_return": Field((), "float32"), "discount": Field((), "float32")}
    for part in spaces.leaves:
        stored = Field(part.shape, part.dtype, pool=pool_name(part), stack_axes=int(part.stacked))
        fields |= {field_name(role, part): stored for role in _ROLES}
    return fields


class _Windows(NamedTuple):
    """What the transitions of a block owe to their positions alone. A window is the steps of one transition."""

    starts: Array
    ends: Array
    steps: Array
    """[transitions, n]"""
    discounts: Array
    indices: dict[str, Array]
    """The columns of the observations."""


class NStepAdder(Adder):
    """Makes a transition of each step. It is complete once the policy has valued the observation n steps on."""

    def __init__(self, spaces: EnvironmentSpec, *, n: int, gamma: float, block_items: int) -> None:
        layout = Layout(transition_fields(spaces))
        self._spaces = spaces
        self._n = n
        self._powers = gamma ** np.arange(n + 1)
        self._block_items = min(block_items, layout.most_items(n))
        self._is_camera = layout.is_camera
        self._windows = lru_cache(256)(self._make_windows)
        super().__init__(self._block_items + n)

    def close_blocks(self) -> list[Items]:
        complete = {env_id: len(each.actions) - self._n for env_id, each in self._trajectories.items()}
        return [self._take(env_id, count) for env_id, count in complete.items() if count > 0]

    def _take_block(self, env_id: int) -> Items:
        return self._take(env_id, min(len(self._trajectories[env_id].actions), self._block_items))

    def _take(self, env_id: int, count: int) -> Items:
        """Remove a trajectory's first `count` steps, and return them as transitions."""
        items = self._transitions(env_id, count)
        self._trajectories[env_id].drop(count)
        if self._is_camera:
            self._drop_spare_frames(items)
        return items

    def _transitions(self, env_id: int, count: int) -> Items:
        """Make transitions of a trajectory's first `count` steps. A window stops short at the trajectory's end."""
        trajectory = self._trajectories[env_id]
        available = min(len(trajectory.rewards), count + self._n)
        windows = self._windows(count, available, trajectory.terminated and available == len(trajectory.rewards))
        rewards = np.array(trajectory.rewards[:available] + [0.0] * self._n)
        returns = np.add.reduce(rewards.take(windows.steps) * self._powers[:-1], axis=1)
        seen = trajectory.observations[: int(windows.ends[-1]) + 1]
        values = np.array(trajectory.action_values[:count] + trajectory.state_values)
        intervened = trajectory.intervened[:count]
        return Items(
            columns={
                **windows.indices,
                "action": np.array(trajectory.actions[:count]),
                "n_step_return": returns,
                "discount": windows.discounts,
            },
            pools={pool_name(part): frames(part, seen) for part in self._spaces.leaves},
            td_errors=TdErrors(
                returns, windows.discounts, windows.starts, count + windows.ends, values, trajectory.unvalued
            ),
            intervened=np.flatnonzero(intervened) if any(intervened) else None,
        )

    def _make_windows(self, count: int, available: int, terminated: bool) -> _Windows:
        starts = np.arange(count)
        ends = np.minimum(starts + self._n, available)
        discounts = np.where(terminated & (ends == available), 0, self._powers[ends - starts])
        return _Windows(starts, ends, starts[:, None] + np.arange(self._n), discounts, self._indices(starts, ends))

    def _indices(self, starts: Array, ends: Array) -> dict[str, Array]:
        return {
            field_name(role, part): frame_indices(part, steps)
            for part in self._spaces.leaves
            for role, steps in zip(_ROLES, (starts, ends), strict=True)
        }

    def _drop_spare_frames(self, items: Items) -> None:
        """Take the unused frames out of the pools, and the copies that pad an episode's first stack."""
        for part in self._spaces.leaves:
            names = [field_name(role, part) for role in _ROLES]
            indices = np.array([items.columns[name] for name in names])
            pool = items.pools[pool_name(part)]
            first_stack = pool[: part.shape[0] if part.stacked else 1]
            copies = len(list(takewhile(lambda pair: pair[0].tobytes() == pair[1].tobytes(), pairwise(first_stack))))
            needed, new_indices = np.unique(np.maximum(indices, copies), return_inverse=True)
            if len(needed) < len(pool):
                items.pools[pool_name(part)] = pool[needed]
            items.columns.update(zip(names, new_indices.reshape(indices.shape), strict=True))


class HindsightAdder(NStepAdder):
    """Also stores each transition under goals that its episode went on to achieve (Andrychowicz et al., 2017).

    It holds steps back until their environment has relabelled them. Those of an episode that breaks stay as played.
    A step's copies lie in its block, and refer to its observations there, so each adds only a record and a goal.
    """

    def __init__(self, spaces: EnvironmentSpec, *, n: int, gamma: float, block_items: int) -> None:
        """`block_items` counts the played ones."""
        super().__init__(spaces, n=n, gamma=gamma, block_items=block_items)
        self._goal = spaces.inputs[DESIRED_GOAL]
        self._steps_per_block = sys.maxsize
        self._relabellings: dict[int, Relabelling] = {}
        """By environment, for the first steps of its trajectory. It is empty between calls of `add`."""

    def add(self, observations: Array, output: PolicyOutput, step: TimeStep) -> list[Items]:
        self._relabellings = dict(step.relabellings)
        blocks = super().add(observations, output, step)
        for env_id in step.relabellings:  # A long episode is relabelled in parts, before it ends.
            while env_id in self._relabellings:
                blocks.append(self._take(env_id, min(len(self._relabellings[env_id].goals), self._block_items)))
        return blocks

    def close_blocks(self) -> list[Items]:
        return []

    def _transitions(self, env_id: int, count: int) -> Items:
        played = super()._transitions(env_id, count)
        relabelling = self._relabellings.pop(env_id, None)
        if relabelling is None:
            return played
        if count < len(relabelling.goals):
            self._relabellings[env_id] = Relabelling(*(array[count:] for array in relabelling))
        goals, rewards, lengths, terminated = (np.concatenate(array[:count]) for array in relabelling)
        starts = np.arange(count).repeat(relabelling.goals.shape[1])
        played_goals = played.pools[pool_name(self._goal)]
        copies = {
            **self._indices(starts, starts + lengths),
            **{field_name(role, self._goal): len(played_goals) + np.arange(len(goals)) for role in _ROLES},
            "action": played.columns["action"][starts],
            "n_step_return": rewards @ self._powers[:-1],
            "discount": np.where(terminated, 0, self._powers[lengths]),
        }
        # A copy whose window has the length 0 could not be relabelled, and repeats the played item.
        chosen = np.arange(count + len(starts))
        chosen[count:] = np.where(lengths == 0, starts, chosen[count:])
        columns = {name: np.concatenate([played.columns[name], column])[chosen] for name, column in copies.items()}

        # The actor has valued no action under these goals, so the value of the state stands for it.
        terms = played.td_errors
        both_ends = np.concatenate([starts, starts + lengths])
        in_table = len(terms.values) + len(terms.unvalued) + np.arange(len(starts))
        td_errors = terms._replace(
            returns=columns["n_step_return"],
            discounts=columns["discount"],
            before=np.concatenate([terms.before, in_table])[chosen],
            after=np.concatenate([terms.after, in_table + len(starts)])[chosen],
            unvalued=(*terms.unvalued, self._under(np.concatenate([goals, goals]), env_id, both_ends)),
        )
        pools = played.pools | {pool_name(self._goal): np.concatenate([played_goals, goals])}
        return Items(columns, pools, td_errors, played.intervened)

    def _under(self, goals: Array, env_id: int, steps: Array) -> Unvalued:
        """Return the observations of these steps, each with another goal."""
        observations = self._spaces.empty(len(steps))
        observations[:] = [self._trajectories[env_id].observations[step] for step in steps]
        observations[self._goal.name] = goals
        return Unvalued(observations)
