"""One worker process, which steps a share of an actor's environments. If it hangs or dies, it is replaced."""

import faulthandler
import logging
import signal
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from apex.core.arrays import Array
from apex.core.process import Child, Parent, ProcessDiedError
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import TimeStep
from apex.envs.failing import FailureCount, HangCount, new_seeds
from apex.envs.isolation import SECONDS_TO_CLOSE, CodeBundle
from apex.envs.steering import Steering
from apex.envs.watchdog import INTERRUPT, PREEMPT, Call, CallBoard, CallTimer, Limits, interrupt_handler, own_board
from apex.run.steering import Command

log = logging.getLogger(__name__)

_SIGNALS = (0, INTERRUPT), (1, PREEMPT), (2, signal.SIGKILL)
"""What a hung worker is sent, by the seconds that it is overdue. It may answer the first that it waits for a person."""


class State(Enum):
    STARTING = auto()
    """It builds or resets its environments, and then sends its spaces and its first observations."""
    READY = auto()
    STEPPING = auto()


class _Step(NamedTuple):
    """Asks a worker for a `TimeStep`."""

    actions: Array
    cuts: list[int]


class _Restart(NamedTuple):
    """Asks a worker to reset its environments."""

    seeds: list[int] | None


class _Steer(NamedTuple):
    """Tells a worker of new commands for its environments. It has no answer."""

    commands: list[Command]


@dataclass(eq=False)
class Worker:
    """One share of the environments, and the process that has them now. Its steps have ids from 0."""

    name: str
    code: CodeBundle
    """Holds a function that the process calls with `first_env`, `seeds` and `steering`, to build the environments."""
    first_env: int
    seeds: list[int]
    limits: Limits
    start_process: Callable[..., Child]
    steering: Steering
    is_optional: bool = False
    """Whether the actor can do without it. That ends once it has started."""

    def __post_init__(self) -> None:
        self.process: Child
        self.spaces: EnvironmentSpec
        self.observations: Array
        self.cuts: list[int] = []
        """The environments whose episodes the next step ends."""
        self.sent_at = 0.0
        self._failures = FailureCount(self.name)
        self._hangs = HangCount(self.name, envs=len(self.seeds))
        self._start()

    def step(self, actions: Array) -> None:
        self._pass_commands_on()
        self.process.send(_Step(actions, self.cuts))
        self.state = State.STEPPING
        self.sent_at = time.monotonic()
        self.cuts = []
        self._actions = actions

    def restart(self, seeds: list[int] | None) -> None:
        self._pass_commands_on()
        self.process.send(_Restart(seeds))
        self.state = State.STARTING
        self.cuts = []

    def recv(self) -> TimeStep | None:
        """Take its answer, which is a step unless it was starting. If it is lost, its episodes are lost too."""
        try:
            answer = self.process.recv()
        except ProcessDiedError as death:
            if self.is_optional:
                raise
            return self._replace(death)
        was_starting = self.state is State.STARTING
        self.state = State.READY
        if was_starting:
            self.spaces, self.observations = answer
            self.is_optional = False
            return None
        step: TimeStep = answer
        self.observations = step.observations
        self._hangs.note_step(ends_episode=bool(step.episodes))
        self._failures.steps += 1
        if step.episodes:
            self._failures.note_episode()
        return step

    def kill(self) -> None:
        self.process.kill()
        self.process.close()
        self.timer.end()

    def _pass_commands_on(self) -> None:
        if new := self.steering.commands[self._steered :]:
            self.process.send(_Steer(new))
            self._steered += len(new)

    def _replace(self, death: ProcessDiedError) -> TimeStep | None:
        """Start a new process with new seeds, and return the step that broke off, if any. Raises after many losses."""
        was_stepping = self.state is State.STEPPING
        self.kill()
        cause = self.timer.cause or str(death)
        if self.timer.is_given_up:
            self._hangs.note_hang(cause)
        self._failures.note_failure(cause)
        self.seeds = new_seeds(self.seeds)
        self._start()
        if not was_stepping:
            log.warning("a worker did not get its environments ready, so it is replaced: %s", cause)
            return None
        rows = len(self._actions)
        step = TimeStep.of(np.arange(rows), self._actions, np.zeros(rows), self.observations)
        step.drop(slice(None))
        step.failures = dict.fromkeys(range(0, rows, self.spaces.agents), cause)
        return step

    def _start(self) -> None:
        self._board = CallBoard()
        self._board.enter(Call.BUILD)
        self.state = State.STARTING
        self._steered = len(self.steering.commands)
        self.process = self.start_process(
            _serve,
            self.code,
            self.first_env,
            self.seeds,
            self.steering,
            pass_fds=[self._board.descriptor],
            grace=SECONDS_TO_CLOSE,
        )
        escalation = [(seconds, partial(self.process.send_signal, number)) for seconds, number in _SIGNALS]
        self.timer = CallTimer(self._board, self.name, self.limits, escalation)


def _serve(parent: Parent, code: CodeBundle, first_env: int, seeds: list[int], steering: Steering) -> None:
    """Run a worker. Between its simulators' calls the board shows a step, so it is timed whenever it is awaited."""
    logging.basicConfig(format="environment worker: %(message)s")
    board = own_board(*parent.descriptors)
    faulthandler.register(PREEMPT, chain=True)  # It needs no interpreter lock, prints where it hung, and ends it.
    signal.signal(INTERRUPT, interrupt_handler(board, lambda: signal.raise_signal(PREEMPT)))
    make = code.load()
    with closing(make(first_env, seeds, steering)) as envs:
        board.enter(Call.STEP)
        parent.send((envs.spaces, envs.observations))
        for request in parent:
            answer: Any
            if isinstance(request, _Steer):
                steering.commands.extend(request.commands)
                continue
            if isinstance(request, _Restart):
                envs.restart(request.seeds)
                answer = envs.spaces, envs.observations
            else:
                for env_id in request.cuts:
                    envs.cut(env_id)
                answer = envs.step(request.actions)
            board.enter(Call.STEP)
            parent.send(answer)
