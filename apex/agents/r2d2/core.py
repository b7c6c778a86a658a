"""What remembers, between a Q-network's encoder and its head.

Shapes: B is the batch, T the steps, A the actions, and S a state, which for an LSTM is its output and then its cell.
"""

import torch
from torch import Tensor, nn

from apex.agents.networks.bodies import dense_layers
from apex.agents.r2d2.traits import R2d2Settings


class Core(nn.Module):
    """An LSTM or a GRU. `step` and `unroll` compute the same."""

    def __init__(self, features: int, actions: int, settings: R2d2Settings) -> None:
        super().__init__()
        self._is_lstm = settings.core == "lstm"
        self._sees_reward = settings.sees_reward
        kind = nn.LSTM if self._is_lstm else nn.GRU
        self.rnn = kind(features + actions + settings.sees_reward, settings.size, batch_first=True)
        if self._is_lstm:  # The forget gate starts open (Jozefowicz et al., 2015), so early gradients reach far back.
            nn.init.ones_(self.rnn.get_parameter("bias_hh_l0")[settings.size : 2 * settings.size])

    def inputs(self, features: Tensor, last_actions: Tensor, last_rewards: Tensor) -> Tensor:
        """Last actions are one-hot. Rewards may be of any size, so the core sees about their logarithm."""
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
