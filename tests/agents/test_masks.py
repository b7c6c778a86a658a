import numpy as np
import pytest
import torch

from apex.config.agents import OptimizerSettings
from apex.core.spaces import ArraySpec, EnvironmentSpec
from tests.support.agents import make_agent, update
from tests.support.episodes import Ending, time_step

MASKED = EnvironmentSpec(
    (), "", 3, parts=(ArraySpec("observation", (2,), "float32"), ArraySpec("action_mask", (3,), "bool")), mask="info"
)
HEADS = ["scalar", "c51", "qr", "iqn"]


def observations(count):
    batch = MASKED.empty(count)
    batch["observation"], batch["action_mask"] = 1, [True, False, True]
    return batch


def fixed_trainer(head, **settings):
    """Both networks value the actions at 1, 100 and -50, whatever they see."""
    agent = make_agent(MASKED, head=head, noisy=False, dueling=False, v_min=-100, v_max=100, atoms=201, **settings)
    trainer, values = agent.make_trainer(OptimizerSettings()), torch.tensor([1.0, 100, -50])
    for network in (trainer.online, trainer.target):
        layer = network.streams[0]
        bias = 50.0 * (values[:, None] == torch.arange(-100, 101)) if head == "c51" else values[:, None]
        layer.load_state_dict({"weight": 0 * layer.weight, "bias": bias.expand(3, len(layer.bias) // 3).flatten()})
    return agent, trainer


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("switch", [{"double": True}, {"double": False}, {"munchausen": True}])
def test_the_target_and_the_first_priority_use_the_best_legal_action(head, switch):
    agent, trainer = fixed_trainer(head, gamma=0.5, n_step=1, **switch)
    policy, seen = agent.make_greedy_policy(epsilon=0, seed=0), observations(1)
    policy.load(trainer.weights())
    output = policy.act(seen)
    step = time_step(seen, np.array([3.0]), {0: Ending(seen[0], terminal=False)}, actions=output.actions)
    (items,) = agent.make_adder(block_items=8).add(seen, output, step)
    priorities = agent.make_initial_priorities([items], policy)
    batch = {f"{role}/{name}": seen[name].copy() for role in ("obs", "next_obs") for name in seen.dtype.names}
    batch |= {"action": items.columns["action"], "n_step_return": np.float32([3]), "discount": np.float32([0.5])}
    assert [*priorities, *update(trainer, batch).priorities] == pytest.approx([3 + 0.5 * 1 - 1] * 2, abs=1e-3)
    assert all(np.isfinite(tensor).all() for tensor in trainer.weights().values())


@pytest.mark.parametrize("head", HEADS)
def test_warm_up_and_exploration_choose_evenly_among_the_legal_actions(head):
    agent, trainer = fixed_trainer(head, epsilon=0.5)
    policy = agent.make_exploring_policy(positions=np.zeros(2000), noise_every=1, seed=0)
    for shares in ([0.5, 0, 0.5], [0.75, 0, 0.25]):
        counts = np.bincount(policy.act(observations(2000)).actions)
        assert counts[1] == 0
        assert counts / 2000 == pytest.approx(shares, abs=0.04)
        policy.load(trainer.weights())
