"""Samples ahead of the learner, and writes its priorities back, several batches per round trip."""

from collections import deque
from concurrent.futures import Executor, Future

import numpy as np

from apex.replay.fields import Array, flatten, nest
from apex.replay.sampler import Batch, Sampler, importance_weights
from apex.replay.storage import Storage

_ITEMS_PER_TRIP = 1024
_BYTES_PER_TRIP = 16 << 20
_MAX_BATCHES_PER_TRIP = 8  # A priority takes effect up to two trips late.


class Prefetcher:
    """One trip runs on `executor` while the learner uses the batches of the trip before."""

    def __init__(self, storage: Storage, sampler: Sampler, executor: Executor, *, batch_size: int) -> None:
        self._storage = storage
        self._sampler = sampler
        self._executor = executor
        self._batch_size = batch_size
        items = min(_ITEMS_PER_TRIP, _BYTES_PER_TRIP // storage.layout.item_bytes)
        self._batches_per_trip = max(1, min(_MAX_BATCHES_PER_TRIP, items // batch_size))
        self._ready: deque[tuple[Batch, slice]] = deque()
        self._trip: Future[Batch] | None = None
        self._updates: list[tuple[Array, Array]] = []

    def next(self, beta: float) -> Batch | None:
        """The weights are computed here, so they have the beta of the update that uses them.

        None means that the replay is empty, as after a server's restart from an early snapshot.
        """
        if not self._ready:
            trip, self._trip = self._trip or self._start_trip(), None
            try:
                drawn = trip.result()
            except TimeoutError:
                return None
            self._trip = self._start_trip()
            starts = range(0, len(drawn.ids), self._batch_size)
            self._ready.extend((drawn, slice(start, start + self._batch_size)) for start in starts)
        drawn, part = self._ready.popleft()
        data = nest({name: column[part] for name, column in flatten(drawn.data).items()})
        probabilities = drawn.probabilities[part]
        return Batch(data, drawn.ids[part], probabilities, importance_weights(probabilities, beta))

    def update_priorities(self, ids: Array, priorities: Array) -> None:
        self._updates.append((ids, priorities))

    def close(self) -> None:
        """Write back the priorities that are left."""
        self._executor.shutdown()
        self._write_back(self._updates)

    def _start_trip(self) -> Future[Batch]:
        updates, self._updates = self._updates, []
        return self._executor.submit(self._exchange, updates)

    def _exchange(self, updates: list[tuple[Array, Array]]) -> Batch:
        self._write_back(updates)
        return self._sampler.sample(self._batches_per_trip * self._batch_size, beta=0, timeout=0)

    def _write_back(self, updates: list[tuple[Array, Array]]) -> None:
        if updates:
            ids, priorities = zip(*updates, strict=True)
            self._storage.update_priorities(np.concatenate(ids), np.concatenate(priorities))
