"""The learner's loop."""

import logging
import threading

from apex.agents.protocols import Trainer
from apex.roles.background import Chores
from apex.roles.publisher import Publisher
from apex.roles.referee import Referee
from apex.roles.reporter import Reporter
from apex.roles.saver import Saver
from apex.roles.stopwatch import Stopwatch
from apex.roles.team import Vote
from apex.roles.updater import Updater
from apex.roles.waiting import Waiting
from apex.run.lease import RENEW_SECONDS
from apex.run.throttle import Throttle

log = logging.getLogger(__name__)

STAGES = ("throttle", "sample", "update", "publish")


class Learner:
    """Only updates happen in this loop. Its parts do their I/O on threads of their own."""

    def __init__(
        self,
        *,
        trainer: Trainer,
        updater: Updater,
        publisher: Publisher,
        referee: Referee,
        saver: Saver,
        reporter: Reporter,
        throttle: Throttle,
        waiting: Waiting,
        chores: Chores,
        stopwatch: Stopwatch,
        publish_every: int,
    ) -> None:
        self.ending = ""
        """Why the run ended, or empty."""
        self._trainer = trainer
        self._updater = updater
        self._publisher = publisher
        self._referee = referee
        self._saver = saver
        self._reporter = reporter
        self._throttle = throttle
        self._waiting = waiting
        self._chores = chores
        self._stopwatch = stopwatch
        self._publish_every = publish_every

    @property
    def steps(self) -> int:
        return self._publisher.learner_steps

    @property
    def seconds_left(self) -> float | None:
        return self._referee.seconds_left

    def start_chores(self, *, in_turn: bool) -> None:
        """With `in_turn`, what can change the course of the run happens within `step`, and not on threads."""
        self._refresh_score()
        pause = 0.01 if self._throttle.samples_per_insert else 0.05
        self._chores.add(self._publisher.exchange, every=pause, in_turn=in_turn)
        self._chores.add(self._refresh_score, every=0.1, in_turn=in_turn)
        self._chores.add(self._report, every=RENEW_SECONDS)

    def step(self) -> None:
        """Take one update, or wait for a moment, or decide that the run is over."""
        self._stopwatch.enter("publish")
        self._chores.tend()
        progress = self._publisher.progress
        self._saver.save_if_due(progress, self._referee.score)
        self.ending = self._referee.verdict(progress)
        if self.ending:
            return
        if reason := self._throttle.learner_waits_for(progress):
            self._stopwatch.enter("throttle")
            self._updater.sit_out()
            self._waiting.on(reason)
        else:
            self._waiting.over()
            self._update(progress.learner_steps)

    def save(self) -> None:
        """Write the last checkpoint now. It needs no server."""
        self._saver.save_now(self._publisher.progress, self._referee.score)

    def wind_down(self, stop: threading.Event) -> None:
        """Once the chores have stopped: send what is left, and if the run has ended, say so to everyone."""
        self._updater.close()
        if self._publisher.learner_steps:
            self._publisher.offer_weights(self._trainer.weights())
        if self.ending:
            log.info("the run has ended: %s", self.ending)
            self._publisher.end_run(self.ending, stop, seconds_left=self.seconds_left)
        self._publisher.exchange()
        self._refresh_score()
        self._report(is_last=True)

    def _refresh_score(self) -> None:
        self._referee.refresh_score(self._publisher.progress)

    def _report(self, *, is_last: bool = False) -> None:
        progress, score, left = self._publisher.progress, self._referee.score, self.seconds_left
        self._reporter.report(progress, score, self._waiting.recent, is_last=is_last, seconds_left=left)

    def _update(self, step: int) -> None:
        if self._updater.update(step) is Vote.GO:
            self._publisher.learner_steps = step + 1
            if (step + 1) % self._publish_every == 0:
                self._stopwatch.enter("publish")
                self._publisher.offer_weights(self._trainer.weights())
