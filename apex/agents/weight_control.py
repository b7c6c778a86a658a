"""What is done to the weights between updates: they decay, and a moving average follows them.

Both are slow beside the optimizer's steps. So they are done once for `EVERY` updates, outside the compiled graph.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from apex.agents.networks.weights import to_array
from apex.config.agents import OptimizerSettings
from apex.core.arrays import Tensors
from apex.jit import foreach

EVERY = 16

_LONGEST_AVERAGE = 0.1
"""As a share of the updates so far. Early on, older weights are much worse."""


class WeightControl:
    """`input_weights` are views of the network's weights, with a column for each input."""

    def __init__(self, network: nn.Module, input_weights: Sequence[Tensor], settings: OptimizerSettings) -> None:
        self._settings = settings
        self._trained = {name: each.detach() for name, each in network.named_parameters() if each.requires_grad}
        first_names = {id(each): name for name, each in network.named_parameters() if each.requires_grad}
        every_name = network.named_parameters(remove_duplicate=False)
        self._aliases = {name: first_names[id(each)] for name, each in every_name if each.requires_grad}
        """A layer may be registered under several names, and is then stored under each."""
        self._input_weights = [each.detach() for each in input_weights if each.requires_grad]
        # The size of the noise, and a lone number such as SAC's temperature, have no reason to be near 0.
        self._decaying = [each for name, each in self._trained.items() if each.ndim and not name.endswith("_sigma")]
        self._average: dict[str, Tensor] = {}

    def is_due(self, updates: int) -> bool:
        settings = self._settings
        return updates % EVERY == 0 and bool(settings.weight_decay or settings.input_decay or settings.average_over)

    def apply(self, updates: int, learning_rate: float) -> None:
        if decay := EVERY * learning_rate * self._settings.weight_decay:
            foreach("mul_", self._decaying, max(0, 1 - decay))
        if decay := EVERY * learning_rate * self._settings.input_decay:
            for weights in self._input_weights:
                shrink_columns(weights, decay)
        horizon = min(self._settings.average_over, _LONGEST_AVERAGE * updates)
        if horizon < EVERY:
            return
        if self._average:
            foreach("lerp_", list(self._average.values()), list(self._trained.values()), EVERY / horizon)
        else:
            self._average = {name: each.clone() for name, each in self._trained.items()}

    def average(self) -> Tensors:
        """A copy of the trained parameters' moving average. It is empty until that would span `EVERY` updates."""
        return {name: to_array(self._average[first]) for name, first in self._aliases.items() if self._average}

    def restore(self, average: Tensors) -> None:
        self._average = {}
        if self._settings.average_over >= EVERY and average.keys() == self._aliases.keys():
            self._average = {name: each.new_tensor(average[name]) for name, each in self._trained.items()}


def shrink_columns(weights: Tensor, by: float) -> None:
    """Lower the root mean square of each column `by` this much, and at most to 0: a step of the group lasso.

    Adam moves a weight by up to the learning rate, but only a steady gradient keeps it moving one way. So a column
    whose gradient is noise shrinks to almost nothing, and one that is of use holds its ground.
    """
    sizes = weights.square().mean(0).sqrt()
    weights.mul_(1 - by / sizes.clamp(min=by))
