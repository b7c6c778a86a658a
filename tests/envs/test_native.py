"""From a natively vectorised simulator's steps to items and episodes."""

from contextlib import closing, contextmanager

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import tests.support.native_envs
from apex.adders.nstep import NStepAdder, transition_fields
from apex.config.sections import AtariSettings, EnvSettings
from apex.config.sources import Overrides
from apex.core.spaces import MASK
from apex.core.steps import PolicyOutput
from apex.envs.make import make_envs
from apex.envs.registry import find_spec, fingerprint, named
from apex.errors import UsageError
from apex.launch.planning import plan
from apex.replay.blocks import Layout
from tests.support.episodes import read_back
from tests.support.toy_envs import Aim, Gated

MODES = [mode.value for mode in AutoresetMode]
LIBRARIES = ["numpy", "torch", pytest.param("jax", marks=pytest.mark.full)]


@contextmanager
def opened(env, seeds=(0,), **settings):
    with named(env) as name, closing(make_envs(EnvSettings(name, **settings), AtariSettings(), seeds=[*seeds])) as envs:
        yield envs


def play(envs, steps, choose=None, n=2):
    """Returns the items' columns, the episodes, and the count of steps. Gamma is 0.5."""
    adder = NStepAdder(envs.spaces, n=n, gamma=0.5, block_items=4)
    zeros = np.zeros(len(envs.observations))
    batches, episodes, counted = [], [], 0
    for _ in range(steps):
        observations = envs.observations
        actions = choose(observations) if choose else zeros.astype(int)
        step = envs.step(actions)
        assert not step.failures
        batches += adder.add(observations, PolicyOutput(actions, zeros, zeros), step)
        episodes += step.episodes
        counted += step.steps
    return read_back(Layout(transition_fields(envs.spaces)), batches + adder.finish()), episodes, counted


def check_clocks(columns, counted, *, limit=np.inf):
    """Each item is a window of one episode. Returns the times that are stored of each episode."""
    assert len(columns["obs"]) == counted
    stored = {}
    for index, episode, t in columns["obs"].astype(int).tolist():
        stored.setdefault((index, episode), []).append(t)
    rows = zip(*(columns[name].tolist() for name in ("obs", "next_obs", "n_step_return", "discount")), strict=True)
    for (index, episode, t), following, value, discount in rows:
        end = min(t + 2, len(stored[index, episode]))
        assert value == sum(0.5 ** (k - t) * (k + 1) for k in range(int(t), int(end)))
        terminates = episode % 2 == 1 and end == 2 + index <= limit
        assert discount == (0 if terminates else 0.5 ** (end - t))
        assert following[:2] == [index, episode]
        assert following[2] == end or terminates
    assert all(times == list(range(len(times))) for times in stored.values())
    return stored


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("mode", MODES)
def test_every_item_is_a_true_step_in_each_mode_and_library(mode, library):
    with opened("Clocks-v0", kwargs={"mode": mode, "library": library}) as envs:
        columns, episodes, counted = play(envs, 60)
    stored = check_clocks(columns, counted)
    assert (columns["next_obs"][:, 2] > columns["obs"][:, 2]).all()
    for index in range(3):
        length = 2 + index
        count = 60 // (length + (mode == "NextStep"))
        assert [len(stored[index, episode]) for episode in range(1, count + 1)] == [length] * count
        scores = [(each.score, each.length) for each in episodes if each.env == index]
        assert scores == [(length * (length + 1) / 2, length)] * count


@pytest.mark.parametrize("frames", [1, 2])
def test_without_a_final_observation_a_truncated_step_is_left_out_and_a_terminal_one_is_kept(frames):
    with opened("Clocks-v0", kwargs={"mode": "SameStep", "final_key": ""}, frame_stack=frames) as envs:
        columns, episodes, counted = play(envs, 24)
    if frames > 1:
        assert (np.ptp(columns["next_obs"][:, :, 1], axis=1) == 0).all()
        columns |= {role: columns[role][:, -1] for role in ("obs", "next_obs")}
    stored = check_clocks(columns, counted)
    assert all(len(times) == 1 + index + episode % 2 for (index, episode), times in stored.items())
    assert {(each.env, each.score, each.length) for each in episodes} == {(0, 3, 2), (1, 6, 3), (2, 10, 4)}


def test_a_final_observation_is_also_found_under_its_earlier_name():
    with opened("Clocks-v0", kwargs={"mode": "SameStep", "final_key": "final_observation"}) as envs:
        assert play(envs, 24)[2] == 3 * 24


@pytest.mark.parametrize("mode", MODES)
def test_a_time_limit_of_apexs_holds_in_each_mode(mode):
    with opened("Clocks-v0", kwargs={"mode": mode, "num_envs": 6}, max_episode_steps=4) as envs:
        columns, episodes, counted = play(envs, 50)
    stored = check_clocks(columns, counted, limit=4)
    assert max(map(len, stored.values())) == 4
    for index in range(6):
        lengths = [each.length for each in episodes if each.env == index]
        assert len(lengths) >= 6 and set(lengths) == {min(4, 2 + index)}


class TidyGated(Gated):
    """Gymnasium's vector environments insist on the declared dtypes."""

    def _show(self):
        observation, info = super()._show()
        return observation | {"camera": observation["camera"].astype(np.uint8)}, info


class Helped(gymnasium.Wrapper):
    """Someone takes over the last step of each of Aim's episodes."""

    def step(self, action):
        if self.env._t < 3:
            return self.env.step(action)
        *results, info = self.env.step(np.array([0.5, -2]))
        return *results, info | {"intervene_action": np.array([0.5, -2]), "is_success": True}


class Parts(gymnasium.Env):
    """Shows the nested action that it was given."""

    observation_space = Box(-9, 9, (5,))
    action_space = Dict(a=Discrete(3, start=-1), b=Tuple((MultiDiscrete([2, 3], start=[4, 0]), MultiBinary(2))))

    def reset(self, *, seed=None, options=None):
        self._t = 0
        return np.zeros(5, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self._t += 1
        return np.float32([action["a"], *action["b"][0], *action["b"][1]]), 1.0, self._t == 3, False, {}


CASES = {
    "masks, parts and info": (
        TidyGated,
        {"frame_stack": 2, "info_last": ["won"], "info_sum": ["parts/t"]},
        lambda seen: seen[MASK].argmax(1),
    ),
    "bounds and interventions": (lambda: Helped(Aim()), {}, lambda seen: np.float32([[0.7, -3]] * len(seen))),
    "nested actions": (Parts, {}, lambda seen: np.array([[2, 1, 2, 0, 1]] * len(seen))),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CASES)
def test_gymnasiums_own_vector_env_gives_what_its_environments_give_one_by_one(case, mode):
    make, settings, choose = CASES[case]
    with opened(lambda: SyncVectorEnv([make] * 2, autoreset_mode=mode), seeds=[5], **settings) as envs:
        columns, episodes, counted = play(envs, 60, choose)
    parts = []
    for seed in (5, 6):
        with opened(make, seeds=[seed], **settings) as envs:
            parts.append(play(envs, counted // 2, choose))

    def items(columns):
        return [b"".join(value.tobytes() for value in row) for row in zip(*columns.values(), strict=True)]

    def scores(episodes):
        return sorted((each.score, each.length, sorted(each.extras.items())) for each in episodes)

    assert sorted(items(columns)) == sorted(item for part in parts for item in items(part[0]))
    assert scores(episodes) == scores([each for part in parts for each in part[1]])


def test_a_simulator_that_fails_loses_its_episodes_and_is_built_again():
    with opened("Clocks-v0", kwargs={"fails_at": 2}) as envs:
        steps = [envs.step(np.zeros(3, int)) for _ in range(3)]
    assert [step.steps for step in steps] == [3, 0, 3]
    assert steps[1].abandoned.all() and "the simulator crashed" in steps[1].failures[0]
    assert steps[2].observations[:, 2].tolist() == [1, 1, 1]


def sync(wrap=lambda env: env):
    return SyncVectorEnv([lambda: wrap(gymnasium.make("CartPole-v1"))])


def silent():
    simulator = tests.support.native_envs.Clocks()
    simulator.metadata = {}
    return simulator


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (silent, {}, "does not say when it resets"),
        (lambda: gymnasium.wrappers.vector.NormalizeReward(sync()), {}, "NormalizeReward carries statistics"),
        (lambda: sync(gymnasium.wrappers.NormalizeObservation), {}, "NormalizeObservation carries statistics"),
        ("Clocks-v0", {"env.wrappers": [{"name": "ActionRepeat", "times": 2}]}, "do not apply to a VectorEnv"),
        ("Clocks-v0", {"actor.envs": 8}, "is built with 3 environments"),
        ("Clocks-v0", {"actor.overlap": True}, "cannot divide them"),
        ("Acrobot-v1", {"env.native": True}, "has no vector_entry_point"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_starts(env, settings, words):
    with named(env) as name, pytest.raises(UsageError, match=words):
        plan(Overrides.load(flags={"env.id": name} | settings))


def needs_a_size(num_envs):
    return tests.support.native_envs.Clocks(num_envs)


@pytest.mark.parametrize(
    ("env", "settings", "count"),
    [
        ("Clocks-v0", {}, 3),
        ("Clocks-v0", {"env.kwargs.num_envs": 5000}, 5000),
        ("SizedClocks-v0", {"actor.envs": 700}, 700),
        ("SizedClocks-v0", {"env.kwargs.num_envs": 7}, 7),
        ("CartPole-v1", {"env.native": True}, 16),
        (needs_a_size, {"actor.envs": 9}, 9),
    ],
)
def test_an_actor_has_the_simulators_environments_and_the_slack_has_room_for_a_step(env, settings, count):
    with named(env) as name:
        planned = plan(Overrides.load(flags={"env.id": name} | settings)).settings
        with closing(make_envs(planned.env, planned.atari, seeds=list(range(planned.actor.envs)))) as envs:
            assert (planned.env.native, planned.actor.envs, len(envs.observations)) == (True, count, count)
    assert planned.rate_limiter().error_buffer >= count


def test_an_instance_is_copied_and_keeps_its_fingerprint_when_it_is_played():
    simulator = gymnasium.make_vec("CartPole-v1", 4)
    with opened(simulator) as envs, named(simulator) as name:
        play(envs, 3)
        before = fingerprint(find_spec(name).entry_point)
    assert simulator.state is None and not simulator.closed
    simulator.reset()
    with named(simulator) as name, named(gymnasium.make_vec("Acrobot-v1", 4)) as other:
        assert before == fingerprint(find_spec(name).entry_point) != fingerprint(find_spec(other).entry_point)


@pytest.mark.full
@pytest.mark.parametrize("way", ["id", "function", "instance", "wrapped"])
def test_envpool_gives_true_steps_and_obeys_the_seed(way):
    import envpool

    def make():
        return envpool.make_gymnasium("CartPole-v1", num_envs=8, max_episode_steps=9)

    ways = {"id": "envpool/CartPole-v1", "function": make, "instance": make()}
    env = ways.get(way, lambda: gymnasium.wrappers.vector.ClipReward(make(), 0, 1))
    played = []
    for seed in (1, 1, 100):
        with opened(env, seeds=range(seed, seed + 8), max_episode_steps=9) as envs:
            played.append(play(envs, 50, n=1))
    columns, episodes, counted = played[0]
    assert len(columns["obs"]) == counted and set(columns["n_step_return"]) == {1}
    position, speed = columns["obs"].T[:2]
    np.testing.assert_allclose(columns["next_obs"][:, 0], position + 0.02 * speed, atol=1e-6)
    assert set(columns["discount"]) == {0, 0.5} and max(each.length for each in episodes) == 9
    assert np.array_equal(columns["obs"], played[1][0]["obs"])
    assert not np.array_equal(columns["obs"][0], played[2][0]["obs"][0])


@pytest.mark.full
def test_an_unknown_or_asynchronous_pool_is_refused():
    import envpool

    with pytest.raises(UsageError, match="envpool/CartPole-v1"):
        find_spec("envpool/Cartpole-v1")
    asynchronous = lambda: envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2)  # noqa: E731
    with pytest.raises(UsageError, match="leave batch_size out"), opened(asynchronous):
        pass
