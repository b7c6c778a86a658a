"""The learner's loop: Algorithm 2 of Horgan et al. (2018). Its parts do their I/O on other threads."""

import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from apex.agents.trainer import Trainer
from apex.agents.transfers import PendingResult
from apex.config.sections import ReplaySettings, RunSettings
from apex.core.arrays import Array, DivergedError
from apex.core.scheduler import BackgroundTasks, Stopwatch, Waiting
from apex.learner.checkpointing import Checkpointer
from apex.learner.dataset import Batches, Dataset
from apex.learner.publisher import Publisher
from apex.learner.ranks import Ranks, Vote
from apex.learner.selection import Selector
from apex.replay.sampler import importance_weights
from apex.report.text import number_text
from apex.run.evaluation import Score
from apex.run.rate_limiter import RateLimiter
from apex.run.state import RunProgress

log = logging.getLogger(__name__)


@dataclass
class Updater:
    """Learns from the replay. Every rank of a learner has one, and only that of rank 0 has a `publisher`."""

    dataset: Dataset
    trainer: Trainer
    ranks: Ranks
    replay: ReplaySettings
    steps: int
    """The run's updates so far."""
    most_per_call: int = 1
    """K, the most updates that one call of `update` takes."""
    publisher: Publisher | None = None
    metrics: deque[dict[str, float]] = field(default_factory=lambda: deque(maxlen=0))
    """Each update's metrics go here. By default they are dropped."""

    def update(self, count: int) -> Vote:
        """Take from 1 to `count` updates, and return GO. It takes none if a rank lacks a batch, or votes otherwise."""
        self.stopwatch.enter("sample")
        vote, batches, least_probabilities = self._sample(count)
        if batches is None:
            return vote
        weights = self._importance_weights(batches, least_probabilities)

        self.stopwatch.enter("update")  # The trainer computes the loss, and takes the gradient step.
        result = self.trainer.update(batches.data, weights, self.steps, batches.unique_ids)
        self._update_priorities(batches, result)
        self.steps += len(batches)

        self.stopwatch.enter("publish")
        if self.publisher:
            self.publisher.publish(self.steps)
        return vote

    def __post_init__(self) -> None:
        self.stopwatch = Stopwatch("throttle", "sample", "update", "publish")
        self._unused: Batches | None = None
        self._pending: deque[tuple[int, Batches, PendingResult]] = deque()

    def _sample(self, count: int) -> tuple[Vote, Batches | None, Sequence[float]]:
        """Return the ranks' vote. If that is GO, also as many batches as all ranks have, and their least probabilities.

        Batches that the other ranks cannot match are kept for the next call.
        """
        batches = self._unused or self.dataset.next(count)
        self._unused = batches
        if batches is None:
            return self.ranks.agree(Vote.WAIT)[0], None, ()
        vote, least = self.ranks.agree(Vote.GO, batches.probabilities[:count].min(axis=1).tolist())
        if vote is not Vote.GO:
            return vote, None, ()
        if len(least) == len(batches):
            self._unused = None
            return vote, batches, least
        self._unused = batches[len(least) :]
        return vote, batches[: len(least)], least

    def _importance_weights(self, batches: Batches, least: Sequence[float]) -> Array:
        """[K, B]. Each batch has the beta of its update, and the `least` probability of any rank's share of it."""
        betas = np.array([self.replay.beta_at(self.steps + index) for index in range(len(least))])
        return importance_weights(batches.probabilities, betas[:, None], np.array(least)[:, None])

    def _update_priorities(self, batches: Batches, result: PendingResult) -> None:
        """Write back the priorities that are ready. On a GPU the newest may wait a call, so that it stays busy."""
        self._pending.append((self.steps, batches, result))
        may_wait = 1 if self.dataset.reads_ahead else 0
        while self._pending and (len(self._pending) > may_wait or self._pending[0][2].is_ready):
            self._write_back(*self._pending.popleft())

    def _write_back(self, first_step: int, batches: Batches, result: PendingResult) -> None:
        """Hand on the metrics and the priorities of one call's updates, unless one of those has diverged."""
        priorities = result.priorities
        totals = priorities.sum(axis=1, dtype=float).tolist()
        for index, metrics in enumerate(result.metrics):
            losses = sum(value for name, value in metrics.items() if name.startswith("loss"))
            if not math.isfinite(totals[index] + losses):
                raise DivergedError(f"the loss of update {first_step + index + 1:,}")
            self.metrics.append(metrics | {"beta": self.replay.beta_at(first_step + index)})
        self.dataset.update_priorities(batches, priorities.clip(min=self.replay.priority_floor))

    def close(self) -> None:
        """Write back the priorities that are left."""
        while self._pending:
            self._write_back(*self._pending.popleft())
        self.dataset.close()


@dataclass
class Learner:
    """Rank 0. It decides when to update, and between updates it saves and evaluates."""

    updater: Updater
    publisher: Publisher
    checkpointer: Checkpointer
    selector: Selector
    stop_conditions: "StopConditions"
    rate_limiter: RateLimiter
    waiting: Waiting
    background: BackgroundTasks
    is_finished: bool = False

    def step(self) -> None:
        """Take up to K updates, or wait for a moment, or find that the run is over."""
        self.background.poll()
        progress = self.publisher.progress
        self.checkpointer.save_if_due(progress)
        self.selector.set_aside_if_due(progress)
        if self.stop_conditions.are_met(progress, self.selector.reached_goal):
            self._score_final_weights(progress)
        elif reason := self.rate_limiter.learner_waits_for(progress):
            self._wait_for(reason)
        else:
            self.waiting.over()
            self.updater.update(self._updates_allowed(progress))

    def save(self) -> None:
        """Write the last checkpoint now. It needs no server."""
        self.checkpointer.save_now(self.publisher.progress)

    def _updates_allowed(self, progress: RunProgress) -> int:
        """K, cut so that the call ends where a checkpoint or an evaluation is due, or the rate limiter steps in."""
        if self.updater.most_per_call == 1:
            return 1
        limits = [
            self.updater.most_per_call,
            self.checkpointer.updates_until_due(progress),
            self.selector.updates_until_due(progress),
            self.stop_conditions.updates_left(progress),
            self.rate_limiter.updates_allowed(progress),
        ]
        return int(min(limits))

    def _wait_for(self, reason: str) -> None:
        self.updater.stopwatch.enter("throttle")
        self.updater.ranks.agree(Vote.WAIT)
        self.waiting.on(reason)
        self.updater.stopwatch.enter("publish")

    def _score_final_weights(self, progress: RunProgress) -> None:
        self.selector.finish(progress)
        if self.selector.is_done:
            self.is_finished = True
        elif self.stop_conditions.is_past_overtime:
            log.warning("the time limit leaves the final evaluation unfinished: `apex eval --checkpoint last` plays it")
            self.is_finished = True
        else:
            self._wait_for("the final evaluation")


class StopConditions:
    """Decides when training is over."""

    _LEAST_OVERTIME = 30.0
    _OVERTIME_SHARE = 0.1
    """The final evaluation may go on past a time limit by this share of it, or by those seconds if that is more."""

    def __init__(self, settings: RunSettings, rate_limiter: RateLimiter, *, started: float) -> None:
        self.stop_reason = ""
        """Why training ended, or empty."""
        self.is_out_of_time = False
        """Whether the time limit was why."""
        self.started = started
        """When the time limit began to count, by `time.monotonic`."""
        self._settings = settings
        self._rate_limiter = rate_limiter

    @property
    def seconds_left(self) -> float | None:
        limit = self._settings.time_limit
        return max(0.0, self.started + limit - time.monotonic()) if limit else None

    @property
    def is_past_overtime(self) -> bool:
        limit = self._settings.time_limit
        if not limit:
            return False
        return time.monotonic() - self.started > limit + max(self._LEAST_OVERTIME, self._OVERTIME_SHARE * limit)

    def updates_left(self, progress: RunProgress) -> float:
        return self._settings.updates - progress.learner_steps if self._settings.updates else math.inf

    def are_met(self, progress: RunProgress, reached_goal: Score | None) -> bool:
        self.stop_reason = self.stop_reason or self._reason(progress, reached_goal)
        return bool(self.stop_reason)

    def _reason(self, progress: RunProgress, reached_goal: Score | None) -> str:
        settings = self._settings
        if reached_goal:
            return f"the score reached {number_text(reached_goal.mean)}"
        # Actors stop at the budget. The learner first takes the updates that it still owes for their items.
        if self._rate_limiter.budget_is_spent(progress) and self._rate_limiter.insert_surplus(progress) <= 0:
            return f"the budget of {settings.steps:,} environment steps is spent"
        if self.updates_left(progress) <= 0:
            return f"the budget of {settings.updates:,} updates is spent"
        if self.seconds_left == 0:
            self.is_out_of_time = True
            return f"the time limit of {settings.time_limit:,g} s is reached"
        return progress.stop_request
