import numpy as np
import pytest
import torch

from apex.agents import Agent, Choice
from apex.agents.exploration import epsilons, ladder_positions
from apex.config.agents import AgentSettings, NetworkSettings, OptimizerSettings
from apex.errors import UsageError
from tests.support.agents import LEVERS, VECTORS, make_agent, update
from tests.support.episodes import Ending, time_step

SAME = np.ones((200, 3), np.float32)


def trained_policy(agent, weights=None, **options):
    policy = agent.make_exploring_policy(**{"positions": np.zeros(len(SAME)), "noise_every": 1, "seed": 0, **options})
    policy.load(weights or agent.make_trainer(OptimizerSettings()).weights())
    return policy


def test_a_policy_acts_at_random_until_it_has_weights():
    agent = make_agent()
    assert (
        70 < agent.make_exploring_policy(positions=np.zeros(200), noise_every=1, seed=0).act(SAME).actions.sum() < 130
    )
    assert len(set(trained_policy(agent).act(SAME).actions)) == 1


def test_noise_is_redrawn_as_often_as_set_and_differs_between_actors():
    agent = make_agent()
    weights = agent.make_trainer(OptimizerSettings()).weights()
    policies, values = [trained_policy(agent, weights, noise_every=3) for _ in range(2)], []
    for policy in policies:
        for _ in range(6):
            values.append(policy.state_values(SAME)[0])
            policy.observe(None)
    assert [len(set(values[start : start + 3])) for start in range(0, 12, 3)] == [1, 1, 1, 1]
    assert len(set(values)) == 4


def test_acting_is_noisy_while_dropout_and_batch_norm_are_at_rest():
    agent = make_agent()
    network = agent.build_network()
    network.encoder.body.extend([torch.nn.BatchNorm1d(32), torch.nn.Dropout(0.5)])
    agent.build_network = lambda: network
    policy = agent.make_exploring_policy(positions=np.zeros(200), noise_every=1, seed=0)
    first = policy.act(SAME).state_values
    policy.observe(None)
    assert np.ptp(first) < 1e-6 < abs(first[0] - policy.state_values(SAME)[0])
    assert network.encoder.body[1].num_batches_tracked == 0


def test_the_epsilon_ladder_covers_its_range_however_many_actors_there_are():
    ladder = np.concatenate(
        [epsilons(AgentSettings(epsilon_ladder=True), ladder_positions(actor=actor, envs=4)) for actor in range(8)]
    )
    places = np.sort((np.log(ladder) / np.log(0.4) - 1) / 7)
    assert ladder[0] == 0.4
    assert 0 < np.diff([*places, 1]).min() < np.diff([*places, 1]).max() < 2 / 32


@pytest.mark.parametrize("head", ["scalar", "c51", "qr"])
@pytest.mark.parametrize("rescale_values", [False, True])
def test_the_actors_first_priority_is_the_one_that_the_learner_would_give(head, rescale_values):
    shaping = {"reward_clip": 2, "reward_scale": 0.5}
    agent = make_agent(head=head, noisy=False, rescale_values=rescale_values, n_step=1, **shaping)
    trainer = agent.make_trainer(OptimizerSettings())
    policy = trained_policy(agent, trainer.weights(), positions=np.zeros(1))
    obs, final = np.random.default_rng(0).random((2, 1, 3), np.float32)
    output = policy.act(obs)
    step = time_step(SAME[:1], np.array([9.0]), {0: Ending(final[0], terminal=False)}, actions=output.actions)
    step.shape_rewards(agent._common.shape_rewards)
    (items,) = agent.make_adder(block_items=8).add(obs, output, step)
    priorities = agent.make_initial_priorities([items], policy)
    assert items.columns["n_step_return"] == [1]
    floats = {name: items.columns[name].astype(np.float32) for name in ("n_step_return", "discount")}
    batch = {"obs": obs, "next_obs": final, "action": items.columns["action"], **floats}
    np.testing.assert_allclose(priorities, update(trainer, batch).priorities, rtol=1e-4)


class Lending(Agent):
    """Its `act` calls `use` on a layer that is not published."""

    unpublished = ("critic.",)

    def build_network(self):
        return torch.nn.ModuleDict({"policy": torch.nn.Linear(3, 2), "critic": torch.nn.Linear(3, 2)})

    def act(self, network, observations, exploration):
        self.use(network.critic, observations)
        return Choice(network.policy(observations).argmax(1))

    def loss(self, online, target, batch, step):
        raise NotImplementedError


def lending_policy(use):
    agent = Lending(VECTORS, None, AgentSettings(), NetworkSettings(), torch.device("cpu"))
    agent.use = use
    return agent.make_greedy_policy(epsilon=0, seed=0)


@pytest.mark.parametrize(
    "use",
    [
        lambda critic, observations: critic(observations),
        lambda critic, observations: torch.cat([observations[0], critic.bias]),
        lambda critic, observations: torch.add(observations[:, :2], other=critic.bias),
        lambda critic, observations: critic.bias.data + 1,
    ],
    ids=["called", "in a list", "by keyword", "by an alias"],
)
def test_act_may_not_compute_with_an_unpublished_tensor(use):
    with pytest.raises(UsageError, match=r"Lending\.act uses critic\.(weight|bias), which actors never get"):
        lending_policy(use)


def test_act_may_ask_for_the_shape_and_device_of_an_unpublished_tensor():
    policy = lending_policy(lambda critic, _: (critic.weight.shape, critic.weight.device, len(critic.bias)))
    assert policy.act(SAME).actions.shape == (200,)


@pytest.mark.parametrize("kind", [{}, {"dpg": {}}, {"sac": {}}], ids=str)
def test_a_replaced_action_gets_its_own_value(kind):
    agent = make_agent(LEVERS if kind else VECTORS, noisy=False, epsilon=0 if "sac" in kind else 0.5, **kind)
    policy = trained_policy(agent)
    output = policy.act(SAME)
    assert np.ptp(output.action_values) > 1e-3
    revalued = policy.revalue(SAME, output._replace(actions=output.actions[::-1].copy()))
    np.testing.assert_allclose(revalued, output.action_values[::-1], atol=1e-5)
