"""A loaded or exported policy plays the environment that it was trained on, or says why not."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium.wrappers import NormalizeObservation

import apex
from apex.errors import UsageError
from apex.tools.export_onnx import export_policy


def train(env, folder, wrappers=(), **settings):
    settings = {"env.wrappers": list(wrappers), "actor.envs": 1, "env.max_episode_steps": 20} | settings
    return apex.train(env, steps=20, serial=True, settings=settings, out=folder).folder


def play(policy, env, seed):
    policy.reset()
    (observation, info), is_over, total = env.reset(seed=seed), False, 0.0
    while not is_over:
        observation, reward, terminated, truncated, info = env.step(policy.act(observation, info))
        is_over, total = terminated or truncated, total + reward
    return total


def test_a_policy_from_under_wrappers_plays_only_its_own_environment(tmp_path):
    wrappers = [{"name": "DiscretizeBoxes", "bins": 7}, {"name": "ActionRepeat", "times": 2}]
    policy = apex.load_policy(train("Pendulum-v1", tmp_path, wrappers, **{"env.kwargs.g": 3.0}))
    with pytest.raises(UsageError, match="trained under DiscretizeBoxes, ActionRepeat"):
        play(policy, gymnasium.make("Pendulum-v1"), 0)

    seed = int(np.random.SeedSequence(0).generate_state(1)[0]) >> 1
    score = apex.evaluate(tmp_path, episodes=1).mean
    assert play(policy, policy.make_env(), seed) == pytest.approx(score)
    assert play(apex.load_policy(tmp_path, as_trained=True), policy.make_env(), seed) == pytest.approx(score)
    assert policy.make_env(g=5.0).unwrapped.g == 5

    with pytest.raises(UsageError, match=r"under DiscretizeBoxes, ActionRepeat.*--as-trained"):
        export_policy(tmp_path, "last", file := tmp_path / "it.onnx")
    export_policy(tmp_path, "last", file, as_trained=True)
    assert "DiscretizeBoxes" in onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map["apex_trained"]
    export_policy(tmp_path, "last", file, as_trained=True)
    with pytest.raises(UsageError, match="--overwrite"):
        export_policy(tmp_path, "last", tmp_path / "config.toml", as_trained=True)


def test_a_wrapper_that_only_reshapes_is_named_when_an_observation_does_not_fit(tmp_path):
    policy = apex.load_policy(train("CartPole-v1", tmp_path, [{"name": "ReshapeObservation", "shape": [2, 2]}]))
    assert policy.act(np.zeros((2, 2))) in (0, 1)
    with pytest.raises(ValueError, match=r"has shape \(4,\).*under ReshapeObservation"):
        play(policy, gymnasium.make("CartPole-v1"), 0)


def test_a_policy_from_without_a_normaliser_is_not_given_normalised_input(tmp_path):
    def make():
        return NormalizeObservation(gymnasium.make("CartPole-v1"))

    policy = apex.load_policy(train(make, tmp_path))
    with pytest.raises(UsageError, match="trained without NormalizeObservation"):
        play(policy, make(), 0)
    raw, _ = gymnasium.make("CartPole-v1").reset(seed=0)
    np.testing.assert_array_equal(policy.make_env(make).reset(seed=0)[0], raw)


def test_an_atari_policy_gets_the_game_with_its_own_actions(tmp_path):
    policy = apex.load_policy(
        train("ALE/Pong-v5", tmp_path, **{"env.max_episode_steps": 80, "replay.capacity": 50_000})
    )
    with pytest.raises(UsageError, match="18 actions"):
        play(policy, gymnasium.make("ALE/Pong-v5"), 0)
    with policy.make_env(render_mode="rgb_array") as env:
        assert env.action_space.n == 18
        assert play(policy, env, 0) == -1  # The first ball is lost.
        assert env.render().shape == (210, 160, 3)


def test_a_policy_with_memory_needs_each_reward_but_begins_afresh_after_a_lost_life(tmp_path):
    settings = {"run.preset": "r2d2-small", "r2d2.size": 8, "replay.capacity": 2000, "network.encoder": "small"}
    settings |= {"atari.life_loss": True, "env.max_episode_steps": 80, "eval.share": 0}
    policy = apex.load_policy(train("ALE/Breakout-v5", tmp_path, **settings))
    with policy.make_env() as env:
        observation, info = env.reset(seed=0)
        policy.act(observation, info)
        with pytest.raises(UsageError, match="sees the last reward"):
            policy.act(observation, info)
        while not info:
            observation, _, terminated, truncated, info = env.step(1)  # It fires, and never moves.
            assert not (terminated or truncated)
        assert policy.act(observation, info) in range(18)


@pytest.mark.parametrize(
    ("env_id", "settings"),
    [("CartPole-v1", {"run.preset": "r2d2-small", "env.frame_stack": 2}), ("Pendulum-v1", {})],
    ids=["memory", "continuous"],
)
def test_a_batch_gets_the_actions_that_each_environment_would_get_alone(tmp_path, env_id, settings):
    train(env_id, tmp_path, **settings)
    batch = apex.load_policy(tmp_path)
    alone = [apex.load_policy(tmp_path) for _ in range(3)]
    envs = gymnasium.make_vec(env_id, 3, "sync", {"autoreset_mode": "SameStep"}, max_episode_steps=25)
    observations, _ = envs.reset(seed=0)
    rewards = np.zeros(3)
    rng = np.random.default_rng(0)
    for _ in range(60):
        actions = batch.act_batch(observations, rewards=rewards)
        expected = [policy.act(observations[row], reward=rewards[row]) for row, policy in enumerate(alone)]
        assert envs.action_space.contains(actions)
        np.testing.assert_allclose(actions, expected, atol=1e-5)
        for name, memory in batch._memory.items():
            np.testing.assert_allclose(memory, np.concatenate([each._memory[name] for each in alone]), atol=1e-5)
        observations, rewards, terminated, truncated, _ = envs.step(rng.permutation(actions))
        batch.reset(terminated | truncated)
        for row in np.flatnonzero(terminated | truncated):
            alone[row].reset()
