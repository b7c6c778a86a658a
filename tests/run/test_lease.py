import pytest

from apex.store.connection import Store
from apex.store.errors import ReplacedError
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
    run = create_run(Store(proxy.url, patience=30), name)
    proxy.lose_every = 2
    lease = claim(run, "actor 0")
    for score in range(10):
        report_episodes(lease, [score])
    assert (run.progress().env_steps, run.recent_returns()[::-1]) == (100, list(range(10)))
    assert proxy.lost >= 5
    proxy.close()
