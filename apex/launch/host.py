"""The program that a cluster runs on each host. It starts and stops roles there, as the supervisor tells it to.

The two exchange lines of JSON over its standard input and output, which Ray or `srun` carries. It first tells its
versions, and is sent a pickle only if they agree. When its input ends or falls silent, it stops its roles and exits.

    to the host:    prepare(url, code, shares_files), start(id, spec), stop(id), kill(id), alive
    from the host:  hello(versions, hostname, cores, memory), ready, failed(cause), output(line), suspended(ids),
                    exit(id, exit)
"""

import base64
import json
import os
import pickle
import select
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from apex.core.host import cores, free_memory
from apex.envs.isolation import CodeBundle
from apex.errors import ApexError
from apex.launch.carrying import CarriedCode
from apex.launch.launchers import Handle, LocalLauncher
from apex.launch.roles import RoleSpec
from apex.launch.versions import versions
from apex.store.connection import Store

Message = dict[str, Any]

SECONDS_BETWEEN_HEARTBEATS = 1.0
SECONDS_WITHOUT_SUPERVISOR = 15.0
SECONDS_TO_STOP = 10.0

_TICK = 0.1
_MARK = b'{"apex": '


def encode(kind: str, **fields: object) -> bytes:
    return json.dumps({"apex": kind, **fields}).encode() + b"\n"


def decode(line: bytes) -> Message:
    """Read a message. Any other line, such as an error of Python or of `srun`, counts as output."""
    if line.startswith(_MARK):
        with suppress(ValueError):
            return dict(json.loads(line))
    return {"apex": "output", "line": line.decode(errors="replace").rstrip()}


class Lines:
    """Cuts a stream of bytes into lines."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def feed(self, data: bytes) -> Iterator[bytes]:
        *ends, rest = data.split(b"\n")
        for end in ends:
            yield b"".join([*self._parts, end])
            self._parts = []
        self._parts.append(rest)


class _Host:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._launcher = LocalLauncher(show=lambda line: self._send("output", line=line))
        self._code = CodeBundle()
        self._roles: dict[int, Handle] = {}
        self._sending = threading.Lock()

    def serve(self) -> None:
        self._send("hello", versions=versions(), hostname=socket.gethostname(), cores=cores(), memory=free_memory())
        lines = Lines()
        silent_for = reported_at = 0.0
        while silent_for < SECONDS_WITHOUT_SUPERVISOR:
            silent_for += _TICK  # Not by the clock, since a scheduler may suspend the whole job.
            if select.select([0], [], [], _TICK)[0]:
                if not (data := os.read(0, 1 << 20)):
                    return
                silent_for = 0
                for line in lines.feed(data):
                    self._obey(decode(line))
            self._report_exits()
            if time.monotonic() - reported_at > SECONDS_BETWEEN_HEARTBEATS:
                self._send("suspended", ids=[number for number, role in self._roles.items() if role.is_suspended()])
                reported_at = time.monotonic()
        self._send("failed", cause=f"it has heard nothing of the supervisor for {SECONDS_WITHOUT_SUPERVISOR:g} s")

    def close(self) -> None:
        for role in self._roles.values():
            role.stop()
        deadline = time.monotonic() + SECONDS_TO_STOP
        for role in self._roles.values():
            if role.wait(deadline - time.monotonic()) is None:
                role.kill()
        self._report_exits()
        self._launcher.close()

    def _obey(self, message: Message) -> None:
        match message:
            case {"apex": "prepare", "url": url, "code": code, "shares_files": shares_files}:
                try:
                    self._prepare(url, pickle.loads(base64.b64decode(code)), shares_files)
                except (ApexError, OSError) as error:
                    self._send("failed", cause=str(error))
            case {"apex": "start", "id": number, "spec": spec}:
                self._roles[number] = self._launcher.start(RoleSpec.from_json(spec), self._code)
            case {"apex": "stop", "id": number} if number in self._roles:
                self._roles[number].stop()
            case {"apex": "kill", "id": number} if number in self._roles:
                self._roles[number].kill()

    def _prepare(self, url: str, carried: CarriedCode, shares_files: bool) -> None:
        """Unpack the code, go where the user's relative paths lead to the same files, and try the server."""
        self._code = carried.unpack(self._scratch)
        folder = carried.working_folder if shares_files else carried.locate(self._scratch, carried.working_folder)
        os.chdir(folder if folder.is_dir() else self._scratch)
        with closing(Store(url)) as store:
            store.check_server()
        self._send("ready")

    def _report_exits(self) -> None:
        for number, role in list(self._roles.items()):
            if ended := role.wait(0):
                self._send("exit", id=number, exit=ended)
                del self._roles[number]

    def _send(self, kind: str, **fields: object) -> None:
        unsent = encode(kind, **fields)
        with self._sending, suppress(OSError):  # If the supervisor is gone, the input ends too.
            while unsent:
                unsent = unsent[os.write(1, unsent) :]


def main() -> None:
    # A scheduler signals all processes at once, and kills the roles as soon as this one has exited.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    with tempfile.TemporaryDirectory(prefix="apex-code-") as scratch, closing(_Host(Path(scratch).resolve())) as host:
        host.serve()


if __name__ == "__main__":
    main()
