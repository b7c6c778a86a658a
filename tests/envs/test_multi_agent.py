import json
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import turn_based_aec_to_parallel

from apex import train
from apex.actor.loop import Limiter
from apex.adders.nstep import NStepAdder, transition_fields
from apex.config.sections import AtariSettings, EnvSettings
from apex.core.steps import PolicyOutput
from apex.envs.make import make_envs
from apex.errors import UsageError
from apex.replay.blocks import Layout
from tests.support.episodes import read_back
from tests.support.processes import QUICK, read_csv


class Relay(ParallelEnv):
    """An agent sees (its number, t) and is paid t. `a` dies at 2 and is back at 3, `b` is cut at 5, `c` joins at 1."""

    possible_agents = ("a", "b", "c")

    def __init__(self, odd=False):
        self._odd = odd

    def observation_space(self, agent):
        return Box(0, 9, (2,))

    def action_space(self, agent):
        return Discrete(2 + (self._odd and agent == "c"))

    def reset(self, seed=None, options=None):
        self._t, self.agents = 0, ["a", "b"]
        return self._seen(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self._t = t = self._t + 1
        dead = {agent: (agent, t) in (("a", 2), ("a", 5), ("c", 5)) for agent in actions}
        cut = {agent: (agent, t) == ("b", 5) for agent in actions}
        joining = {1: ["c"], 3: ["a"]}.get(t, [])
        self.agents = [agent for agent in actions if not (dead[agent] or cut[agent])] + joining
        return self._seen([*actions, *joining]), dict.fromkeys(actions, t), dead, cut, {}

    def _seen(self, agents):
        return {agent: np.float32(["abc".index(agent), self._t]) for agent in agents}


gymnasium.register("Relay-v0", Relay)


@pytest.mark.parametrize("workers", [0, 2])
def test_agents_come_and_go(workers):
    settings = EnvSettings(id="Relay-v0", workers=workers)
    with closing(make_envs(settings, AtariSettings(), seeds=[0, 1])) as envs:
        adder = NStepAdder(envs.spaces, n=2, gamma=0.5, block_items=64)
        blocks, episodes, steps, zeros = [], [], 0, np.zeros(6)
        for _ in range(5):
            before, decision = (
                envs.observations,
                PolicyOutput(np.zeros(6, int), zeros, zeros),
            )
            outcome = envs.step(decision.actions)
            blocks += adder.add(before, decision, outcome)
            episodes, steps = episodes + outcome.episodes, steps + outcome.steps
        blocks += adder.finish()
    columns = read_back(Layout(transition_fields(envs.spaces)), blocks)
    rows = zip(*(columns[name].tolist() for name in ("obs", "next_obs", "n_step_return", "discount")), strict=True)
    items = sorted((*first, last[1], value, discount) for first, last, value, discount in rows)
    a = [(0, 0, 2, 2, 0), (0, 1, 2, 2, 0), (0, 3, 5, 6.5, 0), (0, 4, 5, 5, 0)]
    b = [(1, 0, 2, 2, 0.25), (1, 1, 3, 3.5, 0.25), (1, 2, 4, 5, 0.25), (1, 3, 5, 6.5, 0.25), (1, 4, 5, 5, 0.5)]
    c = [(2, 1, 3, 3.5, 0.25), (2, 2, 4, 5, 0.25), (2, 3, 5, 6.5, 0), (2, 4, 5, 5, 0)]
    assert items == sorted(2 * (a + b + c))
    assert steps == len(items)
    assert [(episode.score, episode.length) for episode in episodes] == 2 * [(pytest.approx((12 + 15 + 14) / 3), 5)]


def test_a_real_time_actor_takes_only_the_worlds_end_for_an_episodes():
    with closing(make_envs(EnvSettings(id="Relay-v0"), AtariSettings(), seeds=[0])) as envs:
        parts = dict.fromkeys(("progress", "weights", "trials", "waiting"))
        limiter, between = Limiter(None, envs=envs, between_episodes=True, **parts), []
        for _ in range(5):
            limiter.observe(envs.step(np.zeros(3, int)))
            between.append(limiter.wants_flush)
    assert between == [False] * 4 + [True]


def test_agents_with_different_spaces_are_refused():
    with pytest.raises(UsageError, match=r"that of 'c' is Discrete\(3\)"):
        make_envs(EnvSettings(id="Relay-v0", kwargs={"odd": True}), AtariSettings(), seeds=[0])


class Turns(AECEnv):
    """Two players pass in turn, for ever."""

    possible_agents, render_mode = ("x", "o"), None

    def __init__(self, masks):
        self.metadata, self._masks = {}, masks

    def observation_space(self, agent):
        return gymnasium.spaces.Dict({"board": Discrete(1)} | ({"action_mask": Box(0, 1, (2,))} if self._masks else {}))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.infos = ["x", "o"], "x", {"x": {}, "o": {}}
        self.rewards = self.terminations = self.truncations = {"x": 0, "o": 0}

    def observe(self, agent):
        return {"board": 0, "action_mask": np.full(2, agent == self.agent_selection)}

    def step(self, action):
        self.agent_selection = "o" if self.agent_selection == "x" else "x"


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("convert", [lambda game: game, turn_based_aec_to_parallel], ids=["aec", "parallel"])
def test_a_turn_based_game_is_refused_as_such(convert, masks, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Turns-v0", lambda: convert(Turns(masks)))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with (
        pytest.raises(UsageError, match="does not support turn-based games"),
        closing(make_envs(EnvSettings(id=spec.id), AtariSettings(), seeds=[0])) as envs,
    ):
        envs.step(np.zeros(2, int))


@pytest.mark.full
def test_a_pettingzoo_environment_is_checked_trained_and_scored(apex):
    env = "--env=mpe2:simple_spread_v4"
    assert "up to 3, which share" in apex.run("check", env, "--seconds=0.5")
    apex.run("train", env, *QUICK, "--steps=1500", "--out=run")
    assert {row["length"] for row in read_csv(apex.folder / "run" / "episodes.csv")} == {"25"}
    printed = apex.run("eval", "run", "--import=mpe2", "--episodes=3", "--json")
    assert json.loads(printed[printed.index("{") :])["lengths"] == [25] * 3  # A slow start is logged before it.


def test_evaluations_take_their_share_of_the_steps_of_all_agents(tmp_path, url, name):
    """An episode has 5 steps of 3 agents, so 40 of them count as 600 steps, and are a fifth of 3,000."""
    settings = {"replay.min_size": 64, "replay.samples_per_insert": 0.25, "learner.batch_size": 16, "eval.episodes": 40}
    results = train("Relay-v0", settings=settings, steps=4500, serial=True, out=tmp_path / "run", redis=url, run=name)
    first, second = np.unique(results.evaluations["env_steps"])[:2]
    assert second - first >= 3000
