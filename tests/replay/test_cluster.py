import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from apex.replay import Field, Replay
from apex.run import catalog
from apex.store.connection import Store


def test_a_replay_is_spread_evenly_and_stays_exact_through_a_slot_migration(each_server, cluster, name):
    replay = Replay.create(cluster.url, name, fields={"x": Field((), "int64")}, capacity=60_000, alpha=1, shards=6)
    keys = [shard.state_key for shard in replay._storage.shards]
    assert sorted(Counter(cluster.owner(key).id for key in keys).values()) == [2, 2, 2]
    added, is_moving = [], True

    def write():
        while is_moving or len(added) < 600:
            values = np.arange(len(added), len(added) + 10)
            replay.add({"x": values}, 1 + values % 3)
            added.extend(values)
            time.sleep(0.01)

    reader = Replay.open(cluster.members[2].url, name)
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write)
        try:
            reader.sample(10, timeout=60)
            for key in (keys[0], f"apex:{name}:{{{name}}}:replay"):
                cluster.migrate(key, between_keys=lambda: time.sleep(0.05))
        finally:
            is_moving = False
        writer.result()

    assert len(reader) == len(added)
    assert np.ptp(replay._storage.stats().shard_inserted) <= 10
    batch = reader.sample(100_000)
    assert set(batch.data["x"]) == set(added)
    total = sum(1 + value % 3 for value in added)
    np.testing.assert_allclose(batch.probabilities, (1 + batch.data["x"] % 3) / total)
    assert np.bincount(batch.data["x"] % 3) / 100_000 == pytest.approx([1 / 6, 2 / 6, 3 / 6], abs=0.01)
    assert reader.update_priorities(batch.ids[:500], np.ones(500)) == 0

    assert catalog.stored_names(Store(cluster.url)) == [name]
    catalog.remove(Store(cluster.url), name, replay_only=False)
    assert [member.call("DBSIZE") for member in cluster.members] == [0, 0, 0]
