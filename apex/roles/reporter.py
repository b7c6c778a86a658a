"""Turns the learner's updates and the run's counters into its note for `apex status`, and rows of metrics."""

import time
from collections import deque
from statistics import fmean
from typing import Any

from apex.roles.referee import Score
from apex.run.lease import Lease
from apex.run.progress import Progress
from apex.run.throttle import Throttle

_RATE_SECONDS = 3.0


class Reporter:
    """The learner calls `count`. Another thread calls `report`."""

    def __init__(self, lease: Lease, throttle: Throttle, *, every: float) -> None:
        self._lease = lease
        self._throttle = throttle
        self._every = every
        self._metrics: deque[dict[str, float]] = deque()
        self._history: deque[tuple[float, Progress]] = deque()
        self._reported_at = time.monotonic()

    def count(self, metrics: dict[str, float]) -> None:
        self._metrics.append(metrics)

    def report(self, progress: Progress, score: Score, waiting_for: str | None, *, is_last: bool = False) -> None:
        rates = self._rates(progress) | {"ratio": self._throttle.achieved_ratio(progress)}
        rows = []
        if is_last or time.monotonic() - self._reported_at >= self._every:
            replay = {"replay_size": progress.replay.size, "inserted": progress.replay.inserted}
            mean_return = score.mean if score.episodes else None
            rows.append({"mean_return": mean_return, **replay, "sampled": progress.sampled, **rates, **self._means()})
            self._reported_at = time.monotonic()
        self._lease.report({**rates, "waiting_for": waiting_for}, stream="metrics", events=rows)

    def _means(self) -> dict[str, float]:
        updates = [self._metrics.popleft() for _ in range(len(self._metrics))]
        return {name: fmean(update[name] for update in updates) for name in (updates[0] if updates else ())}

    def _rates(self, progress: Progress) -> dict[str, Any]:
        now = time.monotonic()
        self._history.append((now, progress))
        while len(self._history) > 1 and self._history[1][0] < now - _RATE_SECONDS:
            self._history.popleft()
        then, earlier = self._history[0]
        counts = {
            "produced": progress.env_steps - earlier.env_steps,
            "received": progress.replay.inserted - earlier.replay.inserted,
            "consumed": progress.sampled - earlier.sampled,
            "updates": progress.learner_steps - earlier.learner_steps,
        }
        return {f"{name}_per_second": round(max(0, count) / max(now - then, 1e-9), 2) for name, count in counts.items()}
