"""What the loops know of acting, and the policy that is made from an agent's `act`."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from apex.agents.contract import Choice, ContractError, check_choice, choice_as_arrays
from apex.agents.exploration import Exploration, of_slots
from apex.agents.inference import Inference
from apex.agents.networks.encoders import Observations
from apex.agents.networks.noisy import ActingNoise
from apex.agents.networks.statistics import ReturnScale
from apex.agents.networks.weights import load_weights, to_tensors
from apex.core.arrays import Array, Tensors
from apex.core.spaces import EnvironmentSpec
from apex.core.steps import PolicyOutput, TimeStep
from apex.errors import UsageError
from apex.jit import Compiler, tensors_used


class Policy(Protocol):
    """Acts in an actor's slots, each of which holds one episode at a time. What it remembers is its own affair."""

    has_values: bool
    """Whether its decisions carry the values that first priorities are made from."""
    returns: ReturnScale
    """Brings a return into the unit of those values."""

    def act(self, observations: Array, slots: Array | None = None) -> PolicyOutput:
        """For every slot, or for these. Until it has been given weights, a policy acts at random."""

    def revalue(self, observations: Array, decision: PolicyOutput) -> Array:
        """The `action_values` of one of its decisions whose actions have been replaced."""

    def observe(self, outcome: TimeStep) -> None:
        """Hear what came of the last decision."""

    def reset(self) -> None:
        """The next observations are of other environments, which all begin an episode."""

    def compile(self, compiler: Compiler) -> None:
        """Let it replace the network's work in `act` with one graph."""

    def load(self, weights: Tensors) -> None:
        """Take what `Trainer.weights` returned."""


class ActPolicy:
    """It acts at random until it has weights, and then with a chance of `epsilons`. `name` is that of `act`."""

    def __init__(
        self,
        network: nn.Module,
        act: Callable[[Any, Observations, Tensor | None], Choice],
        spaces: EnvironmentSpec,
        *,
        name: str,
        unpublished: tuple[str, ...],
        positions: Array | None,
        epsilons: Array,
        noise_every: int | None,
        seed: int,
        value_of: Callable[[Any, Observations, Tensor], Tensor] | None = None,
    ) -> None:
        """`value_of` gives the values of actions, for an agent whose `act` gives those, and not the states'."""
        self._network = network.eval().requires_grad_(False)
        self._device = next(network.parameters()).device
        self._act = act
        self._value_of = value_of
        self._spaces = spaces
        self._name = name
        self._unpublished = unpublished
        self._positions = None if positions is None else positions.astype(np.float32)
        self._exploration = Exploration(epsilons)
        self.returns = ReturnScale()
        self._rng = np.random.default_rng(seed)
        self.has_values = self._probe(None)
        if positions is not None and self._probe(torch.tensor([0.25, 0.75], device=self._device)) != self.has_values:
            raise ContractError(name, "values in only one of its modes", "them with and without exploration, or never")
        self._noise = ActingNoise(network, noise_every)
        self._inference = Inference(self._forward, self._device, getattr(act, "__self__", None), network)

    def act(self, observations: Array, slots: Array | None = None) -> PolicyOutput:
        positions = [] if self._positions is None else [of_slots(self._positions, slots)]
        with torch.no_grad():  # On a copy, since the observations are yet to be stored.
            choice = Choice(*self._inference(observations.copy(), *positions))
        actions, values = choice_as_arrays(self._name, choice, observations, self._spaces)
        if (at_random := self._exploration.at_random((len(actions),), self._rng, slots)).any():
            actions[at_random] = self._spaces.random_actions(observations[at_random], self._rng)
        if values is None:
            values = self.state_values(observations)
        return PolicyOutput(actions, values, values)

    def revalue(self, observations: Array, decision: PolicyOutput) -> Array:
        if self._value_of is None:
            return decision.action_values
        with torch.no_grad():
            inputs = (to_tensors(each, self._device) for each in (observations, decision.actions))
            return self._value_of(self._network, *inputs).cpu().numpy()

    def observe(self, outcome: TimeStep) -> None:
        self._noise.step()

    def reset(self) -> None:
        pass

    def compile(self, compiler: Compiler) -> None:
        self._inference.compile(compiler)

    def load(self, weights: Tensors) -> None:
        load_weights(self._network, weights, optional=self._unpublished)
        self._noise.fold()
        self._exploration.load(weights)
        self.returns.load(weights)

    def state_values(self, observations: Array) -> Array:
        values = self._choose(observations, None)[1] if self.has_values else None
        return np.zeros(len(observations), np.float32) if values is None else values

    def _probe(self, positions: Tensor | None) -> bool:
        """Try `act` on made-up observations. Returns whether it gives values."""
        observations, values = np.ones_like(self._spaces.empty(2)), []

        def choose() -> list[Tensor]:
            values.append(self._choose(observations, positions)[1])
            return []

        used = {tensor.data_ptr() for tensor in tensors_used(choose)}
        tensors = self._network.state_dict()
        used -= {tensor.data_ptr() for name, tensor in tensors.items() if not name.startswith(self._unpublished)}
        for name, tensor in tensors.items():
            if tensor.numel() and tensor.data_ptr() in used:
                raise UsageError(f"{self._name} uses {name}, which actors never get: take it out of `unpublished`")
        return values[0] is not None

    def _forward(self, observations: Observations, positions: Tensor | None = None) -> list[Tensor]:
        choice = self._checked(observations, positions)
        self._noise.after_forward()
        return [part for part in choice if part is not None]

    def _choose(self, observations: Array, positions: Tensor | None) -> tuple[Array, Array | None]:
        with torch.no_grad():
            choice = self._checked(to_tensors(observations.copy(), self._device), positions)
        return choice_as_arrays(self._name, choice, observations, self._spaces)

    def _checked(self, observations: Observations, positions: Tensor | None) -> Choice:
        count = _rows(observations)
        check_choice(self._name, choice := self._act(self._network, observations, positions), count, self._spaces)
        return choice


def _rows(observations: Observations) -> int:
    return len(observations) if isinstance(observations, Tensor) else _rows(next(iter(observations.values())))
