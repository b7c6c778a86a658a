"""The actor's loop."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from apex.agents.protocols import Policy
from apex.envs.vector import Envs
from apex.experience.adder import Adder
from apex.experience.steps import Decision
from apex.roles.follower import Follower
from apex.roles.outbox import Outbox
from apex.roles.settings import ActorSettings
from apex.roles.stopwatch import Stopwatch
from apex.roles.waiting import Waiting
from apex.roles.watchdog import Watchdog
from apex.run.throttle import Throttle

_LONGEST_SILENCE = 0.25  # Seconds. Slow environments and long waits still show in `apex status`.
_UNTHROTTLED_PAUSE = 0.05  # Seconds between talks with Redis, if there is no ratio to keep.


@dataclass(frozen=True)
class Lane:
    """Environments that step together, with their policy and adder."""

    envs: Envs
    policy: Policy
    adder: Adder
    first_env: int = 0

    def decide(self) -> Decision:
        return self.policy.act(self.envs.observations)


class Actor:
    """Talks to Redis once per flush, not once per step. With a constant `clock`, timing decides nothing.

    Lanes take turns. While one steps, `executor` computes the actions of the next.
    """

    def __init__(
        self,
        *,
        lanes: Sequence[Lane],
        executor: Executor,
        outbox: Outbox,
        follower: Follower,
        throttle: Throttle,
        waiting: Waiting,
        watchdog: Watchdog,
        settings: ActorSettings,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.steps = self.episodes = 0
        self._lanes = deque(lanes)
        self._policies = [lane.policy for lane in lanes]
        self._executor = executor
        self._outbox = outbox
        self._follower = follower
        self._throttle = throttle
        self._waiting = waiting
        self._watchdog = watchdog
        self._settings = settings
        self._clock = clock
        self._stopwatch = Stopwatch("throttle", "weights", "inference", "environment", "experience", "queue")
        self._decided: Decision | None = None
        self._is_cleared = self._is_in_episode = self._is_stale = False
        self._pulled_at = 0
        self._flushed_at = self._blocks_closed_at = clock()

    @property
    def ending(self) -> str:
        """Why the run ended, or empty."""
        return self._follower.progress.finished

    def step(self) -> None:
        """Step the environments of one lane, or wait for a moment."""
        if self._is_cleared or self._ask_throttle():
            self._keep_weights_fresh()
            self._play(self._lanes[0], self._lanes[-1])
            self._lanes.rotate()
        if self._is_flush_due():
            self._flush()

    def finish(self) -> None:
        """Hand over every step that has not been."""
        for lane in self._lanes:
            self._outbox.add_items(lane.adder.finish())
        self._flush()

    def _play(self, lane: Lane, following: Lane) -> None:
        self._stopwatch.enter("inference")
        observations, decision = lane.envs.observations, self._decided or lane.decide()
        deciding = None if following is lane else self._executor.submit(following.decide)
        self._stopwatch.enter("environment")
        with self._watchdog:
            outcome = lane.envs.step(decision.actions)
        self._stopwatch.enter("inference")
        self._decided = deciding.result() if deciding else None
        lane.policy.observe(outcome)
        self._stopwatch.enter("experience")
        self._outbox.add_items(lane.adder.add(observations, decision, outcome))
        self._outbox.add_outcome(outcome, lane.first_env)
        self.episodes += len(outcome.episodes)
        self.steps += outcome.steps
        if self._settings.throttle_between_episodes:
            self._is_in_episode = not (outcome.endings or outcome.failures)
            if not self._is_in_episode:
                self._flush()

    def _ask_throttle(self) -> bool:
        self._stopwatch.enter("throttle")
        progress = self._follower.look()
        if progress.finished:
            return False
        is_real_time = self._settings.throttle_between_episodes
        if not (is_real_time and self._is_in_episode) and (reason := self._throttle.actors_wait_for(progress)):
            self._is_stale = is_real_time
            self._waiting.on(reason if progress.learner_is_alive else "the learner, which has stopped")
            return False
        if self._waiting.over() or not self._follower.weights_version:
            self._stopwatch.enter("weights")
            self._follower.refresh(self._policies)
            self._pulled_at = self.steps
        if self._is_stale:
            self._stopwatch.enter("environment")
            with self._watchdog:
                self._lanes[0].envs.restart()
        self._is_cleared, self._is_stale = True, False
        return True

    def _keep_weights_fresh(self) -> None:
        self._stopwatch.enter("weights")
        if self.steps - self._pulled_at >= self._settings.pull_every:
            if self._outbox.steps and self._settings.pull_every < self._settings.flush:  # Else the last look will do.
                self._follower.look()
            self._follower.pull()
            self._pulled_at = self.steps
        self._follower.deliver(self._policies)

    def _is_flush_due(self) -> bool:
        silence = self._clock() - self._flushed_at
        is_early = not self._throttle.samples_per_insert and 0 < silence < _UNTHROTTLED_PAUSE
        return silence > _LONGEST_SILENCE or (self._outbox.steps >= self._settings.flush and not is_early)

    def _flush(self) -> None:
        self._stopwatch.enter("queue")
        if self._clock() - self._blocks_closed_at > self._settings.max_block_age:
            for lane in self._lanes:
                self._outbox.add_items(lane.adder.close_blocks())
            self._blocks_closed_at = self._clock()
        weights = {"weights_version": self._follower.weights_version, "weights_steps": self._follower.weights_steps}
        self._outbox.flush({"waiting_for": self._waiting.recent, **weights, "time": self._stopwatch.shares()})
        self._flushed_at, self._is_cleared = self._clock(), False
