"""Samples ahead of the learner, and writes its priorities back."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

import numpy as np

from apex.core.arrays import Array
from apex.replay.reader import Columns
from apex.replay.sampler import Sampler
from apex.replay.storage import Storage

_REQUESTS_PER_REPLAY = 16
_BYTES_PER_REQUEST = 32 << 20


class Drawn(NamedTuple):
    """A batch without importance weights, which need the beta of the update that uses it."""

    data: dict[str, Any]
    ids: Array
    probabilities: Array


class Prefetcher:
    """Fetches several batches per request. The next request runs on `executor` while those are used.

    An item's new priority thus counts from the request after next, so a request takes at most half of `priority_lag`,
    and a small share of the replay. `send` takes a request's columns to the learner's device, on that executor too.
    """

    def __init__(
        self,
        storage: Storage,
        sampler: Sampler,
        executor: Executor,
        *,
        batch_size: int,
        priority_lag: int,
        send: Callable[[Columns], dict[str, Any]] = dict,
    ) -> None:
        self.reads_ahead = priority_lag >= 2 * batch_size
        self.sampler = sampler
        self.largest_return = 0.0
        """The size of the largest n-step return that has been drawn."""
        self._storage = storage
        self._executor = executor
        self._batch_size = batch_size
        self._send = send
        self._most_items = min(priority_lag // 2, _BYTES_PER_REQUEST // storage.layout.item_bytes)
        self._drawn: deque[Drawn] = deque()
        self._request: Future[deque[Drawn]] | None = None
        self._updates: deque[tuple[Array, Array]] = deque()
        self._writing: Callable[[], object] | None = None

    def next(self) -> Drawn | None:
        """None means that the replay is empty, as after a server's restart from an early snapshot."""
        if not self._drawn:
            request, self._request = self._request or self._start_request(), None
            try:
                self._drawn = request.result()
            except TimeoutError:
                return None
            self._request = self._start_request() if self.reads_ahead else None
        return self._drawn.popleft()

    def update_priorities(self, ids: Array, priorities: Array) -> None:
        self._updates.append((ids, priorities))

    def close(self) -> None:
        """Write back the priorities that are left."""
        self._executor.shutdown()
        self._start_writing(len(self._updates))
        self._finish_writing()

    def _start_request(self) -> Future[deque[Drawn]]:
        return self._executor.submit(self._exchange, len(self._updates))

    def _exchange(self, due: int) -> deque[Drawn]:
        """The `due` updates count for this request's draws. The server takes later ones while these are made."""
        self._start_writing(due)
        self._finish_writing()
        batch = self.sampler.sample(
            self._request_items(), beta=0, timeout=0, after_sync=lambda: self._start_writing(len(self._updates))
        )
        self.largest_return = max(self.largest_return, float(np.abs(batch.data.get("n_step_return", 0)).max()))
        data, size = self._send(batch.data), self._batch_size
        parts = (slice(start, start + size) for start in range(0, len(batch.ids), size))
        return deque(
            Drawn({name: column[part] for name, column in data.items()}, batch.ids[part], batch.probabilities[part])
            for part in parts
        )

    def _request_items(self) -> int:
        share = 1 << (self.sampler.size // _REQUESTS_PER_REPLAY).bit_length() >> 1  # A power of 2, to reuse buffers.
        return self._batch_size * max(1, min(self._most_items, share) // self._batch_size)

    def _start_writing(self, count: int) -> None:
        if count:
            self._finish_writing()
            ids, priorities = zip(*(self._updates.popleft() for _ in range(count)), strict=True)
            self._writing = self._storage.start_update(np.concatenate(ids), np.concatenate(priorities))

    def _finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing()
