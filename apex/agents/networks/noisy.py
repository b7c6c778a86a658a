"""A linear layer with factorised Gaussian noise (Fortunato et al., 2018)."""

import torch
from torch import Tensor, nn


class NoisyLinear(nn.Module):
    """A linear layer with learnt noise, which changes only when it is redrawn, whatever `train()` or `eval()` say."""

    weight_noise: Tensor
    bias_noise: Tensor

    def __init__(self, inputs: int, outputs: int, sigma: float = 0.5) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma * bound))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma * bound))
        self.register_buffer("weight_noise", torch.zeros(outputs, inputs), persistent=False)
        self.register_buffer("bias_noise", torch.zeros(outputs), persistent=False)
        self._folded: tuple[Tensor, Tensor] | None = None

    def redraw(self) -> None:
        outputs, inputs = self.weight.shape
        normal = torch.randn(outputs + inputs, device=self.weight.device)
        factors = normal.abs().sqrt_().copysign_(normal)
        self.bias_noise.copy_(factors[:outputs])
        self.weight_noise.copy_(factors[outputs:]).mul_(factors[:outputs, None])

    def fold(self) -> None:
        """For acting: add the noise to the weights now, not at every step. Repeat after changing either."""
        with torch.no_grad():
            if self._folded:  # In place, for a compiled policy.
                for folded, noisy in zip(self._folded, self._noisy_parameters(), strict=True):
                    folded.copy_(noisy)
            else:
                self._folded = self._noisy_parameters()

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, *(self._folded or self._noisy_parameters()))

    def _noisy_parameters(self) -> tuple[Tensor, Tensor]:
        return (
            torch.addcmul(self.weight, self.weight_sigma, self.weight_noise),
            torch.addcmul(self.bias, self.bias_sigma, self.bias_noise),
        )


def noisy_layers(network: nn.Module) -> list[NoisyLinear]:
    return [module for module in network.modules() if isinstance(module, NoisyLinear)]


class ActingNoise:
    """Redraws a network's noise `every` so many steps. Without that, the layers use their mean weights."""

    def __init__(self, network: nn.Module, every: int | None) -> None:
        self._layers = noisy_layers(network)
        self._every = every
        self._steps = 0
        self.fold()
        if every:
            self._redraw()

    def after_forward(self) -> None:
        """Noise that is redrawn at every step is redrawn here, where it can be compiled with the forward pass."""
        if self._every == 1:
            self._redraw()

    def step(self) -> None:
        self._steps += 1
        if self._every and self._every > 1 and self._steps % self._every == 0:
            self._redraw()

    def fold(self) -> None:
        """Add the noise to the weights. Call it whenever they have changed."""
        for layer in self._layers:
            layer.fold()

    def _redraw(self) -> None:
        for layer in self._layers:
            layer.redraw()
        self.fold()
