import numpy as np
import onnxruntime
import pytest
import torch

import apex
from apex.agents.exploration import Exploration
from apex.agents.networks.statistics import LARGEST_RETURN, ObservationStatistics, RewardStatistics
from apex.config.agents import AgentSettings, NetworkSettings, OptimizerSettings
from apex.core.arrays import STATISTICS, halved
from apex.run.checkpoints import load_checkpoint
from apex.tools.export_onnx import export_policy
from tests.support import toy_envs  # noqa: F401
from tests.support.agents import VECTORS, make_agent, random_batch, update

SMALL = {"replay.min_size": 100, "learner.batch_size": 16, "actor.envs": 4, "replay.samples_per_insert": 4}
NORMALIZED = NetworkSettings(width=32, layers=1, normalize_observations=True)


def observed(*batches):
    statistics = ObservationStatistics((batches[0].shape[1],), torch.float32)
    for batch in batches:
        statistics.update(batch)
    return statistics


def noise(count=20):
    return list(torch.randn(count, 64, 2, generator=torch.Generator().manual_seed(0)))


def rewarded(batches):
    RewardStatistics.add_to(network := torch.nn.Module())
    statistics = RewardStatistics(network, AgentSettings(n_step=1))
    for returns, ids in batches:
        returns = torch.tensor(returns, dtype=torch.float32)[:, None]
        statistics.update(returns, torch.full_like(returns, 0.9), torch.tensor(ids), torch.ones_like(returns))
    return statistics


def test_observations_are_standardised_whatever_their_scale_and_offset():
    batches = [batch * torch.tensor([1e-6, 100]) + torch.tensor([0, 101_325]) for batch in noise()]
    scores = observed(*batches)(torch.cat(batches))
    np.testing.assert_allclose([scores.mean(0), scores.std(0)], [[0, 0], [1, 1]], atol=0.05)


def test_an_element_that_never_varied_gives_0_and_stays_bounded_when_it_does():
    statistics = observed(*[torch.tensor([[0.0, 0.1, -7e8]]).repeat(64, 1)] * 5)
    assert statistics(torch.tensor([[0, 0.1, -7e8], [1, 5, 0]])).tolist() == [[0, 0, 0], [10, 10, 10]]


@pytest.mark.parametrize("at", [0, 10])
def test_one_huge_observation_hardly_moves_the_statistics(at):
    batches = noise(50)
    batches[at][3] = 1e30
    np.testing.assert_allclose(observed(*batches).deviation, 1, atol=0.1)


def test_a_mean_that_jumps_is_followed():
    statistics = observed(*noise(), *(batch + 1000 for batch in noise()))
    np.testing.assert_allclose([statistics.mean, statistics.deviation], 500, rtol=0.05)


def test_rewards_that_stay_0_give_0_and_the_first_one_sets_the_unit():
    nothing = [([0] * 8, range(8))] * 50
    assert rewarded(nothing).normalize(torch.zeros(2)).tolist() == [0, 0]
    statistics = rewarded([*nothing, ([0] * 7 + [1e-4], range(8))])
    assert statistics.normalize(torch.tensor(1e-4)).item() == pytest.approx(4)


def test_one_huge_reward_does_not_flatten_the_others_however_often_it_is_sampled():
    usual = [([1] * 16, range(16))] * 20
    statistics = rewarded([*usual, *[([1e20] * 2 + [1] * 14, [99, 99, *range(14)])] * 20])
    assert statistics.unit.item() == pytest.approx(rewarded(usual).unit.item(), rel=0.01)
    assert statistics.normalize(torch.tensor(1e20)) == 5


def test_statistics_are_shared_with_the_target_restored_and_published_with_all_their_digits():
    agent = make_agent(VECTORS, NORMALIZED, normalize_rewards=True)
    trainer, restored = (agent.make_trainer(OptimizerSettings()) for _ in range(2))
    batch = random_batch(VECTORS, 16)
    update(trainer, batch | {"obs": batch["obs"] + 1000.25})
    restored.restore(state := trainer.state())
    names = [name for name in trainer.weights() if STATISTICS in name]
    assert state[f"online.{LARGEST_RETURN}"] > 0 and len(names) == 7
    for name in names:
        for found in (state[f"target.{name}"], restored.weights()[name], halved(trainer.weights())[name]):
            np.testing.assert_array_equal(found, state[f"online.{name}"], strict=True)


def test_exploration_stays_wide_until_a_reward_has_been_seen():
    exploration = Exploration(VECTORS, np.zeros(4), seed=0)
    exploration.load({LARGEST_RETURN: np.float32(0)})
    np.testing.assert_allclose(exploration.is_random((4, 2000)).mean(1), [1, 0.38, 0.76, 0.15], atol=0.04)
    exploration.load({LARGEST_RETURN: np.float32(1e-9)})
    assert not exploration.is_random((4, 2000)).any()


@pytest.mark.parametrize(
    "agent",
    [
        {},
        pytest.param({"agent.kind": "r2d2", "r2d2.size": 8, "replay.min_size": 20}, marks=pytest.mark.full),
        pytest.param(
            {
                "env.kwargs.is_box": True,
                "sac.critic_layers": [16],
                "replay.alpha": 0.5,
                "agent.first_priority": "actor",
            },
            marks=pytest.mark.full,
        ),
        pytest.param({"env.kwargs.is_box": True, "dpg.critic_layers": [16]}, marks=pytest.mark.full),
    ],
    ids=["dqn", "r2d2", "sac", "dpg"],
)
def test_a_serial_run_in_units_of_other_powers_of_two_takes_the_same_actions(agent, tmp_path):
    def returns(unit, reward):
        settings = SMALL | agent | {"env.kwargs.unit": unit, "env.kwargs.reward": reward}
        results = apex.train("Valve-v0", steps=1200, serial=True, settings=settings, out=tmp_path / str(unit))
        assert results.learner_steps > 20
        return (results.episodes["return"] / reward).tolist()

    assert returns(2.0**-20, 2.0**14) == returns(1.0, 1.0) == returns(2.0**12, 2.0**-16)


def test_a_pressure_in_pascals_is_learnt_and_every_export_takes_it_raw(tmp_path):
    kwargs = {"unit": 100, "offset": 101_325, "reward": 1e4}
    settings = SMALL | {"env.kwargs": kwargs, "agent.gamma": 0, "agent.n_step": 1}
    apex.train("Valve-v0", steps=3000, settings=settings, serial=True, out=tmp_path / "first")
    idle = settings | {"run.start_from": tmp_path / "first", "replay.min_size": 5000}
    apex.train("Valve-v0", steps=50, settings=idle, serial=True, out=tmp_path / "second")
    readings = np.float32([[101_255, 101_625], [101_395, 101_625]])
    for folder in (tmp_path / "first", tmp_path / "second"):
        assert [apex.load_policy(folder).act(reading) for reading in readings] == [-1, 1]
    export_policy(tmp_path / "first", None, tmp_path / "it.onnx")
    actions, values = onnxruntime.InferenceSession(tmp_path / "it.onnx").run(None, {"observation": readings})
    assert actions.tolist() == [-1, 1]
    np.testing.assert_allclose(values.max(1), 1e4, rtol=0.3)
    assert load_checkpoint(tmp_path / "first").tensors[f"online.{LARGEST_RETURN}"] >= 1e4
