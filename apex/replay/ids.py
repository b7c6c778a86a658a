"""An id is a non-negative int64: 15 bits of epoch, 8 of shard and 40 of counter."""

from collections.abc import Iterator

import numpy as np

from apex.core.arrays import Array

_COUNTER_BITS = 40
MAX_SHARDS = 256


def make_ids(epoch: int, shard: int, counters: Array) -> Array:
    return counters + ((epoch * MAX_SHARDS + shard) << _COUNTER_BITS)


def split_ids(ids: Array) -> Iterator[tuple[int, int, Array, Array]]:
    """For each epoch and shard among `ids`: those two, the positions of its ids, and their counters."""
    origins = ids >> _COUNTER_BITS
    distinct = origins[:1] if (origins == origins[:1]).all() else np.unique(origins)
    for origin in distinct.tolist():
        positions = np.flatnonzero(origins == origin)
        epoch, shard = divmod(origin, MAX_SHARDS)
        yield epoch, shard, positions, ids[positions] & ((1 << _COUNTER_BITS) - 1)
