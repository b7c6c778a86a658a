"""What all adders share: a trajectory for each environment, the items made from it, and their initial priorities."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from apex.core.arrays import Array
from apex.core.spaces import ArraySpec
from apex.core.steps import Memory, PolicyOutput, TimeStep
from apex.replay.blocks import Block, Layout


@dataclass(frozen=True, eq=False)
class Unvalued:
    """Observations that the policy has not acted on, so that their values are not known yet."""

    observations: Array
    memory: Memory | None = None
    """What a recurrent policy would bring to them."""


class TdErrors(NamedTuple):
    """The terms of a block's TD errors. Error i is `returns[i] + discounts[i] * table[after[i]] - table[before[i]]`.

    The table holds `values`, followed by the state values of all that is `unvalued`.
    """

    returns: Array
    discounts: Array
    before: Array
    after: Array
    values: Array
    unvalued: tuple[Unvalued, ...]
    max_share: float | None = None
    """If the errors are of one sequence, the weight of the largest against their mean. Otherwise each is an item's."""


@dataclass(frozen=True)
class Items:
    """The content of one block. The column of a pooled field holds indices into its pool."""

    columns: dict[str, Array]
    pools: dict[str, Array]
    td_errors: TdErrors
    intervened: Array | None = None
    """The numbers of the items that hold an action which was not the policy's, if there are any."""

    def __len__(self) -> int:
        return len(self.columns["action"])

    def pack(self, layout: Layout) -> Block:
        return Block(layout.pack(self.columns, self.pools), len(self))

    def pack_only(self, numbers: Array, layout: Layout) -> Block:
        """Pack some of the items, with the rows of the pools that they use."""
        columns = {name: column[numbers] for name, column in self.columns.items()}
        pools = {}
        for pool in layout.pools:
            names = [name for name, stored in layout.fields.items() if stored.pool == pool]
            used, indices = np.unique([columns[name] for name in names], return_inverse=True)
            pools[pool] = self.pools[pool][used]
            columns.update(zip(names, indices.reshape(len(names), *columns[names[0]].shape), strict=True))
        return Block(layout.pack(columns, pools), len(numbers))


@dataclass
class Trajectory:
    """The recent steps of one environment's episode."""

    observations: list[Array]
    """The first one, then one more for each step."""
    states: list[Array]
    """A recurrent policy's state at each observation. Otherwise it is empty."""
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    intervened: list[bool] = field(default_factory=list)
    action_values: list[float] = field(default_factory=list)
    state_values: list[float] = field(default_factory=list)
    start: int = 0
    """The first step that has yet to begin an item. Those before it are kept for a sequence's burn-in."""
    dropped_step: tuple[Any, float] | None = None
    """The action and the reward that led to the first observation, unless that is the episode's first."""
    terminated: bool = False
    unvalued: tuple[Unvalued, ...] = ()
    """The final observation, if the episode was cut short."""

    def drop(self, count: int) -> None:
        """Forget the oldest steps."""
        if 0 < count <= len(self.actions):
            self.dropped_step = self.actions[count - 1], self.rewards[count - 1]
        del self.observations[:count], self.states[:count]
        del self.actions[:count], self.rewards[:count], self.intervened[:count]
        del self.action_values[:count], self.state_values[:count]


class Adder(ABC):
    """Turns steps into items. Every valid step ends up in an item, and no item reaches across an episode's end.

    How items fall into blocks never changes the items themselves.
    """

    def __init__(self, steps_per_block: int) -> None:
        """A block is taken from a trajectory once that has so many steps from its `start` on."""
        self._steps_per_block = steps_per_block
        self._trajectories: dict[int, Trajectory] = {}

    def add(self, observations: Array, output: PolicyOutput, step: TimeStep) -> list[Items]:
        """Add a step, and return the blocks that it has filled or ended.

        `observations` are those that were acted on. All three have the same rows, and the rewards are already shaped.
        """
        blocks = []
        has_endings = step.final_observations is not None
        rows = zip(
            step.env_ids.tolist(),
            step.valid.tolist(),
            step.actions.tolist(),
            step.rewards.tolist(),
            step.intervened.tolist(),
            output.action_values.tolist(),
            output.state_values.tolist(),
            strict=True,
        )
        for row, (env_id, is_valid, action, reward, intervened, action_value, state_value) in enumerate(rows):
            trajectory = self._trajectories.get(env_id)
            if not is_valid:
                if trajectory:
                    blocks += self._end(env_id, terminated=False)
                continue
            if not trajectory:
                states = [] if output.states is None else [output.states[row]]
                trajectory = self._trajectories[env_id] = Trajectory([observations[row]], states)
            is_last = has_endings and (step.terminated[row] or step.truncated[row])
            trajectory.observations.append(step.next_observation(row) if is_last else step.observations[row])
            trajectory.actions.append(action)
            trajectory.rewards.append(reward)
            trajectory.intervened.append(intervened)
            trajectory.action_values.append(action_value)
            trajectory.state_values.append(state_value)
            if output.next_states is not None:
                trajectory.states.append(output.next_states[row])
            if is_last:
                blocks += self._end(env_id, terminated=bool(step.terminated[row]))
            elif len(trajectory.actions) >= trajectory.start + self._steps_per_block:
                blocks.append(self._take_block(env_id))
        return blocks

    def close_blocks(self) -> list[Items]:
        """Return the items that are complete, but still wait for their block to fill."""
        return []

    def finish(self) -> list[Items]:
        """Cut every episode where it stands, and return all that is left."""
        return [items for env_id in list(self._trajectories) for items in self._end(env_id, terminated=False)]

    @abstractmethod
    def _take_block(self, env_id: int) -> Items:
        """Make a block of the steps from the trajectory's `start` on, and move past them."""

    def _end(self, env_id: int, *, terminated: bool) -> list[Items]:
        """Remove a trajectory, and return it as items."""
        trajectory = self._trajectories[env_id]
        trajectory.terminated = terminated
        if terminated:
            trajectory.state_values.append(0.0)
        else:
            memory = None
            if trajectory.states and trajectory.actions:
                last = trajectory.states[-1:], trajectory.actions[-1:], trajectory.rewards[-1:]
                memory = Memory(*map(np.array, last))
            trajectory.unvalued = (Unvalued(np.array(trajectory.observations[-1])[None], memory),)
        blocks = []
        while trajectory.start < len(trajectory.actions):
            blocks.append(self._take_block(env_id))
        del self._trajectories[env_id]
        return blocks


def initial_priorities(
    blocks: Sequence[Items],
    state_values: Callable[[Array, Memory | None], Array],
    *,
    normalize: Callable[[Array], Array] = np.asarray,
    squash: Callable[[Array], Array] = np.asarray,
) -> Array:
    """Return the absolute TD error of each item in some blocks, mostly from values that were computed for acting.

    `state_values` gives the missing ones. `normalize` brings a return into the unit of the values, and `squash` is
    applied to both sides of the difference.
    """
    computed: dict[Unvalued, Array] = {}
    priorities = []
    for block in blocks:
        terms = block.td_errors
        table = terms.values
        for unvalued in terms.unvalued:
            if unvalued not in computed:  # The last blocks of an episode share its final observation.
                computed[unvalued] = state_values(unvalued.observations, unvalued.memory)
            table = np.concatenate([table, computed[unvalued]])
        targets = normalize(terms.returns) + terms.discounts * table.take(terms.after)
        errors = np.abs(squash(targets) - squash(table.take(terms.before)))
        if terms.max_share is not None:
            errors = np.array([terms.max_share * errors.max() + (1 - terms.max_share) * errors.mean()])
        priorities.append(errors)
    return np.concatenate(priorities)


def field_name(role: str, part: ArraySpec) -> str:
    """Name the field that holds one part of an item's `obs` or `next_obs`."""
    return f"{role}/{part.name}" if part.name else role


def pool_name(part: ArraySpec) -> str:
    return part.name or "frames"


def frames(part: ArraySpec, observations: list[Array]) -> Array:
    """Return one part of consecutive observations. Of stacks, that is the first, and each other's newest frame."""
    values = [observation[part.name] for observation in observations] if part.name else observations
    return np.array([*values[0][:-1], *(value[-1] for value in values)] if part.stacked else values)


def frame_indices(part: ArraySpec, steps: Array) -> Array:
    """Return where in `frames` the observations of these steps are."""
    return steps[:, None] + np.arange(part.shape[0]) if part.stacked else steps
