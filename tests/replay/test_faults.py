"""Threads, forks, failovers and damage."""

import logging
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from apex.errors import FormatError, StoreError
from apex.replay import Replay
from apex.replay.npz import export_replay
from apex.replay.shard import ENTRY, Fence
from apex.store.connection import Store
from tests.replay.test_replay import add, create
from tests.support.servers import free_port


def wait_for_log(caplog, text, work):
    while text not in caplog.text and not work.done():
        time.sleep(0.005)


@pytest.fixture(autouse=True)
def logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("apex"), "propagate", True)
    caplog.set_level(logging.INFO, "apex")


def test_a_sample_times_out_while_another_thread_waits(url, name, caplog):
    replay = create(url, name)
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(replay.sample, 1, timeout=30)
        wait_for_log(caplog, "waiting for the first item", patient)
        with pytest.raises(TimeoutError, match="empty"):
            replay.sample(1, timeout=0.05)
        add(replay, [7])
        assert patient.result().data["x"].tolist() == [7]


def in_a_fork(work):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(work()))
    child.start()
    try:
        return results.get(timeout=30)
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("seed", [None, 1])
def test_forks_draw_batches_of_their_own_and_leave_the_parents_alone(url, name, seed):
    replay, twin = create(url, name, seed=seed), Replay.open(url, name, seed=seed)
    add(replay, range(100))

    def draw(source=replay):
        return tuple(source.sample(20).data["x"].tolist())

    first, children, second = draw(), [in_a_fork(draw) for _ in range(2)], draw()
    assert len({first, *children, second}) == 4
    assert ((first, second) == (draw(twin), draw(twin))) == (seed is not None)


def test_a_fork_does_not_wait_for_the_locks_that_its_parent_held(url, name):
    replay = create(url, name)
    locks = [replay._sampler.get()._lock, replay._inserter.get()._lock]
    locks.append(replay._storage.store.topology.primaries[0]._pool()._lock)
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(lambda: [lock.acquire() for lock in locks]).result()
        try:
            assert in_a_fork(lambda: (len(add(replay, [7])), replay.sample(1).data["x"].tolist())) == (1, [7])
        finally:
            other_thread.submit(lambda: [lock.release() for lock in locks])


@pytest.mark.parametrize("refusal", ["READONLY", "MASTERDOWN", "NOREPLICAS"])
def test_a_failover_is_waited_out(each_server, own_server, name, caplog, refusal):
    replay = create(own_server.url, name)
    own_server.call("CONFIG", "SET", "replica-serve-stale-data", "no" if refusal == "MASTERDOWN" else "yes")
    if refusal == "NOREPLICAS":
        own_server.call("CONFIG", "SET", "min-replicas-to-write", 1)
    else:
        own_server.call("REPLICAOF", "127.0.0.1", free_port())
    with ThreadPoolExecutor() as pool:
        adding = pool.submit(add, replay, [7])
        wait_for_log(caplog, "waiting for Redis", adding)
        own_server.call("CONFIG", "SET", "min-replicas-to-write", 0)
        own_server.call("REPLICAOF", "NO", "ONE")
        adding.result()
    assert (len(replay), replay.sample(1).data["x"].tolist()) == (1, [7])


@pytest.mark.parametrize("serves_stale_data", ["yes", "no"])
def test_a_replica_named_at_the_start_is_not_waited_for(own_server, caplog, serves_stale_data):
    own_server.call("CONFIG", "SET", "replica-serve-stale-data", serves_stale_data)
    own_server.call("REPLICAOF", "127.0.0.1", free_port())
    store = Store(own_server.url, retry_timeout=5)
    store.check_server()
    with pytest.raises(StoreError, match="replica: connect to its primary"):
        store.call("SET", "x", 1)
    assert "waiting" not in caplog.text


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0])
@pytest.mark.parametrize("write", ["insert", "update"])
def test_a_bad_stored_priority_is_named_as_damage(url, name, tmp_path, write, bad):
    replay = create(url, name)
    add(replay, [0])
    replay.sample(1)
    (shard,), entries = replay._storage.shards, np.array([(bad, 0, 1)], ENTRY)
    if write == "insert":
        shard.store.pipeline([shard.script("insert", *Fence(), "faulty", 1, bad, entries.tobytes(), 0, b"")])
    else:
        shard.store.ask(shard.request_update(shard.state().epoch, np.zeros(1), entries["priority"], Fence()))
    for _ in range(2):
        with pytest.raises(FormatError, match="journal is damaged"):
            replay.sample(1)
    with pytest.raises(FormatError, match="table is damaged"):
        Replay.open(url, name).sample(1)
    with pytest.raises(FormatError, match="table is damaged"):
        export_replay(replay._storage, tmp_path / "all.npz")


@pytest.mark.parametrize("per_request", [5, 1000])
def test_each_block_is_fetched_once_per_batch(url, name, monkeypatch, per_request):
    replay, fetched = create(url, name, capacity=1000, shards=2, resident=False), []
    ids = add(replay, range(1000))
    monkeypatch.setattr("apex.replay.sampler._MAX_FETCH_BYTES", per_request * 16 * 8)  # 16 items of 8 bytes in a block
    for shard in replay._storage.shards:

        def request_blocks(epoch, firsts, shard=shard, real=shard.request_blocks):
            assert len(firsts) <= per_request
            fetched.extend((shard.index, first) for first in firsts)
            return real(epoch, firsts)

        monkeypatch.setattr(shard, "request_blocks", request_blocks)
    batch = replay.sample(512)
    np.testing.assert_array_equal(ids[batch.data["x"]], batch.ids)
    assert len(set(fetched)) == len(fetched) <= 63
