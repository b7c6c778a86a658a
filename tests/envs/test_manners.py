"""What environments in the wild give, take and do."""

import copy
import json
import multiprocessing
import pickle
import signal
import time

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence, Text

from apex.config.sections import AtariSettings, EnvSettings
from apex.core.spaces import EnvironmentSpec
from apex.envs import isolation
from apex.envs.convert import observe
from apex.envs.failing import FailureCount
from apex.envs.gym_spaces import describe
from apex.envs.isolation import isolate_global_state
from apex.envs.lookalikes import DiscreteAction, ListOrTuple
from apex.envs.make import make_envs
from apex.errors import ApexError, UsageError


class Plain(gymnasium.Env):
    observation_space, action_space = Box(0, np.inf, (2,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.seed = seed
        return np.zeros(2), {}

    def step(self, action):
        return np.zeros(2), 1.0, False, False, {}


@pytest.fixture
def make(monkeypatch):
    """Environments that are `Plain` but for these methods."""

    def make(methods, *, seeds=(0,), stored=None, **settings):
        spec = gymnasium.envs.registration.EnvSpec("Own-v0", type("Own", (Plain,), methods), max_episode_steps=200)
        monkeypatch.setitem(gymnasium.registry, "Own-v0", spec)
        return make_envs(EnvSettings("Own-v0", **settings), AtariSettings(), seeds=list(seeds), stored=stored)

    return make


def test_an_action_is_an_int_and_a_numpy_scalar():
    action = copy.copy(DiscreteAction(2))
    assert (action.item(), action.shape, isinstance(action, int), json.dumps(action)) == (2, (), True, "2")
    assert type(pickle.loads(pickle.dumps(action))) is int


def test_an_array_of_the_settings_is_a_list_and_a_tuple():
    size, head = copy.deepcopy(ListOrTuple([8, 8])), (2,)
    assert (head + size, size + head, list(head) + size, size + list(head)) == (
        (2, 8, 8),
        (8, 8, 2),
        [2, 8, 8],
        [8, 8, 2],
    )
    assert isinstance(size, list) and isinstance(size, tuple) and size == (8, 8) and size == [8, 8]
    assert {(8, 8): "found"}[size] == "found" and json.dumps(size) == "[8, 8]" and np.zeros(size).shape == (8, 8)
    size.append(1)
    assert pickle.loads(pickle.dumps(size)) == [8, 8, 1]


def test_a_mask_from_a_method_is_obeyed_unless_the_stored_run_has_none(make):
    methods, repeat = {"action_masks": lambda self: [True, False, True]}, [{"name": "ActionRepeat", "times": 2}]
    envs = make(methods, wrappers=repeat)
    assert envs.step(np.array([0])).observations["action_mask"].tolist() == [[True, False, True]]
    assert not make(methods, stored=EnvironmentSpec((2,), "float32", 3)).spaces.mask
    assert not make(methods, action_masks=False).spaces.mask


def test_a_reward_of_shape_one_is_summed_over_repeats(make):
    step = {"step": lambda self, action: (np.zeros(2), np.array([1.5]), False, False, {})}
    assert make(step, wrappers=[{"name": "ActionRepeat", "times": 2}]).step(np.array([0])).rewards == [3]


def test_an_infinite_reading_names_the_wrapper_that_caps_it(make):
    step = {"step": lambda self, action: (np.array([np.inf, 1]), 0, False, False, {})}
    assert "ClipObservation" in make(step).step(np.array([0])).failures[0]
    capped = make(step, wrappers=[{"name": "ClipObservation", "high": 10}])
    assert capped.step(np.array([0])).observations.tolist() == [[10, 1]]


@pytest.mark.parametrize(
    "methods",
    [
        {"step": lambda self, action: (np.zeros(2), 0, False, {})},
        {"reset": lambda self: np.zeros(2)},
        {"reset": lambda self, **options: np.zeros(2)},
    ],
)
def test_the_old_gym_api_is_refused_at_once(make, methods):
    with pytest.raises(UsageError, match=r"old Gym API.*terminated, truncated"):
        make(methods).step(np.array([0]))


@pytest.mark.parametrize(("limit", "seen"), [(None, 12345), (10, 5), (0, None)])
def test_seeds_stay_within_their_limit(make, limit, seen):
    assert make({}, seeds=[12345], seed_limit=limit)._envs[0].env.unwrapped.seed == seen


@pytest.mark.parametrize(("good_steps", "failures"), [(1, 5), (150, 50)])
def test_an_environment_that_never_finishes_an_episode_is_given_up(good_steps, failures):
    count = FailureCount("It")
    for _ in range(100):  # With an episode now and then, it may fail for ever.
        count.note_failure("a crash")
        count.note_episode()
    with pytest.raises(ApexError, match=f"It failed {failures} times in a row: a crash"):
        for _ in range(failures):
            count.steps += good_steps
            count.note_failure("a crash")


def test_text_and_empty_parts_are_left_out_and_any_string_is_a_key():
    values = {"a/b": 1, "a%2Fb": 2, "": 3, "a": {"b": 4, "/": 5}, "\0": 6}

    def space_of(tree):
        return Dict({key: space_of(inner) for key, inner in tree.items()}) if isinstance(tree, dict) else Box(0, 9, ())

    space = Dict(**space_of(values), mission=Text(9), touch=Box(0, 1, (0,)))
    spaces = describe("it", space, Discrete(2), frame_stack=1, masks=True, info={})
    assert sorted(spaces.left_out) == ["mission", "touch"]
    loaded = EnvironmentSpec.from_dict(spaces.to_dict())
    assert sorted(observe(loaded, values | {"mission": "go"}, {}, None).tolist()) == [1, 2, 3, 4, 5, 6]
    assert observe(loaded, values, {}, None)["a%2Fb"] == 2
    with pytest.raises(UsageError, match="FilterObservation can leave 'seen' out"):
        describe("it", Dict(seen=Sequence(Discrete(2))), Discrete(2), frame_stack=1, masks=True, info={})


def test_a_simulator_that_seeds_torch_does_not_repeat_our_noise(make):
    envs = make({"step": lambda self, action: (torch.manual_seed(0) and np.zeros(2), 0, False, False, {})})
    assert len({envs.step(np.array([0])) and torch.rand(()).item() for _ in range(3)}) == 3


def test_a_command_builds_an_environment_once_and_closes_it_last_and_briefly(make, monkeypatch, caplog):
    monkeypatch.setattr(isolation, "SECONDS_TO_CLOSE", 0.1)
    calls = []
    methods = {
        "__init__": lambda self: calls.append("built"),
        "close": lambda self: (calls.append("closed"), time.sleep(600)),
    }
    with isolate_global_state():
        for _ in range(2):
            make(methods).close()
        assert calls == ["built"]
    assert calls == ["built", "closed"] and "close() did not return" in caplog.text


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_that_a_simulator_forks_can_be_terminated():
    previous, context = signal.signal(signal.SIGTERM, lambda *_: None), multiprocessing.get_context("fork")
    try:
        with isolate_global_state():
            has_started = context.Event()
            (child := context.Process(target=lambda: (has_started.set(), time.sleep(30)))).start()
            has_started.wait()
            child.terminate()
            child.join()
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert child.exitcode == -signal.SIGTERM
