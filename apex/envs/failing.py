"""Builds an environment again when it raises or hangs, says why in words, and knows when to give up."""

import logging
import re
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from apex.config.sections import EnvSettings
from apex.envs.convert import NotFiniteError
from apex.envs.isolation import Env, close_all
from apex.envs.steering import Steering, obey
from apex.envs.watchdog import FAILURES, Call, Hung, own_board
from apex.errors import ApexError, UsageError
from apex.run.withheld import redact

log = logging.getLogger(__name__)

T = TypeVar("T")
Reset = Callable[[Env, int | None], T]
"""Resets an environment with a seed, checks what it returns, and gives the caller what that needs of it."""

ONE_PER_PROCESS = "set actor.envs to 1, or give each a process of its own by setting env.workers to actor.envs"

_APEX = Path(__file__).parents[1]
_OLD_RESET = re.compile(r"(reset|<lambda>)\(\) got an unexpected keyword argument '(seed|options)'")
_OLD_STEP = ("must return (", "values to unpack (expected 5, got 4)")
_MOST_FAILURES = {100: 5, 10_000: 50}
"""How many failures in a row are too many, by the steps between them that would end the row. An episode ends it too."""
_MOST_EARLY_HANGS = 3
_STEPS_TO_HAVE_WORKED = 100
_QUICK_RESET_SECONDS = 1.0
_QUICK_RESETS = 10
"""After so many in a row, resets are taken to need no person."""


class RestartingEnv:
    """One environment, which is built again with a new seed if it raises, hangs or returns something unusable.

    It enters each call on the board, where that lasts until the next. So the caller enters `Call.NONE` afterwards.
    """

    def __init__(
        self,
        settings: EnvSettings,
        build: Callable[[], Env],
        seed: int,
        hangs: "HangCount",
        *,
        seeds_spaces: bool,
        steering: Steering | None = None,
    ) -> None:
        """The environments of a process share `hangs`. `seeds_spaces` is for one that may sample from its spaces."""
        self.seed = seed
        self._settings = settings
        self._build = build
        self._hangs = hangs
        self._seeds_spaces = seeds_spaces
        self._failures = FailureCount(settings.id)
        self._board = own_board()
        self._step_call = Call.FIRST_STEP
        self._quick_resets = 0
        self._steering = steering or Steering()
        self._obeyed = 0
        self.env = self._first_build()

    def start(self, reset: Reset[T], *, seeded: bool) -> T:
        """Begin an episode, on a new environment if this one fails to."""
        try:
            return self.reset(reset, Call.FIRST_RESET, self.seed if seeded else None)
        except FAILURES as error:
            cause = self.explain(error)
            log.warning("a reset of %s failed, so it is built again: %s", self._settings.id, cause)
            return self.rebuild(reset, cause)

    def reset(self, reset: Reset[T], call: Call = Call.RESET, seed: int | None = None) -> T:
        """Begin an episode, or raise."""
        if seed is not None and self._seeds_spaces:
            for offset, name in enumerate(("observation_space", "action_space"), 1):
                getattr(self.env.unwrapped, name, getattr(self.env, name)).seed(seed + offset)
        limit = self._settings.seed_limit
        if seed is not None and limit is not None:
            seed = seed % limit if limit else None
        # An environment that needs a person, such as a robot, has a process to itself.
        self._board.resets_alone = self._hangs.envs > 1 or self._quick_resets >= _QUICK_RESETS
        self._board.enter(call)
        if call is Call.FIRST_RESET:
            self._steering.check(self.env)
        self._obey()
        began = time.monotonic()
        first = reset(self.env, seed)
        was_quick = time.monotonic() - began < _QUICK_RESET_SECONDS
        self._quick_resets = self._quick_resets + 1 if was_quick else 0
        return first

    def begin_step(self) -> None:
        self._board.enter(self._step_call)
        self._obey()

    def end_step(self, *, ends_episode: bool) -> None:
        self._step_call = Call.STEP
        self._failures.steps += 1
        if ends_episode:
            self._failures.note_episode()

    def explain(self, error: BaseException) -> str:
        """Return the cause of a failure. Raises if building the environment again cannot mend it."""
        name = self._settings.id
        refuse_if_lasting(name, error)
        hang = _hang_in(error)
        cause = redact(cause_of(hang or error), self._settings.kwargs, self._settings.wrappers)
        if hang:
            self._hangs.note_hang(cause)
            self._quick_resets = 0
        if self._step_call is Call.FIRST_STEP and any(words in cause for words in _OLD_STEP):
            raise _old_api(name) from error
        return cause

    def rebuild(self, reset: Reset[T], cause: str) -> T:
        """Replace the environment until one begins an episode. Raises after too many failures."""
        is_built = True
        while True:
            self._failures.note_failure(cause)
            self._board.enter(Call.BUILD)
            if is_built:
                close_all([self.env])
            is_built = False
            (self.seed,) = new_seeds([self.seed])
            try:
                self.env = self._build()
                self._obeyed = 0
                is_built = True
                return self.reset(reset, Call.FIRST_RESET, self.seed)
            except FAILURES as error:
                cause = self.explain(error)
                if is_built and self._settings.seed_limit is None and not isinstance(error, NotFiniteError):
                    cause += "; if its seed is the cause, set env.seed_limit"

    def _obey(self) -> None:
        """Carry out the commands that are new to this environment."""
        while self._obeyed < len(self._steering.commands):
            obey(self.env, self._steering.commands[self._obeyed])
            self._obeyed += 1

    def _first_build(self) -> Env:
        """Build it for the first time. A build that raises is an error, and one that hangs is tried again."""
        while True:
            try:
                self._board.enter(Call.BUILD)
                return self._build()
            except FAILURES as error:
                if not _hang_in(error):
                    raise
                log.warning("%s is built again: %s", self._settings.id, self.explain(error))


def new_seeds(seeds: list[int]) -> list[int]:
    """Derive seeds for environments that are built again. With the old ones, they might fail in the same way."""
    drawn: list[int] = np.random.default_rng(seeds).integers(2**31, size=len(seeds)).tolist()
    return drawn


class FailureCount:
    """Gives up on an environment that never gets anywhere. One that only crashes now and then may go on for ever."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._first_cause = ""
        self.note_episode()

    def note_episode(self) -> None:
        self.steps = 0
        """Since the last failure or episode."""
        self._in_a_row = dict.fromkeys(_MOST_FAILURES, 0)

    def note_failure(self, cause: str) -> None:
        self._in_a_row = {steps: count + 1 if self.steps < steps else 1 for steps, count in self._in_a_row.items()}
        self.steps = 0
        if min(self._in_a_row.values()) == 1:
            self._first_cause = cause
        for steps, count in self._in_a_row.items():
            if count == _MOST_FAILURES[steps]:
                first = "" if cause == self._first_cause else f". Before that: {self._first_cause}"
                raise ApexError(f"{self._name} failed {count} times in a row: {cause}{first}")


class HangCount:
    """Gives up on a process's `envs` if they have done little but hang. It does so early, as each costs minutes."""

    def __init__(self, name: str, *, envs: int) -> None:
        self.envs = envs
        self._name = name
        self._hangs = 0
        self._steps = 0
        self._has_worked = False

    def note_step(self, *, ends_episode: bool) -> None:
        self._steps += 1
        if ends_episode or self._steps >= _STEPS_TO_HAVE_WORKED:
            self._has_worked = True

    def note_hang(self, cause: str) -> None:
        self._hangs += 1
        self._steps = 0
        if self._has_worked or self._hangs < _MOST_EARLY_HANGS:
            return
        remedy = "If it is only slow, set env.step_timeout higher"
        if self.envs > 1:
            remedy += f". If its environments cannot share a process, {ONE_PER_PROCESS}"
        raise UsageError(f"{self._name} hung {self._hangs} times before it ended an episode: {cause}. {remedy}")


def cause_of(error: BaseException) -> str:
    """Describe an error, with its place if that is in the environment's own code."""
    frames = list(traceback.extract_tb(error.__traceback__))
    cause = f"{type(error).__name__}: {error}"
    if isinstance(error, Hung):  # It was raised by a handler of ours, on top of the code that hung.
        cause, frames = str(error), [frame for frame in frames if not _is_ours(frame)]
    if not frames or _is_ours(frames[-1]):
        return cause
    return f"{cause} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"


def _hang_in(error: BaseException) -> Hung | None:
    """Find the hang behind an error. A builder wraps whatever is raised in it in an error of its own."""
    return next((each for each in (error, error.__cause__) if isinstance(each, Hung)), None)


def _is_ours(frame: traceback.FrameSummary) -> bool:
    return Path(frame.filename).is_relative_to(_APEX)


def refuse_if_lasting(name: str, error: BaseException) -> None:
    """Raise for the failures that building the environment again cannot mend."""
    if isinstance(error, UsageError):
        raise error
    if isinstance(error, EOFError) and "reading a line" in str(error):
        raise UsageError(
            f"{name} reads standard input, which has ended. The actors that apex starts have none: "
            "use --serial, or run `apex actor` in a terminal"
        ) from error
    if isinstance(error, TypeError) and _OLD_RESET.search(str(error)):
        raise _old_api(name) from error


def one_simulator(name: str, evidence: str) -> UsageError:
    return UsageError(
        f"the environments of {name} share one simulator, so their episodes would run into each other: {evidence}. "
        f"Make a new simulator each time that one is built. If a process can have only one, {ONE_PER_PROCESS}"
    )


def _old_api(name: str) -> UsageError:
    return UsageError(
        f"{name} has the old Gym API. In Gymnasium, reset(*, seed=None, options=None) returns (observation, info), "
        "and step(action) returns (observation, reward, terminated, truncated, info)"
    )
