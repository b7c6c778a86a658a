"""Acting on a deterministic policy."""

import numpy as np
import torch
from torch import Tensor

from apex.agents.dpg.network import DpgNetwork
from apex.agents.networks.heads import Head
from apex.agents.networks.weights import load_weights, to_tensors
from apex.experience.steps import Decision, Outcome
from apex.replay.fields import Array
from apex.run.tensors import Tensors


class DpgPolicy:
    """Adds Gaussian noise of `sigmas`, and acts uniformly at random with a chance of `epsilons`.

    Both have one value per environment, or one for all. If the network has no critic, every value is 0.
    """

    has_values = True

    def __init__(self, network: DpgNetwork, head: Head, *, sigmas: Array, epsilons: Array, seed: int) -> None:
        self._network = network.eval().requires_grad_(False)
        self._device = network.middle.device
        self._head = head
        self._sigmas = sigmas.reshape(-1, 1)
        self._epsilons = epsilons.reshape(-1, 1)
        self._rng = np.random.default_rng(seed)
        self._has_weights = False

    def act(self, observations: Array) -> Decision:
        with torch.inference_mode():
            features = self._network.encoder(to_tensors(observations, self._device))
            best = self._network.choose(features)
            taken = torch.from_numpy(self._explore(best.cpu().numpy())).to(self._device)
            values = self._values(torch.cat([features, features]), torch.cat([taken, best])).reshape(2, -1)
            actions = self._network.to_bounds(taken).cpu().numpy()
        return Decision(actions, {"action_values": values[0], "state_values": values[1]})

    def observe(self, outcome: Outcome) -> None:
        pass

    def reset(self) -> None:
        pass

    def load(self, weights: Tensors) -> None:
        load_weights(self._network, weights)
        self._has_weights = True

    def state_values(self, observations: Array) -> Array:
        with torch.inference_mode():
            features = self._network.encoder(to_tensors(observations, self._device))
            return self._values(features, self._network.choose(features))

    def _explore(self, best: Array) -> Array:
        noisy = (best + self._sigmas * self._rng.standard_normal(best.shape)).clip(-1, 1)
        at_random = self._rng.random((len(best), 1)) < (self._epsilons if self._has_weights else 1)
        return np.where(at_random, self._rng.uniform(-1, 1, best.shape), noisy).astype(np.float32)

    def _values(self, features: Tensor, units: Tensor) -> Array:
        if not self._network.critics:
            return np.zeros(len(units), np.float32)
        outputs = self._network.critics[0](self._network.critic_inputs(features, units))
        return self._head.values(outputs).cpu().numpy()
