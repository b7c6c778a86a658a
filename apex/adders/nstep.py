"""Steps to n-step transitions, with first priorities from the values that the actor computed anyway."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from apex.adders.adder import Items, TrajectoryAdder
from apex.adders.frames import field_name, frame_indices, frames, needed_frames, pool_name
from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import PolicyOutput, TimeStep
from apex.replay.blocks import Field, Layout


def transition_fields(spaces: EnvironmentSpec) -> dict[str, Field]:
    """The target of a transition is `n_step_return + discount * value(next_obs)`, so it needs no done flag."""
    action = Field(spaces.action_shape, "float32" if spaces.bounds else "int64")
    fields = {"action": action, "n_step_return": Field((), "float32"), "discount": Field((), "float32")}
    for part in spaces.leaves:
        stored = Field(part.shape, part.dtype, pool=pool_name(part), stack_axes=int(part.stacked))
        fields |= {field_name(role, part): stored for role in ("obs", "next_obs")}
    return fields


@dataclass
class Trajectory:
    """The steps of one environment that are not yet in a block."""

    observations: list[Array]
    """The first one, then one more per step."""
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    action_values: list[float] = field(default_factory=list)
    state_values: list[float] = field(default_factory=list)
    intervened: list[bool] = field(default_factory=list)


class _Windows(NamedTuple):
    """What the transitions of a block owe to their positions alone."""

    steps: Array
    ends: Array
    discounts: Array
    indices: dict[str, Array]
    """The columns of the observations."""


class NStepAdder(TrajectoryAdder[Trajectory]):
    """An `Adder` of n-step transitions.

    `evaluate` gives the state values of observations that the policy never acted on: an episode's last.
    A first priority is `|squash(target) - squash(action_value)|`, where the return in the target has been
    brought into the values' unit by `normalize`.
    """

    def __init__(
        self,
        spaces: EnvironmentSpec,
        *,
        n: int,
        gamma: float,
        block_items: int,
        evaluate: Callable[[Array], Array],
        shape_rewards: Callable[[Array], Array] = np.asarray,
        normalize: Callable[[Array], Array] = np.asarray,
        squash: Callable[[Array], Array] = np.asarray,
    ) -> None:
        self._parts = spaces.leaves
        self._n = n
        self._powers = gamma ** np.arange(n + 1)
        layout = Layout(transition_fields(spaces))
        self._block_items = min(block_items, layout.most_items(n))
        self._hold = self._block_items + n
        self._is_camera = layout.is_camera
        self._evaluate = evaluate
        self._shape_rewards = shape_rewards
        self._normalize = normalize
        self._squash = squash
        self._windows = lru_cache(256)(self._make_windows)
        self._trails: dict[int, Trajectory] = {}

    def add(self, observations: Array, decision: PolicyOutput, outcome: TimeStep) -> list[Items]:
        if not len(observations):
            return self._cut(outcome.cut_slots)
        blocks = []
        steps = zip(
            outcome.row_slots,
            decision.actions.tolist(),
            self._shape_rewards(outcome.rewards).tolist(),
            decision.action_values.tolist(),
            decision.state_values.tolist(),
            strict=True,
        )
        for row, (slot, action, reward, action_value, state_value) in enumerate(steps):
            if row in outcome.idle:
                continue
            if slot not in self._trails:
                self._trails[slot] = Trajectory([observations[row]])
            trail = self._trails[slot]
            if row in outcome.failures:
                blocks += self._end(slot, last_value=state_value, terminal=False)
                continue
            ending = outcome.endings.get(row)
            trail.observations.append(ending.observation if ending else outcome.observations[row])
            trail.intervened.append(row in outcome.interventions)
            trail.actions.append(action)
            trail.rewards.append(reward)
            trail.action_values.append(action_value)
            trail.state_values.append(state_value)
            if ending:
                last_value = 0.0 if ending.terminal else self._last_value(trail)
                blocks += self._end(slot, last_value=last_value, terminal=ending.terminal)
            elif len(trail.actions) >= self._hold:
                blocks.append(self._take(trail, self._block_items))
        return blocks + self._cut(outcome.cut_slots)

    def close_blocks(self) -> list[Items]:
        return [self._take(trail, count) for trail in self._trails.values() if (count := self._complete(trail)) > 0]

    def _complete(self, trail: Trajectory) -> int:
        """A transition is complete once the policy has valued the observation n steps on."""
        return len(trail.state_values) - self._n

    def _last_value(self, trail: Trajectory) -> float:
        return float(self._evaluate(np.array(trail.observations[-1])[None])[0])

    def _end(self, slot: int, *, last_value: float, terminal: bool) -> list[Items]:
        trail = self._trails.pop(slot)
        trail.state_values.append(last_value)
        blocks = []
        while trail.actions:
            blocks.append(self._take(trail, min(len(trail.actions), self._block_items), terminal=terminal))
        return blocks

    def _take(self, trail: Trajectory, count: int, *, terminal: bool = False) -> Items:
        """Remove the trail's first `count` steps, as transitions."""
        items = self._items(trail, count, terminal=terminal)
        for steps in vars(trail).values():
            del steps[:count]
        if self._is_camera:
            self._drop_spare_frames(items)
        return items

    def _items(self, trail: Trajectory, count: int, *, terminal: bool) -> Items:
        """A window stops short at the trail's end."""
        available = min(len(trail.rewards), count + self._n)
        windows = self._windows(count, available, terminal and available == len(trail.rewards))
        rewards = np.array(trail.rewards[:available] + [0.0] * self._n)
        returns = np.add.reduce(rewards.take(windows.steps) * self._powers[:-1], axis=1)
        targets = self._normalize(returns) + windows.discounts * np.array(trail.state_values).take(windows.ends)
        seen = trail.observations[: int(windows.ends[-1]) + 1]
        return Items(
            columns={
                **windows.indices,
                "action": np.array(trail.actions[:count]),
                "n_step_return": returns,
                "discount": windows.discounts,
            },
            pools={pool_name(part): frames(part, seen) for part in self._parts},
            priorities=np.abs(self._squash(targets) - self._squash(np.array(trail.action_values[:count]))),
            intervened=np.flatnonzero(flags) if any(flags := trail.intervened[:count]) else None,
        )

    def _drop_spare_frames(self, items: Items) -> None:
        for part in self._parts:
            pool, names = pool_name(part), [field_name(role, part) for role in ("obs", "next_obs")]
            indices = np.array([items.columns[name] for name in names])
            items.pools[pool], indices = needed_frames(part, items.pools[pool], indices)
            items.columns.update(zip(names, indices, strict=True))

    def _make_windows(self, count: int, available: int, terminal: bool) -> _Windows:
        starts = np.arange(count)
        ends = np.minimum(starts + self._n, available)
        discounts = np.where(terminal & (ends == available), 0, self._powers[ends - starts])
        return _Windows(starts[:, None] + np.arange(self._n), ends, discounts, self._indices(starts, ends))

    def _indices(self, starts: Array, ends: Array) -> dict[str, Array]:
        return {
            field_name(role, part): frame_indices(part, at)
            for part in self._parts
            for role, at in (("obs", starts), ("next_obs", ends))
        }
