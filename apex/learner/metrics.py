"""Turns the learner's updates and the run's counters into its heartbeat for `apex status`, and rows of metrics."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from statistics import mean
from typing import Any

from apex.config.agents import AgentSettings
from apex.core.scheduler import Rates
from apex.learner.loop import Learner
from apex.report.recorder import Outputs
from apex.run.findings import mean_shares
from apex.run.lease import Lease
from apex.run.state import ACTOR, RunProgress


class MetricsReporter:
    """Reports on a learner from another thread, and takes the metrics that its updates have left."""

    def __init__(self, lease: Lease, learner: Learner, agent: AgentSettings, *, every: float) -> None:
        self._lease = lease
        self._learner = learner
        self._every = every
        self._horizon = 1 / max(1 - agent.gamma**agent.n_step, 1e-4)
        """The most that a sum of discounted n-step returns of 1 comes to."""
        self._metrics = learner.updater.metrics
        self._dataset = learner.updater.dataset
        self._rates = Rates(_counts(lease.run.progress()))
        self._reported_at = time.monotonic()
        self._outputs = Outputs()
        self._of_updates: dict[str, float] = {}

    def report(self, *, is_last: bool = False) -> None:
        """Send the heartbeat, and a row if one is due. That renews the lease, even if a figure cannot be worked out."""
        learner = self._learner
        progress = learner.publisher.progress
        rates: dict[str, Any] = {}
        shares: dict[str, float] = {}
        with self._outputs.attempt("measure the learner's speed"):
            rates = {**self._rates.of(_counts(progress)), "ratio": learner.rate_limiter.achieved_ratio(progress)}
            shares = learner.updater.stopwatch.shares()
        is_due = is_last or time.monotonic() - self._reported_at >= self._every
        rows = [self._row(progress, rates, shares, is_last=is_last)] if is_due else []
        heartbeat = {**rates, "waiting_for": learner.waiting.recent, "time": shares}
        heartbeat["seconds_left"] = learner.stop_conditions.seconds_left
        self._lease.report(heartbeat, stream="metrics", events=rows)

    def _row(
        self, progress: RunProgress, rates: dict[str, Any], shares: dict[str, float], *, is_last: bool
    ) -> dict[str, Any]:
        """The last row always has the figures of updates, if need be those of the newest row that had any."""
        replay = {"replay_size": progress.replay.size, "inserted": progress.replay.inserted}
        score = self._learner.selector.score
        returns = self._lease.run.recent_returns()
        row = {"score": score.mean if score else None, "mean_return": float(mean(returns)) if returns else None}
        row |= {**replay, "sampled": progress.sampled, **rates}
        with self._outputs.attempt("complete the rows of metrics.csv"):
            heartbeats = [
                role.heartbeat for name, role in self._lease.run.live_roles().items() if name.startswith(ACTOR)
            ]
            row |= self._replay_figures()
            row |= _means(heartbeat.get("behaviour", {}) for heartbeat in heartbeats)
            of_updates = _means([self._metrics.popleft() for _ in range(len(self._metrics))])
            self._of_updates = of_updates or self._of_updates
            row |= self._of_updates if is_last else of_updates
            row |= _times(shares, heartbeats)
        self._reported_at = time.monotonic()
        return row

    def _replay_figures(self) -> dict[str, float | None]:
        """The dataset's diagnostics, with `value_limit`: the largest value that the sampled returns could justify."""
        found = self._dataset.diagnostics()
        largest = found.pop("largest_return")
        return found | {"value_limit": largest and largest * self._horizon}


def _means(rows: Iterable[dict[str, float]]) -> dict[str, float]:
    """The mean of each name's finite values. Dividing first keeps the sums from overflowing."""
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if math.isfinite(value):
                values[name].append(float(value))
    return {name: math.fsum(value / len(each) for value in each) for name, each in values.items()}


def _times(learner: dict[str, float], heartbeats: list[dict[str, Any]]) -> dict[str, float]:
    roles = {"learner": learner, "actor": mean_shares(heartbeat.get("time") for heartbeat in heartbeats)}
    return {f"time_{role}_{stage}": share for role, shares in roles.items() for stage, share in shares.items()}


def _counts(progress: RunProgress) -> dict[str, float]:
    return {
        "produced_per_second": progress.env_steps,
        "received_per_second": progress.replay.received,
        "consumed_per_second": progress.sampled,
        "updates_per_second": progress.learner_steps,
    }
