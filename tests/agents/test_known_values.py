"""Each head learns what arithmetic says it should, on tasks of a few states."""

import numpy as np
import pytest
import torch

from apex.agents.networks.heads import make_head
from apex.config.agents import OptimizerSettings
from tests.support.agents import make_agent, update

STATES = np.eye(3, dtype=np.float32)
HEADS = ["scalar", "c51", "qr", "iqn"]


def train(transitions, *, updates=500, **settings):
    """Each transition is (state, action, return, discount, next state). Returns the head and its predictions."""
    small = {"noisy": False, "target_every": 10, "quantiles": 10, "acting_quantiles": 10, "cosines": 16, "atoms": 41}
    agent = make_agent(**{**small, "v_min": -5, "v_max": 15, **settings})
    trainer = agent.make_trainer(OptimizerSettings(learning_rate=2e-2, final_learning_rate=2e-4, decay_updates=updates))
    states, actions, returns, discounts, following = np.array(transitions * 4).T
    batch = {
        "obs": STATES[states.astype(int)],
        "action": actions.astype(np.int64),
        "n_step_return": returns.astype(np.float32),
        "discount": discounts.astype(np.float32),
        "next_obs": STATES[following.astype(int)],
    }
    for step in range(updates):
        update(trainer, batch, step)
    with torch.no_grad():
        features = trainer.online.encoder(torch.from_numpy(STATES))
        return make_head(agent._common, agent.device), trainer.online.predict(features, 2000)


# State 0 leads to state 1, whose actions pay 1 and 4. State 2 pays 1 for ever, and is only ever cut short.
CHAIN = [(0, 0, 1, 0.5, 1), (0, 1, -1, 0, 0), (1, 0, 1, 0, 0), (1, 1, 4, 0, 0), (2, 0, 1, 0.9, 2), (2, 1, 0, 0, 0)]
CHAIN_VALUES = [[3, -1], [1, 4], [10, 0]]


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    "switches",
    [{}, {"rescale_values": True, "double": False, "dueling": False, "target_every": 1, "target_rate": 0.2}],
    ids=["default", "switched"],
)
def test_every_head_learns_the_values_of_a_chain(head, switches):
    head, prediction = train(CHAIN, updates=800, head=head, **switches)
    np.testing.assert_allclose(head.values(prediction.outputs), CHAIN_VALUES, atol=0.25)


@pytest.mark.parametrize("head", HEADS)
def test_munchausen_reaches_its_fixed_point(head):
    # State 1 pays 1 and 4. With alpha 0.5 and tau 1, q = r + 0.5 max(log softmax q, -1): the worse action
    # is clipped to 0.5, and the better one solves to 3.985. State 0 gets 0.5 of their log-sum-exp, 4.015.
    soft = {"munchausen": True, "munchausen_alpha": 0.5, "munchausen_tau": 1.0}
    head, prediction = train([(0, 0, 0, 0.5, 1), (0, 1, -4, 0, 0), *CHAIN[2:4]], head=head, **soft)
    np.testing.assert_allclose(head.values(prediction.outputs)[:2], [[2.007, -4.5], [0.5, 3.985]], atol=0.12)


BANDIT = [(0, 0, 0, 0, 0)] * 3 + [(0, 0, 10, 0, 0)] * 7 + [(0, 1, 5, 0, 0)] * 2


@pytest.mark.parametrize("head", ["qr", "iqn"])
def test_quantiles_are_those_of_a_bandit_that_pays_0_or_10(head):
    _, (outputs, taus) = train(BANDIT, head=head, kappa=0.1)
    levels = (torch.arange(10) + 0.5) / 10 if taus is None else taus[0]
    assert outputs[0, 0, levels < 0.2].abs().mean() < 0.5
    assert (outputs[0, 0, levels > 0.4] - 10).abs().mean() < 0.5
    assert (outputs[0, 1] - 5).abs().mean() < 0.5


def test_atoms_have_the_chances_of_a_bandit_that_pays_0_or_10():
    _, (outputs, _) = train(BANDIT, head="c51")
    chances = outputs[0].softmax(-1)  # Atoms are 0.5 apart, from -5.
    np.testing.assert_allclose([chances[0, 10], chances[0, 30], chances[1, 20]], [0.3, 0.7, 1], atol=0.02)
