"""The learner's loop: Algorithm 2 of Horgan et al. (2018). Its parts do their I/O on other threads."""

from dataclasses import dataclass

from apex.learner.checkpointer import Checkpointer
from apex.learner.publisher import Publisher
from apex.learner.stopping import StopConditions
from apex.learner.updater import Updater
from apex.run.throttle import Throttle
from apex.runtime.background import BackgroundTasks
from apex.runtime.waiting import Waiting


@dataclass
class Learner:
    updater: Updater
    publisher: Publisher
    checkpointer: Checkpointer
    stop_conditions: StopConditions
    throttle: Throttle
    waiting: Waiting
    background: BackgroundTasks

    def step(self) -> None:
        """Take one update, or wait for a moment, or find that the run is over."""
        self.background.poll()
        progress = self.publisher.progress
        self.checkpointer.save_if_due(progress)
        if self.stop_conditions.are_met(progress):
            return
        if reason := self.throttle.learner_waits_for(progress):
            self.updater.skip(lambda: self.waiting.on(reason))
        else:
            self.waiting.over()
            self.updater.update()
            self.publisher.publish_if_due()

    def save(self) -> None:
        """Write the last checkpoint now. It needs no server."""
        self.checkpointer.save_now(self.publisher.progress)
