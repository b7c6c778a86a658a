"""The base of every agent."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from apex.adders.adder import Adder, Items, initial_priorities
from apex.adders.nstep import HindsightAdder, NStepAdder
from apex.agents.contract import (
    CheckedAct,
    Choice,
    Losses,
    OptimizerSpec,
    Tree,
    check_network,
    check_unpublished,
    checked_optimizers,
)
from apex.agents.exploration import Exploration, epsilons
from apex.agents.export import ExportedPolicy
from apex.agents.networks.encoders import Encoder, Observations
from apex.agents.networks.heads import make_head
from apex.agents.networks.statistics import RewardStatistics
from apex.agents.networks.weights import load_weights
from apex.agents.policy import Policy, PolicyFn, PolicyTensors
from apex.agents.trainer import Trainer
from apex.config.agents import AgentSettings, NetworkSettings, NoSettings, OptimizerSettings
from apex.core.arrays import Array, Tensors
from apex.core.spaces import MASK, EnvironmentSpec
from apex.errors import UsageError

N = TypeVar("N", bound=nn.Module)


class Agent(ABC, Generic[N]):
    """An algorithm: a network, a loss and a way to act.

    Each process makes its own instance, so all that is learnt must be in the network's parameters and buffers.
    """

    Settings: ClassVar[type[Any]] = NoSettings
    """A dataclass with defaults. Its fields are the settings in the section that has the agent's name."""
    action_spaces: ClassVar[tuple[type, ...]] = (Discrete,)
    """The kinds of Gymnasium space that the agent can act in."""
    unpublished: tuple[str, ...] = ()
    """The beginnings of the network's names that `act` has no use for, such as "critic.". Actors do not get these."""
    compiles = True
    """Whether the update and acting are compiled by default."""

    def __init__(
        self,
        spaces: EnvironmentSpec,
        settings: Any,
        common: AgentSettings,
        network: NetworkSettings,
        device: torch.device,
    ) -> None:
        self.settings = settings
        self.action_space = spaces.action_space()
        self.device = device
        self._spaces = spaces
        self._common = common
        self._network_settings = network
        self._head = make_head(common, device)

    @abstractmethod
    def build_network(self) -> N:
        """One module with all that is trained. apex moves it to the device, and copies it as the target."""

    @abstractmethod
    def loss(self, online: N, target: N, batch: Tree, step: Tensor) -> Losses:
        """The losses of one update, and the items' new priorities.

        `batch` has obs, action, n_step_return, discount and next_obs. `step` counts the updates before this one.
        """

    def act(self, network: N, observations: Observations, exploration: Tensor | None) -> Choice:
        """Choose an action for each row by itself, since a batch may come from any of an actor's environments.

        `exploration` is None when the policy is to do its best. Otherwise it has a number in [0, 1) for each row, which
        is fixed for that environment, and evenly spread over all of the run's.
        """
        raise UsageError(f"{type(self).__name__} lacks the method act: an agent has build_network, loss and act")

    def optimizers(self, network: N) -> dict[str, OptimizerSpec]:
        """Further optimizers, each for the loss of its name in `Losses.others`. The main one has all else."""
        return {}

    def build_encoder(self) -> Encoder:
        """A module from observations of any space to [batch, its `features`], as the `network` settings have it."""
        return Encoder(self._spaces, self._network_settings)

    def legal(self, scores: Tensor, observations: Observations) -> Tensor:
        """`scores` of [batch, actions], with minus infinity for the actions that the environment's mask forbids."""
        return torch.where(observations[MASK], scores, -math.inf) if self._spaces.mask else scores

    # The rest builds the parts that the loops use. It is not public, and only built-in agents override it.

    def make_network(self) -> N:
        """Build the network and check it. It gets apex's own buffers, and is moved to the device."""
        network = self.build_network()
        check_network(self._method("build_network"), network)
        check_unpublished(self._method("unpublished"), self.unpublished, network)
        if self._common.normalize_rewards:
            RewardStatistics.add_to(network)
        return network.to(self.device)

    def make_trainer(self, optimizer: OptimizerSettings, precision: torch.dtype = torch.float32) -> Trainer:
        network = self.make_network()
        for module in network.modules():
            if isinstance(module, Encoder):
                module.precision = precision
                module.random_shift = self._network_settings.random_shift
        specs = checked_optimizers(self._method("optimizers"), self.optimizers(network), network)
        return Trainer(
            network,
            self.loss,
            specs,
            self._common,
            optimizer,
            name=self._method("loss"),
            unpublished=self.unpublished,
            input_weights=self._input_weights(network),
        )

    def make_policy_fn(self, network: N, *, explores: bool) -> PolicyFn:
        """The function by which this network acts, in an actor if it `explores`. By default that is `act`."""
        act = CheckedAct(self._method("act"), self.act, self._spaces)

        def call(network: N, observations: Observations, _: object, exploration: Tensor | None) -> PolicyTensors:
            return PolicyTensors(*act(network, observations, exploration))

        has_values = act.probe(network, self.unpublished, explores=explores)
        return PolicyFn(call, has_values=has_values, check=act.check_numbers)

    def make_exploration(self, epsilons: Array, positions: Array | None, seed: int) -> Exploration:
        """The random choices that are made around that function. An evaluation has no `positions`."""
        return Exploration(self._spaces, epsilons, seed, positions)

    def make_exploring_policy(self, *, positions: Array, noise_every: int, seed: int) -> Policy:
        """The policy of an actor whose environments have these `ladder_positions`."""
        exploration = self.make_exploration(epsilons(self._common, positions), positions, seed)
        return self._make_policy(exploration, noise_every, explores=True)

    def make_greedy_policy(self, *, epsilon: float, seed: int) -> Policy:
        """The policy of an evaluation."""
        return self._make_policy(self.make_exploration(np.array(epsilon), None, seed), None, explores=False)

    def make_exported_policy(self, weights: Tensors) -> ExportedPolicy:
        """The policy with these weights, for use outside a run."""
        network = self.make_network().eval().requires_grad_(False)
        fn = self.make_policy_fn(network, explores=False)  # First, since it tries `act`, which may change a buffer.
        load_weights(network, weights)
        return ExportedPolicy(network, fn, self._spaces, self._common)

    def make_adder(self, *, block_items: int, hindsight: bool = False) -> Adder:
        """What turns an actor's steps into this agent's items."""
        kind = HindsightAdder if hindsight else NStepAdder
        return kind(self._spaces, n=self._common.n_step, gamma=self._common.gamma, block_items=block_items)

    def make_initial_priorities(self, blocks: list[Items], policy: Policy) -> Array:
        """The priorities of new items, from the values of the exploring policy that has played them."""
        normalize: Callable[[Array], Array] = np.asarray
        if self._common.normalize_rewards:
            normalize = partial(policy.returns.normalize, size=self._common.normalized_size)
        return initial_priorities(blocks, policy.state_values, normalize=normalize, squash=self._head.squash_array)

    def _input_weights(self, network: N) -> list[Tensor]:
        """Views of the weights that read the observation's vectors, with a column for each element."""
        return [each for module in network.modules() if isinstance(module, Encoder) for each in module.input_weights()]

    def _make_policy(self, exploration: Exploration, noise_every: int | None, *, explores: bool) -> Policy:
        network = self.make_network().eval().requires_grad_(False)
        fn = self.make_policy_fn(network, explores=explores)
        return Policy(
            network, fn, self._spaces, exploration, noise_every=noise_every, unpublished=self.unpublished, owner=self
        )

    def _method(self, name: str) -> str:
        return f"{type(self).__name__}.{name}"
