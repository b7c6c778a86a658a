"""Steps to overlapping sequences, each with the recurrent state that it starts from. See docs/format.md."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from apex.adders.adder import Items, TrajectoryAdder
from apex.adders.frames import field_name, frame_indices, frames, pool_name
from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import NO_ACTION, Memory, PolicyOutput, TimeStep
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
    """The target of learnt step t is `n_step_return[t] + discount[t] * value(obs[next_step[t]])`, where `mask[t]`."""
    seen, learnt = (windows.size,), (windows.length,)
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


@dataclass
class _Trail:
    """The steps of one environment that a sequence still needs. The first four lists have an entry per observation."""

    observations: list[Array]
    states: list[Array]
    last_actions: list[Any]
    last_rewards: list[float]
    action_values: list[float] = field(default_factory=list)
    state_values: list[float] = field(default_factory=list)
    intervened: list[bool] = field(default_factory=list)
    start: int = 0
    """The first learnt step of the next sequence. What lies before it is its burn-in."""


class SequenceAdder(TrajectoryAdder[_Trail]):
    """An `Adder` for a recurrent policy.

    A sequence starts at every `period`-th step of an episode, and is a block by itself. `evaluate` gives the state
    value of an episode's last observation. A first priority mixes the highest and the mean of the squashed TD errors.
    """

    def __init__(
        self,
        spaces: EnvironmentSpec,
        windows: SequenceSpec,
        *,
        gamma: float,
        max_share: float,
        evaluate: Callable[[Array, Memory], Array],
        shape_rewards: Callable[[Array], Array] = np.asarray,
        normalize: Callable[[Array], Array] = np.asarray,
        squash: Callable[[Array], Array] = np.asarray,
    ) -> None:
        self._parts = spaces.leaves
        self._windows = windows
        self._powers = gamma ** np.arange(windows.n + 1)
        self._max_share = max_share
        self._evaluate = evaluate
        self._shape_rewards = shape_rewards
        self._normalize = normalize
        self._squash = squash
        self._no_action = np.full(spaces.action_shape, NO_ACTION).tolist()
        self._trails: dict[int, _Trail] = {}

    def add(self, observations: Array, decision: PolicyOutput, outcome: TimeStep) -> list[Items]:
        if not len(observations):
            return self._cut(outcome.cut_slots)
        assert decision.states is not None and decision.next_states is not None
        blocks = []
        actions, rewards = decision.actions.tolist(), self._shape_rewards(outcome.rewards).tolist()
        action_values, state_values = decision.action_values.tolist(), decision.state_values.tolist()
        for row, (slot, action) in enumerate(zip(outcome.row_slots, actions, strict=True)):
            if row in outcome.idle:
                continue
            if slot not in self._trails:
                self._trails[slot] = _Trail([observations[row]], [decision.states[row]], [self._no_action], [0.0])
            trail = self._trails[slot]
            if row in outcome.failures:
                blocks += self._end(slot, last_value=state_values[row], terminal=False)
                continue
            ending = outcome.endings.get(row)
            trail.observations.append(ending.observation if ending else outcome.observations[row])
            trail.states.append(decision.next_states[row])
            trail.last_actions.append(action)
            trail.last_rewards.append(rewards[row])
            trail.action_values.append(action_values[row])
            trail.state_values.append(state_values[row])
            trail.intervened.append(row in outcome.interventions)
            if ending:
                last_value = 0.0 if ending.terminal else self._last_value(trail)
                blocks += self._end(slot, last_value=last_value, terminal=ending.terminal)
            elif len(trail.state_values) == trail.start + self._windows.length + self._windows.n:
                blocks.append(self._take(trail, terminal=False))
        return blocks + self._cut(outcome.cut_slots)

    def close_blocks(self) -> list[Items]:
        return []

    def _last_value(self, trail: _Trail) -> float:
        memory = Memory(*(np.array(steps[-1:]) for steps in (trail.states, trail.last_actions, trail.last_rewards)))
        return float(self._evaluate(np.array(trail.observations[-1])[None], memory)[0])

    def _end(self, slot: int, *, last_value: float, terminal: bool) -> list[Items]:
        trail = self._trails.pop(slot)
        trail.state_values.append(last_value)
        blocks = []
        while trail.start < len(trail.action_values):
            blocks.append(self._take(trail, terminal=terminal))
        return blocks

    def _take(self, trail: _Trail, *, terminal: bool) -> Items:
        """The sequence at `trail.start`. Its padding repeats the nearest observation, so every value is a legal one."""
        windows, start, taken = self._windows, trail.start, len(trail.action_values)
        last = min(taken, start + windows.length + windows.n - 1)
        seen = (start - windows.burn_in + np.arange(windows.size)).clip(0, last)
        mask = start + np.arange(windows.length) < taken
        steps = np.minimum(start + np.arange(windows.length), taken - 1)
        ends = np.minimum(steps + windows.n, last)
        rewards = np.array(trail.last_rewards[1:] + [0.0] * windows.n)
        returns = rewards[steps[:, None] + np.arange(windows.n)] @ self._powers[:-1]
        discounts = np.where(terminal & (ends == taken), 0, self._powers[ends - steps])
        targets = self._normalize(returns) + discounts * np.take(trail.state_values, ends)
        errors = np.abs(self._squash(targets) - self._squash(np.take(trail.action_values, steps)))[mask]
        columns = {
            "last_action": np.take(trail.last_actions, seen, axis=0),
            "last_reward": np.take(trail.last_rewards, seen),
            "action": np.take(trail.last_actions, steps + 1, axis=0),
            "n_step_return": returns * mask,
            "discount": discounts * mask,
            "next_step": ends - start + windows.burn_in,
            "mask": mask,
            "burn_in": np.array(start),
            "recurrent_state": trail.states[0],
        }
        pools = {}
        for part in self._parts:
            rows, indices = frames(part, trail.observations[: last + 1]), frame_indices(part, seen)
            columns[field_name("obs", part)] = indices if part.stacked else rows[indices]
            pools[pool_name(part)] = rows
        intervened = np.zeros(1, int) if any(trail.intervened[start : start + windows.length]) else None
        self._advance(trail)
        priority = self._max_share * errors.max() + (1 - self._max_share) * errors.mean()
        return Items({name: column[None] for name, column in columns.items()}, pools, np.array([priority]), intervened)

    def _advance(self, trail: _Trail) -> None:
        spent = max(0, trail.start + self._windows.period - self._windows.burn_in)
        trail.start += self._windows.period - spent
        for steps in (trail.observations, trail.states, trail.last_actions, trail.last_rewards):
            del steps[:spent]
        del trail.action_values[:spent], trail.state_values[:spent], trail.intervened[:spent]
