"""Q-learning on n-step transitions, with each of Rainbow's parts, and Munchausen, as a switch.

Shapes: B is the batch, A the actions, and N a head's outputs per action.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from apex.agents.agent import Agent
from apex.agents.contract import Losses, Tree
from apex.agents.exploration import BranchExploration, Exploration, NoisyLinear
from apex.agents.networks.encoders import Encoder, Observations
from apex.agents.networks.heads import DiscreteActions, QuantileLevels, Target, back_up
from apex.agents.policy import PolicyFn, PolicyTensors, RecurrentInputs
from apex.config.agents import AgentSettings, NetworkSettings
from apex.core.arrays import IMITATED, Array
from apex.core.spaces import EnvironmentSpec


class Prediction(NamedTuple):
    outputs: Tensor
    """[B, A, N]: a value, logits or quantiles, as the head reads them."""
    taus: Tensor | None
    """[B, N]: the levels of the quantiles, if they were drawn."""


class QNetwork(nn.Module):
    """An encoder, and then a few outputs for each action."""

    def __init__(self, spaces: EnvironmentSpec, agent: AgentSettings, network: NetworkSettings, width: int = 0) -> None:
        """`width` is that of the features that `predict` gets, if they are not the encoder's."""
        super().__init__()
        self._outputs = agent.outputs
        self._dueling = agent.dueling
        self.actions = DiscreteActions(spaces)
        self.levels = QuantileLevels()

        def linear(inputs: int, outputs: int) -> nn.Module:
            return NoisyLinear(inputs, outputs, agent.noise_sigma) if agent.noisy else nn.Linear(inputs, outputs)

        def stream(rows: int) -> nn.Module:
            outputs = rows * self._outputs
            if not network.hidden:
                return linear(features, outputs)
            return nn.Sequential(
                linear(features, network.hidden), nn.ReLU(inplace=True), linear(network.hidden, outputs)
            )

        self.encoder = Encoder(spaces, network)
        features = width or self.encoder.features
        self.embedding = nn.Linear(agent.cosines, features) if agent.head == "iqn" else None
        # A dueling network has a row for the state's value, then one per action. Without hidden layers, the
        # two streams are a single matrix.
        if not agent.dueling:
            rows = [spaces.actions]
        elif network.hidden:
            rows = [1, spaces.actions]
        else:
            rows = [1 + spaces.actions]
        self.streams = nn.ModuleList(stream(count) for count in rows)

    def predict(self, features: Tensor, samples: int) -> Prediction:
        """Predict each action's return. `samples` is how many quantiles an implicit quantile network draws."""
        taus = None
        if self.embedding is not None:
            taus = self.levels(features, samples)
            frequencies = math.pi * torch.arange(self.embedding.in_features, dtype=taus.dtype, device=taus.device)
            features = features.unsqueeze(1) * self.embedding(torch.cos(taus.unsqueeze(2) * frequencies)).relu_()
        parts = [stream(features) for stream in self.streams]
        flat = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        outputs = flat.unflatten(1, (-1, self._outputs)) if taus is None else flat.transpose(1, 2)
        if self._dueling:
            value, advantages = outputs.split([1, outputs.shape[1] - 1], 1)
            outputs = advantages + (value - advantages.mean(1, keepdim=True))
        return Prediction(outputs, taus)


class Predictor(NamedTuple):
    """A network on one batch. `features` gives its features for the role "obs" or "next_obs", when they are needed."""

    network: QNetwork
    features: Callable[[str], Tensor]

    def predict(self, role: str, samples: int) -> Prediction:
        return self.network.predict(self.features(role), samples)


class QAgent(Agent[QNetwork]):
    """The DQN agent. It acts greedily on its values, and explores by epsilon and by its noisy layers."""

    def build_network(self) -> QNetwork:
        return QNetwork(self._spaces, self._common, self._network_settings)

    def make_policy_fn(self, network: QNetwork, *, explores: bool) -> PolicyFn:
        return PolicyFn(self._decide, has_q_values=True)

    def make_exploration(self, epsilons: Array, positions: Array | None, seed: int) -> Exploration:
        return BranchExploration(self._spaces, epsilons, seed)

    def loss(self, online: QNetwork, target: QNetwork, batch: Tree, step: Tensor) -> Losses:
        losses, errors, values = self._transition_losses(
            Predictor(online, lambda role: online.encoder(batch[role])),
            Predictor(target, lambda role: target.encoder(batch[role])),
            batch,
        )
        return Losses(losses, errors, {"value": values.mean()})

    def _decide(
        self, network: QNetwork, observations: Observations, recurrent: RecurrentInputs | None, _: Tensor | None
    ) -> PolicyTensors:
        return PolicyTensors(q_values=self._q_values(network, network.encoder(observations)))

    def _q_values(self, network: QNetwork, features: Tensor) -> Tensor:
        return self._head.values(network.predict(features, self._common.acting_quantiles).outputs)

    def _transition_losses(self, online: Predictor, target: Predictor, batch: Tree) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the error and the predicted value of each transition. Of observations it reads only the masks."""
        with torch.no_grad():
            if self._common.munchausen:
                td_target = self._munchausen_target(target, batch)
            else:
                td_target = self._greedy_target(online, target, batch)
        outputs, taus = online.predict("obs", self._common.quantiles)
        taken = online.network.actions.taken(outputs, batch["action"]).squeeze(1)
        losses = self._head.loss(taken, taus, td_target)
        with torch.no_grad():
            values = self._head.values(taken)
            errors = losses if self._common.priority == "loss" else self._head.td_errors(values, td_target)
        if IMITATED in batch:
            losses = losses + batch[IMITATED] * self._margin_loss(online.network, self._head.values(outputs), batch)
        return losses, errors.abs(), values

    def _greedy_target(self, online: Predictor, target: Predictor, batch: Tree) -> Target:
        """Bootstrap from the best legal action. With double Q-learning, the online network says which that is."""
        outputs = target.predict("next_obs", self._common.quantiles).outputs
        if self._common.double:
            next_values = self._head.values(online.predict("next_obs", self._common.acting_quantiles).outputs)
        else:
            next_values = self._head.values(outputs)
        actions = online.network.actions
        best = actions.best(self.legal(next_values, batch["next_obs"]))
        outputs = actions.taken(outputs, best)
        atoms = back_up(batch["n_step_return"], batch["discount"], self._head.atoms(outputs))
        return Target(atoms, outputs, policy=atoms.new_ones(len(atoms), 1))

    def _munchausen_target(self, target: Predictor, batch: Tree) -> Target:
        """Munchausen's soft target (Vieillard et al., 2020). Of the n steps, only the first gets its bonus."""
        settings = self._common
        tau = settings.munchausen_tau
        actions = target.network.actions

        def log_policy(outputs: Tensor, role: str) -> Tensor:
            return actions.log_softmax(self.legal(self._head.values(outputs), batch[role]) / tau)

        log_probs = log_policy(target.predict("obs", settings.quantiles).outputs, "obs")
        bonus = (tau * actions.value_of(log_probs, batch["action"])).clamp(min=settings.munchausen_clip)
        outputs = target.predict("next_obs", settings.quantiles).outputs
        next_log_probs = log_policy(outputs, "next_obs")
        soft_atoms = self._head.atoms(outputs) - tau * next_log_probs.nan_to_num(neginf=0).unsqueeze(2)
        atoms = back_up(batch["n_step_return"] + settings.munchausen_alpha * bonus, batch["discount"], soft_atoms)
        return Target(atoms, outputs, policy=next_log_probs.exp() / len(actions.offsets))

    def _margin_loss(self, network: QNetwork, values: Tensor, batch: Tree) -> Tensor:
        """DQfD's large-margin loss (Hester et al., 2018). It is 0 once the stored action leads by the margin."""
        actions = network.actions
        raised = values + self._common.imitation_margin * (1 - actions.one_hot(batch["action"]))
        rivals = actions.best(self.legal(raised, batch["obs"]))
        return actions.value_of(raised, rivals) - actions.value_of(raised, batch["action"])
