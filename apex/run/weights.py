"""Brings the learner's published weights to an actor's or an evaluator's policy."""

import fcntl
import math
import os
import struct
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress

from apex.core.arrays import Tensors
from apex.core.scheduler import InlineExecutor
from apex.run.state import ProgressClient, Run, Weights

_HEADER = struct.Struct("<32sqqq")  # The run's uid, the version, its learner step, and the bytes that follow.
_LOCK_TIMEOUT = 5.0


class SharedWeights:
    """Lets the actors of one host share each download of the weights, through a file that has no name."""

    def __init__(self, run: Run, descriptor: int) -> None:
        self._run = run
        self._file = descriptor
        self._uid = run.uid.encode().ljust(32, b"\0")

    def fetch(self, at_least: int) -> Weights | None:
        """Take what another actor has downloaded, if it is of this version or later. Else download, and share it."""
        with self._lock() as is_locked:
            if not is_locked:  # Its holder may be frozen.
                return self._run.weights()
            header = os.pread(self._file, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
            uid, version, learner_steps, size = _HEADER.unpack(header)
            if uid == self._uid and version >= at_least:
                return Weights(version, learner_steps, os.pread(self._file, size, _HEADER.size))
            weights = self._run.weights()
            if weights:
                with suppress(OSError):  # A full disk only ends the sharing.
                    self._write(weights)
            return weights

    def _write(self, weights: Weights) -> None:
        """Write the header last, so that an actor that is killed half-way leaves nothing that looks whole."""
        size = len(weights.data)
        os.pwrite(self._file, bytes(_HEADER.size), 0)
        if os.pwrite(self._file, weights.data, _HEADER.size) == size:
            os.pwrite(self._file, _HEADER.pack(self._uid, weights.version, weights.learner_steps, size), 0)

    @contextmanager
    def _lock(self) -> Iterator[bool]:
        deadline = time.monotonic() + _LOCK_TIMEOUT
        is_locked = False
        while not is_locked and time.monotonic() < deadline:
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_locked = True
            except OSError:
                time.sleep(0.002)
        try:
            yield is_locked
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)


class WeightClient:
    """Keeps a policy's weights current. It downloads on `executor`, and calls `load` in the caller's thread.

    It goes by the last poll of `progress`. With `polls`, it makes one of its own before each periodic download. One is
    due after `every` counted steps, or after `seconds` by the `clock`.
    """

    def __init__(
        self,
        run: Run,
        progress: ProgressClient,
        load: Callable[[Tensors], None],
        *,
        every: int = 1,
        seconds: float = math.inf,
        clock: Callable[[], float] = time.monotonic,
        polls: bool = False,
        executor: Executor | None = None,
        shared: SharedWeights | None = None,
    ) -> None:
        self.version = self.learner_steps = 0
        self.lag = 0
        """The updates by which the weights were behind the learner at the last counted step."""
        self._run = run
        self._progress = progress
        self._load = load
        self._every = every
        self._seconds = seconds
        self._clock = clock
        self._polls = polls
        self._executor = executor or InlineExecutor()
        self._shared = shared
        self._download: Future[tuple[Weights, Tensors] | None] | None = None
        self._steps_since_download = 0
        self._downloaded_at = clock()

    def count(self, steps: int) -> None:
        self._steps_since_download += steps
        if steps:
            self.lag = max(0, self._progress.latest.learner_steps - self.learner_steps)

    def refresh(self) -> None:
        """Start a download if one is due, and load one that has finished. It never waits for one."""
        if self._steps_since_download >= self._every or self._clock() - self._downloaded_at > self._seconds:
            if self._polls:
                self._progress.poll()
            self._start_download(at_least=self.version + 1)  # Any newer ones that a neighbour has will do.
        if self._download and self._download.done():
            self._finish_download()

    def wait_for_latest(self) -> None:
        self._finish_download()
        self._start_download(at_least=self._progress.latest.weights_version)
        self._finish_download()

    def _start_download(self, *, at_least: int) -> None:
        self._steps_since_download = 0
        self._downloaded_at = self._clock()
        if self._download is None and self._progress.latest.weights_version != self.version:
            self._download = self._executor.submit(self._fetch, at_least)

    def _finish_download(self) -> None:
        download = self._download
        self._download = None
        if download is None:
            return
        if downloaded := download.result():
            weights, tensors = downloaded
            self._load(tensors)
            self.version = weights.version
            self.learner_steps = weights.learner_steps

    def _fetch(self, at_least: int) -> tuple[Weights, Tensors] | None:
        weights = self._shared.fetch(at_least) if self._shared else self._run.weights()
        return (weights, weights.tensors) if weights else None
