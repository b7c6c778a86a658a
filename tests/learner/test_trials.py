"""How a trial is divided among actors that come and go, which here are leases with made-up notes."""

import numpy as np
import pytest

from apex.config.settings import Settings
from apex.core.scheduler import THREADED
from apex.learner import trials as module
from apex.learner.trials import Trials
from tests.support.runs import claim, create_run

WEIGHTS = {"weight": np.arange(3.0)}


@pytest.fixture
def run(store, name):
    return create_run(store, name, "actor.envs=4")


def open_trial(run, *, is_final=False):
    trials = Trials(claim(run, "learner"), Settings.from_sections(run.manifest.settings), THREADED)
    return trials.play(WEIGHTS, 10, is_final=is_final)


def report(lease, scores):
    episodes = [{"env": 0, "score": score, "length": 1} for score in scores]
    lease.report({"trial": {"id": lease.run.trial().id, "broken": 0, "agents": 1, "episodes": episodes}})


def result_of(trial):
    with pytest.raises(StopIteration) as ended:
        next(trial)
    return ended.value.value


def test_a_trial_waits_for_every_share_and_gives_what_is_left_of_a_lost_one_to_another_actor(run):
    actors, trial = [claim(run, f"actor {number}") for number in range(4)], open_trial(run)
    next(trial)
    assert run.trial().shares == {"actor 0": 4, "actor 1": 3, "actor 2": 3}
    np.testing.assert_array_equal(run.candidate(run.trial().id)["weight"], WEIGHTS["weight"])
    assert run.candidate("another") is None
    report(actors[0], [0] * 4)
    report(actors[1], [1] * 3)
    report(actors[2], [2])
    next(trial)
    actors[2].release()
    next(trial)
    assert run.trial().shares == {"actor 0": 4, "actor 1": 3, "actor 2": 1, "actor 3": 2}
    report(actors[3], [3] * 2)
    assert sorted(episode.score for episode in result_of(trial)) == [0] * 4 + [1] * 3 + [2] + [3] * 2


def test_a_server_that_has_forgotten_the_trial_is_told_again(run):
    claim(run, "actor 0")
    next(trial := open_trial(run))
    before = run.trial()
    run.store.call("HDEL", run.keys[0], "trial")
    run.store.call("DEL", run.candidate_key)
    next(trial)
    assert run.trial() == before and run.candidate(before.id)


def test_a_final_trial_is_given_up_without_an_actor_that_can_play(run, monkeypatch):
    monkeypatch.setattr(module, "_SECONDS_WITHOUT_ACTOR", -1)
    claim(run, "actor 0").report({"is_idle": True})
    assert result_of(open_trial(run, is_final=True)) is None
