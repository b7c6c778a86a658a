"""Builds the two parts that take updates: a trainer, and the batches that feed it."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from apex.agents.devices import choose_device, choose_precision, set_up_cuda_training, set_up_torch
from apex.agents.training.trainer import Trainer
from apex.agents.training.transfer import DeviceTransfer
from apex.config.settings import Settings, is_read
from apex.core.host import half_the_cores
from apex.core.scheduler import InlineExecutor
from apex.core.spaces import EnvironmentSpec
from apex.errors import UsageError
from apex.learner.mixture import Mixture
from apex.learner.prefetcher import Prefetcher
from apex.learner.sizing import check_publishable, check_size
from apex.replay.reader import Reader, fits_in_memory
from apex.replay.sampler import Sampler
from apex.replay.storage import Storage
from apex.run.demo_buffers import KINDS, Kind
from apex.run.state import Run

_IMITATED: dict[str, tuple[Kind, ...]] = {"nothing": (), "interventions": ("interventions",), "all": KINDS}


def build_trainer(
    settings: Settings, spaces: EnvironmentSpec, *, seed: int, serial: bool = False
) -> tuple[Trainer, DeviceTransfer]:
    learner = settings.learner
    device = choose_device(learner.device)
    if (
        device.type == "cuda"
        and _local_ranks() > 1
        and (":" in learner.device or _local_ranks() > torch.cuda.device_count())
    ):
        raise UsageError(
            f"each of {_local_ranks()} ranks needs a GPU of its own, of {torch.cuda.device_count()} here: "
            "lower --nproc-per-node, and give --device no number"
        )
    check_size(settings, spaces, device)
    threads = learner.threads or max(1, half_the_cores() // _local_ranks())
    set_up_torch(threads=threads, seed=seed % 2**64, trains=True)  # A rank's seed is above the run's.
    if device.type == "cuda":
        set_up_cuda_training(repeatable=serial)
    precision = choose_precision(learner.precision, device, is_convolutional=settings.network.encoder != "mlp")
    agent = settings.make_agent(spaces, device)
    trainer = agent.make_trainer(settings.optimizer, precision)
    check_publishable(trainer.online, agent.unpublished, settings)  # Only now is the user's code part of it.
    return trainer, DeviceTransfer(device)


def build_batches(
    run: Run,
    settings: Settings,
    transfer: DeviceTransfer,
    *,
    seed: int,
    ranks: int = 1,
    serial: bool = False,
    steps: int = 0,
) -> Mixture:
    """`steps` is the number of updates so far."""

    def prefetcher_of(storage: Storage, batch_size: int) -> Prefetcher:
        is_played = storage is run.storage
        threads = 1 if transfer.device.type == "cpu" else None  # On a CPU, the update has a use for the other cores.
        reader = Reader(storage.layout, threads=threads, stacks=not transfer.stacks_frames, allocate=transfer.allocate)
        resident = settings.learner.resident
        if resident is None or (resident and not is_played):
            resident = fits_in_memory(storage.layout, storage.manifest.capacity * _local_ranks())
        draws = seed if is_played else np.random.SeedSequence([seed, storage.manifest.capacity])
        sampler = Sampler(storage, seed=draws, resident=resident, reader=reader)
        executor = InlineExecutor() if serial else ThreadPoolExecutor(1, initializer=transfer.enter_thread)
        lag = settings.learner.lag_in_items // ranks
        return Prefetcher(storage, sampler, executor, batch_size=batch_size, priority_lag=lag, send=transfer.send)

    batch_size, share = settings.learner.batch_size // ranks, settings.replay.demo_share
    can_imitate = is_read("agent.imitate", settings.agent.kind)
    imitated = _IMITATED[settings.agent.imitate] if can_imitate else ()
    warm_start = settings.run.warm_start if can_imitate else 0
    fading = (1 - step / warm_start for step in range(steps, warm_start))
    return Mixture(
        run,
        prefetcher_of,
        batch_size=batch_size,
        share=share,
        imitated=imitated,
        fading=fading,
        seed=seed,
        serial=serial,
    )


def _local_ranks() -> int:
    """The learner's processes on this machine, which share its cores and memory."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
