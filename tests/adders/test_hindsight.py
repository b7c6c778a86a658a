"""From a goal environment's steps to relabelled items."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import ClipReward, TransformObservation, TransformReward

from apex.adders.adder import field_name, initial_priorities, pool_name
from apex.adders.nstep import HindsightAdder
from apex.config.sections import AtariSettings, EnvSettings
from apex.config.sources import Overrides
from apex.core.steps import PolicyOutput
from apex.envs import goals
from apex.envs.goals import Hindsight
from apex.envs.make import make_envs
from apex.envs.wrappers import ActionRepeat
from apex.launch.planning import plan

PLACE = Box(0, np.inf, (1,))


class Road(gymnasium.Env):
    """It moves on by 1 at each step, from 100 times the episode. It reuses its `info`, whose toll is the place.

    Its reward is 1 at the goal, less a tenth for each step that it is short of it, less a 1000th of the toll.
    """

    observation_space = Dict(observation=PLACE, achieved_goal=PLACE, desired_goal=PLACE)
    action_space = Discrete(2)

    def __init__(self, goal=50, crash=None):
        self._goal, self._crash, self._start, self._info = goal, crash, 0, {}

    def reset(self, *, seed=None, options=None):
        self._at = self._start = self._start + 100
        return self._seen(), {}

    def step(self, action):
        self._at += 1
        self._info["toll"], seen = self._at, self._seen()
        given = seen["achieved_goal"], seen["desired_goal"], self._info
        has_crashed = self._at - self._start == self._crash
        is_over = has_crashed or self._at - self._start == self._goal
        return seen, self.compute_reward(*given) - 5 * has_crashed, is_over, False, self._info

    def compute_reward(self, achieved, desired, info):
        return pay(achieved[0], desired[0], info["toll"])

    def compute_terminated(self, achieved, desired, info):
        return achieved[0] == desired[0]

    def _seen(self):
        at = np.float32([self._at])
        return {"observation": at, "achieved_goal": at, "desired_goal": np.float32([self._start + self._goal])}


def pay(at, goal, toll):
    return float(at == goal) - max(0, float(goal - at)) / 10 - toll / 1000


gymnasium.register("Road-v0", Road)


def play(steps, *, env_id="Road-v0", limit=None, workers=0, block_items=3, **kwargs):
    """Rows of (place, goal, next place, next goal, return, discount), with n = 3 and gamma = 0.5."""
    settings = EnvSettings(id=env_id, kwargs=kwargs, max_episode_steps=limit, workers=workers)
    with closing(make_envs(settings, AtariSettings(), seeds=[0], hindsight=Hindsight(goals=8, n=3))) as envs:
        options = {"n": 3, "gamma": 0.5, "block_items": block_items}
        adder, blocks, held = HindsightAdder(envs.spaces, **options), [], 0
        decision = PolicyOutput(np.zeros(1, int), np.zeros(1), np.zeros(1))
        for step in range(1, steps + 1):
            blocks += adder.add(envs.observations, decision, envs.step(decision.actions))
            held = max(held, step - sum(len(block) for block in blocks) // 9)
    parts = [envs.spaces.inputs[name] for name in ("observation", "desired_goal")]

    def rows(block):
        roles = [(role, part) for role in ("obs", "next_obs") for part in parts]
        seen = [block.pools[pool_name(part)][block.columns[field_name(role, part)]].ravel() for role, part in roles]
        assert len(block.pools[pool_name(parts[0])]) <= block_items + 3
        priorities = initial_priorities([block], lambda seen, _: np.zeros(len(seen)))
        np.testing.assert_allclose(priorities, np.abs(block.columns["n_step_return"]))
        return np.column_stack([*seen, block.columns["n_step_return"], block.columns["discount"]])

    return np.concatenate(list(map(rows, blocks))), held


def check(rows, *, length, crash=False):
    for at, goal, after, next_goal, value, discount in rows:
        last = at // 100 * 100 + length
        end = min(at + 3, goal, last)
        has_crashed = crash and end == last
        rewards = [pay(place, goal, place) - 5 * (has_crashed and place == last) for place in np.arange(at, end) + 1]
        assert (after, next_goal) == (end, goal)
        assert value == pytest.approx(np.dot(rewards, 0.5 ** np.arange(len(rewards))))
        assert discount == (0 if end == goal or has_crashed else 0.5 ** (end - at))


@pytest.mark.parametrize("workers", [0, 1])
def test_goals_come_from_later_in_the_episode_and_returns_follow_them(workers):
    rows, _ = play(21, limit=7, workers=workers)
    check(rows, length=7)
    at, goal = rows[:, :2].T
    is_played = goal % 100 == 50
    assert (len(rows), is_played.sum()) == (21 * 9, 21)
    assert ((at < goal) & (goal <= at // 100 * 100 + 7))[~is_played].all()
    assert set(goal[~is_played & (at % 100 == 4)] % 100) == {5, 6, 7}


def test_an_episode_that_reaches_its_goal_is_relabelled_too():
    check(play(10, goal=5)[0], length=5)


def test_a_crash_ends_the_episode_and_costs_under_any_goal():
    check(play(10, crash=5)[0], length=5, crash=True)


def test_an_end_at_the_old_goal_is_no_end_for_another(monkeypatch):
    monkeypatch.setattr(
        Road, "compute_terminated", lambda self, achieved, desired, info: achieved[0] % 100 == 5 == desired[0] % 100
    )
    rows, _ = play(20, goal=5)
    ends = rows[rows[:, 2] % 100 == 5]
    assert set(ends[:, 1] % 100) > {5}
    assert ((ends[:, 5] == 0) == (ends[:, 1] % 100 == 5)).all()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([], (True, 500_000, 5000)),
        (["replay.capacity=5000"], (True, 5000, 2500)),
        (["replay.capacity=200", "replay.min_size=50"], (False, 200, 50)),
    ],
)
def test_hindsight_is_the_default_where_it_fits(given, expected):
    replay = plan(Overrides.load(assignments=["env.id=Road-v0", *given])).settings.replay
    assert (replay.hindsight, replay.capacity, replay.min_size) == expected


def test_an_endless_episode_holds_few_steps(monkeypatch):
    monkeypatch.setattr(goals, "_LONGEST", 10)
    rows, held = play(90, goal=99)
    check(rows, length=99)
    assert held <= 13
    assert sorted(rows[rows[:, 1] == 199, 0]) == list(range(100, 100 + len(rows) // 9))


class Sparse(Road):
    """It pays 0 at the goal, which ends the episode, and -1 elsewhere. It has no compute_terminated of use."""

    def compute_reward(self, achieved, desired, info):
        return float(achieved[0] == desired[0]) - 1

    def compute_terminated(self, achieved, desired, info):
        raise NotImplementedError


class Bonus(gymnasium.Wrapper):
    """From its step number `start` on, it adds `at_goal` or `elsewhere` to the reward."""

    def __init__(self, env, at_goal=0, elsewhere=0, start=0):
        super().__init__(env)
        self._bonuses, self._wait = (elsewhere, at_goal), start

    def step(self, action):
        seen, reward, *rest = self.env.step(action)
        self._wait -= 1
        return seen, reward + (self._wait < 0) * self._bonuses[reward == 0], *rest


class Shaped(Sparse):
    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, reward + seen["achieved_goal"][0] - seen["desired_goal"][0], *rest


def rescaled(env, factor):
    return TransformObservation(env, lambda seen: {key: factor * part for key, part in seen.items()}, None)


@pytest.fixture
def play_own(monkeypatch):
    def play_own(make, steps, limit=7):
        monkeypatch.setitem(gymnasium.registry, "Own-v0", EnvSpec("Own-v0", make))
        return play(steps, env_id="Own-v0", limit=limit)[0]

    return play_own


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: TransformReward(Sparse(), lambda reward: 0.1 * reward), "changed a reward from -1 to -0.1"),
        (lambda: ClipReward(Sparse(), -0.5, 0.5), "changed a reward from -1 to -0.5"),
        (lambda: rescaled(Sparse(), 2), "changes the achieved_goal"),
        (lambda: ActionRepeat(Sparse(), 2), "takes 2 steps"),
        (Shaped, "a step paid -50, and compute_reward gives -1"),
    ],
)
def test_steps_stay_as_played_where_compute_reward_does_not_tell_the_pay(make, cause, play_own, caplog):
    played, counts = np.unique(play_own(make, 14), axis=0, return_counts=True)
    assert len(played) == 14 and set(counts) == {9}
    assert caplog.text.count("hindsight is off") == 1 and cause in caplog.text


@pytest.mark.parametrize("goal", [50, 5], ids=["never reached", "reached"])
def test_a_bonus_that_only_the_goal_shows_is_never_left_out(goal, play_own):
    rows = play_own(lambda: Bonus(Sparse(goal), at_goal=10), 35)
    at_goal = rows[rows[:, 0] + 1 == rows[:, 1]]
    assert len(rows) == 35 * 9 and (at_goal[:, 4] == 10).all()


def test_a_wrapper_that_pays_the_same_at_the_goal_is_relabelled_under(play_own):
    rows = play_own(lambda: Bonus(Sparse(goal=5)), 10)
    at_goal = rows[rows[:, 0] + 1 == rows[:, 1]]
    assert len(set(at_goal[:, 1])) > 2 and (at_goal[:, 4] == 0).all()


def test_a_wrapper_with_its_own_compute_reward_is_relabelled_under_at_once(play_own):
    class Doubled(gymnasium.RewardWrapper):
        def reward(self, reward):
            return 2 * reward + 3

        def compute_reward(self, *given):
            return self.reward(self.env.compute_reward(*given))

    rows = play_own(lambda: Doubled(Sparse()), 7, limit=7)
    assert set(rows[(rows[:, 0] == 106) & (rows[:, 1] == 107), 4]) == {3}


def test_relabelling_stops_when_the_pay_changes_late(play_own):
    rows = play_own(lambda: Bonus(Sparse(goal=5), elsewhere=-1, start=12), 20)
    episodes, is_relabelled = rows[:, 0] // 100, rows[:, 1] % 100 != 5
    assert set(episodes[is_relabelled]) == {1, 2} and set(episodes) == {1, 2, 3, 4}


def test_an_end_at_the_goal_is_learnt_from_play(play_own):
    rows = play_own(lambda: Sparse(goal=5), 10)
    assert (rows[:, 2] <= rows[:, 1]).all() and len(set(rows[:, 1])) > 2
    assert ((rows[:, 5] == 0) == (rows[:, 2] == rows[:, 1])).all()


def test_a_compute_terminated_that_play_contradicts_stops_relabelling(monkeypatch, caplog):
    monkeypatch.setattr(Road, "compute_terminated", lambda *_: True)
    assert set(play(7, limit=7)[0][:, 1]) == {150}
    assert "the episode went on" in caplog.text


def test_a_dense_reward_tells_how_near_a_goal_ends_the_episode(play_own):
    class Dense(Sparse):
        """It ends within 1 of the goal."""

        def step(self, action):
            seen, reward, _, truncated, info = super().step(action)
            return seen, reward, reward >= -1, truncated, info | {"is_success": reward >= -1}

        def compute_reward(self, achieved, desired, info):
            return -abs(float(achieved[0] - desired[0]))

    rows = play_own(lambda: Dense(goal=7), 12)
    assert len(set(rows[:, 1])) > 4
    assert ((rows[:, 5] == 0) == (rows[:, 1] - rows[:, 2] <= 1)).all()


@pytest.mark.parametrize(("wrappers", "has_goals"), [([], True), ([{"name": "ActionRepeat", "times": 2}], False)])
def test_a_probe_finds_no_goals_where_its_first_steps_refute_compute_reward(wrappers, has_goals):
    settings = EnvSettings(id="Road-v0", wrappers=wrappers, max_episode_steps=3)
    with closing(make_envs(settings, AtariSettings(), seeds=[0], hindsight=Hindsight.probe())) as envs:
        assert envs.spaces.has_goals == has_goals
