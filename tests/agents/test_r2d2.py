import numpy as np
import pytest
import torch

from apex.adders.sequences import sequence_fields
from apex.agents.export import REWARD, STATE
from apex.config.agents import OptimizerSettings
from apex.config.settings import Settings
from apex.config.sources import read_preset
from apex.core.spaces import ArraySpec, EnvironmentSpec
from tests.support.agents import VECTORS, make_agent, played_batch, update, windows
from tests.support.episodes import Ending, time_step

MASKED = EnvironmentSpec(
    (), "", 3, parts=(ArraySpec("a/b", (2,), "float64"), ArraySpec("action_mask", (3,), "bool")), mask="observation"
)
PLAIN = {"noisy": False, "epsilon": 0.5, "head": "scalar"}


def trainer_and_batch(agent):
    trainer = agent.make_trainer(OptimizerSettings())
    fields = sequence_fields(agent._spaces, windows(agent))
    return trainer, *played_batch(agent, fields, trainer.weights())


@pytest.mark.parametrize("spaces", [VECTORS, MASKED], ids=["vectors", "masked"])
@pytest.mark.parametrize(
    "r2d2",
    [{}, {"core": "gru"}, {"core": None}, {"burn_in": 0}, {"burn_in": 1}, {"period": 4, "sees_reward": False}],
    ids=str,
)
def test_with_the_same_weights_the_learner_finds_the_priorities_of_the_actor(spaces, r2d2):
    """So the stored state, the burn-in and the unrolled core give every value that acting step by step gave."""
    agent = make_agent(spaces, r2d2=r2d2, rescale_values=True, reward_clip=4, reward_scale=2, **PLAIN)
    trainer, batch, first = trainer_and_batch(agent)
    np.testing.assert_allclose(update(trainer, batch).priorities, first, atol=1e-5)


@pytest.mark.parametrize("switches", [{"head": "c51"}, {"head": "qr"}, {"head": "iqn", "munchausen": True}], ids=str)
def test_every_head_lowers_its_loss_on_sequences(switches):
    trainer, batch, _ = trainer_and_batch(make_agent(MASKED, r2d2={}, target_every=1000, **switches))
    losses = [update(trainer, batch, step).metrics["loss"] for step in range(40)]
    assert np.mean(losses[-5:]) < np.mean(losses[:5])


@pytest.mark.parametrize("returns", [1, 1000], ids=["unclipped", "clipped"])
def test_the_papers_preset_takes_the_steps_of_a_loss_that_is_summed_over_time(returns):
    preset = Settings.from_values(read_preset("r2d2"))
    agent = make_agent(r2d2={"length": preset.own.length, "period": 40}, **PLAIN)
    trainer, batch, _ = trainer_and_batch(agent)
    batch["n_step_return"] *= returns / 10
    start, steps = trainer.state(), []
    summed = OptimizerSettings(learning_rate=1e-4, epsilon=1e-3, clip_norm=40)
    for optimizer, weight in ((preset.optimizer, 1), (summed, preset.own.length)):
        (trainer := agent.make_trainer(optimizer)).restore(start)
        update(trainer, batch, 1, weights=weight)
        steps.append(
            np.concatenate([(new - start[f"online.{name}"]).ravel() for name, new in trainer.weights().items()])
        )
    np.testing.assert_allclose(*steps, atol=1e-6)


def test_padding_changes_no_priority_and_no_weight():
    results = []
    for noise in (0, 50):
        trainer, batch, _ = trainer_and_batch(make_agent(r2d2={}, **PLAIN))
        places = np.arange(batch["obs"].shape[1])
        padding = (places < 5 - batch["burn_in"][:, None]) | (places > batch["next_step"].max(1, keepdims=True))
        assert padding[:, 0].any() and padding[:, -1].any() and not batch["mask"].all()
        batch["obs"][padding] += noise
        batch["last_reward"][padding] += noise
        batch["n_step_return"][~batch["mask"]] += noise
        results.append((update(trainer, batch).priorities, trainer.weights()))
    np.testing.assert_equal(*results)


def test_gradients_reach_back_through_the_learnt_steps_but_not_into_the_burn_in():
    trainer, batch, _ = trainer_and_batch(make_agent(r2d2={}, **PLAIN))
    sequence = {name: torch.from_numpy(column[batch["burn_in"] == 5][:1]) for name, column in batch.items()}
    sequence["mask"][:] = torch.tensor([False, False, True, False])
    sequence["obs"].requires_grad_()
    update(trainer, sequence, 1)
    assert sequence["obs"].grad[0].abs().sum(1).nonzero().flatten().tolist() == [5, 6, 7]


def test_memory_is_wiped_where_an_episode_ends_or_fails_and_by_a_reset():
    policy, same = make_agent(r2d2={}, **PLAIN).make_greedy_policy(epsilon=0, seed=0), np.ones((3, 3), np.float32)
    fresh = policy.act(same).state_values[0]
    policy.observe(time_step(same, np.ones(3), {0: Ending(same[0], terminal=False)}, failed=[1]))
    assert np.isclose(policy.act(same).state_values, fresh).tolist() == [True, True, False]
    policy.reset()
    assert policy.act(same[:2]).state_values == pytest.approx([fresh] * 2)


@pytest.mark.parametrize(
    ("r2d2", "memory"),
    [({}, [STATE, REWARD]), ({"core": "gru", "sees_reward": False}, [STATE]), ({"core": None}, [])],
)
def test_the_exported_policy_follows_the_greedy_one_through_an_episode(r2d2, memory):
    agent, rng = make_agent(r2d2=r2d2, reward_clip=1, reward_scale=3), np.random.default_rng(0)
    weights = agent.make_trainer(OptimizerSettings()).weights()
    (policy := agent.make_greedy_policy(epsilon=0, seed=0)).load(weights)
    module = agent.make_exported_policy(weights)
    assert list(module.memory) == memory
    carried = [torch.zeros(2, *shape) for shape in module.memory.values()]
    for _ in range(6):
        observations, rewards = rng.normal(size=(2, 3)).astype("f4"), rng.normal(size=2).astype("f4")
        decision, (actions, values, *state) = policy.act(observations), module(torch.from_numpy(observations), *carried)
        assert actions.tolist() == decision.actions.tolist()
        np.testing.assert_allclose(values.amax(1), decision.state_values, atol=1e-6)
        policy.observe(time_step(observations, rewards, actions=decision.actions))
        carried = [*state, torch.from_numpy(rewards)][: len(memory)]
