"""Snapshots in a server's own format. Only that kind of server reads one, in the same version or a later one."""

import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from apex.errors import FormatError, StoreError, UnreachableError
from apex.store.connection import Store
from apex.store.installer import fetch_server, find_server, installed_servers
from apex.store.server import LocalServer, loading_config

log = logging.getLogger(__name__)

_SHORTEST_INTERVAL = 10.0
_INTERVAL_PER_SAVE = 20  # A large server is saved less often, so that saving takes a twentieth of the time.
_FOREIGN = re.compile("Can't handle RDB format version|Wrong signature")
_DAMAGED = re.compile("Short read|Wrong RDB checksum|RDB CRC error|Unexpected EOF|Internal error in RDB")
_NOT_WRITTEN = re.compile("Write error|Failed opening|Error moving|Can't save")


class RdbSaver:
    """Has a server with a `saving_config` save periodically and at its end, and checks that it did.

    Redis could save periodically by itself, but would then refuse all writes after a save that has failed.
    """

    def __init__(self, server: LocalServer, path: Path, every: float | None) -> None:
        self._server = server
        self._store = Store(server.url)
        self._path = path
        self._every = every
        self._due_at = time.monotonic() + (every or _SHORTEST_INTERVAL)
        self._began_at: float | None = None
        """Set while a periodic save is under way."""
        self._stamp_while_alive = self._stamp()

    def step(self) -> None:
        """Begin a save that is due, or take note of one that has ended. Raises if the server has died."""
        try:
            self._server.check_alive()
        except StoreError as error:
            raise StoreError(f"{error}. {self._loss()}") from None
        with suppress(UnreachableError):
            stamp = self._stamp()
            (info,) = self._store.primaries().values()
            self._stamp_while_alive = stamp
            if info["rdb_bgsave_in_progress"] == "1":
                return
            if self._began_at is not None:
                self._schedule(took=time.monotonic() - self._began_at)
                if info["rdb_last_bgsave_status"] != "ok":
                    log.warning("%s; the server goes on", self._failure())
            elif time.monotonic() >= self._due_at and info["rdb_changes_since_last_save"] != "0":
                self._began_at = time.monotonic()
                with suppress(StoreError):  # If it cannot fork, its status says so at the next step.
                    self._store.call("BGSAVE")

    def finish(self) -> None:
        """Stop the server. Raises unless it has written the file anew as its last act."""
        self._store.close()
        self._server.stop()
        if self._stamp() in (None, self._stamp_while_alive):
            raise StoreError(f"{self._failure()}. {self._loss()}")

    def _schedule(self, took: float) -> None:
        interval = self._every or max(_SHORTEST_INTERVAL, _INTERVAL_PER_SAVE * took)
        self._began_at = None
        self._due_at = time.monotonic() + interval

    def _stamp(self) -> tuple[int, int] | None:
        """Identify the file. That differs after each save, since a server renames a whole new file into place."""
        if not self._path.is_file():
            return None
        stat = self._path.stat()
        return stat.st_ino, stat.st_mtime_ns

    def _failure(self) -> str:
        causes = [line for line in self._server.complaints() if _NOT_WRITTEN.search(line)]
        cause = f" ({causes[-1]})" if causes else ""
        return f"could not save to {self._path}{cause}: check the space and permissions of its folder"

    def _loss(self) -> str:
        if not self._path.is_file():
            return "Its data is lost"
        return f"What it took in since its last save, {time.time() - self._path.stat().st_mtime:,.0f} s ago, is lost"


@contextmanager
def serving_rdb(path: Path, config: Mapping[str, str], **options: Any) -> Iterator[LocalServer]:
    """Start the first server that can load `path`, if that file exists. `options` are those of `LocalServer`."""
    for program in _candidates(path):
        server = LocalServer(loading_config(path) | dict(config), program=program, **options)
        with closing(server):
            if _has_loaded(server, path):
                yield server
                return
    raise _damaged(path)


def _candidates(path: Path) -> Iterator[str]:
    """The server programs to try: those that are installed, and then a new one of the kind that saved the file."""
    find_server()
    yield from installed_servers()
    kind, version = _writer(path)
    try:
        yield fetch_server(kind, version)
    except StoreError as error:
        raise StoreError(
            f"{path} was saved by {kind.title()} {version}, no server here can read it, and {error}: "
            f"put a {kind}-server of at least that version on PATH"
        ) from None


def _has_loaded(server: LocalServer, path: Path) -> bool:
    try:
        server.wait_until_ready()
    except StoreError:
        complaints = " ".join(server.complaints())
        if _DAMAGED.search(complaints):
            raise _damaged(path) from None
        if not _FOREIGN.search(complaints):
            raise
        return False
    return True


def _writer(path: Path) -> tuple[str, str]:
    """The kind and version of the server that wrote the file. They are the first entry after its signature."""
    with path.open("rb") as file:
        entry = re.match(rb"(?:REDIS|VALKEY)\d+\xfa.(redis|valkey)-ver.(\d+\.\d+)", file.read(64), re.DOTALL)
    if not entry:
        raise _damaged(path)
    return entry[1].decode(), entry[2].decode()


def _damaged(path: Path) -> FormatError:
    return FormatError(f"{path} is damaged: restore it, or remove it to go on with an empty replay")
