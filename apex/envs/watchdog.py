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
import os
import re
import select
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

import psutil

from apex.core.host import is_orphaned, start_module
from apex.envs.stalls import CallBoard, CallTimer, Hung, Limits, own_board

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
