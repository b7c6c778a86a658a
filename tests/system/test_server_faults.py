"""The network drops replies, and the server restarts or fills up."""

import signal

import numpy as np
import pytest

from apex.config.sources import Overrides
from apex.core.signals import Stop
from apex.launch.planning import plan
from apex.learner.build import run_learner
from apex.learner.loop import Learner
from apex.learner.ranks import Ranks
from apex.run.connecting import RunAddress
from apex.run.folder import RunFolder
from tests.support.audit import audit_counting
from tests.support.processes import read_csv, wait_for
from tests.support.servers import Proxy


@pytest.mark.full
def test_every_step_lands_once_though_replies_are_lost(apex, own_server):
    proxy = Proxy(own_server.port)
    proxy.lose_every = 13
    apex.url = proxy.url
    for process in (apex.learner("--steps=8000"), apex.actor()):
        process.ends()
    apex.url = own_server.url
    assert sum(audit_counting(apex.export()).values()) == apex.status()["env_steps"] >= 8000
    assert proxy.lost > 10
    proxy.close()


@pytest.mark.full
def test_a_run_goes_on_after_its_server_restarts_whole_older_or_empty(apex, own_server):
    apex.url = own_server.url
    processes = [apex.start("monitor", "--out=seen"), apex.actor(), apex.learner("--set=replay.capacity=3e6")]
    apex.trains()
    own_server.call("SAVE")
    own_server.restart()
    apex.trains(300)
    own_server.restart()
    wait_for(lambda: processes[2].output.count("the server restarted") == 2, "the learner to notice")
    before = apex.trains(300)
    own_server.restart(empty=True)
    processes[2].says("with an empty replay")
    after = apex.until(lambda status: status["learner_steps"] > before["learner_steps"] + 200, "training")
    assert after["env_steps"] > before["env_steps"]
    for process in processes:
        process.signal(signal.SIGTERM)
        process.ends(143)
    audit_counting(apex.export())
    for folder in (apex.out, apex.folder / "seen"):
        events = [row["event"] for row in read_csv(folder / "episodes.csv")]
        assert len(set(events)) == len(events) > 0


@pytest.mark.full
def test_the_trained_policy_refills_an_empty_server(apex, own_server):
    apex.url = own_server.url
    wide = ["--set=network.width=64", "--set=replay.samples_per_insert=4", "--set=replay.min_size=1000"]
    learner, actor = apex.learner(*wide, env="Corridor-v0"), apex.actor()
    apex.until(lambda status: (status["mean_return"] or 0) > 0.9, "learning")
    own_server.restart(empty=True)
    learner.says("with an empty replay")
    apex.until(lambda status: status["replay"]["size"] >= 1000, "the refill")
    data = np.load(apex.export())
    assert (data["action"] == data["obs"][:, :3].argmax(axis=1))[:200].mean() > 0.8  # At random it is a third.
    assert actor.is_running


def test_the_time_limit_keeps_its_clock_when_the_run_is_restored(own_server, name, tmp_path, monkeypatch):
    clocks, real_step = [], Learner.step

    def step(learner):
        clocks.append(learner.stop_conditions.started)
        if len(clocks) == 1:
            own_server.call("FLUSHALL")
        elif learner is not learners[0]:
            stop.set()
        learners.append(learner)
        real_step(learner)

    learners, stop = [], Stop()
    monkeypatch.setattr(Learner, "step", step)
    run_learner(
        plan(Overrides.load(), RunFolder(tmp_path / "run")),
        RunAddress(own_server.url, name),
        RunFolder(tmp_path / "run"),
        stop,
        Ranks(),
    )
    assert len(set(map(id, learners))) == 2 and len(set(clocks)) == 1


@pytest.mark.full
def test_a_full_server_stops_the_actor_with_the_remedy_and_nothing_is_corrupted(apex, own_server):
    apex.url = own_server.url
    learner, actor = apex.learner("--set=replay.capacity=3e6"), apex.actor()
    apex.trains()
    own_server.call("CONFIG", "SET", "maxmemory", 1)
    assert "out of memory: raise its maxmemory" in actor.ends(1).splitlines()[-1]
    assert sum(audit_counting(apex.export()).values()) == apex.status()["replay"]["inserted"]
    own_server.call("CONFIG", "SET", "maxmemory", 0)
    apex.actor()
    apex.trains(100)
    assert learner.is_running
