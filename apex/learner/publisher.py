"""Sends the learner's weights and counts to Redis, and brings back the run's progress for the rate limiter."""

import logging
import threading
import time
from collections import deque
from dataclasses import replace

from apex.agents.trainer import Trainer
from apex.config.sections import LearnerSettings
from apex.core.arrays import Tensors, encode, halved
from apex.core.scheduler import Waiting
from apex.run.lease import Lease
from apex.run.rate_limiter import RateLimiter
from apex.run.state import ACTOR, EVALUATOR, RunProgress

log = logging.getLogger(__name__)

_SECONDS_FOR_ACTORS, _SECONDS_FOR_EVALUATOR = 4.0, 120.0


def encode_weights(weights: Tensors, settings: LearnerSettings) -> bytes:
    """The weights as they are published."""
    return encode(halved(weights) if settings.publish_half else weights)


class Publisher:
    """Publishes the learner's counts and weights. Only `exchange` and `close` wait for Redis, never the updates."""

    def __init__(
        self,
        lease: Lease,
        rate_limiter: RateLimiter,
        trainer: Trainer,
        settings: LearnerSettings,
        *,
        steps: int,
        warm_start: int,
    ) -> None:
        """The run has `steps` updates so far. For the first `warm_start`, actors keep the run's first weights."""
        self._steps = steps
        self._warm_start = warm_start
        self._trainer = trainer
        self._settings = settings
        self._lease = lease
        self._rate_limiter = rate_limiter
        self._weights: deque[tuple[Tensors, int]] = deque(maxlen=1)  # Newer weights push unsent ones out.
        self._empty_at = time.monotonic()
        """When the replay was last seen empty, or else when the learner started."""
        self._first = lease.run.progress()
        self._seen = replace(self._first, baseline=rate_limiter.next_baseline(None, self._first))

    @property
    def progress(self) -> RunProgress:
        """The run's progress as last seen, but with the learner's own counts."""
        return self._with_own_counts(self._seen)

    def publish(self, steps: int) -> None:
        """Leave the count of updates for the next `exchange`, and the weights too if they are due."""
        every = self._settings.publish_every
        is_due = steps // every > self._steps // every
        self._steps = steps
        if is_due and steps >= self._warm_start:
            self._offer_weights()

    def exchange(self) -> None:
        """Send the counts and any new weights, and read the run's progress."""
        self._send({})
        progress = self._with_own_counts(self._lease.run.progress())
        if progress.replay.epochs != self._seen.replay.epochs:
            progress = self._mend_server(progress)
        if not progress.replay.size:
            self._empty_at = time.monotonic()
        waited = time.monotonic() - self._empty_at
        self._seen = replace(progress, baseline=self._rate_limiter.next_baseline(self._seen, progress, waited))

    def close(self, stop_reason: str, stop: threading.Event, *, seconds_left: float | None) -> None:
        """Send what is left, and the `stop_reason` if the run has ended. The other thread must have stopped."""
        if self._steps >= max(1, self._warm_start):
            self._offer_weights()
        if stop_reason:
            log.info("the run has ended: %s", stop_reason)
            self._end_run(stop_reason, stop, seconds_left=seconds_left)
        self.exchange()

    def _offer_weights(self) -> None:
        self._weights.append((self._trainer.weights(), self._steps))

    def _end_run(self, reason: str, stop: threading.Event, *, seconds_left: float | None) -> None:
        """Mark the run as finished, and wait for the actors' last flush and for an evaluation that has begun."""
        self._send({"finished": reason})
        began = time.monotonic()
        waiting = Waiting()
        for_evaluator = _SECONDS_FOR_EVALUATOR if seconds_left is None else min(_SECONDS_FOR_EVALUATOR, seconds_left)
        for kind, seconds in {ACTOR: _SECONDS_FOR_ACTORS, EVALUATOR: for_evaluator}.items():
            while time.monotonic() - began < seconds and not stop.is_set():
                left = [role for role in self._lease.run.live_roles() if role.startswith(kind)]
                if not left:
                    break
                waiting.on(f"the last report of {left[0]}")
                self._send({})  # Renews the lease.

    def _send(self, state: dict[str, int | str]) -> None:
        weights, weights_steps = self._weights.pop() if self._weights else (None, 0)
        progress = self.progress
        baseline = " ".join(map(str, progress.baseline or ()))
        self._lease.publish(
            {"learner_steps": progress.learner_steps, "sampled": progress.sampled, "anchor": baseline, **state},
            weights=encode_weights(weights, self._settings) if weights else b"",
            weights_steps=weights_steps,
        )

    def _mend_server(self, progress: RunProgress) -> RunProgress:
        """Tell the server what it may have forgotten, since a new epoch can mean a restart from an older snapshot."""
        log.warning("the server restarted, or the replay was emptied: going on with %d items", progress.replay.size)
        run = self._lease.run
        run.storage.raise_fence()
        lost = progress.counts_behind(env_steps=self._seen.env_steps, episodes=self._seen.episodes)
        self._send({**run.manifest.state(), **lost, "finished": ""})
        return self._with_own_counts(run.progress())

    def _with_own_counts(self, progress: RunProgress) -> RunProgress:
        steps = self._steps  # Read once, since the learner's thread changes it.
        sampled = self._first.sampled + (steps - self._first.learner_steps) * self._rate_limiter.batch_size
        return replace(progress, learner_steps=steps, sampled=sampled)
