"""What all adders share: when a block is due, the items that blocks hold, and their initial priorities."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from apex.adders.trajectories import Stretches, Trajectories, enumerate_ranges
from apex.core.arrays import Array
from apex.core.spaces import ArraySpec, EnvironmentSpec
from apex.core.steps import Memory, PolicyOutput, TimeStep
from apex.replay.blocks import Block, JoinedBlocks, Layout


class Unvalued(NamedTuple):
    """Observations that the policy has not acted on, so that their values are not known yet."""

    observations: Array
    memory: Memory | None
    """What a recurrent policy would bring to them."""
    sources: Array
    targets: Array
    """The value of observation `sources[i]` belongs at `targets[i]` of `TdErrors.values`."""


class TdErrors(NamedTuple):
    """The terms of TD errors. Error i is `returns[i] + discounts[i] * after[i] - before[i]`."""

    returns: Array
    discounts: Array
    values: Array
    """`before` and then `after`, once those that are `unvalued` have been filled in."""
    unvalued: Sequence[Unvalued]
    order: Array | None = None
    """[2, errors]: where `before` and `after` are in `values`, if they do not simply follow each other."""
    per_sequence: Array | None = None
    """If the items are sequences, how many errors each has. Otherwise each error is an item's."""
    max_share: float = 0.0
    """The weight of a sequence's largest error against their mean."""


@dataclass
class Items:
    """The content of several blocks, one after another.

    The column of a pooled field holds indices into its block's own rows of the pool.
    """

    columns: dict[str, Array]
    pools: dict[str, Array]
    sizes: Array
    """The items of each block."""
    pool_sizes: dict[str, Array]
    """The rows that each block has of each pool."""
    td_errors: TdErrors
    intervened: Array
    """The numbers of the items that hold an action which was not the policy's."""

    def __len__(self) -> int:
        return len(self.columns["action"])

    def join(self, layout: Layout) -> JoinedBlocks:
        return layout.join(self.columns, self.pools, self.sizes, self.pool_sizes)

    def pack(self, layout: Layout) -> list[Block]:
        return layout.split(self.join(layout))

    def pack_intervened(self, layout: Layout) -> list[Block]:
        """Pack the `intervened` items of each block, with the rows of the pools that they use."""
        owners = self.sizes.cumsum().searchsorted(self.intervened, "right")
        return [self._pack_some(block, self.intervened[owners == block], layout) for block in np.unique(owners)]

    def _pack_some(self, block: int, numbers: Array, layout: Layout) -> Block:
        columns = {name: column[numbers] for name, column in self.columns.items()}
        pools = {}
        for pool in layout.pools:
            names = [name for name, stored in layout.fields.items() if stored.pool == pool]
            used, indices = np.unique([columns[name] for name in names], return_inverse=True)
            pools[pool] = self.pools[pool][self.pool_sizes[pool][:block].sum() + used]
            columns.update(zip(names, indices.reshape(len(names), *columns[names[0]].shape), strict=True))
        return Block(layout.pack(columns, pools), len(numbers))


class Adder(ABC):
    """Turns steps into items. Every valid step ends up in an item, and no item reaches across an episode's end.

    It works on all rows of a step at once. How items fall into blocks never changes the items themselves.
    """

    def __init__(
        self, spaces: EnvironmentSpec, trajectories: Trajectories, *, n: int, gamma: float, due: int, period: int
    ) -> None:
        """A block is made once a trajectory has `due` steps. The next block begins `period` steps later."""
        self._spaces = spaces
        self._trajectories = trajectories
        self._n = n
        self._powers = gamma ** np.arange(n + 1)
        self._weights = np.triu(np.tile(self._powers[:-1], (n + 1, 1)).T, 1)
        """[n, n + 1]: what each reward of a window counts, by the number of steps in that window."""
        self._due = due
        self._period = period

    def add(self, observations: Array, output: PolicyOutput, step: TimeStep) -> list[Items]:
        """Add a step, and return the blocks that it has filled or ended.

        `observations` are those that were acted on. All three have the same rows, and the rewards are already shaped.
        """
        lengths = self._trajectories.append(observations, output, step)
        if step.final_observations is None and step.steps == len(lengths):
            return self._take_full(step.env_ids[lengths >= self._due])
        ended = step.ended
        rows = (np.logical_and(ended, lengths) | (lengths >= self._due)).nonzero()[0]
        return self._take(step.env_ids[rows], ended[rows], step.terminated[rows])

    def close_blocks(self) -> list[Items]:
        """Return the items that are complete, but still wait for their block to fill."""
        return []

    def finish(self) -> list[Items]:
        """Cut every episode where it stands, and return all that is left."""
        env_ids = self._trajectories.open_ids()
        return self._take(env_ids, np.ones(len(env_ids), bool), np.zeros(len(env_ids), bool))

    @abstractmethod
    def _make_items(self, stretches: Stretches) -> list[Items]:
        """Make a block from the start of each stretch."""

    def _memory(self, places: Array) -> Memory | None:
        """What the policy would bring to the observations at these places."""
        return None

    def _take_full(self, env_ids: Array) -> list[Items]:
        """Take one block from each of these trajectories, whose episodes go on."""
        if not len(env_ids):
            return []
        items = self._make_items(self._trajectories.stretches(env_ids))
        self._trajectories.drop(env_ids, self._period)
        return items

    def _take(self, env_ids: Array, ended: Array, terminated: Array) -> list[Items]:
        """Take all of the trajectories that have `ended`, and one block of each of the others."""
        if not len(env_ids):
            return []
        trajectories = self._trajectories
        stretches = trajectories.stretches(env_ids, terminated, ended ^ terminated)
        of_ended = stretches.lengths * ended
        if max(of_ended.tolist()) > self._period:
            owners, numbers = enumerate_ranges(np.maximum(of_ended - 1, 0) // self._period + 1)
            stretches = Stretches(*(array[owners] for array in stretches))
            stretches.places[:] += numbers * (self._period * trajectories.stride)
            stretches.lengths[:] -= numbers * self._period
        items = self._make_items(stretches)
        if np.count_nonzero(ended) < len(ended):
            trajectories.drop(env_ids, self._period)
        trajectories.clear(env_ids[ended])
        return items

    def _td_errors(self, stretches: Stretches, owners: Array, starts: Array) -> tuple[TdErrors, Array, Array]:
        """Compute the n-step terms of step `starts[i]` of stretch `owners[i]`. A window stops at its stretch's end.

        Also returns the place of each step, and the step of the stretch at which its window ends.
        """
        read = self._trajectories.read
        stride = self._trajectories.stride
        lengths = stretches.lengths[owners]
        ends = np.minimum(starts + self._n, lengths)
        spans = ends - starts
        places = stretches.places[owners] + starts * stride
        rewards = read("reward", np.arange(0, self._n * stride, stride)[:, None] + places)
        returns = np.add.reduce(rewards * self._weights.take(spans, 1))
        discounts = self._powers[spans]
        values = np.concatenate([read("action_value", places), read("state_value", places + spans * stride)])
        at_end = ends == lengths
        discounts[at_end & stretches.terminated[owners]] = 0
        unvalued = []
        if np.count_nonzero(stretches.is_cut):
            numbers = (at_end & stretches.is_cut[owners]).nonzero()[0]
            unvalued = self._final_observations(places[numbers] + spans[numbers] * stride, len(starts) + numbers)
        return TdErrors(returns, discounts, values, unvalued), places, ends

    def _final_observations(self, places: Array, targets: Array) -> list[Unvalued]:
        """Ask for the values at the ends of episodes that were cut.

        A forward pass rounds differently at each size. So each gets a pass of its own, and its priority does not depend
        on which others ended with it. A native simulator has too many for that.
        """

        def unvalued(distinct: Array, sources: Array, targets: Array) -> Unvalued:
            return Unvalued(self._trajectories.observations(distinct), self._memory(distinct), sources, targets)

        distinct, sources = np.unique(places, return_inverse=True)
        if self._spaces.is_native and len(distinct):
            return [unvalued(distinct, sources, targets)]
        return [unvalued(place[None], np.zeros(1, int), targets[places == place]) for place in distinct]


def initial_priorities(
    batches: Sequence[Items],
    state_values: Callable[[Array, Memory | None], Array],
    *,
    normalize: Callable[[Array], Array] = np.asarray,
    squash: Callable[[Array], Array] = np.asarray,
) -> Array:
    """Return the absolute TD error of each item, mostly from values that were computed for acting.

    `state_values` gives the missing ones. `normalize` brings a return into the unit of the values, and `squash` is
    applied to both sides of the difference.
    """
    priorities = []
    for items in batches:
        terms = items.td_errors
        values = terms.values
        for unvalued in terms.unvalued:
            values[unvalued.targets] = state_values(unvalued.observations, unvalued.memory)[unvalued.sources]
        before, after = values.reshape(2, -1) if terms.order is None else values[terms.order]
        targets = normalize(terms.returns) + terms.discounts * after
        errors = np.abs(squash(targets) - squash(before))
        if terms.per_sequence is not None:
            firsts = [0, *accumulate(terms.per_sequence[:-1].tolist())]
            means = np.add.reduceat(errors, firsts) / terms.per_sequence
            errors = terms.max_share * np.maximum.reduceat(errors, firsts) + (1 - terms.max_share) * means
        priorities.append(errors)
    return np.concatenate(priorities) if len(priorities) > 1 else errors


def field_name(role: str, part: ArraySpec) -> str:
    """Name the field that holds one part of an item's `obs` or `next_obs`."""
    return f"{role}/{part.name}" if part.name else role


def pool_name(part: ArraySpec) -> str:
    return part.name or "frames"


def frame_indices(part: ArraySpec, steps: Array) -> Array:
    """Return where in a block's pool the observations of these steps are."""
    return steps[..., None] + np.arange(part.shape[0]) if part.stacked else steps
