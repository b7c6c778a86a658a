from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from apex.actor.trials import ActorPolicy
from apex.agents.registry import make_agent
from apex.config.sources import Overrides
from apex.envs.make import make_envs
from apex.launch.planning import plan


class Overridden(gymnasium.Env):
    """A person overrides steps 3 to 5 of 8. Nothing pays."""

    observation_space = Box(0, 9, (1,))

    def __init__(self, is_box=False):
        self.action_space, self._override = (Box(0, 8, (1,)), np.float32([7])) if is_box else (Discrete(3, start=5), 7)

    def reset(self, *, seed=None, options=None):
        self._t = 0
        return np.float32([0]), {}

    def step(self, action):
        info = {"intervene_action": self._override} if 3 <= self._t <= 5 else {"action": action}
        self._t += 1
        return np.float32([self._t]), 0, self._t == 8, False, info


gymnasium.register("Overridden-v0", Overridden)


@pytest.mark.parametrize(
    ("settings", "overridden", "stored"),
    [
        ([], [3, 4, 5], 2),
        (['env.wrappers=[{name="ActionRepeat", times=2}]'], [2, 4], 2),
        (["env.kwargs.is_box=true", 'env.wrappers=[{name="DiscretizeAction", bins=4}]'], [3, 4, 5], 3),
        (["env.kwargs.is_box=true", 'env.wrappers=[{name="DiscretizeBoxes", bins=9}]'], [3, 4, 5], 7),
        (["env.kwargs.is_box=true", "run.preset=dpg"], [3, 4, 5], 7),
    ],
)
def test_the_executed_action_is_stored_with_its_own_priority(settings, overridden, stored):
    spec = plan(Overrides.load(assignments=["env.id=Overridden-v0", "agent.gamma=0", *settings]))
    agent = make_agent(spec.settings, spec.spaces, "cpu")
    policy = agent.make_exploring_policy(positions=np.zeros(1), noise_every=1000, seed=0)
    with closing(make_envs(spec.settings.env, spec.settings.atari, seeds=[0])) as envs:
        actor_policy = ActorPolicy(policy, None, envs=1, agents=1, episodes=1, can_reset=True)
        adder, blocks, proposed, errors = agent.make_adder(block_items=64), [], [], []
        while not blocks:
            observations = envs.observations
            output = policy.act(observations)
            proposed.append(output.actions.item())
            outcome = envs.step(output.actions)
            output = actor_policy.as_executed(observations, output, outcome)
            errors.append(abs(policy.revalue(observations, output).item()))
            blocks = adder.add(observations, output, outcome)
    (items,) = blocks
    times = next(iter(items.pools.values()))[items.columns["obs"]].ravel()
    assert times[items.intervened].tolist() == overridden
    np.testing.assert_allclose(items.columns["action"].ravel(), np.where(np.isin(times, overridden), stored, proposed))
    np.testing.assert_allclose(agent.make_initial_priorities(blocks, policy), errors, rtol=1e-4)
    assert outcome.episodes[0].extras == {"intervention_share": len(overridden) / len(times)}
