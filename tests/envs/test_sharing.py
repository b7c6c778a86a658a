import random
import time
from contextlib import closing
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from apex.config.sections import AtariSettings, EnvSettings
from apex.config.sources import Overrides
from apex.envs import sharing
from apex.envs.make import make_envs
from apex.envs.registry import named
from apex.errors import ApexError, UsageError
from apex.launch.planning import plan
from apex.tools.check_env import check
from tests.envs.test_multi_agent import Relay


def make(function, count=2):
    with named(function) as env_id:
        return make_envs(EnvSettings(env_id), AtariSettings(), seeds=list(range(count)))


class Facade(gymnasium.Env):
    """An environment of its own in front of a simulator, which it may or may not have to itself."""

    def __init__(self, simulator, *, obeys_seeds=True):
        self._simulator, self._obeys_seeds = simulator, obeys_seeds
        self.observation_space, self.action_space = simulator.observation_space, simulator.action_space

    def reset(self, *, seed=None, options=None):
        return self._simulator.reset(seed=seed if self._obeys_seeds else None)

    def step(self, action):
        return self._simulator.step(action)


class Blind(gymnasium.Env):
    """Only the length of its episodes shows its state."""

    observation_space, action_space = Box(-np.inf, np.inf, (3,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, self.t >= 20, False, {}

    def observe(self):
        return np.zeros(3)


class Noisy(Blind):
    """A random walk that takes no seed."""

    def observe(self):
        self.position = (self.position if self.t else 0) + np.random.default_rng().normal(size=3)
        return np.array([*self.position[:2], self.t + 3 * np.random.default_rng().normal()])


class Traffic(Blind):
    """Like sumo-rl on libsumo: a step runs the simulator up to the time of the next action, which may have passed."""

    def __init__(self, simulator):
        self._simulator = simulator

    def reset(self, **options):
        self._simulator.time = 0
        return super().reset(**options)

    def step(self, action):
        while self._simulator.time != self.t + 1:
            self._simulator.time += 1
        return super().step(action)


SIMULATORS = {
    "a pole": lambda: gymnasium.make("CartPole-v1").unwrapped,
    "a pendulum": lambda: gymnasium.make("Pendulum-v1").unwrapped,
    "a slippery grid": lambda: gymnasium.make("FrozenLake-v1").unwrapped,
    "a card game": lambda: gymnasium.make("Blackjack-v1").unwrapped,
    "a hidden state": Blind,
    "noise": Noisy,
}


@pytest.mark.parametrize("obeys_seeds", [True, False])
@pytest.mark.parametrize("create", SIMULATORS.values(), ids=SIMULATORS)
def test_separate_environments_are_refused_over_one_simulator_and_taken_over_their_own(create, obeys_seeds):
    make(lambda: Facade(create(), obeys_seeds=obeys_seeds))
    shared = create()
    with pytest.raises(UsageError, match=r"share one simulator.*playing one changes.*set actor\.envs to 1"):
        make(lambda: Facade(shared, obeys_seeds=obeys_seeds))


def test_one_object_is_refused_bare_wrapped_as_a_world_or_from_a_pool():
    env, world, pool = Blind(), Relay(), [Blind(), Blind()]
    for function in (
        lambda: env,
        lambda: gymnasium.wrappers.TimeLimit(env, 5),
        lambda: world,
        lambda: pool.reverse() or pool[0],
    ):
        with pytest.raises(UsageError, match=r"share one simulator.*the same (Blind|Relay) object"):
            make(function, 3)


def test_one_environment_may_have_the_only_simulator():
    env = Blind()
    with closing(make(lambda: env, 1)) as envs:
        assert [episode.length for _ in range(20) for episode in envs.step(np.zeros(1, int)).episodes] == [20]


def test_a_simulator_that_hangs_once_it_is_shared_is_refused(monkeypatch):
    monkeypatch.setattr(sharing, "SECONDS_AFTER_GAP", 0.1)
    shared = SimpleNamespace()
    with pytest.raises(UsageError, match=r"share one simulator.*did not return within.*env\.workers"):
        make(lambda: Traffic(shared))


def test_check_tries_as_many_environments_as_an_actor_has():
    def checked(*assignments):
        with named(lambda: Facade(shared)) as env_id:
            return check(plan(Overrides.load(assignments=assignments, flags={"env.id": env_id})), seconds=0)

    shared = Blind()
    with pytest.raises(UsageError, match="share one simulator"):
        checked("env.workers=0")
    facts, failures = checked("actor.envs=1")
    assert (facts["an actor"], failures) == ("has 1 environment", [])


def test_a_simulator_that_starts_only_once_gets_the_remedy():
    licences = [Blind()]
    with pytest.raises(ApexError, match=r"could not be built.*A first one was built.*set actor\.envs to 1"):
        make(lambda: licences.pop())


class RealTime(Blind):
    def observe(self):
        now = time.monotonic()
        self.began = self.began if self.t else now
        return np.array([now - self.began, now - self.began > 0.002, now % 1])


class RealTimeOnABusyHost(RealTime):
    """Each reset takes longer than those before it, so that its past is no guide."""

    resets = 0

    def reset(self, **options):
        self.resets += 1
        time.sleep(0.002 * self.resets)
        return super().reset(**options)


class ReseedsTheGlobals(Blind):
    def observe(self):
        if not self.t:
            random.seed(0)
            np.random.seed(0)
        return np.array([random.random(), np.random.random(), self.t])


class SharesAGenerator(Blind):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            SharesAGenerator.rng = np.random.default_rng(seed)
        return super().reset()

    def observe(self):
        return self.rng.normal(size=3)


class TakesTheNextScenario(Blind):
    scenarios, taken = np.arange(3000.0).reshape(-1, 3), 0

    def observe(self):
        if not self.t:
            TakesTheNextScenario.taken += 1
            self.scenario = self.scenarios[self.taken % 1000]
        return self.scenario + self.t


class Crashes(Blind):
    def step(self, action):
        assert random.random() > 0.02, "the simulator crashed"
        return super().step(action)


@pytest.mark.parametrize(
    "honest", [RealTime, RealTimeOnABusyHost, ReseedsTheGlobals, SharesAGenerator, TakesTheNextScenario, Crashes, Relay]
)
def test_an_honest_environment_is_taken(honest):
    with closing(make(honest)) as envs:
        assert len(envs.observations) == 2 * envs.spaces.agents
