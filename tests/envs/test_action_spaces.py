import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import apex
from apex.config.sections import EnvSettings
from apex.core.spaces import EnvironmentSpec
from apex.demos.loading import import_into
from apex.demos.recording import Recorder
from apex.envs.batches import env_actions
from apex.envs.convert import INTERVENTION, executed_action, observe
from apex.envs.gym_spaces import describe, describe_actions
from apex.envs.vector import check_no_late_mask
from apex.envs.wrappers import DiscretizeBoxes
from apex.errors import UsageError
from apex.replay.npz import export_replay
from tests.support.runs import create_run
from tests.support.toy_envs import Console, Lathe

MIXED = Tuple((Discrete(3, start=-1), Box(2, 3, (2,)), Dict(a=MultiBinary(2), b=Box(-1, 0, (), float))))
SPACES = [
    MultiDiscrete([[2, 3], [4, 5]], start=[[-1, 0], [7, 2]]),
    MultiDiscrete([10] * 40),
    MultiBinary((2, 2)),
    Box(-2, 3, (2,), np.int16),
    Console.action_space,
    Dict({"a/b": Box(0, 1, (2, 1)), "c": Tuple((Box(-5, -3, (), np.float64),))}),
    MIXED,
]


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_every_action_reaches_the_environment_as_a_member_of_its_space_and_comes_back(space):
    spaces = EnvironmentSpec.from_dict(describe_actions("it", space).to_dict())
    for action in spaces.random_actions(np.zeros(50), np.random.default_rng(0)):
        own = spaces.for_env(action)
        assert space.contains(own)
        np.testing.assert_array_equal(spaces.from_env(own, None), action)


@pytest.mark.parametrize("mask", [[1, 0, 0, 1, 1], (np.int8([1, 0]), np.int8([0, 1, 1]))], ids=["flat", "nested"])
def test_a_mask_is_obeyed_in_each_branch(mask):
    actions, info = MultiDiscrete([2, 3]), {"action_mask": mask}
    spaces = describe("it", Box(0, 1, (1,)), actions, frame_stack=1, masks=True, info=info)
    observations = np.array([observe(spaces, [0], info, None)] * 100)
    assert {*map(tuple, spaces.random_actions(observations, np.random.default_rng(0)))} == {(0, 1), (0, 2)}
    with pytest.raises(ValueError, match="forbids"):
        spaces.from_env([1, 1], observations[0])
    with pytest.raises(ValueError, match="allows no action in branch 1"):
        observe(spaces, [0], {"action_mask": [1, 1, 0, 0, 0]}, None)


def test_random_mixed_actions_take_each_choice_equally_often():
    spaces = describe_actions("it", MIXED)
    assert spaces.mixed_choices == (3, 0, 0, 2, 2, 0)
    actions = spaces.random_actions(np.zeros(3000), np.random.default_rng(0))
    values, counts = np.unique(actions[:, 0], return_counts=True)
    assert values.tolist() == [0, 1, 2] and (abs(counts - 1000) < 100).all()
    assert gymnasium.vector.utils.batch_space(MIXED, 3000).contains(env_actions(spaces, actions, np.asarray))


def test_of_an_intervention_the_floats_are_clipped_and_the_choices_must_exist():
    def executed(choice):
        action = choice, [0, 2.5], {"a": [1, 0], "b": 7}
        return executed_action(describe_actions("it", MIXED), {INTERVENTION: action}, None)

    assert executed(1).tolist() == [2, 2, 2.5, 1, 0, 0]
    for choice in (2, -2, 0.5):
        with pytest.raises(ValueError, match="which the environment does not have"):
            executed(choice)


def test_a_mask_on_a_mixed_action_is_refused_and_never_ignored():
    vector, mask = Box(0, 1, (1,)), {"action_mask": [1, 0, 1]}
    for observations, info in ((vector, mask), (Dict(x=vector, action_mask=MultiBinary(3)), {})):
        with pytest.raises(UsageError, match="cannot obey"):
            describe("it", observations, MIXED, frame_stack=1, masks=True, info=info)
    spaces = describe("it", vector, MIXED, frame_stack=1, masks=False, info=mask)
    with pytest.raises(ValueError, match="cannot obey"):
        check_no_late_mask(spaces, EnvSettings("it"), mask)


class MaskedLathe(Lathe):
    def action_masks(self):
        return [1, 0, 1]


def test_so_is_one_that_a_method_gives_but_such_play_can_be_recorded(tmp_path):
    with pytest.raises(UsageError, match="cannot obey"):
        apex.train(MaskedLathe, steps=10, serial=True, out=tmp_path / "run")
    with Recorder(MaskedLathe(), tmp_path / "steps.npz") as env:
        env.reset(seed=0)
        with pytest.raises(UsageError, match="does not have"):
            env.step({"depth": np.float32([11]), "tool": 8})
        env.step({"depth": np.float32([11]), "tool": 7})
    assert np.load(tmp_path / "steps.npz")["action/tool"].tolist() == [7]


def test_only_sac_takes_a_mixed_action(store, name):
    with pytest.raises(UsageError, match=r"both discrete and continuous actions, which the dpg agent .* for sac, or"):
        create_run(store, name, "env.id=Lathe-v0", "agent.kind=dpg")


def test_items_with_a_choice_that_is_not_whole_are_not_imported(store, name, tmp_path):
    run = create_run(store, name, "env.id=Lathe-v0")
    items = {"obs": [0], "next_obs": [1], "n_step_return": np.float32([1]), "discount": np.float32([0])}
    np.savez(tmp_path / "whole.npz", **items, action=np.float32([[12.5, 1]]))
    np.savez(tmp_path / "half.npz", **items, action=np.float32([[12.5, 1.5]]))
    assert import_into(run, str(tmp_path / "whole.npz")) == 1
    with pytest.raises(UsageError, match="whole number"):
        import_into(run, str(tmp_path / "half.npz"))


def test_discretizing_makes_a_mixed_space_discrete_and_reaches_the_bounds():
    env = gymnasium.Env()
    env.action_space = Dict(gear=Discrete(2), wheel=Box(np.float32([-1, 2]), np.float32([1, 4])))
    spaces = describe_actions("it", (wrapped := DiscretizeBoxes(env, bins=5)).action_space)
    assert spaces.choices == (2, 5, 5)
    action = wrapped.action(spaces.for_env(np.array([1, 1, 4])))
    assert env.action_space.contains(action) and action["wheel"].tolist() == [-0.5, 4]


def test_steps_with_actions_in_parts_are_imported(store, name, tmp_path):
    run = create_run(store, name, "env.id=Console-v0", "env.action_masks=false")
    parts = {"gear": [3], "rest/0": [[-1, 7]], "rest/1": [[1]]}
    steps = {f"{role}/{path}": part for role in ("obs", "next_obs", "action") for path, part in parts.items()}
    np.savez(tmp_path / "steps.npz", **steps, reward=[4], terminated=[True], truncated=[False])
    assert import_into(run, str(tmp_path / "steps.npz")) == 1
    export_replay(run.storage, tmp_path / "items.npz")
    assert np.load(tmp_path / "items.npz")["action"].tolist() == [[2, 0, 2, 1]]
    assert import_into(run, str(tmp_path / "items.npz")) == 1
