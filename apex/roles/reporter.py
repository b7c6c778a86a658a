"""Turns the learner's updates and the run's counters into its note for `apex status`, and rows of metrics."""

import time
from collections import deque
from statistics import mean
from typing import Any

from apex.report.outputs import Outputs
from apex.roles.referee import Score
from apex.roles.stopwatch import Rates, Stopwatch
from apex.run.bottleneck import mean_shares
from apex.run.lease import Lease
from apex.run.progress import Progress
from apex.run.state import ACTOR
from apex.run.throttle import Throttle


class Reporter:
    """The learner calls `count`. Another thread calls `report`."""

    def __init__(self, lease: Lease, throttle: Throttle, stopwatch: Stopwatch, *, every: float) -> None:
        self._lease = lease
        self._throttle = throttle
        self._every = every
        self._metrics: deque[dict[str, float]] = deque()
        self._stopwatch = stopwatch
        self._rates = Rates(_counts(lease.run.progress()))
        self._reported_at = time.monotonic()
        self._outputs = Outputs()

    def count(self, metrics: dict[str, float]) -> None:
        self._metrics.append(metrics)

    def report(
        self,
        progress: Progress,
        score: Score,
        waiting_for: str | None,
        *,
        is_last: bool = False,
        seconds_left: float | None = None,
    ) -> None:
        """`seconds_left` is until the time limit. The lease is renewed even if a figure cannot be worked out."""
        rates: dict[str, Any] = {}
        shares: dict[str, float] = {}
        with self._outputs.attempt("measure the learner's speed"):
            rates = {**self._rates.of(_counts(progress)), "ratio": self._throttle.achieved_ratio(progress)}
            shares = self._stopwatch.shares()
        is_due = is_last or time.monotonic() - self._reported_at >= self._every
        rows = [self._row(progress, score, rates, shares)] if is_due else []
        note = {**rates, "waiting_for": waiting_for, "time": shares, "seconds_left": seconds_left}
        self._lease.report(note, stream="metrics", events=rows)

    def _row(self, progress: Progress, score: Score, rates: dict[str, Any], shares: dict[str, float]) -> dict[str, Any]:
        replay = {"replay_size": progress.replay.size, "inserted": progress.replay.inserted}
        row = {"mean_return": score.mean if score.episodes else None, **replay, "sampled": progress.sampled, **rates}
        with self._outputs.attempt("complete the rows of metrics.csv"):
            row |= self._means()
            row |= self._times(shares)
        self._reported_at = time.monotonic()
        return row

    def _means(self) -> dict[str, float]:
        """Unlike `fmean`, `mean` cannot overflow."""
        updates = [self._metrics.popleft() for _ in range(len(self._metrics))]
        names = dict.fromkeys(name for update in updates for name in update)
        return {name: mean(float(update[name]) for update in updates if name in update) for name in names}

    def _times(self, learner: dict[str, float]) -> dict[str, float]:
        members = self._lease.run.members().items()
        actors = mean_shares(member.note.get("time") for name, member in members if name.startswith(ACTOR))
        roles = {"learner": learner, "actor": actors}
        return {f"time_{role}_{stage}": share for role, shares in roles.items() for stage, share in shares.items()}


def _counts(progress: Progress) -> dict[str, float]:
    return {
        "produced_per_second": progress.env_steps,
        "received_per_second": progress.replay.received,
        "consumed_per_second": progress.sampled,
        "updates_per_second": progress.learner_steps,
    }
