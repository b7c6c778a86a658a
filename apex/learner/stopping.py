"""Keeps the score, and decides when a run is over."""

import time
from statistics import mean
from typing import NamedTuple

from apex.config.sections import RunSettings
from apex.report.number_text import number_text
from apex.run.events import RETURN_WINDOW
from apex.run.progress import Progress
from apex.run.state import Run
from apex.run.throttle import Throttle


class Score(NamedTuple):
    """Compares by its number of episodes first, so that a lucky first few never stay the best."""

    episodes: int = 0
    mean: float = 0.0


class RecentReturns:
    def __init__(self, run: Run) -> None:
        self.score = Score()
        self._run = run
        self._episodes_seen = 0

    def refresh(self, progress: Progress) -> None:
        if progress.episodes != self._episodes_seen and (returns := self._run.recent_returns()):
            self.score, self._episodes_seen = Score(len(returns), float(mean(returns))), progress.episodes


class StopConditions:
    def __init__(self, settings: RunSettings, throttle: Throttle, returns: RecentReturns, *, started: float) -> None:
        self.ending = ""
        """Why the run ended, or empty."""
        self.started = started
        """When the time limit began to count, by `time.monotonic`."""
        self._settings = settings
        self._throttle = throttle
        self._returns = returns

    @property
    def seconds_left(self) -> float | None:
        limit = self._settings.time_limit
        return max(0.0, self.started + limit - time.monotonic()) if limit else None

    def are_met(self, progress: Progress) -> bool:
        settings, score = self._settings, self._returns.score
        goal = settings.stop_at_return
        if goal is not None and score.episodes == RETURN_WINDOW and score.mean >= goal:
            self.ending = f"the mean return of the last {RETURN_WINDOW} episodes reached {number_text(score.mean)}"
        # Actors stop at the budget. The learner first takes the updates that it still owes for their items.
        elif self._throttle.budget_is_spent(progress) and self._throttle.lead(progress) <= 0:
            self.ending = f"the budget of {settings.steps:,} environment steps is spent"
        elif settings.updates and progress.learner_steps >= settings.updates:
            self.ending = f"the budget of {settings.updates:,} updates is spent"
        elif self.seconds_left == 0:
            self.ending = f"the time limit of {settings.time_limit:,g} s is reached"
        return bool(self.ending)
