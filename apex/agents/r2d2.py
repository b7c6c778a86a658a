"""R2D2 (Kapturowski et al., 2019): Q-learning with a recurrent core, on sequences.

Shapes: B is the batch, T the steps, and L the steps that are learnt from. An LSTM's state is its output, then its cell.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from apex.adders.sequences import SequenceAdder
from apex.agents.contract import Losses, Tree
from apex.agents.dqn import Predictor, QAgent, QNetwork
from apex.agents.networks.encoders import Observations, dense_layers
from apex.agents.networks.statistics import standard_rewards
from apex.agents.policy import PolicyFn, PolicyTensors, Recurrence, RecurrentInputs
from apex.config.agents import AgentSettings, NetworkSettings, R2d2Settings
from apex.core.spaces import MASK, EnvironmentSpec


class Core(nn.Module):
    """An LSTM or a GRU, which also sees the last action and reward. `step` and `unroll` compute the same."""

    def __init__(self, features: int, actions: int, settings: R2d2Settings) -> None:
        super().__init__()
        self._is_lstm = settings.core == "lstm"
        self._sees_reward = settings.sees_reward
        kind = nn.LSTM if self._is_lstm else nn.GRU
        self.rnn = kind(features + actions + int(settings.sees_reward), settings.size, batch_first=True)
        if self._is_lstm:  # The forget gate starts open (Jozefowicz et al., 2015), so early gradients reach far back.
            nn.init.ones_(self.rnn.get_parameter("bias_hh_l0")[settings.size : 2 * settings.size])

    def inputs(self, features: Tensor, last_actions: Tensor, last_rewards: Tensor) -> Tensor:
        """Join what the core sees. Last actions are one-hot. Rewards may be of any size, so it gets their asinh."""
        rewards = [last_rewards.unsqueeze(-1).asinh()] if self._sees_reward else []
        return torch.cat([features, last_actions, *rewards], -1)

    def step(self, inputs: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs of [B, size], and the next states. For one step, a cell is faster than `unroll`, and exports."""
        weights = list(self.rnn.parameters())
        if not self._is_lstm:
            outputs = torch.gru_cell(inputs, states, *weights)
            return outputs, outputs
        outputs, cells = torch.lstm_cell(inputs, states.chunk(2, 1), *weights)
        return outputs, torch.cat([outputs, cells], 1)

    def unroll(self, inputs: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs of [B, T, size], and the states after the last step."""
        if not self._is_lstm:
            outputs, last = self.rnn(inputs, states.unsqueeze(0).contiguous())
            return outputs, last[0]
        outputs, last = self.rnn(inputs, tuple(half.contiguous() for half in states.unsqueeze(0).chunk(2, 2)))
        return outputs, torch.cat(last, 2)[0]


class NoCore(nn.Module):
    """A plain layer in a core's place, which shows what memory is worth. Its states are empty."""

    def __init__(self, features: int, settings: R2d2Settings) -> None:
        super().__init__()
        self.layer = dense_layers(features, settings.size)

    def inputs(self, features: Tensor, last_actions: Tensor, last_rewards: Tensor) -> Tensor:
        return features

    def step(self, inputs: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        return self.layer(inputs), states

    unroll = step


class RecurrentQNetwork(QNetwork):
    """A Q-network with a core between its encoder and its head."""

    def __init__(
        self, spaces: EnvironmentSpec, agent: AgentSettings, network: NetworkSettings, r2d2: R2d2Settings
    ) -> None:
        super().__init__(spaces, agent, network, r2d2.size)
        features = self.encoder.features
        self.core = Core(features, spaces.actions, r2d2) if r2d2.core else NoCore(features, r2d2)

    def step(self, observations: Observations, recurrent: RecurrentInputs | None) -> tuple[Tensor, Tensor | None]:
        """The features for `predict`, and the next states. Only a `NoCore` can do without `recurrent`."""
        features = self.encoder(observations)
        if recurrent is None:
            assert isinstance(self.core, NoCore)
            return self.core.layer(features), None
        inputs = self.core.inputs(features, recurrent.last_actions, standard_rewards(self, recurrent.last_rewards))
        return self.core.step(inputs, recurrent.states)

    def core_inputs(self, batch: Tree, steps: slice) -> Tensor:
        """What the core sees at some steps of a batch of sequences: [B, T, inputs]."""
        last_actions = batch["last_action"][:, steps]
        last_rewards = batch["last_reward"][:, steps]
        features = self.encoder(_map_parts(batch["obs"], lambda part: part[:, steps].flatten(0, 1)))
        features = features.unflatten(0, last_rewards.shape)
        return self.core.inputs(features, self.actions.one_hot(last_actions), standard_rewards(self, last_rewards))


class R2d2Agent(QAgent):
    """The DQN agent's loss, at each step of a sequence, on the features of a recurrent core."""

    settings: R2d2Settings

    def build_network(self) -> RecurrentQNetwork:
        return RecurrentQNetwork(self._spaces, self._common, self._network_settings, self.settings)

    def make_policy_fn(self, network: QNetwork, *, explores: bool) -> PolicyFn:
        recurrence = Recurrence(self.settings.state_size, self.settings.sees_reward, self._common.shape_rewards)
        return PolicyFn(self._decide, has_q_values=True, recurrence=recurrence)

    def make_adder(self, *, block_items: int, hindsight: bool = False) -> SequenceAdder:
        windows = self.settings.windows(self._common.n_step)
        return SequenceAdder(self._spaces, windows, gamma=self._common.gamma, max_share=self.settings.max_share)

    def loss(self, online: QNetwork, target: QNetwork, batch: Tree, step: Tensor) -> Losses:
        """Every step weighs the same, however short its sequence. Padding has no part in losses or priorities."""
        transitions = self._transitions(batch)
        per_step = self._transition_losses(self._unrolled(online, batch), self._unrolled(target, batch), transitions)
        is_real = batch["mask"]
        losses, errors, values = (torch.where(is_real, each.view(is_real.shape), 0) for each in per_step)
        steps = is_real.sum(1)
        share = self.settings.max_share
        priorities = share * errors.amax(1) + (1 - share) * errors.sum(1) / steps
        return Losses(losses.mean(1), priorities, {"value": values.sum() / steps.sum()})

    def _decide(
        self, network: QNetwork, observations: Observations, recurrent: RecurrentInputs | None, _: Tensor | None
    ) -> PolicyTensors:
        assert isinstance(network, RecurrentQNetwork)
        features, next_states = network.step(observations, recurrent)
        return PolicyTensors(q_values=self._q_values(network, features), next_states=next_states)

    def _transitions(self, batch: Tree) -> Tree:
        """The learnt steps as a batch of B * L transitions, whose observations hold only the action masks."""
        transitions = {name: batch[name].flatten(0, 1) for name in ("action", "n_step_return", "discount")}
        for role in ("obs", "next_obs"):
            transitions[role] = {}
            if self._spaces.mask:
                transitions[role][MASK] = self._pick(batch["obs"][MASK][:, self.settings.burn_in :], batch, role)
        return transitions

    def _unrolled(self, network: QNetwork, batch: Tree) -> Predictor:
        """Run the core over the sequences once. Its outputs serve as the features of both roles."""
        assert isinstance(network, RecurrentQNetwork)
        with torch.no_grad():
            states = self._burn_in(network, batch)
        outputs, _ = network.core.unroll(network.core_inputs(batch, slice(self.settings.burn_in, None)), states)
        return Predictor(network, lambda role: self._pick(outputs, batch, role))

    def _burn_in(self, network: RecurrentQNetwork, batch: Tree) -> Tensor:
        """Bring the stored states up to the first learnt step.

        Near an episode's start the burn-in is shorter by whole periods, so each period is all real or all padding.
        """
        if not self.settings.state_size:
            empty: Tensor = batch["last_reward"][:, :0]
            return empty
        states: Tensor = batch["recurrent_state"]
        burn_in = self.settings.burn_in
        if not burn_in:
            return states
        inputs = network.core_inputs(batch, slice(burn_in))
        for start, stop in pairwise([0, *reversed(range(burn_in, 0, -self.settings.period))]):
            is_real = batch["burn_in"] >= burn_in - start
            _, later_states = network.core.unroll(inputs[:, start:stop], states)
            states = torch.where(is_real.unsqueeze(1), later_states, states)
        return states

    def _pick(self, steps: Tensor, batch: Tree, role: str) -> Tensor:
        """From a value for each step after the burn-in, those of the learnt steps or of their next: [B * L, ...]."""
        if role == "obs":
            return steps[:, : self.settings.length].flatten(0, 1)
        sequences = torch.arange(len(steps), device=steps.device).unsqueeze(1)
        return steps[sequences, batch["next_step"] - self.settings.burn_in].flatten(0, 1)


def _map_parts(observations: Observations, change: Callable[[Tensor], Tensor]) -> Observations:
    if isinstance(observations, dict):
        return {name: _map_parts(inner, change) for name, inner in observations.items()}
    return change(observations)
