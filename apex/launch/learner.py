"""Builds a learner from a plan, and runs it."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

from apex.agents.protocols import Trainer
from apex.agents.q_agent import QAgent
from apex.config.settings import Settings
from apex.launch.joining import Place
from apex.launch.machine import choose_device, choose_precision, half_the_cores, set_up_torch
from apex.launch.monitor import FolderKeeper, wait_for_actors_to_leave
from apex.launch.plan import Plan, Request, make_plan, saved_settings
from apex.launch.resuming import Start, plan_with_server, take_up
from apex.replay.sampler import Sampler
from apex.roles.background import Chores, InTurnExecutor
from apex.roles.learner import Learner
from apex.roles.prefetcher import Prefetcher
from apex.roles.publisher import Publisher
from apex.roles.referee import Referee
from apex.roles.reporter import Reporter
from apex.roles.saver import Saver
from apex.roles.waiting import Waiting
from apex.run.folder import RunFolder
from apex.run.lease import RENEW_SECONDS
from apex.run.state import Run
from apex.store.connection import Store
from apex.store.errors import NotFoundError, StoreError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Session:
    learner: Learner
    run: Run


def run_learner(request: Request, place: Place, folder: RunFolder, stop: threading.Event) -> None:
    plan = make_plan(request, saved_settings(folder))
    with closing(place.connect(stop)) as store:
        while not stop.is_set():
            plan = plan_with_server(request, plan, store, place.name, folder)
            try:
                with open_learner(plan, store, place.name, folder, stop) as session:
                    while not (stop.is_set() or session.learner.ending):
                        session.learner.step()
                return
            except NotFoundError as error:
                log.warning("%s; restoring it", error)


@contextmanager
def open_learner(
    plan: Plan, store: Store, name: str, folder: RunFolder, stop: threading.Event, *, serial: bool = False
) -> Iterator[Session]:
    """On leaving, the checkpoints and the folder's files are up to date. A `serial` learner talks to Redis in turn."""
    settings = plan.settings
    device = choose_device(settings.learner.device)
    set_up_torch(threads=settings.learner.threads or half_the_cores(), seed=settings.run.seed)
    precision = choose_precision(settings.learner.precision, device, is_convolutional=settings.network.encoder != "mlp")
    trainer = QAgent(plan.spaces, settings.agent, settings.network, device).trainer(settings.optimizer, precision)
    start = take_up(plan, trainer, store, name, folder, stop)
    log.info("training %s on %s with preset %s, into %s", settings.env.id, device, settings.run.preset, folder.path)
    with ExitStack() as stack:
        stack.callback(_release, start)
        stack.callback(folder.unlock, "files")
        yield Session(stack.enter_context(_assemble(settings, trainer, start, folder, serial)), start.lease.run)


@contextmanager
def _assemble(settings: Settings, trainer: Trainer, start: Start, folder: RunFolder, serial: bool) -> Iterator[Learner]:
    run, throttle = start.lease.run, settings.throttle()
    publisher = Publisher(start.lease, throttle)
    sampler = Sampler(run.storage, seed=settings.run.seed + publisher.learner_steps, resident=settings.learner.resident)
    executor = InTurnExecutor() if serial else ThreadPoolExecutor(1)
    batches = Prefetcher(run.storage, sampler, executor, batch_size=settings.learner.batch_size)
    referee = Referee(run, throttle, settings.run)
    saver = Saver(
        trainer,
        folder.checkpoints,
        run.manifest,
        settings.checkpoint,
        best=start.best,
        saved_steps=publisher.learner_steps,
    )
    reporter = Reporter(start.lease, throttle, every=settings.learner.report_every)
    waiting, chores = Waiting(sleeps=not serial), Chores()
    files = FolderKeeper(run, folder, plot_every=30)
    learner = Learner(
        trainer=trainer,
        batches=batches,
        publisher=publisher,
        referee=referee,
        saver=saver,
        reporter=reporter,
        throttle=throttle,
        waiting=waiting,
        chores=chores,
        replay=settings.replay,
        publish_every=settings.learner.publish_every,
    )

    def wind_down() -> None:
        batches.close()
        if publisher.learner_steps:
            publisher.offer_weights(trainer.weights())
        publisher.finish(learner.ending)
        if learner.ending:
            log.info("the run has ended: %s", learner.ending)
            wait_for_actors_to_leave(run)
        publisher.exchange()
        referee.refresh_score(publisher.progress)
        reporter.report(publisher.progress, referee.score, None, is_last=True)
        files.step(is_last=True)

    referee.refresh_score(publisher.progress)
    chores.add(publisher.exchange, every=0.01, in_turn=serial)
    chores.add(lambda: referee.refresh_score(publisher.progress), every=0.1, in_turn=serial)
    chores.add(lambda: reporter.report(publisher.progress, referee.score, waiting.recent), every=RENEW_SECONDS)
    chores.add(files.step, every=1)
    with closing(saver):
        try:
            try:
                yield learner
            finally:
                chores.close()
            wind_down()
        except (StoreError, NotFoundError):
            # The server failed, not the training. After any other error, the last checkpoint stays as it is.
            saver.save_now(publisher.progress, referee.score)
            raise
        saver.save_now(publisher.progress, referee.score)


def _release(start: Start) -> None:
    with suppress(StoreError, NotFoundError):  # Then the lease lapses by itself.
        start.lease.release()
