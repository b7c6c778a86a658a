"""Tells a call of a simulator that hangs from one that is slow.

The process that steps the simulator only writes a number into shared memory at each call. Another process reads it
and keeps the time. That costs a cheap simulator next to nothing, and works while a call holds the interpreter lock.
"""

import logging
import math
import mmap
import os
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

log = logging.getLogger(__name__)

SECONDS_TO_STEP = 90.0
"""The least that a step may take, without `env.step_timeout`."""
SECONDS_TO_START = 300.0
"""The same for a build, a reset and the very first step, any of which may load or compile something."""
SECONDS_TO_MENTION = 10.0
"""A wait of this length is logged, unless it is usual for this simulator."""

_EXTRA_SECONDS_TO_BUILD = 120.0
_SECONDS_TO_SHOW = 2.0
_TIMES_THE_LONGEST = 10
_MOST_DOUBLINGS = 2

_KINDS = 8
_TEXT_BYTES = 256
_SIZE = 3 * _TEXT_BYTES


class Call(IntEnum):
    NONE = 0
    STEP = 1
    FIRST_STEP = 2
    RESET = 3
    FIRST_RESET = 4
    BUILD = 5
    RENDER = 6
    CLOSE = 7

    @property
    def noun(self) -> str:
        return self.name.lower().removeprefix("first_")


class Hung(BaseException):
    """Raised inside a call that is overdue. It is not an `Exception`, which the simulator might catch."""


class _Number:
    """One number of a `CallBoard`."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __get__(self, board: "CallBoard", _: object) -> int:
        return board.numbers[self._index]

    def __set__(self, board: "CallBoard", value: int) -> None:
        board.numbers[self._index] = value


class _Text:
    """One line of text of a `CallBoard`. They lie after its numbers."""

    def __init__(self, index: int) -> None:
        self._place = slice((1 + index) * _TEXT_BYTES, (2 + index) * _TEXT_BYTES)

    def __get__(self, board: "CallBoard", _: object) -> str:
        return board.memory[self._place].partition(b"\0")[0].decode(errors="replace")

    def __set__(self, board: "CallBoard", text: str) -> None:
        board.memory[self._place] = text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0")


class CallBoard:
    """Shared memory that shows which call of a simulator a process is in. Its `descriptor` opens it in a child."""

    ticket = _Number(0)
    """Names the present call: it holds its kind, and differs from one call to the next."""
    interrupted = _Number(1)
    """The ticket of the call that is to be given up."""
    excused = _Number(2)
    """The ticket of a call that was found to be waiting for a person."""
    taken_over = _Number(3)
    """Whether another thread has begun to end the process, since the call cannot be interrupted."""
    resets_alone = _Number(4)
    """Whether resets are known to need no person."""
    awaited = _Text(0)
    """What has kept the process waiting for some seconds, for `apex status`. Otherwise it is empty."""
    cause = _Text(1)
    """Why a call was last given up."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            with tempfile.TemporaryFile() as file:
                file.truncate(_SIZE)
                descriptor = os.dup(file.fileno())
        os.set_inheritable(descriptor, False)
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.memory = mmap.mmap(descriptor, _SIZE)
        self.numbers = memoryview(self.memory).cast("q")
        self._count = self.ticket - self.ticket % _KINDS

    def enter(self, call: Call) -> None:
        """Say that `call` begins, and that the one before it has ended."""
        self._count = count = self._count + _KINDS
        self.numbers[0] = count + call  # This is `ticket`, without the cost of its descriptor.

    @contextmanager
    def during(self, call: Call) -> Iterator[None]:
        outer = Call(self.ticket % _KINDS)
        self.enter(call)
        try:
            yield
        finally:
            self.enter(outer)


_own_boards: list[CallBoard] = []
os.register_at_fork(after_in_child=_own_boards.clear)


def own_board(descriptor: int | None = None) -> CallBoard:
    """The board of this process. A worker first calls this with the `descriptor` of the one that it was given."""
    if not _own_boards:
        _own_boards.append(CallBoard(descriptor))
    return _own_boards[0]


class Limits:
    """How long each kind of call may take: `step_timeout` if there is one, and otherwise what experience suggests."""

    def __init__(self, step_timeout: float | None) -> None:
        self._step_timeout = step_timeout
        self._longest: dict[str, float] = {}
        self._hangs = 0

    def longest(self, call: Call) -> float:
        return self._longest.get(call.noun, 0)

    def seconds(self, call: Call, *, resets_alone: bool) -> float:
        if self._step_timeout:
            is_play = call in (Call.STEP, Call.FIRST_STEP, Call.RESET)
            return self._step_timeout + (0 if is_play else _EXTRA_SECONDS_TO_BUILD)
        if call.noun == "reset" and not resets_alone:
            return math.inf
        least = SECONDS_TO_STEP if call is Call.STEP else SECONDS_TO_START
        # What was taken for a hang may have been a rare slow call, so the next one gets longer.
        least *= 2.0 ** min(self._hangs, _MOST_DOUBLINGS)
        return max(least, _TIMES_THE_LONGEST * self.longest(call))

    def note_return(self, call: Call, seconds: float) -> None:
        self._longest[call.noun] = max(self.longest(call), seconds)

    def note_hang(self) -> None:
        self._hangs += 1


class CallTimer:
    """Times the calls on a board by looking at it several times a second, and logs those that take unusually long."""

    ticket: int
    is_given_up: bool
    _was_excused: bool
    _waited: float
    _limit: float
    _deadline: float
    _mention_at: float

    def __init__(self, board: CallBoard, name: str, limits: Limits) -> None:
        self._board = board
        self._name = name
        self._limits = limits
        self._looked_at = time.monotonic()
        self._begin(0)

    @property
    def call(self) -> Call:
        return Call(self.ticket % _KINDS)

    @property
    def awaited(self) -> str:
        return self._words if self._waited >= _SECONDS_TO_SHOW else ""

    @property
    def overdue(self) -> float:
        """The seconds since the call was given up, or a negative number."""
        return self._waited - self._deadline

    def look(self) -> bool:
        """Returns True at the moment when the call is given up. The board then says so."""
        # A job may be suspended and a laptop may sleep, so a long gap between two looks counts as a short one.
        elapsed = min(1.0, time.monotonic() - self._looked_at)
        self._looked_at = time.monotonic()
        if (ticket := self._board.ticket) != self.ticket:
            self.end()
            self._begin(ticket)
            return False
        if self.call is Call.NONE:
            return False
        self._waited += elapsed
        if self._board.excused == ticket:
            self._board.excused = 0
            self.is_given_up, self._was_excused = False, True
            self._deadline = self._waited + self._limit
        if self._waited >= self._mention_at and self.overdue < 0:
            self._mention()
        if self.is_given_up or self.overdue < 0:
            return False
        self.is_given_up, self._deadline = True, self._waited
        self._board.cause = f"it hung for more than {round(self._limit, 1):g} s in a {self.call.noun}"
        self._board.interrupted = ticket
        return True

    def end(self) -> None:
        """Learn from the call that was being timed, which is over."""
        if self.is_given_up:
            self._limits.note_hang()
        elif not self._was_excused:
            self._limits.note_return(self.call, self._waited)

    @property
    def _words(self) -> str:
        return f"a {self.call.noun} of {self._name}"

    def _begin(self, ticket: int) -> None:
        self.ticket = ticket
        self.is_given_up = self._was_excused = False
        self._waited = 0.0
        self._limit = self._deadline = self._limits.seconds(self.call, resets_alone=bool(self._board.resets_alone))
        self._mention_at = max(SECONDS_TO_MENTION, 2 * self._limits.longest(self.call))

    def _mention(self) -> None:
        if self._was_excused:
            outlook = "It waits for input or at a breakpoint"
        elif self._limit == math.inf:
            outlook = "It may be waiting for a person, so it is given all the time, unless you set env.step_timeout"
        else:
            outlook = f"After {round(self._limit, 1):g} s it counts as hung, which env.step_timeout can change"
        log.warning("waiting for %s, for %.0f s so far. %s", self._words, self._waited, outlook)
        self._mention_at *= 4
