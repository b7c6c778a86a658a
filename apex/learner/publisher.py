"""The learner's side of the throttle: sends its counter and weights, and brings back the run's progress."""

import logging
import threading
import time
from collections import deque
from dataclasses import replace

from apex.agents.training.trainer import Trainer
from apex.config.sections import LearnerSettings
from apex.core.arrays import Tensors, encode, halved
from apex.core.scheduler import Waiting
from apex.learner.stopping import StopConditions
from apex.learner.updater import Updater
from apex.run.lease import Lease
from apex.run.rate_limiter import RateLimiter
from apex.run.state import ACTOR, EVALUATOR, Progress

log = logging.getLogger(__name__)

_SECONDS_FOR_ACTORS, _SECONDS_FOR_EVALUATOR = 4.0, 120.0


class Publisher:
    """The learner's own thread never waits for Redis here. `exchange` does the talking, on another."""

    def __init__(
        self,
        lease: Lease,
        throttle: RateLimiter,
        trainer: Trainer,
        updater: Updater,
        settings: LearnerSettings,
        *,
        warm_start: int,
    ) -> None:
        """For the first `warm_start` updates, actors keep the weights that the run began with."""
        self._warm_start = warm_start
        self._trainer = trainer
        self._updater = updater
        self._settings = settings
        self._offered_steps = updater.steps
        self._lease = lease
        self._throttle = throttle
        self._weights: deque[tuple[Tensors, int]] = deque(maxlen=1)  # Newer weights push unsent ones out.
        self._first = lease.run.progress()
        self._seen = replace(self._first, anchor=throttle.next_anchor(None, self._first))

    @property
    def progress(self) -> Progress:
        """As last seen, but with the learner's own counts."""
        return self._with_own_counts(self._seen)

    def publish_if_due(self) -> None:
        steps = self._updater.steps
        if steps % self._settings.publish_every == 0 and steps != self._offered_steps and steps >= self._warm_start:
            self._offer_weights()

    def exchange(self) -> None:
        self._send({})
        progress = self._with_own_counts(self._lease.run.progress())
        if progress.replay.epochs != self._seen.replay.epochs:
            progress = self._mend_server(progress)
        self._seen = replace(progress, anchor=self._throttle.next_anchor(self._seen, progress))

    def close(self, conditions: StopConditions, stop: threading.Event) -> None:
        """Once the other thread has stopped: send what is left, and if the run has ended, say so to everyone."""
        if self._updater.steps >= max(1, self._warm_start):
            self._offer_weights()
        if conditions.ending:
            log.info("the run has ended: %s", conditions.ending)
            self._end_run(conditions.ending, stop, seconds_left=conditions.seconds_left)
        self.exchange()

    def _offer_weights(self) -> None:
        self._offered_steps = self._updater.steps
        self._weights.append((self._trainer.weights(), self._offered_steps))

    def _end_run(self, reason: str, stop: threading.Event, *, seconds_left: float | None) -> None:
        """Then give actors time for their last flush, and an evaluator for the evaluation that it has begun."""
        self._send({"finished": reason})
        began, waiting = time.monotonic(), Waiting()
        for_evaluator = _SECONDS_FOR_EVALUATOR if seconds_left is None else min(_SECONDS_FOR_EVALUATOR, seconds_left)
        for kind, seconds in {ACTOR: _SECONDS_FOR_ACTORS, EVALUATOR: for_evaluator}.items():
            while time.monotonic() - began < seconds and not stop.is_set():
                if not (left := [member for member in self._lease.run.members() if member.startswith(kind)]):
                    break
                waiting.on(f"the last report of {left[0]}")
                self._send({})  # Renews the lease.

    def _send(self, state: dict[str, int | str]) -> None:
        weights, weights_steps = self._weights.pop() if self._weights else (None, 0)
        progress = self.progress
        anchor = " ".join(map(str, progress.anchor or ()))
        self._lease.publish(
            {"learner_steps": progress.learner_steps, "sampled": progress.sampled, "anchor": anchor, **state},
            weights=encode(halved(weights) if self._settings.publish_half else weights) if weights else b"",
            weights_steps=weights_steps,
        )

    def _mend_server(self, progress: Progress) -> Progress:
        """A new epoch may be a server that restarted from an older snapshot. Tell it what it has forgotten."""
        log.warning("the server restarted, or the replay was emptied: going on with %d items", progress.replay.size)
        run = self._lease.run
        run.storage.raise_fence()
        lost = progress.counts_behind(env_steps=self._seen.env_steps, episodes=self._seen.episodes)
        self._send({**run.manifest.state(), **lost, "finished": ""})
        return self._with_own_counts(run.progress())

    def _with_own_counts(self, progress: Progress) -> Progress:
        steps = self._updater.steps
        sampled = self._first.sampled + (steps - self._first.learner_steps) * self._throttle.batch_size
        return replace(progress, learner_steps=steps, sampled=sampled)
