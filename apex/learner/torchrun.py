"""A learner of several processes, as torchrun starts them: how they meet, and the life of every rank but 0."""

import json
import os
import signal
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import timedelta

import torch
from torch import distributed

from apex.actor.compiling import compiling
from apex.agents.devices import check_device
from apex.agents.training.distributed import broadcast, join_ranks, lowest
from apex.agents.training.trainer import Trainer
from apex.config.settings import Settings
from apex.core.arrays import decode, encode
from apex.core.signals import Stop
from apex.core.spaces import EnvironmentSpec
from apex.errors import ApexError, NotFoundError, UnreachableError
from apex.learner.ranks import Ranks, Vote
from apex.learner.training import build_batches, build_trainer
from apex.learner.updater import Updater
from apex.replay.shard import Fence
from apex.run.connecting import RunAddress
from apex.run.lease import Lease
from apex.run.state import Run
from apex.store.connection import Store

# A rank that dies closes its connections, but one whose host is lost does not.
_TIMEOUT = timedelta(minutes=10)
_NO_TIMEOUT = timedelta(days=30)  # Before it begins, rank 0 may wait for Redis for any time.
_SECONDS_TO_NOTICE = 30.0


class _DistributedRanks(Ranks):
    def __init__(self, stop: Stop) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._stop = stop
        self._patient = distributed.new_group(backend="gloo", timeout=_NO_TIMEOUT)
        self._is_voting = self.is_abandoned = False

    def abandon(self) -> None:
        self._is_voting, self.is_abandoned = False, True

    def begin(self, message: bytes = b"") -> bytes:
        message = broadcast(message, self._patient)
        self._is_voting = bool(message)
        return message

    def agree(self, vote: Vote, least_probability: float = 1.0) -> tuple[Vote, float]:
        if not self._is_voting:
            return Vote.STOP, least_probability
        self._is_voting = False  # Stays so if a rank has failed.
        carried, least = lowest(vote, least_probability)
        self._is_voting = carried != Vote.STOP
        if self.rank == 0 and carried == Vote.STOP != vote:  # Another rank was signalled, which stops them all.
            self._stop.exit_code = self._stop.exit_code or 128 + signal.SIGTERM
            self._stop.set()
        return Vote(int(carried)), least


@contextmanager
def open_ranks(stop: Stop) -> Iterator[Ranks]:
    if stop.is_supervised or "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) < 2:
        yield Ranks()
        return
    has_gpus = distributed.is_nccl_available() and check_device("auto") == "cuda"
    if has_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    try:
        join_ranks(on_gpus=has_gpus, timeout=_TIMEOUT)
    except (ValueError, RuntimeError) as error:
        raise ApexError(f"RANK and WORLD_SIZE are set, but the ranks cannot meet ({error}): use torchrun") from None
    ranks = _DistributedRanks(stop)
    try:
        yield ranks
    finally:
        if ranks.rank == 0 and not ranks.is_abandoned:
            with suppress(ApexError):
                ranks.begin(b"")
    distributed.destroy_process_group()


@contextmanager
def leading(ranks: Ranks, lease: Lease, trainer: Trainer, steps: int) -> Iterator[None]:
    """For rank 0: the other ranks take up its trainer's state, and update with it until the block is left."""
    if ranks.size > 1:
        header = {"uid": lease.run.uid, "fence": [lease.member, lease.generation], "steps": steps}
        header |= {"settings": lease.run.manifest.settings, "spaces": lease.run.manifest.spaces}
        ranks.begin(json.dumps(header).encode() + b"\n" + encode(trainer.state()))
    try:
        yield
    except Exception as error:
        if not isinstance(error, NotFoundError | UnreachableError):  # Those come between updates.
            ranks.abandon()
        raise
    finally:
        with suppress(ApexError):
            ranks.agree(Vote.STOP)


def run_rank(ranks: Ranks, address: RunAddress, stop: Stop) -> None:
    """Rank 0 begins again whenever it restores the run."""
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
    line, _, state = message.partition(b"\n")
    header = json.loads(line)
    settings, step = Settings.from_sections(header["settings"]), header["steps"]
    storage = (run := Run.open(store, name)).storage
    if storage.manifest.uid != header["uid"]:
        raise ApexError(f"rank {ranks.rank} finds another run named {name!r} than rank 0: give all the same --redis")
    storage.fence = Fence(*header["fence"])
    seed = settings.run.seed + (ranks.rank << 40)
    trainer, transfer = build_trainer(settings, EnvironmentSpec.from_dict(header["spaces"]), seed=seed)
    trainer.restore(decode(state, "the state from rank 0"))
    batches = build_batches(run, settings, transfer, seed=seed + step, ranks=ranks.size, steps=step)
    updater = Updater(trainer, batches, ranks, settings.replay, step)
    while ranks.agree(Vote.STOP if stop.is_set() else Vote.READY)[0] is Vote.WAIT:
        pass
    asked = settings.learner.compile
    with compiling("the update", [trainer], settings, transfer.device, asked=asked, wait=lambda: not stop.is_set()):
        while (ranks.agree(Vote.STOP)[0] if stop.is_set() else updater.update()) is not Vote.STOP:
            pass
    updater.close()
