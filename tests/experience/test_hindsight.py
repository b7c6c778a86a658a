"""From a goal environment's steps to relabelled items."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from apex.config.request import Request
from apex.config.resolving import resolve
from apex.envs import goals
from apex.envs.goals import Hindsight
from apex.envs.registry import make_envs
from apex.envs.settings import AtariSettings, EnvSettings
from apex.experience.frames import field_name, pool_name
from apex.experience.hindsight import HindsightAdder
from apex.experience.steps import Decision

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


def play(steps, *, limit=None, workers=0, block_items=3, **kwargs):
    """Rows of (place, goal, next place, next goal, return, discount), with n = 3 and gamma = 0.5."""
    settings = EnvSettings(id="Road-v0", kwargs=kwargs, max_episode_steps=limit, workers=workers)
    with closing(make_envs(settings, AtariSettings(), seeds=[0], hindsight=Hindsight(goals=8, n=3))) as envs:
        options = {"n": 3, "gamma": 0.5, "block_items": block_items, "evaluate": lambda seen: np.zeros(len(seen))}
        adder, blocks, held = HindsightAdder(envs.spaces, **options), [], 0
        decision = Decision(np.zeros(1, int), dict.fromkeys(("action_values", "state_values"), np.zeros(1)))
        for step in range(1, steps + 1):
            blocks += adder.add(envs.observations, decision, envs.step(decision.actions))
            held = max(held, step - sum(len(block.priorities) for block in blocks) // 9)
    parts = [envs.spaces.inputs[name] for name in ("observation", "desired_goal")]

    def rows(block):
        roles = [(role, part) for role in ("obs", "next_obs") for part in parts]
        seen = [block.pools[pool_name(part)][block.columns[field_name(role, part)]].ravel() for role, part in roles]
        assert len(block.pools[pool_name(parts[0])]) <= block_items + 3
        np.testing.assert_allclose(block.priorities, np.abs(block.columns["n_step_return"]))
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
        (['env.wrappers=[{name="ActionRepeat", times=2}]'], (False, 100_000, 1000)),
    ],
)
def test_hindsight_is_the_default_where_it_fits(given, expected):
    replay = resolve(Request.load(assignments=["env.id=Road-v0", *given])).settings.replay
    assert (replay.hindsight, replay.capacity, replay.min_size) == expected


def test_an_endless_episode_holds_few_steps(monkeypatch):
    monkeypatch.setattr(goals, "_LONGEST", 10)
    rows, held = play(90, goal=99)
    check(rows, length=99)
    assert held <= 13
    assert sorted(rows[rows[:, 1] == 199, 0]) == list(range(100, 100 + len(rows) // 9))
