"""Creates a run, or puts one back together from what Redis and its folder still hold."""

import json
import logging
import secrets
import threading
from dataclasses import replace
from pathlib import Path

from apex.agents.trainer import Trainer
from apex.config.resolving import RunSpec
from apex.config.schema import Tag
from apex.config.settings import Settings, changes_the_score, describe_changes, tags_of
from apex.config.sources import library_versions, saved_settings, to_toml
from apex.core.arrays import WEIGHTS_PREFIX, encode, halved, with_prefix
from apex.core.files import replace_file
from apex.envs.wrappers import is_built_in_wrapper
from apex.errors import FormatError, NewerFormatError, UsageError
from apex.learner.checkpointer import save_checkpoint
from apex.replay.storage import Storage
from apex.report.csv_log import CsvLog, last_row
from apex.report.recorder import seconds_trained
from apex.run.checkpoints import Checkpoint, load_checkpoint
from apex.run.evaluation import Score, scores_state
from apex.run.folder import Label, RunFolder
from apex.run.lease import Lease
from apex.run.manifest import RunManifest
from apex.run.state import LEARNER, Counters, Run, RunProgress, read_manifest, server_time
from apex.store.connection import Store

log = logging.getLogger(__name__)


def restore_run(
    spec: RunSpec, trainer: Trainer, store: Store, name: str, folder: RunFolder, stop: threading.Event
) -> tuple[Lease, Checkpoint | None, Score | None]:
    """Hold the run as its learner, with the trainer, Redis and the folder all at the same point.

    Returns the lease, the best checkpoint so far, and the score of the trainer's weights.
    """
    found = read_manifest(store, name)
    label = folder.label()
    if found and label:  # Another run may have taken the name since this one was planned.
        folder.check_owner(found.id, name)
    known = found or label
    # A learner of the same run may be frozen, with the lock in its hands. Between those two, the lease decides.
    if not folder.try_lock("learner") and not (found and label and label.name == name):
        raise UsageError(f"another learner is using {folder.path}: stop it, or choose another --out")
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
    if source:
        _start_from(trainer, source)
    if found:
        _check_same_run(found, manifest, spec)
        run = Run.open(store, name)
        if not folder.checkpoints.names() and not source:
            _check_published_is_whole(run, trainer)
        run.storage.complete()
    else:
        run = Run.create(Storage.create(store, name, spec.replay_manifest(name, len(store.primaries()))), manifest)
        _check_same_run(run.manifest, manifest, spec)
    lease = Lease.claim(run, LEARNER, stop)
    try:
        before = saved_settings(folder) or Settings.from_sections(run.manifest.settings)
        folder.adopt(Label(manifest.id, manifest.created, name, store.address))
        folder.checkpoints.take_over(lease.generation)
        checkpoint = folder.checkpoints.newest()  # Only now can the last learner save no more.
        if checkpoint:
            _check_same_run(checkpoint.manifest, manifest, spec)
        steps, sampled = _recover(trainer, run, checkpoint, is_new=known is None)
        keeps_scores = not changes_the_score(before, spec.settings)
        best = _restore_best(folder, spec.settings, keeps_score=keeps_scores)
        if not steps:
            # All of the network is then on disk, even if the learner dies before its first periodic save.
            first = Checkpoint(manifest, Counters(), trainer.state())
            if source and spec.settings.eval.share and best is None:
                save_checkpoint(folder, best := first, ["best"], keep=spec.settings.checkpoint.keep)
            if checkpoint is None and trainer.unpublished_names:
                save_checkpoint(folder, first, ["last"], keep=spec.settings.checkpoint.keep)
        _save_config(folder, spec.settings)
        run.manifest, progress = manifest, run.progress()
        lost = _lost_counts(progress, folder, checkpoint)
        if missing := lost.get("env_steps", progress.env_steps) - progress.env_steps:
            log.warning("the replay has lost the last %s steps, which are not on its server", f"{missing:,}")
        _record_changes(before, spec.settings, folder, env_steps=progress.env_steps + missing, learner_steps=steps)
        counts = {"learner_steps": steps, "sampled": sampled, **lost}
        as_published = halved if spec.settings.learner.publish_half else dict
        weights = encode(as_published(trainer.weights())) if steps or source else b""
        score = best.score if best and spec.settings.eval.share else None
        cleared = dict.fromkeys(("anchor", "finished", "trial", "stop_request"), "")
        lease.count_time_from(seconds_trained(run, folder))
        state: dict[str, int | str] = {**manifest.state(), **counts, **scores_state(score, score), **cleared}
        lease.publish(state, weights=weights, weights_steps=steps)
    except Exception:
        lease.release()
        raise
    return lease, best, checkpoint.score if checkpoint and keeps_scores else None


def _restore_best(folder: RunFolder, settings: Settings, *, keeps_score: bool) -> Checkpoint | None:
    """A score that was reached under other rules is wiped, so that it never decides against one under the new."""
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
    weights = run.weights()
    if weights and weights.learner_steps and (missing := trainer.unpublished_names):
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
    old, new, rows = before.values(), after.values(), []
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


def _start_from(trainer: Trainer, source: str) -> None:
    try:
        trainer.start_from(with_prefix(load_checkpoint(Path(source)).tensors, WEIGHTS_PREFIX))
    except FormatError as error:
        raise UsageError(f"cannot start from {source}: {error}") from None
    log.info("starting from the weights in %s", source)


def _check_same_run(stored: RunManifest, manifest: RunManifest, spec: RunSpec) -> None:
    if stored.id != manifest.id:
        raise UsageError(f"the run of {stored.folder} is not that of {manifest.folder}: choose another --out or --run")
    if differences := spec.spaces.differences(stored.spaces):
        raise UsageError(f"{spec.settings.env.id} does not fit what the run has stored: it has {differences}")


def _recover(trainer: Trainer, run: Run, checkpoint: Checkpoint | None, *, is_new: bool) -> tuple[int, int]:
    """Load the best state there is into the trainer. Returns the updates and samples that it has behind it."""
    progress = run.progress()
    replay = f"a replay of {progress.replay.size:,} items" if progress.replay.size else "an empty replay"
    if checkpoint and (steps := checkpoint.counters.learner_steps):
        trainer.restore(checkpoint.tensors)
        lost = f"; {progress.learner_steps - steps:,} later updates are lost" if progress.learner_steps > steps else ""
        log.info("resumed run %r from its checkpoint at update %s, with %s%s", run.name, f"{steps:,}", replay, lost)
        return steps, checkpoint.counters.sampled
    if not trainer.unpublished_names and (weights := run.weights()):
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
