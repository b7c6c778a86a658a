"""The boundary between apex and a simulator that runs in its process.

Every call of the user's code goes through `boundary.crossed`. Inside, the simulator finds the global generators and
the modes of NumPy and torch as it left them. Outside, apex finds its own, and has its signals back.
"""

import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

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
