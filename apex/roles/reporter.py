"""Turns the learner's updates and the run's counters into its note for `apex status`, and rows of metrics."""

import time
from collections import deque
from statistics import fmean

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

    def count(self, metrics: dict[str, float]) -> None:
        self._metrics.append(metrics)

    def report(self, progress: Progress, score: Score, waiting_for: str | None, *, is_last: bool = False) -> None:
        rates = {**self._rates.of(_counts(progress)), "ratio": self._throttle.achieved_ratio(progress)}
        shares, rows = self._stopwatch.shares(), []
        if is_last or time.monotonic() - self._reported_at >= self._every:
            replay = {"replay_size": progress.replay.size, "inserted": progress.replay.inserted}
            mean_return = score.mean if score.episodes else None
            row = {"mean_return": mean_return, **replay, "sampled": progress.sampled, **rates}
            rows.append(row | self._means() | self._times(shares))
            self._reported_at = time.monotonic()
        self._lease.report({**rates, "waiting_for": waiting_for, "time": shares}, stream="metrics", events=rows)

    def _means(self) -> dict[str, float]:
        updates = [self._metrics.popleft() for _ in range(len(self._metrics))]
        return {name: fmean(update[name] for update in updates) for name in (updates[0] if updates else ())}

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
