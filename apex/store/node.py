"""Connections to one server."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

Argument = bytes | str | int | float
Command = Sequence[Argument]

_pack: Callable[[Any], bytes] = hiredis.pack_command


class Node:
    """Goes below redis-py's client, which spends longer on a batch's arguments than the server does."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        # redis-py would otherwise resend on its own, and RESP3 would change the shape of replies.
        self._pool = redis.ConnectionPool(**options, protocol=2, retry=Retry(NoBackoff(), 0))
        self.host: str = options.get("host", "127.0.0.1")

    def send(self, commands: Sequence[Command]) -> Callable[[], list[Any]]:
        """Returns the function that waits for the replies. It is the one to raise, also if the sending failed."""
        packed = b"".join(map(_pack, map(tuple, commands)))
        connection: Any = None
        failure: redis.RedisError | None = None
        try:
            connection = self._pool.get_connection()
            connection.send_packed_command([packed])
        except redis.RedisError as error:
            failure = error

        def receive() -> list[Any]:
            try:
                if failure:
                    raise failure
                return [connection.read_response() for _ in commands]
            except BaseException:
                if connection:
                    connection.disconnect()  # Replies may be left unread.
                raise
            finally:
                if connection:
                    self._pool.release(connection)

        return receive

    def close(self) -> None:
        self._pool.disconnect()
