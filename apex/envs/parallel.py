"""Slow environments in worker processes. Each steps at its own pace, and the actor answers those that are ready."""

import logging
import math
import select
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from apex.config.sections import EnvSettings
from apex.core.arrays import Array
from apex.core.forking import ForkServer
from apex.core.host import family_of, private_memory
from apex.core.process import Child, Subprocess
from apex.core.steps import TimeStep, join_rows
from apex.envs.isolation import SECONDS_TO_CLOSE, CodeBundle, boundary
from apex.envs.steering import Steering
from apex.envs.vector import LockstepEnvs, VectorEnv
from apex.envs.watchdog import Limits, own_board
from apex.envs.worker import State, Worker
from apex.errors import ApexError

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 0.2
_MOST_FAILED_STARTS = 3
_LINGER = 0.03
"""After one answer, the pool waits for this share of a mean step, so that one forward pass serves several."""
_STEPS_IN_MEAN = 200


class WorkerPool(VectorEnv):
    """Divides the environments between `env.workers` processes, none of which waits for another."""

    def __init__(
        self,
        settings: EnvSettings,
        code: CodeBundle,
        *,
        seeds: list[int],
        first_env: int = 0,
        room: int | None = None,
        steering: Steering | None = None,
    ) -> None:
        """`code` holds a function that each worker calls with the index of its first environment, their seeds, and
        a copy of `steering`.

        With `room`, only the first worker must start. The others join while it plays, as far as they fit into so many
        bytes, and as far as the simulator allows. At most as many start at once as are running.
        """
        count = min(settings.workers or 1, len(seeds))
        borders = [len(seeds) * number // count for number in range(count + 1)]
        self._name = settings.id
        self._forks = ForkServer("apex.envs.make")
        start: Callable[..., Child] = partial(Subprocess, stdin=None)
        if count > 1:
            start = self._forks.start
        limits = Limits(settings.step_timeout)
        self._unstarted = deque(
            partial(
                Worker, settings.id, code, first_env + first, seeds[first:last], limits, start, steering or Steering()
            )
            for first, last in pairwise(borders)
        )
        self._workers: list[Worker] = []
        self._ids: dict[Worker, Array] = {}
        """Of the workers that have started. They get their ids in that order."""
        self._owners: list[Worker] = []
        """The worker of each id."""
        self._steps: list[TimeStep] = []
        self._failed_starts: list[str] = []
        self._looked_at = time.monotonic()
        self._mean_seconds = 0.0
        self._is_growing = False
        try:
            for _ in range(count if room is None else 1):
                self._workers.append(self._unstarted.popleft()())
            self.number_in_order()
            self.spaces = self._workers[0].spaces
            if room is not None:
                self._fit_into(room)
                self._is_growing = True
                self._grow()
        except BaseException:
            self.close()
            raise

    @property
    def is_stepping(self) -> bool:
        return bool(self._steps) or self._has(State.STEPPING)

    def ready(self) -> tuple[Array, Array]:
        workers = [worker for worker in self._ids if worker.state is State.READY]
        if not workers:
            return np.zeros(0, int), self._owners[0].observations[:0]
        env_ids = np.concatenate([self._ids[worker] for worker in workers])
        return env_ids, join_rows([worker.observations for worker in workers])

    def send(self, env_ids: Array, actions: Array) -> None:
        row = 0
        while row < len(env_ids):
            worker = self._owners[env_ids[row]]
            rows = len(worker.observations)
            worker.step(actions[row : row + rows])
            row += rows

    def recv(self, timeout: float | None = None) -> TimeStep | None:
        """Wait for a step, or for a worker to become ready. If some are ready already, wait for `timeout` at most."""
        has_ready = self._has(State.READY)
        deadline = time.monotonic() + timeout if has_ready and timeout is not None else math.inf

        def has_news() -> bool:
            return bool(self._steps) or (not self.is_stepping if has_ready else self._has(State.READY))

        with boundary.in_user_code():
            self._wait_until(has_news, deadline)
            if self._steps and self._has(State.STEPPING):
                time.sleep(_LINGER * self._mean_seconds)
            self._take_answers(0)
        return self.take_steps()

    def take_steps(self) -> TimeStep | None:
        """Return the steps that have arrived, in the order of their ids."""
        steps = sorted(self._steps, key=lambda step: step.env_ids[0])
        self._steps = []
        return TimeStep.concatenate(steps) if steps else None

    def cut(self, env_id: int) -> None:
        worker = self._owners[env_id]
        worker.cuts.append(env_id - int(self._ids[worker][0]))

    def restart(self, seeds: list[int] | None = None) -> None:
        self.settle()
        first = 0
        for worker in self._ids:
            last = first + len(worker.seeds)
            worker.restart(seeds[first:last] if seeds else None)
            first = last
        self.settle()

    def settle(self) -> None:
        """Wait until every worker is ready."""
        with boundary.in_user_code():
            self._wait_until(lambda: all(worker.state is State.READY for worker in self._workers))

    def number_in_order(self) -> None:
        """Wait for all workers to start, and give the ids out anew, in the order of the seeds. Only before any step."""
        self.settle()
        self._ids = {}
        self._owners = []
        for worker in self._workers:
            self._number(worker)

    def close(self) -> None:
        deadline = time.monotonic() + SECONDS_TO_CLOSE + 1
        for worker in self._workers:
            worker.process.stop()
        for worker in self._workers:
            if worker.process.wait(deadline - time.monotonic()) is None:
                log.warning("an environment's process did not end within %g s of close(): killing it", SECONDS_TO_CLOSE)
            worker.kill()
        self._workers = []
        self._forks.close()

    def _has(self, state: State) -> bool:
        return any(worker.state is state for worker in self._workers)

    def _wait_until(self, is_over: Callable[[], bool], deadline: float = math.inf) -> None:
        while not is_over() and (left := deadline - time.monotonic()) > 0:
            self._take_answers(min(left, _SECONDS_BETWEEN_LOOKS))
        if own_board().awaited:
            own_board().awaited = ""

    def _take_answers(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for an answer, take all that have come, and time the calls of the others."""
        awaited = {worker.process.fileno(): worker for worker in self._workers if worker.state is not State.READY}
        poll = select.poll()
        for descriptor in awaited:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(1000 * timeout):
            self._take_answer(awaited.pop(descriptor))
        if time.monotonic() - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return
        self._looked_at = time.monotonic()
        for worker in awaited.values():
            worker.timer.look()
            # A simulator that the worker has forked may hold its channel open, so a long silence may be a death.
            if worker.timer.awaited and worker.process.poll():
                self._take_answer(worker)
        own_board().awaited = next((worker.timer.awaited for worker in awaited.values() if worker.timer.awaited), "")

    def _take_answer(self, worker: Worker) -> None:
        try:
            step = worker.recv()
        except ApexError as error:
            if not worker.is_optional:
                raise
            worker.kill()
            self._workers.remove(worker)
            self._failed_starts.append(worker.timer.cause or str(error))
            self._grow()
            return
        if step:
            self._mean_seconds += (time.monotonic() - worker.sent_at - self._mean_seconds) / _STEPS_IN_MEAN
            self._steps.append(step.shifted(int(self._ids[worker][0])))
        elif worker.state is State.READY and worker not in self._ids:
            self._number(worker)
            self._grow()

    def _number(self, worker: Worker) -> None:
        rows = len(worker.observations)
        self._ids[worker] = np.arange(rows) + len(self._owners)
        self._owners += [worker] * rows

    def _fit_into(self, room: int) -> None:
        """Give up the workers for which there is no room, if each takes as much as the first."""
        each = private_memory(family_of(self._workers[0].process.pid))
        fitting = max(1, room // max(1, each))
        if fitting <= len(self._unstarted):
            log.info("each process of %s takes %d MB, so memory holds only %d", self._name, each // 10**6, fitting)
        while len(self._unstarted) >= fitting:
            self._unstarted.pop()

    def _grow(self) -> None:
        """Start further workers, or say how many there are once that is over."""
        if not self._is_growing:
            return
        running = len(self._ids)
        while self._unstarted and len(self._workers) < 2 * running and len(self._failed_starts) < _MOST_FAILED_STARTS:
            try:
                self._workers.append(self._unstarted.popleft()(is_optional=True))
            except (OSError, ApexError) as error:  # The system allows no more processes or files.
                self._failed_starts.append(str(error))
        if len(self._workers) == running:
            self._is_growing = False
            if self._failed_starts:
                cause = self._failed_starts[0]
                log.warning("going on with %d of %s, since no more would start: %s", running, self._name, cause)


class ParallelEnvs(LockstepEnvs):
    """A `WorkerPool` whose workers wait for each other, so that a serial run or an evaluation repeats."""

    def __init__(
        self,
        settings: EnvSettings,
        code: CodeBundle,
        *,
        seeds: list[int],
        first_env: int = 0,
        room: int | None = None,
        steering: Steering | None = None,
    ) -> None:
        """The arguments are the pool's. With `room`, it may have fewer environments than seeds, and takes the first."""
        super().__init__()
        self._pool = WorkerPool(settings, code, seeds=seeds, first_env=first_env, room=room, steering=steering)
        self.spaces = self._pool.spaces
        try:
            self._pool.number_in_order()
            _, self.observations = self._pool.ready()
            if len(self.observations) < len(seeds) * self.spaces.agents:
                self.restart(seeds)
        except BaseException:
            self.close()
            raise

    def _begin_step(self, actions: Array) -> None:
        for env_id in self._cuts:
            self._pool.cut(env_id)
        self._pool.send(self.env_ids, actions)

    def _finish_step(self, actions: Array) -> TimeStep:
        self._pool.settle()
        step = self._pool.take_steps()
        assert step
        step.env_ids = self.env_ids
        if step.failures:  # A worker that was replaced has begun new episodes.
            _, step.observations = self._pool.ready()
        return step

    def restart(self, seeds: list[int] | None = None) -> None:
        self._cuts.clear()
        self._pool.restart(seeds)
        _, self.observations = self._pool.ready()

    def close(self) -> None:
        self._pool.close()
