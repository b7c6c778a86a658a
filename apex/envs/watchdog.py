"""Gets a process out of a call of its simulator that hangs: the process's own side, and the watchdog beside it.

The watchdog is a small process that times the calls. When one is overdue, it tries these in turn:

1. It sends `INTERRUPT`, whose handler raises `Hung` inside the call. The environment is then built again.
2. If the call sits in C or swallows that, it asks another thread of the process to save and to start the command anew.
3. If the call holds the interpreter lock, it sends `PREEMPT`, whose handler lets the lock go for that thread.
4. If even that fails, it kills the process.

A process that is the user's own, as with `apex.evaluate`, gets only the first.
"""

import ctypes
import faulthandler
import json
import linecache
import logging
import math
import mmap
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from types import FrameType

import psutil

from apex.core.host import is_orphaned, start_module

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


FAILURES = (Exception, SystemExit, Hung)
"""What the user's code may raise, or have raised inside it."""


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


log = logging.getLogger(__name__)

# Simulators and schedulers have their own uses for SIGALRM, SIGUSR1 and SIGUSR2.
INTERRUPT, PREEMPT = signal.SIGURG, signal.SIGVTALRM
NEEDS_WORKERS = "APEX_NEEDS_WORKERS"
"""Set for a command that has been started anew after a hang. Its environments then step in workers."""

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_TO_UNWIND, _SECONDS_TO_TAKE_OVER, _SECONDS_TO_SAVE = 3.0, 5.0, 180.0
"""When steps 2, 3 and 4 are due, counted from the first."""
_CALLERS = ("apex.envs.gym", "apex.tools.rollout")
_DEBUGGERS = ("bdb", "pydevd")
_READS_INPUT = re.compile(r"\b(input|getpass)\(|\bstdin\b")


def needs_workers() -> bool:
    return NEEDS_WORKERS in os.environ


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


def _park(_: int) -> None:
    """A handler of `PREEMPT`. Unlike one of `signal.signal`, it runs at once, in the middle of the C code that hangs.

    It never returns there, and while it waits, other threads have the interpreter lock.
    """
    threading.Event().wait()


_PARK_IN_C = ctypes.CFUNCTYPE(None, ctypes.c_int)(_park)


def _print_where_it_hangs() -> None:
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0], limit=10)
    lines = traceback.format_list([frame for frame in stack if frame.filename != __file__])
    with suppress(OSError):
        print("The environment hangs here:\n", *lines, sep="", end="", file=sys.stderr, flush=True)


class Watchdog:
    """Starts the watchdog's process when the first simulator needs it, and ends it with the command."""

    def __init__(self) -> None:
        self.role = "apex"
        """What its log lines begin with."""
        self.start_anew: Callable[[str], None] | None = None
        """For step 2. It is given the cause, on another thread. Only a process that is apex's own has it."""
        self._is_on_duty = False
        self._watched: tuple[str, float | None] | None = None
        self._cleanup = ExitStack()

    @contextmanager
    def on_duty(self) -> Iterator[None]:
        """For the length of a command, which may lie within another."""
        was_on_duty, self._is_on_duty = self._is_on_duty, True
        try:
            yield
        finally:
            self._is_on_duty = was_on_duty
            if not was_on_duty:
                self.dismiss()

    def watch(self, name: str, step_timeout: float | None) -> None:
        """Time the calls on this process's board from now on."""
        if not self._is_on_duty or self._watched == (name, step_timeout):
            return
        self.dismiss()
        self._watched, board = (name, step_timeout), own_board()
        is_main = threading.current_thread() is threading.main_thread()
        if is_main:
            self._handle_signals(board)
        orders = {"role": self.role, "name": name, "step_timeout": step_timeout}
        powers = {"may_signal": is_main, "may_end": is_main and self.start_anew is not None}
        self._process = start_module(
            __name__,
            board.descriptor,
            json.dumps(orders | powers),
            pass_fds=[board.descriptor],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        listener = threading.Thread(target=self._listen, args=(self._process, board), daemon=True)
        listener.start()
        self._cleanup.enter_context(self._process)
        self._cleanup.callback(listener.join)
        self._cleanup.callback(self.kill)

    def kill(self) -> None:
        self._process.kill()
        own_board().awaited = ""

    def dismiss(self) -> None:
        self._watched = None
        self._cleanup.close()

    def _handle_signals(self, board: CallBoard) -> None:
        def raise_hung() -> None:
            raise Hung(board.cause)

        previous = signal.signal(INTERRUPT, interrupt_handler(board, raise_hung))
        self._cleanup.callback(signal.signal, INTERRUPT, previous or signal.SIG_DFL)
        if self.start_anew:
            ctypes.CDLL(None).signal(PREEMPT, _PARK_IN_C)
        else:
            faulthandler.register(PREEMPT, file=2, all_threads=False)
            self._cleanup.callback(faulthandler.unregister, PREEMPT)

    def _listen(self, process: "subprocess.Popen[bytes]", board: CallBoard) -> None:
        assert process.stdout
        for _ in process.stdout:
            assert self.start_anew
            board.taken_over = True
            _print_where_it_hangs()
            self.start_anew(board.cause)
            board.taken_over = False  # The call has returned after all.


watchdog = Watchdog()
"""There is one, as there is one process."""


def _serve(board: CallBoard, *, name: str, step_timeout: float | None, may_signal: bool, may_end: bool) -> None:
    """The watchdog's loop. It ends with its standard input, or with its parent."""
    host, timer = psutil.Process(os.getppid()), CallTimer(board, name, Limits(step_timeout))

    def ask_to_start_anew() -> None:
        board.interrupted = 0  # The handler of step 1 may still be pending, and must not raise inside `_park`.
        print(flush=True)

    def preempt() -> None:
        if not board.taken_over:
            host.send_signal(PREEMPT)

    def kill() -> None:
        log.error("%s: %s, and its process could not be saved: killing it", name, board.cause)
        host.kill()

    def explain() -> None:
        log.error(
            "%s: %s, where it cannot be interrupted, and this process is not apex's to end. "
            "The commands, such as `apex eval`, recover from this, and so does a run that has env.workers",
            name,
            board.cause,
        )
        if may_signal:
            host.send_signal(PREEMPT)  # Here it only prints where the call is.

    measures = [(_SECONDS_TO_UNWIND, explain)]
    if may_end:
        measures = [(_SECONDS_TO_UNWIND, ask_to_start_anew), (_SECONDS_TO_TAKE_OVER, preempt), (_SECONDS_TO_SAVE, kill)]
    untried, shown = measures, ""
    while not (select.select([sys.stdin], [], [], _SECONDS_BETWEEN_LOOKS)[0] or is_orphaned()):
        if host.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            continue
        if timer.look():
            untried = measures
            if may_signal:
                host.send_signal(INTERRUPT)
        if untried and timer.is_given_up and timer.overdue >= untried[0][0]:
            (_, measure), *untried = untried
            measure()
        if timer.awaited != shown:
            board.awaited = shown = timer.awaited


if __name__ == "__main__":
    given = json.loads(sys.argv[2])
    logging.basicConfig(format=f"{given.pop('role')}: %(message)s")
    with suppress(psutil.NoSuchProcess, BrokenPipeError):
        _serve(CallBoard(int(sys.argv[1])), **given)
