"""What to make of an environment's failures: their cause in words, and when to give up."""

import re
import traceback
from pathlib import Path

from apex.envs.watchdog import Hung
from apex.errors import ApexError, UsageError

ONE_PER_PROCESS = "set actor.envs to 1, or give each a process of its own by setting env.workers to actor.envs"

_APEX = Path(__file__).parents[1]
_OLD_RESET = re.compile(r"(reset|<lambda>)\(\) got an unexpected keyword argument '(seed|options)'")
_LIMITS = {100: 5, 10_000: 50}
"""Failures count as in a row unless an episode ends between them, or so many steps. Then, how many are too many."""
_MOST_EARLY_HANGS = 3
_STEPS_TO_HAVE_WORKED = 100


class FailureCount:
    """A simulator that crashes now and then is built again. One that never gets anywhere is an error."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._first_cause = ""
        self.note_episode()

    def note_episode(self) -> None:
        self.steps = 0
        """Since the last failure or episode."""
        self._counts = dict.fromkeys(_LIMITS, 0)

    def note_failure(self, cause: str) -> None:
        self._counts = {steps: 1 + count * (self.steps < steps) for steps, count in self._counts.items()}
        self.steps = 0
        if min(self._counts.values()) == 1:
            self._first_cause = cause
        for steps, count in self._counts.items():
            if count == _LIMITS[steps]:
                first = "" if cause == self._first_cause else f". Before that: {self._first_cause}"
                raise ApexError(f"{self._name} failed {count} times in a row: {cause}{first}")


class HangCount:
    """Gives up on environments that have done little but hang. Each hang costs minutes, so it does that early."""

    def __init__(self, name: str, *, envs: int) -> None:
        self._name = name
        self._envs = envs
        self._hangs = self._steps = 0
        self._has_worked = False

    def note_step(self, *, ends_episode: bool) -> None:
        self._steps += 1
        self._has_worked = self._has_worked or ends_episode or self._steps >= _STEPS_TO_HAVE_WORKED

    def note_hang(self, cause: str) -> None:
        self._hangs, self._steps = self._hangs + 1, 0
        if self._has_worked or self._hangs < _MOST_EARLY_HANGS:
            return
        remedy = "If it is only slow, set env.step_timeout higher"
        if self._envs > 1:
            remedy += f". If its environments cannot share a process, {ONE_PER_PROCESS}"
        raise UsageError(f"{self._name} hung {self._hangs} times before it ended an episode: {cause}. {remedy}")


def cause_of(error: BaseException) -> str:
    """With the place, if it is in the environment's own code."""
    frames = list(traceback.extract_tb(error.__traceback__))
    cause = f"{type(error).__name__}: {error}"
    if isinstance(error, Hung):  # It was raised by a handler of ours, on top of the code that hung.
        cause, frames = str(error), [frame for frame in frames if not _is_ours(frame)]
    if not frames or _is_ours(frames[-1]):
        return cause
    return f"{cause} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"


def _is_ours(frame: traceback.FrameSummary) -> bool:
    return Path(frame.filename).is_relative_to(_APEX)


def refuse_if_lasting(name: str, error: BaseException) -> None:
    """Raises for the failures that building the environment again cannot mend."""
    if isinstance(error, UsageError):
        raise error
    if isinstance(error, EOFError) and "reading a line" in str(error):
        raise UsageError(
            f"{name} reads standard input, which has ended. The actors that apex starts have none: "
            "use --serial, or run `apex actor` in a terminal"
        ) from error
    if isinstance(error, TypeError) and _OLD_RESET.search(str(error)):
        raise old_api(name) from error


def one_simulator(name: str, evidence: str) -> UsageError:
    return UsageError(
        f"the environments of {name} share one simulator, so their episodes would run into each other: {evidence}. "
        f"Make a new simulator each time that one is built. If a process can have only one, {ONE_PER_PROCESS}"
    )


def old_api(name: str) -> UsageError:
    return UsageError(
        f"{name} has the old Gym API. In Gymnasium, reset(*, seed=None, options=None) returns (observation, info), "
        "and step(action) returns (observation, reward, terminated, truncated, info)"
    )
