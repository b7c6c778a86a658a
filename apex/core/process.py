"""Runs a function in a child process, with a channel for messages between the two.

Every Python process that apex starts is a `Subprocess`, or a fork of one. Its function is given a `Parent`, the
channel's other end. Only those two processes hold the channel, which is why messages may be pickles.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeVarTuple

from apex.core.files import absolute
from apex.errors import ApexError

Arguments = TypeVarTuple("Arguments")

_SECONDS_BETWEEN_LOOKS = 0.2
_BUFFER_BYTES = 4 << 20
"""With room for a batch of frames, sending does not wait. The system may allow less."""
_LARGE_BYTES = 32 << 10
"""A read-only `pickle.PickleBuffer` of this size is sent after its message, which saves each process a copy."""


class ProcessDiedError(ApexError):
    """A child has ended without giving the answer that was awaited."""


class _Result(NamedTuple):
    """A child's last message: what its function returned, or raised."""

    value: Any = None
    error: ApexError | None = None


class _Channel:
    """One end of a socket pair, which carries pickled objects. Any thread may send."""

    def __init__(self, end: socket.socket) -> None:
        with suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        end.setblocking(True)  # The user's code may have set a default timeout.
        self._socket = end
        self._connection = Connection(os.dup(end.fileno()))
        self._sending = threading.Lock()

    def fileno(self) -> int:
        """Lets `multiprocessing.connection.wait` wait for several channels at once."""
        return self._connection.fileno()

    def send(self, message: object) -> bool:
        """Send a message. Returns False if the other process is gone, which `recv` then reports."""
        large: list[memoryview] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if view.readonly and view.nbytes >= _LARGE_BYTES:
                large.append(view)
                return False
            return True

        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_in_pickle)
        with self._sending, suppress(OSError):
            self._connection.send_bytes(pickled)
            for view in large:
                self._connection.send_bytes(view)
            return True
        return False

    def close(self) -> None:
        """Close this end. A parent calls it once the child has exited, or has been killed."""
        self._connection.close()
        self._socket.close()

    def _read(self) -> Any:
        return pickle.loads(self._read_part(), buffers=iter(self._read_part, None))

    def _read_part(self) -> bytes:
        try:
            return self._connection.recv_bytes()
        except OSError:  # The other process died in the middle of a message, or had one unread.
            raise EOFError from None

    def _shut_down(self, how: int) -> None:
        with suppress(OSError):
            self._socket.shutdown(how)


class Process(Protocol):
    """What `Child` needs of a process. `subprocess.Popen` has it."""

    pid: int

    def poll(self) -> int | None: ...

    def wait(self, timeout: float | None = None) -> int: ...

    def send_signal(self, number: int, /) -> None: ...


class Invocation(NamedTuple):
    """A child's first message: what it is to run, and how. `Subprocess` explains the fields."""

    parent_pid: int
    grace: float | None
    ignores_signals: bool
    pickled: bytes
    """The function and its arguments."""


class Child(_Channel):
    """The parent's end of the channel, and its handle on a process that has just been started."""

    def __init__(
        self, end: socket.socket, process: Process, call: Invocation, descriptors: list[int], *, has_own_group: bool
    ) -> None:
        """`descriptors` are the numbers that the passed ones have in the child."""
        super().__init__(end)
        self.pid = process.pid
        self._process = process
        self._has_own_group = has_own_group
        self._result: _Result | None = None
        self.send((call, descriptors))

    @property
    def exit_code(self) -> int | None:
        """None while it runs, and negative if a signal has killed it."""
        return self._process.poll()

    def poll(self, timeout: float = 0) -> bool:
        """Wait up to `timeout` seconds, and return whether `recv` would now return or raise at once."""
        # The channel alone does not tell of a death, since a simulator that the child has forked may hold it open.
        return self._result is not None or self._connection.poll(timeout) or self.exit_code is not None

    def recv(self) -> Any:
        """Wait for a message. If the child has ended, raise the `ApexError` that ended it, or `ProcessDiedError`."""
        for message in self:
            return message
        raise self._death()

    def __iter__(self) -> Iterator[Any]:
        """Yield the messages until the function returns. If it ends in another way, raise as `recv` does."""
        while self._result is None:
            message = self._next_message()
            if isinstance(message, _Result):
                self._result = message
            else:
                yield message
        if self._result.error:
            raise self._result.error

    def result(self) -> Any:
        """Wait for the function to return, and return its value. Raises as `recv` does."""
        for _ in self:
            pass
        assert self._result
        return self._result.value

    def stop(self) -> None:
        """Ask it to stop, by ending the channel in its direction. It can still read what was sent, and answer."""
        self._shut_down(socket.SHUT_WR)

    def wait(self, timeout: float | None = None) -> int | None:
        """Wait for it to exit, and return its exit code, or None if it is still there after `timeout` seconds."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(None if timeout is None else max(0, timeout))
        return None

    def send_signal(self, number: int) -> None:
        """Signal the child alone."""
        self._process.send_signal(number)

    def signal_group(self, number: int) -> None:
        """Signal the child and what it has started, if it has a group of its own."""
        if self._has_own_group:
            with suppress(OSError):
                os.killpg(self.pid, number)
        else:
            self.send_signal(number)

    def kill(self) -> None:
        """Kill the child and what it has left running in a group of its own."""
        self.signal_group(signal.SIGKILL)
        self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Kill it if it is still there, and close the channel."""
        self.kill()
        self.close()

    def _next_message(self) -> Any:
        while not self._connection.poll(_SECONDS_BETWEEN_LOOKS):
            if self.exit_code is not None and not self._connection.poll():
                return _Result(error=self._death())
        try:
            return self._read()
        except EOFError:
            return _Result(error=self._death())

    def _death(self) -> ProcessDiedError:
        return ProcessDiedError(f"its process died with status {self._process.wait()}")


class Subprocess(Child):
    """A child that calls `function(parent, *arguments)`. The function must be one that its module exports by name.

    - `title` is what `ps` shows of it, by default the function's module. The arguments go by the channel, so they may
      be secret.
    - `group` is the parent's process group, a new one, or a new session. Ctrl-C reaches only the first.
    - If this process dies, the child's channel ends, and `grace` seconds later the child is killed, together with a
      group of its own. With None, it is trusted to end by itself.
    - A child that `ignores_signals` outlasts SIGINT, SIGTERM and SIGHUP, which a scheduler sends to all at once.
    - The remaining options are those of `subprocess.Popen`.
    """

    def __init__(
        self,
        function: Callable[["Parent", *Arguments], object],
        *arguments: *Arguments,
        title: Sequence[str] = (),
        group: Literal["parent", "new", "session"] = "session",
        grace: float | None = 0,
        ignores_signals: bool = False,
        pass_fds: Sequence[int] = (),
        stdin: int | None = subprocess.DEVNULL,
        stdout: int | None = None,
        stderr: int | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        call = Invocation(os.getpid(), grace, ignores_signals, pickle.dumps((function, arguments)))
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-c", f"import {__name__} as child; child.main()"]
        with theirs:
            process = subprocess.Popen(
                [*command, str(theirs.fileno()), *(title or [function.__module__])],
                cwd=absolute(),
                env=env,
                pass_fds=[theirs.fileno(), *pass_fds],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                process_group=0 if group == "new" else None,
                start_new_session=group == "session",
            )
        super().__init__(ours, process, call, list(pass_fds), has_own_group=group != "parent")
        self.stdout = process.stdout


class Parent(_Channel):
    """A child's end of the channel. It ends when the parent calls `stop`, or dies."""

    def __init__(self, end: socket.socket) -> None:
        super().__init__(end)
        self.pid = 0
        self.descriptors: list[int] = []
        """The parent's `pass_fds`, by the numbers that they have here."""
        self.on_death: Callable[[], object] | None = None
        """Called on another thread when the parent dies, before the time of grace begins."""

    def poll(self, timeout: float | None = 0) -> bool:
        """Wait up to `timeout` seconds, and return whether there is a message, or the channel has ended."""
        return self._connection.poll(timeout)

    def recv(self) -> Any:
        """Wait for a message. Raises `EOFError` once the channel has ended."""
        return self._read()

    def __iter__(self) -> Iterator[Any]:
        """Yield the messages until the channel ends."""
        with suppress(EOFError):
            while True:
                yield self._read()

    def _watch(self, grace: float | None) -> None:
        """End the channel when the parent dies, since a simulator that the parent has forked may hold it open."""
        while os.getppid() == self.pid:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        self._shut_down(socket.SHUT_RDWR)
        if self.on_death:
            self.on_death()
        if grace is not None:
            time.sleep(grace)
            _kill_self()


def print_traceback_if_asked() -> None:
    """Print the traceback of the error that is being handled, if APEX_TRACEBACK is set."""
    if os.environ.get("APEX_TRACEBACK"):
        with suppress(OSError):
            traceback.print_exc()


def _kill_self() -> None:
    """Kill this process, and its group if it leads one."""
    leads_group = os.getpgrp() == os.getpid()
    os.kill(0 if leads_group else os.getpid(), signal.SIGKILL)


def main() -> None:
    """The program of every `Subprocess`."""
    descriptor = int(sys.argv[1])
    del sys.argv[1:]  # A simulator that parses the command line must not find ours.
    serve_call(descriptor)


def serve_call(descriptor: int) -> None:
    """In a child: run the `Invocation` that comes by the channel with this descriptor, and send its result back."""
    os.set_inheritable(descriptor, False)
    parent = Parent(socket.socket(fileno=descriptor))
    try:
        (parent.pid, grace, ignores_signals, call), parent.descriptors = parent.recv()
    except EOFError:
        return
    if ignores_signals:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=parent._watch, args=(grace,), daemon=True).start()
    function, arguments = pickle.loads(call)
    try:
        result = _Result(function(parent, *arguments))
    except ApexError as error:
        print_traceback_if_asked()  # A pickled error has none.
        result = _Result(error=error)
    is_orphaned = not parent.send(result)
    if is_orphaned and grace is not None:  # Nobody else is left to end what this process has started.
        _kill_self()
    if result.error:
        sys.exit(1)
