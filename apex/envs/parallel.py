"""Slow environments in worker processes, which step at the same time. A worker that hangs or dies is replaced."""

import faulthandler
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle
import numpy as np

from apex.core.arrays import Array
from apex.core.files import absolute
from apex.core.host import is_orphaned, start_module
from apex.core.steps import TimeStep
from apex.envs.failing import FailureCount, HangCount
from apex.envs.isolation import SECONDS_TO_CLOSE, boundary
from apex.envs.settings import EnvSettings
from apex.envs.vector import VectorEnv
from apex.envs.watchdog import (
    INTERRUPT,
    NEEDS_WORKERS,
    PREEMPT,
    Call,
    CallBoard,
    CallTimer,
    Limits,
    interrupt_handler,
    own_board,
)
from apex.errors import ApexError

log = logging.getLogger(__name__)

_SECONDS_TO_ANSWER = 1.0
"""For a worker that is interrupted, to say that it only waits for a person."""


class _LostError(ApexError):
    """A worker has died or hung."""


class _HungError(_LostError):
    """A worker has hung."""


class _Worker:
    """The pipe is private to these two processes, which is why they may pickle."""

    def __init__(self, make: Callable[[list[int]], VectorEnv], seeds: list[int], name: str, limits: Limits) -> None:
        self.make, self.seeds = make, seeds
        self._board = CallBoard()
        self._board.enter(Call.BUILD)
        self.timer = CallTimer(self._board, name, limits)
        self._pipe, theirs = Pipe()
        with theirs:
            files = [theirs.fileno(), self._board.descriptor]
            # In a session of its own, Ctrl-C misses it, and its simulators can be ended with it.
            self._process = start_module(__name__, *files, pass_fds=files, cwd=absolute(), start_new_session=True)
        self.send(sys.path)
        self.send(cloudpickle.dumps(partial(make, seeds)))

    def send(self, message: object) -> None:
        self.is_awaited = True
        with suppress(OSError):  # `receive` will tell.
            self._pipe.send(message)

    def is_busy(self, seconds: float = 0) -> bool:
        """Whether it has neither answered nor died, after waiting so long for that."""
        return self.is_awaited and not self._pipe.poll(seconds) and self._process.poll() is None

    def end_if_hung(self) -> None:
        """Call this several times a second while it is busy. It prints where it hung, if it is able to."""
        if self.timer.look():
            self._process.send_signal(INTERRUPT)
        elif self.timer.overdue > 2 * _SECONDS_TO_ANSWER:
            self._process.kill()
        elif self.timer.overdue > _SECONDS_TO_ANSWER:
            self._process.send_signal(PREEMPT)

    def receive(self) -> Any:
        """Its answer, once it is no longer busy."""
        self.is_awaited = False
        with suppress(EOFError, OSError):
            if self._pipe.poll():
                if isinstance(answer := self._pipe.recv(), ApexError):
                    raise answer
                return answer
        if self.timer.is_given_up:
            raise _HungError(self._board.cause)
        raise _LostError(f"its process died with status {self._process.wait()}")

    def end(self, deadline: float = 0) -> None:
        """Without a `deadline` it is not given time to close its environments."""
        try:
            if deadline:
                self._process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            log.warning("an environment's process did not end within %g s of close(): killing it", SECONDS_TO_CLOSE)
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._pipe.close()
        self.timer.end()


class ParallelEnvs:
    def __init__(
        self,
        settings: EnvSettings,
        make: Callable[[int, list[int]], VectorEnv],
        *,
        seeds: list[int],
        first_env: int = 0,
    ) -> None:
        """`make` runs in each worker, with the index of its first environment, and their seeds."""
        count = min(settings.workers or 1, len(seeds))
        self._new_worker = partial(_Worker, name=settings.id, limits=Limits(settings.step_timeout))
        self._shares = [slice(*ends) for ends in pairwise(len(seeds) * part // count for part in range(count + 1))]
        self._losses = [FailureCount(settings.id) for _ in range(count)]
        self._hangs = [HangCount(settings.id, envs=len(seeds[share])) for share in self._shares]
        self._cuts: set[int] = set()
        self._workers = [self._new_worker(partial(make, first_env + at.start), seeds[at]) for at in self._shares]
        try:
            with boundary.crossed():
                spaces, observations = zip(*map(self._started, range(count)), strict=True)
        except BaseException:
            self.close()
            raise
        self.spaces = spaces[0]
        self.observations: Array = self._joined(observations)

    def step(self, actions: Array) -> TimeStep:
        agents = self.spaces.agents
        for worker, share in zip(self._workers, self._shares, strict=True):
            cuts = [env - share.start for env in self._cuts if share.start <= env < share.stop]
            worker.send((actions[share.start * agents : share.stop * agents], cuts))
        self._cuts.clear()
        with boundary.crossed():
            parts = [self._outcome(number) for number in range(len(self._workers))]
        self.observations = self._joined([part.observations for part in parts])
        outcome = TimeStep(self.observations, np.concatenate([part.rewards for part in parts]), {}, [])
        for part, share in zip(parts, self._shares, strict=True):
            first = share.start * agents
            outcome.episodes.extend(replace(episode, env=first + episode.env) for episode in part.episodes)
            outcome.idle.update(first + row for row in part.idle)
            for name in ("endings", "failures", "reset_failures", "interventions", "relabellings"):
                getattr(outcome, name).update({first + row: value for row, value in getattr(part, name).items()})
        return outcome

    def cut(self, env: int) -> None:
        self._cuts.add(env)

    def restart(self, seeds: list[int] | None = None) -> None:
        self._cuts.clear()
        for worker, share in zip(self._workers, self._shares, strict=True):
            worker.send(seeds[share] if seeds else [])
        with boundary.crossed():
            self.observations = self._joined([self._started(number)[1] for number in range(len(self._workers))])

    def render(self) -> Array:
        raise NotImplementedError("environments that render are made in this process")

    def close(self) -> None:
        deadline = time.monotonic() + SECONDS_TO_CLOSE + 1
        for worker in self._workers:
            worker.send(None)
        for worker in self._workers:
            worker.end(deadline)

    def _joined(self, batches: Sequence[Array]) -> Array:
        joined: Array = self.spaces.empty(sum(map(len, batches)))
        np.concatenate(batches, out=joined)
        return joined

    def _receive(self, number: int) -> Any:
        """Wait for one worker's answer, and meanwhile time the calls of all."""
        worker, has_waited = self._workers[number], False
        while worker.is_busy(0.1):
            for each in filter(_Worker.is_busy, self._workers):
                each.end_if_hung()
            own_board().awaited, has_waited = worker.timer.awaited, True
        if has_waited:
            own_board().awaited = ""
        return worker.receive()

    def _outcome(self, number: int) -> TimeStep:
        try:
            outcome: TimeStep = self._receive(number)
        except _LostError as loss:
            self._replace(number, loss)
            _, observations = self._started(number)
            failures = dict.fromkeys(range(len(observations)), str(loss))
            return TimeStep(observations, np.zeros(len(observations)), {}, [], failures)
        self._hangs[number].note_step(ends_episode=bool(outcome.episodes))
        self._losses[number].steps += 1
        if outcome.episodes:
            self._losses[number].note_episode()
        return outcome

    def _started(self, number: int) -> Any:
        """A worker's spaces and first observations."""
        while True:
            try:
                return self._receive(number)
            except _LostError as loss:
                self._replace(number, loss)
                log.warning("a worker did not get its environments ready, so it is replaced: %s", loss)

    def _replace(self, number: int, loss: _LostError) -> None:
        (old := self._workers[number]).end()
        if isinstance(loss, _HungError):
            self._hangs[number].note_hang(str(loss))
        self._losses[number].note_failure(str(loss))
        seeds = np.random.default_rng(old.seeds).integers(2**31, size=len(old.seeds)).tolist()
        self._workers[number] = self._new_worker(old.make, seeds)


def _serve(pipe: Connection, board: CallBoard) -> None:
    """Between the calls of its simulators it shows a step on the board, so that it is timed whenever it is awaited."""
    faulthandler.register(PREEMPT, chain=True)  # It needs no interpreter lock, prints where it hung, and ends it.
    signal.signal(INTERRUPT, interrupt_handler(board, lambda: signal.raise_signal(PREEMPT)))
    sys.path[:], make = pipe.recv(), pipe.recv()
    try:
        with closing(cloudpickle.loads(make)()) as envs:
            board.enter(Call.STEP)
            pipe.send((envs.spaces, envs.observations))
            while (request := pipe.recv()) is not None:
                if isinstance(request, list):
                    envs.restart(request or None)
                    answer: object = envs.spaces, envs.observations
                else:
                    actions, cuts = request
                    for env in cuts:
                        envs.cut(env)
                    answer = envs.step(actions)
                board.enter(Call.STEP)
                pipe.send(answer)
    except ApexError as error:
        pipe.send(error)


def _end_with_parent() -> None:
    while not is_orphaned():
        time.sleep(0.5)
    time.sleep(SECONDS_TO_CLOSE)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    logging.basicConfig(format="environment worker: %(message)s")
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.pop(NEEDS_WORKERS, None)
    descriptors, sys.argv[1:] = list(map(int, sys.argv[1:])), []
    try:
        _serve(Connection(descriptors[0]), own_board(descriptors[1]))
    except (EOFError, OSError):  # The actor is gone, and cannot end what the environments have left running.
        os.killpg(0, signal.SIGKILL)
