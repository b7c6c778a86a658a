"""The guide, the examples and the page, as a user meets them."""

import os
import re
import runpy
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import apex as library
from tests.support.processes import QUICK_SETTINGS, read_csv
from tests.support.servers import free_port

ROOT = Path(__file__).parents[2]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.full
@pytest.mark.timeout(700)
def test_the_guide_leads_from_an_environment_to_a_policy(apex):
    guide = (ROOT / "docs" / "your-environment.md").read_text()
    python, toml, shell = (re.findall(rf"```{kind}\n(.*?)```", guide, re.S) for kind in ("python", "toml", "sh"))
    (apex.folder / "my_sim.py").write_text(python[0])
    (apex.folder / "my_sim.toml").write_text(toml[0])
    output = apex.start("-ec", "".join(shell), program=["sh"], private=True, PATH=PATH).ends(timeout=600)
    for words in ("masked by info", "preset     control", "bytes", "wrote success.png", "the budget of 100 updates"):
        assert words in output
    assert (apex.folder / "track.onnx").exists()
    assert apex.run("-c", python[1], program=[sys.executable]).split() == ["True"] * 10


@pytest.mark.full
def test_the_guide_leads_to_an_agent_of_the_users(apex):
    guide = (ROOT / "docs" / "own-agent.md").read_text()
    python, shell = (re.search(rf"```{kind}\n(.*?)```", guide, re.S)[1] for kind in ("python", "sh"))
    (apex.folder / "my_agent.py").write_text(python)
    output = apex.run("-ec", shell, program=["sh"], private=True, PATH=PATH)
    assert "the budget of 5,000 environment steps is spent" in output and "episodes: 3," in output
    assert "temperature = 0.2" in (apex.folder / "runs" / "sarsa" / "config.toml").read_text()


class Chain(gymnasium.Env):
    """Action 0 leads from the first state to the second for a reward of 1. There the actions pay 1 and 4."""

    observation_space = gymnasium.spaces.Box(0, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)
    STATES = np.eye(2, dtype=np.float32)
    REWARDS = ((1.0, -1.0), (1.0, 4.0))

    def reset(self, *, seed=None, options=None):
        self._state = 0
        return self.STATES[0].copy(), {}

    def step(self, action):
        reward = self.REWARDS[self._state][action]
        is_over = self._state == 1 or action == 1
        self._state = 1
        return self.STATES[1].copy(), reward, bool(is_over), False, {}


def test_each_member_of_the_example_agent_learns_the_values_of_a_chain(apex):
    example = runpy.run_path(str(ROOT / "examples" / "own_agent.py"))
    agent_class, networks = example["BootstrappedDqn"], []

    class Watched(agent_class):
        def make_trainer(self, *arguments, **options):
            trainer = super().make_trainer(*arguments, **options)
            networks.append(trainer.online)
            return trainer

    library.register_agent("ensemble", Watched)
    settings = QUICK_SETTINGS | {"agent.gamma": 0.5, "agent.n_step": 1, "agent.epsilon": 0.5, "agent.target_every": 20}
    settings |= {
        "agent.normalize_rewards": False,
        "network.normalize_observations": False,
        "replay.samples_per_insert": 8,
    }
    settings |= {"optimizer.learning_rate": 0.02, "optimizer.decay_updates": 500}
    del settings["agent.quantiles"]
    results = apex.train_here(Chain, settings, config=ROOT / "examples" / "own_agent.toml", steps=2400)

    values = networks[-1](torch.from_numpy(Chain.STATES)).detach()  # [states, members, actions]
    for member in values.unbind(1):
        np.testing.assert_allclose(member, [[1 + 0.5 * 4, -1], [1, 4]], atol=0.1)
    assert np.nanmax(results.metrics["disagreement"]) > 0
    assert results.score == 5


@pytest.mark.full
def test_the_driving_example_learns_through_its_simulators_crashes(apex):
    settings = {"run.steps": 60_000, "run.stop_at_return": 20, "run.tensorboard": True, "env.kwargs.crash_chance": 1e-3}
    settings["env.kwargs.first_port"] = free_port(count=4)
    arguments = {
        "config": f"{ROOT}/examples/driving.toml",
        "imports": ["driving"],
        "settings": settings,
    }
    script = f"import apex, sys; sys.path.append('{ROOT}/examples')\n"
    script += f"print(apex.train(**{arguments}, actors=1, out='run').reason)"
    output = apex.run("-c", script, program=[sys.executable], private=True)
    assert "the score reached" in output.splitlines()[-1]
    assert "the simulator has crashed" in output
    rows = read_csv(apex.folder / "run" / "episodes.csv")
    assert np.mean([float(row["return"]) for row in rows[:30]]) < 10  # Random play earns about 5.
    scalars = EventAccumulator(str(apex.folder / "run" / "tensorboard")).Reload().Scalars("episodes/info_off_centre")
    assert [event.value for event in scalars] == pytest.approx([float(row["info_off_centre"]) for row in rows])


def test_r2d2_remembers_the_cue_of_the_memory_example(apex):
    runpy.run_path(str(ROOT / "examples" / "memory.py"))
    settings = {"r2d2.size": 16, "r2d2.length": 6, "r2d2.period": 3, "r2d2.burn_in": 3}
    settings |= {"env.kwargs.delay": 5, "replay.samples_per_insert": 4}
    results = apex.train_here("Cue-v0", settings, preset="r2d2-small", steps=150_000, stop_at_return=0.93)
    assert "the score reached" in results.reason
    assert library.evaluate(results.folder, episodes=100).mean >= 0.95


@pytest.mark.full
def test_the_replay_alone_serves_the_example_learner(apex):
    output = apex.run(str(ROOT / "examples" / "own_learner.py"), program=[sys.executable])
    learned, best = map(float, re.findall(r"0\.\d+", output))
    assert learned == pytest.approx(best, abs=0.02)
