"""What a role that follows a run sees of it: its progress, and its latest weights."""

import math

from apex.agents.protocols import Policy
from apex.run.progress import Progress
from apex.run.state import Run
from apex.store.errors import ApexError


class SettingsChangedError(ApexError):
    """A learner has resumed the run with other settings. Whoever built parts from the old ones joins again."""


class Follower:
    """`patience` is how many seconds the run may be without a learner."""

    def __init__(self, run: Run, *, patience: float = math.inf) -> None:
        self.progress: Progress = run.progress()
        self.weights_version = 0
        self.weights_steps = 0
        self._run = run
        self._revision = run.manifest.revision
        self._patience = patience
        self._learner_seen = self.progress.now

    def look(self) -> Progress:
        self.progress = progress = self._run.progress()
        if progress.revision != self._revision:
            raise SettingsChangedError("the learner has changed the run's settings")
        if progress.learner_is_alive or progress.finished:
            self._learner_seen = progress.now
        elif progress.now - self._learner_seen > self._patience:
            raise ApexError(f"run {self._run.name!r} has had no learner for {self._patience:g} s: start one")
        return progress

    def refresh(self, policy: Policy) -> None:
        """Give the policy the published weights, if at the last look they were not the ones that it has."""
        if self.progress.weights_version != self.weights_version and (weights := self._run.weights()):
            policy.load(weights.tensors)
            self.weights_version, self.weights_steps = weights.version, weights.learner_steps
