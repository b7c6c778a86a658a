"""The writer compresses and inserts what an actor hands over, and keeps the actor's lease alive.

It usually runs in a process of its own, so that the actor waits neither for compression nor for Redis.
"""

import logging
import math
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import psutil

from apex.core.arrays import Array
from apex.core.process import Parent, ProcessDiedError, Subprocess
from apex.core.scheduler import Stopwatch
from apex.envs.watchdog import CallBoard, own_board
from apex.errors import ApexError, NotFoundError, UsageError
from apex.replay.blocks import Block, JoinedBlocks
from apex.replay.inserter import Inserter
from apex.run.demo_buffers import create_demo_buffer
from apex.run.lease import RENEW_SECONDS, Lease
from apex.run.state import Run
from apex.store.connection import Store

_MAX_IN_FLIGHT = 4
_GRACE_SECONDS = 3.0


@dataclass
class Flush:
    """All that an actor has to tell since its last flush."""

    blocks: list[JoinedBlocks] = field(default_factory=list)
    priorities: list[Array] = field(default_factory=list)
    """Together they have one for each item. If there are none, items get the highest priority seen."""
    env_steps: int = 0
    episodes: list[tuple[int, float, int, dict[str, float]]] = field(default_factory=list)
    """The actor, the return, the length and the further columns of each."""
    heartbeat: dict[str, Any] = field(default_factory=dict)
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    interventions: list[Block] = field(default_factory=list)
    """Copies of the items in which something took over."""

    @classmethod
    def merged(cls, flushes: Sequence["Flush"]) -> "Flush":
        merged = cls(heartbeat=flushes[-1].heartbeat)
        for flush in flushes:
            merged.blocks += flush.blocks
            merged.priorities += flush.priorities
            merged.env_steps += flush.env_steps
            merged.episodes += flush.episodes
            merged.evaluations += flush.evaluations
            merged.interventions += flush.interventions
        return merged


class Writer:
    """Stores flushes under an actor's lease."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._inserter = Inserter(lease.run.storage)
        self._heartbeat: dict[str, Any] = {}
        self._stopwatch = Stopwatch("idle", "writing")
        self._stepped_at = time.monotonic()
        self._rate_expires_at = self._stepped_at

    def submit(self, flush: Flush) -> None:
        """Store a flush. Items go in before their steps are counted, so a counted, complete step is stored."""
        self._stopwatch.enter("writing")
        blocks = [block for joined in flush.blocks for block in self._lease.run.storage.layout.split(joined)]
        try:
            self._inserter.insert(blocks, np.concatenate(flush.priorities) if flush.priorities else None)
            if flush.interventions:
                self._interventions.insert(flush.interventions, None)
        except UsageError as error:
            raise ApexError(f"a flush of {self._lease.role} was refused, since its {error}") from None
        shares = flush.heartbeat.get("time", {}) | {"writer": self._stopwatch.shares()["writing"]}
        self._heartbeat = flush.heartbeat | {"time": shares}
        episodes = [
            {"actor": actor, "return": score, "length": length, **extras}
            for actor, score, length, extras in flush.episodes
        ]
        self._lease.report(self._heartbeat, env_steps=flush.env_steps, events=episodes)
        if flush.evaluations:
            self._lease.report(self._heartbeat, stream="evaluations", events=flush.evaluations)
        self._stopwatch.enter("idle")
        if flush.env_steps or flush.heartbeat.get("uncounted_steps"):
            self._stepped_at = time.monotonic()
        # A slow simulator keeps its rate until a flush is twice as late as that rate lets one expect.
        rate = flush.heartbeat.get("steps_per_second")
        self._rate_expires_at = self._stepped_at + (2 * flush.env_steps / rate if rate else 0)

    def keep_alive(self, awaited: str = "") -> None:
        """Renew the lease of an actor that has gone silent in a long call of its simulator, which `awaited` names."""
        now = time.monotonic()
        heartbeat = self._heartbeat | {
            "waiting_for": awaited or None,
            "seconds_without_step": round(now - self._stepped_at, 1),
        }
        if now >= self._rate_expires_at:
            heartbeat |= {"steps_per_second": 0.0, "time": None}
        self._lease.report(heartbeat)

    def close(self) -> None:
        self._lease.release()

    @cached_property
    def _interventions(self) -> Inserter:
        return Inserter(create_demo_buffer(self._lease.run, "interventions"))


class WriterProcess:
    """A `Writer` in a child process, which answers each flush once it is stored. Its errors are raised here."""

    def __init__(self, lease: Lease, stop: threading.Event) -> None:
        self._stop = stop
        self._in_flight = 0
        board = own_board().descriptor
        # A signal to the whole group must leave the writer running, to store the actor's last flush.
        self._process = Subprocess(
            _serve, _LeaseAddress.of(lease), board, pass_fds=[board], group="parent", grace=None, ignores_signals=True
        )

    def submit(self, flush: Flush) -> None:
        """Hand a flush over. It returns at once, unless several are still unanswered."""
        self._read_answers(timeout=0)
        while self._in_flight >= _MAX_IN_FLIGHT and not self._stop.is_set():
            self._read_answers(timeout=0.1)
        self._process.send(flush)
        self._in_flight += 1

    def close(self) -> None:
        """Wait until everything is stored, and the lease is released."""
        try:
            self._process.stop()
            while self._in_flight:
                self._read_answers(timeout=0.1)
        finally:
            self._process.wait()
            self._process.close()

    def _read_answers(self, timeout: float) -> None:
        try:
            while self._in_flight and self._process.poll(timeout):
                self._in_flight -= self._process.recv()
                timeout = 0
        except ProcessDiedError:
            raise ApexError(f"the writer process died with status {self._process.exit_code}") from None


class _LeaseAddress(NamedTuple):
    """What another process needs to write under a lease."""

    url: str
    retry_timeout: float
    nodes: Any
    run_name: str
    run_uid: str
    role: str
    generation: int

    @classmethod
    def of(cls, lease: Lease) -> "_LeaseAddress":
        run = lease.run
        store = run.store
        return cls(
            store.url, store.retry_timeout, store.topology.addresses, run.name, run.uid, lease.role, lease.generation
        )


class _Inbox:
    """Reads the actor's flushes on a thread, so that its sends never wait for Redis. None follows the last."""

    def __init__(self, parent: Parent) -> None:
        self.flushes: queue.SimpleQueue[Flush | None] = queue.SimpleQueue()
        self._closed_at = math.inf
        threading.Thread(target=self._read, args=(parent,), daemon=True).start()

    def is_overdue(self) -> bool:
        """Whether the actor is gone, and has been for too long to go on waiting for Redis."""
        return time.monotonic() > self._closed_at + _GRACE_SECONDS

    def _read(self, parent: Parent) -> None:
        for flush in parent:
            self.flushes.put(flush)
        self._closed_at = time.monotonic()
        self.flushes.put(None)


def _serve(parent: Parent, address: _LeaseAddress, board_descriptor: int) -> None:
    """Run the writer's process. What a killed actor had handed over is still stored."""
    logging.basicConfig(format=f"{address.role}'s writer: %(message)s", level=logging.INFO)
    actors_calls = CallBoard(board_descriptor)
    inbox = _Inbox(parent)
    store = Store(address.url, retry_timeout=address.retry_timeout, give_up=inbox.is_overdue)
    store.was_primary = True  # The actor has just claimed its lease there.
    store.topology.join(address.nodes)
    run = Run.open(store, address.run_name)
    if run.uid != address.run_uid:
        raise NotFoundError(f"run {run.name!r} was replaced by another of that name")
    writer = Writer(Lease(run, address.role, address.generation))
    while True:
        try:
            received = [inbox.flushes.get(timeout=RENEW_SECONDS)]
        except queue.Empty:
            # However long a step takes, the actor is alive. One that is frozen may be replaced.
            with suppress(psutil.NoSuchProcess):
                if psutil.Process(parent.pid).status() != psutil.STATUS_STOPPED:
                    writer.keep_alive(actors_calls.awaited)
            continue
        # A writer that has fallen behind, as on a slow network, stores all that waits in one round trip.
        received += [inbox.flushes.get() for _ in range(inbox.flushes.qsize())]
        flushes = [flush for flush in received if flush]
        if flushes:
            writer.submit(Flush.merged(flushes))
            parent.send(len(flushes))
        if received[-1] is None:
            return writer.close()
