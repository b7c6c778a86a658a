import dataclasses

import numpy as np
import pytest
from PIL import Image

from apex.adders.nstep import NStepAdder, transition_fields
from apex.config.sections import AtariSettings, EnvSettings
from apex.core.steps import PolicyOutput
from apex.envs import atari
from apex.envs.atari import Game, score_shares
from apex.envs.make import make_envs
from apex.replay.blocks import Layout
from tests.support.episodes import endings_of, read_back


def make(game, *, count=1, max_steps=None, render=False, **settings):
    env = EnvSettings(f"ALE/{game}-v5", max_episode_steps=max_steps)
    return make_envs(env, AtariSettings(**settings), seeds=list(range(count)), render=render)


def play_game(envs, choose):
    outcomes = [envs.step(np.array([choose()]))]
    while not outcomes[-1].episodes:
        outcomes.append(envs.step(np.array([choose()])))
    return outcomes


def test_saber_has_18_actions_and_classic_the_games_own():
    variants = [{}, {"protocol": "classic"}, {"actions": "minimal"}]
    assert [make("Pong", **settings).spaces.actions for settings in variants] == [18, 6, 6]


@pytest.mark.parametrize(("sticky", "same"), [(None, False), (0.0, True)])
def test_under_saber_only_sticky_actions_tell_two_games_apart(sticky, same):
    envs, rng = make("SpaceInvaders", count=2, sticky_actions=sticky), np.random.default_rng(0)
    for _ in range(100):
        envs.step(rng.integers(18).repeat(2))
    assert np.array_equal(*envs.observations) == same


@pytest.mark.parametrize("settings", [{"max_steps": 30}, {"life_loss": True}, {}])
def test_the_learner_gets_the_very_bytes_that_the_policy_saw(settings):
    envs, rng = make("Breakout", **settings), np.random.default_rng(0)
    adder = NStepAdder(envs.spaces, n=1, gamma=1, block_items=8)
    seen, blocks, endings = [], [], 0
    for _ in range(400):
        observations = envs.observations
        decision = PolicyOutput(rng.integers(18, size=1), np.zeros(1), np.zeros(1))
        outcome = envs.step(decision.actions)
        following = endings_of(outcome)[0].observation if endings_of(outcome) else outcome.observations[0]
        seen.append((observations[0].copy(), following.copy()))
        blocks += adder.add(observations, decision, outcome)
        endings += len(endings_of(outcome))
    columns = read_back(Layout(transition_fields(envs.spaces)), blocks + adder.finish())
    stored = list(zip(columns["obs"], columns["next_obs"], strict=True))
    assert endings > 0
    assert np.array_equal(stored, seen)


def test_with_life_loss_one_game_is_still_one_score_of_raw_rewards():
    rng = np.random.default_rng(0)
    outcomes = play_game(make("SpaceInvaders", protocol="classic", life_loss=True), lambda: rng.integers(6))
    (episode,) = outcomes[-1].episodes
    rewards = [outcome.rewards[0] for outcome in outcomes]
    assert [ending.terminal for outcome in outcomes for ending in endings_of(outcome).values()] == [True] * 3
    assert (episode.score, episode.length, episode.extras["frames"]) == (sum(rewards), len(rewards), 4 * len(rewards))
    assert max(rewards) >= 5


def test_saber_cuts_a_game_after_18000_frames_without_reward():
    outcomes = play_game(make("Breakout"), lambda: 0)  # Nobody presses FIRE, so the ball never comes.
    assert (outcomes[-1].episodes[0].extras["frames"], endings_of(outcomes[-1])[0].terminal) == (18_000, False)


def test_a_game_that_reaches_sabers_limit_says_so(monkeypatch, caplog):
    monkeypatch.setitem(atari._PROTOCOLS, "saber", dataclasses.replace(atari._PROTOCOLS["saber"], max_steps=20))
    assert len(play_game(make("Pong"), lambda: 0)) == 20
    assert "cut at 100 hours" in caplog.text


def test_scores_are_taken_at_5_and_30_minutes():
    game = Game()
    for _ in range(5000):
        game.count(1)
    assert game.milestones() == {"return_5min": 4500, "return_30min": 5000}


def test_a_score_that_rolls_over_goes_on_counting_and_a_real_penalty_stays():
    game = Game()
    rewards = [game.count(reward) for reward in (999_900, -999_800, -100, 999_999, -999_999, -30_000)]
    assert rewards == [999_900, 200, -100, 999_999, 1, -30_000]


def test_shares_run_from_random_play_to_the_human_and_the_record():
    assert score_shares("pong", -20.7) == {"human_share": 0, "record_share": 0}
    assert score_shares("breakout", 30.5)["human_share"] == score_shares("breakout", 864)["record_share"] == 1
    assert list(score_shares("surround", 0)) == ["human_share"]
    assert score_shares("tetris", 0) == {}


def test_an_action_out_of_range_is_refused_since_ale_would_hang():
    with pytest.raises(ValueError, match="from 0 to 17"):
        make("Pong").step(np.array([18]))


def test_the_rendered_game_is_the_one_that_is_played():
    envs, rng = (
        make("Breakout", count=2, render=True, protocol="classic", sticky_actions=0.25),
        np.random.default_rng(0),
    )
    worst = np.zeros(2)
    for _ in range(400):
        envs.step(rng.integers(4, size=2))
        shrunk = Image.fromarray(envs.render()).convert("F").resize((84, 84), Image.Resampling.BILINEAR)
        errors = np.abs(np.asarray(shrunk) - envs.observations[:, -1])[:, 76, 6:78].max(axis=1)  # The paddle's row.
        worst = np.maximum(worst, errors)
    assert worst[0] < 60 < worst[1]
    assert envs.render().shape == (210, 160, 3)
