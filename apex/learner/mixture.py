"""Fills a share of each batch from demonstrations and interventions (Paine et al., 2020; Ball et al., 2023)."""

import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from apex.agents.settings import IMITATED
from apex.agents.training.transfer import to_device
from apex.core.arrays import Array
from apex.learner.prefetcher import Drawn, Prefetcher
from apex.replay.storage import Storage
from apex.run.demo_buffers import KINDS, Kind, open_kept
from apex.run.state import Run

_SECONDS_BETWEEN_LOOKS, _BATCHES_BETWEEN_LOOKS = 1.0, 32
_SECOND_KIND = 1 << 47
"""A bit of an id's shard, which is 0 in a replay that has only one."""


def _are_of(kind: int, ids: Array) -> Array:
    are_its: Array = (ids < 0) & (~ids & _SECOND_KIND == kind * _SECOND_KIND)
    return are_its


class _Portions:
    """Hands out a prefetcher's batches in parts."""

    def __init__(self, prefetcher: Prefetcher) -> None:
        self.prefetcher = prefetcher
        self._batch: Drawn | None = None
        self._used = 0

    def take(self, count: int) -> Drawn | None:
        """Its probabilities are relative to a uniform draw, so that those of several replays can be compared."""
        if self._batch is None or self._used + count > len(self._batch.ids):
            self._batch, self._used = self.prefetcher.next(), 0
        if self._batch is None:
            return None
        (data, ids, probabilities), part = self._batch, slice(self._used, self._used + count)
        self._used += count
        relative = probabilities[part] * max(1, self.prefetcher.sampler.size)
        return Drawn({name: column[part] for name, column in data.items()}, ids[part], relative)


class Mixture:
    """A source of batches like the `Prefetcher` that it wraps. Each replay has its own priorities.

    The `kept` items of a batch are split between demonstrations and interventions by their numbers. Their ids are
    complemented, and so negative. A `serial` mixture looks for new ones by the count of batches, and not by the clock.
    """

    def __init__(
        self,
        run: Run,
        prefetcher_of: Callable[[Storage, int], Prefetcher],
        *,
        batch_size: int,
        share: float,
        imitated: Sequence[Kind] = (),
        fading: Iterable[float] = (),
        seed: int,
        serial: bool,
    ) -> None:
        """`fading` has, for each of the first batches, the weight with which all of its items are imitated."""
        self._fading = iter(fading)
        self._run = run
        self._prefetcher_of = prefetcher_of
        self._batch_size = batch_size
        self._imitated = [kind for kind, name in enumerate(KINDS) if name in imitated]
        self._kept = max(1, round(share * batch_size)) if share else 0
        self._played = _Portions(prefetcher_of(run.storage, batch_size))
        self.reads_ahead = self._played.prefetcher.reads_ahead
        self._others: dict[int, tuple[Storage, _Portions]] = {}
        self._sizes = [0] * len(KINDS)
        self._rng = np.random.default_rng(seed)
        self._batches = 0
        self._clock: Callable[[], float] = (
            (lambda: self._batches / _BATCHES_BETWEEN_LOOKS) if serial else time.monotonic
        )
        self._look_at = 0.0

    def next(self) -> Drawn | None:
        if (drawn := self._draw()) is None:
            return None
        kinds = [kind for kind in self._imitated if self._sizes[kind]]
        weight = next(self._fading, 0.0)
        if not (kinds or weight):
            return drawn
        weights = np.full(len(drawn.ids), weight, np.float32)
        for kind in kinds:
            weights[_are_of(kind, drawn.ids)] = 1
        return drawn._replace(data=drawn.data | {IMITATED: to_device(weights, drawn.data["action"].device)})

    def _draw(self) -> Drawn | None:
        if self._kept and self._clock() >= self._look_at:
            self._look()
        self._batches += 1
        if not any(self._sizes):
            return self._played.prefetcher.next()
        demos, parts = self._rng.binomial(self._kept, self._sizes[0] / sum(self._sizes)), []
        for kind, count in enumerate((demos, self._kept - demos)):
            if count and (part := self._others[kind][1].take(count)):
                parts.append(part._replace(ids=~(part.ids | kind * _SECOND_KIND)))
        if count := self._batch_size - sum(len(part.ids) for part in parts):
            if (part := self._played.take(count)) is None:
                return None
            parts.insert(0, part)
        data, ids, probabilities = zip(*parts, strict=True)
        columns = {name: torch.cat([each[name] for each in data]) for name in data[0]}
        return Drawn(columns, np.concatenate(ids), np.concatenate(probabilities))

    def update_priorities(self, ids: Array, priorities: Array) -> None:
        if not self._others:
            self._played.prefetcher.update_priorities(ids, priorities)
            return
        if (are_played := ids >= 0).any():
            self._played.prefetcher.update_priorities(ids[are_played], priorities[are_played])
        for kind, (_, portions) in self._others.items():
            if (are_its := _are_of(kind, ids)).any():
                portions.prefetcher.update_priorities(~ids[are_its] & ~_SECOND_KIND, priorities[are_its])

    def diagnostics(self) -> dict[str, float | None]:
        """For another thread. Only the largest return is of all the replays, and not of the played one alone."""
        sampler, everyone = (
            self._played.prefetcher.sampler,
            [self._played, *(each for _, each in list(self._others.values()))],
        )
        return {
            "sample_age": sampler.take_mean_age(),
            "effective_share": sampler.effective_share(),
            "largest_return": max(each.prefetcher.largest_return for each in everyone) if sampler.size else None,
        }

    def close(self) -> None:
        for portions in (self._played, *(portions for _, portions in self._others.values())):
            portions.prefetcher.close()

    def _look(self) -> None:
        self._look_at = self._clock() + _SECONDS_BETWEEN_LOOKS
        for kind, name in enumerate(KINDS):
            if kind not in self._others and (storage := open_kept(self._run, name)):
                self._others[kind] = storage, _Portions(self._prefetcher_of(storage, self._kept))
            if kind in self._others:
                self._sizes[kind] = self._others[kind][0].stats().size
