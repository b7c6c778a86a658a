"""Where roles run. A launcher starts one and returns a handle, which is all that a supervisor knows of it."""

import io
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

import psutil

from apex.core.process import Parent, Subprocess
from apex.envs.isolation import CodeBundle
from apex.errors import ApexError
from apex.launch.command import collect_less_garbage, until_signalled
from apex.launch.roles import RoleSpec, run_role

_ACTOR_DEADLINE = 9.0
"""An actor exits this many seconds after it was asked to stop, whether or not it has stored its last steps."""
_SECONDS_FOR_ACTORS = 8.0
"""A scheduler signals all processes at once. The learner leaves its supervisor this long to stop the actors first."""


class Exit(NamedTuple):
    """How a role has ended."""

    code: int
    """As a command's, or the negated number of the signal that killed it."""
    cause: str = ""
    """The error that it has reported, if it has."""
    last_line: str = ""
    """Of its output, which names the exception after a crash."""


class Handle(Protocol):
    """One start of a role."""

    @property
    def host(self) -> str:
        """Where it runs, or empty if that is this machine."""

    def wait(self, timeout: float) -> Exit | None:
        """Return how it has ended, or None if it is still there after `timeout` seconds."""

    def is_suspended(self) -> bool:
        """Return whether its process is known to be stopped, as by SIGSTOP."""

    def stop(self) -> None:
        """Ask it to save and end."""

    def kill(self) -> None:
        """End it now, together with its simulators."""


class Launcher(Protocol):
    def start(self, spec: RoleSpec, code: CodeBundle) -> Handle:
        """Have some process call `run_role`. It must stop when this one ends, however that happens.

        The spec may hold a password and the code a pickle, so they go by a channel that only the two have.
        """


def show_line(line: str) -> None:
    with suppress(OSError, ValueError):  # With nobody to read our output, a role must still not block.
        print(line, file=sys.stderr, flush=True)


class Forwarder:
    """Passes each line of a child's output to `show`, on a thread of its own."""

    def __init__(self, child: Subprocess, show: Callable[[str], None]) -> None:
        self._last_line = ""
        self._thread = threading.Thread(target=self._forward, args=(child, show), daemon=True)
        self._thread.start()

    def finish(self) -> str:
        """Wait briefly for the rest of the output, and return its last line."""
        self._thread.join(timeout=2)
        return self._last_line

    def _forward(self, child: Subprocess, show: Callable[[str], None]) -> None:
        assert child.stdout
        with io.TextIOWrapper(child.stdout, errors="replace") as output:
            for line in iter(partial(output.readline, 1 << 16), ""):
                self._last_line = line.strip() or self._last_line
                show(line.rstrip())


class LocalLauncher:
    """Runs each role in a child process, and passes each line of its output to `show`.

    Several actors share their downloads of the weights, through a file without a name.
    """

    def __init__(self, show: Callable[[str], None] = show_line) -> None:
        self._show = show
        self._shared_weights = tempfile.TemporaryFile()  # noqa: SIM115 (see `close`)

    def start(self, spec: RoleSpec, code: CodeBundle) -> Handle:
        title = ["apex", spec.role]
        if spec.actor_id is not None:
            title.append(f"--id={spec.actor_id}")
        shared_weights = self._shared_weights.fileno() if spec.actors_on_host > 1 else None
        child = Subprocess(
            _run_in_child,
            spec.to_json(),
            code,
            shared_weights,
            title=title,
            group="session",  # Ctrl-C reaches only the supervisor, which stops its roles in order.
            grace=None,
            pass_fds=[] if shared_weights is None else [shared_weights],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
        )
        return _LocalHandle(child, self._show)

    def close(self) -> None:
        self._shared_weights.close()


def _run_in_child(supervisor: Parent, spec_json: str, code: CodeBundle, shared_weights: int | None) -> None:
    spec = RoleSpec.from_json(spec_json)
    deadline = _ACTOR_DEADLINE if spec.role == "actor" else None
    delay = _SECONDS_FOR_ACTORS if spec.role == "learner" else 0
    collect_less_garbage()
    with until_signalled(spec.name, deadline=deadline, delay=delay, user_code=True, supervisor=supervisor) as stop:
        run_role(spec, code, stop, shared_weights=shared_weights)


class _LocalHandle:
    host = ""

    def __init__(self, child: Subprocess, show: Callable[[str], None]) -> None:
        self._child = child
        self._exit: Exit | None = None
        self._is_stopping = False
        self._output = Forwarder(child, show)

    def wait(self, timeout: float) -> Exit | None:
        if self._exit is None and (code := self._child.wait(timeout)) is not None:
            if code and not self._is_stopping:
                self._end_simulators()
            last_line = self._output.finish()
            self._exit = Exit(code, self._reported_cause(), last_line)
            self._child.close()
        return self._exit

    def is_suspended(self) -> bool:
        return bool(psutil.Process(self._child.pid).status() == psutil.STATUS_STOPPED)

    def stop(self) -> None:
        self._is_stopping = True
        self._child.stop()

    def kill(self) -> None:
        self._is_stopping = False
        self._child.send_signal(signal.SIGKILL)
        self._child.wait()
        self.wait(0)

    def _reported_cause(self) -> str:
        with suppress(ApexError):
            return str(self._child.recv())
        return ""

    def _end_simulators(self) -> None:
        """End what it has left running, which would keep its ports. A writer ignores this, and stores what it has."""
        self._child.signal_group(signal.SIGTERM)
        self._child.signal_group(signal.SIGCONT)
