import numpy as np
import torch

from apex.agents.q_agent import QAgent
from apex.agents.settings import AgentSettings, NetworkSettings
from apex.experience.spaces import Spaces

VECTORS = Spaces((3,), "float32", 2)


def make_agent(spaces=VECTORS, network=None, **settings):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network = network or NetworkSettings(width=32, layers=1)
    return QAgent(spaces, AgentSettings(**settings), network, torch.device("cpu"))


def random_batch(spaces, size, seed=0):
    rng = np.random.default_rng(seed)
    obs, next_obs = (rng.uniform(0, 2, (2, size, *spaces.shape)).round()).astype(spaces.dtype)
    return {
        "obs": obs,
        "action": rng.integers(spaces.actions, size=size),
        "n_step_return": rng.normal(size=size).astype(np.float32),
        "discount": np.full(size, 0.9, np.float32),
        "next_obs": next_obs,
    }


def update(trainer, batch, step=0):
    return trainer.update(batch, np.ones(len(batch["action"]), np.float32), step)
