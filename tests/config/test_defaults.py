from pathlib import Path
from typing import get_args, get_type_hints

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import apex
from apex.agents.registry import make_agent
from apex.config.agents import AgentSettings
from apex.config.resolving import resumed_settings
from apex.config.sources import Overrides
from apex.launch.planning import plan
from tests.support import toy_envs  # noqa: F401

DATA = Path(__file__).parents[1] / "data"


def planned(*assignments, **options):
    return plan(Overrides.load(assignments=assignments, **options)).settings


def switches(settings):
    return settings.agent.normalize_rewards, settings.network.normalize_observations


@pytest.mark.parametrize("given", ["", "env.id=Pendulum-v1", "agent.kind=r2d2", "env.id=Pendulum-v1 dpg.sigma=0.1"])
def test_every_agent_normalises_by_default(given):
    assert switches(planned(*given.split())) == (True, True)


def test_settings_of_dpg_choose_it():
    assert planned("env.id=Pendulum-v1", "dpg.sigma=0.1").agent.kind == "dpg"


@pytest.mark.parametrize("given", ["agent.reward_scale=0.1", "agent.head=c51 agent.v_max=200"])
def test_a_setting_in_the_rewards_units_keeps_its_meaning(given):
    assert switches(planned(*given.split())) == (False, True)
    assert switches(planned(*given.split(), "agent.normalize_rewards=true")) == (True, True)


def test_a_users_encoder_gets_raw_input_unless_it_asks():
    apex.register_encoder("raw", lambda shape: torch.nn.Linear(shape[0], 3))
    assert switches(planned("network.encoder=raw")) == (True, False)
    assert switches(planned("network.encoder=raw", "network.normalize_observations=true")) == (True, True)


@pytest.mark.parametrize("stored", ["format-1", "format-1-nested", "format-1-dpg", "format-1-r2d2"])
def test_a_released_config_and_a_start_from_a_released_run_have_the_new_switches_off(stored):
    configured = planned(config=DATA / stored / "run/config.toml")
    started = planned(f"env.id={configured.env.id}", f"run.start_from={DATA / stored / 'run'}")
    for settings in (configured, started):
        assert (*switches(settings), settings.network.merge_width) == (False, False, 0)
        assert settings.agent.kind == configured.agent.kind


def test_a_config_of_the_release_does_not_take_up_what_its_preset_has_gained():
    today, released = planned("env.id=Pendulum-v1"), planned(config=DATA / "e488aad/settings/box-actions.toml")
    assert today.run.preset == released.run.preset
    assert today.optimizer.input_decay > 0 and today.replay.priority_floor > 0
    assert released.optimizer.input_decay == released.replay.priority_floor == 0


def test_the_branches_of_a_dict_meet_in_a_layer():
    spec = plan(Overrides.load(assignments=["env.id=Gated-v0"]))
    encoder = make_agent(spec.settings, spec.spaces, torch.device("cpu")).build_encoder()
    assert (encoder.body.merge[0][0].in_features, encoder.features) == (256, 128)


@pytest.mark.parametrize(
    ("observations", "actions", "has_ladder", "gamma"),
    [
        (Box(0, 9, (7, 7, 3), np.uint8), Discrete(3), True, 0.95),
        (Box(0, 9, (4,)), MultiDiscrete([3, 3]), True, 0.99),
        (Box(0, 9, (4,)), Discrete(3), False, 0.99),
    ],
)
def test_grids_and_branches_explore_by_the_ladder_unless_an_epsilon_is_given(
    observations, actions, has_ladder, gamma, monkeypatch
):
    class EnvironmentSpec(gymnasium.Env):
        observation_space, action_space = observations, actions

        def reset(self, *, seed=None, options=None):
            return observations.low, {}

        def step(self, action):
            return observations.high, 0.0, True, False, {}

    monkeypatch.setitem(
        gymnasium.registry, "Spaces-v0", gymnasium.envs.registration.EnvSpec("Spaces-v0", EnvironmentSpec)
    )
    assert planned("env.id=Spaces-v0").agent.gamma == gamma
    assert planned("env.id=Spaces-v0").agent.epsilon_ladder == has_ladder
    assert not planned("env.id=Spaces-v0", "agent.epsilon=0.1").agent.epsilon_ladder
    assert planned("env.id=Spaces-v0", "agent.epsilon=0.1", "agent.epsilon_ladder=true").agent.epsilon_ladder


def test_the_ratio_floats_and_the_warm_up_shortens_unless_they_are_given():
    def limits(*assignments, **options):
        limiter = planned(*assignments).rate_limiter(**options)
        return limiter.samples_per_insert, limiter.ceiling, limiter.warm_up_seconds

    assert limits() == (16, 128, 5)
    assert limits("replay.samples_per_insert=4") == (4, None, 5)
    assert limits("replay.min_size=900") == (16, 128, None)
    resumed = Overrides.load(assignments=["replay.min_size=900"], allowed_changes=["replay.min_size"])
    assert resumed_settings(resumed, planned()).rate_limiter().warm_up_seconds is None
    assert limits(is_serial=True) == (16, None, None)
    assert limits("run.preset=rainbow") == (8, None, None)


@pytest.mark.parametrize("choice", get_args(get_type_hints(AgentSettings)["imitate"]))
def test_each_kind_of_imitation_can_be_asked_for(choice):
    assert planned(f"agent.imitate={choice}").agent.imitate == choice


@pytest.mark.parametrize("option", ["kappa", "reward_scale", "v_min", "v_max", "munchausen_tau", "munchausen_clip"])
def test_a_setting_at_its_own_default_changes_nothing(option):
    assert planned(f"agent.{option}={getattr(planned().agent, option)}") == planned()


def test_the_log_names_each_rule_that_changed_a_setting(caplog):
    caplog.set_level("INFO", "apex")
    planned()
    assert not caplog.messages
    planned("agent.kappa=2")
    assert caplog.messages == ["agent.kappa is given in the rewards' own units: agent.normalize_rewards = false"]
    planned("env.id=Console-v0", "agent.n_step=5")
    assert "several branches" in caplog.messages[-1] and 'agent.head = "scalar"' in caplog.messages[-1]
    assert "n_step" not in caplog.text


def test_new_items_get_a_priority_on_the_scale_of_the_others():
    assert planned("agent.priority=loss").agent.first_priority == "max"
    assert planned("agent.priority=loss", "agent.first_priority=actor").agent.first_priority == "actor"


def test_a_wrapper_that_would_break_a_mask_is_refused():
    given = "env.id=Gated-v0", 'env.wrappers=[{name = "StickyAction", repeat_action_probability = 0.5}]'
    with pytest.raises(ValueError, match="StickyAction would repeat an action"):
        planned(*given)
    assert planned(*given, "env.action_masks=false").env.wrappers
