"""The learner's loop: Algorithm 2 of Horgan et al. (2018). Its parts do their I/O on other threads."""

import logging
from dataclasses import dataclass

from apex.core.scheduler import BackgroundTasks, Waiting
from apex.learner.checkpointer import Checkpointer
from apex.learner.publisher import Publisher
from apex.learner.selection import Selector
from apex.learner.stopping import StopConditions
from apex.learner.updater import Updater
from apex.run.rate_limiter import RateLimiter
from apex.run.state import Progress

log = logging.getLogger(__name__)


@dataclass
class Learner:
    updater: Updater
    publisher: Publisher
    checkpointer: Checkpointer
    selector: Selector
    stop_conditions: StopConditions
    throttle: RateLimiter
    waiting: Waiting
    background: BackgroundTasks
    is_finished: bool = False

    def step(self) -> None:
        """Take one update, or wait for a moment, or find that the run is over."""
        self.background.poll()
        progress = self.publisher.progress
        self.checkpointer.save_if_due(progress)
        self.selector.set_aside_if_due(progress)
        if self.stop_conditions.are_met(progress, self.selector.reached_goal):
            self._score_final_weights(progress)
        elif reason := self.throttle.learner_waits_for(progress):
            self.updater.skip(lambda: self.waiting.on(reason))
        else:
            self.waiting.over()
            self.updater.update()
            self.publisher.publish_if_due()

    def save(self) -> None:
        """Write the last checkpoint now. It needs no server."""
        self.checkpointer.save_now(self.publisher.progress)

    def _score_final_weights(self, progress: Progress) -> None:
        self.selector.finish(progress)
        if self.selector.is_done:
            self.is_finished = True
        elif self.stop_conditions.is_past_overtime:
            log.warning("the time limit leaves the final evaluation unfinished: `apex eval --checkpoint last` plays it")
            self.is_finished = True
        else:
            self.updater.skip(lambda: self.waiting.on("the final evaluation"))
