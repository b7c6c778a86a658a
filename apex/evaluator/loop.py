"""The evaluator's loop, on a live run's weights."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from apex.core.scheduler import Waiting
from apex.core.scores import evaluation_row
from apex.core.steps import Episode
from apex.evaluator.scoring import EndlessEpisodeError
from apex.run.lease import Lease
from apex.run.state import ProgressClient
from apex.run.weights import WeightClient

log = logging.getLogger(__name__)


@dataclass
class Evaluator:
    """Evaluates the published weights each time the run passes a multiple of `every` environment steps."""

    lease: Lease
    progress: ProgressClient
    weights: WeightClient
    evaluate: Callable[[int], list[Episode] | None]
    """Takes the run's steps, and plays the policy's episodes, or gives up."""
    waiting: Waiting
    every: int

    def __post_init__(self) -> None:
        latest = self.lease.run.latest_events("evaluations", 1)
        self._due = self._next_after(latest[0].data["env_steps"] if latest else 0)

    @property
    def ending(self) -> str:
        return self.progress.latest.finished

    def step(self) -> dict[str, Any] | None:
        """Returns the row that was reported, if an evaluation was due."""
        progress = self.progress.poll()
        if progress.env_steps < self._due or progress.weights_version in (0, self.weights.version):
            self.waiting.on("the next evaluation to be due")
            return None
        self.weights.wait_for_latest()
        self._due = self._next_after(progress.env_steps)
        try:
            episodes = self.evaluate(progress.env_steps)
        except EndlessEpisodeError as error:
            log.warning("this evaluation is left out, since %s", error)
            return None
        if episodes is None:
            return None
        counters = {"env_steps": progress.env_steps, "learner_steps": self.weights.learner_steps}
        row = counters | evaluation_row(episodes)
        self.lease.report({}, stream="evaluations", events=[row])
        return row

    def _next_after(self, env_steps: int) -> int:
        return (env_steps // self.every + 1) * self.every
