"""The learner's side of normalising: it keeps the statistics up to date, and applies those of rewards."""

import torch
from torch import Tensor, nn

from apex.agents.contract import Tree
from apex.agents.networks.encoders import Encoder
from apex.agents.networks.statistics import RewardStatistics
from apex.agents.settings import AgentSettings
from apex.agents.training.distributed import copy_from_first
from apex.core.arrays import STATISTICS

_EVERY = 16
"""Updates between looks at a batch. Statistics move slowly, and a look costs about as much as a small update."""


class Normalizer:
    """It does nothing for a network without statistics."""

    def __init__(self, network: nn.Module, settings: AgentSettings) -> None:
        self.buffers = [buffer for name, buffer in network.named_buffers() if STATISTICS in name]
        self._encoders = [module for module in network.modules() if isinstance(module, Encoder)]
        self._rewards = RewardStatistics(network, settings) if settings.normalize_rewards else None

    def is_due(self, step: int) -> bool:
        return bool(self.buffers) and step % _EVERY == 0

    def update(self, batch: Tree, ids: Tensor) -> None:
        """All ranks take the statistics of the first one's batches."""
        for encoder in self._encoders:
            encoder.update_statistics(batch["obs"])
        if self._rewards:
            returns, discounts = (batch[name].reshape(len(ids), -1) for name in ("n_step_return", "discount"))
            self._rewards.update(returns, discounts, ids, batch.get("mask", torch.ones_like(returns)))
        copy_from_first(self.buffers)

    def normalized(self, batch: Tree) -> Tree:
        return batch | {"n_step_return": self._rewards.normalize(batch["n_step_return"])} if self._rewards else batch

    def in_own_units(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """The metric `value` is a predicted return, for comparison with real ones."""
        if self._rewards and "value" in metrics:
            return metrics | {"value": metrics["value"] * self._rewards.unit}
        return metrics
