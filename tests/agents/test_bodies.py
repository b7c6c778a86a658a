import pytest
import torch

from apex.agents.networks.encoders import BODIES, shifted
from apex.config.agents import NetworkSettings, OptimizerSettings
from apex.core.spaces import EnvironmentSpec
from tests.support.agents import make_agent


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


def test_a_shifted_image_is_a_crop_of_the_padded_one_and_every_crop_occurs():
    torch.manual_seed(0)
    image = torch.rand(1, 2, 5, 7)
    padded = torch.nn.functional.pad(image, [2] * 4, "replicate")[0]
    crops = torch.stack([padded[:, top : top + 5, left : left + 7] for top in range(5) for left in range(5)])
    found = shifted(image.expand(400, -1, -1, -1), 2)
    assert torch.equal(found.unique(dim=0), crops.unique(dim=0))


def test_only_the_learner_shifts_images():
    agent = make_agent(EnvironmentSpec((2, 8, 8), "float32", 2), NetworkSettings(encoder="minatar", random_shift=1))
    trainer, images = agent.make_trainer(OptimizerSettings()), torch.rand(9, 2, 8, 8)
    for network in (trainer.online, trainer.target):
        assert not torch.equal(network.encoder(images), network.encoder(images))
    policy = agent.make_greedy_policy(epsilon=0, seed=0)
    assert (policy.act(images.numpy()).q_values == policy.act(images.numpy()).q_values).all()
