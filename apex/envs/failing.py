"""What to make of an environment's failures: their cause in words, and when to give up."""

import re
import traceback
from pathlib import Path

from apex.errors import ApexError, UsageError

FAILURES = (Exception, SystemExit)
"""What the user's code may raise."""

_APEX = Path(__file__).parents[1]
_OLD_RESET = re.compile(r"(reset|<lambda>)\(\) got an unexpected keyword argument '(seed|options)'")
_LIMITS = {100: 5, 10_000: 50}
"""Failures count as in a row unless an episode ends between them, or so many steps. Then, how many are too many."""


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


def cause_of(error: BaseException) -> str:
    """With the place, if it is in the environment's own code."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if Path(last.filename).is_relative_to(_APEX) else f" ({Path(last.filename).name}, line {last.lineno})"
    return f"{type(error).__name__}: {error}{place}"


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


def old_api(name: str) -> UsageError:
    return UsageError(
        f"{name} has the old Gym API. In Gymnasium, reset(*, seed=None, options=None) returns (observation, info), "
        "and step(action) returns (observation, reward, terminated, truncated, info)"
    )
