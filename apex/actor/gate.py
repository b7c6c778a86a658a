"""The actor's side of the throttle."""

from apex.actor.trials import TrialClient
from apex.core.scheduler import Waiting
from apex.core.steps import TimeStep
from apex.envs.vector import VectorEnv
from apex.run.rate_limiter import RateLimiter
from apex.run.state import Progress, ProgressClient
from apex.run.weights import WeightClient


class ThrottleGate:
    """Once open, it stays so until it is closed, so that Redis is asked only once per flush."""

    def __init__(
        self,
        throttle: RateLimiter,
        progress: ProgressClient,
        weights: WeightClient,
        trials: TrialClient,
        waiting: Waiting,
    ) -> None:
        self._trials = trials
        self._throttle = throttle
        self._progress = progress
        self._weights = weights
        self._waiting = waiting
        self._is_open = False

    @property
    def waiting_for(self) -> str | None:
        return self._waiting.recent

    @property
    def ending(self) -> str:
        """Why the run ended, or empty."""
        return self._progress.latest.finished

    def is_open(self) -> bool:
        """If it is not, this has waited for a moment."""
        if not (self._is_open or (progress := self._progress.poll()).finished):
            if reason := self._reason_to_wait(progress):
                self._waiting.on(reason if progress.learner_is_alive else "the learner, which has stopped")
            else:
                self._open()
        return self._is_open

    def close(self) -> None:
        self._is_open = False

    def observe(self, outcome: TimeStep) -> None:
        pass

    def wants_flush(self) -> bool:
        return False

    def _reason_to_wait(self, progress: Progress) -> str | None:
        self._trials.refresh()
        if self._trials.is_final:
            return None if self._trials.is_playing else "the learner to end the run"
        return self._throttle.actors_wait_for(progress)

    def _open(self) -> None:
        if self._waiting.over() or not self._weights.version:
            self._weights.wait_for_latest()
        self._is_open = True


class RealTimeGate(ThrottleGate):
    """For one environment that does not pause. It waits only between episodes, and resets once more after a wait."""

    def __init__(
        self,
        throttle: RateLimiter,
        progress: ProgressClient,
        weights: WeightClient,
        trials: TrialClient,
        waiting: Waiting,
        envs: VectorEnv,
    ) -> None:
        super().__init__(throttle, progress, weights, trials, waiting)
        self._envs = envs
        self._is_in_episode = self._has_waited = False

    def observe(self, outcome: TimeStep) -> None:
        has_ended = outcome.episodes if self._envs.spaces.agents > 1 else outcome.endings
        self._is_in_episode = not (has_ended or outcome.failures)

    def wants_flush(self) -> bool:
        """At an episode's end, since the throttle is asked only after a flush."""
        return self._is_open and not self._is_in_episode

    def _reason_to_wait(self, progress: Progress) -> str | None:
        reason = None if self._is_in_episode else super()._reason_to_wait(progress)
        self._has_waited |= bool(reason)
        return reason

    def _open(self) -> None:
        super()._open()
        if self._has_waited:
            self._envs.restart()
        self._has_waited = False


class ServingGate(ThrottleGate):
    """For clients. The actor goes on listening while they are held, so that it can tell them what they wait for."""

    def __init__(
        self,
        throttle: RateLimiter,
        progress: ProgressClient,
        weights: WeightClient,
        trials: TrialClient,
        waiting: Waiting,
        *,
        starts_only: bool,
    ) -> None:
        super().__init__(throttle, progress, weights, trials, waiting)
        self.reason = ""
        self._starts_only = starts_only

    def is_open(self) -> bool:
        """While only starts are held, steps go on, and Redis is still asked only once per flush."""
        if not self._is_open:
            progress = self._progress.poll()
            self.reason = self._reason_to_wait(progress) or ""
            if self.reason and not progress.learner_is_alive:
                self.reason = "the learner, which has stopped"
            if self.reason:
                self._waiting.on(self.reason)
                self._is_open = self._starts_only
            else:
                self._open()
        return not self.ending

    def holds(self, *, is_start: bool) -> bool:
        return bool(self.reason) and (is_start or not self._starts_only)
