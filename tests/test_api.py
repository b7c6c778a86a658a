"""`apex.train` and `apex.load_policy`, with code that only this process has registered."""

import random
import signal
import sys
import time

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch

import apex
from apex.actor.build import open_actor
from apex.config.agents import NetworkSettings, OptimizerSettings
from apex.config.sources import Overrides
from apex.core.scheduler import INLINE
from apex.core.signals import Stop
from apex.core.spaces import EnvironmentSpec
from apex.launch.planning import plan
from apex.learner.build import open_learner
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.tools.export_onnx import export_policy
from tests.support.agents import make_agent, random_batch
from tests.support.processes import QUICK, read_csv
from tests.support.toy_envs import gated_onnx_inputs

SMALL = {"replay.min_size": 100, "learner.batch_size": 16, "replay.samples_per_insert": 2, "actor.envs": 4}


def test_a_run_on_nested_masked_observations_gives_a_policy_that_onnx_matches(tmp_path):
    settings = SMALL | {"env.frame_stack": 2, "agent.head": "iqn", "env.info_last": ["won"], "agent.gamma": 0}
    results = apex.train("Gated-v0", steps=2500, settings=settings, serial=True, out=tmp_path / "run")
    assert "budget" in results.reason
    assert set(results.episodes["length"]) == {5} and results.episodes["info_won"].all()
    assert results.metrics["learner_steps"][-1] == results.learner_steps > 200

    export_policy(results.folder, None, tmp_path / "it.onnx")
    session, policy = onnxruntime.InferenceSession(tmp_path / "it.onnx"), apex.load_policy(results.folder)
    env = gymnasium.make("Gated-v0", disable_env_checker=True)
    for seed in range(4):
        policy.reset()
        observation, info = env.reset(seed=seed)
        for t in range(5):
            inputs = gated_onnx_inputs(observation, info, t)
            action = policy.act(observation, info)
            assert action == session.run(["action"], inputs)[0][0] == 1 + np.flatnonzero(info["action_mask"])[-1]
            observation, *_, info = env.step(action)
    with pytest.raises(ValueError, match=r"action_mask.*is missing"):
        policy.act(observation)


def test_the_exported_impala_has_the_values_of_the_trained_one():
    spaces = EnvironmentSpec((4, 84, 84), "uint8", 3, stacked=True)
    agent = make_agent(spaces, NetworkSettings(encoder="impala", impala_scale=1))
    weights, images = agent.make_trainer(OptimizerSettings()).weights(), 200 * random_batch(spaces, 2)["obs"]
    (policy := agent.make_greedy_policy(epsilon=0, seed=0)).load(weights)
    values = agent.make_exported_policy(weights)(torch.from_numpy(images))[1]
    np.testing.assert_allclose(values.amax(1), policy.state_values(images), rtol=1e-5)


def test_a_run_starts_from_the_weights_of_another_with_an_encoder_of_the_users(tmp_path):
    apex.register_encoder("wide", lambda shape, features: torch.nn.Linear(shape[0], features))
    settings = SMALL | {"network.encoder": "wide", "network.options": {"features": 7}}
    first = apex.train(steps=300, settings=settings, serial=True, out=tmp_path / "first")
    settings = SMALL | {"run.start_from": first.folder, "replay.min_size": 5000}  # The network's are inherited.
    second = apex.train(steps=100, seed=1, settings=settings, serial=True, out=tmp_path / "second")
    ours, theirs = (RunFolder(run.folder).checkpoints.newest().tensors for run in (first, second))
    assert second.learner_steps == 0 < first.learner_steps
    assert ours["online.encoder.body.weight"].shape == (7, 4)
    np.testing.assert_array_equal(ours["online.encoder.body.weight"], theirs["target.encoder.body.weight"])
    with pytest.raises(ValueError, match=r"cannot start from.*size mismatch") as kept:
        apex.train(settings=settings | {"network.options.features": 8}, serial=True, out=tmp_path / "third")
    assert kept.value and apex.train(steps=100, settings=settings, serial=True, out=tmp_path / "third").env_steps


def test_a_serial_run_leaves_its_callers_process_as_it_was(tmp_path, caplog):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        modes = torch.get_num_threads(), torch.get_default_dtype(), sys.float_info.min / 2
        return generators, modes, signal.getsignal(signal.SIGINT)

    torch.set_flush_denormal(False)
    torch.set_default_dtype(torch.float64)
    try:
        before, settings = state(), SMALL | {"learner.threads": torch.get_num_threads() + 1, "actor.flush": 4}
        apex.train("Gated-v0", steps=200, settings=settings, serial=True, out=tmp_path)
        assert state() == before
    finally:
        torch.set_default_dtype(torch.float32)
    apex.train(
        steps=208,
        out=tmp_path,
        serial=True,
        settings={"optimizer.learning_rate": 0.5},
        allow_change=["optimizer.learning_rate"],
    )
    assert "its mean return is that of older ones" in caplog.text
    assert [(row["setting"], row["after"]) for row in read_csv(tmp_path / "changes.csv")] == [
        ("run.steps", "208"),
        ("optimizer.learning_rate", "0.5"),
    ]


def test_a_serial_run_that_was_started_anew_counts_its_time_limit_from_the_first_start(tmp_path, monkeypatch):
    monkeypatch.setattr("apex.launch.serial.first_start", lambda: time.monotonic() - 3600)
    results = apex.train(steps=2000, time_limit="1h", settings=SMALL | {"eval.share": 0}, out=tmp_path, serial=True)
    assert "time limit" in results.reason and results.env_steps < 2000


def test_a_real_time_actor_waits_only_between_episodes(store, name, tmp_path):
    assignments = [
        *(option.removeprefix("--set=") for option in QUICK),
        "actor.envs=1",
        "actor.flush=1",
        "env.id=Gated-v0",
    ]
    spec = plan(
        Overrides.load(assignments=[*assignments, "actor.throttle_between_episodes=true", "replay.min_size=13"])
    )
    with (
        open_learner(spec, store, name, RunFolder(tmp_path), Stop(), scheduler=INLINE) as learner,
        open_actor(Run.open(store, name), 0, Stop(), scheduler=INLINE) as actor,
    ):
        pauses = set()
        for _ in range(3):
            for _ in range(400):
                actor.step()
            pauses.add(actor.outbox.steps)
            for _ in range(3):
                learner.step()
    assert len(pauses) == 3
    assert all(steps % 5 == 0 for steps in pauses)
