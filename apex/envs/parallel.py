"""Slow environments in worker processes, which step at the same time. A worker that hangs or dies is replaced."""

import faulthandler
import logging
import math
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

from apex.envs.boundary import boundary
from apex.envs.failing import FailureCount
from apex.envs.settings import EnvSettings
from apex.envs.vector import SECONDS_TO_BUILD, SECONDS_TO_CLOSE, Envs
from apex.errors import ApexError
from apex.experience.steps import Outcome
from apex.files import absolute
from apex.host import is_orphaned, start_module
from apex.replay.fields import Array

log = logging.getLogger(__name__)

_SECONDS_TO_EXIT = 1.0


class _LostError(ApexError):
    """A worker has died or hung."""


class _Worker:
    """The pipe is private to these two processes, which is why they may pickle."""

    def __init__(self, make: Callable[[list[int]], Envs], seeds: list[int], timeout: float) -> None:
        self.make, self.seeds = make, seeds
        self._pipe, theirs = Pipe()
        with theirs:
            # In a session of its own, Ctrl-C misses it, and its simulators can be ended with it.
            self._process = start_module(
                __name__, theirs.fileno(), pass_fds=[theirs.fileno()], cwd=absolute(), start_new_session=True
            )
        self.send(sys.path)
        self.send(cloudpickle.dumps(partial(make, seeds)))
        self.send(timeout)

    def send(self, message: object) -> None:
        self._sent_at = time.monotonic()
        with suppress(OSError):  # `receive` will tell.
            self._pipe.send(message)

    def receive(self, seconds_per_env: float) -> Any:
        hung = f"it hung for more than {seconds_per_env:g} s"
        with suppress(EOFError, OSError):
            while not self._pipe.poll(0.1) and self._process.poll() is None:
                if time.monotonic() - self._sent_at > seconds_per_env * len(self.seeds) + _SECONDS_TO_EXIT:
                    raise _LostError(hung)
            if self._pipe.poll():
                if isinstance(answer := self._pipe.recv(), ApexError):
                    raise answer
                return answer
        is_overdue = self._process.wait() == 1 and time.monotonic() - self._sent_at > seconds_per_env
        raise _LostError(hung if is_overdue else f"its process died with status {self._process.wait()}")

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


class ParallelEnvs:
    def __init__(
        self, settings: EnvSettings, make: Callable[[int, list[int]], Envs], *, seeds: list[int], first_env: int = 0
    ) -> None:
        """`make` runs in each worker, with the index of its first environment, and their seeds."""
        count = min(settings.workers or 1, len(seeds))
        self._timeout = settings.step_timeout or math.inf
        self._shares = [slice(*ends) for ends in pairwise(len(seeds) * part // count for part in range(count + 1))]
        self._losses = [FailureCount(settings.id) for _ in range(count)]
        self._cuts: set[int] = set()
        self._workers = [_Worker(partial(make, first_env + at.start), seeds[at], self._timeout) for at in self._shares]
        try:
            with boundary.crossed():
                spaces, observations = zip(*map(self._started, range(count)), strict=True)
        except BaseException:
            self.close()
            raise
        self.spaces = spaces[0]
        self.observations: Array = self._joined(observations)

    def step(self, actions: Array) -> Outcome:
        agents = self.spaces.agents
        for worker, share in zip(self._workers, self._shares, strict=True):
            cuts = [env - share.start for env in self._cuts if share.start <= env < share.stop]
            worker.send((actions[share.start * agents : share.stop * agents], cuts))
        self._cuts.clear()
        with boundary.crossed():
            parts = [self._outcome(number) for number in range(len(self._workers))]
        self.observations = self._joined([part.observations for part in parts])
        outcome = Outcome(self.observations, np.concatenate([part.rewards for part in parts]), {}, [])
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

    def _outcome(self, number: int) -> Outcome:
        try:
            outcome: Outcome = self._workers[number].receive(self._timeout)
        except _LostError as loss:
            self._replace(number, loss)
            _, observations = self._started(number)
            failures = dict.fromkeys(range(len(observations)), str(loss))
            return Outcome(observations, np.zeros(len(observations)), {}, [], failures)
        self._losses[number].steps += 1
        if outcome.episodes:
            self._losses[number].note_episode()
        return outcome

    def _started(self, number: int) -> Any:
        """A worker's spaces and first observations."""
        while True:
            try:
                return self._workers[number].receive(SECONDS_TO_BUILD + self._timeout)
            except _LostError as loss:
                self._replace(number, loss)

    def _replace(self, number: int, loss: _LostError) -> None:
        (old := self._workers[number]).end()
        self._losses[number].note_failure(str(loss))
        seeds = np.random.default_rng(old.seeds).integers(2**31, size=len(old.seeds)).tolist()
        self._workers[number] = _Worker(old.make, seeds, self._timeout)


def _serve(pipe: Connection) -> None:
    sys.path[:], make, timeout = pipe.recv(), pipe.recv(), pipe.recv()

    def start_timer() -> None:
        """It needs no interpreter lock, shows where the environment hung, and exits with 1."""
        faulthandler.dump_traceback_later(min(timeout, 1e9), exit=True)

    try:
        with closing(cloudpickle.loads(make)()) as envs:
            if timeout < math.inf:
                envs.before_each_step = start_timer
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
                faulthandler.cancel_dump_traceback_later()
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
    try:
        _serve(Connection(int(sys.argv.pop())))
    except (EOFError, OSError):  # The actor is gone, and cannot end what the environments have left running.
        os.killpg(0, signal.SIGKILL)
