"""Builds a learner from a plan, and runs it."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

from apex.agents.feed import Feed
from apex.agents.protocols import Trainer
from apex.config.settings import Settings
from apex.launch.fleet import STARTED
from apex.launch.joining import Place
from apex.launch.monitor import FolderKeeper
from apex.launch.plan import Plan, Request, plan_in_folder
from apex.launch.ranks import leading
from apex.launch.resuming import Start, plan_with_server, take_up
from apex.launch.training import build_prefetcher, build_trainer
from apex.roles.background import Chores
from apex.roles.learner import STAGES, Learner
from apex.roles.publisher import Publisher
from apex.roles.referee import Referee
from apex.roles.reporter import Reporter
from apex.roles.saver import Saver
from apex.roles.stopwatch import Stopwatch
from apex.roles.team import Alone, Team
from apex.roles.updater import Updater
from apex.roles.waiting import Waiting
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.run.tensors import DivergedError
from apex.store.connection import Store
from apex.store.errors import NotFoundError, ReplacedError, StoreError, UsageError

log = logging.getLogger(__name__)

_ALONE = Alone()


@dataclass(frozen=True)
class Session:
    learner: Learner
    run: Run
    started: float
    """When the time limit began to count, by `time.monotonic`."""


def run_learner(request: Request, place: Place, folder: RunFolder, stop: threading.Event, team: Team) -> None:
    plan = plan_in_folder(request, folder)
    started = float(os.environ[STARTED]) if STARTED in os.environ else None
    with closing(place.connect(stop)) as store:
        while not stop.is_set():
            plan = plan_with_server(request, plan, store, place.name, folder)
            try:
                with open_learner(plan, store, place.name, folder, stop, team=team, started=started) as session:
                    started = session.started
                    while not (stop.is_set() or session.learner.ending):
                        session.learner.step()
                return
            except NotFoundError as error:
                log.warning("%s; restoring it", error)


@contextmanager
def open_learner(
    plan: Plan,
    store: Store,
    name: str,
    folder: RunFolder,
    stop: threading.Event,
    *,
    serial: bool = False,
    team: Team = _ALONE,
    started: float | None = None,
) -> Iterator[Session]:
    """On leaving, the checkpoints and the folder's files are up to date. A `serial` learner talks to Redis in turn."""
    settings = plan.settings
    if settings.learner.batch_size % team.size:
        raise UsageError(
            f"learner.batch_size = {settings.learner.batch_size} cannot be split evenly over {team.size} ranks"
        )
    trainer, feed = build_trainer(settings, plan.spaces, seed=settings.run.seed)
    with ExitStack() as stack:
        stack.callback(folder.unlock, "files")
        stack.callback(folder.unlock, "learner")
        start = take_up(plan, trainer, store, name, folder, stop)
        stack.callback(_release, start)
        where = settings.env.id, feed.device, settings.run.preset, folder.path
        log.info("training %s on %s with preset %s, into %s", *where)
        run, chores, started = start.lease.run, Chores(), started or time.monotonic()
        before = run.progress()
        files = FolderKeeper(run, folder, plot_every=30, tensorboard=settings.run.tensorboard)
        learner = _assemble(settings, trainer, feed, start, folder, chores, team, serial=serial, started=started)
        try:
            with closing(chores):
                chores.add(files.step, every=1)
                learner.start_chores(in_turn=serial)
                with leading(team, start.lease, trainer, learner.steps):
                    yield Session(learner, run, started)
        except (DivergedError, ReplacedError):
            raise
        except BaseException as error:
            _save_after(error, learner)
            raise
        learner.save()
        learner.wind_down(stop)
        files.step(is_last=True)
        if 0 < before.episodes == (after := run.progress()).episodes and after.env_steps > before.env_steps:
            log.warning("no episode has ended since the run was resumed, so its mean return is that of older ones")


def _save_after(failure: BaseException, learner: Learner) -> None:
    """The first failure is the one to raise."""
    try:
        learner.save()
    except Exception as error:
        if str(error) != str(failure):
            log.warning("the updates since the last checkpoint are lost: %s", error)


def _assemble(
    settings: Settings,
    trainer: Trainer,
    feed: Feed,
    start: Start,
    folder: RunFolder,
    chores: Chores,
    team: Team,
    *,
    serial: bool,
    started: float,
) -> Learner:
    run, throttle = start.lease.run, settings.throttle()
    publisher = Publisher(start.lease, throttle, half=settings.learner.publish_half)
    steps, stopwatch = publisher.learner_steps, Stopwatch(*STAGES)
    seed = settings.run.seed + steps
    reporter = Reporter(start.lease, throttle, stopwatch, every=settings.learner.report_every)
    batches = build_prefetcher(run.storage, settings.learner, feed, seed=seed, ranks=team.size, serial=serial)
    return Learner(
        trainer=trainer,
        updater=Updater(trainer, batches, team, settings.replay, stopwatch=stopwatch, on_metrics=reporter.count),
        publisher=publisher,
        referee=Referee(run, throttle, settings.run, started=started),
        saver=Saver(trainer, folder, run.manifest, settings.checkpoint, best=start.best, saved_steps=steps),
        reporter=reporter,
        throttle=throttle,
        waiting=Waiting(sleeps=not serial),
        chores=chores,
        stopwatch=stopwatch,
        publish_every=settings.learner.publish_every,
    )


def _release(start: Start) -> None:
    with suppress(StoreError, NotFoundError):  # Then the lease lapses by itself.
        start.lease.release()
