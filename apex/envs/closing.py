"""When and how environments are closed. Many simulators start only once in a process, and some never stop."""

import logging
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium

from apex.envs.boundary import boundary
from apex.envs.stalls import Call, Hung, own_board
from apex.envs.vector import SECONDS_TO_CLOSE

log = logging.getLogger(__name__)

Env = gymnasium.Env[Any, Any]


def close_all(envs: Iterable[Env]) -> None:
    """A failure is a warning. After one that hangs, the others are left alone, since they would too."""
    for env in envs:
        try:
            with boundary.crossed(), own_board().during(Call.CLOSE), interrupted_after(SECONDS_TO_CLOSE):
                env.close()
        except Hung:
            log.warning("the environment's close() did not return within %g s: going on without it", SECONDS_TO_CLOSE)
            return
        except (Exception, SystemExit) as error:
            log.warning("the environment's close() failed: %r", error)


@contextmanager
def interrupted_after(seconds: float) -> Iterator[None]:
    """Raises `Hung` in the block if it lasts longer.

    That takes a signal. The block cannot go to another thread, because a window or a GL context belongs to its own.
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


class IdleEnvs:
    """Keeps environments that are out of use, each under what it was built from, for whoever asks for the same."""

    def __init__(self) -> None:
        self._envs: dict[str, Env] | None = None

    @contextmanager
    def kept(self) -> Iterator[None]:
        """For the length of a command, whose results are thus safe before anything is closed."""
        outer, self._envs = self._envs, {}
        try:
            yield
        finally:
            self.close()
            self._envs = outer

    def put(self, envs: dict[str, Env]) -> None:
        if self._envs is None or self._envs.keys() & envs.keys():
            close_all(envs.values())
        else:
            self._envs |= envs

    def has(self, recipe: str) -> bool:
        return recipe in (self._envs or {})

    def take(self, recipe: str) -> Env | None:
        """If there is none, all others are closed, since the one that is built instead may need their ports."""
        if self._envs and recipe in self._envs:
            return self._envs.pop(recipe)
        self.close()
        return None

    def close(self) -> None:
        if self._envs:
            envs, self._envs = self._envs, {}
            close_all(envs.values())


idle_envs = IdleEnvs()
