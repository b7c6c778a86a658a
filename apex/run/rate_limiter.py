"""Holds the ratio of samples to inserts within a band, by making whichever side is ahead wait."""

import math
from dataclasses import dataclass, replace

from apex.errors import UsageError
from apex.run.state import Baseline, RunProgress

_LEAST_WARM_UP = 0.2
"""The share of `min_size` that the learner waits for, however dear steps are."""


@dataclass(frozen=True, kw_only=True)
class RateLimiter:
    """Actors wait at the band's floor, and the learner at its ceiling. Each may first get `error_buffer` items ahead.

    The two cannot hold at once, and the learner publishes its counter while it waits, so there is no deadlock.
    """

    samples_per_insert: float
    """The floor. 0 turns the limit off."""
    ceiling: float | None = None
    """Without one, the floor is the ceiling too, and the ratio is fixed."""
    batch_size: int
    min_size: int
    warm_up_seconds: float | None = None
    """If `min_size` takes longer at the rate so far, the learner starts with a part of it."""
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
        """Items inserted that the learner has not yet paid for with the floor's share of samples."""
        baseline = progress.baseline
        if baseline is None or not self.samples_per_insert:
            return 0
        inserted, updates = self._counts_since(baseline, progress)
        return inserted - (updates - baseline.spare_updates) * self.batch_size / self.samples_per_insert

    def unused_items(self, progress: RunProgress) -> float:
        """Items inserted that the learner may still sample for, at the ceiling. Never less than the insert surplus."""
        baseline = progress.baseline
        surplus = self.insert_surplus(progress)
        if baseline is None or not self.ceiling:
            return surplus
        inserted, updates = self._counts_since(baseline, progress)
        return max(surplus, inserted - baseline.forfeited_items - updates * self.batch_size / self.ceiling)

    def achieved_ratio(self, progress: RunProgress) -> float | None:
        if progress.baseline is None:
            return None
        inserted, updates = self._counts_since(progress.baseline, progress)
        return updates * self.batch_size / inserted if inserted > 0 else None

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
        return "actors to insert more" if self.unused_items(progress) < -self.error_buffer else None

    def updates_allowed(self, progress: RunProgress) -> float:
        """How many updates a learner that need not wait can take, before it must wait or has paid for the budget."""
        if not self.samples_per_insert:
            return math.inf
        updates_per_insert = self.samples_per_insert / self.batch_size
        if self.budget_is_spent(progress):
            return math.ceil(self.insert_surplus(progress) * updates_per_insert)
        return math.floor((self.unused_items(progress) + self.error_buffer) * updates_per_insert) + 1

    def next_baseline(self, previous: RunProgress | None, progress: RunProgress, waited: float = 0) -> Baseline | None:
        """The baseline for a learner that has just seen `progress`, and before that `previous`.

        It has `waited` for so many seconds since it first saw an item.
        A learner that starts, or meets a restarted server, takes a new one: it neither bursts nor stalls.
        """
        size = progress.replay.size
        inserted = progress.replay.received
        if not self._is_warm(size, waited):
            return None
        if previous is None or previous.replay.epochs != progress.replay.epochs:
            return Baseline(inserted, progress.learner_steps)
        if previous.baseline:
            return self._without_savings(previous.baseline, progress)
        excess = 0 if progress.replay.imported else max(0, size - self.min_size)  # No updates are owed for imports.
        return Baseline(inserted - excess, progress.learner_steps)

    def _is_warm(self, size: int, waited: float) -> bool:
        filled = size / self.min_size
        is_slow = self.warm_up_seconds is not None and waited >= filled * self.warm_up_seconds
        return filled >= (_LEAST_WARM_UP if is_slow else 1)

    def _without_savings(self, baseline: Baseline, progress: RunProgress) -> Baseline:
        """Write off what either side has saved up within the band, so that the band holds in every part of a run."""
        if not self.ceiling:
            return baseline
        progress = replace(progress, baseline=baseline)
        actors_savings = max(0, -self.insert_surplus(progress) - 2 * self.error_buffer)
        inserted, updates = self._counts_since(baseline, progress)
        learners_savings = inserted - updates * self.batch_size / self.ceiling - self.error_buffer - self.min_size
        return baseline._replace(
            spare_updates=baseline.spare_updates + int(actors_savings * self.samples_per_insert / self.batch_size),
            forfeited_items=max(baseline.forfeited_items, int(learners_savings)),
        )

    def _counts_since(self, baseline: Baseline, progress: RunProgress) -> tuple[float, int]:
        """The played items that have been inserted, and the updates."""
        inserted = (progress.replay.received - baseline.inserted) / (1 + self.copies)
        return inserted, progress.learner_steps - baseline.learner_steps
