"""Finding and starting a Redis server that is set up for replay."""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from apex.store.connection import Store
from apex.store.errors import StoreError, UnreachableError

_BASE_CONFIG = {"save": "", "appendonly": "no", "maxmemory-policy": "noeviction", "loglevel": "warning"}

# A shell stands between us and the server, reading a pipe that only we hold open. However we end, kill -9
# included, the pipe closes, and the shell stops the server and removes the scratch folder ($0). It repeats
# the signal, because a server that has only just started still ignores it, as the shell does.
_GUARD = """
trap '' HUP INT TERM
exec 3<&0
"$@" </dev/null & server=$!
(read -r _ <&3; while kill "$server"; do sleep 0.1; done) >/dev/null 2>&1 & watcher=$!
wait "$server"; status=$?
kill -9 "$watcher" 2>/dev/null
rm -rf "$0"
exit "$status"
"""


def find_server() -> str:
    """The server on PATH, or else the one that the set-up script put in the virtual environment."""
    for folder in (None, Path(sys.prefix, "bin")):
        for name in ("redis-server", "valkey-server"):
            if (found := shutil.which(name, path=folder)) and _is_recent(found):
                return found
    raise StoreError(f"found no redis-server or valkey-server of version 7 or later: run `{_install_command()}`")


def _is_recent(program: str) -> bool:
    banner = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
    version = re.search(r"v=(\d+)", banner)
    return version is not None and int(version[1]) >= 7


def _install_command() -> str:
    for conda in ("micromamba", "conda"):
        if shutil.which(conda):
            return f"{conda} install -c conda-forge redis-server"
    if shutil.which("brew") or sys.platform == "darwin":
        return "brew install redis"
    return "sudo dnf install valkey" if shutil.which("dnf") else "sudo apt-get install redis-server"


class LocalServer:
    """A server that cannot outlive this process. It always listens on a private socket, `url`.

    `config` holds lines of redis.conf. They go through a file, so a password is on no command line.
    """

    def __init__(self, config: Mapping[str, str] | None = None) -> None:
        program = find_server()
        # A socket's path may have about 100 bytes, which a deep TMPDIR would use up.
        parent = None if len(tempfile.gettempdir()) < 60 else "/tmp"
        scratch = Path(tempfile.mkdtemp(prefix="apex-", dir=parent))
        socket = scratch / "redis.sock"
        lines = {**_BASE_CONFIG, "port": "0", "dir": str(scratch), "unixsocket": str(socket), **(config or {})}
        (scratch / "redis.conf").write_text("".join(_config_line(*line) for line in lines.items()))
        self.url = f"unix://{quote(str(socket))}"
        if "requirepass" in lines:
            self.url += f"?password={quote(lines['requirepass'], safe='')}"
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the server)
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(scratch), program, str(scratch / "redis.conf")],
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

    def check_alive(self) -> None:
        if self._guard.poll() is not None:
            self._output.seek(0)
            lines = self._output.read().decode(errors="replace").strip().splitlines()
            causes = [line.partition(" # ")[2] or line for line in lines[-2:]]
            raise StoreError(f"the Redis server stopped with status {self._guard.returncode}: {' '.join(causes)}")

    def shut_down(self, *, save: bool) -> None:
        """Saving and stopping are one step, so no write can come after the snapshot."""
        if self._guard.poll() != 0:  # Otherwise it had a SIGTERM of its own, and has saved.
            self.check_alive()
            with suppress(UnreachableError):  # Success is a closed connection.
                Store(self.url, reply_timeout=None).call("SHUTDOWN", "SAVE" if save else "NOSAVE")

    def stop(self) -> None:
        self._guard.communicate()
        self._output.close()


def loading_config(path: Path) -> dict[str, str]:
    """Makes a server start from the snapshot at `path`, and save there if told to."""
    return {"dir": str(path.parent.resolve()), "dbfilename": path.name}


def saving_config(path: Path, every: float | None) -> dict[str, str]:
    """Makes it also save there on SIGTERM, and `every` so many seconds. A failed save does not keep it alive."""
    periodic = {"save": f"{max(1, round(every))} 1"} if every else {}
    return {**loading_config(path), "shutdown-on-sigterm": "save force", **periodic}


@contextmanager
def local_server(config: Mapping[str, str] | None = None) -> Iterator[LocalServer]:
    server = LocalServer(config)
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.stop()


def _config_line(name: str, value: str) -> str:
    escaped = "".join(chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\x{byte:02x}" for byte in value.encode())
    return f'{name} "{escaped}"\n'
