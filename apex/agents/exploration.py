"""The ways to explore: random actions, with a chance for each environment, and noisy layers."""

import numpy as np
import torch
from torch import Tensor, nn

from apex.agents.networks.statistics import LARGEST_RETURN
from apex.config.agents import AgentSettings
from apex.core.arrays import Array, Tensors
from apex.core.spaces import EnvironmentSpec

_GOLDEN_RATIO = (5**0.5 - 1) / 2


def ladder_positions(*, actor: int, envs: int) -> Array:
    """A position in [0, 1) for each of an actor's environments, which sets how much it explores.

    Ape-X spaces them by the number of actors. Multiples of the golden ratio are evenly spread for any number.
    """
    return (actor * envs + np.arange(envs)) * _GOLDEN_RATIO % 1


def epsilons(settings: AgentSettings, positions: Array) -> Array:
    """The chance of a random action at each position."""
    return 0.4 ** (1 + 7 * positions) if settings.epsilon_ladder else np.full(len(positions), settings.epsilon)


def of_envs(values: Array, env_ids: Array | None) -> Array:
    """Pick the values of these environments. `values` has one for each environment, or one for all."""
    return values if env_ids is None or values.size == 1 else values[env_ids]


class Exploration:
    """Replaces a policy's actions with random ones: always until it has weights, and then with a chance of epsilon.

    `epsilons` has a chance for each environment, or is a scalar in an evaluation. `positions` are passed to the agent's
    function, which may also explore by itself.
    """

    def __init__(self, spaces: EnvironmentSpec, epsilons: Array, seed: int, positions: Array | None = None) -> None:
        self._spaces = spaces
        self._configured_epsilons = epsilons
        self._epsilons: Array = np.ones(())
        self._rng = np.random.default_rng(seed)
        self._positions = None if positions is None else positions.astype(np.float32)

    def load(self, weights: Tensors) -> None:
        """Take note of new weights. In training, epsilon is raised until the first non-zero reward.

        Before that reward, Q-values carry no signal and the noisy layers' sigma decays. Only weights from a run that
        normalises rewards tell whether there has been one.
        """
        self._epsilons = self._configured_epsilons
        is_training = self._configured_epsilons.ndim > 0
        if is_training and weights.get(LARGEST_RETURN) == 0:
            raised = 1 - ladder_positions(actor=0, envs=len(self._configured_epsilons))
            self._epsilons = np.maximum(self._configured_epsilons, raised)

    def inputs(self, count: int, env_ids: Array | None) -> Array | None:
        """What the agent's function gets as `exploration`, for a batch of `count` rows."""
        return None if self._positions is None else of_envs(self._positions, env_ids)

    def randomize(self, actions: Array, observations: Array, env_ids: Array | None) -> Array:
        """The actions to take. They are the given array itself if none was replaced."""
        is_random = self.is_random((len(actions),), env_ids)
        if not is_random.any():
            return actions
        actions = actions.copy()
        actions[is_random] = self._spaces.random_actions(observations[is_random], self._rng)
        return actions

    def is_random(self, shape: tuple[int, ...], env_ids: Array | None = None) -> Array:
        """Draw which choices are to be random. The first axis is that of the environments."""
        return (of_envs(self._epsilons, env_ids) > self._rng.random(shape).T).T


class BranchExploration(Exploration):
    """Decides for each branch of a discrete action separately, so a random choice is tried beside good ones."""

    def randomize(self, actions: Array, observations: Array, env_ids: Array | None) -> Array:
        is_random = self.is_random(actions.shape, env_ids)
        if not np.count_nonzero(is_random):
            return actions
        return np.where(is_random, self._spaces.random_actions(observations, self._rng), actions)


class NoisyLinear(nn.Module):
    """A linear layer with factorised Gaussian noise (Fortunato et al., 2018).

    The noise changes only when it is redrawn. It does not depend on `train()` or `eval()`.
    """

    weight_noise: Tensor
    bias_noise: Tensor

    def __init__(self, inputs: int, outputs: int, sigma: float = 0.5) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma * bound))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma * bound))
        self.register_buffer("weight_noise", torch.zeros(outputs, inputs), persistent=False)
        self.register_buffer("bias_noise", torch.zeros(outputs), persistent=False)
        self._folded: tuple[Tensor, Tensor] | None = None

    def redraw(self) -> None:
        outputs, inputs = self.weight.shape
        normal = torch.randn(outputs + inputs, device=self.weight.device)
        factors = normal.abs().sqrt_().copysign_(normal)
        self.bias_noise.copy_(factors[:outputs])
        self.weight_noise.copy_(factors[outputs:]).mul_(factors[:outputs, None])

    def fold(self) -> None:
        """For acting: add the noise to the weights now, not at every step. Repeat after changing either."""
        with torch.no_grad():
            if self._folded:  # In place, for a compiled policy.
                for folded, noisy in zip(self._folded, self._noisy_parameters(), strict=True):
                    folded.copy_(noisy)
            else:
                self._folded = self._noisy_parameters()

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, *(self._folded or self._noisy_parameters()))

    def _noisy_parameters(self) -> tuple[Tensor, Tensor]:
        return (
            torch.addcmul(self.weight, self.weight_sigma, self.weight_noise),
            torch.addcmul(self.bias, self.bias_sigma, self.bias_noise),
        )


def noisy_layers(network: nn.Module) -> list[NoisyLinear]:
    return [module for module in network.modules() if isinstance(module, NoisyLinear)]


class ActingNoise:
    """Redraws a network's noise `every` so many steps. Without that, the layers use their mean weights."""

    def __init__(self, network: nn.Module, every: int | None) -> None:
        self._layers = noisy_layers(network)
        self._every = every
        self._steps = 0
        self.fold()
        if every:
            self._redraw()

    def after_forward(self) -> None:
        """Noise that is redrawn at every step is redrawn here, where it can be compiled with the forward pass."""
        if self._every == 1:
            self._redraw()

    def step(self) -> None:
        self._steps += 1
        if self._every and self._every > 1 and self._steps % self._every == 0:
            self._redraw()

    def fold(self) -> None:
        """Add the noise to the weights. Call it whenever they have changed."""
        for layer in self._layers:
            layer.fold()

    def _redraw(self) -> None:
        for layer in self._layers:
            layer.redraw()
        self.fold()
