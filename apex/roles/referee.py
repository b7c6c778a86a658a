"""Keeps the score, and decides when a run is over."""

import time
from statistics import mean
from typing import NamedTuple

from apex.report.number_text import number_text
from apex.roles.settings import RunSettings
from apex.run.events import RETURN_WINDOW
from apex.run.progress import Progress
from apex.run.state import Run
from apex.run.throttle import Throttle


class Score(NamedTuple):
    """Compares by its number of episodes first, so that a lucky first few never stay the best."""

    episodes: int
    mean: float


class Referee:
    def __init__(self, run: Run, throttle: Throttle, settings: RunSettings, *, started: float) -> None:
        """The time limit counts from `started`, by `time.monotonic`."""
        self.score = Score(0, 0.0)
        self._run = run
        self._throttle = throttle
        self._settings = settings
        self._started = started
        self._episodes_seen = 0

    @property
    def seconds_left(self) -> float | None:
        limit = self._settings.time_limit
        return max(0.0, self._started + limit - time.monotonic()) if limit else None

    def refresh_score(self, progress: Progress) -> None:
        if progress.episodes != self._episodes_seen and (returns := self._run.recent_returns()):
            self.score, self._episodes_seen = Score(len(returns), float(mean(returns))), progress.episodes

    def verdict(self, progress: Progress) -> str:
        """Why the run ends now, or empty."""
        settings, score = self._settings, self.score
        goal = settings.stop_at_return
        if goal is not None and score.episodes == RETURN_WINDOW and score.mean >= goal:
            return f"the mean return of the last {RETURN_WINDOW} episodes reached {number_text(score.mean)}"
        # Actors stop at the budget. The learner first takes the updates that it still owes for their items.
        if self._throttle.budget_is_spent(progress) and self._throttle.lead(progress) <= 0:
            return f"the budget of {settings.steps:,} environment steps is spent"
        if settings.updates and progress.learner_steps >= settings.updates:
            return f"the budget of {settings.updates:,} updates is spent"
        if self.seconds_left == 0:
            return f"the time limit of {settings.time_limit:,g} s is reached"
        return ""
