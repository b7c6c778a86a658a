import json
from pathlib import Path

import pytest
import torch

from apex.agents import losses

RLAX = json.loads((Path(__file__).parents[1] / "data" / "rlax-losses.json").read_text())
CASES = [(name, case) for name in RLAX if name != "source" for case in RLAX[name]]


@pytest.mark.parametrize(("function", "case"), CASES, ids=[name for name, _ in CASES])
def test_the_losses_agree_with_rlax(function, case):
    arguments = {k: torch.tensor(v, dtype=torch.float64) if isinstance(v, list) else v for k, v in case.items()}
    expected = arguments.pop("expected")
    torch.testing.assert_close(getattr(losses, function)(**arguments), expected, rtol=1e-9, atol=1e-12)


def test_mass_on_an_atom_or_beyond_the_ends_is_kept():
    support = torch.linspace(-10, 10, 51)
    atoms = torch.stack([support, support + 0.4, support * 5])
    projected = losses.project_categorical(atoms=atoms, probs=torch.full((3, 51), 1 / 51), support=support)
    torch.testing.assert_close(projected.sum(1), torch.ones(3))


def test_the_quantile_loss_pulls_a_high_quantile_up_harder_than_down():
    # At level 0.9, a target 2 above pulls with 0.9, one 2 below with 0.1, and each counts for half.
    quantiles, targets = torch.zeros(1, 1, requires_grad=True), torch.tensor([[2.0, -2.0]], requires_grad=True)
    losses.quantile_huber_loss(quantiles=quantiles, taus=torch.tensor([[0.9]]), targets=targets).backward()
    assert quantiles.grad.item() == pytest.approx(-0.4)
    assert targets.grad is None


def test_rescaling_is_undone_in_float32():
    values = torch.tensor([-1e6, -37.5, -1e-4, 0, 1e-4, 1, 1e6])
    torch.testing.assert_close(losses.unrescale_value(losses.rescale_value(values)), values, rtol=1e-5, atol=0)
