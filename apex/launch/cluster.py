"""The launcher of actors on many hosts. Ray and Slurm differ only in the `Cluster` that reaches those hosts."""

import base64
import logging
import math
import pickle
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Protocol

from apex.envs.isolation import CodeBundle
from apex.errors import ApexError, StoppedError
from apex.launch.carrying import CarriedCode
from apex.launch.host import (
    SECONDS_BETWEEN_HEARTBEATS,
    SECONDS_TO_STOP,
    SECONDS_WITHOUT_SUPERVISOR,
    Lines,
    Message,
    decode,
    encode,
)
from apex.launch.launchers import Exit, Handle, show_line
from apex.launch.roles import RoleSpec
from apex.launch.versions import mismatch, versions
from apex.run.state import LiveRole

log = logging.getLogger(__name__)

_SECONDS_OF_SILENCE = SECONDS_WITHOUT_SUPERVISOR + SECONDS_TO_STOP + 5
"""By then, a host that is only cut off has ended its actors, so none runs beside its successor."""
_SECONDS_TO_ANSWER = 45.0
_SECONDS_BETWEEN_SEARCHES = 5.0
_LONGEST_PAUSE = 600.0
_BYTES_PER_ACTOR = 1 << 30


class Connection(Protocol):
    """A `Pipe` to one host, wherever its process runs."""

    def read(self) -> bytes:
        """Wait for output, which is empty at the end. Raises `ApexError` if the cluster knows why there is none."""

    def write(self, data: bytes) -> None: ...

    def close(self) -> None: ...


class Cluster(Protocol):
    shares_files: bool
    """Whether every host has this one's working folder."""

    def address(self) -> str:
        """Return the IP address at which the hosts reach this one."""

    def hosts(self) -> list[str]:
        """Return the names of the hosts that the run may use now."""

    def connect(self, host: str) -> Connection:
        """Start the program of `apex.launch.host` there, without waiting. Only the two may be able to write to it."""


class _Host:
    """One connection to a host, and the actors that run through it. Threads do the reading and the writing."""

    def __init__(self, name: str, connection: Connection, preparation: bytes) -> None:
        self.name = name
        self.actors: dict[int, _RemoteHandle] = {}
        self.failure = ""
        self.was_ready = False
        self.is_here = False
        """Whether the learner and the server run there too."""
        self.wants_neighbours = False
        self.cores = self.memory = 0
        self.silent_for = 0.0
        self.suspended: list[int] = []
        self._connection = connection
        self._preparation = preparation
        self._outbox = queue.SimpleQueue[bytes]()
        self._has_answered = threading.Event()
        self._has_ended = threading.Event()
        self._ending = threading.Lock()
        self._closer = threading.Thread(target=self._close, daemon=True)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._writer = threading.Thread(target=self._write, daemon=True)
        for thread in (self._reader, self._writer, self._closer):
            thread.start()

    @property
    def is_ready(self) -> bool:
        return self.was_ready and not self.failure

    def send(self, kind: str, **fields: object) -> None:
        self._outbox.put(encode(kind, **fields))

    def end(self, cause: str) -> None:
        """Give the host up, and have it stop. Only the first cause counts."""
        with self._ending:
            self.failure = self.failure or cause
        self._has_answered.set()
        self._has_ended.set()
        self._outbox.put(b"")

    def is_closed(self, timeout: float | None = 0) -> bool:
        self._closer.join(timeout)
        return not self._closer.is_alive()

    def _close(self) -> None:
        """Wait for the other threads too. After the cluster is left, a call of theirs would have Ray join it again."""
        self._has_ended.wait()
        self._connection.close()
        for thread in (self._reader, self._writer):
            thread.join(SECONDS_TO_STOP)

    def _read(self) -> None:
        lines = Lines()
        last_line = ""
        try:
            while data := self._connection.read():
                self.silent_for = 0
                for message in map(decode, lines.feed(data)):
                    self._receive(message)
                    last_line = message.get("line", "")
        except ApexError as error:
            last_line = str(error)
        self.end(last_line or "apex's process there has ended")

    def _receive(self, message: Message) -> None:
        match message:
            case {"apex": "hello"} if difference := mismatch(message["versions"], versions()):
                self.end(difference)
            case {"apex": "hello", "hostname": hostname, "cores": cores, "memory": memory}:
                self.is_here = hostname == socket.gethostname()
                self.cores, self.memory = cores, memory
                self._outbox.put(self._preparation)
                self._has_answered.set()
            case {"apex": "ready"}:
                self.was_ready = True
            case {"apex": "failed", "cause": cause}:
                self.end(cause)
            case {"apex": "output", "line": line}:
                show_line(f"[{self.name}] {line}")
            case {"apex": "suspended", "ids": ids}:
                self.suspended = ids
            case {"apex": "exit", "id": number, "exit": ended} if actor := self.actors.pop(number, None):
                actor.on_exit(Exit(*ended))

    def _write(self) -> None:
        self._has_answered.wait()
        while not self.failure:
            try:
                data = self._outbox.get(timeout=SECONDS_BETWEEN_HEARTBEATS)
            except queue.Empty:
                data = encode("alive")
            if not self.failure:
                self._connection.write(data)


@dataclass(eq=False)
class _RemoteHandle:
    """An actor on some host. While it has none, it waits for the launcher to place it."""

    number: int
    spec: RoleSpec
    place: _Host | None = None
    is_moving: bool = False
    """Whether it has been told to stop only so as to start on another host."""
    _exit: Exit | None = None
    _lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def host(self) -> str:
        return self.place.name if self.place else ""

    def wait(self, timeout: float) -> Exit | None:
        deadline = time.monotonic() + timeout
        while True:
            if self.place and self.place.failure:
                self._exit = self._exit or Exit(1, last_line="its host was lost")
            if self._exit or time.monotonic() >= deadline:
                return self._exit
            time.sleep(0.02)

    def is_suspended(self) -> bool:
        place = self.place
        return place is not None and self.number in place.suspended

    def stop(self) -> None:
        self._tell("stop", signal.SIGTERM)

    def kill(self) -> None:
        self._tell("kill", signal.SIGKILL)
        self._exit = self.wait(3) or Exit(-signal.SIGKILL)

    def move(self) -> None:
        with self._lock:
            self.stop()
            self.is_moving = True

    def on_exit(self, ended: Exit) -> None:
        with self._lock:
            if self.is_moving:
                self.place = None
                self.is_moving = False
            else:
                self._exit = self._exit or ended

    def _tell(self, kind: str, number: int) -> None:
        with self._lock:
            self.is_moving = False
            if self.place:
                self.place.send(kind, id=self.number)
            else:
                self._exit = self._exit or Exit(-number)


class ClusterLauncher:
    """Spreads actors over a cluster's hosts, as those come and go. Only one thread may call it.

    With a number of `actors`, it spreads those evenly. Otherwise each host is due one, or more if that one wants
    neighbours. `room` says how many, from the host's cores and whether it is this one. Every host is sent the `code`
    once, and tries the server at `url`.
    """

    def __init__(
        self, cluster: Cluster, url: str, code: CarriedCode, *, actors: int | None, room: Callable[[int, bool], int]
    ) -> None:
        self._url = url
        self._room = room
        self._cluster = cluster
        self._actors = actors
        pickled = base64.b64encode(pickle.dumps(code)).decode()
        self._preparation = encode("prepare", url=url, code=pickled, shares_files=cluster.shares_files)
        self._hosts: dict[str, _Host] = {}
        self._lost: dict[str, _Loss] = {}
        self._handles: list[_RemoteHandle] = []
        self._numbers = count()
        self._searched_at = -math.inf
        self._looked_at = time.monotonic()

    @property
    def actors_due(self) -> int:
        return sum(self._shares().values()) if self._actors is None else self._actors

    def wait_for_hosts(self, should_stop: Callable[[], bool]) -> None:
        """Wait until every host is ready, or some are and the others take long. Raises the errors of all that fail."""
        patience = time.monotonic() + _SECONDS_TO_ANSWER
        has_warned = False
        while True:
            self._connect_to_new_hosts()
            self._give_up_silent_hosts()
            starting = [host.name for host in self._hosts.values() if not (host.was_ready or host.failure)]
            is_late = time.monotonic() > patience
            if is_late and starting and not has_warned:
                log.warning("no answer yet from %s, which may be busy: it joins when it answers", ", ".join(starting))
                has_warned = True
            if is_late or not starting:
                if failures := [f"{host.name}: {host.failure}" for host in self._hosts.values() if host.failure]:
                    raise ApexError(f"cannot start actors on {'; nor on '.join(failures)}")
                if self._ready():
                    return log.info("hosts for actors: %s", ", ".join(host.name for host in self._ready()))
            if should_stop():
                raise StoppedError("stopped while waiting for the cluster's hosts")
            time.sleep(0.1)

    def start(self, spec: RoleSpec, code: CodeBundle) -> Handle:
        """The hosts have the code already."""
        handle = _RemoteHandle(next(self._numbers), replace(spec, url=self._url))
        self._handles.append(handle)
        self._place_actors()
        return handle

    def update(self, live_roles: Mapping[str, LiveRole]) -> None:
        """Follow the hosts and the actors' heartbeats. Call this several times a second."""
        self._give_up_silent_hosts()
        self._forget_lost_hosts()
        self._connect_to_new_hosts()
        for handle in self._handles:
            role = live_roles.get(handle.spec.name)
            if (place := handle.place) and role and role.heartbeat.get("wants_neighbours"):
                place.wants_neighbours = True
        self._place_actors()
        self._move_an_actor()

    def close(self) -> None:
        for host in self._hosts.values():
            host.end("the run has ended")
        for host in (*self._hosts.values(), *(loss.host for loss in self._lost.values())):
            host.is_closed(timeout=None)

    def _ready(self) -> list[_Host]:
        return [host for host in self._hosts.values() if host.is_ready]

    def _shares(self) -> dict[_Host, int]:
        """Return how many actors each host is due. A remainder stays where it is, or else goes beside the learner."""
        hosts = sorted(self._ready(), key=lambda host: (-len(host.actors), not host.is_here))
        if self._actors is None:
            return {host: self._with_neighbours(host) if host.wants_neighbours else 1 for host in hosts}
        return {host: len(range(index, self._actors, len(hosts))) for index, host in enumerate(hosts)}

    def _with_neighbours(self, host: _Host) -> int:
        return max(1, min(self._room(host.cores, host.is_here), host.memory // _BYTES_PER_ACTOR))

    def _place_actors(self) -> None:
        self._handles = [handle for handle in self._handles if handle.wait(0) is None]
        for handle in self._handles:
            if handle.place is None and (shares := self._shares()):
                host = min(shares, key=lambda host: len(host.actors) - shares[host])
                handle.place = host
                host.actors[handle.number] = handle
                spec = replace(handle.spec, actors_on_host=max(shares[host], len(host.actors)))
                host.send("start", id=handle.number, spec=spec.to_json())

    def _move_an_actor(self) -> None:
        """Move one from a host that took in another's actors to a host that lacks some."""
        shares = self._shares()
        if len(self._handles) < self.actors_due or any(handle.is_moving for handle in self._handles):
            return
        lacking = [host for host in shares if len(host.actors) < shares[host]]
        spare = [actor for host in shares for actor in list(host.actors.values())[shares[host] :]]
        if lacking and spare:
            log.info("moving %s from %s to %s", spare[-1].spec.name, spare[-1].host, lacking[0].name)
            spare[-1].move()

    def _connect_to_new_hosts(self) -> None:
        now = time.monotonic()
        if now - self._searched_at < _SECONDS_BETWEEN_SEARCHES:
            return
        self._searched_at = now
        for name in self._cluster.hosts():
            loss = self._lost.get(name)
            if name not in self._hosts and (loss is None or (now > loss.retry_at and loss.host.is_closed())):
                self._hosts[name] = _Host(name, self._cluster.connect(name), self._preparation)

    def _give_up_silent_hosts(self) -> None:
        now = time.monotonic()
        elapsed = min(1.0, now - self._looked_at)  # A scheduler may suspend the whole job.
        self._looked_at = now
        for host in self._ready():
            host.silent_for += elapsed
            if host.silent_for > _SECONDS_OF_SILENCE:
                host.end(f"it has been silent for {_SECONDS_OF_SILENCE:g} s")

    def _forget_lost_hosts(self) -> None:
        """Warn of each, and try it again later, with a pause that doubles while it does not come back."""
        for host in [host for host in self._hosts.values() if host.failure]:
            del self._hosts[host.name]
            earlier = None if host.was_ready else self._lost.get(host.name)
            if earlier is None or earlier.host.was_ready:
                log.warning("%s %s: %s", "lost" if host.was_ready else "cannot use", host.name, host.failure)
            pause = min(2 * earlier.pause, _LONGEST_PAUSE) if earlier else _SECONDS_BETWEEN_SEARCHES
            self._lost[host.name] = _Loss(host, pause, time.monotonic() + pause)


@dataclass(frozen=True)
class _Loss:
    host: _Host
    pause: float
    retry_at: float
