"""Sums up what an actor's policy does and gets, for metrics.csv: its actions, and its discounted returns."""

import math
from collections.abc import Callable

import numpy as np

from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import TimeStep

_STEPS = 1000
"""In one summary."""
_MOST_SHARES, _MOST_ELEMENTS = 32, 8


class ActorStatistics:
    def __init__(self, spaces: EnvironmentSpec, gamma: float, shape_rewards: Callable[[Array], Array]) -> None:
        self.summary: dict[str, float] = {}
        self._spaces = spaces
        self._returns = ObtainedReturns(gamma)
        self._shape_rewards = shape_rewards
        self._actions: list[Array] = []
        self._steps = 0

    def add(self, actions: Array, outcome: TimeStep, first_slot: int) -> None:
        self._returns.add(self._shape_rewards(outcome.rewards), outcome, first_slot)
        if outcome.steps:
            self._actions.append(np.delete(actions, list(outcome.idle), 0) if outcome.idle else actions)
            self._steps += outcome.steps
        if self._steps >= _STEPS:
            taken = np.concatenate(self._actions)
            describe = _of_continuous if self._spaces.bounds else _of_discrete
            summary = {"obtained_return": self._returns.take(), **describe(taken.reshape(len(taken), -1), self._spaces)}
            self.summary = {name: float(f"{value:.5g}") for name, value in summary.items() if math.isfinite(value)}
            self._actions, self._steps = [], 0


class ObtainedReturns:
    """The mean, over steps, of the discounted return that followed each.

    A slot's trace is the sum of gamma^age over its episode's steps, and so what its next reward adds to their returns.
    Where an episode is cut or still goes on, a step counts only for the share of its horizon that has been seen.
    """

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._traces: dict[int, float] = {}
        self._total = self._steps = 0.0

    def add(self, rewards: Array, outcome: TimeStep, first_slot: int) -> None:
        traces, gamma = self._traces, self._gamma
        for row, (slot, reward) in enumerate(zip(outcome.row_slots, rewards.tolist(), strict=True)):
            if row in outcome.idle or row in outcome.failures:
                traces.pop(first_slot + slot, None)
                continue
            traces[first_slot + slot] = trace = gamma * traces.get(first_slot + slot, 0) + 1
            self._total += reward * trace
            self._steps += (1 - gamma) * trace
            if ending := outcome.endings.get(row):
                self._steps += gamma * trace * ending.terminal
                del traces[first_slot + slot]
        for slot in outcome.cut_slots:
            traces.pop(first_slot + slot, None)

    def take(self) -> float:
        """Since the last call."""
        total, steps, self._total, self._steps = self._total, self._steps, 0.0, 0.0
        return total / steps if steps else math.nan


def _of_discrete(actions: Array, spaces: EnvironmentSpec) -> dict[str, float]:
    offsets = np.atleast_1d(spaces.branches.offsets)
    shares = np.bincount((actions + offsets).ravel(), minlength=spaces.actions) / len(actions)
    summary = {"action_top_share": np.maximum.reduceat(shares, offsets).min()} if len(shares) > len(offsets) else {}
    if len(shares) > _MOST_SHARES:
        return summary
    if not spaces.choices:
        return summary | {f"action_{spaces.for_env(action)}": share for action, share in enumerate(shares)}
    branches = enumerate(np.split(shares, offsets[1:]))
    return summary | {f"action_{at}_{choice}": share for at, each in branches for choice, share in enumerate(each)}


def _of_continuous(actions: Array, spaces: EnvironmentSpec) -> dict[str, float]:
    """The top share is that of the outer quarter of its range in which an element lies most."""
    box, summary = spaces.action_space(), {}
    low, high = (np.asarray(getattr(box, side), float).ravel() for side in ("low", "high"))
    if (varies := high > low).any():
        places = (actions[:, varies] - low[varies]) / (high - low)[varies]
        summary["action_top_share"] = np.maximum((places < 0.25).mean(0), (places > 0.75).mean(0)).min()
    for at, element in enumerate(actions.T[:_MOST_ELEMENTS].astype(float)):
        summary |= {f"action_mean_{at}": element.mean(), f"action_std_{at}": element.std()}
    return summary
