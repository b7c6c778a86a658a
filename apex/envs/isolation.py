"""The boundary between apex and a simulator that runs in its process.

Every call of the user's code goes through `boundary.crossed`. Inside, the simulator finds the global generators and
the modes of NumPy and torch as it left them. Outside, apex finds its own, and has its signals back.
"""

import importlib
import logging
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from apex.core.files import absolute, anchored
from apex.envs.watchdog import FAILURES, Call, Hung, own_board, watchdog
from apex.errors import UsageError

SECONDS_TO_CLOSE = 5.0

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_OUR_MODES: dict[str, Any] = {
    "errors": {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
    "dtype": "torch.float32",
    "gradients": True,
    "device": "cpu",
}


class Generators:
    """The global generators of `random`, NumPy and torch, as one group of environments has left them."""

    def __init__(self, seed: int | None = None) -> None:
        self._seed = seed
        self._states: tuple[Any, Any] | None = None
        self._torch_state: Any = None

    def store(self) -> None:
        self._states = random.getstate(), np.random.get_state()

    def install(self) -> None:
        if self._states:
            random.setstate(self._states[0])
            np.random.set_state(self._states[1])
        elif self._seed is not None:
            random.seed(self._seed)
            np.random.seed(self._seed % 2**32)

    @contextmanager
    def in_torch(self) -> Iterator[None]:
        """apex draws from torch's generator too, so that one changes hands at every crossing."""
        if not (torch := sys.modules.get("torch")):
            yield
            return
        generator = torch.default_generator
        ours = generator.get_state()
        if self._torch_state is not None:
            generator.set_state(self._torch_state)
        elif self._seed is not None:
            generator.manual_seed(self._seed)
        try:
            yield
        finally:
            self._torch_state = generator.get_state()
            generator.set_state(ours)


class Boundary:
    def __init__(self) -> None:
        self.crossed_at = time.monotonic()
        """When the simulator was last entered or left."""
        self._is_inside = False
        self._leaving = threading.Lock()
        self._generators = Generators()
        self._their_modes: dict[str, Any] | None = None
        self._found_modes = _OUR_MODES
        self._handlers: dict[int, Any] = {}
        self._wakeup = -1
        os.register_at_fork(after_in_child=self._release_signals)

    @contextmanager
    def drawn(self) -> Iterator[None]:
        """For the length of a command, which may lie within another. The process is then as it was found."""
        outer = self._generators, self._their_modes, self._handlers, self._wakeup
        found, self._generators, outer_modes = Generators(), Generators(), self._found_modes
        found.store()
        self._their_modes = self._found_modes = modes = _switch_modes(_OUR_MODES)
        if threading.current_thread() is threading.main_thread():
            self._handlers = {
                number: handler for number in _SIGNALS if (handler := signal.getsignal(number)) is not None
            }
            signal.set_wakeup_fd(wakeup := signal.set_wakeup_fd(-1))
            self._wakeup = wakeup
        try:
            yield
        finally:
            self._generators, self._their_modes, self._handlers, self._wakeup = outer
            self._found_modes = outer_modes
            _switch_modes(modes)
            found.install()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """For a callback between a serial run's steps. It finds its caller's modes, and disturbs no generator."""
        (ours := Generators()).store()
        modes = _switch_modes(self._found_modes)
        try:
            with ours.in_torch():
                yield
        finally:
            _switch_modes(modes)
            ours.install()

    @contextmanager
    def crossed(self, generators: Generators | None = None) -> Iterator[None]:
        if self._is_inside:
            yield
            return
        self._hand_over(generators or self._generators)
        ours = self._their_modes and _switch_modes(self._their_modes)
        self._is_inside, self.crossed_at = True, time.monotonic()
        try:
            with self._generators.in_torch():
                yield
        finally:
            with self._leaving:
                self._is_inside, self.crossed_at = False, time.monotonic()
            if ours:
                self._their_modes = _switch_modes(_OUR_MODES | ours)
            self._take_signals()

    def if_inside(self, take_over: Callable[[], None]) -> None:
        """For another thread. The main one does not leave the simulator meanwhile, so its objects are free to use."""
        with self._leaving:
            if self._is_inside:
                take_over()

    def _hand_over(self, generators: Generators) -> None:
        if generators is not self._generators:
            self._generators.store()
            generators.install()
            self._generators = generators

    def _take_signals(self) -> None:
        if self._handlers and threading.current_thread() is threading.main_thread():
            for number, handler in self._handlers.items():
                signal.signal(number, handler)
            signal.set_wakeup_fd(self._wakeup)

    def _release_signals(self) -> None:
        """A process that a simulator forks must end when it is told to, and not stop the run."""
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            if callable(handler) and signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL)
        if handlers:
            signal.set_wakeup_fd(-1)


def _switch_modes(wanted: dict[str, Any]) -> dict[str, Any]:
    """Returns the modes that were in force. Torch is never imported for this."""
    found: dict[str, Any] = {"errors": np.geterr()}
    if found["errors"] != wanted["errors"]:
        np.seterr(**wanted["errors"])
    if torch := sys.modules.get("torch"):
        found |= {"dtype": str(torch.get_default_dtype()), "gradients": torch.is_grad_enabled()}
        found["device"] = str(torch.get_default_device())
        if found != (wanted := _OUR_MODES | wanted):
            torch.set_default_dtype(getattr(torch, wanted["dtype"].removeprefix("torch.")))
            torch.set_grad_enabled(wanted["gradients"])
            torch.set_default_device(None if wanted["device"] == "cpu" else wanted["device"])
    return found


boundary = Boundary()
"""There is one, as there is one process."""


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


_imported: list[list[str]] = []


@contextmanager
def remembering_imports() -> Iterator[None]:
    _imported.append([])
    try:
        yield
    finally:
        _imported.pop()


def imported_so_far() -> list[str]:
    """Within `remembering_imports`: what a worker must import to know the same names as this process."""
    return list(dict.fromkeys(_imported[-1])) if _imported else []


def import_user_code(modules: Iterable[str], *, seed: int | None = None) -> None:
    """Each is a .py file, or a module's name. That is also looked for here, or in a folder put before it.

    With a `seed`, what they draw from the global generators is the same each time.
    """
    generators = Generators(seed)
    for module in modules:
        file = absolute(module).resolve() if module.endswith(".py") else None
        if file and not file.is_file():
            raise UsageError(f"cannot import {module!r}: there is no such file")
        folder, name = (
            (file.parent, file.stem) if file else (absolute(Path(module).parent).resolve(), Path(module).name)
        )
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        try:
            with boundary.crossed(generators):
                found = getattr(importlib.import_module(name), "__file__", None)
        except FAILURES as error:
            kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
            raise UsageError(f"cannot import {module!r}: {kind}{error}") from error
        if file and (found is None or Path(found).resolve() != file):
            raise UsageError(f"cannot import {module!r}: another module is named {name!r}, so rename the file")
        if _imported:
            _imported[-1].append(module)


@contextmanager
def hosting() -> Iterator[None]:
    """Around a whole command. Its environments are closed at its end, and the process is then as it was found."""
    with anchored(), boundary.drawn(), watchdog.on_duty(), idle_envs.kept(), remembering_imports():
        yield
