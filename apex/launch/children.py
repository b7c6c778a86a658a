"""The processes that `apex train` and `apex actor --count` start."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence

from apex.launch.signals import LIFELINE
from apex.store.errors import ApexError, UsageError

log = logging.getLogger(__name__)

ERROR_PREFIX = "error: "
"""What the line starts with in which a command gives the cause of its failure."""

_MAX_FAILURES_IN_A_ROW = 4
_HEALTHY_SECONDS = 30.0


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
    ) -> None:
        self.name = name
        self._pass_fds = pass_fds
        self._command = [sys.executable, "-P", "-m", "apex", *arguments]
        self._environment = os.environ | {
            "APEX_REDIS_URL": url,
            LIFELINE: "1",
            "PYTHONUNBUFFERED": "1",
            **(variables or {}),
        }
        self._failures = 0
        self._restart_at: float | None = None
        self._start()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    @property
    def was_interrupted(self) -> bool:
        return self.exit_code in (-signal.SIGTERM, 128 + signal.SIGTERM)

    def failure(self) -> ApexError:
        """Why it has exited."""
        self._forwarder.join(timeout=2)
        code = self._process.returncode
        if code < 0:
            return ApexError(f"{self.name} was killed by {signal.Signals(-code).name}")
        cause = self._cause or self._last_line or f"exit code {code}"
        return UsageError(cause) if code == 2 else ApexError(f"{self.name} failed: {cause}")

    def keep_running(self) -> None:
        """Restart it if it has failed, later each time. Raises the cause if it keeps failing."""
        now = time.monotonic()
        if self._restart_at is not None:
            if now >= self._restart_at:
                self._start()
        elif self.exit_code:
            self._failures = 1 if now - self._started_at > _HEALTHY_SECONDS else self._failures + 1
            failure = self.failure()
            if isinstance(failure, UsageError):
                raise failure
            if self._failures == _MAX_FAILURES_IN_A_ROW:
                raise ApexError(f"giving up after {self._failures} failures in a row: {failure}")
            self._restart_at = now + 0.5 * 2 ** (self._failures - 1)
            log.warning("%s; restarting it in %g s", failure, round(self._restart_at - now, 1))

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def wait(self, deadline: float) -> None:
        """Kill it if it is still there at `deadline`."""
        try:
            self._process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            log.warning("%s did not stop in time: killing it", self.name)
            self._process.kill()
            self._process.wait()
        self._forwarder.join(timeout=1)

    def _start(self) -> None:
        self._started_at, self._restart_at = time.monotonic(), None
        self._cause = self._last_line = ""
        self._process = subprocess.Popen(
            self._command,
            env=self._environment,
            pass_fds=self._pass_fds,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches only the supervisor, which stops its children in order.
        )
        self._forwarder = threading.Thread(target=self._forward, args=(self._process,), daemon=True)
        self._forwarder.start()

    def _forward(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdout
        for line in process.stdout:
            self._last_line = line.strip() or self._last_line
            if line.startswith(ERROR_PREFIX):
                self._cause = line.removeprefix(ERROR_PREFIX).strip()
            else:
                print(line.rstrip(), file=sys.stderr, flush=True)


def stop_children(children: Sequence[Child], *, patience: float) -> None:
    for child in children:
        child.ask_to_stop()
    deadline = time.monotonic() + patience
    for child in children:
        child.wait(deadline)
