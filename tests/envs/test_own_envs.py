import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text

import apex
from apex.config.sections import AtariSettings, EnvSettings
from apex.config.settings import Settings
from apex.config.sources import Overrides, read_file, to_toml
from apex.core.spaces import EnvironmentSpec
from apex.envs.convert import observe
from apex.envs.gym_spaces import describe
from apex.envs.make import make_envs
from apex.errors import UsageError
from apex.launch.planning import plan
from tests.support import toy_envs  # noqa: F401 (it registers them)
from tests.support.episodes import endings_of
from tests.support.processes import is_gone


def make(env_id, count=1, where=None, **settings):
    return make_envs(EnvSettings(env_id, **settings), AtariSettings(), seeds=list(range(count)), **where or {})


def legal(envs):
    return envs.observations["action_mask"].argmax(axis=1)


class Placed(gymnasium.Env):
    observation_space, action_space = Box(0, 99, (3,)), Discrete(2)

    def __init__(self, place, scale):
        self.shown = np.array([*place, scale])

    def reset(self, **_):
        return self.shown, {}

    def step(self, action):
        return self.shown, 1.0, False, False, {}


gymnasium.register("Placed-v0", Placed)


def test_arguments_and_wrappers_come_from_settings_that_survive_being_saved(tmp_path):
    apex.register_wrapper("Bonus", lambda env, by: gymnasium.wrappers.TransformReward(env, lambda reward: reward + by))
    wrappers = '[{name = "ActionRepeat", times = 4}, {name = "Bonus", by = "$env"}]'
    assignments = ["env.id=Placed-v0", 'env.kwargs={place = ["$actor", "$env"]}', "env.kwargs.scale=9"]
    settings = plan(Overrides.load(assignments=[*assignments, f"env.wrappers={wrappers}"])).settings
    (tmp_path / "saved.toml").write_text(to_toml(settings))
    assert Settings.from_values(read_file(tmp_path / "saved.toml")) == settings
    outcome = make_envs(settings.env, settings.atari, seeds=[0, 1], actor=7, first_env=2).step(np.zeros(2, int))
    assert outcome.observations.tolist() == [[7, 2, 9], [7, 3, 9]]
    assert outcome.rewards.tolist() == [6, 7]


def test_a_wrapper_of_the_users_takes_the_place_of_a_built_in_one_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr("apex.envs.wrappers._WRAPPERS", dict(apex.envs.wrappers._WRAPPERS))
    apex.register_wrapper("ActionRepeat", lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: -reward))
    assert "takes the place of the built-in wrapper 'ActionRepeat'" in caplog.text
    envs = make("CartPole-v1", wrappers=[{"name": "ActionRepeat"}])
    assert envs.step(np.zeros(1, int)).rewards.tolist() == [-1]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ('env.wrappers=[{name = "os.system"}]', "unknown wrapper.*--import"),
        ('env.wrappers=[{name = "ActionRepeat", time = 4}]', "argument 'time'"),
        ("env.wrappers=[{times = 4}]", "needs a name"),
        ("env.kwargs.gravty=1", "argument 'gravty'"),
        ("env.kwargs.day=2026-01-01", "env.kwargs.day"),
        ("network.encoder=absent", "unknown network.encoder.*--import"),
        ("actor.throttle_between_episodes=true", "actor.envs = 1"),
        ("run.start_from=nowhere", "no run's folder or checkpoint"),
    ],
)
def test_bad_settings_are_refused_by_name(assignment, message):
    with pytest.raises(UsageError, match=message):
        plan(Overrides.load(assignments=[assignment]))


def test_nested_observations_are_stacked_per_image_and_info_is_collected():
    envs = make("Gated-v0", frame_stack=3, info_last=["won", "absent"], info_sum=["parts/t"])
    assert EnvironmentSpec.from_dict(envs.spaces.to_dict()) == envs.spaces
    outcomes = [envs.step(legal(envs)) for _ in range(5)]
    stacks = [outcome.observations["observation/camera"][0, :, 0, 0, 0].tolist() for outcome in outcomes]
    assert stacks == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 0, 0]]
    last = endings_of(outcomes[-1])[0].observation
    assert (last["observation/sensors/0"], last["observation/sensors/2/speed"]) == (4, 5)
    assert outcomes[-1].episodes[0].extras == {"info_won": 1, "info_parts/t": 15}


def test_a_mask_in_the_observation_is_no_input_and_must_allow_an_action():
    space = Dict(x=Discrete(4), action_mask=Box(0, 1, (2,), np.int8))
    spaces = describe("it", space, Discrete(2), frame_stack=1, masks=True, info={})
    assert (spaces.mask, list(spaces.inputs)) == ("observation", ["x"])
    assert observe(spaces, {"x": 1, "action_mask": [0, 0]}, {}, None, is_last=True)["action_mask"].all()
    for raw, message in [
        ({"x": 1, "action_mask": [0, 0]}, "allows no action"),
        ({"x": 1}, "is missing"),
        ({"x": 1, "action_mask": [0, -np.inf]}, "must hold 1 for a legal action"),
        ({"x": 1.5, "action_mask": [0, 1]}, "int64 cannot hold"),
        ({"x": 4, "action_mask": [0, 1]}, "outside its space"),
        ({"action_mask": [0, 1]}, "no part 'x'"),
    ]:
        with pytest.raises(ValueError, match=message):
            observe(spaces, raw, {}, None)
    with pytest.raises(UsageError, match="nothing to observe"):
        describe("it", Dict(x=Text(3)), Discrete(2), frame_stack=1, masks=True, info={})


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (Box(-np.inf, np.inf, (2,)), "unbounded actions"),
        (Box(np.float32([0, 0]), np.float32([1, np.inf])), "unbounded actions"),
        (Box(0, np.finfo(np.float32).max, (1,)), "unbounded actions"),
        (Box(0, 10**6, (2,), np.int64), "a Box of floats"),
        (Dict(x=Text(2)), "unsupported action space"),
        (Dict(x=Discrete(2), y=Box(0, np.inf, (1,))), "unbounded actions"),
        (Dict(x=MultiDiscrete([400] * 400), y=Box(0, 1, (1,))), "400 discrete actions at once"),
    ],
)
def test_actions_that_no_policy_could_be_scaled_to_are_refused(actions, message):
    with pytest.raises(UsageError, match=message):
        describe("it", Box(0, 1, (1,)), actions, frame_stack=1, masks=True, info={})


def test_continuous_actions_reach_workers_and_repeats_within_their_bounds():
    envs = make("Aim-v0", count=2, workers=2, wrappers=[{"name": "ActionRepeat", "times": 4}])
    outcome = envs.step(np.float32([[0.1, -3], [0.7, -1]]))  # As float32, 0.1 and 0.7 are not the bounds.
    envs.close()
    assert (outcome.failures, list(endings_of(outcome))) == ({}, [0, 1])


def test_info_is_summed_over_the_steps_that_max_and_skip_leaves_out(monkeypatch):
    class Burning(gymnasium.Env):
        observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.float32([0]), {}

        def step(self, action):
            return np.float32([0]), 0.0, False, False, {"fuel": 2}

    monkeypatch.setitem(gymnasium.registry, "Fuel-v0", gymnasium.envs.registration.EnvSpec("Fuel-v0", Burning))
    wrappers = [{"name": "MaxAndSkipObservation", "skip": 4}]
    envs = make("Fuel-v0", wrappers=wrappers, info_sum=["fuel"], max_episode_steps=8)
    _, outcome = (envs.step(np.zeros(1, int)) for _ in range(2))
    assert outcome.episodes[0].extras["info_fuel"] == 16


def test_a_repeated_action_stays_legal_and_its_info_is_summed():
    envs = make("Gated-v0", wrappers=[{"name": "ActionRepeat", "times": 3}], info_sum=["parts/t"])
    outcomes = [envs.step(legal(envs)) for _ in range(30)]
    episodes = [episode for outcome in outcomes for episode in outcome.episodes]
    assert not any(outcome.failures for outcome in outcomes)
    assert {episode.extras["info_parts/t"] for episode in episodes} == {15}
    assert min(episode.length for episode in episodes) < 5


@pytest.mark.parametrize(("name", "message"), [("json.py", "rename the file"), ("absent.py", "no such file")])
def test_a_file_that_would_not_be_the_one_imported_is_refused(tmp_path, name, message):
    (tmp_path / "json.py").touch()
    with pytest.raises(UsageError, match=message):
        plan(Overrides.load(imports=[str(tmp_path / name)]), steps_here=True)


def test_a_raw_atari_screen_becomes_nearly_the_frame_that_training_saw():
    envs = make_envs(EnvSettings("ALE/Pong-v5"), AtariSettings(), seeds=[0], render=True)
    for _ in range(30):
        envs.step(np.zeros(1, int))
    stack = observe(envs.spaces, envs.render(), {}, None)
    assert not stack[:3].any()
    assert np.abs(stack[3] - envs.observations[0, 3].astype(int)).mean() < 1


def test_workers_give_what_one_process_gives():
    alone, parallel = make("Gated-v0", 3, frame_stack=2), make("Gated-v0", 3, frame_stack=2, workers=2)
    for _ in range(6):
        ours, theirs = (envs.step(legal(envs)) for envs in (alone, parallel))
        assert (ours.observations == theirs.observations).all()
        assert (ours.episodes, endings_of(ours).keys()) == (theirs.episodes, endings_of(theirs).keys())
    parallel.close()


def test_a_worker_that_hangs_or_dies_is_replaced_and_the_others_go_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    envs = make("Troubled-v0", 2, workers=2, step_timeout=3)
    workers = [psutil.Process(worker.process.pid) for worker in envs._pool._workers]
    for trouble, cause in (("hang with the lock", "hung for more than 3 s"), ("die", "died with status 139")):
        (tmp_path / "trouble").write_text(trouble)
        outcome = envs.step(np.zeros(2, int))
        assert outcome.steps == 1
        assert [cause in failure for failure in outcome.failures.values()] == [True]
        assert envs.step(np.zeros(2, int)).steps == 2
    envs.close()
    assert all(map(is_gone, workers))
