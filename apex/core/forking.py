"""Starts many children quickly, as forks of one process that has imported apex's libraries and nothing of the user's.

A new interpreter takes half a second and 50 MB to import them, and a fork takes a hundredth of that time.
`multiprocessing` has such a server too, but its children run the user's script again.
"""

import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVarTuple

import numpy as np

from apex.core.process import Child, Invocation, Parent, ProcessDiedError, Subprocess, serve_call

Arguments = TypeVarTuple("Arguments")

_MOST_DESCRIPTORS = 8
_SECONDS_BETWEEN_POLLS = 0.005


class ForkServer:
    """Starts children that each have a session of their own, and share this process's standard input."""

    def __init__(self, module: str) -> None:
        """The server imports `module`. It starts with the first child, and again if it has died."""
        self._module = module
        self._server: Subprocess | None = None

    def start(
        self,
        function: Callable[[Parent, *Arguments], object],
        *arguments: *Arguments,
        pass_fds: Sequence[int],
        grace: float,
    ) -> Child:
        """Start a child that calls `function(parent, *arguments)`. The rest is as for `Subprocess`."""
        if sys.platform != "linux":  # The libraries of macOS do not survive a fork.
            return Subprocess(function, *arguments, pass_fds=pass_fds, grace=grace, stdin=None)
        server = self._running_server()
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):  # If the server is gone, `recv` says so.
            socket.send_fds(self._descriptors, [b"."], [theirs.fileno(), *pass_fds])
        server.send(None)
        answer = server.recv()
        if isinstance(answer, OSError):
            ours.close()
            raise answer
        pid, descriptors = answer
        call = Invocation(server.pid, grace, ignores_signals=False, pickled=pickle.dumps((function, arguments)))
        return Child(ours, _Fork(server, pid), call, descriptors, has_own_group=True)

    def close(self) -> None:
        """End the server. Children that are left take that for their parent's death."""
        if self._server:
            self._server.kill()
            self._server.close()
            self._descriptors.close()
            self._server = None

    def _running_server(self) -> Subprocess:
        if self._server and self._server.exit_code is None:
            return self._server
        self.close()
        self._descriptors, theirs = socket.socketpair()
        with theirs:
            self._server = Subprocess(
                _fork_on_request, self._module, title=[self._module], pass_fds=[theirs.fileno()], stdin=None
            )
        return self._server


class _Fork:
    """A `Process` that is the server's child, so that only the server can tell how it has ended."""

    def __init__(self, server: Subprocess, pid: int) -> None:
        self.pid = pid
        self._server = server
        self._exit_code: int | None = None

    def poll(self) -> int | None:
        if self._exit_code is None:
            try:
                self._server.send(self.pid)
                self._exit_code = self._server.recv()
            except (ProcessDiedError, OSError):  # A fork ends with its server.
                self._exit_code = -signal.SIGKILL
        return self._exit_code

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while (exit_code := self.poll()) is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired("a fork", timeout)
            time.sleep(_SECONDS_BETWEEN_POLLS)
        return exit_code

    def send_signal(self, number: int) -> None:
        if self.poll() is None:  # Until the server has reaped it, no other process can get its id.
            os.kill(self.pid, number)


def _fork_on_request(parent: Parent, module: str) -> None:
    """Run the server. It answers a child's id with its exit code, and None with a new child."""
    importlib.import_module(module)
    mailbox = socket.socket(fileno=parent.descriptors[0])
    mailbox.setblocking(True)
    for pid in parent:
        parent.send(_fork(parent, mailbox) if pid is None else _exit_code(pid))


def _fork(parent: Parent, mailbox: socket.socket) -> tuple[int, list[int]] | OSError:
    """Return a new child's id and the numbers that its passed descriptors have, or else why there is none."""
    _, (channel, *passed), _, _ = socket.recv_fds(mailbox, 1, _MOST_DESCRIPTORS)
    answer: tuple[int, list[int]] | OSError
    try:
        pid = os.fork()
    except OSError as error:
        answer = error
    else:
        if pid == 0:
            os.setsid()
            parent.close()
            mailbox.close()
            np.random.seed()  # Otherwise all forks would draw the same numbers.
            serve_call(channel)
            sys.exit()
        answer = pid, passed
    for descriptor in (channel, *passed):
        os.close(descriptor)
    return answer


def _exit_code(pid: int) -> int | None:
    reaped, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if reaped else None
