"""Builds the two parts that take updates: a trainer, and the prefetcher that feeds it."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch

from apex.agents.feed import Feed
from apex.agents.protocols import Trainer
from apex.config.settings import Settings
from apex.experience.spaces import Spaces
from apex.launch.agents import make_agent
from apex.launch.machine import choose_device, choose_precision, half_the_cores, set_up_torch
from apex.launch.sizing import check_publishable, check_size
from apex.replay.reader import Reader
from apex.replay.resident import fits_in_memory
from apex.replay.sampler import Sampler
from apex.replay.storage import Storage
from apex.roles.background import InTurnExecutor
from apex.roles.prefetcher import Prefetcher
from apex.roles.settings import LearnerSettings
from apex.store.errors import UsageError


def build_trainer(settings: Settings, spaces: Spaces, *, seed: int) -> tuple[Trainer, Feed]:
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
    precision = choose_precision(learner.precision, device, is_convolutional=settings.network.encoder != "mlp")
    agent = make_agent(settings, spaces, device)
    trainer = agent.trainer(settings.optimizer, precision)
    check_publishable(trainer.online, settings)  # Only now is a user's encoder part of it.
    if (device.type == "cuda" and agent.compiles) if learner.compile is None else learner.compile:
        trainer.compile()
    return trainer, Feed(device)


def build_prefetcher(
    storage: Storage, settings: LearnerSettings, feed: Feed, *, seed: int, ranks: int = 1, serial: bool = False
) -> Prefetcher:
    threads = 1 if feed.device.type == "cpu" else None  # On a CPU, the update has a use for the other cores.
    reader = Reader(storage.layout, threads=threads, stacks=not feed.stacks_frames, allocate=feed.allocate)
    fits = fits_in_memory(storage.layout, storage.manifest.capacity * _local_ranks())
    sampler = Sampler(
        storage, seed=seed, resident=fits if settings.resident is None else settings.resident, reader=reader
    )
    executor = InTurnExecutor() if serial else ThreadPoolExecutor(1, initializer=feed.enter_thread)
    return Prefetcher(storage, sampler, executor, batch_size=settings.batch_size // ranks, send=feed.send)


def _local_ranks() -> int:
    """The learner's processes on this machine, which share its cores and memory."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
