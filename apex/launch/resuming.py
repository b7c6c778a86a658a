"""Creates a run, or puts one back together from what Redis and its folder still hold."""

import logging
import secrets
import threading
from collections import deque
from dataclasses import dataclass

from apex.agents.protocols import Trainer
from apex.config.changes import check_changes
from apex.config.settings import Settings
from apex.config.writing import library_versions, to_toml
from apex.launch.plan import Plan, Request, make_plan, saved_settings
from apex.replay.storage import Storage
from apex.report.csv_log import read_rows
from apex.roles.referee import Score
from apex.run.checkpoints import Checkpoint
from apex.run.folder import Label, RunFolder
from apex.run.lease import Lease
from apex.run.manifest import RunManifest
from apex.run.progress import Progress
from apex.run.state import LEARNER, Run, read_manifest, server_time
from apex.run.tensors import encode
from apex.store.connection import Store
from apex.store.errors import UsageError
from apex.store.files import replace_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """Where a learner takes the run up."""

    lease: Lease
    learner_steps: int
    best: Score


def plan_with_server(request: Request, plan: Plan, store: Store, name: str, folder: RunFolder) -> Plan:
    """Check that the server's run of this name, if it has one, is the folder's. Its settings then come first."""
    store.check_server()
    found = read_manifest(store, name)
    if found is None:
        if folder.label() is None:
            folder.check_owner(None, name)
        return plan
    folder.check_owner(found.id, name)
    if folder.label() is None and found.folder != str(folder.path.resolve()):
        raise UsageError(
            f"{store.address} already has a run named {name!r}, whose folder is {found.folder}: "
            "resume it with that as --out, or choose another --run"
        )
    if saved_settings(folder):
        check_changes(Settings.from_sections(found.settings), plan.settings)
        return plan
    return make_plan(request, Settings.from_sections(found.settings))


def take_up(plan: Plan, trainer: Trainer, store: Store, name: str, folder: RunFolder, stop: threading.Event) -> Start:
    """Hold the run as its learner, with the trainer, Redis and the folder all at the same point."""
    found, label = read_manifest(store, name), folder.label()
    known = found or label
    manifest = RunManifest(
        id=known.id if known else secrets.token_hex(8),
        created=known.created if known else server_time(store),
        folder=str(folder.path.resolve()),
        settings=plan.settings.sections(),
        spaces=plan.spaces.to_dict(),
    )
    run = (
        Run.open(store, name)
        if found
        else Run.create(Storage.create(store, name, plan.replay_manifest(name)), manifest)
    )
    if run.manifest.id != manifest.id:
        raise UsageError(f"another learner has just created run {name!r}: choose another --run")
    lease = Lease.claim(run, LEARNER, stop)
    try:
        checkpoint = _own_checkpoint(folder, manifest)  # Only now, since the last learner may have been saving.
        before = saved_settings(folder) or Settings.from_sections(run.manifest.settings)
        for change in check_changes(before, plan.settings):
            log.info("changing %s", change)
        steps = _recover(trainer, run, checkpoint, is_new=known is None)
        folder.adopt(Label(manifest.id, manifest.created, name, store.address))
        replace_file(folder.config, to_toml(plan.settings, library_versions()).encode())
        run.manifest = manifest
        state = {"manifest": manifest.to_json(), "revision": manifest.revision, "anchor": "", "finished": ""}
        counters = {"learner_steps": steps, **_lost_counts(run.progress(), folder, checkpoint)}
        lease.publish({**state, **counters}, weights=encode(trainer.weights()) if steps else b"", weights_steps=steps)
    except Exception:
        lease.release()
        raise
    return Start(lease, steps, Score(*checkpoint.best) if checkpoint else Score(0, 0.0))


def _own_checkpoint(folder: RunFolder, manifest: RunManifest) -> Checkpoint | None:
    checkpoint = folder.checkpoints.newest()
    if checkpoint and checkpoint.manifest.id != manifest.id:
        raise UsageError(f"the checkpoints in {folder.checkpoints.folder} are another run's: move them away")
    return checkpoint


def _recover(trainer: Trainer, run: Run, checkpoint: Checkpoint | None, *, is_new: bool) -> int:
    """Load the best state there is into the trainer. Returns the learner step that it is from."""
    progress = run.progress()
    replay = f"a replay of {progress.replay.size:,} items" if progress.replay.size else "an empty replay"
    if checkpoint and checkpoint.counters.learner_steps:
        trainer.restore(checkpoint.tensors)
        steps = checkpoint.counters.learner_steps
        lost = f"; {progress.learner_steps - steps:,} later updates are lost" if progress.learner_steps > steps else ""
        log.info("resumed run %r from its checkpoint at update %s, with %s%s", run.name, f"{steps:,}", replay, lost)
        return steps
    if weights := run.weights():
        trainer.start_from(weights.tensors)
        log.warning(
            "run %r has no checkpoint: resumed from the published weights of update %s, with %s and a new optimizer",
            *(run.name, f"{weights.learner_steps:,}", replay),
        )
        return weights.learner_steps
    if is_new:
        log.info("created run %r at %s", run.name, run.store.address)
    else:
        log.info("resumed run %r with %s and no trained weights", run.name, replay)
    return 0


def _lost_counts(progress: Progress, folder: RunFolder, checkpoint: Checkpoint | None) -> dict[str, int]:
    """The counts in which the folder is ahead of a server that lost data. The run counts on from these."""
    known = [(checkpoint.counters.env_steps, checkpoint.counters.episodes) if checkpoint else (0, 0)]
    for row in deque(read_rows(folder.csv("episodes"), ("env_steps", "number")), maxlen=1):
        if row["env_steps"].isdecimal() and row["number"].isdecimal():
            known.append((int(row["env_steps"]), int(row["number"])))
    env_steps, episodes = map(max, zip(*known, strict=True))
    counts = {"env_steps": env_steps, "episodes": episodes}
    return {name: count for name, count in counts.items() if count > getattr(progress, name)}
