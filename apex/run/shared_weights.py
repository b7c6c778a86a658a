"""Lets the actors of one host share each download of the weights, through a file that has no name."""

import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from apex.run.state import Published, Run

_HEADER = struct.Struct("<32sqqq")  # The run's uid, the version, its learner step, and the bytes that follow.
_PATIENCE = 5.0


class SharedWeights:
    def __init__(self, run: Run, descriptor: int) -> None:
        self._run = run
        self._file = descriptor
        self._uid = run.uid.encode().ljust(32, b"\0")

    def fetch(self, at_least: int) -> Published | None:
        """What another actor has downloaded, if it is this new. Otherwise a download, which is left for the others."""
        with self._lock() as is_locked:
            if not is_locked:  # Its holder may be frozen.
                return self._run.published()
            header = os.pread(self._file, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
            uid, version, learner_steps, size = _HEADER.unpack(header)
            if uid == self._uid and version >= at_least:
                return Published(version, learner_steps, os.pread(self._file, size, _HEADER.size))
            if published := self._run.published():
                with suppress(OSError):  # A full disk only ends the sharing.
                    self._leave(published)
            return published

    def _leave(self, published: Published) -> None:
        """The header goes last, so an actor that is killed half-way leaves nothing that looks whole."""
        version, learner_steps, data = published
        os.pwrite(self._file, bytes(_HEADER.size), 0)
        if os.pwrite(self._file, data, _HEADER.size) == len(data):
            os.pwrite(self._file, _HEADER.pack(self._uid, version, learner_steps, len(data)), 0)

    @contextmanager
    def _lock(self) -> Iterator[bool]:
        deadline, is_locked = time.monotonic() + _PATIENCE, False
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
