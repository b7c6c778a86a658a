from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from apex.core.scheduler import InlineExecutor
from apex.learner.dataset import Prefetcher
from apex.replay import Field, Replay
from apex.replay.npz import export_replay
from apex.replay.sampler import Sampler


def test_batches_are_whole_and_each_items_last_priority_is_the_one_stored(url, name, tmp_path):
    replay = Replay.create(url, name, fields={"x": Field((1100,), "float32")}, capacity=300, shards=2)
    replay.add({"x": np.arange(256)[:, None].repeat(1100, axis=1)}, np.ones(256))
    storage, wanted = replay._storage, np.ones(256)
    batches = Prefetcher(
        storage, Sampler(storage, resident=False), ThreadPoolExecutor(1), batch_size=4, priority_lag=4096
    )
    for step in range(300):
        batch = batches.next()
        assert batch.data["x"].shape == (1, 4, 1100) and np.ptp(batch.data["x"], axis=2).max() == 0
        wanted[batch.data["x"][0, :, 0].astype(int)] = 2 + step
        batches.update_priorities(batch.ids, np.full(4, 2.0 + step))
    batches.close()
    export_replay(storage, tmp_path / "all.npz")
    stored = np.load(tmp_path / "all.npz")
    np.testing.assert_array_equal(stored["priority"], wanted[stored["x"][:, 0].astype(int)])


@pytest.mark.parametrize("lag", [0, 7, 16, 64])
def test_a_priority_takes_effect_within_the_lag(url, name, lag):
    replay = Replay.create(url, name, fields={"x": Field((), "int64")}, capacity=4096, alpha=1)
    ids, storage = replay.add({"x": np.arange(4096)}, np.ones(4096)), replay._storage
    batches = Prefetcher(storage, Sampler(storage, seed=0), InlineExecutor(), batch_size=4, priority_lag=lag)
    delays = []
    for item in range(7):  # Each time, one item takes nearly all of the priority.
        batches.next()
        batches.update_priorities(ids[[item]], np.array([1e4 ** (item + 2)]))
        delays.append(next(4 * before for before in range(100) if (batches.next().data["x"] == item).all()))
    assert lag // 2 - 4 <= max(delays) <= lag
