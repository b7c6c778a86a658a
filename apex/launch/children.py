"""The processes that `apex train` and `apex actor --count` start."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import psutil

from apex.core.files import absolute
from apex.core.signals import LIFELINE, REGISTERED, START_ANEW
from apex.envs.watchdog import NEEDS_WORKERS
from apex.errors import ApexError, UsageError
from apex.run.state import LEASE_SECONDS

log = logging.getLogger(__name__)

_MAX_FAILURES_IN_A_ROW = 4
_HEALTHY_SECONDS = 30.0
_SECONDS_WITHOUT_LEASE = 60.0


class Child:
    """An apex command that ends when this process does, however that happens. Its output passes through ours."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        url: str,
        *,
        pass_fds: Sequence[int] = (),
        variables: Mapping[str, str] | None = None,
        registered: int | None = None,
    ) -> None:
        """`registered` is the descriptor of what a Python caller has registered."""
        self.name = name
        self.variables = {"APEX_REDIS_URL": url, "PYTHONUNBUFFERED": "1", **(variables or {})}
        self._pass_fds = list(pass_fds)
        if registered is not None:
            self._pass_fds.append(registered)
            self.variables[REGISTERED] = str(registered)
        self._command = [sys.executable, "-P", "-m", "apex", *arguments]
        self._failures = 0
        self._restart_at: float | None = None
        self._start()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    @property
    def was_interrupted(self) -> bool:
        return self.exit_code in (-signal.SIGTERM, 128 + signal.SIGTERM)

    @property
    def has_ended_itself(self) -> bool:
        """Whether it is done or has given a cause, as against being killed or crashing."""
        return self.exit_code not in (None, START_ANEW) and (self.exit_code == 0 or bool(self._cause()))

    def failure(self) -> ApexError:
        """Why it has exited."""
        self._forwarder.join(timeout=2)
        code = self._process.returncode
        if code < 0:
            return ApexError(f"{self.name} was {self._killed_as or f'killed by {signal.Signals(-code).name}'}")
        cause = self._cause() or ("it was told to stop" if self.was_interrupted else self._last_line)
        return UsageError(cause) if code == 2 else ApexError(f"{self.name} failed: {cause or f'exit code {code}'}")

    def keep_running(self, *, has_lease: bool | None = None) -> None:
        """Restart it if it has failed or is frozen, later each time. Raises the cause if it keeps failing."""
        now = time.monotonic()
        if self._restart_at is not None:
            if now >= self._restart_at:
                self._start()
        elif self.exit_code is None:
            self._kill_if_frozen(has_lease)
        elif self.exit_code:
            self._end_simulators()
            if self.exit_code == START_ANEW:
                self.variables[NEEDS_WORKERS] = "1"
            self._failures = 1 if now - self._started_at > _HEALTHY_SECONDS else self._failures + 1
            failure = self.failure()
            if isinstance(failure, UsageError):
                raise failure
            if self._failures == _MAX_FAILURES_IN_A_ROW:
                raise ApexError(f"giving up after {self._failures} failures in a row: {failure}")
            self._restart_at = now + 0.5 * 2 ** (self._failures - 1)
            log.warning("%s; restarting it in %g s", failure, round(self._restart_at - now, 1))
            self._lifeline.close()

    def ask_to_stop(self) -> None:
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def wait(self, deadline: float) -> None:
        """Kill it if it is still there at `deadline`."""
        try:
            self._process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            log.warning("%s did not stop in time: killing it", self.name)
            self._process.kill()
            self._process.wait()
            self._end_simulators()
        self._forwarder.join(timeout=1)

    def _start(self) -> None:
        self._started_at = self._looked_at = time.monotonic()
        self._restart_at, self._last_line, self._killed_as = None, "", ""
        self._stopped_for, self._had_lease, self._leaseless_for = 0.0, False, 0.0
        self._lifeline, theirs = socket.socketpair()
        for descriptor in self._pass_fds:
            os.lseek(descriptor, 0, os.SEEK_SET)
        with theirs:
            self._process = subprocess.Popen(
                self._command,
                cwd=absolute(),
                env=os.environ | self.variables | {LIFELINE: str(theirs.fileno())},
                pass_fds=[*self._pass_fds, theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,  # Ctrl-C reaches only the supervisor, which stops its children in order.
            )
        self._forwarder = threading.Thread(target=self._forward, args=(self._process,), daemon=True)
        self._forwarder.start()

    def _cause(self) -> str:
        with suppress(OSError):
            return self._lifeline.recv(1 << 16, socket.MSG_PEEK | socket.MSG_DONTWAIT).decode(errors="replace")
        return ""

    def _kill_if_frozen(self, has_lease: bool | None) -> None:
        """Only time in which the supervisor runs counts, since a scheduler may suspend the whole job."""
        elapsed, self._looked_at = min(1.0, time.monotonic() - self._looked_at), time.monotonic()
        is_stopped = psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        self._had_lease = self._had_lease or bool(has_lease)
        self._stopped_for = self._stopped_for + elapsed if is_stopped else 0
        self._leaseless_for = self._leaseless_for + elapsed if self._had_lease and has_lease is False else 0
        if self._stopped_for > LEASE_SECONDS or self._leaseless_for > _SECONDS_WITHOUT_LEASE:
            self._killed_as = "frozen, and has been killed"
            self._process.kill()

    def _end_simulators(self) -> None:
        """What it has left running would keep its ports. A writer ignores this, and stores what it still has."""
        for number in (signal.SIGTERM, signal.SIGCONT):
            with suppress(OSError):
                os.killpg(self._process.pid, number)

    def _forward(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdout
        with process.stdout as output:
            for line in iter(partial(output.readline, 1 << 16), ""):
                self._last_line = line.strip() or self._last_line
                with suppress(OSError, ValueError):  # With nobody to read our output, the child must still not block.
                    print(line.rstrip(), file=sys.stderr, flush=True)


def stop_children(children: Sequence[Child], *, patience: float) -> None:
    for child in children:
        child.ask_to_stop()
    deadline = time.monotonic() + patience
    for child in children:
        child.wait(deadline)
