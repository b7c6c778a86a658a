"""Turns steps into overlapping sequences, each with the recurrent state that it starts from. See docs/format.md."""

from dataclasses import dataclass

import numpy as np

from apex.adders.adder import Adder, Items, TdErrors, field_name, frame_indices, frames, pool_name
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import NO_ACTION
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
        super().__init__(windows.length + windows.n)
        self._parts = spaces.leaves
        self._windows = windows
        self._powers = gamma ** np.arange(windows.n + 1)
        self._max_share = max_share
        self._no_action = np.full(spaces.action_shape, NO_ACTION).tolist()

    def _take_block(self, env_id: int) -> Items:
        """Make one sequence. Its padding repeats the nearest observation, so that every value is a legal one."""
        trajectory = self._trajectories[env_id]
        windows = self._windows
        start = trajectory.start
        taken = len(trajectory.actions)
        last = min(taken, start + windows.length + windows.n - 1)
        seen = (start - windows.burn_in + np.arange(windows.size)).clip(0, last)
        mask = start + np.arange(windows.length) < taken
        steps = np.minimum(start + np.arange(windows.length), taken - 1)
        ends = np.minimum(steps + windows.n, last)
        rewards = np.array(trajectory.rewards + [0.0] * windows.n)
        returns = rewards[steps[:, None] + np.arange(windows.n)] @ self._powers[:-1]
        discounts = np.where(trajectory.terminated & (ends == taken), 0, self._powers[ends - steps])
        first_action, first_reward = trajectory.dropped_step or (self._no_action, 0.0)
        last_actions = np.array([first_action, *trajectory.actions])
        columns = {
            "last_action": last_actions[seen],
            "last_reward": np.take([first_reward, *trajectory.rewards], seen),
            "action": last_actions[steps + 1],
            "n_step_return": returns * mask,
            "discount": discounts * mask,
            "next_step": ends - start + windows.burn_in,
            "mask": mask,
            "burn_in": np.array(start),
            "recurrent_state": trajectory.states[0],
        }
        pools = {}
        for part in self._parts:
            pool = pools[pool_name(part)] = frames(part, trajectory.observations[: last + 1])
            indices = frame_indices(part, seen)
            columns[field_name("obs", part)] = indices if part.stacked else pool[indices]
        td_errors = TdErrors(
            returns[mask],
            discounts[mask],
            before=steps[mask],
            after=taken + ends[mask],
            values=np.array(trajectory.action_values + trajectory.state_values),
            unvalued=trajectory.unvalued,
            max_share=self._max_share,
        )
        intervened = np.zeros(1, int) if any(trajectory.intervened[start : start + windows.length]) else None

        spent = max(0, start + windows.period - windows.burn_in)
        trajectory.start += windows.period - spent
        trajectory.drop(spent)
        return Items({name: column[None] for name, column in columns.items()}, pools, td_errors, intervened)
