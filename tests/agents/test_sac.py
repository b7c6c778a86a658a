from types import SimpleNamespace

import numpy as np
import pytest
import torch

from apex.agents.sac_networks import MixedSacNetwork, SacNetwork, tanh_gaussian
from apex.config.agents import OptimizerSettings, SacSettings
from apex.core.spaces import Bounds, EnvironmentSpec
from tests.support.agents import make_agent, random_batch, update


def box(low, high):
    return EnvironmentSpec((3,), "float32", len(low), bounds=Bounds((len(low),), "float32", low, high))


def temperatures(spaces):
    trainer = make_agent(spaces, sac={}).make_trainer(OptimizerSettings(learning_rate=0.01))
    updates = [update(trainer, random_batch(spaces, 16, step), step) for step in range(20)]
    assert all(np.isfinite(list(each.metrics.values())).all() for each in updates)
    return trainer, [each.metrics["temperature"] for each in updates]


def test_the_log_density_is_that_of_torchs_own_distributions():
    means, log_deviations, noise = torch.randn(3, 5, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    units, found = tanh_gaussian(means=means, log_deviations=log_deviations, noise=noise)
    normal = torch.distributions.Normal(means, log_deviations.exp())
    squashed = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    torch.testing.assert_close(found, squashed.log_prob(units))


def test_a_saturated_tanh_has_the_log_density_and_gradient_of_float64():
    results = []
    for dtype in (torch.float32, torch.float64):
        means = torch.tensor([20.0, -20.0], dtype=dtype, requires_grad=True)
        _, found = tanh_gaussian(means=means, log_deviations=means.new_tensor(0.1).log(), noise=means.new_tensor(0.5))
        results.append([found.tolist(), torch.autograd.grad(found.sum(), means)[0].tolist()])
    np.testing.assert_allclose(*results, rtol=1e-5)
    np.testing.assert_allclose(results[0][1], [2, -2])


@pytest.mark.parametrize(("low", "high"), [(-0.01, 0.01), (100, 500)])
def test_the_scale_of_an_action_does_not_reach_the_temperature(low, high):
    wanted = temperatures(box((-1, -1), (1, 1)))[1]
    assert wanted[-1] < 0.9 * wanted[0]
    np.testing.assert_allclose(temperatures(box((low, low), (high, high)))[1], wanted, rtol=1e-3)


def test_equal_bounds_are_safe_and_the_temperature_is_restored():
    trainer, _ = temperatures(spaces := box((2, -1), (2, 1)))
    (restored := make_agent(spaces, sac={}).make_trainer(OptimizerSettings())).restore(trainer.state())
    assert restored.online.log_temperature == trainer.online.log_temperature < np.log(0.09)
    (policy := make_agent(spaces, sac={}).make_greedy_policy(epsilon=0, seed=0)).load(trainer.weights())
    assert policy.act(np.ones((4, 3), np.float32)).actions[:, 0].tolist() == [2] * 4


@pytest.mark.parametrize(("features", "gain"), [(1, 1), (16, 2), (100, 5), (1000, 6)])
def test_critics_see_the_action_magnified_to_match_the_features(features, gain):
    network = SacNetwork(SimpleNamespace(features=features), box((-1,) * 8, (1,) * 8).bounds, SacSettings(), 1)
    inputs = network.critic_inputs(torch.ones(1, features), torch.full((1, 8), 0.5))
    assert inputs[0].tolist() == [1] * features + [gain / 2] * 8


def test_the_target_is_the_lower_critics_value_plus_the_entropy_of_the_next_action():
    spaces = box((-1, -1), (1, 1))
    agent = make_agent(spaces, sac={"temperature": 0.5}, head="scalar")
    network = agent.build_network()
    for critic, value in zip(network.critics, (3, 2), strict=True):
        *others, bias = critic.parameters()
        for parameter in others:
            parameter.data.zero_()
        bias.data.fill_(value)
    batch = {name: torch.from_numpy(column) for name, column in random_batch(spaces, 8).items()}
    batch["n_step_return"][:] = 100

    torch.manual_seed(1)
    _, log_probs = network.sample(network.encoder(batch["next_obs"]))
    torch.manual_seed(1)
    td_errors = agent.loss(network, network, batch, torch.tensor(0)).priorities
    td_target = 100 + 0.9 * (2 - 0.5 * log_probs)
    torch.testing.assert_close(td_errors, td_target - 3)  # A priority is the first critic's error.


def mixed_network(logits, means):
    """For a choice of 3, a float from 0 to 4, and a choice of 2. It ignores its features, and hardly spreads."""
    bounds = Bounds((3,), "float64", (0, 0, 0), (2, 4, 1))
    network = MixedSacNetwork(SimpleNamespace(features=1), bounds, (3, 0, 2), SacSettings(policy_layers=[]), 1)
    network.policy[-1].weight.data.zero_()
    network.policy[-1].bias.data = torch.tensor([logits, means, [-20.0] * 5]).T.flatten()
    torch.manual_seed(0)
    return network


def test_a_mixed_policy_draws_by_its_logits_and_takes_the_float_that_goes_with_its_choices():
    network = mixed_network(np.log([0.2, 0.5, 0.3, 0.9, 0.1]).tolist(), [-1, 0.4, 1, 0.2, -3])
    best = network.to_bounds(network.best(torch.zeros(1, 1)))
    np.testing.assert_allclose(best.detach(), [[1, 2 + 2 * np.tanh(0.3), 0]], rtol=1e-6)
    normalized, _ = network.sample(torch.zeros(4000, 1))
    actions = network.to_bounds(normalized).detach()
    np.testing.assert_allclose(np.bincount(actions[:, 0].long()) / 4000, [0.2, 0.5, 0.3], atol=0.03)
    np.testing.assert_allclose(actions[:, 2].mean(), 0.1, atol=0.02)
    np.testing.assert_allclose(actions[(actions[:, 0] == 2) & (actions[:, 2] == 1), 1], 2 + 2 * np.tanh(-1), atol=0.03)
    torch.testing.assert_close(network.normalize(actions), normalized)


def test_the_gradient_of_the_choices_is_that_of_their_exact_expected_cost():
    logits, worth, temperature = [0.5, 0.0, -1.0, 1.0, 0.0], torch.tensor([1.0, 3, -2, 0, 2]), torch.tensor(0.7)
    network = mixed_network(logits, [0] * 5)
    loss, _ = network.policy_loss(torch.zeros(100_000, 1), temperature, lambda _, actions: actions[:, 1:] @ worth)
    (found,) = torch.autograd.grad(loss, network.policy[-1].bias)

    exact = torch.tensor(logits, requires_grad=True)
    log_probs = torch.cat([branch.log_softmax(0) for branch in exact.split([3, 2])])
    (wanted,) = torch.autograd.grad(log_probs.exp() @ (temperature * log_probs - worth), exact)
    torch.testing.assert_close(found[::3], wanted, atol=0.02, rtol=0)
