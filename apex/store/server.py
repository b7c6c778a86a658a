"""Starting a Redis server that is set up for replay."""

import logging
import os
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

from apex.errors import StoppedError, StoreError, UnreachableError
from apex.files import is_locked, try_lock
from apex.store.connection import Store
from apex.store.programs import find_server

log = logging.getLogger(__name__)

PRIVATE_PREFIX = "apex-private-"
"""Begins the name of the folder in which a private server has its socket."""

_BASE_CONFIG = {"save": "", "appendonly": "no", "maxmemory-policy": "noeviction", "loglevel": "warning"}
_LOCK = ".server.lock"

# A shell stands between us and the server, reading a pipe that only we hold open. However we end, kill -9
# included, the pipe closes, and the shell sends the server a signal ($1) and removes the scratch folder ($0). It
# repeats the signal, because a server that has only just started still ignores it, as the shell does.
_GUARD = """
trap '' HUP INT TERM
exec 3<&0
signal=$1; shift
"$@" </dev/null & server=$!
(read -r _ <&3; while kill -s "$signal" "$server"; do sleep 0.1; done) >/dev/null 2>&1 & watcher=$!
wait "$server" 2>/dev/null; status=$?
kill -9 "$watcher" 2>/dev/null
rm -rf "$0"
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
    flush. The server holds `lock` for as long as it lives.
    """

    def __init__(
        self,
        config: Mapping[str, str] | None = None,
        *,
        program: str | None = None,
        private: bool = False,
        lock: BinaryIO | None = None,
    ) -> None:
        program = program or find_server()
        # A socket's path may have about 100 bytes, which a deep TMPDIR would use up.
        parent = None if len(tempfile.gettempdir()) < 60 else "/tmp"
        scratch = Path(tempfile.mkdtemp(prefix=PRIVATE_PREFIX if private else "apex-", dir=parent))
        socket = scratch / "redis.sock"
        lines = {**_BASE_CONFIG, "port": "0", "dir": str(scratch), "unixsocket": str(socket), **(config or {})}
        (scratch / "redis.conf").write_text("".join(_config_line(*line) for line in lines.items()))
        self.url = f"unix://{quote(str(socket))}"
        if "requirepass" in lines:
            self.url += f"?password={quote(lines['requirepass'], safe='')}"
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the server)
        start = ["KILL", sys.executable, "-ISc", _WITHOUT_SIGNALS] if private else ["TERM"]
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
        """What it has logged, less its banner and its advice on tuning the machine."""
        descriptor = self._output.fileno()
        lines = os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace").splitlines()
        said = (line.partition(" # ")[2] or line.strip() for line in lines)
        return [line for line in said if line and not line.startswith(("WARNING", "Server initialized"))]

    def check_alive(self) -> None:
        if (status := self._guard.poll()) is None:
            return
        if status - 128 in signal.valid_signals():
            raise StoreError(f"the Redis server was killed by {signal.Signals(status - 128).name}")
        raise StoreError(f"the Redis server stopped with status {status}: {' '.join(self.complaints()[-2:])}")

    def shut_down(self, *, save: bool) -> None:
        """Saving and stopping are one step, so no write can come after the snapshot."""
        if self._guard.poll() != 0:  # Otherwise it had a SIGTERM of its own, and has saved.
            self.check_alive()
            with suppress(UnreachableError):  # Success is a closed connection.
                Store(self.url, reply_timeout=None).call("SHUTDOWN", "SAVE" if save else "NOSAVE")

    def close(self) -> None:
        self._guard.communicate()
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
    """The lock of the one server that may save into a folder. The one before it may still be saving."""
    began, has_said = time.monotonic(), False
    while not (lock := try_lock(folder / _LOCK)):
        if give_up():
            raise StoppedError(f"stopped while waiting for the last server of {folder}")
        if not has_said and time.monotonic() - began > 0.5:
            log.info("waiting for the last server of %s to save and stop", folder)
            has_said = True
        time.sleep(0.05)
    with lock:
        yield lock


def has_server(folder: Path) -> bool:
    return is_locked(folder / _LOCK)


def loading_config(path: Path) -> dict[str, str]:
    """Makes a server start from the snapshot at `path`, and save there if told to."""
    return {"dir": str(path.parent.resolve()), "dbfilename": path.name}


def saving_config(path: Path, every: float | None) -> dict[str, str]:
    """Makes it also save there on SIGTERM, and `every` so many seconds. A failed save does not keep it alive."""
    periodic = {"save": f"{max(1, round(every))} 1"} if every else {}
    return {**loading_config(path), "shutdown-on-sigterm": "save force", **periodic}


def _config_line(name: str, value: str) -> str:
    escaped = "".join(chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\x{byte:02x}" for byte in value.encode())
    return f'{name} "{escaped}"\n'
