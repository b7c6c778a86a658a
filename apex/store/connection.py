"""A connection to Redis, or to a Redis Cluster, that retries deliberately and explains its failures."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from itertools import islice
from random import SystemRandom
from typing import Any, Generic, NamedTuple, TypeVar

from redis import exceptions

from apex.errors import ApexError, NotFoundError, ReplacedError, StoreError, UnreachableError
from apex.store.address import connection_options, without_password
from apex.store.topology import Argument, Command, Node, Topology

log = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_FOR_A_MOVE = 10.0
_SCRIPT_ERRORS: dict[str, type[ApexError]] = {"APEX_MISSING": NotFoundError, "APEX_REPLACED": ReplacedError}


class Request(NamedTuple, Generic[T]):
    """Commands, and how to read their replies. Several requests can share a round trip."""

    commands: list[Command]
    parse: Callable[[list[Any]], T]


class Script:
    """One atomic operation, loaded from the `lua` folder of the package that owns it.

    `prelude` names a file of shared definitions, which is put after the `#!lua` line.
    """

    def __init__(self, package: str, name: str, *, prelude: str | None = None) -> None:
        folder = resources.files(package) / "lua"
        header, _, body = (folder / f"{name}.lua").read_text().partition("\n")
        shared = (folder / f"{prelude}.lua").read_text() if prelude else ""
        self.source = "\n".join([header, shared, body])
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()

    def command(self, keys: Sequence[str], *arguments: Argument) -> Command:
        call = _ScriptCall(("EVALSHA", self.sha, len(keys), *keys, *arguments))
        call.source = self.source
        return call


class _ScriptCall(tuple[Argument, ...]):
    """An EVALSHA command that keeps its script's text."""

    source: str


def _with_source(command: Command) -> Command:
    """The same command, for a server that does not know its script yet."""
    return ("EVAL", command.source, *command[2:]) if isinstance(command, _ScriptCall) else command


class Store:
    """Sends commands, and sends them again after a broken connection. Safe to share between threads.

    Everything sent through a store must therefore be harmless to repeat. `retry_timeout` is how many seconds
    one command may wait for the server (`inf` is allowed), and `give_up` can end that wait early.
    """

    def __init__(
        self,
        url: str,
        *,
        retry_timeout: float = 0,
        reply_timeout: float | None = 5,
        give_up: Callable[[], bool] = lambda: False,
    ) -> None:
        self.topology = Topology(
            {"socket_timeout": reply_timeout, "socket_connect_timeout": 3} | connection_options(url)
        )
        self._give_up = give_up
        self._given_up: UnreachableError | None = None
        self.was_primary = False
        self.url = url
        self.address = without_password(url)
        self.retry_timeout = retry_timeout

    def call(self, *command: Argument) -> Any:
        return self.pipeline([command])[0]

    def run(self, script: Script, keys: Sequence[str], *arguments: Argument) -> Any:
        return self.pipeline([script.command(keys, *arguments)])[0]

    def ask(self, request: Request[T]) -> T:
        return request.parse(self.pipeline(request.commands))

    def pipeline(self, commands: Sequence[Command], node: Node | None = None) -> list[Any]:
        """Run commands in one round trip: in order on each server, and on several servers at once."""
        return self._finish(_RoundTrip(self.topology, commands, node))

    def start(self, requests: Sequence[Request[T]]) -> Callable[[], list[T]]:
        """Send the requests, and leave the servers to work. Call the result, once, to wait for their answers."""
        round_trip = _RoundTrip(self.topology, [command for request in requests for command in request.commands])
        if not self._given_up:
            round_trip.send()

        def answers() -> list[T]:
            replies = iter(self._finish(round_trip))
            return [request.parse(list(islice(replies, len(request.commands)))) for request in requests]

        return answers

    def primaries(self) -> dict[Node, dict[str, str]]:
        """Find each server that holds data, with its INFO."""
        if not self.topology.is_cluster:
            info = _parse_info(self.call("INFO"))
            if info.get("cluster_enabled") != "1":
                self.was_primary |= info.get("role") != "slave"
                return {self.topology.primaries[0]: info}
        self.was_primary = True
        self.call("CLUSTER", "SLOTS")  # If that is refused, this says why.
        self.topology.discover()
        return {node: _parse_info(self.pipeline([("INFO",)], node)[0]) for node in self.topology.primaries}

    def memory(self) -> dict[str, int]:
        """Sum the memory of all primaries, in bytes. `maxmemory` is 0 if any has no limit."""
        infos = self.primaries().values()
        names = ("used_memory", "maxmemory", "total_system_memory")
        sizes = {name: [int(info.get(name, 0)) for info in infos] for name in names}
        return {name: sum(values) if all(values) else 0 for name, values in sizes.items()}

    def scan(self, pattern: str) -> Iterator[bytes]:
        for node in self.primaries():
            cursor = None
            while cursor != b"0":
                ((cursor, keys),) = self.pipeline([("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)], node)
                yield from keys

    def check_server(self) -> None:
        """Refuse a server on which the replay could not keep its promises."""
        for info in self.primaries().values():
            version = info.get("redis_version", "0")
            if int(version.split(".")[0]) < 7:
                raise StoreError(f"{self.address} runs Redis {version}: apex needs Redis 7.0 or later, or Valkey")
            if info.get("maxmemory_policy", "").startswith("allkeys"):
                raise StoreError(
                    f"{self.address} would silently evict replay data (maxmemory-policy "
                    f"{info['maxmemory_policy']}): set the policy to noeviction, or use `apex server`"
                )

    def close(self) -> None:
        self.topology.close()

    def _finish(self, round_trip: "_RoundTrip") -> list[Any]:
        """Wait for the replies. After a temporary failure, resend with a growing pause until the timeout."""
        if self._given_up:  # A process that is stopping must not sit through one timeout after another.
            raise self._given_up
        failing_since = None
        has_warned = False
        pause = 0.02
        while failure := round_trip.receive():
            node, error = failure
            if isinstance(error, exceptions.NoScriptError):
                round_trip.commands = [_with_source(command) for command in round_trip.commands]
                continue
            if not _is_temporary(error, was_primary=self.was_primary):
                raise _explain(error, self.address) from None
            if _is_failing_over(error):
                node.drop_idle_connections()  # The address may lead to the new primary by now.
            failing_since = failing_since or time.monotonic()
            waited = time.monotonic() - failing_since
            if self.topology.addresses or _is_moving(error):
                self.topology.discover(avoid=None if _is_moving(error) else node)
            if not (_is_moving(error) and waited < _SECONDS_FOR_A_MOVE):
                self._check_timeout(error, waited)
                if not has_warned:
                    log.warning("waiting for Redis at %s (%s)", self.address, error)
                    has_warned = True
            time.sleep(pause * SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, 0.5)
        if has_warned:
            log.info("connected to Redis at %s", self.address)
        return round_trip.replies

    def _check_timeout(self, error: exceptions.RedisError, waited: float) -> None:
        unreachable = UnreachableError(
            _explain(error, self.address)
            if _is_failing_over(error)
            else f"cannot reach Redis at {self.address} ({error}): check the address, or run `apex server`"
        )
        if self._give_up():
            self._given_up = unreachable
        if self._given_up or waited >= self.retry_timeout:
            raise unreachable from None


class _RoundTrip:
    """Commands on their way. If one fails, all that went to its server are sent again, and no others."""

    def __init__(self, topology: Topology, commands: Sequence[Command], node: Node | None = None) -> None:
        self.commands = commands
        self.replies: list[Any] = [None] * len(commands)
        self._topology = topology
        self._node = node
        self._unsent = list(range(len(commands)))
        self._sent: list[tuple[Node, list[int], Callable[[], list[Any]]]] = []

    def send(self) -> None:
        unsent = sorted(self._unsent)
        self._unsent = []
        if self._node not in self._topology.primaries:  # None was named, or it has failed over.
            self._node = None
        commands = [self.commands[position] for position in unsent]
        routes = {self._node: range(len(commands))} if self._node else self._topology.route(commands)
        for node, indices in routes.items():
            receive = node.send([commands[index] for index in indices])
            self._sent.append((node, [unsent[index] for index in indices], receive))

    def receive(self) -> tuple[Node, exceptions.RedisError] | None:
        """Send what is unsent, and wait for every reply. Returns a failure, if there was one."""
        if self._unsent:
            self.send()
        failure = None
        while self._sent:
            node, positions, receive = self._sent.pop()
            try:
                for position, reply in zip(positions, receive(), strict=True):
                    self.replies[position] = reply
            except exceptions.RedisError as error:
                self._unsent += positions
                failure = node, error
        return failure


def _is_moving(error: exceptions.RedisError) -> bool:
    """Whether a slot is elsewhere, or on its way. A script needs all of its keys, so ASK is waited out too."""
    return isinstance(error, exceptions.AskError | exceptions.TryAgainError)


def _is_failing_over(error: exceptions.RedisError) -> bool:
    """Whether the server is a replica, or a primary that lacks its replicas. Either is so during a failover."""
    return isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError) or "NOREPLICAS " in str(error)


def _is_temporary(error: exceptions.RedisError, *, was_primary: bool) -> bool:
    """Whether waiting may mend an error. A replica that was never seen as a primary is just a wrong address."""
    if _is_failing_over(error):
        return was_primary
    if isinstance(error, exceptions.AuthenticationError) or "CERTIFICATE_VERIFY_FAILED" in str(error):
        return False  # Both come as a ConnectionError.
    outages = exceptions.ConnectionError | exceptions.TimeoutError | exceptions.ClusterDownError
    return isinstance(error, outages) or _is_moving(error) or "BUSY " in str(error)


def _explain(error: exceptions.RedisError, address: str) -> ApexError:
    """Turn a server's error into one that names the cause and the remedy."""
    code, _, message = str(error).partition(" ")
    if code in _SCRIPT_ERRORS:
        return _SCRIPT_ERRORS[code](f"{message} ({address})")
    if isinstance(error, exceptions.AuthenticationError):
        cause = (
            "refused the login: put the right password in the URL, as redis://:password@host. "
            "An `apex server` without --password-file lets in only the user who started it"
        )
    elif "CERTIFICATE_VERIFY_FAILED" in str(error) and "mismatch" in str(error):
        cause = f"has a certificate for another name ({error}): use that name, and let a cluster announce it"
    elif "CERTIFICATE_VERIFY_FAILED" in str(error):
        cause = f"has a certificate that is not trusted ({error}): name its authority with ?ssl_ca_certs=FILE"
    elif (
        isinstance(error, exceptions.NoPermissionError) or "ACL failure" in str(error) or "The user exec" in str(error)
    ):
        cause = f"does not give this user enough rights ({error}): docs/deployment.md lists them"
    elif isinstance(error, exceptions.OutOfMemoryError):
        cause = "is out of memory: raise its maxmemory, or use a smaller replay capacity"
    elif isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError):
        cause = "is a read-only replica: connect to its primary"
    elif "NOREPLICAS " in str(error):
        cause = "refuses writes because it has too few replicas: start them, or lower its min-replicas-to-write"
    elif "MISCONF" in str(error):
        cause = "refuses writes because it cannot save: check the space and permissions of its folder"
    else:
        cause = f"refused a command: {error}"
    return StoreError(f"Redis at {address} {cause}")


def _parse_info(reply: bytes) -> dict[str, str]:
    return dict(line.split(":", 1) for line in reply.decode(errors="replace").splitlines() if ":" in line)


def as_dict(reply: Sequence[bytes]) -> dict[str, bytes]:
    """The fields of a hash or a stream entry, which Redis sends as a flat list."""
    return {name.decode(): value for name, value in zip(reply[::2], reply[1::2], strict=True)}
