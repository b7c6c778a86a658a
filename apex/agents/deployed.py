"""A trained network as a plain function from arrays to an action, which ONNX can hold."""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from apex.agents.contract import Choice
from apex.agents.networks.encoders import Observations
from apex.agents.networks.weights import load_weights
from apex.core.arrays import Tensors
from apex.core.spaces import EnvironmentSpec
from apex.replay.blocks import nest

STATE, REWARD, NEXT_STATE = "recurrent_state", "last_reward", "next_recurrent_state"
N = TypeVar("N", bound=nn.Module)


class Deployed(nn.Module, Generic[N]):
    """Takes a batch of each part of the observation, and of each of `memory`. Returns a batch of each of `outputs`."""

    memory: Mapping[str, tuple[int, ...]] = MappingProxyType({})
    """The shapes of `STATE` and `REWARD`, if it takes them. They are float32, and 0 at an episode's start."""
    outputs: tuple[str, ...] = ("action",)
    """Actions are as agents number them, and values in the rewards' own units."""

    def __init__(self, network: N, weights: Tensors, spaces: EnvironmentSpec) -> None:
        super().__init__()
        load_weights(network, weights)
        for module in list(network.modules()):
            for name, child in module.named_children():
                if isinstance(child, nn.AdaptiveMaxPool2d) and isinstance(child.output_size, int):
                    setattr(module, name, _PoolBySlices(child.output_size))
        self.network = network.requires_grad_(False)
        self._names = [part.name for part in spaces.leaves]
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        parts, memory = inputs[: len(self._names)], inputs[len(self._names) :]
        observations = nest(dict(zip(self._names, parts, strict=True))) if self._names[0] else parts[0]
        return self.decide(observations, dict(zip(self.memory, memory, strict=True)))

    def decide(self, observations: Observations, memory: dict[str, Tensor]) -> tuple[Tensor, ...]:
        raise NotImplementedError


class DeployedAct(Deployed[N]):
    """An agent's `act`, without exploration."""

    def __init__(
        self, network: N, weights: Tensors, spaces: EnvironmentSpec, act: Callable[[N, Observations, None], Choice]
    ) -> None:
        super().__init__(network, weights, spaces)
        self._act = act
        self._spaces = spaces

    def decide(self, observations: Observations, memory: dict[str, Tensor]) -> tuple[Tensor, ...]:
        actions, bounds = self._act(self.network, observations, None).actions, self._spaces.bounds
        if bounds is None:
            return (actions,)
        return (actions.clamp(*(actions.new_tensor(side).view(bounds.shape) for side in (bounds.low, bounds.high))),)


class _PoolBySlices(nn.Module):
    """Adaptive max-pooling, which ONNX lacks."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def forward(self, images: Tensor) -> Tensor:
        for axis in (2, 3):
            share = images.shape[axis] / self._size
            edges = [(math.floor(i * share + 1e-9), math.ceil((i + 1) * share - 1e-9)) for i in range(self._size)]
            images = torch.stack([images.narrow(axis, start, stop - start).amax(axis) for start, stop in edges], axis)
        return images
