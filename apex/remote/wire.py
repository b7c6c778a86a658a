"""The run's end of the protocol in docs/clients.md: the lists in Redis, and how to read what clients put there.

Nothing in a message is taken on trust, and a fault in one is a `ValueError`.
"""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from apex.client import MAX_HEADER_BYTES, PROTOCOL, QUEUE_SECONDS, queue_key
from apex.config.sections import EnvSettings
from apex.core.spaces import EnvironmentSpec
from apex.envs.gym_spaces import describe
from apex.errors import StoreError, UnreachableError
from apex.replay.blocks import MAX_ITEM_BYTES
from apex.store.connection import Store
from apex.store.topology import Command

log = logging.getLogger(__name__)

STARTS = "starts"
"""The queue of the episodes that no actor has taken yet."""

_MOST_MESSAGES = 512
_MOST_UNREAD = 4096
_ENVELOPE = re.compile(rb"(apex[0-9]{1,9}) ([A-Za-z0-9_.-]{1,100}) ([0-9]{1,15})\n")
_DTYPES = {"bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))}
_MOST_PARTS = 4096
_DEEPEST = 16
_MOST_ACTION_ELEMENTS = 100_000
_LARGEST_RAW = 1e12


class Message(NamedTuple):
    client: str
    id: int
    data: bytes
    header_at: int

    def opened(self) -> tuple[dict[str, Any], memoryview]:
        """Return its header and its body."""
        if not self.data.startswith(f"{PROTOCOL} ".encode()):
            raise ValueError(f"this run speaks the protocol {PROTOCOL}, and the message another: upgrade apex")
        end = self.data.find(b"\n", self.header_at, self.header_at + MAX_HEADER_BYTES + 1)
        if end < 0:
            raise ValueError(f"the header must be one line of at most {MAX_HEADER_BYTES:,} bytes, with a newline after")
        try:
            header = json.loads(self.data[self.header_at : end].decode())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the header is not JSON: {error}") from None
        if not (isinstance(header, dict) and isinstance(header.setdefault("info", {}), dict)):
            raise ValueError("the header, and its info, must be JSON objects")
        return header, memoryview(self.data)[end + 1 :]


def read_envelope(data: bytes) -> Message | None:
    """Read a message's first line. Returns None if it does not even say whom to answer."""
    envelope = _ENVELOPE.match(data)
    return envelope and Message(envelope[2].decode(), int(envelope[3]), data, envelope.end())


class Declaration:
    """The spaces that a client says it has, and so how to read its observations."""

    def __init__(self, declared: Any) -> None:
        try:
            self._bytes = self._parts = 0
            self.observation_space = self._space(declared["observation"], depth=0, is_action=False)
            self.size = self._bytes
            self.action_space = self._space(declared["action"], depth=0, is_action=True)
        except (LookupError, TypeError, AssertionError, AttributeError, OverflowError) as error:
            raise ValueError(f"the spaces are not declared as the protocol says: {error!r}") from None

    def spaces(self, env: EnvSettings, info: dict[str, Any]) -> EnvironmentSpec:
        given = self.observation_space, self.action_space
        described = describe("the client", *given, frame_stack=env.frame_stack, masks=env.action_masks, info=info)
        return replace(described, boxes=())  # Clients declare no bounds for their observations.

    def observation(self, body: memoryview, *, is_raw: bool = False) -> Any:
        """Read an observation. One that the network gets raw, without normalising, must not overflow it."""
        if len(body) != self.size:
            raise ValueError(f"the observation has {len(body):,} bytes, and its space has {self.size:,}")
        return _read(self.observation_space, body, 0, is_raw)[0]

    def _space(self, declared: dict[str, Any], *, depth: int, is_action: bool) -> Space[Any]:
        self._parts += 1
        if depth > _DEEPEST or self._parts > _MOST_PARTS:
            raise ValueError(f"the spaces may have {_MOST_PARTS:,} parts, nested {_DEEPEST} deep")

        def inner(members: Any) -> Iterator[Space[Any]]:
            return (self._space(member, depth=depth + 1, is_action=is_action) for member in members)

        match declared["type"]:
            case "Dict":
                return spaces.Dict(list(zip(declared["spaces"], inner(declared["spaces"].values()), strict=True)))
            case "Tuple":
                return spaces.Tuple(inner(declared["spaces"]))
            case "Text":
                return spaces.Text(1)
            case "Discrete":
                self._count((), "int64", is_action)
                if is_action and declared["n"] > _MOST_ACTION_ELEMENTS:
                    raise ValueError(f"a client may have at most {_MOST_ACTION_ELEMENTS:,} actions")
                return spaces.Discrete(declared["n"], start=declared.get("start", 0))
            case "MultiDiscrete":
                shape = np.shape(declared["nvec"])
                dtype = declared.get("dtype", "int64")
                self._count(shape, dtype, is_action)
                start = np.broadcast_to(declared.get("start", 0), shape)
                return spaces.MultiDiscrete(declared["nvec"], dtype, start=start)
            case "MultiBinary":
                self._count(declared["shape"], "int8", is_action)
                return spaces.MultiBinary(declared["shape"])
            case "Box":
                shape = tuple(declared["shape"])
                dtype = declared.get("dtype", "float32")
                self._count(shape, dtype, is_action)
                low, high = (declared["low"], declared["high"]) if is_action else (0, 1)
                low, high = (np.broadcast_to(np.array(side, dtype), shape) for side in (low, high))
                return spaces.Box(low, high, shape, dtype)
        raise ValueError(f"there is no space of the type {str(declared['type'])[:50]!r}")

    def _count(self, shape: Any, dtype: str, is_action: bool) -> None:
        """Check an array's size and add it to the total, before anything of that size is made."""
        if dtype not in _DTYPES or len(shape) > 8 or not all(type(side) is int and side >= 0 for side in shape):
            raise ValueError(f"a shape is up to 8 whole numbers, and a dtype one of {', '.join(sorted(_DTYPES))}")
        self._bytes += math.prod(shape) * np.dtype(dtype).itemsize
        if self._bytes > MAX_ITEM_BYTES // 2 or (is_action and math.prod(shape) > _MOST_ACTION_ELEMENTS):
            raise ValueError(
                f"an observation may have {MAX_ITEM_BYTES // 2:,} bytes, "
                f"and an action {_MOST_ACTION_ELEMENTS:,} elements"
            )


def _read(space: Any, body: memoryview, start: int, is_raw: bool) -> tuple[Any, int]:
    """Read a value of `space` at `start`. Returns it, and where it ends."""
    kind = type(space)  # `isinstance` is slow for Gymnasium's abstract classes.
    if kind is spaces.Dict or kind is spaces.Tuple:
        values = []
        for inner in space.spaces.values() if kind is spaces.Dict else space.spaces:
            value, start = _read(inner, body, start, is_raw)
            values.append(value)
        return (dict(zip(space.spaces, values, strict=True)) if kind is spaces.Dict else tuple(values)), start
    if kind is spaces.Text:
        return "", start
    array = np.ndarray(space.shape, space.dtype, body, start)
    if is_raw and array.dtype.kind == "f" and _LARGEST_RAW < float(np.abs(array).max(initial=0)) < math.inf:
        raise ValueError(
            f"the observation has a value beyond {_LARGEST_RAW:g}, and this run does not normalise: cap it"
        )
    value = array.view(np.uint8) != 0 if space.dtype.kind == "b" else array
    return value, start + array.nbytes


class Mailbox:
    """Takes messages from an actor's `queue` and from the list of starts, and sends the answers.

    Whatever a broken connection loses or repeats here, the client's resending and the tickets make good.
    """

    def __init__(self, store: Store, run: str, queue: str = STARTS) -> None:
        self.queue = queue
        self._store = store
        self._run = run
        self._own_key = queue_key(run, queue)
        self._starts_key = queue_key(run, STARTS)
        self._answers: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def answer(self, client: str, answer: dict[str, Any]) -> None:
        """Keep an answer for the next `exchange`."""
        self._answers[client].append(answer)

    def exchange(self, *, seconds: float, starts: int) -> list[bytes]:
        """Send the answers, and take what has come, waiting for that at most so long. Takes up to so many `starts`."""
        keys = [self._own_key]
        if starts >= _MOST_MESSAGES:  # Otherwise the wait could bring more starts than there is room for.
            keys.append(self._starts_key)
        wait: Command = ("BLMPOP", seconds, len(keys), *keys, "LEFT", "COUNT", _MOST_MESSAGES)
        commands = [wait]
        if starts:
            commands.append(("LPOP", self._starts_key, min(starts, _MOST_MESSAGES)))
        self.send()
        popped, *further = self._store.pipeline(commands)
        messages: list[bytes] = list(popped[1]) if popped else []
        if further and further[0]:
            messages += further[0]
        return messages

    def send(self) -> None:
        """Send the answers. A full server, or a key that a client has spoilt, fails only that client."""
        answers = self._answers
        self._answers = defaultdict(list)
        commands: list[Command] = []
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
        """Return the oldest start of an episode, and leave it in its list."""
        first: bytes | None = self._store.call("LINDEX", self._starts_key, 0)
        return first

    def remove_start(self, message: bytes) -> None:
        self._store.call("LREM", self._starts_key, 0, message)
