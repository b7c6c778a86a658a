"""Slow environments in worker processes, which step at the same time. A worker that hangs or dies is replaced."""

import faulthandler
import logging
import signal
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from apex.config.sections import EnvSettings
from apex.core.arrays import Array
from apex.core.process import Parent, ProcessDiedError, Subprocess
from apex.core.steps import TimeStep, join_rows
from apex.envs.failing import FailureCount, HangCount, new_seeds
from apex.envs.isolation import SECONDS_TO_CLOSE, CodeBundle, boundary
from apex.envs.vector import LockstepEnvs
from apex.envs.watchdog import (
    INTERRUPT,
    PREEMPT,
    Call,
    CallBoard,
    CallTimer,
    Limits,
    interrupt_handler,
    own_board,
)

log = logging.getLogger(__name__)

_SIGNALS = (0, INTERRUPT), (1, PREEMPT), (2, signal.SIGKILL)
"""What a hung worker is sent, by the seconds that it is overdue. It may answer the first that it waits for a person."""


class _Step(NamedTuple):
    """Asks a worker for a `TimeStep`."""

    actions: Array
    cuts: list[int]


class _Restart(NamedTuple):
    """Asks a worker for what it also sends at its start: its spaces and its first observations."""

    seeds: list[int] | None


class ParallelEnvs(LockstepEnvs):
    """Divides the environments between `env.workers` processes. They step between `send` and `recv`."""

    def __init__(self, settings: EnvSettings, code: CodeBundle, *, seeds: list[int], first_env: int = 0) -> None:
        """`code` holds a function that each worker calls with the index of its first environment, and their seeds."""
        super().__init__()
        count = min(settings.workers or 1, len(seeds))
        borders = [len(seeds) * number // count for number in range(count + 1)]
        limits = Limits(settings.step_timeout)
        self._shares = [slice(start, stop) for start, stop in pairwise(borders)]
        self._workers = [_Worker(settings.id, code, first_env + at.start, seeds[at], limits) for at in self._shares]
        try:
            self._await_starts()
        except BaseException:
            self.close()
            raise
        self._rows = [slice(at.start * self.spaces.agents, at.stop * self.spaces.agents) for at in self._shares]

    def _begin_step(self, actions: Array) -> None:
        for worker, rows in zip(self._workers, self._rows, strict=True):
            cuts = [env_id - rows.start for env_id in self._cuts if rows.start <= env_id < rows.stop]
            worker.send(_Step(actions[rows], cuts))

    def _finish_step(self, actions: Array) -> TimeStep:
        with boundary.in_user_code():
            shares = zip(self._workers, self._rows, strict=True)
            parts = [self._await_step(worker, actions[rows]).shifted(rows.start) for worker, rows in shares]
        step = TimeStep.concatenate(parts)
        step.env_ids = self.env_ids
        return step

    def restart(self, seeds: list[int] | None = None) -> None:
        self._cuts.clear()
        for worker, share in zip(self._workers, self._shares, strict=True):
            worker.send(_Restart(seeds[share] if seeds else None))
        self._await_starts()

    def close(self) -> None:
        deadline = time.monotonic() + SECONDS_TO_CLOSE + 1
        for worker in self._workers:
            worker.process.stop()
        for worker in self._workers:
            if worker.process.wait(deadline - time.monotonic()) is None:
                log.warning("an environment's process did not end within %g s of close(): killing it", SECONDS_TO_CLOSE)
            worker.kill()

    def _await_step(self, worker: "_Worker", actions: Array) -> TimeStep:
        """Return a worker's step. If the worker is lost, all its environments lose their episodes."""
        try:
            step: TimeStep = self._await(worker)
        except ProcessDiedError as death:
            cause = worker.replace(death)
            _, observations = self._await_start(worker)
            step = TimeStep.of(np.arange(len(actions)), actions, np.zeros(len(actions)), observations)
            step.drop(slice(None))
            step.failures = dict.fromkeys(range(0, len(actions), self.spaces.agents), cause)
        else:
            worker.note_step(ends_episode=bool(step.episodes))
        return step

    def _await_starts(self) -> None:
        with boundary.in_user_code():
            starts = [self._await_start(worker) for worker in self._workers]
        self.spaces = starts[0][0]
        self.observations = join_rows([observations for _, observations in starts])

    def _await_start(self, worker: "_Worker") -> Any:
        """Return a worker's spaces and first observations, and replace it until it gives them."""
        while True:
            try:
                return self._await(worker)
            except ProcessDiedError as death:
                cause = worker.replace(death)
                log.warning("a worker did not get its environments ready, so it is replaced: %s", cause)

    def _await(self, worker: "_Worker") -> Any:
        """Wait for one worker's answer, and meanwhile time the calls of all."""
        has_waited = False
        while not worker.process.poll(0.1):
            for each in self._workers:
                each.end_if_hung()
            own_board().awaited = worker.timer.awaited
            has_waited = True
        if has_waited:
            own_board().awaited = ""
        return worker.recv()


@dataclass
class _Worker:
    """One share of the environments, and the process that has them now."""

    name: str
    code: CodeBundle
    first_env: int
    seeds: list[int]
    limits: Limits

    def __post_init__(self) -> None:
        self._failures = FailureCount(self.name)
        self._hangs = HangCount(self.name, envs=len(self.seeds))
        self._start()

    def send(self, request: _Step | _Restart) -> None:
        self._is_awaited = True
        self.process.send(request)

    def recv(self) -> Any:
        self._is_awaited = False
        return self.process.recv()

    def note_step(self, *, ends_episode: bool) -> None:
        self._hangs.note_step(ends_episode=ends_episode)
        self._failures.steps += 1
        if ends_episode:
            self._failures.note_episode()

    def end_if_hung(self) -> None:
        """End the process if its call is overdue, so that it prints where it hung. Call this several times a second."""
        if self._is_awaited and not self.process.poll():
            self.timer.look()

    def replace(self, death: ProcessDiedError) -> str:
        """Start a new process with new seeds, and return why the old one was lost. Raises after too many losses."""
        self.kill()
        cause = str(death)
        if self.timer.is_given_up:
            cause = self._board.cause
            self._hangs.note_hang(cause)
        self._failures.note_failure(cause)
        self.seeds = new_seeds(self.seeds)
        self._start()
        return cause

    def kill(self) -> None:
        self.process.kill()
        self.process.close()
        self.timer.end()

    def _start(self) -> None:
        self._board = CallBoard()
        self._board.enter(Call.BUILD)
        self._is_awaited = True
        self.process = Subprocess(
            _serve,
            self.code,
            self._board.descriptor,
            self.first_env,
            self.seeds,
            pass_fds=[self._board.descriptor],
            grace=SECONDS_TO_CLOSE,
            stdin=None,
        )
        escalation = [(seconds, partial(self.process.send_signal, number)) for seconds, number in _SIGNALS]
        self.timer = CallTimer(self._board, self.name, self.limits, escalation)


def _serve(parent: Parent, code: CodeBundle, board_descriptor: int, first_env: int, seeds: list[int]) -> None:
    """Run a worker. Between its simulators' calls the board shows a step, so it is timed whenever it is awaited."""
    logging.basicConfig(format="environment worker: %(message)s")
    board = own_board(board_descriptor)
    faulthandler.register(PREEMPT, chain=True)  # It needs no interpreter lock, prints where it hung, and ends it.
    signal.signal(INTERRUPT, interrupt_handler(board, lambda: signal.raise_signal(PREEMPT)))
    make = code.load()
    with closing(make(first_env, seeds)) as envs:
        board.enter(Call.STEP)
        parent.send((envs.spaces, envs.observations))
        for request in parent:
            if isinstance(request, _Restart):
                envs.restart(request.seeds)
                answer = envs.spaces, envs.observations
            else:
                for env_id in request.cuts:
                    envs.cut(env_id)
                answer = envs.step(request.actions)
            board.enter(Call.STEP)
            parent.send(answer)
