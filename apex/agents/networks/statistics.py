"""Running statistics that take the units out of observations and rewards. They are buffers of the network.

No step here adds or compares an absolute size, so input that is multiplied by a power of two gives the same output.
Nor does any step read a tensor's value, which would wait for a GPU.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from apex.config.agents import AgentSettings
from apex.core.arrays import STATISTICS, Array, Tensors

_LIMIT = 10.0
"""In deviations. It bounds what a network sees of an observation, and what one value can do to the statistics."""
_RESOLUTION = 8
"""The least deviation, in units of the mean's last place. Smaller differences are rounding."""
_RECORDS = 8
"""A size of reward counts once this many separate stretches of play have reached it."""
_LARGEST_TYPICAL = 2.5
"""How far the largest return is taken to lie above a typical one."""
_COUNTERS = 1 << 48
"""The part of an item's id that does not depend on the server."""
LARGEST_RETURN = f"{STATISTICS}_largest_return"
_MOMENTS = f"{STATISTICS}_moments"
_REWARD_BUFFERS = LARGEST_RETURN, _MOMENTS, f"{STATISTICS}_records", f"{STATISTICS}_record_holders"


class ObservationStatistics(nn.Module):
    """Standardises a vector per element, and an image per channel. `shape` is that of one observation."""

    mean: Tensor
    deviation: Tensor
    batches: Tensor

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__()
        for name in ("mean", "deviation"):
            self.register_buffer(name, torch.zeros(shape[0], *[1] * len(shape[1:]), dtype=dtype))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    def forward(self, values: Tensor) -> Tensor:
        """Standardise a batch. An element that has never varied gives 0, and the limit if it does after all."""
        least = self.mean.abs() * (_RESOLUTION * torch.finfo(self.mean.dtype).eps)
        deviation = torch.maximum(self.deviation, least).clamp(min=torch.finfo(torch.float32).tiny)
        return ((values - self.mean) / deviation).float().clamp(-_LIMIT, _LIMIT)

    def update(self, values: Tensor) -> None:
        """Move the mean and the deviation towards those of a batch, in which outliers are clipped."""
        values = values.to(self.mean.dtype).reshape(*values.shape[:2], -1)  # [batch, elements or channels, pixels]
        mean = self.mean.view(-1, 1)
        deviation = self.deviation.view(-1, 1)
        median = values.mean(2, keepdim=True).sort(0).values[len(values) // 2]
        mean.copy_(torch.where(self.batches > 0, mean, median))  # The first batch's median is the starting point.

        offsets = values - mean
        peaks = offsets.abs().amax(2, keepdim=True).sort(0).values
        # Nine in ten observations stay within `usual`, so an outlier is told from a change that has come to stay.
        usual = peaks[(len(values) - 1) * 9 // 10]
        unit = torch.maximum(deviation, usual)
        unit = torch.where(unit > 0, unit, peaks[-1])
        scores = _ratio(offsets, unit).clamp(-_LIMIT, _LIMIT)
        # A small object on a plain background would otherwise lie beyond the limit.
        squares = torch.maximum(scores.square().mean((0, 2))[:, None], (2 * _ratio(usual, unit) / _LIMIT).square())

        rate = 1 / self.batches.add_(1).clamp(max=1000).to(mean.dtype)
        shift = rate * scores.mean((0, 2))[:, None]
        variance = torch.lerp(_ratio(deviation, unit).square(), squares, rate) - shift.square()
        mean.add_(shift * unit)
        deviation.copy_(variance.clamp(min=0).sqrt() * unit)


class RewardStatistics:
    """Estimates the largest discounted return from items, and scales returns so that this has a set size.

    Its buffers lie on the network itself, since a module added to an `nn.Sequential` would become one of its layers.
    """

    def __init__(self, network: nn.Module, settings: AgentSettings) -> None:
        self._size = settings.normalized_size
        self._n_step = settings.n_step
        self._largest, self._moments, self._records, self._holders = map(network.get_buffer, _REWARD_BUFFERS)

    @staticmethod
    def add_to(network: nn.Module) -> None:
        """Give a new network the buffers."""
        buffers = torch.zeros(()), torch.zeros(3), torch.zeros(_RECORDS), torch.full((_RECORDS,), -1)
        for name, buffer in zip(_REWARD_BUFFERS, buffers, strict=True):
            network.register_buffer(name, buffer)

    @property
    def unit(self) -> Tensor:
        """What 1 is in the rewards' own units. It is 0 until a reward has been seen."""
        return self._largest / self._size

    def normalize(self, returns: Tensor) -> Tensor:
        """Scale returns, and clip them at the largest. That cuts outliers, and any reward before the first is known."""
        return _ratio(returns, self._largest).clamp(-1, 1) * self._size

    def update(self, returns: Tensor, discounts: Tensor, ids: Tensor, is_real: Tensor) -> None:
        """Update the estimate from a batch of items.

        `ids` has one value per item. The others have a row per item, of one transition or of a sequence's.
        """
        record = self._note_records(returns.abs().amax(1), ids % _COUNTERS // self._n_step)
        batches, root_mean_square, mean_decay = self._moments.unbind()
        rate = 1 / batches.add_(1).clamp(max=100)
        shares = is_real / is_real.sum()
        squares = (shares * _ratio(returns, record).clamp(-1, 1).square()).sum()
        root_mean_square.copy_(
            torch.lerp(_ratio(root_mean_square, record).clamp(max=1).square(), squares, rate).sqrt() * record
        )
        mean_decay.lerp_((shares * (1 - discounts)).sum(), rate)
        # The sum of a geometric series. With gamma = 1 and no ending in sight, it has 1,000 terms.
        typical = root_mean_square / mean_decay.clamp(min=1e-3)
        self._largest.copy_(torch.maximum(_LARGEST_TYPICAL * typical, 1.25 * record))

    def _note_records(self, sizes: Tensor, stretches: Tensor) -> Tensor:
        """Keep the largest sizes of return so far, and return the least of them, or 0.

        However often a stretch of play is sampled, it holds one record.
        """
        sizes, order = torch.cat([self._records, sizes]).sort(descending=True, stable=True)
        stretches, grouped = torch.cat([self._holders, stretches])[order].sort(stable=True)
        is_repeat = torch.cat([stretches.new_zeros(1, dtype=torch.bool), stretches[1:] == stretches[:-1]])
        sizes, order = sizes[grouped].masked_fill(is_repeat, 0).sort(descending=True, stable=True)
        self._records.copy_(sizes[:_RECORDS])
        self._holders.copy_(stretches[order[:_RECORDS]])
        return self._records.masked_fill(self._records == 0, math.inf).amin().minimum(self._records[0])


class ReturnScale:
    """`RewardStatistics.normalize` for an actor's arrays, by the weights that it has."""

    def __init__(self) -> None:
        self._largest = 0.0

    def load(self, weights: Tensors) -> None:
        self._largest = float(weights.get(LARGEST_RETURN, 0))

    def normalize(self, returns: Array, *, size: float) -> Array:
        shares: Array = (returns / self._largest).clip(-1, 1) if self._largest else np.sign(returns)
        return shares * size


def standard_rewards(network: nn.Module, rewards: Tensor) -> Tensor:
    """Scale rewards to a size near 1, as an input of a network. Without `RewardStatistics` they stay as they are."""
    moments = getattr(network, _MOMENTS, None)
    return rewards if moments is None else _ratio(rewards, moments[1]).clamp(-_LIMIT, _LIMIT)


def _ratio(values: Tensor, unit: Tensor) -> Tensor:
    """Divide, with 0 over 0 as 0."""
    return values / unit.clamp(min=torch.finfo(torch.float32).tiny)
