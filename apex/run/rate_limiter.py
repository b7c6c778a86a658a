"""Holds the ratio of samples to inserts, by making whichever side is ahead wait."""

import math
from dataclasses import dataclass

from apex.errors import UsageError
from apex.run.state import Baseline, RunProgress


@dataclass(frozen=True, kw_only=True)
class RateLimiter:
    """Actors wait while the insert surplus is above `error_buffer`, and the learner while it is as far below 0.

    The two cannot hold at once, and the learner publishes its counter while it waits, so there is no deadlock.
    """

    samples_per_insert: float
    """0 turns the limit off."""
    batch_size: int
    min_size: int
    flush: int
    error_buffer: int
    """The setting `replay.slack`."""
    step_budget: int | None
    copies: int = 0
    """The items that hindsight adds to each played one. They do not count as inserts."""

    def __post_init__(self) -> None:
        needed = self.min_error_buffer(self.samples_per_insert, self.batch_size, self.flush)
        if self.samples_per_insert and self.error_buffer < needed:
            raise UsageError(
                f"replay.slack = {self.error_buffer} leaves no room for one batch and one flush, so actors and learner "
                f"would take turns: set it to {needed} or more"
            )

    @staticmethod
    def min_error_buffer(samples_per_insert: float, batch_size: int, flush: int) -> int:
        return math.ceil((batch_size / samples_per_insert + flush) / 2) if samples_per_insert else 0

    def insert_surplus(self, progress: RunProgress) -> float:
        """Items inserted that the learner has not yet paid for with its share of samples."""
        if progress.baseline is None or not self.samples_per_insert:
            return 0
        updates = progress.learner_steps - progress.baseline.learner_steps
        inserted = (progress.replay.received - progress.baseline.inserted) / (1 + self.copies)
        return inserted - updates * self.batch_size / self.samples_per_insert

    def achieved_ratio(self, progress: RunProgress) -> float | None:
        if progress.baseline is None or progress.replay.received <= progress.baseline.inserted:
            return None
        sampled = (progress.learner_steps - progress.baseline.learner_steps) * self.batch_size
        return sampled * (1 + self.copies) / (progress.replay.received - progress.baseline.inserted)

    def budget_is_spent(self, progress: RunProgress) -> bool:
        return self.step_budget is not None and progress.env_steps >= self.step_budget

    def actors_wait_for(self, progress: RunProgress) -> str | None:
        if self.budget_is_spent(progress):
            return "the learner to end the run"
        if not self.samples_per_insert or progress.replay.size < self.min_size:
            return None
        if progress.baseline is None:
            return "the learner to start"
        return "the learner to catch up" if self.insert_surplus(progress) > self.error_buffer else None

    def learner_waits_for(self, progress: RunProgress) -> str | None:
        if progress.baseline is None:
            return "actors to fill the replay"
        return "actors to insert more" if self.insert_surplus(progress) < -self.error_buffer else None

    def updates_allowed(self, progress: RunProgress) -> float:
        """How many updates a learner that need not wait can take, before it must wait or has paid for the budget."""
        if not self.samples_per_insert:
            return math.inf
        updates_per_insert = self.samples_per_insert / self.batch_size
        if self.budget_is_spent(progress):
            return math.ceil(self.insert_surplus(progress) * updates_per_insert)
        return math.floor((self.insert_surplus(progress) + self.error_buffer) * updates_per_insert) + 1

    def next_baseline(self, previous: RunProgress | None, progress: RunProgress) -> Baseline | None:
        """The baseline for a learner that has just seen `progress`, and before that `previous`.

        A learner that starts, or meets a restarted server, takes a new one: it neither bursts nor stalls.
        """
        size = progress.replay.size
        inserted = progress.replay.received
        if size < self.min_size:
            return None
        if previous is None or previous.replay.epochs != progress.replay.epochs:
            return Baseline(inserted, progress.learner_steps)
        excess = 0 if progress.replay.imported else size - self.min_size  # No updates are owed for imports.
        return previous.baseline or Baseline(inserted - excess, progress.learner_steps)
