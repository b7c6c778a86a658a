"""How an actor or an evaluator keeps up with its run."""

import math

from apex.errors import ApexError
from apex.run.progress import Progress
from apex.run.state import Run


class SettingsChangedError(ApexError):
    """A learner has resumed the run with other settings. Whoever built parts from the old ones joins again."""


class ProgressClient:
    """`patience` is how many seconds the run may be without a learner."""

    def __init__(self, run: Run, *, patience: float = math.inf) -> None:
        self.latest: Progress = run.progress()
        self._run = run
        self._revision = run.manifest.revision
        self._patience = patience
        self._learner_seen = self.latest.now

    def poll(self) -> Progress:
        self.latest = progress = self._run.progress()
        if progress.revision != self._revision:
            raise SettingsChangedError("the learner has changed the run's settings")
        if progress.learner_is_alive or progress.finished:
            self._learner_seen = progress.now
        elif progress.now - self._learner_seen > self._patience:
            raise ApexError(f"run {self._run.name!r} has had no learner for {self._patience:g} s: start one")
        return progress
