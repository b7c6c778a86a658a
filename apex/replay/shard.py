"""One shard of a replay in Redis: its keys and scripts, and the form that ids and priorities have in it."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from apex.core.arrays import Array
from apex.errors import FormatError, UsageError
from apex.store.address import key
from apex.store.connection import Request, Script, Store
from apex.store.topology import Argument, Command

ENTRY = np.dtype([("priority", "<f4"), ("offset", "u1"), ("items", "u1")])
"""An item's row in the table: its priority, its place in its block, and that block's length."""
MAX_CALL_ITEMS = 4096
"""The most items in one command, so that none holds up the server for long."""
MAX_SHARDS = 256
FLOOR = 1e-8
"""The lowest stored priority. It keeps an item of priority 0 drawable, and the total above 0."""

_CEILING = float(np.finfo(np.float32).max)
_COUNTER_BITS = 40
_PARTS = ("state", "blocks", "table", "journal", "receipts", "writers", "fences")
_SCRIPTS = {
    name: Script("apex.replay", name, prelude="shard") for name in ("insert", "update", "changes", "fence", "clear")
}


class Fence(NamedTuple):
    """Who writes. A shard refuses a holder whose generation is below the highest that it was told of."""

    holder: str = ""
    generation: int = 0


class ShardState(NamedTuple):
    epoch: int
    """Changes when the server restarts or the shard is cleared, since counters may then be used again."""
    oldest: int
    next: int
    """The items that are stored have the counters from `oldest` up to this one."""
    position: int
    """The end of the journal."""


class Shard:
    """A method named `request_*` sends nothing, so that the requests to several shards can share a round trip."""

    def __init__(self, store: Store, name: str, *, uid: str, index: int, tag: str, capacity: int) -> None:
        self.store = store
        self.index = index
        self.capacity = capacity
        self.keys = [key(name, part, tag) for part in _PARTS]
        self.state_key, self._blocks_key, self._table_key = self.keys[:3]
        self._uid = uid

    def script(self, name: str, *arguments: Argument) -> Command:
        """The command that runs `lua/NAME.lua` on this shard."""
        return _SCRIPTS[name].command(self.keys, self._uid, *arguments)

    def setup_commands(self, counter: int) -> list[Command]:
        """The commands that make the shard exist, with this first counter. They change nothing if it does."""
        state: dict[str, int | str] = dict.fromkeys(("epoch", "position", "dropped", "top"), 0)
        state |= {"oldest": counter, "next": counter}
        state |= {"capacity": self.capacity, "uid": self._uid}  # The scripts refuse to run until `uid` is set.
        return [("HSETNX", self.state_key, name, value) for name, value in state.items()]

    def raise_fence(self, fence: Fence) -> None:
        self.store.pipeline([self.script("fence", *fence)])

    def clear(self) -> None:
        self.store.pipeline([self.script("clear")])
        self.state()  # Starts the new epoch.

    def state(self) -> ShardState:
        return self.store.ask(self.request_state())

    def request_state(self) -> Request[ShardState]:
        return Request([self.script("changes", 0, 0)], lambda replies: ShardState(*replies[0][:4]))

    def request_update(self, epoch: int, counters: Array, priorities: Array, fence: Fence) -> Request[int]:
        """Set priorities. The answer is how many updates were dropped."""
        packed = counters.astype("<f8").tobytes(), priorities.tobytes()
        return Request([self.script("update", *fence, epoch, float(priorities.max()), *packed)], sum)

    def request_blocks(self, epoch: int, firsts: Array) -> Request[Array]:
        """Fetch blocks by their first counter. None stands for one that was evicted, or lost with its epoch."""
        commands: list[Command] = [
            ("HMGET", self._blocks_key, *firsts[start : start + MAX_CALL_ITEMS].tolist())
            for start in range(0, len(firsts), MAX_CALL_ITEMS)
        ]

        def parse(replies: list[Any]) -> Array:
            *pieces, (uid, current_epoch) = replies
            blocks = np.empty(len(firsts), object)  # An array of strings would drop their trailing zero bytes.
            if uid == self._uid.encode() and int(current_epoch) == epoch:
                blocks[:] = list(chain.from_iterable(pieces))
            return blocks

        return Request([*commands, ("HMGET", self.state_key, "uid", "epoch")], parse)

    def read_table(self, start: int, stop: int) -> Array:
        """Read the entries of the slots from `start` to `stop`. Slots never written are left out."""
        raw = self.store.call("GETRANGE", self._table_key, start * ENTRY.itemsize, stop * ENTRY.itemsize - 1)
        entries = np.frombuffer(raw, ENTRY)
        check_stored(entries["priority"], "table")
        return entries


def make_ids(epoch: int, shard: int, counters: Array) -> Array:
    """Build items' ids. Each is a non-negative int64: 15 bits of epoch, 8 of shard and 40 of counter."""
    return counters + ((epoch * MAX_SHARDS + shard) << _COUNTER_BITS)


def split_ids(ids: Array) -> Iterator[tuple[int, int, Array, Array]]:
    """Group ids by epoch and shard. Yields those two, the indices of the group's ids, and their counters."""
    origins = ids >> _COUNTER_BITS
    distinct = origins[:1] if (origins == origins[:1]).all() else np.unique(origins)
    for origin in distinct.tolist():
        indices = np.flatnonzero(origins == origin)
        epoch, shard = divmod(origin, MAX_SHARDS)
        yield epoch, shard, indices, ids[indices] & ((1 << _COUNTER_BITS) - 1)


def check_priorities(priorities: ArrayLike, count: int) -> Array:
    """Check a caller's priorities, and return them as they are stored: float32, and at least `FLOOR`."""
    values = np.asarray(priorities)
    if values.shape != (count,) or values.dtype.kind not in "biuf":
        raise UsageError(f"expected {count} numbers as priorities, not {values.dtype} of shape {values.shape}")
    values = values.astype(np.float64)
    valid = (values >= 0) & (values <= _CEILING)
    if not valid.all():
        at = int(valid.argmin())
        raise UsageError(f"priority {at} is {values[at]}: priorities must be finite in float32, and not negative")
    floored: Array = np.maximum(values, FLOOR)
    return floored.astype("<f4")


def check_stored(priorities: Array, part: str) -> None:
    """Refuse stored priorities that no writer would store. A slot that was never written has 0."""
    if not (priorities.min(initial=0) >= 0 and priorities.max(initial=0) <= _CEILING):
        raise FormatError(
            f"the replay's {part} is damaged (a priority is negative or not finite): "
            "restore the server's data, or start anew"
        )
