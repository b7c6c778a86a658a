"""Each agent on Dict observations, from a run and its resumption to a score, a policy and an ONNX file."""

import threading

import gymnasium
import numpy as np
import onnxruntime
import pytest

import apex
from apex.evaluator.evaluate import EvalOptions, evaluate_checkpoint
from apex.run.folder import RunFolder
from apex.tools.export_onnx import export_policy
from tests.support.toy_envs import Aim, Console, Lathe, console_numbers, gated_onnx_inputs

SMALL = {"replay.min_size": 100, "learner.batch_size": 16, "actor.envs": 4, "network.width": 16, "agent.gamma": 0}


def train_and_resume(env, settings, steps, folder):
    first = apex.train(env, steps=steps // 2, settings=SMALL | settings, out=folder, serial=True)
    second = apex.train(steps=steps, out=folder, serial=True)
    assert 0 < first.learner_steps < second.learner_steps
    updates = second.metrics["learner_steps"]
    assert (np.diff(updates) >= 0).all() and np.isfinite(second.metrics["loss"][updates > first.learner_steps]).any()
    export_policy(folder, None, folder / "it.onnx")
    return apex.load_policy(folder), onnxruntime.InferenceSession(folder / "it.onnx")


def score(folder):
    options = EvalOptions(episodes=4)
    return evaluate_checkpoint(RunFolder(folder), "last", options, threading.Event())["mean"]


@pytest.mark.parametrize("kind", ["dpg", "sac"])
def test_an_agent_is_chosen_by_its_settings_and_learns_to_aim_within_its_bounds(kind, tmp_path):
    sizes = {f"{kind}.policy_layers": [16], f"{kind}.critic_layers": [32, 32], "optimizer.learning_rate": 3e-3}
    policy, session = train_and_resume("Aim-v0", sizes | {"replay.samples_per_insert": 4}, 2400, tmp_path)
    assert score(tmp_path) > 2.5  # The best is 4, and always aiming at the middle earns 0.
    for goal, wanted in enumerate(Aim.goals):
        camera = np.zeros((4, 4, 1), np.uint8)
        action = policy.act({"goal": goal, "camera": camera})
        assert Aim.action_space.contains(action) and action.dtype == np.float64
        assert np.abs(action - wanted).sum() < np.abs(action - Aim.goals[1 - goal]).sum()
        (exported,) = session.run(["action"], {"goal": np.int64([goal]), "camera": camera[None]})
        np.testing.assert_allclose(exported, [action], atol=1e-5)


def test_an_action_that_is_part_discrete_is_learnt_and_exported_as_the_environment_takes_it(tmp_path):
    sizes = {"sac.policy_layers": [16], "sac.critic_layers": [32, 32], "optimizer.learning_rate": 3e-3}
    policy, session = train_and_resume("Lathe-v0", sizes | {"replay.samples_per_insert": 6}, 1600, tmp_path)
    for job, (tool, depth) in enumerate(Lathe.jobs):
        action = policy.act(job)
        assert Lathe.action_space.contains(action)
        assert action["tool"] == tool and abs(action["depth"][0] - depth) < 2
        tools, depths = session.run(["action/tool", "action/depth"], {"observation": np.int64([job])})
        assert tools.dtype == np.int64 and tools.tolist() == [tool]
        np.testing.assert_allclose(depths, [action["depth"]], atol=1e-4)


def test_r2d2_obeys_masks_and_its_onnx_file_carries_the_state(tmp_path):
    sizes = {"r2d2.size": 16, "r2d2.length": 3, "r2d2.period": 2, "r2d2.burn_in": 2, "agent.n_step": 1}
    settings = {"agent.kind": "r2d2", "env.frame_stack": 2, "replay.samples_per_insert": 3, "actor.flush": 16}
    policy, session = train_and_resume("Gated-v0", sizes | settings | {"optimizer.learning_rate": 1e-2}, 1000, tmp_path)
    assert score(tmp_path) > 11  # The best legal action earns 13.3 on average, and a random one 10.
    env = gymnasium.make("Gated-v0", disable_env_checker=True)
    for seed in range(2):
        policy.reset()
        (observation, info), reward, state = env.reset(seed=seed), 0, np.zeros((1, 2 * 16 + 3), np.float32)
        for t in range(5):
            memory = {"recurrent_state": state, "last_reward": np.float32([reward])}
            inputs = gated_onnx_inputs(observation, info, t) | memory
            exported, state = session.run(["action", "next_recurrent_state"], inputs)
            assert exported[0] == policy.act(observation, info, reward=np.array([reward]) if seed else reward)
            np.testing.assert_allclose(state, policy._memory["recurrent_state"], atol=1e-4)
            observation, reward, *_, info = env.step(exported[0])
    with pytest.raises(ValueError, match="the reward is nan"):
        policy.act(observation, info, reward=np.nan)
    with pytest.raises(ValueError, match="sees the last reward"):
        policy.act(observation, info)


@pytest.mark.full
def test_actions_with_parts_are_learnt_under_their_masks_and_exported_as_the_environment_takes_them(tmp_path):
    settings = {"network.width": 64, "optimizer.learning_rate": 5e-3, "agent.n_step": 1}
    policy, session = train_and_resume("Console-v0", settings, 3000, tmp_path)
    assert score(tmp_path) > 18  # The best is 20, and random play earns 8.75.
    for seed in range(5):
        observation, info = Console().reset(seed=seed)
        assert Console.action_space.contains(action := policy.act(observation, info))
        inputs = {
            "gear": [observation["gear"]],
            **{f"rest/{at}": [part] for at, part in enumerate(observation["rest"])},
        }
        inputs["action_mask"] = [np.bool([*info["action_mask"]["gear"], *[1] * 8])]
        outputs = ["action/gear", "action/rest/0", "action/rest/1"]
        exported = session.run(outputs, {name: np.array(part) for name, part in inputs.items()})
        assert np.hstack([part[0] for part in exported]).tolist() == console_numbers(action).tolist()


@pytest.mark.parametrize(
    "settings",
    [{"agent.munchausen": True}, {"agent.head": "c51"}, {"agent.kind": "r2d2", "r2d2.size": 8, "replay.min_size": 20}],
    ids=str,
)
def test_the_other_q_learners_take_actions_with_parts(settings, tmp_path):
    """Console raises on an action that is masked or outside its space."""
    settings = SMALL | settings | {"replay.samples_per_insert": 2}
    results = apex.train("Console-v0", steps=300, settings=settings, out=tmp_path, serial=True)
    assert results.learner_steps > 0 and np.isfinite(results.metrics["loss"][-1])
    policy, env = apex.load_policy(tmp_path), Console()
    for seed in range(10):
        policy.reset()
        env.step(policy.act(*env.reset(seed=seed)))
