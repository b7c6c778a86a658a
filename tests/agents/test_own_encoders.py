"""`apex.register_encoder`, under a name that apex has itself."""

import pytest
import torch

import apex
from apex.agents.devices import choose_compiler
from apex.config import encoders
from apex.config.sources import Overrides
from apex.core.scheduler import THREADED
from apex.core.spaces import EnvironmentSpec
from apex.launch.planning import plan
from apex.learner.build import build_trainer

SMALL_IMAGES = EnvironmentSpec((3, 5, 5), "uint8", 2)
TABLES = EnvironmentSpec((40, 40), "float32", 2)


@pytest.mark.parametrize("name", encoders.BUILT_IN_ENCODERS)
def test_an_encoder_under_a_built_in_name_is_treated_as_under_any_other(name, monkeypatch, caplog):
    """A run that was stored with it thus opens unchanged in a version that has added an encoder of that name."""
    monkeypatch.setattr(encoders, "_ENCODERS", {})
    monkeypatch.setattr("apex.learner.build.set_up_torch", lambda **_: None)

    def treatment(name):
        calls = []

        def encoder(shape, option):
            calls.append((shape, option))
            return torch.nn.Flatten()

        apex.register_encoder(name, encoder)
        assignments = [f"network.encoder={name}", "network.options={option = 7}", "learner.device=cpu"]
        settings = plan(Overrides.load(assignments=assignments)).settings
        trainers = [build_trainer(settings, spaces, seed=0) for spaces in (SMALL_IMAGES, TABLES)]
        compiler = choose_compiler("it", None, settings, torch.device("cpu"), THREADED, lambda: True)
        return calls, trainers[0].online.encoder.precision, compiler is None, settings.network.normalize_observations

    usual = treatment("mine")
    assert usual[0] == [((3, 5, 5), 7), ((1600,), 7)] and "takes the place" not in caplog.text
    assert treatment(name) == usual
    assert f"takes the place of the built-in encoder {name!r}" in caplog.text
