"""The processes of one learner, as torchrun starts them. Rank 0 runs the loop, and the others update with it."""

import json
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from enum import IntEnum

import torch
from torch import distributed

from apex.agents.devices import check_device
from apex.agents.distributed import broadcast, join_ranks, lowest
from apex.agents.trainer import Trainer
from apex.core.arrays import encode
from apex.core.signals import Stop
from apex.errors import ApexError, NotFoundError, UnreachableError
from apex.run.lease import Lease

# A rank that dies closes its connections, but one whose host is lost does not.
_TIMEOUT = timedelta(minutes=10)
_NO_TIMEOUT = timedelta(days=30)  # Before it begins, rank 0 may wait for Redis for any time.


class Vote(IntEnum):
    """What a rank wants to do next. The lowest vote wins."""

    STOP = 0
    WAIT = 1
    READY = 2
    """Sent by a rank that has no batch yet. It wins once rank 0 votes GO, when the replay has reached min_size."""
    GO = 3


class Ranks:
    """A single rank. With several, each makes the same calls in the same order, and a call returns when all have."""

    rank = 0
    size = 1

    def begin(self, message: bytes = b"") -> bytes:
        """Start a series of votes, and give every rank the message of rank 0. An empty one dismisses them."""
        return message

    def agree(self, vote: Vote, least: Sequence[float] = ()) -> tuple[Vote, Sequence[float]]:
        """Return the lowest vote. STOP ends the series, and then every call returns it at once.

        `least` has the lowest probability in each batch that this rank has ready. The answer has the lowest over all
        ranks, for as many batches as every rank has.
        """
        return vote, least

    def abandon(self) -> None:
        """Make no more calls, since the others may be in the middle of an update. They fail when this process ends."""


class _DistributedRanks(Ranks):
    def __init__(self, stop: Stop) -> None:
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()
        self._stop = stop
        self._group_without_timeout = distributed.new_group(backend="gloo", timeout=_NO_TIMEOUT)
        self._is_voting = False
        self.is_abandoned = False

    def abandon(self) -> None:
        self._is_voting = False
        self.is_abandoned = True

    def begin(self, message: bytes = b"") -> bytes:
        message = broadcast(message, self._group_without_timeout)
        self._is_voting = bool(message)
        return message

    def agree(self, vote: Vote, least: Sequence[float] = ()) -> tuple[Vote, Sequence[float]]:
        if not self._is_voting:
            return Vote.STOP, ()
        self._is_voting = False  # Stays so if a rank has failed.
        winner, count, first = lowest(vote, len(least), least[0] if least else 1.0)
        least = lowest(*least[: int(count)]) if count > 1 else [first][: int(count)]  # One batch needs one exchange.
        self._is_voting = winner != Vote.STOP
        if self.rank == 0 and winner == Vote.STOP and vote is not Vote.STOP:  # Another rank was signalled.
            self._stop.exit_code = self._stop.exit_code or 128 + signal.SIGTERM
            self._stop.set()
        return Vote(int(winner)), least


@contextmanager
def open_ranks(stop: Stop) -> Iterator[Ranks]:
    """Join the other ranks, if torchrun has started this process. On leaving, rank 0 dismisses them."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) < 2:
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
        header = {"uid": lease.run.uid, "fence": [lease.role, lease.generation], "steps": steps}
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
