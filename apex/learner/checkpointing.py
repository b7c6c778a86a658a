"""Saves a run's checkpoints, and creates or restores a run from what its folder and Redis still hold."""

import json
import logging
import secrets
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from apex.agents.trainer import Trainer
from apex.config.resolving import RunSpec
from apex.config.schema import Tag
from apex.config.sections import CheckpointSettings
from apex.config.settings import Settings, changes_the_score, describe_changes, tags_of
from apex.config.sources import library_versions, saved_settings, to_toml
from apex.core.files import replace_file
from apex.envs.wrappers import is_built_in_wrapper
from apex.errors import FormatError, NewerFormatError, UsageError
from apex.learner.fine_tuning import start_from
from apex.learner.publisher import encode_weights
from apex.replay.storage import Storage
from apex.report.csv_log import CsvLog, last_row
from apex.report.recorder import seconds_trained
from apex.run.checkpoints import Checkpoint
from apex.run.evaluation import Score, scores_state
from apex.run.folder import Label, RunFolder
from apex.run.lease import Lease
from apex.run.manifest import RunManifest
from apex.run.state import LEARNER, Counters, Run, RunProgress, read_manifest, server_time
from apex.run.steering import SteeringFile, steering_state
from apex.run.withheld import withhold
from apex.store.connection import Store

log = logging.getLogger(__name__)


def save_checkpoint(folder: RunFolder, checkpoint: Checkpoint, names: list[str | int], *, keep: int) -> None:
    """Write a checkpoint without the settings that may be secret, since people pass checkpoints on."""
    manifest = withhold(checkpoint.manifest, is_built_in_wrapper)
    folder.checkpoints.save(replace(checkpoint, manifest=manifest), names, keep=keep)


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


class Restored(NamedTuple):
    lease: Lease
    best: Checkpoint | None
    """The best checkpoint so far."""
    score: Score | None
    """The score of the trainer's weights, if they have one."""


def restore_run(
    spec: RunSpec, trainer: Trainer, store: Store, name: str, folder: RunFolder, stop: threading.Event
) -> Restored:
    """Create or open the run, and hold it as its learner, with the trainer, Redis and the folder at the same point."""
    found = read_manifest(store, name)
    label = folder.label()
    if found and label:  # Another run may have taken the name since this one was planned.
        folder.check_owner(found.id, name)
    # A learner of the same run may be frozen, with the lock in its hands. Between those two, the lease decides.
    is_same_run = found and label and label.name == name
    if not folder.try_lock("learner") and not is_same_run:
        raise UsageError(f"another learner is using {folder.path}: stop it, or choose another --out")
    known = found or label
    manifest = RunManifest(
        id=known.id if known else secrets.token_hex(8),
        created=known.created if known else server_time(store, name),
        folder=str(folder.path.resolve()),
        settings=spec.settings.sections(),
        spaces=spec.spaces.to_dict(),
        item_bytes=spec.item_bytes,
        imports=spec.imports,
    )
    saved = folder.checkpoints.header()
    if saved:  # Before anything is created, so that a refusal leaves no run behind.
        _check_same_run(saved.manifest, manifest, spec)
    source = None if saved and saved.counters.learner_steps else spec.settings.run.start_from
    has_policy = bool(source and start_from(trainer, source, spec.spaces))
    if found:
        _check_same_run(found, manifest, spec)
        run = Run.open(store, name)
        if not folder.checkpoints.names() and not source:
            _check_published_is_whole(run, trainer)
        run.storage.complete()
    else:
        storage = Storage.create(store, name, spec.replay_manifest(name, len(store.primaries())))
        run = Run.create(storage, manifest)
        _check_same_run(run.manifest, manifest, spec)
    lease = Lease.claim(run, LEARNER, stop)
    try:
        return _take_over(lease, manifest, spec, trainer, folder, is_new=known is None, has_source=has_policy)
    except Exception:
        lease.release()
        raise


def _take_over(
    lease: Lease,
    manifest: RunManifest,
    spec: RunSpec,
    trainer: Trainer,
    folder: RunFolder,
    *,
    is_new: bool,
    has_source: bool,
) -> Restored:
    """Load the trainer, and bring the folder and then Redis up to date. It `has_source` if it began whole."""
    run, settings = lease.run, spec.settings
    earlier_settings = saved_settings(folder) or Settings.from_sections(run.manifest.settings)
    folder.adopt(Label(manifest.id, manifest.created, run.name, run.store.address))
    folder.checkpoints.take_over(lease.generation)
    checkpoint = folder.checkpoints.newest()  # Only now can the last learner save no more.
    if checkpoint:
        _check_same_run(checkpoint.manifest, manifest, spec)
    steps, sampled = _recover(trainer, run, checkpoint, is_new=is_new)

    keeps_scores = not changes_the_score(earlier_settings, settings)
    best = _restore_best(folder, settings, keeps_score=keeps_scores)
    if not steps:
        first = Checkpoint(manifest, Counters(), trainer.state())
        if has_source and settings.eval.share and best is None:
            best = first
            save_checkpoint(folder, first, ["best"], keep=settings.checkpoint.keep)
        # All of the network is then on disk, even if the learner dies before its first periodic save.
        if checkpoint is None and trainer.unpublished_names:
            save_checkpoint(folder, first, ["last"], keep=settings.checkpoint.keep)
    _save_config(folder, settings)

    run.manifest = manifest
    progress = run.progress()
    lost = _lost_counts(progress, folder, checkpoint)
    env_steps = lost.get("env_steps", progress.env_steps)
    if missing := env_steps - progress.env_steps:
        log.warning("the replay has lost the last %s steps, which are not on its server", f"{missing:,}")
    _record_changes(earlier_settings, settings, folder, env_steps=env_steps, learner_steps=steps)

    best_score = best.score if best and settings.eval.share else None
    state: dict[str, int | str] = {**manifest.state(), "learner_steps": steps, "sampled": sampled, **lost}
    commands = SteeringFile(folder.steering).read()
    if best_score and best_score.steered != len(commands):
        best_score = None
    state |= scores_state(best_score, best_score) | steering_state(commands)
    state |= dict.fromkeys(("anchor", "finished", "trial", "stop_request", "ending"), "")
    with suppress(OSError):
        folder.ending.unlink()
    weights = encode_weights(trainer.weights(), settings.learner) if steps or has_source else b""
    lease.count_time_from(seconds_trained(run, folder))
    lease.publish(state, weights=weights, weights_steps=steps)
    return Restored(lease, best, checkpoint.score if checkpoint and keeps_scores else None)


def _restore_best(folder: RunFolder, settings: Settings, *, keeps_score: bool) -> Checkpoint | None:
    """Load the best checkpoint. Unless it `keeps_score`, wipe that, since it was reached under other rules."""
    if not folder.checkpoints.path("best").exists():
        return None
    try:
        best = folder.checkpoints.load("best")
    except NewerFormatError:
        raise
    except FormatError as error:
        log.warning("%s; the next evaluation chooses another", error)
        return None
    if best.score and not keeps_score:
        best = replace(best, score=None)
        save_checkpoint(folder, best, ["best"], keep=settings.checkpoint.keep)
    return best


def _check_published_is_whole(run: Run, trainer: Trainer) -> None:
    """Refuse to go on from published weights that lack a part of the network."""
    weights = run.weights()
    missing = trainer.unpublished_names
    if weights and weights.learner_steps and missing:
        raise UsageError(
            f"run {run.name!r} cannot go on from its server alone, which lacks {min(missing)} and the other weights "
            f"that actors do not use: give --out its folder, {run.manifest.folder}, or a copy of that. To start afresh "
            "on its replay, use `apex replay export` and `apex replay import`"
        )


def _save_config(folder: RunFolder, settings: Settings) -> None:
    """Write the run's config.toml. If it may hold a secret, only its owner can read it."""
    content = to_toml(settings, library_versions()).encode()
    if settings.env.kwargs or not all(map(is_built_in_wrapper, settings.env.wrappers)):
        folder.replace_privately(folder.config, content)
    else:
        replace_file(folder.config, content)


def _record_changes(before: Settings, after: Settings, folder: RunFolder, **counters: int) -> None:
    """Log each setting that a resume has changed, and add it to changes.csv."""
    old, new = before.values(), after.values()
    rows = []
    for name, change in describe_changes(before, after).items():
        log.info("changing %s", change)
        rows.append({**counters, "setting": name, "before": json.dumps(old[name]), "after": json.dumps(new[name])})
    try:
        if rows:
            changes = CsvLog(folder.csv("changes"), list(rows[0]))
            if any(Tag.SECRET in tags_of(str(row["setting"])) for row in rows):
                folder.make_private(folder.csv("changes"))
            changes.append(rows)
    except (FormatError, OSError) as error:
        log.warning("the changes are not recorded: %s", error)


def _check_same_run(stored: RunManifest, manifest: RunManifest, spec: RunSpec) -> None:
    if stored.id != manifest.id:
        raise UsageError(f"the run of {stored.folder} is not that of {manifest.folder}: choose another --out or --run")
    if differences := spec.spaces.differences(stored.spaces):
        raise UsageError(f"{spec.settings.env.id} does not fit what the run has stored: it has {differences}")


def _recover(trainer: Trainer, run: Run, checkpoint: Checkpoint | None, *, is_new: bool) -> tuple[int, int]:
    """Load the best state there is into the trainer. Returns the updates and samples that it has behind it."""
    progress = run.progress()
    replay = f"a replay of {progress.replay.size:,} items" if progress.replay.size else "an empty replay"
    if checkpoint and checkpoint.counters.learner_steps:
        steps = checkpoint.counters.learner_steps
        trainer.restore(checkpoint.tensors)
        lost = f"; {progress.learner_steps - steps:,} later updates are lost" if progress.learner_steps > steps else ""
        log.info("resumed run %r from its checkpoint at update %s, with %s%s", run.name, f"{steps:,}", replay, lost)
        return steps, checkpoint.counters.sampled
    weights = None if trainer.unpublished_names else run.weights()
    if weights:
        trainer.start_from(weights.tensors)
        source = f"the published weights of update {weights.learner_steps:,}"
        log.warning(
            "resumed run %r without a checkpoint, from %s, with %s and a new optimizer", run.name, source, replay
        )
        return weights.learner_steps, progress.sampled * weights.learner_steps // max(1, progress.learner_steps)
    if is_new:
        log.info("created run %r at %s", run.name, run.store.address)
    else:
        log.info("resumed run %r from its first weights, with %s", run.name, replay)
    return 0, 0


def _lost_counts(progress: RunProgress, folder: RunFolder, checkpoint: Checkpoint | None) -> dict[str, int]:
    """The counts in which the folder is ahead of a server that lost data. The run counts on from these."""
    saved = checkpoint.counters if checkpoint else Counters()
    env_steps, episodes = saved.env_steps, saved.episodes
    row = last_row(folder.csv("episodes")) or {}
    if row.get("env_steps", "").isdecimal() and row.get("number", "").isdecimal():
        env_steps, episodes = max(env_steps, int(row["env_steps"])), max(episodes, int(row["number"]))
    return progress.counts_behind(env_steps=env_steps, episodes=episodes)
