"""Gradient descent on any agent's objective, with a target network."""

import copy
import logging
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from apex.agents.distributed import average
from apex.agents.feed import LateUpdate, to_device
from apex.agents.network import Network
from apex.agents.optimizer import Optimizer
from apex.agents.protocols import WEIGHTS_PREFIX, with_prefix
from apex.agents.settings import AgentSettings, OptimizerSettings
from apex.replay.fields import Array, nest
from apex.run.tensors import Tensors

log = logging.getLogger(__name__)

N = TypeVar("N", bound=Network)
Tree = dict[str, Any]
"""Tensors, nested as the fields of an item are."""


class Losses(NamedTuple):
    losses: Tensor
    """One per item, before its importance weight."""
    priorities: Tensor
    metrics: dict[str, Tensor]
    unweighted: Tensor | None = None
    """A further loss of the whole batch, which is descended but not reported."""


Objective = Callable[[N, N, Tree], Losses]
"""Takes the online network, the target network and a batch. It must not read a tensor's values."""


class GradientTrainer(Generic[N]):
    def __init__(self, network: N, objective: Objective[N], agent: AgentSettings, optimizer: OptimizerSettings) -> None:
        self._device = next(network.parameters()).device
        self.online = network
        self.target = copy.deepcopy(network).eval().requires_grad_(False)
        self.target.to(self._device)  # This packs an RNN's copied weights into one buffer, as cuDNN wants them.
        self._saved_names = set(network.state_dict())
        self._objective = objective
        self._settings = agent
        self._optimizer = Optimizer(network.parameters(), optimizer)
        self._compiled: Callable[[Tree, Tensor], tuple[Tensor, Tensor, list[str]]] | None = None
        self._compiles_next = False

    def compile(self, backend: str | Callable[..., Any] = "inductor") -> None:
        """Run the loss and its gradient as one graph each from now on, and on CUDA, replay them as CUDA graphs."""
        mode = "reduce-overhead" if self._device.type == "cuda" and backend == "inductor" else None
        self._compiled = torch.compile(self._loss, backend=backend, mode=mode, fullgraph=True, dynamic=False)
        self._compiles_next = True

    def update(self, data: dict[str, Any], weights: Array, step: int) -> LateUpdate:
        batch = nest({name: to_device(column, self._device) for name, column in data.items()})
        if step == 0:
            self.online.calibrate(batch["obs"])
            self._copy_buffers()
        results, names = self._differentiate(batch, to_device(weights, self._device))
        update = LateUpdate(results, names, {"learning_rate": self._optimizer.learning_rate(step)})
        self._optimizer.descend(step)
        if (step + 1) % self._settings.target_every == 0:
            self._refresh_target()
        return update

    def weights(self) -> Tensors:
        return self.online.export(without=self.online.unpublished)

    def state(self) -> Tensors:
        online, target = self.online.export(), self.target.export()
        parts = {WEIGHTS_PREFIX: online, "target.": target, "optimizer.": self._optimizer.state()}
        return {prefix + name: tensor for prefix, tensors in parts.items() for name, tensor in tensors.items()}

    def restore(self, state: Tensors) -> None:
        self.online.load(with_prefix(state, WEIGHTS_PREFIX))
        self.target.load(with_prefix(state, "target."))
        self._optimizer.restore(with_prefix(state, "optimizer."))

    def start_from(self, weights: Tensors) -> None:
        self.online.load(weights)
        self.target.load(weights)

    def _differentiate(self, batch: Tree, weights: Tensor) -> tuple[Tensor, list[str]]:
        if self._compiles_next:
            log.info("compiling the update, which can take minutes (learner.compile = false skips it)")
            self._compiles_next = False
        self._optimizer.clear()
        try:
            if self._compiled and self._device.type == "cuda":
                torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
            loss, results, names = (self._compiled or self._loss)(batch, weights)
            loss.backward()  # type: ignore[no-untyped-call]
        except Exception as error:
            if not self._compiled:
                raise
            cause = str(error).strip().partition("\n")[0]
            log.warning("the update could not be compiled, so it runs eagerly (%s: %s)", type(error).__name__, cause)
            self._compiled = None
            return self._differentiate(batch, weights)
        return results, names

    def _loss(self, batch: Tree, weights: Tensor) -> tuple[Tensor, Tensor, list[str]]:
        """The loss, and what `LateUpdate` takes."""
        self.online.redraw_noise()
        self.target.redraw_noise()
        losses, priorities, metrics, unweighted = self._objective(self.online, self.target, batch)
        loss = (losses * weights).mean()
        results = torch.cat([priorities, torch.stack([loss.detach(), *metrics.values()])])
        return loss if unweighted is None else loss + unweighted, results, ["loss", *metrics]

    @torch.no_grad()
    def _refresh_target(self) -> None:
        ours: list[Tensor] = list(self.target.parameters())
        theirs: list[Tensor] = list(self.online.parameters())
        torch._foreach_lerp_(ours, theirs, self._settings.target_rate)
        self._copy_buffers()

    def _copy_buffers(self) -> None:
        """Buffers that follow the data, such as a background, differ between ranks until they are averaged."""
        buffers = self.online.named_buffers()
        average([buffer for name, buffer in buffers if name in self._saved_names and buffer.is_floating_point()])
        for ours, theirs in zip(self.target.buffers(), self.online.buffers(), strict=True):
            ours.copy_(theirs)
