"""Notices a call of a simulator that hangs, and gets the process out of it.

The process that steps the simulator only writes a number to its `CallBoard`, in shared memory, at each call. Another
process reads the board with a `CallTimer`. That costs a cheap simulator next to nothing, and works while a call holds
the interpreter lock. A worker is timed by its parent, and any other process by a small child, the watchdog.

When a call is overdue, the timer escalates until the call ends:

| Step | A worker | A command, such as an actor | The user's own process |
|---|---|---|---|
| `INTERRUPT` | Prints where it hung, and dies | `Hung` is raised in the call | The same |
| A message | | Another thread saves, and starts the command anew | |
| `PREEMPT` | As above, but without the interpreter lock | Frees the lock for that thread | Prints where it hung |
| SIGKILL | Dies | Dies | |
"""

import ctypes
import faulthandler
import itertools
import linecache
import logging
import math
import mmap
import os
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from functools import partial
from types import FrameType
from typing import Self

import psutil

from apex.core.process import Parent, ProcessDiedError, Subprocess

log = logging.getLogger(__name__)

SECONDS_TO_STEP = 90.0
"""The least that a step may take, without `env.step_timeout`."""
SECONDS_TO_START = 300.0
"""The same for a build, a reset and the very first step, any of which may load or compile something."""
SECONDS_TO_MENTION = 10.0
"""A wait of this length is logged, unless it is usual for this simulator."""

# Simulators and schedulers have their own uses for SIGALRM, SIGUSR1 and SIGUSR2.
INTERRUPT = signal.SIGURG
PREEMPT = signal.SIGVTALRM

_EXTRA_SECONDS_TO_BUILD = 120.0
_SECONDS_TO_SHOW = 2.0
_SECONDS_BETWEEN_LOOKS = 0.2
_TIMES_THE_LONGEST = 10
_MOST_DOUBLINGS = 2
_TEXT_LENGTH = 256

_CALLERS = ("apex.envs.gym", "apex.envs.failing", "apex.tools.rollout")
_DEBUGGERS = ("bdb", "pydevd")
_READS_INPUT = re.compile(r"\b(input|getpass)\(|\bstdin\b")

Escalation = Sequence[tuple[float, Callable[[], object]]]
"""What to do about a call that is overdue, each step with the seconds after which it is taken."""


class Hung(BaseException):
    """Raised inside a call that is overdue. It is not an `Exception`, which the simulator might catch."""


FAILURES = (Exception, SystemExit, Hung)
"""What the user's code may raise, or have raised inside it."""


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


_KINDS = len(Call)


class CallBoard(ctypes.Structure):
    """Shared memory that shows which call of a simulator a process is in. Its `descriptor` opens it in a child."""

    _fields_ = (
        ("ticket", ctypes.c_int64),  # Names the present call: a multiple of `_KINDS` that counts up, plus its kind.
        ("interrupted", ctypes.c_int64),  # The ticket of the call that is to be given up.
        ("excused", ctypes.c_int64),  # The ticket of a call that was found to be waiting for a person.
        ("taken_over", ctypes.c_bool),  # Whether another thread has begun to end the process.
        ("resets_alone", ctypes.c_bool),  # Whether resets are known to need no person.
        ("awaited", ctypes.c_wchar * _TEXT_LENGTH),  # What has kept the process waiting, for `apex status`.
        ("cause", ctypes.c_wchar * _TEXT_LENGTH),  # Why a call was last given up.
    )

    def __new__(cls, descriptor: int | None = None) -> Self:
        if descriptor is None:
            with tempfile.TemporaryFile() as file:
                file.truncate(ctypes.sizeof(cls))
                descriptor = os.dup(file.fileno())
        os.set_inheritable(descriptor, False)
        board = cls.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(cls)))
        board.descriptor = descriptor
        weakref.finalize(board, os.close, descriptor)
        return board

    def __init__(self, descriptor: int | None = None) -> None:
        self._counts = itertools.count(self.ticket - self.ticket % _KINDS + _KINDS, _KINDS)

    def enter(self, call: Call) -> None:
        """Say that `call` begins, and that the one before it has ended."""
        self.ticket: int = next(self._counts) + call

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
    """Times the calls on a board, logs those that take unusually long, and escalates against one that is overdue."""

    def __init__(self, board: CallBoard, name: str, limits: Limits, escalation: Escalation = ()) -> None:
        self._board = board
        self._name = name
        self._limits = limits
        self._escalation = escalation
        self._looked_at = time.monotonic()
        self._begin(0)

    def _begin(self, ticket: int) -> None:
        self._ticket = ticket
        self._call = Call(ticket % _KINDS)
        self._limit = self._limits.seconds(self._call, resets_alone=self._board.resets_alone)
        self._waited = 0.0
        self._deadline = self._limit
        self._mention_at = max(SECONDS_TO_MENTION, 2 * self._limits.longest(self._call))
        self._was_excused = False
        self.is_given_up = False

    @property
    def awaited(self) -> str:
        """The present call in words, once it has lasted some seconds. Until then it is empty."""
        if self._waited < _SECONDS_TO_SHOW:
            return ""
        return f"a {self._call.noun} of {self._name}"[:_TEXT_LENGTH]

    @property
    def cause(self) -> str:
        """Why the present call was given up, or empty."""
        return str(self._board.cause) if self.is_given_up else ""

    def look(self) -> bool:
        """Read the board, and act on it. Call this several times a second. Returns True as it gives a call up."""
        now = time.monotonic()
        # A job may be suspended and a laptop may sleep, so a long gap between two looks counts as a short one.
        elapsed = min(1.0, now - self._looked_at)
        self._looked_at = now
        ticket = self._board.ticket
        if ticket != self._ticket:
            self.end()
            self._begin(ticket)
            return False
        if self._call is Call.NONE:
            return False

        self._waited += elapsed
        if self._board.excused == ticket:
            self._excuse()
        if self._waited < self._deadline:
            self._mention_if_due()
            return False
        is_new = not self.is_given_up
        if is_new:
            self._give_up()
        if self._untried and self._waited >= self._deadline + self._untried[0][0]:
            _, step = self._untried.pop(0)
            step()
        return is_new

    def end(self) -> None:
        """Learn from the call that was being timed, which is over."""
        if self.is_given_up:
            self._limits.note_hang()
        elif not self._was_excused:
            self._limits.note_return(self._call, self._waited)

    def _give_up(self) -> None:
        self.is_given_up = True
        self._deadline = self._waited
        self._untried = list(self._escalation)
        self._board.cause = f"it hung for more than {round(self._limit, 1):g} s in a {self._call.noun}"
        self._board.interrupted = self._ticket

    def _excuse(self) -> None:
        """Give the call its whole limit again, since it waits for a person."""
        self._board.excused = 0
        self.is_given_up = False
        self._was_excused = True
        self._deadline = self._waited + self._limit

    def _mention_if_due(self) -> None:
        if self._waited < self._mention_at:
            return
        if self._was_excused:
            outlook = "It waits for input or at a breakpoint"
        elif self._limit == math.inf:
            outlook = "It may be waiting for a person, so it is given all the time, unless you set env.step_timeout"
        else:
            outlook = f"After {round(self._limit, 1):g} s it counts as hung, which env.step_timeout can change"
        log.warning("waiting for a %s of %s, for %.0f s so far. %s", self._call.noun, self._name, self._waited, outlook)
        self._mention_at *= 4


def interrupt_handler(board: CallBoard, give_up: Callable[[], None]) -> Callable[[int, FrameType | None], None]:
    """A handler of `INTERRUPT`. It calls `give_up` inside the overdue call, unless that waits for a person."""

    def handle(_: int, frame: FrameType | None) -> None:
        if board.interrupted != board.ticket:
            return
        board.interrupted = 0
        if _waits_for_a_person(frame):
            board.excused = board.ticket
        else:
            give_up()

    return handle


def _waits_for_a_person(innermost: FrameType | None) -> bool:
    """Whether the simulator's code reads the terminal, or stands in a debugger."""
    for frame, line in traceback.walk_stack(innermost):
        module = frame.f_globals.get("__name__", "")
        if module in _CALLERS:  # A whole program may have been started from a debugger.
            break
        if module.startswith(_DEBUGGERS) or _READS_INPUT.search(linecache.getline(frame.f_code.co_filename, line)):
            return True
    return False


class Watchdog:
    """Starts the watchdog's process when the first simulator needs it, and ends it with the command."""

    def __init__(self) -> None:
        self.role = "apex"
        """What its log lines begin with."""
        self.start_anew: Callable[[str], None] | None = None
        """Saves and ends this process, given the cause, on another thread. Only a command of apex's own has it."""
        self.needs_workers = False
        """Whether this process was started anew after a hang, so that its environments must step in workers."""
        self._is_on_duty = False
        self._watched: tuple[str, float | None] | None = None
        self._cleanup = ExitStack()

    @contextmanager
    def on_duty(self) -> Iterator[None]:
        """Let `watch` take effect for the length of a command, which may lie within another."""
        was_on_duty = self._is_on_duty
        self._is_on_duty = True
        try:
            yield
        finally:
            self._is_on_duty = was_on_duty
            if not was_on_duty:
                self._dismiss()

    def watch(self, name: str, step_timeout: float | None) -> None:
        """Time the calls on this process's board from now on."""
        if not self._is_on_duty or self._watched == (name, step_timeout):
            return
        self._dismiss()
        self._watched = name, step_timeout
        board = own_board()
        may_signal = threading.current_thread() is threading.main_thread()
        may_end = may_signal and self.start_anew is not None
        if may_signal:
            self._handle_signals(board)
        arguments = board.descriptor, self.role, name, Limits(step_timeout), may_signal, may_end
        self._process = self._cleanup.enter_context(Subprocess(_time_parent, *arguments, pass_fds=[board.descriptor]))
        listener = threading.Thread(target=self._listen, args=(self._process, board), daemon=True)
        listener.start()
        self._cleanup.callback(listener.join)
        self._cleanup.callback(self.kill)

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._watched else None

    def kill(self) -> None:
        self._process.kill()
        own_board().awaited = ""

    def _dismiss(self) -> None:
        self._watched = None
        self._cleanup.close()

    def _handle_signals(self, board: CallBoard) -> None:
        def raise_hung() -> None:
            raise Hung(board.cause)

        previous = signal.signal(INTERRUPT, interrupt_handler(board, raise_hung))
        self._cleanup.callback(signal.signal, INTERRUPT, previous or signal.SIG_DFL)
        if self.start_anew:
            ctypes.CDLL(None).signal(PREEMPT, _park)
        else:
            faulthandler.register(PREEMPT, file=2, all_threads=False)
            self._cleanup.callback(faulthandler.unregister, PREEMPT)

    def _listen(self, process: Subprocess, board: CallBoard) -> None:
        with suppress(ProcessDiedError):
            for cause in process:
                assert self.start_anew
                board.taken_over = True
                _print_where_it_hangs()
                self.start_anew(cause)
                board.taken_over = False  # The call has returned after all.


watchdog = Watchdog()
"""There is one, as there is one process."""


@ctypes.CFUNCTYPE(None, ctypes.c_int)  # type: ignore[untyped-decorator]
def _park(_: int) -> None:
    """Handle `PREEMPT` by waiting for ever, which lets other threads have the interpreter lock.

    As a C function, it runs at once, in the middle of the C code that hangs. A handler of `signal.signal` would not.
    """
    threading.Event().wait()


def _print_where_it_hangs() -> None:
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0], limit=10)
    lines = traceback.format_list([frame for frame in stack if frame.filename != __file__])
    with suppress(OSError):
        print("The environment hangs here:\n", *lines, sep="", end="", file=sys.stderr, flush=True)


def _time_parent(
    parent: Parent, descriptor: int, role: str, name: str, limits: Limits, may_signal: bool, may_end: bool
) -> None:
    """The watchdog's process."""
    logging.basicConfig(format=f"{role}: %(message)s")
    board = CallBoard(descriptor)

    def send(number: int) -> None:
        if may_signal and not board.taken_over:
            os.kill(parent.pid, number)

    def ask_to_start_anew() -> None:
        board.interrupted = 0  # The handler of `INTERRUPT` may still be pending, and must not raise inside `_park`.
        parent.send(board.cause)

    def kill() -> None:
        log.error("%s: %s, and its process could not be saved: killing it", name, board.cause)
        os.kill(parent.pid, signal.SIGKILL)

    def explain() -> None:
        log.error(
            "%s: %s, where it cannot be interrupted, and this process is not apex's to end. "
            "The commands, such as `apex eval`, recover from this, and so does a run that has env.workers",
            name,
            board.cause,
        )
        send(PREEMPT)

    escalation: Escalation = [(0, partial(send, INTERRUPT)), (3, explain)]
    if may_end:
        escalation = [(0, partial(send, INTERRUPT)), (3, ask_to_start_anew), (5, partial(send, PREEMPT)), (180, kill)]
    timer = CallTimer(board, name, limits, escalation)
    shown = ""
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        while not parent.poll(_SECONDS_BETWEEN_LOOKS):
            if psutil.Process(parent.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                continue
            timer.look()
            if timer.awaited != shown:  # Otherwise the parent may be showing what one of its workers waits for.
                board.awaited = shown = timer.awaited


@contextmanager
def interrupted_after(seconds: float) -> Iterator[None]:
    """Raise `Hung` in the block if it lasts longer. This is for one call with a short limit, and needs no watchdog.

    It takes a signal. The block cannot go to another thread, because a window or a GL context belongs to its own.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise Hung

    previous = signal.signal(signal.SIGALRM, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGALRM))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGALRM, previous or signal.SIG_DFL)
