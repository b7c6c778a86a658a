"""Acting on a Q-network."""

import numpy as np
import torch
from torch import Tensor

from apex.agents.dqn.network import QNetwork
from apex.agents.exploration import Exploration
from apex.agents.inference import Inference
from apex.agents.networks.encoders import Observations
from apex.agents.networks.heads import Head
from apex.agents.networks.noisy import ActingNoise
from apex.agents.networks.statistics import ReturnScale
from apex.agents.networks.weights import load_weights, to_tensors
from apex.agents.settings import AgentSettings
from apex.core.arrays import Array, Tensors
from apex.core.steps import PolicyOutput, TimeStep
from apex.jit import Compiler


class QPolicy:
    """Greedy but for `epsilons`, one per environment, and for noise that is redrawn every `noise_every` steps.

    Without `noise_every`, the noisy layers use their mean weights.
    """

    has_values = True

    def __init__(
        self,
        network: QNetwork,
        head: Head,
        agent: AgentSettings,
        *,
        epsilons: Array,
        noise_every: int | None,
        seed: int,
    ) -> None:
        self._network = network.eval().requires_grad_(False)
        self._device = next(network.parameters()).device
        self._head = head
        self._agent = agent
        self._exploration = Exploration(epsilons)
        self.returns = ReturnScale()
        self._noise = ActingNoise(network, noise_every)
        self._rng = np.random.default_rng(seed)
        self._inference = Inference(self._forward, self._device, network)

    def act(self, observations: Array, slots: Array | None = None) -> PolicyOutput:
        with torch.inference_mode():
            (values,) = self._inference(observations)
        return self._choose(values.cpu().numpy(), slots)

    def revalue(self, observations: Array, decision: PolicyOutput) -> Array:
        assert decision.q_values is not None
        return self._of(decision.q_values, decision.actions)

    def observe(self, outcome: TimeStep) -> None:
        self._noise.step()

    def reset(self) -> None:
        pass

    def compile(self, compiler: Compiler) -> None:
        self._inference.compile(compiler)

    def load(self, weights: Tensors) -> None:
        load_weights(self._network, weights)
        self._noise.fold()
        self._exploration.load(weights)
        self.returns.load(weights)

    def state_values(self, observations: Array) -> Array:
        with torch.inference_mode():
            inputs = to_tensors(observations, self._device)
            return self._highest(self._legal_values(self._network.encoder(inputs), inputs))

    def _choose(self, values: Array, slots: Array | None) -> PolicyOutput:
        """Each branch of an action explores by itself."""
        spaces = self._network.spaces
        actions = best = spaces.best_actions(values)
        if np.count_nonzero(explore := self._exploration.at_random(best.shape, self._rng, slots)):
            at_random = spaces.best_actions(np.where(values == -np.inf, -1, self._rng.random(values.shape)))
            actions = np.where(explore, at_random, best)
        return PolicyOutput(actions, self._of(values, actions), self._of(values, best), values)

    def _of(self, values: Array, actions: Array) -> Array:
        if actions.ndim == 1:
            return values[np.arange(len(values)), actions]
        means: Array = np.take_along_axis(values, actions + self._network.spaces.branches.offsets, 1).mean(axis=1)
        return means

    def _highest(self, values: Tensor) -> Array:
        return self._of(array := values.cpu().numpy(), self._network.spaces.best_actions(array))

    def _forward(self, inputs: Observations, *memory: Tensor) -> list[Tensor]:
        values = self._legal_values(self._network.encoder(inputs), inputs)
        self._noise.after_forward()
        return [values]

    def _legal_values(self, features: Tensor, inputs: Observations) -> Tensor:
        values = self._head.values(self._network.predict(features, self._agent.acting_quantiles).outputs)
        return self._network.legal(values, inputs)
