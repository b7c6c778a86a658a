from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from apex.actor.loop import InFlight, Limiter
from apex.core.scheduler import INLINE, Waiting
from apex.core.steps import Episode, PolicyOutput
from tests.support.episodes import time_step


def put(in_flight, env_ids, turn):
    """Every value is 10 * turn + the environment's id."""
    values = 10 * turn + env_ids
    in_flight.put(env_ids, values[:, None], PolicyOutput(values, values / 2, values / 4, states=values[:, None]))


@pytest.mark.parametrize("takes_newest_first", [False, True])
def test_a_step_meets_its_own_action_however_late_it_comes(takes_newest_first):
    in_flight, newest = InFlight(5), np.array([1, 3])
    put(in_flight, np.array([0, 1, 4]), turn=1)
    assert in_flight.take(np.array([1]))[1].actions.tolist() == [11]
    put(in_flight, newest, turn=2)
    if takes_newest_first:
        assert in_flight.take(newest)[1].actions.tolist() == [21, 23]
    else:
        assert in_flight.take(np.array([3, 1]))[1].actions.tolist() == [23, 21]
    observations, output = in_flight.take(np.array([4, 0]))
    assert observations.tolist() == output.states.tolist() == [[14], [10]]
    assert (output.action_values.tolist(), output.q_values) == ([7, 5], None)


class Setup:
    """A limiter of three environments, in a run whose actors wait for `reason`."""

    def __init__(self, *, between_episodes):
        self.reason = None
        latest = SimpleNamespace(finished="", learner_is_alive=True)
        self.progress = Mock(latest=latest, poll=Mock(return_value=latest))
        self.envs = Mock(spaces=SimpleNamespace(agents=1))
        self.limiter = Limiter(
            SimpleNamespace(actors_wait_for=lambda _: self.reason),
            progress=self.progress,
            weights=Mock(),
            trials=Mock(is_final=False),
            envs=self.envs,
            waiting=Waiting(INLINE),
            between_episodes=between_episodes,
        )

    def admitted(self):
        self.limiter.refresh()
        env_ids, observations = self.limiter.admit(np.arange(3), 10 * np.arange(3))
        assert observations.tolist() == (10 * env_ids).tolist()
        return env_ids.tolist()


def test_it_asks_once_per_flush_and_at_every_turn_while_it_holds_all():
    setup = Setup(between_episodes=False)
    assert setup.admitted() == [0, 1, 2]
    setup.reason = "the learner to catch up"
    assert (setup.admitted(), setup.progress.poll.call_count) == ([0, 1, 2], 1)
    setup.limiter.expire()
    assert (setup.admitted(), setup.limiter.waiting_for) == ([], setup.reason)
    setup.reason = None
    assert setup.admitted() == [0, 1, 2]
    setup.envs.restart.assert_not_called()


def test_between_episodes_only_those_that_would_begin_one_are_held_and_are_reset_afterwards():
    setup = Setup(between_episodes=True)
    setup.reason = "the learner to catch up"
    step = time_step(np.zeros(3), np.zeros(3), failed=[0])
    step.episodes.append(Episode(2, 0.0, 1))
    setup.limiter.observe(step)
    assert setup.admitted() == [1]
    setup.reason = None
    setup.limiter.expire()
    assert setup.admitted() == [0, 1, 2]
    setup.envs.restart.assert_called_once_with()


def test_nothing_acts_once_the_run_has_ended():
    setup = Setup(between_episodes=False)
    setup.progress.latest.finished = "it reached 5 steps"
    assert (setup.admitted(), setup.limiter.waiting_for) == ([], None)
