"""Brings the learner's published weights to a policy."""

from collections.abc import Callable
from concurrent.futures import Executor, Future

from apex.core.arrays import Tensors
from apex.core.background import InlineExecutor
from apex.run.progress_client import ProgressClient
from apex.run.shared_weights import SharedWeights
from apex.run.state import Run, Weights

SHARED_WEIGHTS = "APEX_SHARED_WEIGHTS"
"""Tells an actor the descriptor of the file through which it shares weights with its neighbours."""


class WeightClient:
    """Downloads on `executor`, and calls `load` in the caller's thread.

    It goes by the last poll of `progress`. With `polls`, it makes one of its own before each periodic download.
    """

    def __init__(
        self,
        run: Run,
        progress: ProgressClient,
        load: Callable[[Tensors], None],
        *,
        every: int = 1,
        polls: bool = False,
        executor: Executor | None = None,
        shared: SharedWeights | None = None,
    ) -> None:
        self.version = self.learner_steps = 0
        self.lag = 0
        """The updates by which the weights were behind the learner at the last counted step."""
        self._run = run
        self._progress = progress
        self._load = load
        self._every = every
        self._polls = polls
        self._executor = executor or InlineExecutor()
        self._shared = shared
        self._download: Future[Weights | None] | None = None
        self._steps_since_download = 0

    def count(self, steps: int) -> None:
        self._steps_since_download += steps
        if steps:
            self.lag = max(0, self._progress.latest.learner_steps - self.learner_steps)

    def refresh(self) -> None:
        """Start a download every so many counted steps, and load one that has finished. It never waits for one."""
        if self._steps_since_download >= self._every:
            if self._polls:
                self._progress.poll()
            self._start_download(at_least=self.version + 1)  # Any newer ones that a neighbour has will do.
        if self._download and self._download.done():
            self._finish_download()

    def wait_for_latest(self) -> None:
        self._finish_download()
        self._start_download(at_least=self._progress.latest.weights_version)
        self._finish_download()

    def _start_download(self, *, at_least: int) -> None:
        self._steps_since_download = 0
        if self._download is None and self._progress.latest.weights_version != self.version:
            self._download = self._executor.submit(self._fetch, at_least)

    def _finish_download(self) -> None:
        download, self._download = self._download, None
        if download and (weights := download.result()):
            self._load(weights.tensors)
            self.version, self.learner_steps = weights.version, weights.learner_steps

    def _fetch(self, at_least: int) -> Weights | None:
        published = self._shared.fetch(at_least) if self._shared else self._run.published()
        return published.decoded() if published else None
