"""Turns steps into n-step transitions, with or without hindsight."""

import sys
from itertools import pairwise, takewhile

import numpy as np

from apex.adders.adder import Adder, Items, TdErrors, Unvalued, field_name, frame_indices, pool_name
from apex.adders.trajectories import Stretches, Trajectories, depth_of, enumerate_ranges
from apex.core.arrays import Array
from apex.core.spaces import DESIRED_GOAL, EnvironmentSpec
from apex.core.steps import PolicyOutput, Relabelling, TimeStep
from apex.replay.blocks import Field, Layout

_ROLES = "obs", "next_obs"
_NONE = np.zeros(0, int)


def transition_fields(spaces: EnvironmentSpec) -> dict[str, Field]:
    """Describe a transition. Its target is `n_step_return + discount * value(next_obs)`, so it needs no done flag."""
    action = Field(spaces.action_shape, "float32" if spaces.bounds else "int64")
    fields = {"action": action, "n_step_return": Field((), "float32"), "discount": Field((), "float32")}
    for part in spaces.leaves:
        stored = Field(part.shape, part.dtype, pool=pool_name(part), stack_axes=int(part.stacked))
        fields |= {field_name(role, part): stored for role in _ROLES}
    return fields


class NStepAdder(Adder):
    """Makes a transition of each step. It is complete once the policy has valued the observation n steps on."""

    def __init__(self, spaces: EnvironmentSpec, *, n: int, gamma: float, block_items: int) -> None:
        layout = Layout(transition_fields(spaces))
        block_items = min(block_items, layout.most_items(n))
        trajectories = Trajectories(spaces, steps=block_items + n)
        super().__init__(spaces, trajectories, n=n, gamma=gamma, due=block_items + n, period=block_items)
        self._is_camera = layout.is_camera

    def close_blocks(self) -> list[Items]:
        env_ids = self._trajectories.open_ids()
        env_ids = env_ids[self._trajectories.lengths[env_ids] > self._n]
        if not len(env_ids):
            return []
        stretches = self._trajectories.stretches(env_ids)
        complete = stretches.lengths - self._n
        items = self._blocks(stretches, complete)
        self._trajectories.drop(env_ids, complete)
        return items

    def _make_items(self, stretches: Stretches) -> list[Items]:
        return self._blocks(stretches, np.minimum(stretches.lengths, self._period))

    def _blocks(self, stretches: Stretches, sizes: Array) -> list[Items]:
        """Make a block of the first `sizes` steps of each stretch."""
        return [self._compact(self._transitions(stretches, sizes))]

    def _transitions(self, stretches: Stretches, sizes: Array) -> Items:
        trajectories = self._trajectories
        owners, starts = enumerate_ranges(sizes)
        td_errors, places, ends = self._td_errors(stretches, owners, starts)
        columns = {
            **self._indices(starts, ends),
            "action": trajectories.read("action", places),
            "n_step_return": td_errors.returns,
            "discount": td_errors.discounts,
        }
        seen = np.minimum(sizes + self._n, stretches.lengths + 1)
        pools = {}
        pool_sizes = {}
        for part in self._spaces.leaves:
            pools[pool_name(part)], pool_sizes[pool_name(part)] = trajectories.pool(part, stretches.places, seen)
        intervened = trajectories.read("intervened", places).nonzero()[0] if trajectories.has_interventions else _NONE
        return Items(columns, pools, sizes, pool_sizes, td_errors, intervened)

    def _indices(self, starts: Array, ends: Array) -> dict[str, Array]:
        return {
            field_name(role, part): frame_indices(part, steps)
            for part in self._spaces.leaves
            for role, steps in zip(_ROLES, (starts, ends), strict=True)
        }

    def _compact(self, items: Items) -> Items:
        """Take a camera's unused frames out of the pools, and the copies that pad an episode's first stack."""
        if not self._is_camera:
            return items
        owners = np.arange(len(items.sizes)).repeat(items.sizes)
        for part in self._spaces.leaves:
            names = [field_name(role, part) for role in _ROLES]
            pool = items.pools[pool_name(part)]
            sizes = items.pool_sizes[pool_name(part)]
            firsts = sizes.cumsum() - sizes
            copies = np.array([_leading_copies(pool[first : first + depth_of(part)]) for first in firsts])
            # Transposed, so that the items are the last axis, with or without a stack.
            rows = np.array([firsts[owners] + np.maximum(items.columns[name].T, copies[owners]) for name in names])
            needed, new_rows = np.unique(rows, return_inverse=True)
            new_firsts = needed.searchsorted(firsts)
            if len(needed) < len(pool):
                items.pools[pool_name(part)] = pool[needed]
            items.pool_sizes[pool_name(part)] = np.diff(new_firsts, append=len(needed))
            for name, column in zip(names, new_rows.reshape(rows.shape), strict=True):
                items.columns[name] = (column - new_firsts[owners]).T
        return items


def _leading_copies(frames: Array) -> int:
    """Count the frames at the start that the next one repeats."""
    return len(list(takewhile(lambda pair: pair[0].tobytes() == pair[1].tobytes(), pairwise(frames))))


class HindsightAdder(NStepAdder):
    """Also stores each transition under goals that its episode went on to achieve (Andrychowicz et al., 2017).

    It holds steps back until their environment has relabelled them. Those of an episode that breaks stay as played.
    A step's copies lie in its block, and refer to its observations there, so each adds only a record and a goal.
    """

    def __init__(self, spaces: EnvironmentSpec, *, n: int, gamma: float, block_items: int) -> None:
        """`block_items` counts the played ones."""
        super().__init__(spaces, n=n, gamma=gamma, block_items=block_items)
        self._goal = spaces.inputs[DESIRED_GOAL]
        self._due = sys.maxsize
        self._relabellings: dict[int, Relabelling] = {}
        """By environment, for the first steps of its trajectory. It is empty between calls of `add`."""

    def add(self, observations: Array, output: PolicyOutput, step: TimeStep) -> list[Items]:
        self._relabellings = dict(step.relabellings)
        self._trajectories.make_room()
        blocks = super().add(observations, output, step)
        for env_id in step.relabellings:  # A long episode is relabelled in parts, before it ends.
            env_ids = np.array([env_id])
            while env_id in self._relabellings:
                sizes = np.array([min(len(self._relabellings[env_id].goals), self._period)])
                blocks += self._blocks(self._trajectories.stretches(env_ids), sizes)
                self._trajectories.drop(env_ids, sizes)
        return blocks

    def close_blocks(self) -> list[Items]:
        return []

    def _blocks(self, stretches: Stretches, sizes: Array) -> list[Items]:
        return [self._compact(self._relabelled(stretches.only(at), size)) for at, size in enumerate(sizes.tolist())]

    def _relabelled(self, stretch: Stretches, count: int) -> Items:
        """Make one block of a stretch's first `count` steps, and of their copies."""
        played = self._transitions(stretch, np.array([count]))
        env_id = int(stretch.env_ids[0])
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

        # Each value comes from those of the played items, or from those of the copies, which follow them here.
        # The actor has valued no action under these goals, so the value of the state stands for it.
        both_ends = np.concatenate([starts, starts + lengths])
        seen = self._trajectories.observations(stretch.places + both_ends * self._trajectories.stride)
        seen[self._goal.name] = np.concatenate([goals, goals])
        of_copies = np.arange(len(seen))
        td_errors = TdErrors(
            columns["n_step_return"],
            columns["discount"],
            values=np.concatenate([played.td_errors.values, np.zeros(len(seen))]),
            unvalued=[*played.td_errors.unvalued, Unvalued(seen, None, of_copies, 2 * count + of_copies)],
            order=np.hstack([np.arange(2 * count).reshape(2, -1), 2 * count + of_copies.reshape(2, -1)])[:, chosen],
        )
        pools = played.pools | {pool_name(self._goal): np.concatenate([played_goals, goals])}
        pool_sizes = {name: np.array([len(pool)]) for name, pool in pools.items()}
        return Items(columns, pools, np.array([len(chosen)]), pool_sizes, td_errors, played.intervened)
