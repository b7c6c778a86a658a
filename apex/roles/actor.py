"""The actor's loop."""

import math
import time
from collections.abc import Callable

from apex.agents.protocols import Policy
from apex.envs.vector import Envs
from apex.experience.adder import Adder
from apex.roles.follower import Follower
from apex.roles.outbox import Outbox
from apex.roles.settings import ActorSettings
from apex.roles.waiting import Waiting
from apex.roles.watchdog import Watchdog
from apex.run.throttle import Throttle

_LONGEST_SILENCE = 0.25  # Seconds. Slow environments and long waits still show in `apex status`.


class Actor:
    """Talks to Redis once per flush, not once per step. With a constant `clock`, timing decides nothing."""

    def __init__(
        self,
        *,
        envs: Envs,
        policy: Policy,
        adder: Adder,
        outbox: Outbox,
        follower: Follower,
        throttle: Throttle,
        waiting: Waiting,
        watchdog: Watchdog,
        settings: ActorSettings,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.episodes = 0
        self._envs = envs
        self._policy = policy
        self._adder = adder
        self._outbox = outbox
        self._follower = follower
        self._throttle = throttle
        self._waiting = waiting
        self._watchdog = watchdog
        self._settings = settings
        self._clock = clock
        self._is_cleared = False
        self._steps_since_pull = math.inf
        self._flushed_at = self._blocks_closed_at = clock()

    @property
    def ending(self) -> str:
        """Why the run ended, or empty."""
        return self._follower.progress.finished

    def step(self) -> None:
        """Step every environment once, or wait for a moment."""
        if self._is_cleared or self._ask_throttle():
            self._pull_weights_if_due()
            observations = self._envs.observations
            decision = self._policy.act(observations)
            with self._watchdog:
                outcome = self._envs.step(decision.actions)
            self._policy.observe(outcome)
            self._outbox.add_items(self._adder.add(observations, decision, outcome))
            self._outbox.add_outcome(outcome)
            self.episodes += len(outcome.episodes)
            self._steps_since_pull += outcome.steps
        if self._outbox.steps >= self._settings.flush or self._clock() - self._flushed_at > _LONGEST_SILENCE:
            self._flush()

    def finish(self) -> None:
        """Hand over every step that has not been."""
        self._outbox.add_items(self._adder.finish())
        self._flush()

    def _ask_throttle(self) -> bool:
        progress = self._follower.look()
        if progress.finished:
            return False
        if reason := self._throttle.actors_wait_for(progress):
            self._waiting.on(reason if progress.learner_is_alive else "the learner, which has stopped")
            return False
        if self._waiting.over() or not self._follower.weights_version:
            self._steps_since_pull = math.inf
        self._is_cleared = True
        return True

    def _pull_weights_if_due(self) -> None:
        if self._steps_since_pull >= self._settings.pull_every:
            if self._outbox.steps:  # Otherwise the throttle has just looked.
                self._follower.look()
            self._follower.refresh(self._policy)
            self._steps_since_pull = 0

    def _flush(self) -> None:
        if self._clock() - self._blocks_closed_at > self._settings.max_block_age:
            self._outbox.add_items(self._adder.close_blocks())
            self._blocks_closed_at = self._clock()
        weights = {"weights_version": self._follower.weights_version, "weights_steps": self._follower.weights_steps}
        self._outbox.flush({"waiting_for": self._waiting.recent, **weights})
        self._flushed_at, self._is_cleared = self._clock(), False
