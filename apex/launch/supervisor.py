"""Keeps roles running, whichever launcher starts them: one that fails or freezes is started again."""

import logging
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from apex.envs.isolation import CodeBundle
from apex.errors import ApexError, UsageError
from apex.launch.command import EXIT_HUNG, EXIT_USAGE
from apex.launch.launchers import Exit, Launcher
from apex.launch.roles import RoleSpec
from apex.run.state import LEASE_SECONDS

log = logging.getLogger(__name__)

_SECONDS_TO_STOP = {"actor": 10.0, "learner": 60.0}
_MAX_FAILURES_IN_A_ROW = 4
_HEALTHY_SECONDS = 30.0
"""A failure after this much work is not in a row with the last. The time that a role takes to start is no work."""
_SECONDS_WITHOUT_LEASE = 60.0


class SupervisedRole:
    """One role, through all its starts."""

    def __init__(self, launcher: Launcher, spec: RoleSpec, code: CodeBundle) -> None:
        self.spec = spec
        self._launcher = launcher
        self._code = code
        self._seconds_used_before = spec.seconds_used or 0.0
        self._failures = 0
        self._first_lease_at: float | None = None
        self._start()

    @property
    def _name(self) -> str:
        name = "an actor" if self.spec.name == "actor" else self.spec.name
        return f"{name} on {self._handle.host}" if self._handle.host else name

    @property
    def exit(self) -> Exit | None:
        """How its last start has ended, or None while that runs."""
        return self._handle.wait(0)

    @property
    def is_done(self) -> bool:
        return self.exit is not None and self.exit.code == 0

    @property
    def has_given_up(self) -> bool:
        """Whether it has ended with a cause that a new start would not remove, as against being killed or crashing."""
        return self.exit is not None and self.exit.code != EXIT_HUNG and bool(self.exit.cause)

    @property
    def was_interrupted(self) -> bool:
        return self.exit is not None and self.exit.code in (-signal.SIGTERM, 128 + signal.SIGTERM)

    def failure(self) -> ApexError:
        """Return the error that says why it has exited."""
        assert self.exit
        code, cause, last_line = self.exit
        if self._was_frozen:
            return ApexError(f"{self._name} was frozen, and has been killed")
        if code < 0:
            return ApexError(f"{self._name} was killed by {signal.Signals(-code).name}")
        cause = cause or ("it was told to stop" if self.was_interrupted else last_line)
        if code == EXIT_USAGE:
            return UsageError(f"{self._name}: {cause}" if self._handle.host else cause)
        return ApexError(f"{self._name} failed: {cause or f'exit code {code}'}")

    def keep_running(self, *, has_lease: bool | None = None, is_starting: bool = False) -> None:
        """Restart it if it has failed or is frozen, later each time. Raises the cause if it keeps failing.

        Call this several times a second. `has_lease` is None if that is not known. An actor has its lease while it
        `is_starting` its simulators.
        """
        now = time.monotonic()
        if has_lease and self._first_lease_at is None:
            self._first_lease_at = now
        if self._restart_at is not None:
            if now >= self._restart_at:
                self._start()
        elif (ended := self.exit) is None:
            self._watch(now, has_lease, is_starting=is_starting)
        elif ended.code:
            self._plan_restart(now, ended)

    def ask_to_stop(self) -> None:
        self._handle.stop()

    def wait_or_kill(self, deadline: float) -> None:
        if self._handle.wait(deadline - time.monotonic()) is None:
            log.warning("%s did not stop in time: killing it", self._name)
            self._handle.kill()

    def _start(self) -> None:
        self._looked_at = time.monotonic()
        self._restart_at: float | None = None
        self._was_frozen = self._had_lease = False
        self._worked_for = self._suspended_for = self._leaseless_for = 0.0
        if self._first_lease_at is not None:
            seconds_used = self._seconds_used_before + self._looked_at - self._first_lease_at
            self.spec = replace(self.spec, seconds_used=seconds_used)
        self._handle = self._launcher.start(self.spec, self._code)

    def _plan_restart(self, now: float, ended: Exit) -> None:
        if ended.code == EXIT_HUNG:
            self.spec = replace(self.spec, needs_workers=True)
        self._failures = 1 if self._worked_for > _HEALTHY_SECONDS else self._failures + 1
        failure = self.failure()
        if isinstance(failure, UsageError):
            raise failure
        if self._failures == _MAX_FAILURES_IN_A_ROW:
            raise ApexError(f"giving up after {self._failures} failures in a row: {failure}")
        pause = 0.5 * 2 ** (self._failures - 1)
        log.warning("%s; restarting it in %g s", failure, pause)
        self._restart_at = now + pause

    def _watch(self, now: float, has_lease: bool | None, *, is_starting: bool) -> None:
        """Count the time for which it works, and kill it if it is frozen."""
        # Only time in which the supervisor runs counts, since a scheduler may suspend the whole job.
        elapsed = min(1.0, now - self._looked_at)
        self._looked_at = now
        if has_lease is not False and not is_starting:
            self._worked_for += elapsed
        self._had_lease = self._had_lease or bool(has_lease)
        has_lost_lease = self._had_lease and has_lease is False
        self._suspended_for = self._suspended_for + elapsed if self._handle.is_suspended() else 0
        self._leaseless_for = self._leaseless_for + elapsed if has_lost_lease else 0
        if self._suspended_for > LEASE_SECONDS or self._leaseless_for > _SECONDS_WITHOUT_LEASE:
            self._was_frozen = True
            self._handle.kill()


@contextmanager
def supervised(launcher: Launcher, specs: Sequence[RoleSpec], code: CodeBundle) -> Iterator[list[SupervisedRole]]:
    """Start the roles. On leaving, ask all to stop, and kill those that take too long."""
    roles: list[SupervisedRole] = []
    try:
        for spec in specs:
            roles.append(SupervisedRole(launcher, spec, code))
        yield roles
    finally:
        for role in roles:
            role.ask_to_stop()
        asked_at = time.monotonic()
        for role in roles:
            role.wait_or_kill(asked_at + _SECONDS_TO_STOP[role.spec.role])


def run_actors(launcher: Launcher, first: RoleSpec, count: int, code: CodeBundle, stop: threading.Event) -> None:
    """Supervise `count` actors, with ids from that of `first` up, or with free ones if it has none.

    Once one has seen the run end, all are stopped, since one that was still starting would wait for the next run.
    """
    specs = [first] * count
    if first.actor_id is not None:
        specs = [replace(first, actor_id=first.actor_id + index) for index in range(count)]
    with supervised(launcher, specs, code) as actors:
        while not (any(actor.is_done for actor in actors) or stop.wait(0.25)):
            for actor in actors:
                actor.keep_running()
