"""Turns steps into overlapping sequences, each with the recurrent state that it starts from. See docs/format.md."""

from dataclasses import dataclass

import numpy as np

from apex.adders.adder import Adder, Items, field_name, frame_indices, pool_name
from apex.adders.trajectories import Stretches, Trajectories
from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import NO_ACTION, Memory
from apex.replay.blocks import Field


@dataclass(frozen=True, kw_only=True)
class SequenceSpec:
    """A window is `burn_in` steps that warm the state up, `length` that are learnt from, and `n` to bootstrap from."""

    burn_in: int
    length: int
    n: int
    period: int
    """The steps from one window to the next."""
    state_size: int

    @property
    def size(self) -> int:
        return self.burn_in + self.length + self.n


def sequence_fields(spaces: EnvironmentSpec, windows: SequenceSpec) -> dict[str, Field]:
    """Describe a sequence.

    The target of learnt step t is `n_step_return[t] + discount[t] * value(obs[next_step[t]])`, where `mask[t]`.
    """
    seen = (windows.size,)
    learnt = (windows.length,)
    fields = {
        "last_action": Field((*seen, *spaces.action_shape), "int32"),
        "last_reward": Field(seen, "float32"),
        "action": Field((*learnt, *spaces.action_shape), "int64"),
        "n_step_return": Field(learnt, "float32"),
        "discount": Field(learnt, "float32"),
        "next_step": Field(learnt, "int32"),
        "mask": Field(learnt, "bool"),
        "burn_in": Field((), "int32"),
    }
    if windows.state_size:
        fields["recurrent_state"] = Field((windows.state_size,), "float32")
    for part in spaces.leaves:
        pool, axes = (pool_name(part), 2) if part.stacked else (None, 0)
        fields[field_name("obs", part)] = Field((*seen, *part.shape), part.dtype, pool=pool, stack_axes=axes)
    return fields


class SequenceAdder(Adder):
    """Starts a sequence at every `period`-th step of an episode. Each is a block by itself.

    Its initial priority is `max_share` of its largest TD error, and the rest of their mean.
    """

    def __init__(self, spaces: EnvironmentSpec, windows: SequenceSpec, *, gamma: float, max_share: float) -> None:
        due = windows.length + windows.n
        # The step before the burn-in gives the first `last_action` and `last_reward`.
        trajectories = Trajectories(spaces, steps=due, history=windows.burn_in + 1, state_size=windows.state_size)
        super().__init__(spaces, trajectories, n=windows.n, gamma=gamma, due=due, period=windows.period)
        self._windows = windows
        self._max_share = max_share

    def _make_items(self, stretches: Stretches) -> list[Items]:
        """Make one sequence of each. Its padding repeats the nearest observation, so that every value is a legal one.

        Steps are counted from the first that is learnt from, so those of the burn-in are negative.
        """
        windows = self._windows
        trajectories = self._trajectories
        stride = trajectories.stride
        firsts = stretches.places[:, None]
        ages = trajectories.ages(stretches)
        burn_ins = np.minimum(ages, windows.burn_in)
        lasts = np.minimum(stretches.lengths, windows.length + windows.n - 1)
        seen = (np.arange(windows.size) - windows.burn_in).clip(-burn_ins[:, None], lasts[:, None])
        mask = np.arange(windows.length) < stretches.lengths[:, None]
        learnt = mask.sum(1)
        td_errors, places, ends = self._td_errors(stretches, *mask.nonzero())
        # For each learnt step, and for the padding after the last, where that step is among those of all sequences.
        nearest = mask.cumsum().reshape(mask.shape) - 1

        previous = firsts + (seen - 1) * stride
        begins_episode = seen == -ages[:, None]
        last_actions = trajectories.read("action", previous)
        last_actions[begins_episode] = NO_ACTION
        columns = {
            "last_action": last_actions,
            "last_reward": np.where(begins_episode, 0, trajectories.read("reward", previous)),
            "action": trajectories.read("action", places[nearest]),
            "n_step_return": td_errors.returns[nearest] * mask,
            "discount": td_errors.discounts[nearest] * mask,
            "next_step": ends[nearest] + windows.burn_in,
            "mask": mask,
            "burn_in": burn_ins,
            "recurrent_state": trajectories.read("state", stretches.places - burn_ins * stride),
        }
        pools = {}
        pool_sizes = {}
        for part in self._spaces.leaves:
            if part.stacked:
                pool = trajectories.pool(part, stretches.places - burn_ins * stride, burn_ins + lasts + 1)
                pools[pool_name(part)], pool_sizes[pool_name(part)] = pool
                columns[field_name("obs", part)] = frame_indices(part, seen + burn_ins[:, None])
            else:
                columns[field_name("obs", part)] = trajectories.frames(part, firsts + seen * stride)
        td_errors = td_errors._replace(per_sequence=learnt, max_share=self._max_share)
        intervened = np.flatnonzero(trajectories.read("intervened", places[nearest]).any(1))
        return [Items(columns, pools, np.ones(len(mask), int), pool_sizes, td_errors, intervened)]

    def _memory(self, places: Array) -> Memory:
        read = self._trajectories.read
        previous = places - self._trajectories.stride
        return Memory(read("state", places), read("action", previous).astype(np.int64), read("reward", previous))
