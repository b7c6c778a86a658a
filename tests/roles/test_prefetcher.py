from concurrent.futures import ThreadPoolExecutor

import numpy as np

from apex.replay import Field, Replay
from apex.replay.export import export_replay
from apex.replay.sampler import Sampler
from apex.roles.prefetcher import Prefetcher


def test_batches_are_whole_and_each_items_last_priority_is_the_one_stored(url, name, tmp_path):
    replay = Replay.create(url, name, fields={"x": Field((1100,), "float32")}, capacity=300, shards=2)
    replay.add({"x": np.arange(256)[:, None].repeat(1100, axis=1)}, np.ones(256))
    storage, wanted = replay._storage, np.ones(256)
    batches = Prefetcher(storage, Sampler(storage, resident=False), ThreadPoolExecutor(1), batch_size=4)
    for step in range(300):
        batch = batches.next()
        assert batch.data["x"].shape == (4, 1100) and np.ptp(batch.data["x"], axis=1).max() == 0
        wanted[batch.data["x"][:, 0].astype(int)] = 2 + step
        batches.update_priorities(batch.ids, np.full(4, 2.0 + step))
    batches.close()
    export_replay(storage, tmp_path / "all.npz")
    stored = np.load(tmp_path / "all.npz")
    np.testing.assert_array_equal(stored["priority"], wanted[stored["x"][:, 0].astype(int)])
