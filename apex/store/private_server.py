"""The server of an `apex train`, under a process that loads the folder's snapshot and saves it.

That process outlives a killed `apex train` for long enough to save. It reports in lines of JSON: `[kind, text]`.
"""

import json
import logging
import os
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from apex.core.host import is_orphaned, start_module
from apex.errors import ApexError, StoppedError, StoreError
from apex.store.connection import Store
from apex.store.server import LocalServer, saving_into
from apex.store.snapshot import Snapshot

log = logging.getLogger(__name__)

_SAVE, _DISCARD = b"s", b"d"
_FIRST_INTERVAL, _LONGEST_INTERVAL = 10.0, 300.0
_INTERVAL_PER_SAVE = 10  # A large replay is saved less often, so that saving takes at most a tenth of the time.
_SECONDS_TO_FLUSH = 10.0


class PrivateServer:
    """Without `every`, the seconds between saves double from 10 up to 300."""

    def __init__(self, folder: Path, every: float | None) -> None:
        self._snapshot = Snapshot(folder)
        self._url = self._failure = ""
        self._process = start_module(
            __name__,
            folder,
            every or 0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    @property
    def is_gone(self) -> bool:
        return not self._listener.is_alive()

    def wait_for_url(self, stop: threading.Event) -> str:
        while not self._url:
            if self.is_gone:
                raise StoreError(self._cause())
            if stop.wait(0.01):
                raise StoppedError("stopped while the server started")
        return self._url

    def close(self, *, save: bool) -> None:
        """Raises if the server has died, or could not save, and says what is lost."""
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(_SAVE if save else _DISCARD)
        self._listener.join(2)
        if not self.is_gone and self._url:
            log.info("saving the replay to %s", self._snapshot.path)
        self._listener.join()
        if self._process.wait() and self._url:
            age = self._snapshot.age()
            lost = "The replay is" if age is None else f"The items since the last save, {age:,.0f} s ago, are"
            raise StoreError(f"{self._cause()}. {lost} lost, but the run can be resumed")

    def _cause(self) -> str:
        return self._failure or f"the process that saves the replay died with status {self._process.wait()}"

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for kind, text in map(json.loads, lines):
                if kind == "url":
                    self._url = text
                elif kind == "error":
                    self._failure = text
                else:
                    log.log(logging.getLevelNamesMapping()[kind], "%s", text)


class _Parent(logging.Handler):
    """The other end of the pipes."""

    def tell(self, kind: str, text: str) -> None:
        with suppress(BrokenPipeError):
            os.write(1, json.dumps([kind, text]).encode() + b"\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.tell(record.levelname, record.getMessage())

    def is_done(self, timeout: float = 0) -> bool:
        return bool(select.select([0], [], [], timeout)[0]) or is_orphaned()

    def last_word(self) -> bytes:
        """Empty if it was killed."""
        return os.read(0, 1) if select.select([0], [], [], 0)[0] else b""


def _keep(parent: _Parent, folder: Path, every: float) -> None:
    snapshot = Snapshot(folder)
    with (
        saving_into(folder, parent.is_done) as lock,
        snapshot.serve(lock) as server,
        server.lasting_url(folder) as url,  # Only now, so that no client meets a replay that is half loaded.
    ):
        if parent.is_done():
            return
        parent.tell("url", url)
        _save_from_time_to_time(parent, snapshot, server, every)
        if not (word := parent.last_word()):
            _wait_for_clients(server)
        if word != _DISCARD:
            snapshot.save(server, is_last=True)


def _save_from_time_to_time(parent: _Parent, snapshot: Snapshot, server: LocalServer, every: float) -> None:
    interval, saved_at = every or _FIRST_INTERVAL, time.monotonic()
    while not parent.is_done(0.1):
        server.check_alive()
        if (began := time.monotonic()) - saved_at >= interval:
            try:
                snapshot.save(server)
            except (StoreError, OSError) as error:
                server.check_alive()
                log.warning("the replay was not saved, and training goes on: %s", error)
            saved_at = time.monotonic()
            interval = every or max(min(2 * interval, _LONGEST_INTERVAL), _INTERVAL_PER_SAVE * (saved_at - began))
    server.check_alive()


def _wait_for_clients(server: LocalServer) -> None:
    """The children of a killed `apex train` notice, and have a last flush to store."""
    deadline = time.monotonic() + _SECONDS_TO_FLUSH
    with closing(Store(server.url)) as store:
        while b"connected_clients:1\r" not in store.call("INFO", "clients") and time.monotonic() < deadline:
            time.sleep(0.05)


def _main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(handlers=[parent := _Parent()], level=logging.INFO)
    try:
        _keep(parent, Path(sys.argv[1]), float(sys.argv[2]))
    except (ApexError, OSError) as error:
        parent.tell("error", str(error))
        sys.exit(1)


if __name__ == "__main__":
    _main()
