"""A connection to Redis that retries deliberately and explains its failures."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import hiredis
import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from apex.store.address import connection_options, without_password
from apex.store.errors import ApexError, NotFoundError, ReplacedError, StoreError, UnreachableError
from apex.store.lua import Script

log = logging.getLogger(__name__)

Argument = bytes | str | int | float
Command = Sequence[Argument]
T = TypeVar("T")

_pack: Callable[[Any], bytes] = hiredis.pack_command
_SCRIPT_ERRORS: dict[str, type[ApexError]] = {"APEX_MISSING": NotFoundError, "APEX_REPLACED": ReplacedError}


class Store:
    """Sends commands, and sends them again after a broken connection. Safe to share between threads.

    Everything sent through a store must therefore be harmless to repeat. `patience` is how many seconds
    one command may wait for the server (`inf` is allowed), and `give_up` can end that wait early.
    """

    def __init__(
        self,
        url: str,
        *,
        patience: float = 0,
        reply_timeout: float | None = 5,
        give_up: Callable[[], bool] = lambda: False,
    ) -> None:
        options = {"socket_timeout": reply_timeout, "socket_connect_timeout": 3} | connection_options(url)
        # redis-py would otherwise resend on its own, and RESP3 would change the shape of replies.
        self._pool = redis.ConnectionPool(**options, protocol=2, retry=Retry(NoBackoff(), 0))  # type: ignore[arg-type]
        self._give_up = give_up
        self._given_up: UnreachableError | None = None
        self.url = url
        self.address = without_password(url)
        self.patience = patience

    def call(self, *command: Argument) -> Any:
        return self.pipeline([command])[0]

    def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        """Run commands in order, in one round trip."""
        return self._retry(lambda: self._send(commands))

    def run(self, script: Script, keys: Sequence[str], *arguments: Argument) -> Any:
        def send() -> Any:
            try:
                return self._send([("EVALSHA", script.sha, len(keys), *keys, *arguments)])[0]
            except exceptions.NoScriptError:
                return self._send([("EVAL", script.source, len(keys), *keys, *arguments)])[0]

        return self._retry(send)

    def info(self) -> dict[str, str]:
        lines = self.call("INFO").decode(errors="replace").splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def check_server(self) -> None:
        """Refuse a server on which the replay could not keep its promises."""
        info = self.info()
        version = info.get("redis_version", "0")
        if int(version.split(".")[0]) < 7:
            raise StoreError(f"{self.address} runs Redis {version}: apex needs Redis 7.0 or later, or Valkey")
        if info.get("cluster_enabled") == "1":
            raise StoreError(f"{self.address} is a Redis Cluster node: apex needs a single server")
        if info.get("maxmemory_policy", "").startswith("allkeys"):
            raise StoreError(
                f"{self.address} would silently evict replay data (maxmemory-policy "
                f"{info['maxmemory_policy']}): set the policy to noeviction, or use `apex server`"
            )

    def close(self) -> None:
        self._pool.disconnect()

    def _send(self, commands: Sequence[Command]) -> list[Any]:
        """Goes below redis-py's client, which spends longer on a batch's arguments than the server does."""
        connection: Any = self._pool.get_connection()
        try:
            connection.send_packed_command([b"".join(map(_pack, map(tuple, commands)))])
            return [connection.read_response() for _ in commands]
        except BaseException:
            connection.disconnect()  # Replies may be left unread.
            raise
        finally:
            self._pool.release(connection)

    def _retry(self, send: Callable[[], T]) -> T:
        if self._given_up:  # A process that is stopping must not sit through one timeout after another.
            raise self._given_up
        failing_since = None
        pause = 0.02
        while True:
            try:
                reply = send()
            except exceptions.RedisError as error:
                if not _is_temporary(error):
                    raise self._explain(error) from None
                first_failure = failing_since is None
                failing_since = failing_since or time.monotonic()
                unreachable = UnreachableError(
                    f"cannot reach Redis at {self.address} ({error}): check the address, or run `apex server`"
                )
                if self._give_up():
                    self._given_up = unreachable
                if self._given_up or time.monotonic() - failing_since >= self.patience:
                    raise unreachable from None
                if first_failure:
                    log.warning("waiting for Redis at %s (%s)", self.address, error)
                time.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, 0.5)
            else:
                if failing_since is not None:
                    log.info("connected to Redis at %s", self.address)
                return reply

    def _explain(self, error: exceptions.RedisError) -> ApexError:
        code, _, message = str(error).partition(" ")
        if code in _SCRIPT_ERRORS:
            return _SCRIPT_ERRORS[code](f"{message} ({self.address})")
        if isinstance(error, exceptions.AuthenticationError):
            cause = "refused the login: put the right password in the URL, as redis://:password@host"
        elif isinstance(error, exceptions.OutOfMemoryError):
            cause = "is out of memory: raise its maxmemory, or use a smaller replay capacity"
        elif isinstance(error, exceptions.ReadOnlyError):
            cause = "is a read-only replica: connect to its primary"
        elif "MISCONF" in str(error):
            cause = "refuses writes because it cannot save: check the space and permissions of its folder"
        elif "trying to SHUTDOWN" in str(error):
            cause = "could not save: check the space and permissions of its folder"
        else:
            cause = f"refused a command: {error}"
        return StoreError(f"Redis at {self.address} {cause}")


def _is_temporary(error: exceptions.RedisError) -> bool:
    if isinstance(error, exceptions.AuthenticationError):  # A subclass of ConnectionError.
        return False
    return isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError) or "BUSY " in str(error)


def as_dict(reply: Sequence[bytes]) -> dict[str, bytes]:
    """The fields of a hash or a stream entry, which Redis sends as a flat list."""
    return {name.decode(): value for name, value in zip(reply[::2], reply[1::2], strict=True)}
