"""The server of an `apex train`. A child process, its keeper, loads the folder's snapshot into it and saves that.

The keeper outlives a killed `apex train` for long enough to save. It sends the server's URL and its log records, and
is told at the end whether to save.
"""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from apex.core.process import Parent, ProcessDiedError, Subprocess
from apex.errors import ApexError, StoppedError, StoreError
from apex.store.connection import Store
from apex.store.server import LocalServer, network_url_file, saving_into
from apex.store.snapshot import Snapshot

log = logging.getLogger(__name__)

_FIRST_INTERVAL = 10.0
_LONGEST_INTERVAL = 300.0
_INTERVAL_PER_SAVE = 10  # A large replay is saved less often, so that saving takes at most a tenth of the time.
_SECONDS_TO_FLUSH = 10.0


class PrivateServer:
    """Starts the keeper, which saves `every` so many seconds. Without that, the seconds double from 10 up to 300.

    With an IP address to `bind`, the server also listens there, on a free port, and has a password that is made for it.
    """

    def __init__(self, folder: Path, every: float | None, bind: str | None = None) -> None:
        config, self.network_url = _opened_at(bind) if bind else ({}, "")
        self._snapshot = Snapshot(folder)
        self._url = ""
        self._failure = ""
        self._keeper = Subprocess(_keep, folder, every, config, self.network_url, grace=None, ignores_signals=True)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    @property
    def is_gone(self) -> bool:
        return not self._listener.is_alive()

    def wait_for_url(self, stop: threading.Event) -> str:
        while not self._url:
            if self.is_gone:
                raise StoreError(self._failure)
            if stop.wait(0.01):
                raise StoppedError("stopped while the server started")
        return self._url

    def close(self, *, save: bool) -> None:
        """End the server. Raises if it has died, or could not save, and says what is lost."""
        self._keeper.send(save)
        self._listener.join(2)
        if not self.is_gone and self._url:
            log.info("saving the replay to %s", self._snapshot.path)
        self._listener.join()
        self._keeper.wait()
        self._keeper.close()
        if self._failure and self._url:
            age = self._snapshot.age()
            lost = "The replay is" if age is None else f"The items since the last save, {age:,.0f} s ago, are"
            raise StoreError(f"{self._failure}. {lost} lost, but the run can be resumed")

    def _listen(self) -> None:
        try:
            for message in self._keeper:
                if isinstance(message, str):
                    self._url = message
                else:
                    level, text = message
                    log.log(level, "%s", text)
        except ProcessDiedError:
            self._failure = f"the process that saves the replay died with status {self._keeper.wait()}"
        except ApexError as error:
            self._failure = str(error)


class _LogToParent(logging.Handler):
    def __init__(self, parent: Parent) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send((record.levelno, record.getMessage()))


def _opened_at(bind: str) -> tuple[dict[str, str], str]:
    """Return the lines of redis.conf that open a server to other hosts, and its URL."""
    is_version_6 = ":" in bind
    with socket.create_server((bind, 0), family=socket.AF_INET6 if is_version_6 else socket.AF_INET) as trial:
        port = trial.getsockname()[1]
    password = secrets.token_hex(32)
    host = f"[{bind}]" if is_version_6 else bind
    return {"bind": bind, "port": str(port), "requirepass": password}, f"redis://:{password}@{host}:{port}"


@contextmanager
def _noting(network_url: str, folder: Path) -> Iterator[None]:
    """Leave the URL in the folder while the server runs. A server that was killed may have left its own."""
    note = network_url_file(folder)
    note.unlink(missing_ok=True)
    try:
        if network_url:
            with os.fdopen(os.open(note, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                file.write(network_url)
        yield
    finally:
        note.unlink(missing_ok=True)


def _keep(parent: Parent, folder: Path, every: float | None, config: dict[str, str], network_url: str) -> None:
    logging.basicConfig(handlers=[_LogToParent(parent)], level=logging.INFO)
    snapshot = Snapshot(folder)
    try:
        with (
            saving_into(folder, give_up=parent.poll) as lock,
            snapshot.serve(lock, config) as server,
            server.lasting_url(folder) as url,  # Only now, so that no client meets a replay that is half loaded.
            _noting(network_url, folder),
        ):
            if parent.poll():
                return
            parent.send(url)
            _save_from_time_to_time(parent, snapshot, server, every)
            if _should_save(parent, server):
                snapshot.save(server, is_last=True)
    except OSError as error:
        raise StoreError(str(error)) from None


def _save_from_time_to_time(parent: Parent, snapshot: Snapshot, server: LocalServer, every: float | None) -> None:
    interval = every or _FIRST_INTERVAL
    saved_at = time.monotonic()
    while not parent.poll(0.1):
        server.check_alive()
        began = time.monotonic()
        if began - saved_at >= interval:
            try:
                snapshot.save(server)
            except (StoreError, OSError) as error:
                server.check_alive()
                log.warning("the replay was not saved, and training goes on: %s", error)
            saved_at = time.monotonic()
            interval = every or max(min(2 * interval, _LONGEST_INTERVAL), _INTERVAL_PER_SAVE * (saved_at - began))
    server.check_alive()


def _should_save(parent: Parent, server: LocalServer) -> bool:
    """Read the parent's answer. If it was killed, first wait for its roles, which have a last flush to store."""
    try:
        return bool(parent.recv())
    except EOFError:
        deadline = time.monotonic() + _SECONDS_TO_FLUSH
        with closing(Store(server.url)) as store:
            while b"connected_clients:1\r" not in store.call("INFO", "clients") and time.monotonic() < deadline:
                time.sleep(0.05)
        return True
