"""A writer in a process of its own: the actor's end of their socket, and the process itself.

The actor sends one message that says which lease to write under, then flushes, then an empty message.
The process answers each flush with an empty message once it is stored, or with an error and then exits.
"""

import json
import logging
import math
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from apex import errors
from apex.actor.writer import Flush, Writer
from apex.core.host import is_orphaned, start_module
from apex.envs.watchdog import CallBoard, own_board
from apex.errors import ApexError, NotFoundError
from apex.run.lease import RENEW_SECONDS, Lease
from apex.run.state import Run
from apex.store.connection import Store

_MAX_IN_FLIGHT = 4
_GRACE_SECONDS = 3.0
_ERRORS = {kind.__name__: kind for kind in (errors.NotFoundError, errors.ReplacedError, errors.UnreachableError)}


class WriterProcess:
    """`submit` returns at once, unless several flushes are still unanswered. It raises what the writer raised."""

    def __init__(self, lease: Lease, stop: threading.Event) -> None:
        ours, theirs = socket.socketpair()
        with suppress(OSError):  # With room for a flush of frames, sending does not wait. The system may allow less.
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        self._channel = Connection(ours.detach())
        self._stop = stop
        self._in_flight = 0
        self._failure: ApexError | None = None
        with theirs:
            files = [theirs.fileno(), own_board().descriptor]
            self._process = start_module(__name__, *files, pass_fds=files, stdin=subprocess.DEVNULL)
        run = lease.run
        address = {"url": run.store.url, "patience": run.store.patience, "name": run.name, "uid": run.uid}
        address["nodes"] = run.store.topology.addresses
        self._send(json.dumps({**address, "member": lease.member, "generation": lease.generation}).encode())

    def submit(self, flush: Flush) -> None:
        self._read_answers(timeout=0)
        while self._in_flight >= _MAX_IN_FLIGHT and not self._stop.is_set():
            self._read_answers(timeout=0.1)
        self._send(flush.to_bytes())
        self._in_flight += 1

    def close(self) -> None:
        """Returns once everything is stored and the lease is released."""
        try:
            self._send(b"")
            while self._in_flight:
                self._read_answers(timeout=0.1)
        finally:
            self._channel.close()
            self._process.wait()

    def _send(self, message: bytes) -> None:
        with suppress(OSError):  # The writer has exited. Reading will tell why.
            self._channel.send_bytes(message)

    def _read_answers(self, timeout: float) -> None:
        while not self._failure and self._in_flight and self._channel.poll(timeout):
            try:
                if answer := self._channel.recv_bytes():
                    kind, message = json.loads(answer)
                    self._failure = _ERRORS.get(kind, ApexError)(message)
            except (EOFError, OSError):
                self._failure = ApexError(f"the writer process died with status {self._process.wait()}")
            self._in_flight -= 1
            timeout = 0
        if self._failure:
            raise self._failure


class _Inbox:
    """Reads the socket on a thread, so that the actor's sends never wait for Redis."""

    def __init__(self, channel: Connection) -> None:
        self.messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.actor = psutil.Process(os.getppid())
        self._channel = channel
        self._closed_at = math.inf
        threading.Thread(target=self._read, daemon=True).start()

    def is_overdue(self) -> bool:
        """Whether the actor is gone, and has been for too long to go on waiting for Redis."""
        return time.monotonic() > self._closed_at + _GRACE_SECONDS

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while self._channel.poll(0.5) or not is_orphaned():
                if self._channel.poll():
                    if not (message := self._channel.recv_bytes()):
                        break
                    self.messages.put(message)
        self._closed_at = time.monotonic()
        self.messages.put(b"")


def _serve(channel: Connection, actors_calls: CallBoard) -> None:
    setup = json.loads(channel.recv_bytes())
    logging.basicConfig(format=f"{setup['member']}'s writer: %(message)s", level=logging.INFO)
    inbox = _Inbox(channel)
    store = Store(setup["url"], patience=setup["patience"], give_up=inbox.is_overdue)
    store.was_primary = True  # The actor has just claimed its lease there.
    store.topology.join(setup["nodes"])
    run = Run.open(store, setup["name"])
    if run.uid != setup["uid"]:
        raise NotFoundError(f"run {run.name!r} was replaced by another of that name")
    writer = Writer(Lease(run, setup["member"], setup["generation"]))
    while True:
        try:
            messages = [inbox.messages.get(timeout=RENEW_SECONDS)]
        except queue.Empty:
            # However long a step takes, the actor is alive. One that is frozen may be replaced.
            with suppress(psutil.NoSuchProcess):
                if inbox.actor.status() != psutil.STATUS_STOPPED:
                    writer.keep_alive(actors_calls.awaited)
            continue
        # A writer that has fallen behind, as on a slow network, stores all that waits in one round trip.
        messages += [inbox.messages.get() for _ in range(inbox.messages.qsize())]
        if flushes := [Flush.from_message(memoryview(message)) for message in messages if message]:
            writer.submit(Flush.merged(flushes))
        with suppress(OSError):  # What a killed actor had handed over is still stored.
            for _ in flushes:
                channel.send_bytes(b"")
        if not messages[-1]:
            return writer.close()


def _main() -> None:
    # A signal to the whole group must leave the writer running, to store the actor's last flush.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    channel = Connection(int(sys.argv[1]))
    try:
        _serve(channel, CallBoard(int(sys.argv[2])))
    except ApexError as error:
        with suppress(OSError):
            channel.send_bytes(json.dumps([type(error).__name__, str(error)]).encode())
        sys.exit(1)


if __name__ == "__main__":
    _main()
