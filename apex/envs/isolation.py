"""Isolates apex from the user's code that runs in its process, and that code from apex.

A command runs inside `isolate_global_state`, and each call of the user's code inside `boundary.in_user_code`. There, a
simulator finds the global random generators, and the modes of NumPy and torch, as it left them. Outside, apex finds its
own, and has its signals back. The user's modules are imported here too, their environments are closed here, and a
`CodeBundle` takes their code to other processes.
"""

import dataclasses
import importlib
import io
import logging
import os
import pickle
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import cloudpickle
import gymnasium
import numpy as np

from apex.core.files import absolute, anchored
from apex.envs.watchdog import FAILURES, Call, Hung, interrupted_after, own_board, watchdog
from apex.errors import UsageError

log = logging.getLogger(__name__)

Env = gymnasium.Env[Any, Any]

SECONDS_TO_CLOSE = 5.0

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}


class Generators:
    """The global generators of `random`, NumPy and torch, as one group of environments has left them."""

    def __init__(self, seed: int | None = None) -> None:
        self._seed = seed
        self._states: tuple[Any, Any] | None = None
        self._torch_state: Any = None

    def store(self) -> None:
        """Note the present states of `random` and NumPy."""
        self._states = random.getstate(), np.random.get_state()

    def install(self) -> None:
        """Give `random` and NumPy the states that were noted, or else the seed."""
        if self._states:
            random.setstate(self._states[0])
            np.random.set_state(self._states[1])
        elif self._seed is not None:
            random.seed(self._seed)
            np.random.seed(self._seed % 2**32)

    @contextmanager
    def in_torch(self) -> Iterator[None]:
        """Give torch its state for this block only, since apex draws from that generator too."""
        torch = sys.modules.get("torch")
        if not torch:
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


class _Modes(NamedTuple):
    """NumPy's handling of errors, and torch's defaults. The fields' own defaults are the modes that apex needs."""

    errors: Any = _NUMPY_ERRORS
    dtype: str = "torch.float32"
    gradients: bool = True
    device: str = "cpu"

    def install(self) -> "_Modes":
        """Put these in force, and return those that were. Torch is never imported for this."""
        errors = np.geterr()
        if errors != self.errors:
            np.seterr(**self.errors)
        torch = sys.modules.get("torch")
        if not torch:
            return _Modes(errors)
        found = _Modes(errors, str(torch.get_default_dtype()), torch.is_grad_enabled(), str(torch.get_default_device()))
        if found != self:
            torch.set_default_dtype(getattr(torch, self.dtype.removeprefix("torch.")))
            torch.set_grad_enabled(self.gradients)
            torch.set_default_device(None if self.device == "cpu" else self.device)
        return found


@dataclass
class _Command:
    """What is kept for the length of one command, or of one call such as `apex.train`."""

    callers_modes: _Modes
    simulators_modes: _Modes
    handlers: dict[int, Any] = field(default_factory=dict)
    """Ours, of the signals that stop a command."""
    wakeup_fd: int = -1
    imports: list[str] = field(default_factory=list)
    idle_envs: dict[str, Env] = field(default_factory=dict)


class Boundary:
    """Switches the process between apex's global state and the simulator's."""

    def __init__(self) -> None:
        self.command: _Command | None = None
        self.generators = Generators()
        """Whose states `random` and NumPy hold now. apex does not draw from those, so they are switched rarely."""
        self.crossed_at = time.monotonic()
        """When the user's code was last entered or left."""
        self._is_inside = False
        self._leaving = threading.Lock()
        os.register_at_fork(after_in_child=self._release_signals)

    @contextmanager
    def in_user_code(self, generators: Generators | None = None) -> Iterator[None]:
        """Run the user's code, with these `generators`, or else with those that were last in use."""
        if self._is_inside:
            yield
            return
        if generators and generators is not self.generators:
            self.generators.store()
            generators.install()
            self.generators = generators
        command = self.command
        ours = command.simulators_modes.install() if command else _Modes()
        self._is_inside = True
        self.crossed_at = time.monotonic()
        try:
            with self.generators.in_torch():
                yield
        finally:
            with self._leaving:
                self._is_inside = False
                self.crossed_at = time.monotonic()
            if command:
                command.simulators_modes = ours.install()
                self._take_signals(command)

    @contextmanager
    def in_callback(self) -> Iterator[None]:
        """Run a callback between a serial run's steps. It finds its caller's modes, and disturbs no generator."""
        modes = self.command.callers_modes if self.command else _Modes()
        ours = modes.install()
        try:
            with keeping_generators() as generators, generators.in_torch():
                yield
        finally:
            ours.install()

    def if_inside(self, take_over: Callable[[], None]) -> None:
        """From another thread: if the main one is in the user's code, keep it there while calling `take_over`."""
        with self._leaving:
            if self._is_inside:
                take_over()

    def _take_signals(self, command: _Command) -> None:
        """Put our signal handlers back, since the user's code may have set its own."""
        if command.handlers and threading.current_thread() is threading.main_thread():
            for number, handler in command.handlers.items():
                signal.signal(number, handler)
            signal.set_wakeup_fd(command.wakeup_fd)

    def _release_signals(self) -> None:
        """Drop our handlers in a process that a simulator forks, which must end on a signal, and not stop the run."""
        if not (self.command and self.command.handlers):
            return
        for number, handler in self.command.handlers.items():
            if callable(handler) and signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL)
        self.command.handlers = {}
        signal.set_wakeup_fd(-1)


boundary = Boundary()
"""There is one, as there is one process."""


@contextmanager
def keeping_generators() -> Iterator[Generators]:
    """Put the generators of `random` and NumPy back after this block. Yields their states at its start."""
    found = Generators()
    found.store()
    try:
        yield found
    finally:
        found.install()


@contextmanager
def isolate_global_state() -> Iterator[None]:
    """Run a command, which may lie within another, and leave the process as it was found.

    The command's environments are closed at its very end, so its results are safe before any `close` can hang.
    """
    outer = boundary.command, boundary.generators
    with anchored(), keeping_generators(), watchdog.on_duty():
        modes = _Modes().install()
        command = _Command(callers_modes=modes, simulators_modes=modes)
        if threading.current_thread() is threading.main_thread():
            handlers = {number: signal.getsignal(number) for number in _SIGNALS}
            command.handlers = {number: handler for number, handler in handlers.items() if handler is not None}
            command.wakeup_fd = signal.set_wakeup_fd(-1)  # It can be read only by replacing it.
            signal.set_wakeup_fd(command.wakeup_fd)
        boundary.command, boundary.generators = command, Generators()
        try:
            yield
        finally:
            try:
                close_idle_envs()
            finally:
                boundary.command, boundary.generators = outer
                modes.install()


def import_user_code(modules: Iterable[str], *, seed: int | None = None) -> None:
    """Import .py files, or modules by name. Only a process's own command line and `--config` may lead here.

    A name is also looked for in the present folder, or in a folder that is put before it. With a `seed`, what the
    modules draw from the global generators is the same each time.
    """
    generators = Generators(seed)
    for module in modules:
        is_file = module.endswith(".py")
        path = absolute(module).resolve()
        if is_file and not path.is_file():
            raise UsageError(f"cannot import {module!r}: there is no such file")
        name = path.stem if is_file else Path(module).name
        folder = path.parent if is_file else absolute(Path(module).parent).resolve()
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        try:
            with boundary.in_user_code(generators):
                found = getattr(importlib.import_module(name), "__file__", None)
        except FAILURES as error:
            kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
            raise UsageError(f"cannot import {module!r}: {kind}{error}") from error
        if is_file and (found is None or Path(found).resolve() != path):
            raise UsageError(f"cannot import {module!r}: another module is named {name!r}, so rename the file")
        if boundary.command and module not in boundary.command.imports:
            boundary.command.imports.append(module)


def imported_so_far() -> list[str]:
    """What the present command has imported. A worker must import the same, to know the same names."""
    return list(boundary.command.imports) if boundary.command else []


def close_all(envs: Iterable[Env]) -> None:
    """Close environments. A failure is a warning. After one that hangs, the others are left, since they would too."""
    for env in envs:
        try:
            with boundary.in_user_code(), own_board().during(Call.CLOSE), interrupted_after(SECONDS_TO_CLOSE):
                env.close()
        except Hung:
            log.warning("the environment's close() did not return within %g s: going on without it", SECONDS_TO_CLOSE)
            return
        except (Exception, SystemExit) as error:
            log.warning("the environment's close() failed: %r", error)


def idle_envs() -> dict[str, Env]:
    """The present command's environments that are out of use, by what each was built from.

    They are used again, since many simulators start only once in a process.
    """
    return boundary.command.idle_envs if boundary.command else {}


def release(envs: dict[str, Env]) -> None:
    """Add these to the `idle_envs`. They are closed instead outside a command, or if their like is idle already."""
    if boundary.command and not idle_envs().keys() & envs.keys():
        idle_envs().update(envs)
    else:
        close_all(envs.values())


def close_idle_envs() -> None:
    envs = list(idle_envs().values())
    idle_envs().clear()
    close_all(envs)


@dataclass(frozen=True)
class CodeBundle:
    """Modules to import, and optionally one pickled object, which may hold what a script or a notebook has defined.

    A bundle goes only by the channel from a process to its own child. It is never stored, on disk or in Redis.
    """

    imports: tuple[str, ...] = ()
    pickled: bytes | None = None
    path: tuple[str, ...] = ()
    """The sender's `sys.path`, where the modules that the pickle names are found."""
    seed: int | None = None
    """For the imports, as in `import_user_code`."""

    @classmethod
    def of(cls, value: object, imports: Sequence[str] = ()) -> Self:
        """Pickle `value`. If it cannot be, raise a `UsageError` that holds only the cause."""
        pickled = io.BytesIO()
        try:
            _Pickler(pickled).dump(value)
        except Exception as error:  # The user's objects may raise anything.
            raise UsageError(f"{type(error).__name__}: {error}") from None
        return cls(tuple(imports), pickled.getvalue(), tuple(sys.path))

    def load(self) -> Any:
        """Import the modules, and return the object, if there is one."""
        if self.path:
            sys.path[:] = self.path
        import_user_code(self.imports, seed=self.seed)
        if self.pickled is None:
            return None
        with boundary.in_user_code():
            return pickle.loads(self.pickled)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends `dataclasses.MISSING` by name. A dataclass that is sent by value would take a copy of it for a default."""

    def reducer_override(self, value: Any) -> Any:
        return (getattr, (dataclasses, "MISSING")) if value is dataclasses.MISSING else super().reducer_override(value)
