import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from apex.errors import ReplacedError
from apex.run.lease import Lease
from apex.run.state import Run
from apex.store.connection import Store
from tests.support.runs import claim, create_run, report_episodes
from tests.support.servers import Proxy


def test_a_replaced_member_can_write_nothing(store, name):
    run = create_run(store, name)
    old = claim(run, "learner")
    old.release()
    new = claim(run, "learner")
    for write in (lambda: report_episodes(old, [1]), lambda: old.publish({"learner_steps": 9}, weights=b"x")):
        with pytest.raises(ReplacedError, match="has taken over as learner"):
            write()
    old.release()
    progress = run.progress()
    assert (progress.env_steps, progress.learner_steps, progress.weights_version) == (0, 0, 0)
    assert progress.learner_is_alive
    assert (old.starts, new.starts) == (1, 2)


def test_a_report_whose_reply_is_lost_counts_once(own_server, name):
    proxy = Proxy(own_server.port)
    run = create_run(Store(proxy.url, retry_timeout=30), name)
    proxy.lose_every = 2
    lease = claim(run, "actor 0")
    for score in range(10):
        report_episodes(lease, [score])
    assert (run.progress().env_steps, run.recent_returns()[::-1]) == (100, list(range(10)))
    assert proxy.lost >= 5
    proxy.close()


def test_actors_that_start_together_get_different_ids_and_freed_ones_are_used_again(store, name):
    create_run(store, name)
    with ThreadPoolExecutor(16) as pool:
        leases = list(pool.map(lambda _: Lease.claim_any_actor(Run.open(store, name)), range(32)))
    assert len({lease.role for lease in leases}) == 32
    next(lease for lease in leases if lease.role == "actor 0").release()
    assert Lease.claim_any_actor(Run.open(store, name)).role == "actor 0"


def test_a_lease_from_a_clock_that_was_ahead_does_not_shut_its_successor_out(store, name):
    run = create_run(store, name)
    old = claim(run, "learner")
    stored = json.loads(store.call("HGET", run.keys[1], "learner"))
    store.call("HSET", run.keys[1], "learner", json.dumps(stored | {"expires": stored["expires"] + 3_600_000}))
    assert not run.progress().learner_is_alive
    assert claim(run, "learner").generation > old.generation


def test_a_claim_shuts_the_last_holder_out_of_the_replay_too(store, name):
    run = create_run(store, name)
    old = claim(run, "learner")
    old.release()
    claim(run, "learner")
    (shard,) = old.run.storage.shards
    update = shard.request_update(shard.state().epoch, np.zeros(1), np.ones(1, np.float32), old.run.storage.fence)
    with pytest.raises(ReplacedError, match="has taken over as learner"):
        shard.store.ask(update)
