"""The actor's side of the rate limiter: which environments may be sent an action."""

from apex.actor.trials import TrialClient
from apex.core.arrays import Array
from apex.core.scheduler import Waiting
from apex.core.steps import TimeStep
from apex.envs.vector import VectorEnv
from apex.run.rate_limiter import RateLimiter
from apex.run.state import ProgressClient, RunProgress
from apex.run.weights import WeightClient

_SECONDS_IDLE = 0.05
_SECONDS_HOLDING = 0.005


class Limiter:
    """Holds environments back while the actors are ahead of the learner, or have nothing left to play.

    It asks Redis once per flush, and at every turn while all are held. With `between_episodes`, for simulators that do
    not pause, it holds only those that are about to begin an episode, and resets them once more after the wait.
    """

    def __init__(
        self,
        rate_limiter: RateLimiter,
        *,
        progress: ProgressClient,
        weights: WeightClient,
        trials: TrialClient,
        envs: VectorEnv,
        waiting: Waiting,
        between_episodes: bool,
    ) -> None:
        self.reason = ""
        """What the environments that are held wait for. Empty while all may go on."""
        self.timeout = _SECONDS_IDLE
        """How long the actor may wait for a step before it comes back here."""
        self.wants_flush = False
        """Whether the last open episode has just ended, so that it is time to ask again."""
        self._rate_limiter = rate_limiter
        self._progress = progress
        self._weights = weights
        self._trials = trials
        self._envs = envs
        self._waiting = waiting
        self._between_episodes = between_episodes
        self._is_expired = True
        self._has_held = False
        self._in_episode: set[int] = set()
        """With `between_episodes`, the environments that cannot be held. Several agents' rows count as one."""

    @property
    def waiting_for(self) -> str | None:
        """What was waited for in the last second, for `apex status`."""
        return self._waiting.recent

    @property
    def stop_reason(self) -> str:
        """Why the run has ended, or empty."""
        return self._progress.latest.finished

    def refresh(self) -> None:
        """Ask the server whether the actor may go on, if the last answer has expired."""
        if not self._is_expired:
            return
        progress = self._progress.poll()
        if progress.finished:
            return
        self.reason = self._reason_to_wait(progress)
        if self.reason:
            return
        self._is_expired = False
        if self._waiting.over() or not self._weights.version:
            self._weights.wait_for_latest()
        if self._between_episodes and self._has_held:
            self._envs.restart()
        self._has_held = False

    def admit(self, env_ids: Array, observations: Array) -> tuple[Array, Array]:
        """Return those of the ready environments that may act. If some may not, this has waited for a moment."""
        self.timeout = _SECONDS_IDLE
        if self.stop_reason:
            return env_ids[:0], observations[:0]
        if not self.reason:
            return env_ids, observations
        agents = self._envs.spaces.agents
        rows = [row for row, env_id in enumerate(env_ids.tolist()) if env_id // agents in self._in_episode]
        if rows:
            self._is_expired = False
        if len(rows) < len(env_ids):
            self._has_held = True
            self.timeout = _SECONDS_HOLDING
        if len(rows) < len(env_ids) or not rows:
            self._waiting.on(self.reason)
        return env_ids[rows], observations[rows]

    def observe(self, step: TimeStep) -> None:
        """Note which environments are in the middle of an episode."""
        if not self._between_episodes:
            return
        agents = self._envs.spaces.agents
        self._in_episode.update((step.env_ids // agents).tolist())
        self._in_episode.difference_update((step.env_ids[step.abandoned] // agents).tolist())
        self._in_episode.difference_update(episode.env // agents for episode in step.episodes)
        self.wants_flush = not self._in_episode

    def expire(self) -> None:
        """Have the next turn ask again. The actor calls this after each flush."""
        self._is_expired = True
        self.wants_flush = False

    def _reason_to_wait(self, progress: RunProgress) -> str:
        self._trials.refresh()
        if self._trials.is_final:
            reason = "" if self._trials.is_playing else "the learner to end the run"
        else:
            reason = self._rate_limiter.actors_wait_for(progress) or ""
        return "the learner, which has stopped" if reason and not progress.learner_is_alive else reason
