"""One update, from a batch to the priorities that go back. Every rank of a learner has one of these."""

import math
from collections import deque
from collections.abc import Callable

from apex.agents.protocols import Trainer, Update
from apex.replay.fields import Array
from apex.replay.sampler import importance_weights
from apex.roles.prefetcher import Drawn, Prefetcher
from apex.roles.settings import ReplaySettings
from apex.roles.stopwatch import Stopwatch
from apex.roles.team import Team, Vote
from apex.run.tensors import DivergedError


class Updater:
    def __init__(
        self,
        trainer: Trainer,
        batches: Prefetcher,
        team: Team,
        settings: ReplaySettings,
        *,
        stopwatch: Stopwatch | None = None,
        on_metrics: Callable[[dict[str, float]], None] = lambda metrics: None,
    ) -> None:
        self._trainer = trainer
        self._batches = batches
        self._team = team
        self._settings = settings
        self._stopwatch = stopwatch or Stopwatch("sample", "update")
        self._on_metrics = on_metrics
        self._batch: Drawn | None = None
        self._unread: deque[tuple[int, Array, Update]] = deque()

    def update(self, step: int) -> Vote:
        """Returns GO if the update was taken. It is not if any rank lacks a batch, or has voted otherwise."""
        self._stopwatch.enter("sample")
        if (batch := self._batch or self._batches.next()) is None:
            return self.sit_out()
        vote, least = self._team.agree(Vote.GO, float(batch.probabilities.min()))
        self._batch = None if vote is Vote.GO else batch
        if vote is Vote.GO:
            self._stopwatch.enter("update")
            weights = importance_weights(batch.probabilities, annealed_beta(self._settings, step), least)
            self._unread.append((step, batch.ids, self._trainer.update(batch.data, weights, step)))
            self._read_updates(leave=1)
        return vote

    def sit_out(self) -> Vote:
        """Tell the other ranks that there is no update now."""
        return self._team.agree(Vote.WAIT)[0]

    def close(self) -> None:
        """Write back the priorities that are left."""
        self._read_updates(leave=0)
        self._batches.close()

    def _read_updates(self, *, leave: int) -> None:
        """An update that a GPU is still at work on is left for later, so that the next one is queued behind it."""
        while self._unread and (len(self._unread) > leave or self._unread[0][2].is_ready):
            step, ids, update = self._unread.popleft()
            metrics = update.metrics
            if not math.isfinite(update.priorities.sum(dtype=float) + sum(metrics.values())):
                raise DivergedError(f"the loss of update {step + 1:,}")
            self._batches.update_priorities(ids, update.priorities)
            self._on_metrics(metrics | {"beta": annealed_beta(self._settings, step)})


def annealed_beta(settings: ReplaySettings, step: int) -> float:
    return settings.beta + (settings.final_beta - settings.beta) * min(1, step / settings.beta_updates)
