"""Builds a learner from its parts, and runs it: as rank 0, or as one of the ranks that follow."""

import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import numpy as np
import torch

from apex.agents.devices import choose_compiler, choose_device, choose_precision, set_up_cuda_training, set_up_torch
from apex.agents.registry import make_agent
from apex.agents.trainer import Trainer
from apex.config.encoders import built_in_encoder
from apex.config.resolving import RunSpec
from apex.config.settings import Settings, is_read
from apex.core.arrays import DivergedError, decode
from apex.core.host import half_the_cores
from apex.core.scheduler import THREADED, BackgroundTasks, Scheduler, Waiting
from apex.core.signals import Stop
from apex.core.spaces import EnvironmentSpec
from apex.demos.syncing import DemoLoader
from apex.errors import (
    ApexError,
    NotFoundError,
    ReplacedError,
    StoreError,
    UsageError,
)
from apex.learner.checkpointing import Checkpointer, restore_run
from apex.learner.dataset import Dataset, DeviceTransfer, Prefetcher
from apex.learner.loop import Learner, StopConditions, Updater
from apex.learner.metrics import MetricsReporter
from apex.learner.publisher import Publisher
from apex.learner.ranks import Ranks, Vote, leading
from apex.learner.selection import Selector
from apex.learner.sizing import check_publishable, check_size
from apex.learner.trials import Trials
from apex.replay.reader import Reader, fits_in_memory
from apex.replay.sampler import Sampler
from apex.replay.shard import Fence
from apex.replay.storage import Storage
from apex.report.recorder import FolderRecorder, record_failure
from apex.report.tracking import Tracking
from apex.run.connecting import RunAddress
from apex.run.demo_buffers import KINDS, Kind
from apex.run.ending import Ending
from apex.run.folder import RunFolder
from apex.run.lease import RENEW_SECONDS, Lease
from apex.run.state import Run
from apex.run.status import likely_cause, require_progress
from apex.run.steering import SteeringFile
from apex.store.connection import Store

log = logging.getLogger(__name__)

_SINGLE_RANK = Ranks()
_SECONDS_TO_NOTICE = 30.0
_IMITATED: dict[str, tuple[Kind, ...]] = {"nothing": (), "interventions": ("interventions",), "all": KINDS}


def run_learner(
    spec: RunSpec,
    address: RunAddress,
    folder: RunFolder,
    stop: threading.Event,
    ranks: Ranks,
    *,
    started: float | None = None,
) -> None:
    """Train until the run ends or `stop` is set. If the server loses the run, restore it and go on."""
    with closing(address.connect(stop)) as store:
        while not stop.is_set():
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
    scheduler: Scheduler = THREADED,
    ranks: Ranks = _SINGLE_RANK,
    started: float | None = None,
) -> Iterator[Learner]:
    """Restore or create the run, and yield its learner. On leaving, the checkpoints and files are up to date.

    With an inline scheduler, what can change the course of the run happens within `step`, and not on threads.
    """
    settings = spec.settings
    rate_limiter = settings.rate_limiter(is_serial=scheduler.is_inline)
    batch_size = settings.learner.batch_size
    if batch_size % ranks.size:
        raise UsageError(f"learner.batch_size = {batch_size} cannot be split evenly over {ranks.size} ranks")
    trainer = build_trainer(settings, spec.spaces, seed=settings.run.seed, repeatable=scheduler.is_inline)
    with ExitStack() as stack:
        stack.callback(folder.unlock, "files")
        stack.callback(folder.unlock, "learner")
        lease, best, score = restore_run(spec, trainer, store, name, folder, stop)
        stack.callback(_release, lease)
        where = settings.env.id, trainer.device, settings.run.preset, settings.agent.kind, folder.path
        log.info("training %s on %s with preset %s and agent %s, into %s", *where)

        run = lease.run
        before = run.progress()
        steps = before.learner_steps
        demos = DemoLoader(run, folder)
        demos.load_new()
        dataset = build_dataset(run, settings, trainer.device, scheduler, ranks, seed=settings.run.seed, steps=steps)
        publisher = Publisher(
            lease, rate_limiter, trainer, settings.learner, steps=steps, warm_start=settings.run.warm_start
        )
        most_per_call = settings.learner.most_per_call(is_serial=scheduler.is_inline)
        updater = Updater(dataset, trainer, ranks, settings.replay, steps, most_per_call, publisher, metrics=deque())
        checkpointer = Checkpointer(trainer, folder, run.manifest, settings.checkpoint, steps=steps, score=score)
        trials = Trials(lease, settings, scheduler)
        selector = Selector(
            lease,
            settings,
            trials,
            checkpointer,
            lambda: publisher.progress,
            best=best,
            unpublished=trainer.unpublished_names,
            commands=SteeringFile(folder.steering).read,
        )
        conditions = StopConditions(settings.run, rate_limiter, started=started or time.monotonic())
        waiting = Waiting(scheduler)
        tasks = BackgroundTasks()
        learner = Learner(updater, publisher, checkpointer, selector, conditions, rate_limiter, waiting, tasks)

        def wait_for_compiler() -> bool:
            waiting.on("the compiler")
            return not stop.is_set() and conditions.seconds_left != 0

        stack.enter_context(_compiling(trainer, settings, scheduler, wait_for_compiler))
        metrics = MetricsReporter(lease, learner, settings.agent, every=settings.learner.report_every)
        files = FolderRecorder(run, folder, plot_every=30, tensorboard=settings.run.tensorboard)

        tracking = Tracking(settings.run.track, run, folder) if settings.run.track else None
        if tracking:
            stack.callback(tracking.close)
        stack.enter_context(_failure_recorded(lease, folder, files))

        with _saved_at_the_end(learner), closing(tasks):
            if tracking:
                tasks.add(tracking.step, every=1)
            tasks.add(publisher.exchange, every=0.01 if rate_limiter.samples_per_insert else 0.05, scheduler=scheduler)
            tasks.add(selector.poll, every=0.05, scheduler=scheduler)
            tasks.add(demos.load_new, every=1)
            tasks.add(metrics.report, every=RENEW_SECONDS)
            tasks.add(files.step, every=1)
            with leading(ranks, lease, trainer, updater.steps):
                yield learner

        updater.close()
        # A learner that was restarted has seen only a part of the time.
        is_late = conditions.is_out_of_time and started is None
        cause = likely_cause(run) if is_late else ""
        publisher.close(conditions.stop_reason, stop, seconds_left=conditions.seconds_left)
        trials.close()
        demos.load_new()
        after = publisher.progress
        metrics.report(is_last=True)
        _record_ending(lease, folder, conditions.stop_reason)
        files.step(is_last=True)
        if is_late:
            require_progress(before, after, rate_limiter, cause)
        if 0 < before.episodes == after.episodes and after.env_steps > before.env_steps:
            log.warning("no episode has ended since the run was resumed, so its mean return is that of older ones")


def _record_ending(lease: Lease, folder: RunFolder, stop_reason: str) -> None:
    ending = Ending("finished", stop_reason) if stop_reason else Ending("stopped", "it was told to stop, as by Ctrl-C")
    ending.write(folder.ending)
    lease.publish({"ending": ending.to_json()})


@contextmanager
def _failure_recorded(lease: Lease, folder: RunFolder, files: FolderRecorder) -> Iterator[None]:
    """Leave the cause of a failure where people look for it. A run that goes on elsewhere has not failed."""
    try:
        yield
    except (ReplacedError, NotFoundError):
        raise
    except Exception as error:
        has_server = not isinstance(error, StoreError)
        if has_server:
            with suppress(ApexError):
                files.step(is_last=True)
        ending = record_failure(
            folder, str(error) if isinstance(error, ApexError) else f"{type(error).__name__}: {error}"
        )
        if has_server:
            with suppress(ApexError):
                lease.publish({"ending": ending.to_json()})
        raise


@contextmanager
def _saved_at_the_end(learner: Learner) -> Iterator[None]:
    """Save a checkpoint on leaving. After a failure, a second one in saving is only a warning."""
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


def run_rank(ranks: Ranks, address: RunAddress, stop: Stop) -> None:
    """Run a rank other than 0. It starts afresh whenever rank 0 restores the run."""
    with closing(address.connect(stop)) as store:
        while message := ranks.begin():
            try:
                _follow(ranks, store, address.name, message, stop)
            except NotFoundError as error:  # Rank 0 is about to find that out too, if it has the same server.
                deadline = time.monotonic() + _SECONDS_TO_NOTICE
                while ranks.agree(Vote.STOP if stop.wait(0.01) else Vote.WAIT)[0] is not Vote.STOP:
                    if time.monotonic() > deadline:
                        raise ApexError(f"rank {ranks.rank}: {error}. Give all ranks the same --redis") from None


def _follow(ranks: Ranks, store: Store, name: str, message: bytes, stop: Stop) -> None:
    """Take up the state in the message of rank 0, and update with it until a rank votes STOP."""
    line, _, state = message.partition(b"\n")
    header = json.loads(line)
    settings = Settings.from_sections(header["settings"])
    steps = header["steps"]
    run = Run.open(store, name)
    storage = run.storage
    if storage.manifest.uid != header["uid"]:
        raise ApexError(f"rank {ranks.rank} finds another run named {name!r} than rank 0: give all the same --redis")
    storage.fence = Fence(*header["fence"])
    seed = settings.run.seed + (ranks.rank << 40)
    trainer = build_trainer(settings, EnvironmentSpec.from_dict(header["spaces"]), seed=seed)
    trainer.restore(decode(state, "the state from rank 0"))
    dataset = build_dataset(run, settings, trainer.device, THREADED, ranks, seed=seed, steps=steps)
    updater = Updater(dataset, trainer, ranks, settings.replay, steps, settings.learner.most_per_call(is_serial=False))
    while ranks.agree(Vote.STOP if stop.is_set() else Vote.READY)[0] is Vote.WAIT:
        pass
    with _compiling(trainer, settings, THREADED, lambda: not stop.is_set()):
        while not stop.is_set() and updater.update(updater.most_per_call) is not Vote.STOP:
            pass
        ranks.agree(Vote.STOP)
    updater.close()


def build_trainer(settings: Settings, spaces: EnvironmentSpec, *, seed: int, repeatable: bool = False) -> Trainer:
    """Choose the device, set torch up, and make the agent's trainer. A `repeatable` one uses only such kernels."""
    learner = settings.learner
    device = choose_device(learner.device)
    if device.type == "cuda" and _local_ranks() > 1:
        gpus = torch.cuda.device_count()
        if ":" in learner.device or _local_ranks() > gpus:
            raise UsageError(
                f"each of {_local_ranks()} ranks needs a GPU of its own, of {gpus} here: "
                "lower --nproc-per-node, and give --device no number"
            )
    check_size(settings, spaces, device)
    threads = learner.threads or max(1, half_the_cores() // _local_ranks())
    set_up_torch(threads=threads, seed=seed % 2**64, trains=True)  # A rank's seed is above the run's.
    if device.type == "cuda":
        set_up_cuda_training(repeatable=repeatable)
    precision = choose_precision(
        learner.precision, device, is_convolutional=built_in_encoder(settings.network) != "mlp"
    )
    agent = make_agent(settings, spaces, device)
    trainer = agent.make_trainer(settings.optimizer, precision)
    check_publishable(trainer.online, agent.unpublished, settings)  # Only now is the user's code part of it.
    return trainer


def build_dataset(
    run: Run, settings: Settings, device: torch.device, scheduler: Scheduler, ranks: Ranks, *, seed: int, steps: int
) -> Dataset:
    """The batches of one rank, from update `steps` on."""
    seed += steps
    transfer = DeviceTransfer(device)

    def prefetcher_of(storage: Storage, batch_size: int) -> Prefetcher:
        is_online = storage is run.storage
        threads = 1 if device.type == "cpu" else None  # On a CPU, the update has a use for the other cores.
        reader = Reader(storage.layout, threads=threads, stacks=not transfer.stacks_frames, allocate=transfer.allocate)
        resident = settings.learner.resident
        if resident is None or (resident and not is_online):
            resident = fits_in_memory(storage.layout, storage.manifest.capacity * _local_ranks())
        own_seed = seed if is_online else np.random.SeedSequence([seed, storage.manifest.capacity])
        sampler = Sampler(storage, seed=own_seed, resident=resident, reader=reader)
        executor = scheduler.executor(initializer=transfer.enter_thread)
        return Prefetcher(
            storage,
            sampler,
            executor,
            batch_size=batch_size,
            priority_lag=settings.learner.lag_in_items // ranks.size,
            most_per_call=settings.learner.most_per_call(is_serial=scheduler.is_inline),
            send=transfer.send,
        )

    can_imitate = is_read("agent.imitate", settings.agent.kind)
    warm_start = settings.run.warm_start if can_imitate else 0
    return Dataset(
        run,
        prefetcher_of,
        scheduler,
        batch_size=settings.learner.batch_size // ranks.size,
        demo_share=settings.replay.demo_share,
        imitated=_IMITATED[settings.agent.imitate] if can_imitate else (),
        fading=(1 - step / warm_start for step in range(steps, warm_start)),
        seed=seed,
    )


@contextmanager
def _compiling(trainer: Trainer, settings: Settings, scheduler: Scheduler, wait: Callable[[], bool]) -> Iterator[None]:
    """Have the update compiled if the settings say so, and give that up on leaving."""
    with ExitStack() as stack:
        asked = settings.learner.compile
        if compiler := choose_compiler("the update", asked, settings, trainer.device, scheduler, wait):
            trainer.compile(stack.enter_context(closing(compiler)))
        yield


def _local_ranks() -> int:
    """The learner's processes on this machine, which share its cores and memory."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
