"""The recent steps of every environment, in tables that a whole batch is written to and read from at once."""

from typing import NamedTuple

import numpy as np

from apex.core.arrays import Array
from apex.core.spaces import ArraySpec, EnvironmentSpec
from apex.core.steps import PolicyOutput, TimeStep


class Stretches(NamedTuple):
    """The parts of trajectories from which blocks are made. Each reaches from a block's first step to the newest."""

    env_ids: Array
    places: Array
    """Where the first step is in the tables."""
    lengths: Array
    terminated: Array
    is_cut: Array
    """Whether the episode has ended without terminating, so that its final observation has a value."""

    def only(self, index: int) -> "Stretches":
        return Stretches(*(array[index : index + 1] for array in self))


class Trajectories:
    """Holds, for each environment id, the steps of its episode that have yet to begin an item.

    Each id has a ring of places in every table. A place holds a step and the observation before it, and the place after
    the newest step holds the observation that this led to. Of a stack, a place holds only the newest frame.
    The next step of a trajectory is `stride` places on, and `read` wraps around.
    """

    def __init__(self, spaces: EnvironmentSpec, *, steps: int, history: int = 0, state_size: int | None = None) -> None:
        """It has room for `steps` at first. The last `history` steps that were dropped can still be read."""
        self.stride = 0
        self.lengths = np.zeros(0, np.int64)
        self.has_interventions = False
        self._firsts = np.zeros(0, np.int64)
        self._ends = np.zeros(0, np.int64)
        """Each id's place for its next step."""
        self._following = np.zeros(0, np.int64)
        """The place that comes after each."""
        self._began_at = np.zeros(0, np.int64)
        """For each id, the number of the `append` in which its episode began."""
        self._appends = 0
        self._episode_steps = np.zeros(0, np.int64)
        """Counted only for a recurrent policy."""
        self._spaces = spaces
        self._history = history + max(map(depth_of, spaces.leaves)) - 1
        self._steps = steps
        self._is_recurrent = state_size is not None
        self._tables: dict[str, Array] = {
            "action": np.zeros((0, *spaces.action_shape), np.float32 if spaces.bounds else np.int32),
            "reward": np.zeros(0),
            "intervened": np.zeros(0, bool),
            "action_value": np.zeros(0),
            "state_value": np.zeros(0),
            "state": np.zeros((0, state_size or 0), np.float32),
        }
        self._frames = {part.name: np.zeros((0, *part.frame_shape), part.dtype) for part in spaces.leaves}

    def append(self, observations: Array, output: PolicyOutput, step: TimeStep) -> Array:
        """Add a step to the trajectory of each valid row. Returns the length of each row's trajectory."""
        env_ids = step.env_ids
        try:
            lengths: Array = self.lengths[env_ids]
        except IndexError:
            self._grow(max(2 * self.stride, int(env_ids.max()) + 1), self._steps)
            lengths = self.lengths[env_ids]
        tables = self._tables
        places = self._ends[env_ids]
        following = self._ends[env_ids] = self._following[places]
        self._appends += 1
        if np.count_nonzero(lengths) < len(lengths):
            rows = (lengths == 0).nonzero()[0]
            self._begin(env_ids[rows], places[rows], observations.take(rows, 0))
            if self._is_recurrent:
                tables["state"][places[rows]] = output.states[rows]  # type: ignore[index]

        # A row that is not valid is written too. That is beyond its trajectory's end, and the last before `clear`.
        tables["action"][places] = step.actions
        tables["reward"][places] = step.rewards
        if self.has_interventions or np.count_nonzero(step.intervened):
            self.has_interventions = True
            tables["intervened"][places] = step.intervened
        tables["action_value"][places] = output.action_values
        tables["state_value"][places] = output.state_values
        if self._is_recurrent:
            tables["state"][following] = output.next_states
            self._episode_steps[env_ids] = np.where(lengths, self._episode_steps[env_ids], 0) + step.valid
        self._write_newest(following, step.observations)
        if step.final_observations is not None:
            ending = (step.terminated | step.truncated).nonzero()[0]
            self._write_newest(following[ending], step.final_observations.take(ending, 0))
        lengths += step.valid
        self.lengths[env_ids] = lengths
        return lengths

    def make_room(self) -> None:
        """Make sure that every trajectory can take another step."""
        if self.lengths.max(initial=0) >= self._steps:
            self._grow(self.stride, 2 * self._steps)

    def ages(self, stretches: Stretches) -> Array:
        """Return the steps of each stretch's episode that came before it."""
        ages: Array = self._episode_steps[stretches.env_ids] - stretches.lengths
        return ages

    def open_ids(self) -> Array:
        """Return the ids whose trajectories have steps, in the order in which their episodes began."""
        env_ids = self.lengths.nonzero()[0]
        return env_ids[self._began_at[env_ids].argsort(kind="stable")]

    def stretches(self, env_ids: Array, terminated: Array | None = None, is_cut: Array | None = None) -> Stretches:
        """Describe the whole trajectories of these environments. By default, their episodes go on."""
        if terminated is None or is_cut is None:
            terminated = is_cut = np.zeros(len(env_ids), bool)
        return Stretches(env_ids, self._firsts[env_ids], self.lengths[env_ids], terminated, is_cut)

    def drop(self, env_ids: Array, steps: Array | int) -> None:
        """Move past the oldest steps."""
        self._firsts[env_ids] = (self._firsts[env_ids] + steps * self.stride) % len(self._following)
        self.lengths[env_ids] -= steps

    def clear(self, env_ids: Array) -> None:
        """Have the next step of these environments begin an episode."""
        self.lengths[env_ids] = 0

    def read(self, table: str, places: Array) -> Array:
        return self._tables[table].take(places, 0, mode="wrap")

    def frames(self, part: ArraySpec, places: Array) -> Array:
        return self._frames[part.name].take(places, 0, mode="wrap")

    def pool(self, part: ArraySpec, places: Array, counts: Array) -> tuple[Array, Array]:
        """Return the frames of `counts` consecutive observations from each place on, and how many each place has."""
        earlier = depth_of(part) - 1
        if earlier:
            places = places - earlier * self.stride
            counts = counts + earlier
        starts = (places - (counts.cumsum() - counts) * self.stride).repeat(counts)
        return self.frames(part, starts + np.arange(0, len(starts) * self.stride, self.stride)), counts

    def observations(self, places: Array) -> Array:
        """Return whole observations, as the policy sees them."""
        observations = self._spaces.empty(len(places))
        for part in self._spaces.leaves:
            part.of(observations)[:] = self.frames(part, self._stacks(part, places))
        return observations

    def _stacks(self, part: ArraySpec, places: Array) -> Array:
        """Return the places of the frames that make up the observations at `places`."""
        return places[:, None] + np.arange(1 - part.shape[0], 1) * self.stride if part.stacked else places

    def _begin(self, env_ids: Array, places: Array, observations: Array) -> None:
        self._firsts[env_ids] = places
        self._began_at[env_ids] = self._appends
        for part in self._spaces.leaves:  # A negative index wraps around by itself.
            self._frames[part.name][self._stacks(part, places)] = part.of(observations)

    def _write_newest(self, places: Array, observations: Array) -> None:
        for part in self._spaces.leaves:
            values = part.of(observations)
            self._frames[part.name][places] = values[:, -1] if part.stacked else values

    def _grow(self, ids: int, steps: int) -> None:
        """Move everything into tables for so many ids, and so many steps of each."""
        held = self._firsts + np.arange(-self._history, self._steps + 1)[:, None] * self.stride

        def grown(table: Array) -> Array:
            rings = np.zeros((self._history + steps + 2, ids, *table.shape[1:]), table.dtype)
            rings[: len(held), : self.stride] = table.take(held, 0, mode="wrap")
            return rings.reshape(len(rings) * ids, *table.shape[1:])

        self._tables = {name: grown(table) for name, table in self._tables.items()}
        self._frames = {name: grown(table) for name, table in self._frames.items()}
        self.lengths = np.pad(self.lengths, (0, ids - self.stride))
        self._episode_steps = np.pad(self._episode_steps, (0, ids - self.stride))
        self._began_at = np.pad(self._began_at, (0, ids - self.stride))
        self._firsts = self._history * ids + np.arange(ids)
        self._ends = self._firsts + self.lengths * ids
        self._following = np.roll(np.arange(len(self._tables["reward"])), -ids)
        self.stride = ids
        self._steps = steps


def depth_of(part: ArraySpec) -> int:
    """The frames in one observation of this part."""
    return part.shape[0] if part.stacked else 1


def enumerate_ranges(counts: Array) -> tuple[Array, Array]:
    """Return `i` and `j` for each `j` in `range(counts[i])`, in that order."""
    owners = np.arange(len(counts)).repeat(counts)
    offsets = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    return owners, offsets
