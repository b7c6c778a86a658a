import numpy as np
import pytest
import torch

from apex.adders.nstep import transition_fields
from apex.agents.networks.weights import export_weights
from apex.config.agents import NetworkSettings, OptimizerSettings
from apex.core.spaces import Bounds, EnvironmentSpec
from apex.errors import FormatError
from tests.support.agents import LEVERS, make_agent, played_batch, random_batch, update

BATCH = random_batch(LEVERS, 5)
SAME = np.zeros((4000, 3), np.float32)
MIDDLE, REACH = np.array([4, -0.5]), np.array([2, 0.5])


def explorer(agent, positions):
    policy = agent.make_exploring_policy(positions=positions, noise_every=1, seed=0)
    policy.load(agent.make_trainer(OptimizerSettings()).weights())
    return policy


def make_constant(critic, value):
    critic[-1].weight.data.zero_()
    critic[-1].bias.data.fill_(value)


@pytest.mark.parametrize(
    ("head", "dpg"),
    [
        ("scalar", {}),
        ("scalar", {"twin_critics": True, "smoothing": 0.05}),
        ("c51", {"twin_critics": True}),
        ("qr", {}),
    ],
)
def test_it_learns_the_best_action_of_each_state_and_its_value(head, dpg):
    # An action pays 1, less its squared distance from the best in units of the reach. Gamma 0.5 doubles the 1.
    best, rng, states = np.array([[3, -0.25], [5, -0.5], [4, -0.75]]), np.random.default_rng(0), np.eye(3, dtype="f4")
    sizes = {"atoms": 31, "v_min": -4, "v_max": 3.5, "quantiles": 4, "target_every": 10}
    agent = make_agent(LEVERS, NetworkSettings(layers=0), dpg=dpg | {"critic_layers": [48, 48]}, head=head, **sizes)
    trainer = agent.make_trainer(OptimizerSettings(learning_rate=1e-2, final_learning_rate=1e-4, decay_updates=500))
    for step in range(500):
        batch, state = random_batch(LEVERS, 48, step), rng.integers(3, size=48)
        rewards = 1 - np.square((batch["action"] - best[state]) / REACH).sum(1, dtype="f4")
        batch |= {"obs": states[state], "next_obs": states[state], "n_step_return": rewards}
        update(trainer, batch | {"discount": np.full(48, 0.5, "f4")}, step)
    (greedy := agent.make_greedy_policy(epsilon=0, seed=0)).load(trainer.weights())
    assert np.abs((greedy.act(states).actions - best) / REACH).max() < 0.2
    (acting := agent.make_exploring_policy(positions=np.zeros(3), noise_every=1, seed=0)).load(trainer.weights())
    np.testing.assert_allclose(acting.state_values(states), 2, atol=0.25)


def test_without_weights_it_acts_uniformly_within_the_bounds():
    actions = (
        make_agent(LEVERS, dpg={})
        .make_exploring_policy(positions=np.zeros(4000), noise_every=1, seed=0)
        .act(SAME)
        .actions
    )
    np.testing.assert_allclose(np.quantile(actions, [0, 0.25, 1], axis=0), [[2, -1], [3, -0.75], [6, 0]], atol=0.1)


def test_noise_is_sigma_times_the_reach_and_never_leaves_the_bounds():
    gentle, wild = (explorer(make_agent(LEVERS, dpg={"sigma": sigma}), np.zeros(4000)).act(SAME) for sigma in (0.3, 5))
    np.testing.assert_allclose(gentle.actions.std(0), 0.3 * REACH, rtol=0.05)
    assert (wild.actions.min(0).tolist(), wild.actions.max(0).tolist()) == ([2, -1], [6, 0])


def test_the_ladder_runs_from_twice_sigma_to_an_eighth():
    policy = explorer(make_agent(LEVERS, dpg={"sigma": 0.1, "sigma_ladder": True}), np.repeat([0, 1], 2000))
    spreads = policy.act(SAME).actions.reshape(2, 2000, 2).std(1) / REACH
    np.testing.assert_allclose(spreads, [[0.2, 0.2], [0.0125, 0.0125]], rtol=0.06)


@pytest.mark.parametrize("rescale_values", [False, True])
def test_an_actors_first_priorities_are_the_learners(rescale_values):
    agent = make_agent(LEVERS, dpg={}, head="scalar", rescale_values=rescale_values, reward_scale=2)
    trainer = agent.make_trainer(OptimizerSettings())
    batch, first = played_batch(agent, transition_fields(LEVERS), trainer.weights())
    np.testing.assert_allclose(update(trainer, batch).priorities, first, atol=1e-5)


@pytest.mark.parametrize("targets", [(6, 2), (2, 6)])
def test_twin_critics_bootstrap_from_the_lower(targets):
    trainer = make_agent(LEVERS, dpg={"twin_critics": True}, head="scalar").make_trainer(OptimizerSettings())
    for critic, value in zip([*trainer.online.critics, *trainer.target.critics], (0.5, 4, *targets), strict=True):
        make_constant(critic, value)
    result = update(trainer, BATCH | {"n_step_return": np.ones(5, "f4"), "discount": np.full(5, 0.5, "f4")})
    assert result.priorities == pytest.approx([1 + 0.5 * 2 - 0.5] * 5)
    assert result.metrics["loss"] == pytest.approx((1.5**2 / 2 + 2**2 / 2) / 2)


def test_smoothing_moves_the_targets_action_by_no_more_than_its_clip():
    trainer = make_agent(LEVERS, dpg={"smoothing": 0.2, "smoothing_clip": 0.3}).make_trainer(OptimizerSettings())
    seen = []
    trainer.target.critics[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:, -2:]))
    update(trainer, random_batch(LEVERS, 500))
    assert float(seen[0].abs().max()) == pytest.approx(0.3, abs=0.02)
    assert float(seen[0].abs().median()) == pytest.approx(0.2 * 0.6745, abs=0.02)


def test_the_policys_loss_moves_neither_critic_nor_encoder():
    trainer = make_agent(LEVERS, dpg={}).make_trainer(OptimizerSettings())
    before = trainer.weights()
    update(trainer, BATCH, weights=0)
    assert {name.split(".")[0] for name, array in trainer.weights().items() if (array != before[name]).any()} == {
        "policy"
    }


@pytest.mark.parametrize(("first_priority", "critics"), [("actor", {"critics.0"}), ("max", set())])
def test_only_the_weights_that_actors_use_are_published(first_priority, critics):
    agent = make_agent(LEVERS, dpg={"twin_critics": True}, first_priority=first_priority)
    trainer, other = agent.make_trainer(OptimizerSettings()), agent.make_trainer(OptimizerSettings())
    weights = trainer.weights()
    assert explorer(agent, np.zeros(1)).has_values == bool(critics)
    assert {name[:9] for name in weights if name.startswith("critics")} == critics
    other.start_from(weights)
    np.testing.assert_equal(other.weights(), weights)
    other.restore(trainer.state())
    np.testing.assert_equal(export_weights(other.online), export_weights(trainer.online))
    with pytest.raises(FormatError, match="policy"):
        other.start_from({name: array for name, array in weights.items() if not name.startswith("policy")})


@pytest.mark.parametrize("kind", [{"dpg": {"twin_critics": True}}, {"sac": {}}], ids=str)
def test_a_twin_that_was_not_published_starts_near_the_first_critic(kind):
    agent = make_agent(LEVERS, head="scalar", **kind)
    trainer, other = agent.make_trainer(OptimizerSettings()), agent.make_trainer(OptimizerSettings())
    trainer.online.critics[0][-1].bias.data.fill_(30)
    other.start_from(trainer.weights())
    for network in (other.online, other.target):
        first, twin = (critic(torch.ones(1, 34)).item() for critic in network.critics)
        assert 0 < abs(first - twin) < 1 < 25 < first


@pytest.mark.parametrize("layers", [[32], [32, 32, 32]])
def test_a_critic_of_another_depth_is_refused(layers):
    weights = make_agent(LEVERS, dpg={"critic_layers": [32, 32]}).make_trainer(OptimizerSettings()).weights()
    with pytest.raises(FormatError, match="critics"):
        make_agent(LEVERS, dpg={"critic_layers": layers}).make_trainer(OptimizerSettings()).start_from(weights)


def test_a_lower_precision_does_not_round_vectors_that_pass_through_no_layer():
    trainer = make_agent(LEVERS, NetworkSettings(layers=0), dpg={}).make_trainer(OptimizerSettings(), torch.bfloat16)
    vectors = torch.rand(2, 3)
    assert torch.equal(trainer.online.encoder(vectors), vectors)


@pytest.mark.parametrize(
    "bounds",
    [Bounds((), "float64", (0.1,), (0.7,)), Bounds((2, 2), "float16", (0, 1, -3, 5), (1, 1, 3, 8))],
    ids=["scalar", "matrix with a fixed element"],
)
def test_actions_have_the_shape_and_dtype_of_any_box(bounds):
    spaces = EnvironmentSpec((3,), "float32", len(bounds.low), bounds=bounds)
    assert EnvironmentSpec.from_dict(spaces.to_dict()) == spaces
    agent, (low, high) = make_agent(spaces, dpg={"sigma": 9}), bounds.limits
    for action in map(spaces.for_env, explorer(agent, np.zeros(20)).act(SAME[:20]).actions.tolist()):
        assert (action.shape, action.dtype) == (bounds.shape, bounds.dtype)
        assert (low <= action).all() and (action <= high).all()
    assert np.isfinite(update(agent.make_trainer(OptimizerSettings()), random_batch(spaces, 5)).priorities).all()


def test_the_exported_policy_is_the_greedy_one():
    agent = make_agent(LEVERS, dpg={})
    weights = agent.make_trainer(OptimizerSettings()).weights()
    (policy := agent.make_greedy_policy(epsilon=0, seed=0)).load(weights)
    (actions,) = agent.make_exported_policy(weights)(torch.from_numpy(BATCH["obs"]))
    np.testing.assert_array_equal(actions, policy.act(BATCH["obs"]).actions)
    assert 0 < np.abs(actions.numpy() - MIDDLE).max() < 0.1
