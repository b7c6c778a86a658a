"""Starts a Redis server that is set up for replay."""

import fcntl
import hashlib
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from apex.client import ending_note, server_notes
from apex.core.files import is_locked, try_lock
from apex.errors import StoppedError, StoreError, UnreachableError
from apex.store.address import connection_options
from apex.store.connection import Store
from apex.store.installer import find_server

log = logging.getLogger(__name__)

PRIVATE_PREFIX = "apex-private-"
"""Begins the name of the folder in which a private server has its socket."""

_BASE_CONFIG = {"save": "", "appendonly": "no", "maxmemory-policy": "noeviction", "loglevel": "warning"}
_LOCK = ".server.lock"
_SOCKET = "redis.sock"

# A shell stands between us and the server, reading a pipe that only we hold open. However we end, kill -9
# included, the pipe closes, and the shell sends the server a signal ($1). It repeats the signal, because a server that
# has only just started still ignores it, as the shell does. Then it removes the scratch folder ($0) and the note ($2).
# What the server saves holds the runs' settings, which may be secret, so no other user may read its files.
_GUARD = """
trap '' HUP INT TERM XFSZ
umask 077
exec 3<&0
signal=$1; note=$2; shift 2
"$@" </dev/null & server=$!
(read -r _ <&3; while kill -s "$signal" "$server"; do sleep 0.1; done) >/dev/null 2>&1 & watcher=$!
wait "$server" 2>/dev/null; status=$?
kill -9 "$watcher" 2>/dev/null
rm -rf "$0" "$note"
exit "$status"
"""

# Redis sets handlers of its own, but leaves blocked what it finds blocked.
_WITHOUT_SIGNALS = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
os.execv(sys.argv[1], sys.argv[1:])
"""


class LocalServer:
    """A server that cannot outlive this process. It always listens on a private socket, `url`.

    `config` holds lines of redis.conf. They go through a file, so a password is on no command line. A `private`
    server takes no signal, since a scheduler sends SIGTERM to it and its clients at once, and they have yet to
    flush. The server holds `lock` for as long as it lives. With a `noted_as`, which is its host and port, it
    leaves a note by which this user's processes get in without knowing the password.
    """

    def __init__(
        self,
        config: Mapping[str, str] | None = None,
        *,
        program: str | None = None,
        private: bool = False,
        lock: BinaryIO | None = None,
        noted_as: tuple[str, int] | None = None,
    ) -> None:
        program = program or find_server()
        scratch = Path(tempfile.mkdtemp(prefix=PRIVATE_PREFIX if private else "apex-", dir=_sockets_folder()))
        self._scratch = scratch
        socket = scratch / _SOCKET
        lines = {**_BASE_CONFIG, "port": "0", "dir": str(scratch), "unixsocket": str(socket), **(config or {})}
        (scratch / "redis.conf").write_text("".join(_config_line(*line) for line in lines.items()))
        self._login = f"?password={quote(lines['requirepass'], safe='')}" if "requirepass" in lines else ""
        self.url = _socket_url(scratch) + self._login
        note = _leave_note(*noted_as, scratch, self.url) if noted_as else ""
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the server)
        start = ["KILL", note, sys.executable, "-ISc", _WITHOUT_SIGNALS] if private else ["TERM", note]
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(scratch), *start, program, str(scratch / "redis.conf")],
            env=os.environ | {"LC_ALL": "C"},  # Redis 8 does not start under a locale that is not installed.
            pass_fds=[lock.fileno()] if lock else [],
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C must not stop the server before its clients have flushed.
        )

    def wait_until_ready(self) -> None:
        store = Store(self.url)
        while True:
            self.check_alive()
            try:
                store.call("PING")  # Unlike INFO, it is refused while a snapshot loads.
                store.check_server()
                return store.close()
            except UnreachableError:
                time.sleep(0.01)

    def complaints(self) -> list[str]:
        """Return what it has logged, less its banner and its advice on tuning the machine."""
        descriptor = self._output.fileno()
        lines = os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace").splitlines()
        said = (line.partition(" # ")[2] or line.strip() for line in lines)
        return [line for line in said if line and not line.startswith(("WARNING", "Server initialized"))]

    def check_alive(self) -> None:
        """Raise `StoreError` with the cause if the server has exited."""
        status = self._guard.poll()
        if status is None:
            return
        if status - 128 in signal.valid_signals():
            raise StoreError(f"the Redis server was killed by {signal.Signals(status - 128).name}")
        raise StoreError(f"the Redis server stopped with status {status}: {' '.join(self.complaints()[-2:])}")

    @contextmanager
    def lasting_url(self, folder: Path) -> Iterator[str]:
        """Open a second way in, which is the same for each server of this folder, so that clients outlive a resume."""
        digest = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:12]
        link = _users_folder() / f"{PRIVATE_PREFIX}{digest}"
        link.unlink(missing_ok=True)
        ending_note(str(link / _SOCKET)).unlink(missing_ok=True)
        link.symlink_to(self._scratch)
        try:
            yield _socket_url(link) + self._login
        finally:
            link.unlink(missing_ok=True)

    def stop(self) -> None:
        """End the server, and return once it has exited. With a `saving_config`, it tries to save first."""
        self._guard.communicate()

    def close(self) -> None:
        self.stop()
        self._output.close()

    def __enter__(self) -> "LocalServer":
        try:
            self.wait_until_ready()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@contextmanager
def saving_into(folder: Path, give_up: Callable[[], bool] = lambda: False) -> Iterator[BinaryIO]:
    """Hold the lock of the one server that may save into a folder. The one before it may still be saving."""
    began = time.monotonic()
    has_said = False
    while not (lock := try_lock(folder / _LOCK)):
        if give_up():
            raise StoppedError(f"stopped while waiting for the last server of {folder}")
        if not has_said and time.monotonic() - began > 0.5:
            log.info("waiting for the last server of %s to save and stop", folder)
            has_said = True
        time.sleep(0.05)
    with lock:
        yield lock
        fcntl.flock(lock, fcntl.LOCK_UN)  # The server has ended, but its guard's last `sleep` may hold the file open.


def has_server(folder: Path) -> bool:
    """Whether a server of apex is saving into this folder now."""
    return is_locked(folder / _LOCK)


def had_server(folder: Path) -> bool:
    """Whether a server of apex has ever saved into this folder, or tried to."""
    return (folder / _LOCK).exists()


def network_url_file(folder: Path) -> Path:
    """Return where the private server of a run on a cluster leaves its URL, with the password, for its owner alone."""
    return folder / ".redis-url"


def network_url(folder: Path) -> str | None:
    """Return that URL, if the folder has such a server now, and it is this user's."""
    with suppress(OSError):
        return network_url_file(folder).read_text() if has_server(folder) else None
    return None


def is_private(url: str) -> bool:
    """Whether this is the address of the server of an `apex train`."""
    return Path(connection_options(url).get("path", "")).parent.name.startswith(PRIVATE_PREFIX)


def loading_config(path: Path) -> dict[str, str]:
    """Return the lines that make a server start from the snapshot at `path`, and save there if told to."""
    return {"dir": str(path.parent.resolve()), "dbfilename": path.name}


def saving_config(path: Path) -> dict[str, str]:
    """Like `loading_config`, and the server also saves on SIGTERM. A failed save does not keep it alive."""
    return {**loading_config(path), "shutdown-on-sigterm": "save force"}


def _sockets_folder() -> Path:
    """Return TMPDIR, unless it is so deep that it would use up the 100 bytes of a socket's path."""
    return Path(tempfile.gettempdir() if len(tempfile.gettempdir()) < 45 else "/tmp")


def _users_folder() -> Path:
    """Return this user's folder for sockets. It stays, so that no other user can take a stopped run's address."""
    folder = _sockets_folder() / f"apex-user-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise StoreError(f"{folder} belongs to another user: have it removed, or set TMPDIR to a short path of yours")
    return folder


def _socket_url(folder: Path) -> str:
    return f"unix://{quote(str(folder / _SOCKET))}"


def _leave_note(host: str, port: int, scratch: Path, url: str) -> str:
    """Write what `apex.client` looks for, before the server listens. Hosts may share a home, so it is unique."""
    try:
        server_notes().mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, note = tempfile.mkstemp(prefix=f"{host}-{port}-", dir=server_notes())
        with os.fdopen(descriptor, "w") as file:
            file.write(url)
    except OSError as error:
        shutil.rmtree(scratch)
        raise StoreError(
            f"cannot write into {server_notes()} ({error.strerror}): set XDG_STATE_HOME, or add --password-file FILE"
        ) from None
    return note


def _config_line(name: str, value: str) -> str:
    escaped = "".join(chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\x{byte:02x}" for byte in value.encode())
    return f'{name} "{escaped}"\n'
