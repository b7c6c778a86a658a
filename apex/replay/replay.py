"""`Replay`, the replay's public interface."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from apex.core.arrays import Array
from apex.replay.blocks import conform, flatten, nest
from apex.replay.inserter import Inserter
from apex.replay.sampler import Batch, Sampler
from apex.replay.shard import check_priorities
from apex.replay.storage import Manifest, Storage
from apex.store.connection import Store

T = TypeVar("T")

Descent = tuple[int, ...]
"""The way from one process down to another: (2, 1) is the first child of its second child."""

_forks = [0]  # How often each ancestor had forked when it made the next, and then how often this process has.


def _count_fork() -> None:
    _forks[-1] += 1


os.register_at_fork(before=_count_fork, after_in_child=lambda: _forks.append(0))


class PerProcess(Generic[T]):
    """A value that each process makes at its first use, since a fork must not inherit locks or random generators.

    `make` gets the process's descent from the one that made this object.
    """

    def __init__(self, make: Callable[[Descent], T]) -> None:
        self._make = make
        self._depth = len(_forks) - 1
        self._values: dict[Descent, T] = {}

    def get(self) -> T:
        descent = tuple(_forks[self._depth : -1])
        if descent not in self._values:
            self._values.setdefault(descent, self._make(descent))  # Of threads that race, all use the first one's.
        return self._values[descent]


_RETRY_SECONDS = 30.0


class Replay:
    """A prioritized replay in Redis, shared by any number of processes. Get one from `create` or `open`.

    Its methods may be called from several threads, and in a forked process. After a broken connection a call is
    resent for 30 s, and then raises `ConnectionError`. A bad argument raises `ValueError`, and changes nothing.
    """

    def __init__(self, storage: Storage, seed: int | None, resident: bool | None) -> None:
        storage.store.retry_timeout = _RETRY_SECONDS  # Only now, so that a wrong address fails at once.
        self._storage = storage
        self._block_items = storage.manifest.block_items
        self._inserter = PerProcess(lambda _: Inserter(storage))
        # Made at the first draw, so that a process that only adds mirrors nothing.
        self._sampler = PerProcess(
            lambda descent: Sampler(storage, seed=np.random.SeedSequence(seed, spawn_key=descent), resident=resident)
        )

    @classmethod
    def create(
        cls,
        url: str,
        name: str,
        *,
        fields: Mapping[str, Any],
        capacity: int,
        alpha: float = 0.6,
        shards: int = 1,
        seed: int | None = None,
        resident: bool | None = None,
    ) -> Self:
        """Create a replay whose items have `fields`: a dict of `Field`s, which may nest.

        If an equal replay has this name already, it is opened with its items. A different one is an error.
        `seed` and `resident` are as for `open`.
        """
        manifest = Manifest.new(name, flatten(fields), capacity=capacity, alpha=alpha, shards=shards)
        return cls(Storage.create(Store(url), name, manifest), seed, resident)

    @classmethod
    def open(cls, url: str, name: str, *, seed: int | None = None, resident: bool | None = None) -> Self:
        """Open an existing replay, or raise `LookupError`.

        `seed` makes this object's draws repeatable. With `resident`, it keeps the items that it has sampled
        in memory, and fetches each only once. By default it does if they fit in a quarter of the free memory.
        """
        return cls(Storage.open(Store(url), name), seed, resident)

    @property
    def fields(self) -> dict[str, Any]:
        return nest(self._storage.manifest.fields)

    @property
    def capacity(self) -> int:
        return self._storage.manifest.capacity

    def add(self, data: Mapping[str, Any], priorities: ArrayLike | None = None) -> Array:
        """Store a batch of items, evicting the oldest if need be, and return their ids.

        Without `priorities`, the items get the highest priority that the replay has seen, or 1.
        """
        layout = self._storage.layout
        columns = conform(layout.fields, data)
        count = len(next(iter(columns.values())))
        checked = None if priorities is None else check_priorities(priorities, count)
        return self._inserter.get().insert(layout.pack_all(columns, self._block_items), checked)

    def sample(self, batch_size: int, *, beta: float = 0.4, timeout: float | None = None) -> Batch:
        """Draw items with probability `priority ** alpha / sum`, as the replay stands when this is called.

        An empty replay is waited for: for ever, or for `timeout` seconds, after which it is a `TimeoutError`.
        """
        batch = self._sampler.get().sample(batch_size, beta=beta, timeout=timeout)
        return Batch(nest(batch.data), batch.ids, batch.probabilities, batch.weights)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """Set priorities; for a repeated id the last one counts.

        Returns how many were dropped, because the item was evicted or the server has restarted since.
        """
        return self._storage.update_priorities(ids, priorities)

    def __len__(self) -> int:
        return self._storage.stats().size

    def close(self) -> None:
        """Close the connections. The items stay in Redis."""
        self._storage.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
