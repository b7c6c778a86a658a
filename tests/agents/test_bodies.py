import pytest
import torch

from apex.agents.networks.encoders import BODIES
from apex.config.agents import NetworkSettings


@pytest.mark.parametrize("sides", [(84, 84), (8, 50)])
def test_impala_pools_exactly_as_torchs_own_layer_with_which_checkpoints_were_trained(sides):
    body = BODIES["impala"]((2, *sides), NetworkSettings(impala_scale=1)).eval()
    reference = torch.nn.Sequential(*body[:-2], torch.nn.AdaptiveMaxPool2d(6), body[-1])
    assert list(body.state_dict()) == list(reference.state_dict())
    images = torch.rand(3, 2, *sides)
    images[0] = 1  # A plain background makes ties.
    with torch.no_grad():
        assert torch.equal(body(images), reference(images))
    found, wanted = body(images), reference(images)
    assert torch.equal(found, wanted)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), body.parameters()) for each in (found, wanted))
    )
