"""Decides when checkpoints are due, and writes them beside the update loop."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from apex.agents.trainer import Trainer
from apex.config.sections import CheckpointSettings
from apex.envs.wrappers import is_built_in_wrapper
from apex.run.checkpoints import Checkpoint
from apex.run.evaluation import Score
from apex.run.folder import RunFolder
from apex.run.manifest import RunManifest
from apex.run.state import Counters, RunProgress
from apex.run.withheld import withhold


def save_checkpoint(folder: RunFolder, checkpoint: Checkpoint, names: list[str | int], *, keep: int) -> None:
    """Write it without the settings that may be secret, since people pass checkpoints on."""
    folder.checkpoints.save(
        replace(checkpoint, manifest=withhold(checkpoint.manifest, is_built_in_wrapper)), names, keep=keep
    )


class Checkpointer:
    """Writes checkpoints on a thread, one at a time. A save's error, if any, is raised by the next call."""

    def __init__(
        self,
        trainer: Trainer,
        folder: RunFolder,
        manifest: RunManifest,
        settings: CheckpointSettings,
        *,
        steps: int,
        score: Score | None,
    ) -> None:
        """`score` is that of the trainer's weights, if they have one."""
        self._trainer = trainer
        self._folder = folder
        self._manifest = manifest
        self._settings = settings
        self._score = score
        self._saved_steps = steps
        self._saved_at = time.monotonic()
        self._executor = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def snapshot(self, progress: RunProgress) -> Checkpoint:
        """A copy of the trainer's state. Only the learner's thread may take one."""
        counters = Counters(progress.env_steps, progress.learner_steps, progress.sampled, progress.episodes)
        score = self._score if self.is_scored(progress) else None
        return Checkpoint(self._manifest, counters, self._trainer.state(), score)

    def note_score(self, score: Score) -> None:
        """Store the score with the weights that it is of, so that a resume does not evaluate them again."""
        self._score = score

    def is_scored(self, progress: RunProgress) -> bool:
        return self._score is not None and self._score.learner_steps == progress.learner_steps

    def save_if_due(self, progress: RunProgress) -> None:
        if self._saving and self._saving.done():
            self._wait()
        steps = progress.learner_steps
        is_overdue = time.monotonic() - self._saved_at > self._settings.last_every
        if steps != self._saved_steps and (steps % self._settings.every == 0 or is_overdue):
            self._save(progress)

    def updates_until_due(self, progress: RunProgress) -> int:
        return self._settings.every - progress.learner_steps % self._settings.every

    def save_now(self, progress: RunProgress) -> None:
        self._save(progress)
        self._wait()

    def save_best(self, checkpoint: Checkpoint) -> None:
        """Write the checkpoint as "best", and wait for that. Any thread may call this."""
        self._submit(checkpoint, ["best"]).result()

    def _save(self, progress: RunProgress) -> None:
        self._wait()
        steps = progress.learner_steps
        is_periodic = steps > 0 and steps % self._settings.every == 0
        self._saving = self._submit(self.snapshot(progress), ["last", steps] if is_periodic else ["last"])
        self._saved_steps = steps
        self._saved_at = time.monotonic()

    def _submit(self, checkpoint: Checkpoint, names: list[str | int]) -> Future[None]:
        return self._executor.submit(save_checkpoint, self._folder, checkpoint, names, keep=self._settings.keep)

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()
