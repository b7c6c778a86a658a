"""Decides when checkpoints are due, and writes them beside the update loop."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from apex.agents.training.trainer import Trainer
from apex.config.sections import CheckpointSettings
from apex.learner.stopping import RecentReturns, Score
from apex.run.checkpoints import Checkpoint
from apex.run.folder import RunFolder
from apex.run.manifest import RunManifest
from apex.run.progress import Counters, Progress

_SECONDS_BETWEEN_BESTS = 5.0


class Checkpointer:
    """One save is under way at a time. Its error, if any, is raised by the next call."""

    def __init__(
        self,
        trainer: Trainer,
        folder: RunFolder,
        manifest: RunManifest,
        settings: CheckpointSettings,
        returns: RecentReturns,
        *,
        best: Score,
        steps: int,
    ) -> None:
        self._trainer = trainer
        self._folder = folder
        self._manifest = manifest
        self._settings = settings
        self._returns = returns
        self._best = best
        self._saved_steps = steps
        self._saved_at = time.monotonic()
        self._executor = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def save_if_due(self, progress: Progress) -> None:
        if self._saving and self._saving.done():
            self._wait()
        steps, since = progress.learner_steps, time.monotonic() - self._saved_at
        if steps != self._saved_steps and (
            steps % self._settings.every == 0
            or since > self._settings.last_every
            or (self._returns.score > self._best and since > _SECONDS_BETWEEN_BESTS)
        ):
            self._save(progress)

    def save_now(self, progress: Progress) -> None:
        self._save(progress)
        self._wait()

    def _save(self, progress: Progress) -> None:
        self._wait()
        steps, score = progress.learner_steps, self._returns.score
        names: list[str | int] = ["last"]
        if score > self._best or not self._folder.checkpoints.path("best").exists():
            self._best = score
            names.append("best")
        if steps and steps % self._settings.every == 0:
            names.append(steps)
        counters = Counters(progress.env_steps, steps, progress.sampled, progress.episodes)
        checkpoint = Checkpoint(self._manifest, counters, self._best, self._trainer.state())
        self._saving = self._executor.submit(self._folder.checkpoints.save, checkpoint, names, keep=self._settings.keep)
        self._saved_steps, self._saved_at = steps, time.monotonic()

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()
