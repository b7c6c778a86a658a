"""The run's end of the lists through which clients play. See docs/clients.md."""

import json
import logging
from collections import defaultdict
from typing import Any

from apex.client import QUEUE_SECONDS, queue_key
from apex.errors import StoreError, UnreachableError
from apex.store.connection import Store
from apex.store.topology import Command

log = logging.getLogger(__name__)

STARTS = "starts"
_MOST_MESSAGES = 512
_MOST_UNREAD = 4096


class Mailbox:
    """Whatever a broken connection loses or repeats here, the client's resending and the tickets make good."""

    def __init__(self, store: Store, run: str, queue: str = STARTS) -> None:
        self.queue = queue
        self._store = store
        self._run = run
        self._keys = [queue_key(run, name) for name in (queue, STARTS)]
        self._answers: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def answer(self, client: str, answer: dict[str, Any]) -> None:
        """It goes out with the next `exchange`."""
        self._answers[client].append(answer)

    def exchange(self, *, seconds: float, starts: int) -> list[bytes]:
        """Send the answers, and take what has come, waiting for that at most so long. Takes up to so many `starts`."""
        keys = self._keys[: 1 + (starts >= _MOST_MESSAGES)]
        wait: Command = ("BLMPOP", seconds, len(keys), *keys, "LEFT", "COUNT", _MOST_MESSAGES)
        further: list[Command] = [("LPOP", self._keys[1], min(starts, _MOST_MESSAGES))] * bool(starts)
        self.send()
        popped, *started = self._store.pipeline([wait, *further])
        return [*(popped[1] if popped else ()), *(started and (started[0] or ()))]

    def send(self) -> None:
        """A full server, or a key that a client has spoilt, fails only that client."""
        answers, self._answers, commands = self._answers, defaultdict(list), list[Command]()
        for client, each in answers.items():
            key = queue_key(self._run, f"answers:{client}")
            commands += [("RPUSH", key, json.dumps(each)), ("EXPIRE", key, QUEUE_SECONDS)]
            if "action" not in each[-1]:  # Otherwise the client has to read before it can cause more.
                commands.append(("LTRIM", key, -_MOST_UNREAD, -1))
        try:
            if commands:
                self._store.pipeline(commands)
        except UnreachableError:
            raise
        except StoreError as error:
            if "rights" in str(error):
                raise
            log.debug("some clients were not answered: %s", error)

    def first_start(self) -> bytes | None:
        """It stays in its list."""
        first: bytes | None = self._store.call("LINDEX", self._keys[1], 0)
        return first

    def remove_start(self, message: bytes) -> None:
        self._store.call("LREM", self._keys[1], 0, message)
