"""What a run shows, stops at and delivers is what its policy scores."""

import shutil

import numpy as np
import pytest

import apex
from apex.learner import trials
from apex.report.text import score_text
from apex.run.folder import RunFolder
from tests.support import scripted
from tests.support.processes import Commands, read_csv

SMALL = {"replay.min_size": 64, "learner.batch_size": 16, "replay.samples_per_insert": 1, "actor.envs": 4}
FALLING = {"scripted.first": 1.0, "scripted.last": -1.0}


@pytest.fixture
def train(tmp_path, url, name):
    """About 130 updates in 2,400 steps, with a candidate every 400."""

    def train(settings=None, *, env="Dial-v0", out="run", steps=2400, **options):
        settings = SMALL | {"agent.kind": "scripted", "eval.every": 400} | (settings or {})
        where = {"out": tmp_path / out, "redis": url, "run": f"{name}-{out}"}
        return apex.train(env, settings=settings, steps=steps, serial=True, **where, **options)

    return train


def delivered_action(folder):
    return float(apex.load_policy(folder).act(np.zeros(1, np.float32))[0])


def test_the_final_weights_are_a_candidate_and_the_training_returns_decide_nothing(train):
    results = train({"eval.every": 100_000})
    assert (results.score, results.score_interval) == (5, (5, 5))
    assert results.score_env_steps == results.env_steps < 2400 + 100
    assert delivered_action(results.folder) == 1
    assert results.mean_return == 5 * scripted.EXPLORING


def test_a_policy_that_gets_worse_is_delivered_as_it_was_at_its_best(train):
    results = train(FALLING)
    scores = results.evaluations["score"]
    assert scores[0] > 0 and scores.min() == -5
    assert results.score == scores[0] == scores[-1] == apex.evaluate(results.folder).mean
    assert results.score == pytest.approx(5 * delivered_action(results.folder))
    assert apex.evaluate(results.folder, checkpoint="last").mean == -5


def test_a_trials_episodes_are_stored_and_counted_but_are_no_training_episodes(train):
    results = train()
    episodes, during_training = results.episodes, len(results.evaluations["score"]) - 1
    assert set(episodes["return"][episodes["learner_steps"] > 50]) == {5 * scripted.EXPLORING}
    unlisted = results.env_steps - episodes["length"].sum()
    assert during_training >= 4 and 50 * during_training <= unlisted < 50 * (during_training + 1) + 20


def test_a_run_stops_once_fresh_episodes_confirm_its_goal(train):
    results = train(stop_at_return=2, steps=100_000)
    assert results.reason.startswith("the score reached") and results.env_steps < 2400
    assert results.evaluations["episodes"][-2:].tolist() == [10, 30]
    *earlier, reached, confirmed = results.evaluations["score"]
    assert max(earlier) < 2 <= reached == confirmed == results.score == apex.evaluate(results.folder).mean


def test_fine_tuning_never_delivers_less_than_it_began_with(train):
    source = train(out="source")
    results = train({"scripted.first": 0.5, "scripted.last": -1.0}, start_from=source.folder)
    assert (results.score, results.score_env_steps) == (5, 0)
    assert delivered_action(results.folder) == 1


def test_an_episode_that_never_ends_is_scored_over_a_stated_horizon(train, monkeypatch):
    monkeypatch.setattr(trials, "_SHORTEST_HORIZON", 50)
    results = train({"env.kwargs.length": 0, "eval.episodes": 2})
    evaluations = results.evaluations
    assert len(evaluations["score"]) >= 2 and set(evaluations["horizon"]) == {50}
    assert results.score == apex.evaluate(results.folder).mean == 50
    assert "50.0 ± 0.0 over 50 steps" in score_text(vars(RunFolder(results.folder).checkpoints.load().score))


def test_episodes_that_end_late_are_neither_cut_in_training_nor_scored_in_part(train, monkeypatch):
    monkeypatch.setattr(trials, "_SHORTEST_HORIZON", 50)
    results = train({"env.kwargs.length": 175, "eval.episodes": 4})
    assert results.evaluations["horizon"][0] == 50
    assert set(results.episodes["length"]) == {175}
    assert results.score == apex.evaluate(results.folder).mean == 175


@pytest.mark.parametrize("first", [-0.9, 0.9])
@pytest.mark.parametrize(("ending", "delivered"), [(-20.0, -50), (-5.0, -7)])
def test_a_policy_that_goes_on_beats_one_whose_end_is_worse_than_going_on(train, monkeypatch, first, ending, delivered):
    """Going on is worth -10 at this gamma."""
    monkeypatch.setattr(trials, "_SHORTEST_HORIZON", 50)
    settings = {"scripted.first": first, "scripted.last": -first, "agent.gamma": 0.9, "eval.episodes": 2}
    results = train(settings | {"env.kwargs.ending": ending, "eval.horizon": 50}, env="Ledge-v0")
    assert set(results.evaluations["score"]) == {ending - 2, -50}
    assert results.score == apex.evaluate(results.folder).mean == delivered


@pytest.mark.parametrize(("ending", "stays"), [(-20.0, True), (-1.0, False)])
def test_the_horizon_stays_only_where_episodes_end_with_a_penalty(train, monkeypatch, ending, stays):
    monkeypatch.setattr(trials, "_SHORTEST_HORIZON", 50)
    settings = {"scripted.first": -0.9, "scripted.last": 0.9, "eval.episodes": 2}
    results = train(settings | {"env.kwargs": {"ending": ending, "length": 175}}, env="Ledge-v0")
    assert (results.evaluations["score"].min() > -175) == stays


def test_the_metric_decides_which_policy_is_best(train, tmp_path, url, name):
    results = train({"scripted.first": -1.0, "eval.metric": "info_is_success"})
    assert results.score == 1 and -1 < delivered_action(results.folder) < 0
    assert results.evaluations["mean_return"].max() == 5
    output = Commands(tmp_path, url, name).run("eval", str(results.folder), f"--import={scripted.__file__}")
    assert "score: info_is_success 1.0" in output and "success rate: 100%" in output


def test_a_finished_run_is_not_scored_again_unless_its_environment_changes(train):
    first = train(FALLING)
    rows = read_csv(first.folder / "evaluations.csv")
    assert train(FALLING).score == first.score
    assert read_csv(first.folder / "evaluations.csv") == rows
    reversed_pay = train(FALLING | {"env.kwargs.gain": -0.1}, allow_change=["env.kwargs"])
    assert reversed_pay.score == pytest.approx(0.5) and delivered_action(first.folder) == -1


def test_a_callback_sees_the_score_and_its_stop_has_the_final_weights_scored(train):
    seen = []

    def callback(progress):
        seen.append(progress)
        return progress.score > 0

    results = train(steps=10**7, callback=callback)
    assert results.reason == "the callback stopped it"
    assert seen[-1].score_interval == (seen[-1].score,) * 2 and seen[-1].score_env_steps > 0
    assert results.score == pytest.approx(apex.evaluate(results.folder, checkpoint="last").mean)


def test_without_evaluations_a_run_delivers_its_last_weights(train):
    train(FALLING, steps=800)
    results = train(FALLING | {"eval.share": 0})
    assert results.score is None and delivered_action(results.folder) == -1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"eval.share": 0, "run.stop_at_return": 1}, "goes by evaluations"),
        ({"eval.metric": "is_success"}, "as in info_is_success"),
        ({"eval.metric": "info_laps"}, "needs 'laps' in env.info_last"),
    ],
)
def test_settings_under_which_nothing_could_be_scored_are_refused(train, settings, cause):
    with pytest.raises(ValueError, match=cause):
        train(settings)


def test_sac_is_not_resumed_without_its_critics(tmp_path, url, name):
    options = {"settings": SMALL | {"eval.share": 0}, "serial": True, "redis": url, "run": name}
    first = apex.train("Dial-v0", steps=600, out=tmp_path / "first", **options)
    shutil.move(first.folder, tmp_path / "moved")
    with pytest.raises(ValueError, match=r"cannot go on from its server alone, which lacks critics\."):
        apex.train("Dial-v0", steps=900, out=first.folder, **options)
    shutil.copytree(tmp_path / "moved", first.folder, dirs_exist_ok=True)
    assert apex.train("Dial-v0", steps=900, out=first.folder, **options).learner_steps > first.learner_steps


def test_a_checkpoint_of_a_live_run_is_scored_on_simulators_that_no_actor_is_using(train):
    gains = []

    def callback(progress):
        if progress.score > 0:
            gains.append(apex.evaluate(progress.folder).mean / 5 / delivered_action(progress.folder))
        return bool(gains)

    settings = {"env.kwargs.gain": "$actor", "eval.metric": "info_is_success", "scripted.first": -1.0}
    results = train(settings | {"scripted.last": -1.0}, steps=10**7, callback=callback)
    assert gains == [1] and apex.evaluate(results.folder).mean == 0
