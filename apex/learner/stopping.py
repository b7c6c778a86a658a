"""Decides when training is over."""

import time

from apex.config.sections import RunSettings
from apex.report.text import number_text
from apex.run.evaluation import Score
from apex.run.rate_limiter import RateLimiter
from apex.run.state import Progress

_LEAST_OVERTIME, _OVERTIME_SHARE = 30.0, 0.1
"""How long the final evaluation may go on past a time limit: these seconds, or this share of the limit if more."""


class StopConditions:
    def __init__(self, settings: RunSettings, throttle: RateLimiter, *, started: float) -> None:
        self.ending = ""
        """Why training ended, or empty."""
        self.is_out_of_time = False
        """Whether the time limit was why."""
        self.started = started
        """When the time limit began to count, by `time.monotonic`."""
        self._settings = settings
        self._throttle = throttle

    @property
    def seconds_left(self) -> float | None:
        limit = self._settings.time_limit
        return max(0.0, self.started + limit - time.monotonic()) if limit else None

    @property
    def is_past_overtime(self) -> bool:
        if not (limit := self._settings.time_limit):
            return False
        return time.monotonic() - self.started > limit + max(_LEAST_OVERTIME, _OVERTIME_SHARE * limit)

    def are_met(self, progress: Progress, reached_goal: Score | None) -> bool:
        self.ending = self.ending or self._reason(progress, reached_goal)
        return bool(self.ending)

    def _reason(self, progress: Progress, reached_goal: Score | None) -> str:
        settings = self._settings
        if reached_goal:
            return f"the score reached {number_text(reached_goal.mean)}"
        # Actors stop at the budget. The learner first takes the updates that it still owes for their items.
        if self._throttle.budget_is_spent(progress) and self._throttle.lead(progress) <= 0:
            return f"the budget of {settings.steps:,} environment steps is spent"
        if settings.updates and progress.learner_steps >= settings.updates:
            return f"the budget of {settings.updates:,} updates is spent"
        if self.seconds_left == 0:
            self.is_out_of_time = True
            return f"the time limit of {settings.time_limit:,g} s is reached"
        return progress.stop_request
