import numpy as np
import torch

from apex.agents.dpg import DpgAgent
from apex.agents.dqn import QAgent
from apex.agents.r2d2 import R2d2Agent
from apex.agents.sac import SacAgent
from apex.config.agents import AgentSettings, DpgSettings, NetworkSettings, R2d2Settings, SacSettings
from apex.core.spaces import Bounds, EnvironmentSpec
from apex.replay.blocks import Layout
from tests.support.episodes import Ending, read_back, time_step

VECTORS = EnvironmentSpec((3,), "float32", 2)
LEVERS = EnvironmentSpec((3,), "float32", 2, bounds=Bounds((2,), "float32", (2, -1), (6, 0)))


def make_agent(spaces=VECTORS, network=None, *, dpg=None, sac=None, r2d2=None, device="cpu", **settings):
    """`dpg`, `sac` or `r2d2`, as a dict of settings, chooses that agent."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    shared = AgentSettings(**settings), network or NetworkSettings(width=32, layers=1), torch.device(device)
    if dpg is not None:
        return DpgAgent(spaces, DpgSettings(**{"policy_layers": [16], "critic_layers": [32]} | dpg), *shared)
    if sac is not None:
        return SacAgent(spaces, SacSettings(**{"policy_layers": [16], "critic_layers": [32]} | sac), *shared)
    if r2d2 is not None:
        return R2d2Agent(spaces, R2d2Settings(**{"size": 8, "length": 4, "period": 2, "burn_in": 5} | r2d2), *shared)
    return QAgent(spaces, None, *shared)


def windows(agent):
    return agent.settings.windows(agent._common.n_step)


def random_batch(spaces, size, seed=0):
    rng = np.random.default_rng(seed)
    obs, next_obs = (rng.uniform(0, 2, (2, size, *spaces.shape)).round()).astype(spaces.dtype)
    if spaces.bounds:
        actions = rng.uniform(*spaces.bounds.limits, (size, *spaces.bounds.shape)).astype(np.float32)
    else:
        actions = rng.integers(spaces.actions, size=size)
    return {
        "obs": obs,
        "action": actions,
        "n_step_return": rng.normal(size=size).astype(np.float32),
        "discount": np.full(size, 0.9, np.float32),
        "next_obs": next_obs,
    }


def played_batch(agent, fields, weights, lengths=(11, 1, 6)):
    """The items of episodes of these lengths, with the actor's priorities. Every other episode is only cut short."""
    rng, spaces, blocks = np.random.default_rng(0), agent._spaces, []
    policy = agent.make_exploring_policy(positions=np.zeros(1), noise_every=1, seed=0)
    policy.load(weights)
    adder = agent.make_adder(block_items=1)

    def observe():
        observations = spaces.empty(1)
        for part in spaces.leaves:
            part.of(observations)[:] = rng.uniform(0, 2, part.shape).round()
        if spaces.mask:
            observations["action_mask"] = np.arange(spaces.actions) != rng.integers(spaces.actions)
        return observations

    observations, priorities = observe(), []
    for episode, length in enumerate(lengths):
        for step in range(1, length + 1):
            decision = policy.act(observations)
            endings = {0: Ending(observe()[0], terminal=bool(episode % 2))} if step == length else {}
            outcome = time_step(observe(), 3 * rng.normal(size=1), endings, actions=decision.actions)
            policy.observe(outcome)
            outcome.shape_rewards(agent._common.shape_rewards)
            if added := adder.add(observations, decision, outcome):
                blocks += added
                priorities.append(agent.make_initial_priorities(added, policy))
            observations = outcome.observations
    return read_back(Layout(fields), blocks), np.concatenate(priorities)


class FirstResult:
    """The result of a call's first update. Like that of the call, it is read only when asked for."""

    def __init__(self, result):
        self._result = result

    @property
    def priorities(self):
        return self._result.priorities[0]

    @property
    def metrics(self):
        return self._result.metrics[0]


def update(trainer, batch, step=0, weights=1):
    """One update on a batch of [B, ...]."""
    weights = np.full((1, len(batch["action"])), weights, np.float32)
    return FirstResult(trainer.update({path: column[None] for path, column in batch.items()}, weights, step))
