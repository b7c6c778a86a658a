"""One update, from a batch to the priorities that go back. Every rank of a learner has one of these."""

import math
from collections import deque
from collections.abc import Callable

from apex.agents.training.trainer import Trainer
from apex.agents.training.transfer import PendingResult
from apex.config.sections import ReplaySettings
from apex.core.arrays import Array, DivergedError
from apex.core.scheduler import Stopwatch
from apex.learner.mixture import Mixture
from apex.learner.prefetcher import Drawn
from apex.learner.ranks import Ranks, Vote
from apex.replay.sampler import importance_weights


class Updater:
    def __init__(self, trainer: Trainer, batches: Mixture, ranks: Ranks, settings: ReplaySettings, steps: int) -> None:
        self.steps = steps
        """The run's updates so far."""
        self.stopwatch = Stopwatch("throttle", "sample", "update", "publish")
        """The time outside this object's calls counts as "publish"."""
        self.on_metrics: Callable[[dict[str, float]], None] = lambda metrics: None
        self._trainer = trainer
        self.batches = batches
        self._ranks = ranks
        self._settings = settings
        self._batch: Drawn | None = None
        self._unread: deque[tuple[int, Array, PendingResult]] = deque()

    def update(self) -> Vote:
        """Returns GO if the update was taken. It is not if any rank lacks a batch, or has voted otherwise."""
        self.stopwatch.enter("sample")
        if (batch := self._batch or self.batches.next()) is None:
            return self.skip()
        vote, least = self._ranks.agree(Vote.GO, float(batch.probabilities.min()))
        self._batch = None if vote is Vote.GO else batch
        if vote is Vote.GO:
            self.stopwatch.enter("update")
            weights = importance_weights(batch.probabilities, self._settings.beta_at(self.steps), least)
            update = self._trainer.update(batch.data, weights, self.steps, batch.ids)
            self._unread.append((self.steps, batch.ids, update))
            self._write_priorities(leave=1 if self.batches.reads_ahead else 0)
            self.steps += 1
        self.stopwatch.enter("publish")
        return vote

    def skip(self, wait: Callable[[], None] = lambda: None) -> Vote:
        """Tell the other ranks that there is no update now, and `wait`."""
        self.stopwatch.enter("throttle")
        vote, _ = self._ranks.agree(Vote.WAIT)
        wait()
        self.stopwatch.enter("publish")
        return vote

    def close(self) -> None:
        """Write back the priorities that are left."""
        self._write_priorities(leave=0)
        self.batches.close()

    def _write_priorities(self, *, leave: int) -> None:
        """An update that a GPU is still at work on is left for later, so that the next one is queued behind it."""
        while self._unread and (len(self._unread) > leave or self._unread[0][2].is_ready):
            step, ids, update = self._unread.popleft()
            metrics = update.metrics
            losses = sum(value for name, value in metrics.items() if name.startswith("loss"))
            if not math.isfinite(update.priorities.sum(dtype=float) + losses):
                raise DivergedError(f"the loss of update {step + 1:,}")
            self.batches.update_priorities(ids, update.priorities)
            self.on_metrics(metrics | {"beta": self._settings.beta_at(step)})
