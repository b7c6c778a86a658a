"""Builds a learner, and runs it."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from apex.actor.compiling import compiling
from apex.config.request import Request
from apex.config.resolving import RunSpec, resolve_in_folder, resolve_with_server
from apex.core.arrays import DivergedError
from apex.core.scheduler import INLINE, THREADED, BackgroundTasks, Waiting
from apex.core.signals import STARTED
from apex.demos.loading import add_demos
from apex.demos.syncing import DemoLoader
from apex.errors import NotFoundError, ReplacedError, StoreError, UnknownEnvError, UsageError
from apex.learner.checkpointer import Checkpointer
from apex.learner.loop import Learner
from apex.learner.metrics import MetricsReporter
from apex.learner.publisher import Publisher
from apex.learner.ranks import Ranks
from apex.learner.restore import restore_run, unpublished
from apex.learner.selection import Selector
from apex.learner.stopping import StopConditions
from apex.learner.torchrun import leading
from apex.learner.training import build_batches, build_trainer
from apex.learner.trials import Trials
from apex.learner.updater import Updater
from apex.remote.describing import wait_for_spaces
from apex.report.recorder import FolderRecorder
from apex.run.connecting import RunAddress
from apex.run.folder import RunFolder
from apex.run.lease import RENEW_SECONDS, Lease
from apex.run.status import likely_cause, require_progress
from apex.store.connection import Store

log = logging.getLogger(__name__)

_SINGLE_RANK = Ranks()


def run_learner(request: Request, address: RunAddress, folder: RunFolder, stop: threading.Event, ranks: Ranks) -> None:
    request = replace(request, ask_for_spaces=partial(wait_for_spaces, address, stop))
    try:
        spec = resolve_in_folder(request, folder)
    except UnknownEnvError as error:
        raise UsageError(f"{error}. If only the actors' hosts have it, add --spaces-from-actor") from None
    started = float(os.environ[STARTED]) if STARTED in os.environ else None
    with closing(address.connect(stop)) as store:
        while not stop.is_set():
            spec = resolve_with_server(request, spec, store, address.name, folder)
            add_demos(folder, request.demos, spec, clip_actions=request.clip_actions, stop=stop)
            request = replace(request, demos=())
            try:
                with open_learner(spec, store, address.name, folder, stop, ranks=ranks, started=started) as learner:
                    started = learner.stop_conditions.started
                    while not (stop.is_set() or learner.is_finished):
                        learner.step()
                return
            except NotFoundError as error:
                log.warning("%s; restoring it", error)


@contextmanager
def open_learner(
    spec: RunSpec,
    store: Store,
    name: str,
    folder: RunFolder,
    stop: threading.Event,
    *,
    serial: bool = False,
    ranks: Ranks = _SINGLE_RANK,
    started: float | None = None,
) -> Iterator[Learner]:
    """On leaving, the checkpoints and the folder's files are up to date.

    In a `serial` learner, what can change the course of the run happens within `step`, and not on threads.
    """
    settings, throttle = spec.settings, spec.settings.throttle()
    if (batch_size := settings.learner.batch_size) % ranks.size:
        raise UsageError(f"learner.batch_size = {batch_size} cannot be split evenly over {ranks.size} ranks")
    scheduler = INLINE if serial else THREADED
    trainer, transfer = build_trainer(settings, spec.spaces, seed=settings.run.seed, serial=serial)
    with ExitStack() as stack:
        stack.callback(folder.unlock, "files")
        stack.callback(folder.unlock, "learner")
        lease, best, score = restore_run(spec, trainer, store, name, folder, stop)
        stack.callback(_release, lease)
        where = settings.env.id, transfer.device, settings.run.preset, settings.agent.kind, folder.path
        log.info("training %s on %s with preset %s and agent %s, into %s", *where)

        run, before = lease.run, lease.run.progress()
        seed = settings.run.seed + before.learner_steps
        (demos := DemoLoader(run, folder)).load_new()
        batches = build_batches(
            run, settings, transfer, seed=seed, ranks=ranks.size, serial=serial, steps=before.learner_steps
        )
        updater = Updater(trainer, batches, ranks, settings.replay, before.learner_steps)
        publisher = Publisher(lease, throttle, trainer, updater, settings.learner, warm_start=settings.run.warm_start)
        checkpointer = Checkpointer(
            trainer, folder, run.manifest, settings.checkpoint, steps=updater.steps, score=score
        )
        trials = Trials(lease, settings, serial=serial)
        selector = Selector(
            lease,
            settings,
            trials,
            checkpointer,
            lambda: publisher.progress,
            best=best,
            unpublished=unpublished(trainer),
        )
        learner = Learner(
            updater,
            publisher,
            checkpointer,
            selector,
            StopConditions(settings.run, throttle, started=started or time.monotonic()),
            throttle,
            Waiting(scheduler),
            BackgroundTasks(),
        )

        def wait_for_compiler() -> bool:
            learner.waiting.on("the compiler")
            return not stop.is_set() and learner.stop_conditions.seconds_left != 0

        asked = settings.learner.compile
        stack.enter_context(
            compiling(
                "the update", [trainer], settings, transfer.device, asked=asked, wait=wait_for_compiler, serial=serial
            )
        )
        metrics = MetricsReporter(lease, learner, settings.agent, every=settings.learner.report_every)
        files = FolderRecorder(run, folder, plot_every=30, tensorboard=settings.run.tensorboard)

        with _saved_at_the_end(learner), closing(learner.background) as tasks:
            tasks.add(
                learner.publisher.exchange, every=0.01 if throttle.samples_per_insert else 0.05, scheduler=scheduler
            )
            tasks.add(selector.poll, every=0.05, scheduler=scheduler)
            tasks.add(demos.load_new, every=1)
            tasks.add(metrics.report, every=RENEW_SECONDS)
            tasks.add(files.step, every=1)
            with leading(ranks, lease, trainer, updater.steps):
                yield learner

        updater.close()
        # A learner that was restarted has seen only a part of the time.
        is_late = learner.stop_conditions.is_out_of_time and started is None
        cause = likely_cause(run) if is_late else ""
        learner.publisher.close(learner.stop_conditions, stop)
        trials.close()
        demos.load_new()
        after = publisher.progress
        metrics.report(is_last=True)
        files.step(is_last=True)
        if is_late:
            require_progress(before, after, throttle, cause)
        if 0 < before.episodes == after.episodes and after.env_steps > before.env_steps:
            log.warning("no episode has ended since the run was resumed, so its mean return is that of older ones")


@contextmanager
def _saved_at_the_end(learner: Learner) -> Iterator[None]:
    """Also after a failure, which is then the one to raise."""
    try:
        yield
    except (DivergedError, ReplacedError):
        raise
    except BaseException as failure:
        try:
            learner.save()
        except Exception as error:
            if str(error) != str(failure):
                log.warning("the updates since the last checkpoint are lost: %s", error)
        raise
    learner.save()


def _release(lease: Lease) -> None:
    with suppress(StoreError, NotFoundError):  # Then the lease lapses by itself.
        lease.release()
