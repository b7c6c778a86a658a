"""Gathers what an actor has to hand over: items, episodes and statistics. It decides when to flush them."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from apex.actor.writer import Flush, Writer, WriterProcess
from apex.adders.adder import Items
from apex.config.sections import ActorSettings
from apex.core.arrays import Array
from apex.core.scheduler import Rates
from apex.core.scores import evaluation_row
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import INTERVENTION_SHARE, Episode, TimeStep
from apex.replay.blocks import Layout

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_WARNINGS = 10.0
_SECONDS_PER_EVALUATION = 5.0
_LONGEST_SILENCE = 0.25
"""Seconds between flushes, so that slow environments and long waits still show in `apex status`."""
_UNTHROTTLED_PAUSE = 0.05
"""The least seconds between flushes, if there is no ratio to keep."""
_STEPS_PER_SUMMARY = 1000
_BATCHES_PER_SUMMARY = 16
_MOST_SHARES = 32
"""With more discrete actions than this, they get no columns of their own."""
_MOST_ELEMENTS = 8
"""Only so many elements of a continuous action get columns."""


@dataclass
class Outbox:
    """Holds items and episodes until the next flush. With a `clock` that stands still, timing decides nothing."""

    writer: Writer | WriterProcess
    layout: Layout
    settings: ActorSettings
    _: KW_ONLY
    actor: int
    is_throttled: bool
    with_priorities: bool
    evaluation_episodes: int
    has_interventions: bool = False
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.steps = 0
        """The steps of training since the actor started."""
        self._next = Flush()
        self._uncounted_steps = 0
        self._greedy: list[Episode] = []
        self._greedy_since = 0.0
        self._error: str | None = None
        self._warned_at = -math.inf
        self._flushed_at = self.clock()
        self._blocks_closed_at = self.clock()
        self._rates = Rates({"steps_per_second": 0})

    def add_items(self, blocks: list[Items], priorities: Array) -> None:
        for items in blocks:
            self._next.blocks.append(items.join(self.layout))
            if len(items.intervened):
                self._next.interventions += items.pack_intervened(self.layout)
        if self.with_priorities:
            self._next.priorities.append(priorities)

    def add_step(self, step: TimeStep, episodes: list[Episode], *, is_training: bool) -> None:
        """Count a step, and note its failures and these `episodes`. A final evaluation is no part of training."""
        for env_id, cause in step.failures.items():
            self._note_failure(env_id, cause)
        if not is_training:
            self._uncounted_steps += step.steps
            return
        self.steps += step.steps
        self._next.env_steps += step.steps
        if np.count_nonzero(step.intervened):
            self.has_interventions = True
        if self.has_interventions:
            episodes = [replace(episode, extras={INTERVENTION_SHARE: 0} | episode.extras) for episode in episodes]
        self._next.episodes += [(self.actor, episode.score, episode.length, episode.extras) for episode in episodes]

    def add_greedy_episodes(self, episodes: list[Episode]) -> None:
        """Note episodes that clients have played for a score alone. They become rows of evaluations.csv."""
        for episode in episodes:
            if not self._greedy:
                self._greedy_since = self.clock()
            self._greedy.append(episode)
            if len(self._greedy) == self.evaluation_episodes:
                self.close_evaluation()

    def close_evaluation(self) -> None:
        """Make one row of the greedy episodes that have gathered."""
        if self._greedy:
            self._next.evaluations.append(evaluation_row(self._greedy))
            self._greedy = []

    def is_due(self) -> bool:
        silence = self.clock() - self._flushed_at
        is_full = self._next.env_steps + self._uncounted_steps >= self.settings.flush
        is_too_soon = not self.is_throttled and 0 < silence < _UNTHROTTLED_PAUSE
        return silence > _LONGEST_SILENCE or (is_full and not is_too_soon)

    def wants_open_blocks(self) -> bool:
        """Return True once in every `actor.max_block_age` seconds, so that no item waits longer for its block."""
        if self.clock() - self._blocks_closed_at <= self.settings.max_block_age:
            return False
        self._blocks_closed_at = self.clock()
        return True

    def flush(self, heartbeat: dict[str, Any]) -> None:
        """Hand everything to the writer. `heartbeat` is what the actor has to add for `apex status`."""
        if self.clock() - self._greedy_since > _SECONDS_PER_EVALUATION:
            self.close_evaluation()
        flush = self._next
        flush.heartbeat = {"error": self._error, "uncounted_steps": self._uncounted_steps} | heartbeat
        flush.heartbeat |= self._rates.of({"steps_per_second": self.steps})
        for row in flush.evaluations:
            row["learner_steps"] = heartbeat.get("weights_steps", 0)
        self._next = Flush()
        self._uncounted_steps = 0
        self.writer.submit(flush)
        self._flushed_at = self.clock()

    def _note_failure(self, env_id: int, cause: str) -> None:
        self._error = f"environment {env_id} failed: {cause}"[:500]
        if time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            log.warning("%s; it was built again", self._error)
            self._warned_at = time.monotonic()


class ActorStatistics:
    """Sums up what an actor's policy does and gets, for metrics.csv: its actions, and its discounted returns."""

    def __init__(self, spaces: EnvironmentSpec, gamma: float) -> None:
        self.summary: dict[str, float] = {}
        self._spaces = spaces
        self._returns = ObtainedReturns(gamma)
        self._actions: list[Array] = []
        self._steps = 0

    def add(self, step: TimeStep) -> None:
        self._returns.add(step)
        actions = step.actions if step.steps == len(step.actions) else step.actions[step.valid]
        self._actions.append(actions)
        self._steps += len(actions)
        if self._steps >= _STEPS_PER_SUMMARY and len(self._actions) >= _BATCHES_PER_SUMMARY:
            taken = np.concatenate(self._actions)
            describe = _of_continuous if self._spaces.bounds else _of_discrete
            summary = {"obtained_return": self._returns.take(), **describe(taken.reshape(len(taken), -1), self._spaces)}
            self.summary = {name: float(f"{value:.5g}") for name, value in summary.items() if math.isfinite(value)}
            self._actions = []
            self._steps = 0


class ObtainedReturns:
    """The mean, over steps, of the discounted return that followed each.

    An environment's trace is the sum of gamma^age over its episode's steps, and so what its next reward adds to their
    returns. Where an episode is cut or still goes on, a step counts only for the share of its horizon seen so far.
    """

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._traces = np.zeros(0)
        self._total = 0.0
        self._steps = 0.0

    def add(self, step: TimeStep) -> None:
        try:
            before = self._traces[step.env_ids]
        except IndexError:
            self._traces = np.pad(self._traces, (0, 1 + step.env_ids.max()))
            before = self._traces[step.env_ids]
        traces = self._gamma * before + 1
        if step.steps < len(traces):
            traces[~step.valid] = 0
        self._total += step.rewards.dot(traces)
        self._steps += (1 - self._gamma) * np.add.reduce(traces)
        if step.final_observations is not None:
            self._steps += self._gamma * traces.dot(step.terminated)
            traces[step.terminated | step.truncated] = 0
        self._traces[step.env_ids] = traces

    def take(self) -> float:
        """Return the mean since the last call."""
        mean = self._total / self._steps if self._steps else math.nan
        self._total = 0.0
        self._steps = 0.0
        return mean


def _of_discrete(actions: Array, spaces: EnvironmentSpec) -> dict[str, float]:
    """Return each action's share. The top share is that of the commonest choice, in the branch where that is least."""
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
    """Return each element's mean and spread. The top share is that of the outer quarter where an element lies most."""
    box = spaces.action_space()
    summary = {}
    low, high = (np.asarray(getattr(box, side), float).ravel() for side in ("low", "high"))
    varies = high > low
    if varies.any():
        places = (actions[:, varies] - low[varies]) / (high - low)[varies]
        summary["action_top_share"] = np.maximum((places < 0.25).mean(0), (places > 0.75).mean(0)).min()
    for at, element in enumerate(actions.T[:_MOST_ELEMENTS].astype(float)):
        summary |= {f"action_mean_{at}": element.mean(), f"action_std_{at}": element.std()}
    return summary
