import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from apex.errors import ReplacedError, StoreError
from apex.replay import Field, Replay
from apex.replay.npz import export_replay
from apex.replay.shard import Fence
from tests.support.servers import Proxy

FIELDS = {"x": Field((), "int64")}


def create(url, name, capacity=100, **options):
    return Replay.create(url, name, fields=FIELDS, capacity=capacity, **options)


def add(replay, values, priorities=None):
    values = np.asarray(values)
    return replay.add({"x": values}, np.ones(len(values)) if priorities is None else priorities)


def probabilities(replay):
    batch = replay.sample(4000)
    return dict(zip(batch.data["x"].tolist(), batch.probabilities.tolist(), strict=True))


def stored(replay, tmp_path):
    export_replay(replay._storage, tmp_path / "all.npz")
    return dict(np.load(tmp_path / "all.npz"))


def test_the_replay_is_used_without_torch(url, name):
    program = f"""
import sys
from apex.replay import Field, Replay
replay = Replay.create({url!r}, {name!r}, fields={{"x": Field((2,), "float32")}}, capacity=10)
replay.add({{"x": [[1, 2]]}}, [1])
assert replay.sample(1).data["x"].tolist() == [[1, 2]]
assert not {{"torch", "gymnasium", "pydantic"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_alpha_is_applied_once(url, name):
    replay = create(url, name, alpha=0.5)
    ids = add(replay, [0, 1, 2], [4, 9, 9])
    replay.update_priorities(ids[1:], [4, 1])
    assert probabilities(replay) == pytest.approx({0: 0.4, 1: 0.4, 2: 0.2})


def test_without_priorities_items_get_the_highest_seen(url, name):
    replay = create(url, name, alpha=1)
    replay.update_priorities(replay.add({"x": [0, 1]})[:1], [3])
    replay.add({"x": [2]})
    assert probabilities(replay) == pytest.approx({0: 3 / 7, 1: 1 / 7, 2: 3 / 7})


def test_a_late_update_changes_nothing_and_is_counted(url, name):
    replay = create(url, name, capacity=4)
    old = add(replay, range(4))
    add(replay, range(4, 8))
    assert replay.update_priorities(old, [100] * 4) == 4
    assert replay._storage.stats().dropped == 4
    assert probabilities(replay) == dict.fromkeys(range(4, 8), 0.25)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0, 1e300])
def test_a_bad_priority_changes_nothing(url, name, bad):
    replay = create(url, name, shards=2)
    ids = add(replay, range(8))
    with pytest.raises(ValueError, match="priority 7"):
        replay.update_priorities(ids, [5] * 7 + [bad])
    with pytest.raises(ValueError, match="priority 1"):
        add(replay, [8, 9], [1, bad])
    assert probabilities(replay) == dict.fromkeys(range(8), 0.125)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"y": [1]}, "has the fields"),
        ({"x": [[1]]}, "has shape"),
        ({"x": 1}, "batch axis"),
        ({"x": [0.5]}, "cannot hold"),
        ({"x": ["a"]}, "cannot hold"),
        ({"x": np.array([2**63], np.uint64)}, "cannot hold"),
        ({"x": [1, 2]}, "expected 2 numbers"),
        ([1], "expected a dict"),
    ],
)
def test_data_that_does_not_fit_is_refused(url, name, data, cause):
    replay = create(url, name)
    with pytest.raises(ValueError, match=cause):
        replay.add(data, [1])
    assert len(replay) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"capacity": 0},
        {"capacity": 10**9},
        {"capacity": 2, "shards": 3},
        {"shards": 257},
        {"alpha": float("nan")},
        {"fields": {}},
        {"fields": {"x": Field((1 << 20, 1 << 20), "uint8")}},
    ],
)
def test_a_replay_past_the_limits_is_refused_before_anything_is_stored(url, name, store, options):
    with pytest.raises(ValueError, match=r"must|limit"):
        Replay.create(url, name, **{"fields": FIELDS, "capacity": 1000, **options})
    assert store.call("KEYS", f"apex:{name}:*") == []


def test_nested_fields_come_back_nested(url, name):
    fields = {"obs": {"camera": Field((2, 2), "uint8"), "speed": Field((), "float32")}}
    Replay.create(url, name, fields=fields, capacity=5).add({"obs": {"camera": np.eye(2)[None], "speed": [3]}}, [1])
    with Replay.open(url, name) as replay:
        assert replay.fields == fields
        obs = replay.sample(1).data["obs"]
    assert (obs["camera"].tolist(), obs["speed"].tolist()) == ([[[1, 0], [0, 1]]], [3])


def test_creating_again_keeps_the_items_and_refuses_a_difference(url, name):
    add(create(url, name), range(5))
    with pytest.raises(ValueError, match="capacity 100, not 50"):
        create(url, name, capacity=50)
    assert len(create(url, name)) == 5
    with pytest.raises(LookupError, match="no replay named"):
        Replay.open(url, f"{name}-other")


def test_an_empty_replay_is_waited_for(url, name):
    replay = create(url, name)
    with pytest.raises(TimeoutError, match="empty"):
        replay.sample(1, timeout=0.05)
    threading.Timer(0.1, add, [replay, [7]]).start()
    assert replay.sample(2, timeout=60).data["x"].tolist() == [7, 7]


def test_resident_and_fetching_samplers_give_the_same_batches(url, name):
    frames = np.random.default_rng(0).integers(0, 3, (700, 48, 48), np.uint8)
    stacks = np.stack([frames[i : 696 + i] for i in range(4)], axis=1)
    field = Field((4, 48, 48), "uint8", pool="frames", stack_axes=1)
    writer = Replay.create(url, name, fields={"obs": field, **FIELDS}, capacity=150)
    samplers = [Replay.open(url, name, seed=1, resident=resident) for resident in (True, False)]
    start = 0
    for count in [1] * 200 + [31] * 16:  # Single items take more room than the resident ring has.
        writer.add({"obs": stacks[start : start + count], "x": np.arange(start, start + count)})
        start += count
        kept, fetched = (sampler.sample(32).data for sampler in samplers)
        np.testing.assert_array_equal(kept["x"], fetched["x"])
        np.testing.assert_array_equal(kept["obs"], stacks[kept["x"]])
        np.testing.assert_array_equal(fetched["obs"], stacks[kept["x"]])


def test_a_resident_sampler_whose_batch_outgrows_its_ring_goes_on_fetching(url, name):
    stacks = np.random.default_rng(0).integers(256, size=(300, 8, 5), dtype=np.uint8)
    field = Field((8, 5), "uint8", pool="rows", stack_axes=1)
    replay = Replay.create(url, name, fields={"obs": field, **FIELDS}, capacity=300, resident=True)
    replay.add({"obs": stacks, "x": np.arange(300)})
    for size in (2, 1000, 2):
        data = replay.sample(size).data
        np.testing.assert_array_equal(data["obs"], stacks[data["x"]])


def test_a_sampler_that_fell_behind_the_journal_reloads(url, name):
    replay = create(url, name, capacity=1000, alpha=1)
    ids = add(replay, range(2))
    replay.sample(1)
    replay.update_priorities(ids[:1], [3])
    for _ in range(20):
        replay.update_priorities(np.repeat(ids[1:], 4000), np.ones(4000))
    assert probabilities(replay) == {0: 0.75, 1: 0.25}


def write_serials(replay, start):
    for first in range(start, start + 3000, 30):
        add(replay, range(first, first + 30))


def test_forked_writers_lose_nothing(url, name, tmp_path):
    replay = create(url, name, capacity=20_000, shards=3)
    add(replay, [9000])
    context = multiprocessing.get_context("fork")
    writers = [context.Process(target=write_serials, args=(replay, start)) for start in (0, 3000, 6000)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert sorted(stored(replay, tmp_path)["x"]) == list(range(9001))
    assert np.ptp(replay._storage.stats().shard_inserted) <= 300


def test_samples_and_exports_are_whole_while_writers_overwrite_the_replay(url, name, tmp_path):
    replay = create(url, name, capacity=64, shards=2, resident=False)
    added, seen = {}, {}

    def write(start):
        writer = Replay.open(url, name)
        for first in range(start, start + 4000, 20):
            values = np.arange(first, first + 20)
            added.update(zip(add(writer, values, values + 1).tolist(), values.tolist(), strict=True))

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, start) for start in (0, 4000)]
        while not all(writer.done() for writer in writers):
            batch = replay.sample(50)
            seen.update(zip(batch.ids.tolist(), batch.data["x"].tolist(), strict=True))
            exported = stored(replay, tmp_path)
            np.testing.assert_array_equal(exported["priority"], exported["x"] + 1)
    assert len(added) == 8000
    assert seen and seen.items() <= added.items()


def test_an_insert_whose_reply_is_lost_lands_once(own_server, name, tmp_path):
    proxy = Proxy(own_server.port)
    replay = create(proxy.url, name, capacity=10_000, shards=2)
    proxy.lose_every = 3
    ids = np.concatenate([add(replay, range(first, first + 10)) for first in range(0, 300, 10)])
    batch = replay.sample(500)
    np.testing.assert_array_equal(ids[batch.data["x"]], batch.ids)
    assert sorted(stored(replay, tmp_path)["x"]) == list(range(300))
    assert proxy.lost >= 10
    proxy.close()


def test_ids_from_before_a_restart_never_reach_the_items_that_reuse_their_numbers(own_server, name):
    replay = create(own_server.url, name, alpha=1)
    add(replay, [0])
    own_server.call("SAVE")
    stale = []
    for value in (1, 2, 3):  # Each restart goes back to the same snapshot.
        stale += add(replay, [value]).tolist()
        assert replay.update_priorities(stale[:-1], [100] * (value - 1)) == value - 1
        assert probabilities(replay) == {0: 0.5, value: 0.5}
        own_server.restart()
    assert probabilities(replay) == {0: 1}


def test_a_replay_that_the_server_lost_is_an_error(own_server, name):
    replay = create(own_server.url, name)
    own_server.restart(empty=True)
    with pytest.raises(LookupError, match="is gone"):
        add(replay, [1])
    assert own_server.call("DBSIZE") == 0


def test_a_replaced_holder_cannot_write(url, name):
    old, new = create(url, name, shards=2), Replay.open(url, name)
    old._storage.fence, new._storage.fence = Fence("actor 0", 1), Fence("actor 0", 2)
    ids = add(old, [0])
    new._storage.raise_fence()
    with pytest.raises(ReplacedError):
        add(old, [1])
    with pytest.raises(ReplacedError):
        old.update_priorities(ids, [9])
    add(new, [2])
    assert probabilities(new) == {0: 0.5, 2: 0.5}


def test_a_full_server_refuses_whole_inserts_and_still_serves_samples(own_server, name):
    replay = create(own_server.url, name, capacity=4, alpha=1)
    ids = add(replay, range(4))
    own_server.call("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(StoreError, match=r"out of memory.*maxmemory"):
        add(replay, [4])
    replay.update_priorities(ids[:1], [5])
    assert probabilities(replay) == {0: 5 / 8, 1: 1 / 8, 2: 1 / 8, 3: 1 / 8}


def test_a_read_only_or_evicting_server_is_named_as_the_cause(own_server, name):
    replay = create(own_server.url, name)
    own_server.call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    with pytest.raises(StoreError, match=r"evict.*noeviction"):
        Replay.open(own_server.url, name)
    own_server.call("REPLICAOF", "127.0.0.1", own_server.port)
    replay._storage.store.retry_timeout = 0.05
    with pytest.raises(StoreError, match=r"read-only.*primary"):
        add(replay, [1])


def test_nothing_grows_and_nothing_outside_the_prefix_is_touched(own_server, name):
    own_server.call("SET", "theirs", "kept")
    replay = create(own_server.url, name, capacity=1000)

    def cycle(times):
        for _ in range(10 * times):
            replay.update_priorities(add(replay, range(100)), np.ones(100))
        shard = replay._storage.shards[0]
        _, blocks, table, journal, receipts, *_ = shard.keys
        lengths = [("HLEN", blocks), ("STRLEN", table), ("XLEN", journal), ("HLEN", receipts)]
        return np.array([own_server.call(*command) for command in lengths])

    assert (cycle(20) * 1.1 >= cycle(20)).all()
    assert [key for key in own_server.call("KEYS", "*") if not key.startswith(f"apex:{name}:".encode())] == [b"theirs"]
