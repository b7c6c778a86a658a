"""Pure functions of tensors. B stands for any leading batch axes."""

import torch
from torch import Tensor

__all__ = ["project_categorical", "quantile_huber_loss", "rescale_value", "unrescale_value"]


def project_categorical(*, atoms: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """Share each atom's probability between its two neighbours in `support` (Bellemare et al., 2017).

    `atoms` and `probs` are [B, N], `support` is [K] and ascending, and the result is [B, K].
    """
    atoms = atoms.clamp(support[0], support[-1]).contiguous()
    upper = torch.searchsorted(support, atoms).clamp(1, len(support) - 1)
    lower = upper - 1
    upper_share = (atoms - support[lower]) / (support[upper] - support[lower])
    projected = probs.new_zeros((*probs.shape[:-1], len(support)))
    return projected.scatter_add(-1, lower, probs * (1 - upper_share)).scatter_add(-1, upper, probs * upper_share)


def quantile_huber_loss(*, quantiles: Tensor, taus: Tensor, targets: Tensor, kappa: float = 1.0) -> Tensor:
    """The quantile regression loss (Dabney et al., 2018), summed over quantiles and averaged over targets.

    `quantiles` and their levels `taus` are [B, N], `targets` is [B, M], and the result is [B].
    Errors up to `kappa` count quadratically; with 0 it is the plain quantile loss.
    """
    errors = targets.detach().unsqueeze(-2) - quantiles.unsqueeze(-1)
    sizes = torch.nn.functional.smooth_l1_loss(errors, torch.zeros_like(errors), beta=kappa, reduction="none")
    # tau where the target is above the quantile, and 1 - tau where it is below.
    asymmetry = errors.detach().sign().mul_(taus.unsqueeze(-1) - 0.5).add_(0.5)
    return (asymmetry * sizes).sum((-2, -1)) / targets.shape[-1]


def rescale_value(x: Tensor, eps: float = 1e-3) -> Tensor:
    """`sign(x) (sqrt(|x| + 1) - 1) + eps x` (Pohlen et al., 2018), in a form whose slope at 0 is right."""
    return x / ((x.abs() + 1).sqrt() + 1) + eps * x


def unrescale_value(x: Tensor, eps: float = 1e-3) -> Tensor:
    """The inverse of `rescale_value`, in a form that subtracts no nearly equal numbers."""
    linear = 1 + 2 * eps
    root_less_one = 2 * x / (linear + (linear**2 + 4 * eps * x.abs()).sqrt())
    return root_less_one * (root_less_one.abs() + 2)
