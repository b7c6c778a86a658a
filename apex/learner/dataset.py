"""The learner's batches: samples them ahead, mixes demonstrations in, and writes their priorities back."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, Future
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from apex.agents.transfers import to_device
from apex.core.arrays import IMITATED, Array
from apex.core.scheduler import Scheduler
from apex.replay.reader import Columns, Stacks
from apex.replay.sampler import Sampler
from apex.replay.storage import Storage
from apex.run.demo_buffers import KINDS, Kind, open_demo_buffer
from apex.run.state import Run

ONLINE, DEMOS, INTERVENTIONS = range(3)
"""The replays that an item can come from. The last two are the demo buffers."""
_DEMO_BUFFERS = dict(zip((DEMOS, INTERVENTIONS), KINDS, strict=True))

_REQUESTS_PER_REPLAY = 16
_BYTES_PER_REQUEST = 32 << 20
_SECONDS_BETWEEN_CHECKS, _BATCHES_BETWEEN_CHECKS = 1.0, 32
_INTERVENTION_BIT = 1 << 47
"""A bit of an id's shard number, which is free since a demo buffer has only shard 0."""


@dataclass(slots=True)
class Batches:
    """K batches of B items. Every array begins with [K, B], and an index applies to them all."""

    data: dict[str, Any]
    """A column for each field's path."""
    ids: Array
    """Each item's id in its own replay."""
    probabilities: Array
    """Each item's chance to be drawn, up to a factor that all share."""
    sources: Array | None = None
    """The replay that each item is from, or None if all are from the online one."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: slice | tuple[int, slice]) -> "Batches":
        data = {path: column[index] for path, column in self.data.items()}
        sources = None if self.sources is None else self.sources[index]
        return Batches(data, self.ids[index], self.probabilities[index], sources)

    @property
    def unique_ids(self) -> Array:
        """Ids that tell items apart across the replays. Checkpoints hold some, in the statistics of rewards."""
        if self.sources is None:
            return self.ids
        marked = np.where(self.sources == INTERVENTIONS, self.ids | _INTERVENTION_BIT, self.ids)
        return np.where(self.sources == ONLINE, self.ids, ~marked)


class Prefetcher:
    """Samples one replay, several batches per request. The next request runs on `executor` while those are used.

    An item's new priority thus counts from the request after next, so a request takes at most half of `priority_lag`,
    and a sixteenth of the replay for each update of a call. `send` takes a request's columns to the
    learner's device, on that executor too.
    """

    def __init__(
        self,
        storage: Storage,
        sampler: Sampler,
        executor: Executor,
        *,
        batch_size: int,
        priority_lag: int,
        most_per_call: int = 1,
        send: Callable[[Columns], dict[str, Any]] = dict,
    ) -> None:
        self.storage = storage
        self.sampler = sampler
        self.reads_ahead = priority_lag >= 2 * batch_size
        self.largest_return = 0.0
        """The size of the largest n-step return that has been drawn."""
        self._executor = executor
        self._batch_size = batch_size
        self._most_per_call = most_per_call
        self._send = send
        self._most_items = min(priority_lag // 2, _BYTES_PER_REQUEST // storage.layout.item_bytes)
        self._request: Future[Batches] | None = None
        self._fetched = Batches({}, np.empty(0), np.empty(0))
        self._used_batches = 0
        self._unused_items = 0
        self._unwritten: deque[tuple[Array, Array]] = deque()
        self._writing: Callable[[], object] | None = None

    def next(self, count: int = 1) -> Batches | None:
        """Up to `count` batches, or None if the replay is empty, as after a server's restart from an early snapshot."""
        if not self._fetch_if_used_up():
            return None
        batches = self._fetched[self._used_batches : self._used_batches + count]
        self._used_batches += len(batches)
        self._unused_items = 0
        return batches

    def next_items(self, count: int) -> Batches | None:
        """A part of one batch, as arrays of [count, ...]. A batch is handed out in parts until too little is left."""
        if count > self._unused_items:
            if not self._fetch_if_used_up():
                return None
            self._used_batches += 1
            self._unused_items = self._batch_size
        start = self._batch_size - self._unused_items
        self._unused_items -= count
        return self._fetched[self._used_batches - 1, start : start + count]

    @property
    def batches_per_request(self) -> int:
        share = self.sampler.size * self._most_per_call / _REQUESTS_PER_REPLAY
        power_of_two = (1 << int(share).bit_length()) // 2  # Few sizes of request, so that buffers are reused.
        return max(1, min(self._most_items, power_of_two) // self._batch_size)

    def update_priorities(self, ids: Array, priorities: Array) -> None:
        """Queue new priorities, which go to the server with the next request."""
        self._unwritten.append((ids, priorities))

    def close(self) -> None:
        """Write back the priorities that are left."""
        self._executor.shutdown()
        self._start_writing(len(self._unwritten))
        self._finish_writing()

    def _fetch_if_used_up(self) -> bool:
        """Returns whether there is an unused batch."""
        if self._used_batches == len(self._fetched):
            request = self._request or self._start_request()
            self._request = None
            try:
                self._fetched = request.result()
            except TimeoutError:
                return False
            self._used_batches = 0
            if self.reads_ahead:
                self._request = self._start_request()
        return True

    def _start_request(self) -> Future[Batches]:
        return self._executor.submit(self._exchange, len(self._unwritten))

    def _exchange(self, due: int) -> Batches:
        """Write the `due` oldest priorities, then sample. The server takes later ones while the items are drawn."""
        self._start_writing(due)
        self._finish_writing()
        shape = self.batches_per_request, self._batch_size
        columns, ids, probabilities = self.sampler.draw(
            shape[0] * shape[1], timeout=0, after_sync=lambda: self._start_writing(len(self._unwritten))
        )
        self.largest_return = max(self.largest_return, float(np.abs(columns.get("n_step_return", 0)).max()))
        return _reshaped(Batches(self._send(columns), ids, probabilities), shape)

    def _start_writing(self, count: int) -> None:
        if count:
            self._finish_writing()
            ids, priorities = zip(*(self._unwritten.popleft() for _ in range(count)), strict=True)
            self._writing = self.storage.start_update(np.concatenate(ids, None), np.concatenate(priorities, None))

    def _finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing()


class DeviceTransfer:
    """Takes a request's columns to the learner's device, without holding the updates up.

    On CUDA, they are decoded into pinned memory, and cross on a stream of their own with their frames unstacked.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.Stream(device) if device.type == "cuda" else None
        self.stacks_frames = self._stream is not None

    def enter_thread(self) -> None:
        """Make the device this thread's current one. A new thread would otherwise take memory on the first GPU."""
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)

    def allocate(self, size: int) -> Array:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self._stream is not None).numpy()

    def send(self, columns: Columns) -> dict[str, Tensor]:
        """Copy the columns, on the prefetching thread. Once it returns, the tensors are whole and the arrays free."""
        arrays = [part for column in columns.values() for part in (column if isinstance(column, Stacks) else [column])]
        with nullcontext() if self._stream is None else self._stream:
            distinct = {id(array): array for array in arrays}
            sent = {key: self._copy(array) for key, array in distinct.items()}
            tensors = {
                path: _stack(*(sent[id(part)] for part in column)) if isinstance(column, Stacks) else sent[id(column)]
                for path, column in columns.items()
            }
        if self._stream is not None:
            self._stream.synchronize()
            for tensor in tensors.values():  # Its memory must not be handed out again while an update reads it.
                tensor.record_stream(torch.cuda.default_stream(self.device))
        return tensors

    def _copy(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=self._stream is not None)


class Dataset:
    """Batches of a run's online replay. Once there are demonstrations or interventions, they fill `demo_share` of each.

    That share is split between the two demo buffers by their sizes (Paine et al., 2020; Ball et al., 2023). Each
    replay has its own priorities. The items of the `imitated` buffers are marked for the loss to imitate, and
    `fading` has, for each of the first batches, the weight with which all of its items are.
    """

    def __init__(
        self,
        run: Run,
        prefetcher_of: Callable[[Storage, int], Prefetcher],
        scheduler: Scheduler,
        *,
        batch_size: int,
        demo_share: float,
        imitated: Sequence[Kind] = (),
        fading: Iterable[float] = (),
        seed: int,
    ) -> None:
        self._run = run
        self._prefetcher_of = prefetcher_of
        self._scheduler = scheduler
        self._batch_size = batch_size
        self._demos_per_batch = max(1, round(demo_share * batch_size)) if demo_share else 0
        self._imitated = [source for source, kind in _DEMO_BUFFERS.items() if kind in imitated]
        self._fading = chain(fading, repeat(0.0))
        self._online = prefetcher_of(run.storage, batch_size)
        self._prefetchers = {ONLINE: self._online}
        self._demo_sizes = dict.fromkeys(_DEMO_BUFFERS, 0)
        self._rng = np.random.default_rng(seed)
        self._batches_asked = 0
        self._check_at = 0.0
        self.reads_ahead = self._online.reads_ahead

    def next(self, count: int) -> Batches | None:
        """From 1 to `count` batches, or None if the online replay is empty."""
        if self._demos_per_batch and self._clock() >= self._check_at:
            self._check_demo_buffers()
        self._batches_asked += count
        batches = self._mixed(count) if any(self._demo_sizes.values()) else self._online.next(count)
        return None if batches is None else self._with_imitation_weights(batches)

    def update_priorities(self, batches: Batches, priorities: Array) -> None:
        """Send the priorities, [K, B], each to the replay of its item."""
        if batches.sources is None:
            self._online.update_priorities(batches.ids, priorities)
            return
        for source, prefetcher in self._prefetchers.items():
            is_its = batches.sources == source
            if is_its.any():
                prefetcher.update_priorities(batches.ids[is_its], priorities[is_its])

    def diagnostics(self) -> dict[str, float | None]:
        """Figures of the online replay, and the largest return of any replay. Another thread may ask."""
        sampler = self._online.sampler
        largest_return = max(each.largest_return for each in list(self._prefetchers.values()))
        return {
            "sample_age": sampler.take_mean_age(),
            "effective_share": sampler.effective_share(),
            "largest_return": largest_return if sampler.size else None,
        }

    def close(self) -> None:
        for prefetcher in self._prefetchers.values():
            prefetcher.close()

    def _mixed(self, count: int) -> Batches | None:
        count = min(count, self._online.batches_per_request)  # More would outrun `priority_lag`.
        demos_chance = self._demo_sizes[DEMOS] / sum(self._demo_sizes.values())
        parts: list[Batches] = []
        for _ in range(count):
            demos = self._rng.binomial(self._demos_per_batch, demos_chance)
            demo_parts = self._take(DEMOS, demos) + self._take(INTERVENTIONS, self._demos_per_batch - demos)
            room = self._batch_size - sum(map(len, demo_parts))
            online_parts = self._take(ONLINE, room)
            if room and not online_parts:
                return None
            parts += online_parts + demo_parts
        joined = Batches(
            {path: torch.cat([part.data[path] for part in parts]) for path in parts[0].data},
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.probabilities for part in parts]),
            np.concatenate([part.sources for part in parts]),
        )
        return _reshaped(joined, (count, self._batch_size))

    def _take(self, source: int, count: int) -> list[Batches]:
        """One part of `count` items, or none. Its probabilities are relative to a uniform draw, so replays compare."""
        part = self._prefetchers[source].next_items(count) if count else None
        if part is None:
            return []
        size = max(1, self._prefetchers[source].sampler.size)
        return [Batches(part.data, part.ids, part.probabilities * size, np.full(count, source))]

    def _with_imitation_weights(self, batches: Batches) -> Batches:
        sources = [source for source in self._imitated if self._demo_sizes[source]]
        fading = [next(self._fading) for _ in range(len(batches))]
        if not sources and not any(fading):
            return batches
        weights = np.array(fading, np.float32)[:, None].repeat(self._batch_size, axis=1)
        for source in sources:
            weights[batches.sources == source] = 1
        return replace(batches, data=batches.data | {IMITATED: to_device(weights, batches.data["action"].device)})

    def _check_demo_buffers(self) -> None:
        """Open those that have appeared, and read their sizes."""
        self._check_at = self._clock() + _SECONDS_BETWEEN_CHECKS
        for source, kind in _DEMO_BUFFERS.items():
            if source not in self._prefetchers:
                storage = open_demo_buffer(self._run, kind)
                if storage is None:
                    continue
                self._prefetchers[source] = self._prefetcher_of(storage, self._demos_per_batch)
            self._demo_sizes[source] = self._prefetchers[source].storage.stats().size

    def _clock(self) -> float:
        """Seconds. A serial run must repeat, so it counts batches."""
        if self._scheduler.is_inline:
            return self._batches_asked / _BATCHES_BETWEEN_CHECKS
        return self._scheduler.clock()


def _reshaped(items: Batches, shape: tuple[int, int]) -> Batches:
    """From [K * B, ...] to [K, B, ...]."""
    data = {path: column.reshape(*shape, *column.shape[1:]) for path, column in items.data.items()}
    sources = None if items.sources is None else items.sources.reshape(shape)
    return Batches(data, items.ids.reshape(shape), items.probabilities.reshape(shape), sources)


def _stack(frames: Tensor, indices: Tensor) -> Tensor:
    """Pick each item's stack from its own row of frames."""
    items = torch.arange(len(frames), device=frames.device).view(-1, *[1] * (indices.ndim - 1))
    return frames[items, indices]
