"""Acting on a deterministic policy."""

import numpy as np
import torch
from torch import Tensor

from apex.agents.dpg.network import DpgNetwork
from apex.agents.exploration import Exploration, of_slots
from apex.agents.inference import Inference
from apex.agents.networks.encoders import Observations
from apex.agents.networks.heads import Head
from apex.agents.networks.statistics import ReturnScale
from apex.agents.networks.weights import load_weights, to_tensors
from apex.core.arrays import Array, Tensors
from apex.core.steps import PolicyOutput, TimeStep
from apex.jit import Compiler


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
        self._exploration = Exploration(epsilons)
        self.returns = ReturnScale()
        self._rng = np.random.default_rng(seed)
        self._inference = Inference(self._forward, self._device, network)

    def act(self, observations: Array, slots: Array | None = None) -> PolicyOutput:
        with torch.inference_mode():
            outputs = self._inference(observations, *self._draws(len(observations), slots))
        actions, values = (each.cpu().numpy() for each in outputs)
        return PolicyOutput(actions, values[0], values[1])

    def revalue(self, observations: Array, decision: PolicyOutput) -> Array:
        with torch.inference_mode():
            inputs, actions = (to_tensors(each, self._device) for each in (observations, decision.actions))
            return self._values(self._network.encoder(inputs), self._network.to_units(actions)).cpu().numpy()

    def observe(self, outcome: TimeStep) -> None:
        pass

    def reset(self) -> None:
        pass

    def compile(self, compiler: Compiler) -> None:
        self._inference.compile(compiler)

    def load(self, weights: Tensors) -> None:
        load_weights(self._network, weights)
        self._exploration.load(weights)
        self.returns.load(weights)

    def state_values(self, observations: Array) -> Array:
        with torch.inference_mode():
            features = self._network.encoder(to_tensors(observations, self._device))
            return self._values(features, self._network.choose(features)).cpu().numpy()

    def _draws(self, count: int, slots: Array | None) -> tuple[Array, Array]:
        """Which rows act at random, and for each row that action, or else its noise."""
        shape = count, len(self._network.middle)
        noise = of_slots(self._sigmas, slots) * self._rng.standard_normal(shape)
        at_random = self._exploration.at_random((count, 1), self._rng, slots)
        return at_random, np.where(at_random, self._rng.uniform(-1, 1, shape), noise).astype(np.float32)

    def _forward(self, observations: Observations, at_random: Tensor, draws: Tensor) -> list[Tensor]:
        best = self._network.choose(features := self._network.encoder(observations))
        taken = torch.where(at_random, draws, (best + draws).clamp(-1, 1))
        values = self._values(torch.cat([features, features]), torch.cat([taken, best]))
        return [self._network.to_bounds(taken), values.view(2, -1)]

    def _values(self, features: Tensor, units: Tensor) -> Tensor:
        if not self._network.critics:
            return units.new_zeros(len(units))
        return self._head.values(self._network.critics[0](self._network.critic_inputs(features, units)))
