"""Fails a run that has reached its time limit without a single new step."""

from apex.errors import ApexError
from apex.run.progress import Progress
from apex.run.rate_limiter import RateLimiter
from apex.run.state import Run
from apex.run.status import read_status


class NoProgressError(ApexError):
    """The run has ended in good order, but has nothing to show for its time."""


def likely_cause(run: Run) -> str:
    """Why the run takes no steps, if it takes none. Ask before the run is marked as finished, and its actors leave."""
    status = read_status(run)
    errors = [actor["error"] for actor in status["actors"] if actor["error"]]
    return str(errors[0] if errors else status["reason"])


def require_progress(before: Progress, after: Progress, throttle: RateLimiter, cause: str) -> None:
    """Raise unless there are new steps. Updates count too, where the learner needs no new steps for them."""
    if after.env_steps > before.env_steps:
        return
    needs_no_steps = not throttle.samples_per_insert or throttle.budget_is_spent(after)
    if needs_no_steps and after.learner_steps > before.learner_steps:
        return
    raise NoProgressError(f"the time limit was reached without a single new step: {cause}")
