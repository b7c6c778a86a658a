import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np

from apex.config.sources import Overrides
from apex.run.connecting import RunAddress
from apex.tools.rollout import run_rollout
from tests.remote.test_open_episodes import ACTIONS, SEEN, Table


class BreaksOnce(gymnasium.Env):
    """Has episodes of 3 steps, and shows which instance it is. The first raises in its second step."""

    observation_space, action_space = SEEN, ACTIONS
    instances = 0

    def __init__(self):
        BreaksOnce.instances += 1
        self._number = BreaksOnce.instances

    def reset(self, *, seed=None, options=None):
        self._t = 0
        return np.float32([self._number, 0]), {}

    def step(self, action):
        self._t += 1
        if (self._number, self._t) == (1, 2):
            raise RuntimeError("it broke")
        return np.float32([self._number, self._t]), 1, self._t == 3, False, {}


gymnasium.register("BreaksOnce-v0", BreaksOnce)


def test_an_environment_that_fails_loses_its_episode_and_is_built_again(store, url, name, caplog):
    table, stop = Table(store, name), threading.Event()
    overrides = Overrides.load(assignments=["env.id=BreaksOnce-v0"])
    with ThreadPoolExecutor(1) as pool:
        options = {"envs": 1, "episodes": 2, "greedy": False, "seed": 0, "actor": 0}
        rollout = pool.submit(run_rollout, overrides, RunAddress(url, name, 30), stop, **options)
        deadline = time.monotonic() + 60
        while not rollout.done() and time.monotonic() < deadline:
            table.turn()
        stop.set()
        rollout.result()
    assert [seen.tolist() for seen in table.acted_on] == [[1, 0]] + 2 * [[2, 0], [2, 1], [2, 2]]
    assert (len(table.cut), [each.score.length for each in table.arrivals if each.score]) == (1, [3, 3])
    assert "is built again: RuntimeError: it broke" in caplog.text
