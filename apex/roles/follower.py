"""What a role that follows a run sees of it: its progress, and its latest weights."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor, Future

from apex.agents.protocols import Policy
from apex.roles.background import InTurnExecutor
from apex.run.progress import Progress
from apex.run.shared_weights import SharedWeights
from apex.run.state import Run, Weights
from apex.store.errors import ApexError


class SettingsChangedError(ApexError):
    """A learner has resumed the run with other settings. Whoever built parts from the old ones joins again."""


class Follower:
    """`patience` is how many seconds the run may be without a learner. Weights are downloaded on `executor`."""

    def __init__(
        self,
        run: Run,
        *,
        patience: float = math.inf,
        executor: Executor | None = None,
        shared: SharedWeights | None = None,
    ) -> None:
        self.progress: Progress = run.progress()
        self.weights_version = 0
        self.weights_steps = 0
        self._run = run
        self._shared = shared
        self._executor = executor or InTurnExecutor()
        self._download: Future[Weights | None] | None = None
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

    def pull(self, *, latest: bool = False) -> None:
        """Begin to download the published weights, if at the last look they were not the ones in use.

        Unless the `latest` are needed, any newer ones that a neighbour has downloaded will do.
        """
        if self._download is None and self.progress.weights_version != self.weights_version:
            at_least = self.progress.weights_version if latest else self.weights_version + 1
            self._download = self._executor.submit(self._fetch, at_least)

    def deliver(self, policies: Sequence[Policy], *, wait: bool = False) -> None:
        """Give the policies the weights of a download that has ended, or with `wait`, of one that is under way."""
        if self._download and (wait or self._download.done()):
            weights, self._download = self._download.result(), None
            if weights:
                for policy in policies:
                    policy.load(weights.tensors)
                self.weights_version, self.weights_steps = weights.version, weights.learner_steps

    def refresh(self, policies: Sequence[Policy]) -> None:
        """Wait for the weights of the last look."""
        self.deliver(policies, wait=True)
        self.pull(latest=True)
        self.deliver(policies, wait=True)

    def _fetch(self, at_least: int) -> Weights | None:
        published = self._shared.fetch(at_least) if self._shared else self._run.published()
        return published.decoded() if published else None
